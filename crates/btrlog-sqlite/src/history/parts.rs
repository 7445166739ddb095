//! The objects of snapshots. A snapshot is an index of parts, and shares those that have not changed with the last.

use std::collections::BTreeSet;
use std::time::SystemTime;

use btrlog::{Document, ErrorKind, Lsn, Nonce};
use btrlog_io::{in_parallel, in_parallel_up_to};
use serde::{Deserialize, Serialize};

use super::{Catalog, History, Position, Snapshot};
use crate::error::{Error, Result};
use crate::image::{BLOCK_SIZE, Image, Target, checksum_of, read_within};

pub const PART_SIZE: u64 = 4 << 20;
const ROOT: &str = "snapshots/";
const DOWNLOADS_MAX: usize = 8;
const LISTING_SIZE: usize = 1000;
/// That of a database of about 10 TiB.
const INDEX_SIZE_MAX: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// The position and the id of the snapshot that uploaded it.
    lsn: Lsn,
    id: Nonce,
    /// What it adds to the database's checksum.
    pub checksum: Nonce,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Index {
    parts: Vec<Part>,
}

impl Document for Index {
    const KIND: &'static str = "sqlite-snapshot";
    const VERSION: u8 = 2;
    const REMEDY: &'static str = REMEDY;
}

const REMEDY: &str = "put it back, or delete it and run `PRAGMA btrlog_snapshot` on the primary";

/// Names sort by age.
fn folder(lsn: Lsn, id: Nonce) -> String {
    format!("{ROOT}{lsn:020}-{id}/")
}

fn index_name(snapshot: &Snapshot) -> String {
    folder(snapshot.position.lsn, snapshot.id) + "index"
}

impl Part {
    pub fn name(&self, index: usize) -> String {
        format!("{}{index:08}", folder(self.lsn, self.id))
    }
}

/// The part at `index` of a database of `size` bytes, filled up to whole blocks.
pub fn read_part(image: &impl Image, size: u64, index: usize) -> Result<Vec<u8>> {
    let offset = index as u64 * PART_SIZE;
    let mut bytes = vec![0; ((size - offset).min(PART_SIZE) as usize).next_multiple_of(BLOCK_SIZE)];
    read_within(image, size, offset, &mut bytes).map(|()| bytes)
}

impl History {
    fn get(&self, name: &str, size_max: u64) -> Result<Vec<u8>> {
        self.attachments.get(name, size_max)?.ok_or_else(|| self.unusable(name, "is missing"))
    }

    fn unusable(&self, name: &str, why: &str) -> Error {
        self.refuse(ErrorKind::Corrupt, format!("the snapshot's object {} {why}: {REMEDY}", self.attachments.key(name)))
    }

    pub fn parts(&self, snapshot: &Snapshot) -> Result<Vec<Part>> {
        let (name, state) = (index_name(snapshot), snapshot.position.state);
        let Index { parts } = Index::decode(&self.attachments.key(&name), &self.get(&name, INDEX_SIZE_MAX)?)?;
        if parts.len() as u64 != state.size.div_ceil(PART_SIZE) || sum(&parts) != state.checksum {
            return Err(self.unusable(&name, "is another snapshot's"));
        }
        Ok(parts)
    }

    /// Those of its parts that the store still lists. It has none to offer if its index is damaged.
    pub fn reusable_parts(&self, snapshot: &Snapshot) -> Result<Vec<Option<Part>>> {
        let parts = match self.parts(snapshot) {
            Err(error) if matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Other) => Vec::new(),
            parts => parts?,
        };
        let mut missing: BTreeSet<_> = parts.iter().enumerate().map(|(index, part)| part.name(index)).collect();
        let mut after = None;
        while !missing.is_empty() {
            let names = self.attachments.list(ROOT, after.as_deref(), LISTING_SIZE)?;
            names.iter().for_each(|name| _ = missing.remove(name));
            let Some(last) = names.into_iter().nth(LISTING_SIZE - 1) else { break };
            after = Some(last);
        }
        Ok(parts
            .into_iter()
            .enumerate()
            .map(|(index, it)| (!missing.contains(&it.name(index))).then_some(it))
            .collect())
    }

    /// Zeros at its end may be missing, or be too many.
    pub fn download(&self, index: usize, part: &Part) -> Result<Vec<u8>> {
        let name = part.name(index);
        let bytes = zstd::bulk::decompress(&self.get(&name, 2 * PART_SIZE)?, PART_SIZE as usize).ok();
        let offset = index as u64 * PART_SIZE;
        let is_sound = |it: &Vec<u8>| it.len().is_multiple_of(BLOCK_SIZE) && checksum_of(offset, it) == part.checksum.0;
        bytes.filter(is_sound).ok_or_else(|| self.unusable(&name, "is damaged"))
    }

    /// Makes `target` the database of `snapshot`.
    pub fn load(&self, snapshot: &Snapshot, target: &mut impl Target) -> Result<()> {
        let parts = self.parts(snapshot)?;
        target.resize(0)?;
        let download = |(index, part)| Ok((index as u64 * PART_SIZE, self.download(index, part)?));
        let write = |(offset, bytes): (u64, Vec<u8>)| target.write(offset, &bytes);
        in_parallel_up_to(DOWNLOADS_MAX, parts.iter().enumerate().map(Ok), download, write, Error::no_thread)?;
        target.resize(snapshot.position.state.size)
    }

    /// Like [`load`](Self::load). The newest snapshot may give way to another meanwhile.
    pub fn load_newest(&self, target: &mut impl Target) -> Result<Position> {
        loop {
            let snapshot = *self.catalog()?.newest();
            match self.load(&snapshot, target) {
                Err(error) if error.kind == ErrorKind::Corrupt && !self.catalog()?.snapshots.contains(&snapshot) => {}
                outcome => return outcome.map(|()| snapshot.position),
            }
        }
    }

    /// Stores the parts of `image` that are not in `stored`. Returns `None` if they do not add up to `position`.
    pub fn upload(
        &self,
        image: &impl Image,
        position: Position,
        stored: &[Option<Part>],
        check: impl Fn() -> Result<()>,
    ) -> Result<Option<Snapshot>> {
        let time_us = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let snapshot = Snapshot { position, id: Nonce::random()?, time_us };
        let mut parts = stored.to_vec();
        parts.resize(position.state.size.div_ceil(PART_SIZE) as usize, None);
        let lacking: Vec<_> = (0..parts.len()).filter(|index| parts[*index].is_none()).collect();
        let read = |index| check().and_then(|()| Ok((index, read_part(image, position.state.size, index)?)));
        let put = |(index, bytes): (usize, Vec<u8>)| {
            let checksum = Nonce(checksum_of(index as u64 * PART_SIZE, &bytes));
            let part = Part { lsn: position.lsn, id: snapshot.id, checksum };
            let frame = compress(&bytes).map_err(|error| Error::io("compress a snapshot", error))?;
            self.attachments.create(&part.name(index), frame)?;
            Ok((index, part))
        };
        let note = |(index, part): (usize, Part)| {
            parts[index] = Some(part);
            Ok(())
        };
        in_parallel(lacking.into_iter().map(read), put, note, Error::no_thread)?;
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if sum(&parts) != position.state.checksum {
            return Ok(None);
        }
        self.attachments.create(&index_name(&snapshot), Index { parts }.encode())?;
        Ok(Some(snapshot))
    }

    /// Deletes what no snapshot of a published `catalog` needs.
    ///
    /// A fenced primary may do this too. Its successor's snapshots are no older than the newest here, and take parts
    /// only from that one or a later one.
    pub fn sweep(&self, catalog: &Catalog) -> Result<()> {
        let mut needed = BTreeSet::new();
        for snapshot in &catalog.snapshots {
            needed.insert(index_name(snapshot));
            needed.extend(self.parts(snapshot)?.iter().enumerate().map(|(index, part)| part.name(index)));
        }
        let end = format!("{ROOT}{:020}", catalog.newest().position.lsn);
        Ok(self.attachments.delete_before(ROOT, &end, |name| needed.contains(name))?)
    }
}

fn sum(parts: &[Part]) -> u64 {
    parts.iter().fold(0, |sum, part| sum.wrapping_add(part.checksum.0))
}

fn compress(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    // The database's checksum leaves out some bytes of the header.
    compressor.include_checksum(bytes.starts_with(b"SQLite"))?;
    compressor.compress(bytes)
}
