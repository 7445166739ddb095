//! A record as the host sees it, and the memory behind that.

use std::ffi::c_void;

use crate::time;

/// A name and a value, each of any bytes. Names may repeat, and the order is kept.
#[derive(Debug)]
#[repr(C)]
pub struct Header {
    /// In an append, it may be NULL if `name_size` is 0. It does not end with a NUL.
    pub name: *const c_void,
    pub name_size: usize,
    /// The same goes for this.
    pub value: *const c_void,
    pub value_size: usize,
}

/// A record that has been read. The library fills it.
#[derive(Debug)]
#[repr(C)]
pub struct Record {
    pub lsn: u64,
    /// It is not aligned.
    pub data: *const c_void,
    pub size: usize,
    /// NULL if there are none.
    pub headers: *const Header,
    pub header_count: usize,
    /// It never falls within a log. It is 0 for a record from before btrlog kept times.
    pub time_us: u64,
    /// All records of one epoch are from one writer. It is 0 in mode chain.
    pub epoch: u64,
    /// True for the last record of a batch, and for one that was appended by itself.
    pub ends_batch: bool,
}

/// A pointer to this is one to its [`Record`].
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Shown {
    pub record: Record,
    headers: Vec<Header>,
    /// Empty unless it is a copy.
    bytes: Vec<u8>,
}

// SAFETY: its pointers lead to memory that nothing changes, and that belongs to no thread.
unsafe impl Send for Shown {}

impl Shown {
    /// It points into `record`, which may move but must outlive it.
    pub fn borrow(record: &btrlog::Record) -> Shown {
        Shown::with(record, |part| part.as_ptr().cast())
    }

    /// It shares nothing with the client, so it keeps no block alive, and a fork's child may free it.
    pub fn copy(record: &btrlog::Record) -> Shown {
        let size = record.data().len() + record.headers().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        // With room for all, it never moves.
        let mut bytes = Vec::<u8>::with_capacity(size.max(1));
        let shown = Shown::with(record, |part| {
            let start = bytes.len();
            bytes.extend_from_slice(part);
            bytes.as_ptr().wrapping_add(start).cast()
        });
        Shown { bytes, ..shown }
    }

    fn with(record: &btrlog::Record, mut place: impl FnMut(&[u8]) -> *const c_void) -> Shown {
        let header = |(name, value): (&[u8], &[u8])| Header {
            name: place(name),
            name_size: name.len(),
            value: place(value),
            value_size: value.len(),
        };
        let headers: Vec<Header> = record.headers().map(header).collect();
        let data = record.data();
        let record = Record {
            lsn: record.lsn(),
            data: place(data),
            size: data.len(),
            headers: if headers.is_empty() { std::ptr::null() } else { headers.as_ptr() },
            header_count: headers.len(),
            time_us: time::to_micros(record.time()),
            epoch: record.epoch(),
            ends_batch: record.ends_batch(),
        };
        Shown { record, headers, bytes: Vec::new() }
    }
}
