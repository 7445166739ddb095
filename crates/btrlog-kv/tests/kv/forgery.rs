//! Makes a packed database of any bytes, with every checksum right, and uses it. A fuzz target includes this too.
//!
//! An input starts with fields of the superblock, a byte each: the page count, the named tables' root, the last cut, the
//! number of cuts, how many leaves have been freed, and the block at which each stream goes on. Records follow. Each has
//! its form, its page, the size of its payload as a `u16`, and that payload.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use btrlog_io::AlignedBuffer;
use btrlog_kv::internal::names::{PACKED, SUPER};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Checked, Db, Options, Result};
use crc_fast::crc32_iscsi as crc32;
use lz4_flex::block::{compress, decompress_into};

use crate::dice::Dice;
use crate::disk::SimDisk;
use crate::file::BLOCK;

const PAGE: usize = 8192;
const SEGMENT: usize = 32 << 10;
const PAYLOAD_MAX: usize = 3 * PAGE;
const RECORDS_MAX: usize = 200;

/// A form has the record's slot in its low bits, or this for entries of the table, which override the right ones.
const CHUNK: u8 = 3;
const COMPRESSED: u8 = 4;
const VALUE: u8 = 8;

fn options() -> Options {
    let tuning = Tuning { threads: false, cache_pages: Some(24), redo_segment_size: SEGMENT, ..Tuning::default() };
    Options::default().tuning(Tuning { segment_size: SEGMENT, ..tuning })
}

/// The file of segments, as it is being made.
struct Segments {
    bytes: Vec<u8>,
    salt: u32,
    /// The place and the checksum of the last chunk.
    link: (u64, u32),
}

impl Segments {
    /// Returns the record's place.
    fn append(&mut self, id: u32, form: u8, payload: &[u8]) -> u64 {
        let mut record = [&id.to_le_bytes()[..], &(payload.len() as u16).to_le_bytes(), &[form], payload].concat();
        record.resize(record.len().next_multiple_of(4), 0);
        if self.bytes.len() % SEGMENT + 4 + record.len() > SEGMENT {
            self.bytes.resize(self.bytes.len().next_multiple_of(SEGMENT), 0);
        }
        let offset = self.bytes.len();
        self.bytes.extend((crc32(&record) ^ self.salt ^ offset as u32).to_le_bytes());
        self.bytes.extend(&record);
        ((offset / 4) << 14 | (1 + record.len() / 4)) as u64
    }

    fn append_chunk(&mut self, entries: &[u8]) {
        let chunk = [&self.link.0.to_le_bytes()[..7], &self.link.1.to_le_bytes(), entries].concat();
        self.link = (self.append(u32::MAX, 0, &chunk), crc32(&chunk));
    }
}

#[derive(Default)]
struct Entry {
    is_value: bool,
    /// Each slot's place, and what its payload inflates to.
    records: [Option<(u64, Vec<u8>)>; 3],
}

impl Entry {
    /// The page with its deltas, as far as they are well-formed.
    fn contents(&self) -> Vec<u8> {
        let [mut page, long, short] = self.records.clone().map(|record| record.unwrap_or_default().1);
        if !self.is_value {
            page.iter_mut().take(16).for_each(|stamp| *stamp = 0);
            let heap = page.get(20..22).map_or(0, |heap| usize::from(u16::from_le_bytes([heap[0], heap[1]])));
            let gap = PAGE.saturating_sub(page.len());
            let at = heap.saturating_sub(gap).min(page.len());
            page.splice(at..at, vec![0; gap]);
        }
        for mut delta in [&long[..], &short] {
            while let Some((&run, rest)) = delta.split_first_chunk() {
                let run = usize::from(u16::from_le_bytes(run));
                let (grains, rest) = rest.split_at(rest.len().min(16 * (1 + run / 1024)));
                page.iter_mut().skip(run % 1024 * 16).zip(grains).for_each(|(old, new)| *old = *new);
                delta = rest;
            }
        }
        page
    }

    fn encode(&self, id: u8) -> Vec<u8> {
        let slots = (0..3).filter(|&slot| self.records[slot].is_some()).fold(0b111, |slots, slot| slots | 8 << slot);
        let mark = (crc32(&self.contents()) as u16) << 2 | (1 + u16::from(self.is_value));
        let places = self.records.iter().flatten().flat_map(|(place, _)| place.to_le_bytes().into_iter().take(7));
        [id, 0, 0, 0, slots].into_iter().chain(mark.to_le_bytes()).chain(places).collect()
    }
}

fn segments(mut input: &[u8], salt: u32) -> Segments {
    let mut segments = Segments { bytes: Vec::new(), salt, link: (0, 0) };
    let (mut table, mut chunks) = (BTreeMap::<u8, Entry>::new(), Vec::new());
    for _ in 0..RECORDS_MAX {
        let Some((&[form, id, low, high], rest)) = input.split_first_chunk() else { break };
        let payload;
        (payload, input) = rest.split_at(usize::from(u16::from_le_bytes([low, high])).min(rest.len()).min(PAYLOAD_MAX));
        if form & CHUNK == CHUNK {
            chunks.push(payload);
            continue;
        }
        let mut contents = payload.to_vec();
        if form & COMPRESSED != 0 {
            contents.resize(PAYLOAD_MAX, 0);
            let size = decompress_into(payload, &mut contents).unwrap_or(0);
            contents.truncate(size);
        }
        let entry = table.entry(id).or_default();
        entry.is_value = form & VALUE != 0;
        entry.records[usize::from(form & CHUNK)] = Some((segments.append(id.into(), form & 7, payload), contents));
    }
    segments.append_chunk(&table.iter().flat_map(|(&id, entry)| entry.encode(id)).collect::<Vec<_>>());
    chunks.into_iter().for_each(|entries| segments.append_chunk(entries));
    segments
}

fn forge(input: &[u8]) -> SimDisk {
    static EMPTY: LazyLock<SimDisk> = LazyLock::new(|| {
        let disk = SimDisk::new(&mut Dice::new(0));
        disk.open(&options()).and_then(Db::close).unwrap();
        disk
    });
    let (fields, records) = input.split_first_chunk().unwrap_or((&[0; 11], &[]));
    let (disk, [page_count, named, last_cut, cut_count, freed, heads @ ..]) = (EMPTY.fork(), *fields);
    let mut block = disk.contents(SUPER)[..BLOCK].to_vec();
    let segments = segments(records, u32::from_le_bytes(block[16..20].try_into().unwrap()));
    let mut put = |at: usize, field: &[u8]| block[at..at + field.len()].copy_from_slice(field);
    for (at, field) in [(52, page_count), (2048, named), (2052, last_cut), (2056, cut_count), (2062, freed)] {
        put(at, &[field]);
    }
    put(56, &segments.link.1.to_le_bytes());
    put(1544, &segments.link.0.to_le_bytes());
    put(1552, heads.map(|head| (u64::from(head) * BLOCK as u64).to_le_bytes()).as_flattened());
    let checksum = crc32(&block[4..]);
    block[..4].copy_from_slice(&checksum.to_le_bytes());
    for (name, bytes) in [(SUPER, block.repeat(2)), (PACKED, segments.bytes)] {
        let mut aligned = AlignedBuffer::zeroed(bytes.len().next_multiple_of(BLOCK));
        aligned[..bytes.len()].copy_from_slice(&bytes);
        let file = disk.mount().open(name).unwrap();
        file.set_size(0).and_then(|()| file.write(0, &aligned)).unwrap();
    }
    disk
}

/// Reads and cleans the database, and changes it if it is sound. Nothing may panic or hang. Returns what a check finds.
pub fn exercise(input: &[u8]) -> Result<Checked> {
    let disk = forge(input);
    let db = disk.open(&options())?;
    let checked = db.check();
    let counts = [db.range(..).map_while(Result::ok).count(), db.range(..).rev().map_while(Result::ok).count()];
    if let Some(checked) = checked.as_ref().ok().filter(|checked| checked.tables == 0) {
        assert_eq!(counts, [checked.entries as usize; 2]);
    }
    let _ = db.tables();
    // A commit trusts the shape of a tree whose checksums are right.
    if checked.is_ok() {
        let _ = [db.put("b", [1; 9000]), db.put("c", [2; 4000]), db.delete("x"), db.delete_range("a".."n")];
    }
    let _ = [db.shrink(), db.close()];
    checked
}

fn node(level: u8, cells: &[(&str, &[u8], bool)]) -> Vec<u8> {
    let (mut page, mut heap) = (vec![0; PAGE], PAGE);
    for (index, (key, value, is_large)) in cells.iter().enumerate() {
        let sizes = [key.len() as u16, value.len() as u16 | u16::from(*is_large) << 15].map(u16::to_le_bytes);
        let cell = [sizes.as_flattened(), key.as_bytes(), value].concat();
        heap -= cell.len();
        page[heap..][..cell.len()].copy_from_slice(&cell);
        page[24 + 2 * index..][..2].copy_from_slice(&(heap as u16).to_le_bytes());
    }
    page[16] = level;
    page[18..22].copy_from_slice([cells.len() as u16, heap as u16].map(u16::to_le_bytes).as_flattened());
    page.drain(24 + 2 * cells.len()..heap);
    page
}

/// A sound database of four entries, with each kind of record and of root.
pub fn sample() -> Vec<u8> {
    sample_with_first_leaf(1)
}

/// It is sound only with page 1.
pub fn sample_with_first_leaf(first: u32) -> Vec<u8> {
    let record =
        |form: u8, id: u8, payload: &[u8]| [&[form, id][..], &(payload.len() as u16).to_le_bytes(), payload].concat();
    let leaf = |id, cells: &[_]| record(0, id, &node(0, cells));
    let inner = |id, key, children: [u32; 2]| {
        let [left, right] = children.map(u32::to_le_bytes);
        let cells = [("", &left[..], false), (key, &right, false)];
        record(COMPRESSED, id, &compress(&node(1, &cells)))
    };
    let grain = |index: u16, byte: u8| [&index.to_le_bytes()[..], &[byte; 16]].concat();
    let large = [7; 5000];
    let reference = [large.len() as u32, crc32(&large), 3, 1].map(u32::to_le_bytes);
    [
        vec![16, 4, 5, 1, 0, 1, 0, 0, 0, 0, 0],
        inner(0, "m", [first, 2]),
        leaf(1, &[("a", &[1; 40], false), ("b", b"two", false)]),
        record(1, 1, &grain(511, 2)),
        record(2 | COMPRESSED, 1, &compress(&grain(510, 3))),
        leaf(2, &[("x", reference.as_flattened(), true)]),
        record(VALUE | COMPRESSED, 3, &compress(&large)),
        leaf(4, &[("table\0key", b"named", false)]),
        inner(5, "\0", [0, 6]),
        leaf(6, &[("g", b"gone", false)]),
        // A later chunk frees this page, and has an empty place for another.
        leaf(7, &[]),
        record(CHUNK, 0, &[7, 0, 0, 0, 0b111, 0, 0, 8, 0, 0, 0, 0b1111, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    ]
    .concat()
}
