//! A snapshot's objects: puts in key order, compressed.

use btrlog::{Lsn, Nonce};
use btrlog_io::in_parallel;

use super::catalog::Catalog;
use super::{Primary, Snapshot, Source};
use crate::codec::{crc32, u32_at};
use crate::redo::{Batch, Ops};
use crate::{Error, ErrorKind, Result, SnapshotInfo, TRANSACTION_SIZE_MAX};

const MAGIC: &[u8; 8] = b"btrkvobj";
/// Version 2 has added the keys of named tables.
const VERSION: u32 = 2;
const HEADER_SIZE: usize = 16;

/// Where the objects of one attempt at a snapshot go.
#[derive(Clone, Copy, Debug)]
pub struct Upload {
    pub lsn: Lsn,
    pub id: Nonce,
}

impl Upload {
    /// The LSN leads, so that one listing finds all older snapshots first.
    fn folder(self) -> String {
        format!("snapshot/{:020}-{}/", self.lsn, self.id)
    }
}

impl Snapshot {
    fn folder(&self) -> String {
        Upload { lsn: self.lsn, id: self.id }.folder()
    }

    pub fn info(&self) -> SnapshotInfo {
        let objects = self.objects.len() as u64;
        let bytes = self.objects.iter().map(|(size, _)| size).sum();
        SnapshotInfo { lsn: self.lsn, entries: self.entries, objects, bytes }
    }
}

impl Source {
    /// Returns each object's size and checksum.
    pub fn upload(&self, upload: Upload, batches: impl Iterator<Item = Result<Batch>>) -> Result<Vec<(u64, u32)>> {
        let folder = upload.folder();
        let mut objects = Vec::new();
        let put = |(index, batch): (usize, Batch)| {
            let size = batch.0.len() as u32;
            let compressed = lz4_flex::block::compress(&batch.0);
            let object = [&MAGIC[..], &VERSION.to_le_bytes(), &size.to_le_bytes(), &compressed].concat();
            let summary = (object.len() as u64, crc32(&object));
            // The folder is this attempt's own, so an object that exists is from a retry.
            self.attachments.create(&format!("{folder}{index:08}"), object)?;
            Ok::<_, Error>(summary)
        };
        let inputs = batches.enumerate().map(|(index, batch)| Ok((index, batch?)));
        let note = |summary| {
            objects.push(summary);
            Ok(())
        };
        in_parallel(inputs, put, note, no_thread)?;
        Ok(objects)
    }

    /// Hands `take` each object's entries in order, or what is wrong with it.
    pub fn download(&self, snapshot: &Snapshot, mut take: impl FnMut(Result<Ops<'_>>) -> Result<()>) -> Result<()> {
        let folder = snapshot.folder();
        let damaged = |key: &str, why: &str| {
            let advice = "take a new snapshot on the primary, or put it back from a backup";
            ErrorKind::Corrupt.because(format!("the snapshot's object {key} {why}: {advice}"))
        };
        let get = |(index, &(size, checksum)): (usize, &(u64, u32))| {
            let name = format!("{folder}{index:08}");
            let key = self.attachments.key(&name);
            // The limit is generous, so that an object of the wrong size is reported as damaged.
            let size_max = size.saturating_add(1 << 20);
            let Some(object) = self.attachments.get(&name, size_max)? else {
                return Err(damaged(&key, "is missing"));
            };
            if object.len() < HEADER_SIZE || !object.starts_with(MAGIC) || crc32(&object) != checksum {
                return Err(damaged(&key, "is damaged"));
            }
            if !(1..=VERSION).contains(&u32_at(&object, 8)) {
                return Err(Error::newer(key, u32_at(&object, 8)));
            }
            let size = (u32_at(&object, 12) as usize).min(TRANSACTION_SIZE_MAX);
            let bytes = lz4_flex::block::decompress(&object[HEADER_SIZE..], size);
            Ok((bytes.map_err(|_| damaged(&key, "is malformed"))?, key))
        };
        in_parallel(
            snapshot.objects.iter().enumerate().map(Ok),
            |object| Ok(get(object)),
            |fetched: Result<_>| match fetched {
                Ok((bytes, key)) => {
                    let puts = Ops::parse(&bytes).filter(|ops| ops.clone().clears().next().is_none());
                    take(puts.ok_or_else(|| damaged(&key, "is malformed")))
                }
                Err(error) => take(Err(error)),
            },
            no_thread,
        )
    }
}

impl Primary {
    /// Removes the records and the snapshots that the catalog no longer needs, unfinished ones too. Those that reach
    /// further than its newest stay: they may be a new primary's.
    pub fn clean_behind(&self, catalog: &Catalog) -> Result<()> {
        let Some(newest) = &catalog.snapshot else { return Ok(()) };
        self.trim_through(catalog.needs_records_after())?;
        let kept: Vec<_> = catalog.snapshots().map(Snapshot::folder).collect();
        let end = format!("snapshot/{:020}", newest.lsn + 1);
        let is_kept = |name: &str| kept.iter().any(|folder| name.starts_with(folder));
        Ok(self.source.attachments.delete_before("snapshot/", &end, is_kept)?)
    }
}

fn no_thread(error: std::io::Error) -> Error {
    Error::io("start a thread", error)
}
