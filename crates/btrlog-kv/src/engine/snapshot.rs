//! Taking a snapshot for the store. It reads the live tree piece by piece, so it holds up neither commits nor
//! checkpoints.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use btrlog::Nonce;

use super::Engine;
use crate::codec::random;
use crate::keys::{Key, Keyspace};
use crate::redo::{Batch, Position};
use crate::remote::{Primary, Snapshot, Upload};
use crate::span::{End, Span};
use crate::{ErrorKind, Range, Result, SnapshotInfo};

impl Engine {
    pub fn upload_snapshot(&self) -> Result<SnapshotInfo> {
        self.upload_snapshot_in(Duration::ZERO)
    }

    /// It trims the log no sooner than `grace` after the snapshot's start.
    pub(super) fn upload_snapshot_in(&self, grace: Duration) -> Result<SnapshotInfo> {
        self.check_writable()?;
        let local =
            || ErrorKind::Invalid.because("only a database with a log has snapshots; this one's redo log is local");
        let primary = self.primary().ok_or_else(local)?;
        let _uploading = self.uploading.lock();
        // Starting at a checkpoint means that trimming takes nothing that this directory's own recovery needs.
        let start = self.checkpoint()?;
        let started_at = Instant::now();
        let mut catalog = primary.review()?;
        if catalog.snapshot.as_ref().is_none_or(|newest| newest.lsn < start.lsn) {
            let snapshot = self.upload(primary, start)?;
            while started_at.elapsed() < grace && self.sleep(grace.saturating_sub(started_at.elapsed())) {}
            self.check_not_stopping()?;
            catalog = primary.publish(snapshot)?;
        }
        primary.clean_behind(&catalog)?;
        Ok(catalog.snapshot.expect("there is one by now").info())
    }

    /// Replaces a snapshot that has commits which the log has lost, since no restore works until then.
    pub(super) fn replace_lost_snapshot(&self) -> Result<()> {
        // The new one has to pass the old one.
        if let Err(error) = self.sync().and_then(|()| self.upload_snapshot()) {
            self.health.check()?;
            tracing::warn!(%error, "the log has lost commits of its snapshot, and no restore works until there is a new one");
        }
        Ok(())
    }

    /// Once the log is as large as the data, a snapshot at most doubles what is written, and halves a restore.
    pub(super) fn is_snapshot_due(&self) -> bool {
        let Some(primary) = self.primary() else { return false };
        let stats = self.stats();
        let size = self.options.tuning.snapshot_after.max(stats.pages_used * stats.page_size as u64);
        self.queue.log_bytes().saturating_sub(primary.covered_bytes()) >= size
    }

    fn upload(&self, primary: &Primary, start: Position) -> Result<Snapshot> {
        let upload = Upload { lsn: start.lsn, id: Nonce(random()?) };
        let mut rest = Vec::from([Keyspace::Named, Keyspace::Unnamed].map(Span::all));
        let mut entries = 0;
        let objects = primary
            .source
            .upload(upload, std::iter::from_fn(|| self.next_object(&mut rest, &mut entries).transpose()))?;
        let (version, until) = {
            let _commit_lock = self.commit_lock.lock();
            (self.applied.load(Relaxed), self.queue.close_open_group())
        };
        // It may hold commits that the log could still lose.
        self.queue.wait(version)?;
        Ok(Snapshot {
            lsn: start.lsn,
            session: Nonce(start.session),
            until: until.lsn,
            until_session: Nonce(until.session),
            time_us: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            log_bytes: start.bytes,
            id: upload.id,
            entries,
            objects,
        })
    }

    /// Takes entries off the front of the last span in `rest`, and removes that once it has none.
    fn next_object(&self, rest: &mut Vec<Span>, entries: &mut u64) -> Result<Option<Batch>> {
        let mut batch = Batch::default();
        'view: while let Some(span) = rest.last_mut() {
            self.check_not_stopping()?;
            for entry in Range::new(self.unchecked_view().map(Arc::new), span.clone(), None) {
                let entry = match entry {
                    Err(error) if error.kind() == ErrorKind::Conflict => continue 'view,
                    entry => entry?,
                };
                batch.push(Key { space: span.space, bytes: entry.key() }, Some(entry.value()));
                span.stop_before(entry.key(), End::Back);
                *entries += 1;
                if batch.0.len() >= self.options.tuning.snapshot_object_size {
                    return Ok(Some(batch));
                }
            }
            rest.pop();
        }
        Ok(Some(batch).filter(|batch| !batch.0.is_empty()))
    }
}
