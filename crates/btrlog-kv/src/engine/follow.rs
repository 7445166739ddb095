//! A replica applies the log's groups as commits that are durable already. So it syncs only at its checkpoints, and
//! its views work as a primary's do.

use std::error::Error as _;
use std::ops::Bound;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::time::Duration;

use btrlog::Lsn;
use btrlog::blocking::Canceller;
use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use crate::redo::{Assembler, Batch, Position};
use crate::remote::{Claimant, Groups, Source};
use crate::{Error, ErrorKind, Result};

const RETRY_DELAY_MIN: Duration = Duration::from_millis(20);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Replica {
    pub source: Source,
    pub claimant: Claimant,
    /// Its holder may wait to become the writer.
    pub standing: Mutex<()>,
    /// Its holder may apply what it reads from the log.
    following: Mutex<()>,
    /// Another thread is waiting for `following`.
    is_wanted: AtomicBool,
    canceller: Mutex<Option<Canceller>>,
}

impl Replica {
    pub fn new(source: Source, claimant: Claimant) -> Replica {
        let (standing, following, is_wanted, canceller) = Default::default();
        Replica { source, claimant, standing, following, is_wanted, canceller }
    }

    /// Ends the follower's wait for the next record.
    pub fn interrupt(&self) {
        self.canceller.lock().iter().for_each(Canceller::cancel);
    }

    /// The follower rests until the guard is dropped.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.is_wanted.store(true, SeqCst);
        self.interrupt();
        let following = self.following.lock();
        self.is_wanted.store(false, SeqCst);
        following
    }
}

impl Engine {
    pub fn pause_following(&self) -> Option<MutexGuard<'_, ()>> {
        self.replica.as_ref().map(Replica::pause)
    }

    /// Runs until the replica closes, becomes the primary, or meets something that will not pass.
    pub(super) fn keep_following(&self) -> Result<()> {
        let Some(replica) = &self.replica else { return Ok(()) };
        let (mut delay, mut failed_at) = (Duration::ZERO, None);
        while self.sleep(delay) {
            let _following = replica.following.lock();
            if !self.is_replica() {
                break;
            }
            match self.read_on(&replica.source, |start| self.follow(replica, start)) {
                Err(_) if self.is_stopping.load(SeqCst) => break,
                Err(error) if !may_pass(&error) => return Err(self.health.fail(error)),
                Err(error) if failed_at == Some(self.queue.durable_lsn()) => {
                    tracing::debug!(%error, "the replica still cannot follow its log");
                    delay = RETRY_DELAY_MAX.min(2 * delay);
                }
                Err(error) => {
                    tracing::warn!(%error, "the replica cannot follow its log, and falls behind until it can");
                    (delay, failed_at) = (RETRY_DELAY_MIN, Some(self.queue.durable_lsn()));
                }
                Ok(()) => delay = RETRY_DELAY_MIN,
            }
        }
        Ok(())
    }

    /// Returns when it is interrupted.
    fn follow(&self, replica: &Replica, start: Position) -> Result<()> {
        let source = &replica.source;
        let groups = Groups::new(source, start, source.log.follow(start.lsn + 1..));
        *replica.canceller.lock() = Some(groups.canceller());
        if replica.is_wanted.load(SeqCst) || self.is_stopping.load(SeqCst) {
            return Ok(());
        }
        let mut last = start;
        for group in groups {
            let group = group?;
            // If the log has gone back, a new primary's records continue another history than the replica's.
            if group.end.session != last.session {
                source.check_follower(last)?;
            }
            last = group.end;
            self.apply_durable(group.batch, last)?;
        }
        Ok(())
    }

    /// Applies the groups before `end`, or all that are committed. It returns how far it has read.
    pub(super) fn catch_up(&self, source: &Source, end: Bound<Lsn>) -> Result<Assembler> {
        self.read_on(source, |start| {
            if end == Bound::Excluded(start.lsn + 1) {
                return Ok(Assembler::new(start));
            }
            let mut groups = Groups::new(source, start, source.log.scan((Bound::Included(start.lsn + 1), end)));
            for group in &mut groups {
                let group = group?;
                self.apply_durable(group.batch, group.end)?;
            }
            Ok(groups.assembler)
        })
    }

    /// Runs `read` from the replica's position, and loads a snapshot whenever the log no longer reaches back to that.
    fn read_on<T>(&self, source: &Source, read: impl Fn(Position) -> Result<T>) -> Result<T> {
        let position = || self.queue.close_open_group();
        // A new replica is quicker with a snapshot, even if the log is whole.
        if position().lsn == 0 || self.is_reloading() {
            self.reload(source)?;
        }
        loop {
            match source.check_follower(position()).and_then(|()| read(position())) {
                Err(error) if error.kind() == ErrorKind::Trimmed && !self.reload(source)? => {
                    return Err(source.trimmed_past_snapshot());
                }
                Err(error) if error.kind() == ErrorKind::Trimmed => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) fn apply_durable(&self, batch: Batch, end: Position) -> Result<()> {
        let show = |version, _| {
            // A reload ends before it shows, or a checkpoint that is asked for afterwards could still be left out.
            self.is_reloading.store(false, SeqCst);
            self.applied.store(version, Release);
            self.queue.move_to(version, end);
        };
        self.apply(batch, None, show).map(drop)
    }
}

/// Whether waiting may help: for the nodes or the store, a new key, or room on the disk.
fn may_pass(error: &Error) -> bool {
    let is_the_logs = error.source().is_some_and(|cause| cause.is::<btrlog::Error>());
    match error.kind() {
        _ if error.needs_reopen() => false,
        ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::DiskFull => true,
        kind => kind == ErrorKind::Other && is_the_logs,
    }
}
