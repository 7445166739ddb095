//! Bringing a replica to the newest snapshot, when the log no longer has what it lacks.
//!
//! It writes only what differs, and all of that as one commit. So views go on seeing the old data, for as long as the
//! history can hold it, and no checkpoint is taken meanwhile, so a crash leaves the old data too.

use std::iter::Peekable;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::Engine;
use crate::keys::{Key, Keyspace};
use crate::redo::{Batch, Position};
use crate::remote::{Groups, Snapshot, Source};
use crate::{Entry, Error, ErrorKind, Range, Result};

/// The differences are applied in pieces of about this size.
const PIECE_SIZE: usize = 256 << 10;

impl Engine {
    pub(super) fn is_reloading(&self) -> bool {
        self.is_reloading.load(SeqCst)
    }

    pub(super) fn check_not_reloading(&self) -> Result<()> {
        if self.is_reloading() {
            return Err(ErrorKind::Unavailable
                .because("the replica has fallen behind its log, and is loading a snapshot: try again later"));
        }
        Ok(())
    }

    /// Returns false if no snapshot is ahead of the replica. After a failure, nothing but another reload may follow.
    pub(super) fn reload(&self, source: &Source) -> Result<bool> {
        let ahead = || Ok::<_, Error>(source.newest_snapshot()?.filter(|it| it.lsn > self.queue.durable_lsn()));
        let Some(mut snapshot) = ahead()? else {
            return if self.is_reloading() { Err(source.missing()) } else { Ok(false) };
        };
        if self.queue.durable_lsn() > 0 {
            tracing::warn!(log = source.log.name(), "the log was trimmed past the replica, which loads a snapshot");
        }
        let end = loop {
            let error = match self.load(source, &snapshot) {
                Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Trimmed) => error,
                loaded => break loaded?,
            };
            // A newer snapshot removes this one, and the records after it.
            match ahead()?.filter(|newest| *newest != snapshot) {
                Some(newest) => snapshot = newest,
                None if error.kind() == ErrorKind::Trimmed => return Err(source.trimmed_past_snapshot()),
                None => return Err(error),
            }
        };
        self.snapshots_loaded.fetch_add(1, Relaxed);
        self.apply_durable(Batch::default(), end)?;

        self.checkpoint().map(|_| true)
    }

    /// Returns the point that the tree has reached.
    fn load(&self, source: &Source, snapshot: &Snapshot) -> Result<Position> {
        source.check_snapshot(snapshot)?;
        {
            let _checkpointer = self.checkpointer.lock();
            self.is_reloading.store(true, SeqCst);
        }
        // This view sees what has been loaded, by an earlier attempt too. All changes are behind the range's cursor.
        let view = self.tree.view(|| self.applied.load(Acquire) + 1).expect("no later version exists");
        let own = Range::everything(view).peekable();
        let mut merge = Merge { engine: self, own, piece: Batch::default() };
        source.download(snapshot, |ops| {
            self.check_not_stopping()?;
            ops?.sets().try_for_each(|(key, value)| merge.set(key, value))
        })?;
        merge.finish()?;
        // A snapshot is not of one moment, and only the records up to `until` make it so.
        let mut end = snapshot.start();
        if end.lsn < snapshot.until {
            for group in Groups::new(source, end, source.log.scan(end.lsn + 1..=snapshot.until)) {
                let group = group?;
                self.check_not_stopping()?;
                self.apply_unseen(group.batch)?;
                end = group.end;
            }
        }
        if end.lsn < snapshot.until {
            return Err(Error::damaged(format!("the log lacks record {}, which its snapshot needs", snapshot.until)));
        }
        Ok(end)
    }

    /// Makes changes part of the next version, and leaves that unfinished.
    fn apply_unseen(&self, batch: Batch) -> Result<()> {
        self.apply(batch, None, |_, _| {}).map(drop)
    }
}

/// Walks the tree beside a snapshot, and changes it where they differ.
struct Merge<'a, Own: Iterator> {
    engine: &'a Engine,
    own: Peekable<Own>,
    piece: Batch,
}

impl<Own: Iterator<Item = Result<(Keyspace, Entry)>>> Merge<'_, Own> {
    /// The keys must come in order.
    fn set(&mut self, key: Key<'_>, value: Option<&[u8]>) -> Result<()> {
        while let Some(own) = self.own.next_if(|own| !own.as_ref().is_ok_and(|own| key_of(own) > key)) {
            let own = own?;
            if key_of(&own) < key {
                self.change(key_of(&own), None)?;
            } else if Some(own.1.value()) == value {
                return Ok(());
            }
        }
        self.change(key, value)
    }

    fn finish(mut self) -> Result<()> {
        while let Some(own) = self.own.next() {
            self.change(key_of(&own?), None)?;
        }
        self.engine.apply_unseen(self.piece)
    }

    fn change(&mut self, key: Key<'_>, value: Option<&[u8]>) -> Result<()> {
        self.piece.push(key, value);
        if self.piece.0.len() >= PIECE_SIZE {
            self.engine.apply_unseen(std::mem::take(&mut self.piece))
        } else {
            Ok(())
        }
    }
}

fn key_of((space, entry): &(Keyspace, Entry)) -> Key<'_> {
    Key { space: *space, bytes: entry.key() }
}
