//! How a write batch is laid out in a log's records. `docs/using/slatedb.md` has the format.

use bytes::{Buf, BufMut, Bytes};
use slatedb::{RowEntry, ValueDeletable};

const VERSION: u8 = 1;
const HEADER_SIZE: usize = 14;
/// Far below a record's limit, so that several parts fit in a writer's window.
const PART_SIZE: usize = 1 << 20;

const VALUE: u8 = 0;
const MERGE: u8 = 1;
const TOMBSTONE: u8 = 2;
const HAS_CREATE_TIME: u8 = 4;
const HAS_EXPIRY: u8 = 8;

/// The records of one batch. It counts only if its last one is in the log.
pub(crate) fn encode(tag: u64, rows: &[RowEntry]) -> Vec<Vec<u8>> {
    let mut body = Vec::with_capacity(rows.iter().map(|row| 33 + row.key.len() + row.value.len()).sum());
    for row in rows {
        let (kind, value) = match &row.value {
            ValueDeletable::Value(value) => (VALUE, Some(value)),
            ValueDeletable::Merge(value) => (MERGE, Some(value)),
            ValueDeletable::Tombstone => (TOMBSTONE, None),
        };
        body.put_u8(kind | row.create_ts.map_or(0, |_| HAS_CREATE_TIME) | row.expire_ts.map_or(0, |_| HAS_EXPIRY));
        body.put_u64_le(row.seq);
        row.create_ts.into_iter().chain(row.expire_ts).for_each(|time| body.put_i64_le(time));
        for bytes in [&row.key].into_iter().chain(value) {
            body.put_u32_le(bytes.len().try_into().expect("SlateDB limits keys and values to 4 GiB"));
            body.put_slice(bytes);
        }
    }
    let count = body.len().div_ceil(PART_SIZE);
    let record = |(index, part): (usize, &[u8])| {
        let start = [VERSION, u8::from(index + 1 == count)];
        [&start[..], &(index as u32).to_le_bytes(), &tag.to_le_bytes(), part].concat()
    };
    body.chunks(PART_SIZE).enumerate().map(record).collect()
}

/// One record of a batch.
#[derive(Debug)]
pub(crate) struct Part<'a> {
    pub(crate) index: u32,
    pub(crate) is_last: bool,
    pub(crate) body: &'a [u8],
}

/// An error completes "the record ...".
pub(crate) fn parse(tag: u64, record: &[u8]) -> Result<Part<'_>, &'static str> {
    const FOREIGN: &str = "was not written by this database; give each database a log that nothing else writes to";
    let (mut header, body) = record.split_at_checked(HEADER_SIZE).ok_or(FOREIGN)?;
    let version = header.get_u8();
    let last = header.get_u8();
    let index = header.get_u32_le();
    match (header.get_u64_le() == tag, version, last) {
        (false, ..) => Err(FOREIGN),
        (_, VERSION, 0 | 1) => Ok(Part { index, is_last: last == 1, body }),
        _ => Err("has a newer format; upgrade btrlog-slatedb"),
    }
}

/// The rows in the joined bodies of a batch's records.
pub(crate) fn decode(mut body: Bytes) -> Option<Vec<RowEntry>> {
    fn bytes(body: &mut Bytes) -> Option<Bytes> {
        let size = body.try_get_u32_le().ok()? as usize;
        (size <= body.len()).then(|| body.split_to(size))
    }
    let mut rows = Vec::new();
    while let Ok(flags) = body.try_get_u8() {
        let seq = body.try_get_u64_le().ok()?;
        let mut time = |flag| (flags & flag != 0).then(|| body.try_get_i64_le()).transpose().ok();
        let create_ts = time(HAS_CREATE_TIME)?;
        let expire_ts = time(HAS_EXPIRY)?;
        let key = bytes(&mut body)?;
        let value = match flags & !(HAS_CREATE_TIME | HAS_EXPIRY) {
            VALUE => ValueDeletable::Value(bytes(&mut body)?),
            MERGE => ValueDeletable::Merge(bytes(&mut body)?),
            TOMBSTONE => ValueDeletable::Tombstone,
            _ => return None,
        };
        rows.push(RowEntry { key, value, seq, create_ts, expire_ts });
    }
    Some(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAG: u64 = 0x1122_3344_5566_7788;
    const GOLDEN: &[u8] = b"\x01\x01\0\0\0\0\x88\x77\x66\x55\x44\x33\x22\x11\
        \x0c\x07\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\x01\0\0\0a\x02\0\0\0xy\
        \x01\x07\0\0\0\0\0\0\0\x01\0\0\0b\0\0\0\0\
        \x0a\x07\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0c";

    #[test]
    fn golden_bytes() {
        let row = |key: &'static str, value, create_ts, expire_ts| RowEntry {
            key: key.into(),
            value,
            seq: 7,
            create_ts,
            expire_ts,
        };
        let rows = [
            row("a", ValueDeletable::Value("xy".into()), Some(5), Some(-1)),
            row("b", ValueDeletable::Merge(Bytes::new()), None, None),
            row("c", ValueDeletable::Tombstone, None, Some(9)),
        ];
        assert_eq!(encode(TAG, &rows), [GOLDEN]);
        assert_eq!(decode(parse(TAG, GOLDEN).unwrap().body.into()).unwrap(), rows);
    }

    #[test]
    fn other_bytes_are_refused() {
        assert!(parse(TAG + 1, GOLDEN).unwrap_err().contains("not written by this database"));
        assert!(parse(TAG, &GOLDEN[..HEADER_SIZE - 1]).is_err());
        assert!(parse(TAG, &[&[2], &GOLDEN[1..]].concat()).unwrap_err().contains("upgrade"));
        let body = &GOLDEN[HEADER_SIZE..];
        let whole: Vec<_> = (1..body.len()).filter(|&size| decode(body[..size].into()).is_some()).collect();
        assert_eq!(whole, [36, 54], "only the ends of rows");
    }
}
