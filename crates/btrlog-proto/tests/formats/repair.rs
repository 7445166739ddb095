//! Making the checksums of mutated bytes right again, so that the code behind them sees those bytes.
//!
//! This follows `docs/understanding/formats.md` and shares no code with the parsers.

/// A little-endian field, or 0 if it is not all there.
pub fn field(bytes: &[u8], at: usize, size: usize) -> u64 {
    bytes.get(at..at + size).map_or(0, |field| field.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

fn from(bytes: &mut [u8], at: usize) -> &mut [u8] {
    bytes.get_mut(at..).unwrap_or_default()
}

/// Splits off the next `size` bytes, or as many as there are.
fn take<'a>(bytes: &mut &'a mut [u8], size: u64) -> &'a mut [u8] {
    bytes.split_off_mut(..size.min(bytes.len() as u64) as usize).unwrap()
}

/// Anything that starts with a tag and a checksum.
pub fn tagged(bytes: &mut [u8]) {
    if bytes.len() >= 8 {
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&bytes[..4]), &bytes[8..]);
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// Returns false if the record is not all there.
fn record([log, epoch, lsn]: [u64; 3], bytes: &mut &mut [u8]) -> bool {
    let word = field(bytes, 0, 4);
    let Some(record) = bytes.split_off_mut(..8 + (word & 0x07ff_ffff) as usize) else { return false };
    let context = crc32c::crc32c([log, epoch, lsn, word].map(u64::to_le_bytes).as_flattened());
    let checksum = crc32c::crc32c_append(context, &record[8..]);
    record[4..8].copy_from_slice(&checksum.to_le_bytes());
    true
}

fn records([log, epoch, mut lsn]: [u64; 3], mut bytes: &mut [u8]) {
    while record([log, epoch, lsn], &mut bytes) {
        lsn = lsn.wrapping_add(1);
    }
}

pub fn datagram(bytes: &mut [u8]) {
    let mut frames = from(bytes, 29);
    while let size @ 23.. = field(frames, 0, 2) {
        let frame = take(&mut frames, size);
        let context = [7, 15, 39].map(|at| field(frame, at, 8));
        match field(frame, 2, 1) {
            2 => records(context, from(frame, 47)),
            3 if field(frame, 51, 4) == 0 => records(context, from(frame, 55)),
            _ => {}
        }
    }
    tagged(bytes);
}

/// Leaves alone the records of an entry that began in an earlier block.
pub fn block(mut bytes: &mut [u8]) {
    let (size, continued) = (field(bytes, 8, 2), field(bytes, 10, 2));
    let used = take(&mut bytes, 52 + size);
    let mut entries = from(used, 52 + continued as usize);
    while let size @ 29.. = field(entries, 0, 4) {
        let entry = take(&mut entries, size);
        if field(entry, 4, 1) == 2 {
            records([5, 13, 29].map(|at| field(entry, at, 8)), from(entry, 37));
        }
    }
    tagged(used);
}

pub fn segment(mut bytes: &mut [u8]) {
    let size = 28 + 24 * field(bytes, 8, 4);
    let header = take(&mut bytes, size);
    let (log, mut lsn) = (field(header, 12, 8), field(header, 20, 8));
    if field(header, 3, 1) == 1 {
        for section in from(header, 28).chunks_exact(24) {
            records([log, field(section, 0, 8), lsn], take(&mut bytes, field(section, 16, 8)));
            lsn = lsn.wrapping_add(field(section, 8, 8));
        }
    } else {
        blocks(log, lsn, from(header, 28), bytes);
    }
    tagged(header);
}

/// Leaves alone the checksum inside a compressed block.
fn blocks(log: u64, mut lsn: u64, mut index: &mut [u8], mut bytes: &mut [u8]) {
    let counts = take(&mut index, 8);
    let sections = take(&mut index, 12 * field(counts, 0, 4));
    let first = lsn;
    let epoch_of = |lsn: u64| {
        let mut end = first;
        let has_it = |section: &&[u8]| {
            end = end.saturating_add(field(section, 8, 4));
            lsn < end
        };
        sections.chunks_exact(12).find(has_it).map_or(0, |section| field(section, 0, 8))
    };
    for row in index.chunks_exact_mut(24).take(field(counts, 4, 4) as usize) {
        let mut block = take(&mut bytes, field(row, 8, 4));
        if field(row, 8, 4) < field(row, 4, 4) {
            row[12..16].copy_from_slice(&crc32c::crc32c(block).to_le_bytes());
        } else {
            let mut next = lsn;
            while record([log, epoch_of(next), next], &mut block) {
                next = next.wrapping_add(1);
            }
        }
        lsn = lsn.wrapping_add(field(row, 0, 4));
    }
}

pub fn document(bytes: &mut [u8]) {
    if let Some(end @ 9..) = bytes.iter().position(|&byte| byte == b'\n') {
        let checksum = format!("{:08x}", crc32c::crc32c_append(crc32c::crc32c(&bytes[..end - 9]), &bytes[end + 1..]));
        bytes[end - 8..end].copy_from_slice(checksum.as_bytes());
    }
}
