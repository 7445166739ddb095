use btrlog_proto::Rng;

use super::*;

const START: Position = Position(0x2_0100_0028);
const HEADER: &[u8] = b"wal\x02\x03\0\0\0\x28\0\0\x01\x02\0\0\0";

fn encode<'a>(messages: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let (mut draft, mut next) = (Draft::default(), START);
    // Nothing of an earlier record may remain.
    draft.push(9, Position(0), &[[1; 64], [0; 64]].concat());
    draft.clear();
    for message in messages {
        draft.push(3, next, message);
        next = next + message.len() as u64;
    }
    draft.record().into()
}

fn wal_of(run: &Run<'_>, range: Range<Position>) -> Vec<u8> {
    run.parts(range).collect::<Vec<_>>().concat()
}

fn decode(record: &[u8]) -> Vec<u8> {
    let run = Run::parse(record).unwrap();
    let wal = wal_of(&run, Position(0)..Position::MAX);
    assert_eq!((run.timeline, run.start, run.end), (3, START, START + wal.len() as u64));
    wal
}

fn random_wal(rng: &mut Rng) -> Vec<u8> {
    let mut wal = vec![1];
    for _ in 0..rng.below(12) {
        let most = [3, 200, 40_000][rng.below(3) as usize];
        wal.resize(wal.len() + rng.below(most) as usize, 0);
        wal.extend((0..rng.below(150)).map(|_| rng.below(256) as u8));
    }
    wal
}

#[test]
fn golden_bytes() {
    let golden = [HEADER, b"\x02\0\0\0\x80\0\0\0xy", b"\x02\0\0\0\0\0\0\0z\0"].concat();
    let messages: [&[u8]; 4] = [b"xy", &[0; 64], &[0; 64], b"z\0"];
    assert_eq!(encode(messages), golden);
    assert_eq!(decode(&golden), messages.concat());
    let whole: Vec<_> = (0..golden.len()).filter(|&size| Run::parse(&golden[..size]).is_ok()).collect();
    assert_eq!(whole, [16, 26], "only the ends of pieces");
    assert!(Run::parse(b"wal\x03").unwrap_err().message.contains("upgrade"));
}

#[test]
fn version_1_is_read() {
    let golden = b"wal\x01\x03\0\0\0\x28\0\0\x01\x02\0\0\0xyz";
    assert_eq!(decode(golden), b"xyz");
    assert_eq!(wal_of(&Run::parse(golden).unwrap(), START + 1..START + 2), b"y");
    assert!((0..16).all(|size| Run::parse(&golden[..size]).unwrap_err().kind == ErrorKind::Corrupt));
}

#[test]
fn any_range_of_any_wal_comes_back_however_it_was_sent() {
    for seed in 0..500 {
        let mut rng = Rng::from_seed(seed);
        let wal = random_wal(&mut rng);
        let record = encode(wal.chunks(1 + rng.below(wal.len() as u64) as usize));
        assert!(decode(&record) == wal && record.len() <= HEADER.len() + 8 + wal.len(), "seed {seed}");
        let run = Run::parse(&record).unwrap();
        for _ in 0..10 {
            let until = rng.below(wal.len() as u64 + 1);
            let from = rng.below(until + 1);
            assert!(wal_of(&run, START + from..START + until) == wal[from as usize..until as usize], "seed {seed}");
        }
    }
}

#[test]
fn zeros_take_no_room_up_to_the_limit_and_more_are_refused() {
    let zeros = vec![0; RUN_SIZE_MAX as usize];
    let record = encode(zeros.chunks(128 << 10));
    assert!(record.len() == HEADER.len() + 8 && decode(&record) == zeros);

    let piece = |size: u32, zeros: u32| [size.to_le_bytes(), zeros.to_le_bytes()].concat();
    let absurd = [piece(0, (16 << 20) + 1), piece(0, u32::MAX), piece(u32::MAX, 0), piece(0, 1 << 23).repeat(1 << 9)];
    for body in absurd {
        assert_eq!(Run::parse(&[HEADER, &body].concat()).unwrap_err().kind, ErrorKind::Corrupt);
    }
}

#[test]
fn a_damaged_record_is_refused_or_as_long_as_it_says() {
    for seed in 0..2000 {
        let mut rng = Rng::from_seed(seed);
        let mut record = encode([&random_wal(&mut rng)[..]]);
        let index = rng.below(record.len().min(200) as u64) as usize;
        record[index] = rng.below(256) as u8;
        if let Ok(run) = Run::parse(&record) {
            let size: usize = run.parts(run.start..run.end).map(<[u8]>::len).sum();
            assert!(size as u64 == run.end - run.start && size as u64 <= RUN_SIZE_MAX, "seed {seed}");
        }
    }
}
