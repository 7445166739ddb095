//! A snapshot's objects: puts in key order, compressed.

use std::collections::VecDeque;
use std::thread::{self, Scope, ScopedJoinHandle};

use btrlog::Lsn;
use btrlog_proto::Nonce;
use btrlog_proto::store::{Request, Response};

use super::{Remote, Snapshot};
use crate::codec::{crc32, u32_at};
use crate::redo::{Batch, Ops, Replay};
use crate::{Error, ErrorKind, Result, TRANSACTION_SIZE_MAX};

const MAGIC: &[u8; 8] = b"btrkvobj";
const VERSION: u32 = 1;
const HEADER_SIZE: usize = 16;
const TRANSFERS_MAX: usize = 4;
const LISTING_SIZE: usize = 1000;

/// Where the objects of one attempt at a snapshot go.
#[derive(Clone, Copy, Debug)]
pub struct Upload {
    pub lsn: Lsn,
    pub id: Nonce,
}

impl Remote {
    /// The LSN leads, so that one listing finds all older snapshots first.
    fn snapshot_folder(&self, Upload { lsn, id }: Upload) -> String {
        format!("{}snapshot/{lsn:020}-{id}/", self.folder)
    }

    /// Returns each object's size and checksum.
    pub fn upload(&self, upload: Upload, batches: impl Iterator<Item = Result<Batch>>) -> Result<Vec<(u64, u32)>> {
        let (folder, mut objects) = (self.snapshot_folder(upload), Vec::new());
        let put = |(index, batch): (usize, Batch)| {
            let size = batch.0.len() as u32;
            let compressed = lz4_flex::block::compress(&batch.0);
            let object = [&MAGIC[..], &VERSION.to_le_bytes(), &size.to_le_bytes(), &compressed].concat();
            let summary = (object.len() as u64, crc32(&object));
            // The folder is this attempt's own, so an object that exists is from a retry.
            self.ask(Request::Create { key: format!("{folder}{index:08}"), body: vec![object.into()] })?;
            Ok(summary)
        };
        let inputs = batches.enumerate().map(|(index, batch)| Ok((index, batch?)));
        in_parallel(inputs, put, |summary| {
            objects.push(summary);
            Ok(())
        })?;
        Ok(objects)
    }

    pub(super) fn download(&self, snapshot: &Snapshot, replay: &Replay<'_>) -> Result<()> {
        let folder = self.snapshot_folder(Upload { lsn: snapshot.lsn, id: snapshot.id });
        let damaged = |key: &str, why: &str| {
            let advice = "take a new snapshot on the primary, or put it back from a backup";
            ErrorKind::Corrupt.because(format!("the snapshot's object {key} {why}: {advice}"))
        };
        let get = |(index, &(size, checksum)): (usize, &(u64, u32))| {
            let key = format!("{folder}{index:08}");
            // Generous, so that an object of the wrong size is reported as damaged.
            let size_max = size.saturating_add(1 << 20);
            let Response::Object(object) = self.ask(Request::Get { key: key.clone(), size_max })? else {
                return Err(damaged(&key, "is missing"));
            };
            if object.len() < HEADER_SIZE || !object.starts_with(MAGIC) || crc32(&object) != checksum {
                return Err(damaged(&key, "is damaged"));
            }
            if u32_at(&object, 8) != VERSION {
                return Err(Error::newer(key, u32_at(&object, 8)));
            }
            let size = (u32_at(&object, 12) as usize).min(TRANSACTION_SIZE_MAX);
            let bytes = lz4_flex::block::decompress(&object[HEADER_SIZE..], size);
            Ok((bytes.map_err(|_| damaged(&key, "is malformed"))?, key))
        };
        in_parallel(snapshot.objects.iter().enumerate().map(Ok), get, |(bytes, key)| {
            replay.apply(Ops::parse(&bytes).ok_or_else(|| damaged(&key, "is malformed"))?)
        })
    }

    /// Removes the records and the snapshots that `newest` has made needless, unfinished ones too. Those that reach
    /// further stay: they may be a new primary's.
    pub fn clean_behind(&self, newest: &Snapshot) -> Result<()> {
        self.hold_after(newest.lsn)?;
        self.log.trim(newest.lsn + 1)?;
        let (prefix, mut after) = (format!("{}snapshot/", self.folder), None);
        let own = self.snapshot_folder(Upload { lsn: newest.lsn, id: newest.id });
        let end = format!("{prefix}{:020}", newest.lsn + 1);
        loop {
            let list = Request::List { prefix: prefix.clone(), after: after.take(), limit: LISTING_SIZE };
            let Response::Listed(entries) = self.ask(list)? else { return Ok(()) };
            after = entries.get(LISTING_SIZE - 1).map(|last| last.key.clone()).filter(|key| *key < end);
            let keys = entries.into_iter().map(|entry| entry.key).filter(|key| *key < end && !key.starts_with(&own));
            in_parallel(keys.map(Ok), |key| self.ask(Request::Delete { key }), |_| Ok(()))?;
            if after.is_none() {
                return Ok(());
            }
        }
    }
}

/// Runs `work` on a few inputs at once, and hands the results to `finish` in order.
fn in_parallel<I: Send, O: Send>(
    inputs: impl Iterator<Item = Result<I>>,
    work: impl Fn(I) -> Result<O> + Sync,
    mut finish: impl FnMut(O) -> Result<()>,
) -> Result<()> {
    fn join<O>(running: ScopedJoinHandle<'_, O>) -> O {
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
    let work = &work;
    thread::scope(|scope: &Scope<'_, '_>| {
        let mut running = VecDeque::new();
        for input in inputs {
            if running.len() == TRANSFERS_MAX {
                finish(join(running.pop_front().expect("it is full"))?)?;
            }
            let input = input?;
            let spawned = thread::Builder::new().spawn_scoped(scope, move || work(input));
            running.push_back(spawned.map_err(|error| Error::io("start a thread", error))?);
        }
        running.into_iter().try_for_each(|running| finish(join(running)?))
    })
}
