//! How records look on stdin and stdout.

use std::borrow::Cow;
use std::io::BufRead;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use btrlog::{ErrorKind, Lsn, RECORD_SIZE_MAX};
use serde::Deserialize;

use crate::failure::{Failure, Result};
use crate::lines::{Lines, starts_with_bom};

const TOO_LARGE: &str = "is over the limit of 8 MiB for a record: split it up";
/// The largest record in base64, even from a JSON writer that escapes every `/`.
const JSON_LINE_SIZE_MAX: usize = 3 * RECORD_SIZE_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One record a line; a record that has a newline cannot be printed so
    Lines,
    /// {"lsn":1,"data":"<base64>"} a line
    Jsonl,
    /// Bytes with no separator: all of stdin is one record
    Raw,
}

impl Format {
    /// Chooses the format of a command that prints records, which `--json` also does.
    pub fn for_output(chosen: Option<Format>, json: bool) -> Result<Format> {
        match (chosen, json) {
            (None | Some(Format::Jsonl), true) => Ok(Format::Jsonl),
            (Some(_), true) => {
                Err(Failure::new(ErrorKind::Invalid, "--json means --format jsonl: drop --json or --format"))
            }
            (chosen, false) => Ok(chosen.unwrap_or(Format::Lines)),
        }
    }

    pub fn encode(self, lsn: Lsn, data: &[u8], out: &mut Vec<u8>) {
        match self {
            Format::Lines => {
                out.extend_from_slice(data);
                out.push(b'\n');
            }
            Format::Jsonl => {
                let mut line = format!(r#"{{"lsn":{lsn},"data":""#);
                STANDARD.encode_string(data, &mut line);
                out.extend_from_slice(line.as_bytes());
                out.extend_from_slice(b"\"}\n");
            }
            Format::Raw => out.extend_from_slice(data),
        }
    }
}

/// Encodes records for stdout, and refuses one whose line `append` would read as something else.
#[derive(Debug)]
pub struct Encoder {
    format: Format,
    is_first: bool,
}

impl Encoder {
    pub fn new(format: Format) -> Encoder {
        Encoder { format, is_first: true }
    }

    #[inline]
    pub fn encode(&mut self, lsn: Lsn, data: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let is_first = std::mem::take(&mut self.is_first);
        let problem = match self.format {
            Format::Lines if data.contains(&b'\n') => "has a newline",
            Format::Lines if data.ends_with(b"\r") => "ends in a carriage return",
            Format::Lines if is_first && starts_with_bom(data) => "starts with a byte order mark",
            format => {
                format.encode(lsn, data, out);
                return Ok(());
            }
        };
        let message =
            format!("stopped before record {lsn}, which {problem}, so a line cannot carry it: use --format jsonl");
        Err(Failure::new(ErrorKind::Invalid, message))
    }
}

#[derive(Deserialize)]
struct JsonRecord<'a> {
    #[serde(borrow)]
    data: Cow<'a, str>,
}

/// Splits input into records, and never holds much more than one.
#[derive(Debug)]
pub struct Decoder<R> {
    lines: Lines<R>,
    format: Format,
    decoded: Vec<u8>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R, format: Format) -> Decoder<R> {
        Decoder { lines: Lines::new(input, TOO_LARGE), format, decoded: Vec::new() }
    }

    pub fn next_record(&mut self) -> Result<Option<&[u8]>> {
        match self.format {
            Format::Lines => Ok(self.read_line(RECORD_SIZE_MAX)?.then_some(self.lines.text())),
            Format::Jsonl => self.next_json(),
            Format::Raw => Ok(self.lines.take_all(RECORD_SIZE_MAX)?.then_some(self.lines.text())),
        }
    }

    /// Returns false at the end of the input.
    fn read_line(&mut self, size_max: usize) -> Result<bool> {
        let outcome = self.lines.advance(size_max);
        // Otherwise a whole file with such line ends would become one record.
        if self.format == Format::Lines && self.lines.has_only_carriage_returns() {
            let problem = r"has a carriage return and no newline: convert it with `tr '\r' '\n'`, or use --format raw";
            return Err(self.lines.invalid(problem));
        }
        outcome
    }

    fn next_json(&mut self) -> Result<Option<&[u8]>> {
        const EXPECTED: &str = r#"write {"data":"<base64>"} on each line"#;
        while self.read_line(JSON_LINE_SIZE_MAX)? {
            if self.lines.text().trim_ascii_start().is_empty() {
                continue;
            }
            let record: JsonRecord<'_> = self.lines.json("a record", EXPECTED)?;
            self.lines.base64(&record.data, "data", EXPECTED, &mut self.decoded)?;
            if self.decoded.len() > RECORD_SIZE_MAX {
                return Err(self.lines.invalid(TOO_LARGE));
            }
            return Ok(Some(&self.decoded));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, Read, repeat};

    use super::*;

    const BOM: &[u8] = b"\xef\xbb\xbf";

    fn decode(format: Format, input: impl Read) -> Result<Vec<Vec<u8>>> {
        let (mut decoder, mut records) = (Decoder::new(BufReader::new(input), format), Vec::new());
        while let Some(record) = decoder.next_record()? {
            records.push(record.to_vec());
        }
        Ok(records)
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
                let is_taken = pair.iter().all(|record| encoder.encode(1, record, &mut Vec::new()).is_ok());
                pair.iter().for_each(|record| format.encode(1, record, &mut printed));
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
        let mut input = Vec::new();
        Format::Jsonl.encode(1, &[&largest[..], b"x"].concat(), &mut input);
        assert!(decode(Format::Jsonl, &input[..]).unwrap_err().message.contains("8 MiB"));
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
        let input =
            "\u{feff}{\"lsn\":7,\"data\":\"YQ==\"}\r\n\r\n  \n { \"data\": \"\\/w\", \"x\": 1 }\n{\"data\":\"\"}";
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
}
