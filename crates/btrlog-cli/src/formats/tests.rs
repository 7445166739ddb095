use std::io::{BufReader, Read, repeat};

use btrlog::{BATCH_SIZE_MAX, RECORD_SIZE_MAX};
use btrlog_check::inspect::Salvaged;
use btrlog_proto::format::content::{Content, put_header};
use btrlog_proto::format::record::{self, Marks, Record, Stamp};
use btrlog_proto::{Epoch, Lsn, Time};

use super::*;

const BOM: &[u8] = b"\xef\xbb\xbf";

fn batches(format: Format, input: impl Read) -> Result<Vec<Batches>> {
    let (mut decoder, mut all) = (Decoder::new(BufReader::new(input), format, BATCH_SIZE_MAX), Vec::new());
    let mut batch = Batches::default();
    while decoder.next_batch(&mut batch)?.is_some() {
        all.push(std::mem::take(&mut batch));
    }
    Ok(all)
}

fn decode(format: Format, input: impl Read) -> Result<Vec<Vec<u8>>> {
    Ok(batches(format, input)?.iter().flat_map(Batches::contents).map(|content| content.data.to_vec()).collect())
}

fn encode(encoder: &mut Encoder, content: Content<'_>, has_next: bool, out: &mut Vec<u8>) -> Result<()> {
    let mut bytes = Vec::new();
    record::encode(Stamp::default(), Lsn(1), content, Marks { has_next, ..Marks::default() }, &mut bytes);
    let record = Record::parse(&bytes).unwrap();
    encoder.encode(&Salvaged { lsn: Lsn(1), epoch: Epoch(2), record, is_known_committed: None }, out)
}

#[test]
fn lines_lose_their_endings_and_the_first_its_bom() {
    let cases: [(&[u8], &[&[u8]]); 6] = [
        (b"", &[]),
        (BOM, &[]),
        (b"\n", &[b""]),
        (b"a\r\n\nb", &[b"a", b"", b"b"]),
        (b"\xef\xbb\xbfa\n\xef\xbb\xbfb\n", &[b"a", b"\xef\xbb\xbfb"]),
        (b"\xff\0 \r\r\na\rb\r", &[b"\xff\0 \r", b"a\rb\r"]),
    ];
    for (input, records) in cases {
        assert_eq!(decode(Format::Lines, input).unwrap(), records, "{input:?}");
    }
}

#[test]
fn whatever_is_printed_reads_back_and_nothing_else_is_refused() {
    let pieces: [&[u8]; 8] = [b"", b"a", b"\n", b"\r", b"\0", BOM, b"\xff\xfe", b"\xfe\xff"];
    let records: Vec<_> = pieces.iter().flat_map(|first| pieces.map(|second| [first, second].concat())).collect();
    for pair in records.iter().flat_map(|first| records.iter().map(|second| vec![first.clone(), second.clone()])) {
        for format in [Format::Lines, Format::Jsonl] {
            let (mut encoder, mut printed) = (Encoder::new(format), Vec::new());
            let is_taken = pair.iter().all(|data| encode(&mut encoder, Content::of(data), false, &mut printed).is_ok());
            if !is_taken {
                assert_eq!(format, Format::Lines);
                printed = [&pair[0][..], b"\n", &pair[1], b"\n"].concat();
            }
            assert_eq!(decode(format, &printed[..]).is_ok_and(|read| read == pair), is_taken, "{pair:?}");
        }
    }
}

#[test]
fn text_that_would_be_split_wrongly_is_refused() {
    for (input, message) in [(&b"\xff\xfea\0\n\0"[..], "UTF-16"), (b"a\rb\r", "carriage return")] {
        assert!(decode(Format::Lines, input).unwrap_err().message.contains(message));
        assert_eq!(decode(Format::Raw, input).unwrap(), [input]);
    }
}

#[test]
fn the_limit_counts_only_the_record() {
    let largest = vec![b'x'; RECORD_SIZE_MAX];
    let input = [BOM, &largest, b"\r\n", &largest].concat();
    assert!(decode(Format::Lines, &input[..]).unwrap() == [&largest[..], &largest]);
    assert!(decode(Format::Raw, &largest[..]).unwrap() == [&largest[..]]);
    let input = [b"a\n", &largest[..], b"x\n"].concat();
    assert!(decode(Format::Lines, &input[..]).unwrap_err().message.starts_with("line 2 "));
    let input = format!(r#"{{"data":"{}"}}"#, "eHh4".repeat((RECORD_SIZE_MAX + 1) / 3));
    assert!(decode(Format::Jsonl, input.as_bytes()).unwrap_err().message.contains("8 MiB"));
}

#[test]
fn endless_input_is_refused() {
    for format in [Format::Lines, Format::Jsonl, Format::Raw] {
        let failure = decode(format, repeat(b'x')).unwrap_err();
        assert!(failure.is(ErrorKind::Invalid) && failure.message.contains("8 MiB"), "{failure:?}");
    }
}

#[test]
fn json_lines_may_be_untidy() {
    let input = "\u{feff}{\"lsn\":7,\"data\":\"YQ==\"}\r\n\r\n  \n { \"data\": \"\\/w\", \"x\": 1 }\n{\"data\":\"\"}";
    assert_eq!(decode(Format::Jsonl, input.as_bytes()).unwrap(), [&b"a"[..], b"\xff", b""]);
}

#[test]
fn bad_json_names_its_line() {
    for bad in ["text", r#"["YQ=="]"#, "{", "{}", r#"{"data":1}"#, r#"{"data":"a b"}"#, r#"{"data":""} x"#] {
        let failure = decode(Format::Jsonl, format!("{{\"data\":\"\"}}\n\n{bad}\n").as_bytes()).unwrap_err();
        assert!(failure.message.starts_with("line 3 ") && !failure.message.contains("line 1"), "{failure:?}");
    }
}

#[test]
fn empty_raw_input_is_one_empty_record() {
    assert_eq!(decode(Format::Raw, &b""[..]).unwrap(), [b""]);
}

#[test]
fn json_lines_carry_times_headers_and_batches() {
    let mut headers = Vec::new();
    for (name, value) in [(&b"a"[..], "é\"\n".as_bytes()), (b"\xff", b""), (b"a", b"\xfe")] {
        put_header(&mut headers, name, value);
    }
    let first = Content { time: Time(1_772_371_800_000_042), headers: &headers, data: b"x" };
    let (mut encoder, mut printed) = (Encoder::new(Format::Jsonl), Vec::new());
    encode(&mut encoder, first, true, &mut printed).unwrap();
    encode(&mut encoder, Content::of(b""), false, &mut printed).unwrap();
    let expected = concat!(
        r#"{"lsn":1,"data":"eA==","time":"2026-03-01T13:30:00.000042Z","epoch":2,"headers":[{"name":"a","value":"#,
        r#""é\"\n"},{"name_base64":"/w==","value":""},{"name":"a","value_base64":"/g=="}],"ends_batch":false}"#,
        "\n",
        r#"{"lsn":1,"data":"","time":null,"epoch":2}"#,
        "\n",
    );
    assert_eq!(str::from_utf8(&printed), Ok(expected));
    let read = batches(Format::Jsonl, &printed[..]).unwrap();
    assert!(read.len() == 1 && read[0].contents().eq([first, Content::of(b"")]));
}

#[test]
fn a_batch_without_end_is_refused() {
    let line = format!("{{\"data\":\"{}\",\"ends_batch\":false}}\n", "eHh4".repeat(100));
    let mut decoder = Decoder::new(line.as_bytes().chain(line.as_bytes()), Format::Jsonl, 2 * (300 + 16) - 1);
    let message = decoder.next_batch(&mut Batches::default()).unwrap_err().message;
    assert!(message.starts_with("line 2 of the input takes its batch over") && message.contains("from line 1 on"));
    assert!(decode(Format::Jsonl, line.as_bytes()).unwrap_err().message.contains("ends within a batch"));
}
