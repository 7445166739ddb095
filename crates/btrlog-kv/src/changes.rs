//! The feed of changes, which is the log, filtered.

use std::fmt;
use std::task::{Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use btrlog::Lsn;
use btrlog::blocking::{Log, Scan};

use crate::redo::{Batch, Position, check_key};
use crate::remote::{Group, Groups, Source};
use crate::{Error, ErrorKind, Result};

/// The changes under a prefix that became durable at one position: those of one transaction, or of several that
/// shared a sync, in their order. It never has only part of a transaction.
pub struct Commit(Group);

impl Commit {
    /// To resume after this commit, start a feed from here.
    pub fn position(&self) -> Lsn {
        self.0.end.lsn
    }

    /// When it was made, by its primary's clock. Commits of btrlog 0.1.0 have no time.
    pub fn time(&self) -> Option<SystemTime> {
        self.0.time
    }

    /// Each key with its new value, or with `None` if it was deleted, even if it was not there.
    pub fn changes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.0.batch.ops()
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commit").field("position", &self.position()).finish_non_exhaustive()
    }
}

/// The commits that change keys under a prefix, in order and without gaps, across changes of primary. It reads only
/// the log, so it needs no directory, and only the right to read.
///
/// After [`Unavailable`](ErrorKind::Unavailable), the next item is another try. Any other error is the last item. It is
/// [`Trimmed`](ErrorKind::Trimmed) if a snapshot has taken the place of the next commit, which
/// [`Options::retain`](crate::Options::retain) puts off.
#[derive(Debug)]
#[must_use = "it reads nothing until it is iterated over"]
pub struct Changes {
    source: Source,
    groups: Groups,
    prefix: Vec<u8>,
    has_failed: bool,
}

impl Changes {
    /// Every commit after the position `after`, which is 0 for all. It waits for those still to come.
    pub fn follow(log: &Log, prefix: impl AsRef<[u8]>, after: Lsn) -> Result<Changes> {
        Changes::new(log, prefix.as_ref(), after, |first| log.follow(first..))
    }

    /// Like [`follow`](Changes::follow), but it ends after the commits that are durable by now.
    pub fn scan(log: &Log, prefix: impl AsRef<[u8]>, after: Lsn) -> Result<Changes> {
        Changes::new(log, prefix.as_ref(), after, |first| log.scan(first..))
    }

    fn new(log: &Log, prefix: &[u8], after: Lsn, read_from: impl FnOnce(Lsn) -> Scan) -> Result<Changes> {
        check_key(prefix)?;
        let source = Source::of(log)?;
        source.check_database()?;
        // A follower would wait for that position, and leave out all before it.
        if after > 0 && log.read(after).is_err_and(|error| error.kind() == btrlog::ErrorKind::NotFound) {
            return Err(source.beyond_end(after));
        }
        let start = Position { lsn: after, ..Position::default() };
        let groups = Groups::new(&source, start, read_from(after.saturating_add(1)));
        Ok(Changes { source, groups, prefix: prefix.to_vec(), has_failed: false })
    }

    /// Where to resume. It also moves past commits that change nothing under the prefix.
    pub fn last_position(&self) -> Lsn {
        self.groups.assembler.whole.lsn
    }

    /// Like [`next`](Iterator::next), but [`Pending`](Poll::Pending) if that would take longer than `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Option<Result<Commit>>> {
        let deadline = Instant::now().checked_add(timeout);
        while !self.has_failed {
            let group = match ready!(self.groups.next_before(deadline)) {
                Some(Ok(group)) => group,
                Some(Err(error)) => return Poll::Ready(Some(Err(self.explain(error)))),
                None => break,
            };
            let mut batch = Batch::default();
            let wanted = group.batch.ops().filter(|(key, _)| key.starts_with(&self.prefix));
            wanted.for_each(|(key, value)| batch.push(key, value));
            if !batch.0.is_empty() {
                return Poll::Ready(Some(Ok(Commit(Group { batch, ..group }))));
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Poll::Pending;
            }
        }
        Poll::Ready(None)
    }

    fn explain(&mut self, error: Error) -> Error {
        self.has_failed = error.kind() != ErrorKind::Unavailable;
        if error.kind() != ErrorKind::Trimmed {
            return error;
        }
        let problem = format!(
            "no longer has the commits after position {}: read the data again, from a replica or a copy, and go on from \
             its position. To keep commits for longer, give the primary `Options::retain`",
            self.last_position()
        );
        self.source.refuse(ErrorKind::Trimmed, &problem)
    }
}

impl Iterator for Changes {
    type Item = Result<Commit>;

    fn next(&mut self) -> Option<Result<Commit>> {
        match self.next_timeout(Duration::MAX) {
            Poll::Ready(item) => item,
            Poll::Pending => unreachable!("there is no timeout"),
        }
    }
}
