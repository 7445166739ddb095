//! The feed of changes, which is the log, filtered.

use std::fmt;
use std::task::{Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use btrlog::Lsn;
use btrlog::blocking::{Log, Scan};

use crate::keys::{Key, Scope, check_key};
use crate::redo::{Batch, Op, Position};
use crate::remote::{Group, Groups, Source};
use crate::span::Span;
use crate::{Error, ErrorKind, Result};

/// What a commit has done in a table, which is `None` for the unnamed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Change<'a> {
    /// A key has got a value.
    Put { table: Option<&'a str>, key: &'a [u8], value: &'a [u8] },
    /// A key was deleted, even if it was not there.
    Delete { table: Option<&'a str>, key: &'a [u8] },
    /// The keys from `start` up to, and without, `end` were deleted. Without an `end`, that goes to the table's last.
    DeleteRange { table: Option<&'a str>, start: &'a [u8], end: Option<&'a [u8]> },
}

impl<'a> Change<'a> {
    /// The table's name, or `None` for the unnamed one.
    pub fn table(&self) -> Option<&'a str> {
        let (Change::Put { table, .. } | Change::Delete { table, .. } | Change::DeleteRange { table, .. }) = self;
        *table
    }

    fn of(op: Op<'a>) -> Change<'a> {
        let (Op::Set(stored, _) | Op::Clear(stored, _)) = op;
        let (table, key) = stored.split().expect("the record has been parsed");
        match op {
            Op::Set(_, Some(value)) => Change::Put { table, key, value },
            Op::Set(_, None) => Change::Delete { table, key },
            Op::Clear(_, end) => {
                let prefix = &stored.bytes[..stored.bytes.len() - key.len()];
                Change::DeleteRange { table, start: key, end: end.and_then(|end| end.strip_prefix(prefix)) }
            }
        }
    }
}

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

    /// What it has done, to be applied in this order. A range is cut down to the feed's prefix.
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.0.batch.ops().map(Change::of)
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commit").field("position", &self.position()).finish_non_exhaustive()
    }
}

/// The commits that change keys under a prefix, in any table, in order and without gaps, across changes of primary.
/// It reads only the log, so it needs no directory, and only the right to read.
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
    /// If this is set, other tables are left out.
    table: Option<Option<String>>,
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
        Ok(Changes { source, groups, prefix: prefix.to_vec(), table: None, has_failed: false })
    }

    /// Leaves out all tables but this one, which is `None` for the unnamed one.
    pub fn only_table(self, table: Option<&str>) -> Result<Changes> {
        table.map(Scope::named).transpose()?;
        Ok(Changes { table: Some(table.map(str::to_owned)), ..self })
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
            group.batch.ops().for_each(|op| self.pass_on(op, &mut batch));
            if !batch.0.is_empty() {
                return Poll::Ready(Some(Ok(Commit(Group { batch, ..group }))));
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Poll::Pending;
            }
        }
        Poll::Ready(None)
    }

    /// Adds as much of a change to `batch` as is wanted.
    fn pass_on(&self, op: Op<'_>, batch: &mut Batch) {
        let (Op::Set(stored, _) | Op::Clear(stored, _)) = op;
        let (table, key) = stored.split().expect("the record has been parsed");
        match op {
            _ if self.table.as_ref().is_some_and(|wanted| wanted.as_deref() != table) => {}
            Op::Set(_, value) if key.starts_with(&self.prefix) => batch.push(stored, value),
            Op::Set(..) => {}
            Op::Clear(_, end) => {
                let scope = table.map_or(Ok(Scope::UNNAMED), Scope::named).expect("the record has been parsed");
                let wanted = Span::prefix(&self.prefix).within(&scope);
                let end = end.into_iter().chain(wanted.end.as_deref()).min();
                batch.push_clear(&Span::between(Key::max(stored, wanted.first()), end));
            }
        }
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
