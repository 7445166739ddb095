//! Reading WAL by position.

use std::ops::Range;

use btrlog::{ErrorKind, Record};

use super::record::Run;
use super::{Archive, Catalog, Meaning, Patches, Timeline, Walker};
use crate::{Position, Result};

/// What a walk up to some end has found.
#[derive(Debug)]
pub struct Tail {
    /// Where the walk began.
    pub start: Position,
    pub walker: Walker,
    /// The start of the last record that ends a transaction.
    pub last_commit: Option<Position>,
    /// All the patches that a restore might apply to this WAL.
    pub patches: Patches,
}

/// How far the log has a timeline.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub position: Position,
    /// False if a bridge may have committed more.
    pub is_certain: bool,
}

impl Archive {
    /// The timeline's end in the log, as far as that is known without waiting for the nodes.
    pub fn end_of(&self, timeline: &Timeline) -> Result<End> {
        self.known_end_of(timeline).map(|(end, _)| end)
    }

    /// Also returns the LSN that would follow.
    fn known_end_of(&self, timeline: &Timeline) -> Result<(End, btrlog::Lsn)> {
        if let Some(position) = timeline.end {
            return Ok((End { position, is_certain: true }, 0));
        }
        let info = self.log.info()?;
        let position = match info.committed_lsn < timeline.first_lsn {
            true => timeline.start,
            false => self.end_in(timeline, &self.log.read(info.committed_lsn)?)?,
        };
        Ok((End { position, is_certain: info.complete }, info.committed_lsn + 1))
    }

    /// Of all that was acknowledged before this call, under a busy bridge too.
    pub(crate) fn settled_end_of(&self, timeline: &Timeline) -> Result<Position> {
        let (End { mut position, is_certain }, next) = self.known_end_of(timeline)?;
        if is_certain {
            return Ok(position);
        }
        for record in self.log.scan(next..) {
            let record = record.map_err(|error| match error.kind() {
                ErrorKind::Unavailable => self.refuse(
                    ErrorKind::Unavailable,
                    "its last commits cannot be read now: run `btrlog status`, and try again",
                ),
                _ => error.into(),
            })?;
            if record.lsn() >= timeline.first_lsn {
                position = self.end_in(timeline, &record)?;
            }
        }
        Ok(position)
    }

    fn end_in(&self, timeline: &Timeline, record: &Record) -> Result<Position> {
        match Run::of(record)? {
            run if run.timeline == timeline.id => Ok(run.end),
            _ => Err(self.refuse(ErrorKind::Unavailable, "a new timeline has just begun: try again")),
        }
    }

    /// Hands `take` all of `range` as a server on `timeline` saw it, in order, or fails.
    pub(crate) fn read(
        &self,
        catalog: &Catalog,
        timeline: &Timeline,
        range: Range<Position>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.read_while(catalog, timeline, range, |bytes| take(bytes).map(|()| true))
    }

    /// Like `read`, until `take` returns false.
    pub(crate) fn read_while(
        &self,
        catalog: &Catalog,
        timeline: &Timeline,
        range: Range<Position>,
        mut take: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<()> {
        let Some(pieces) = catalog.pieces(timeline, range.clone()) else {
            let (id, Range { start, end }) = (timeline.id, range);
            let problem = format!("it does not keep timeline {id} from {start} to {end}: restore from a later backup");
            return Err(self.refuse(ErrorKind::Trimmed, problem));
        };
        for (owner, range) in pieces {
            if !self.read_piece(owner, range, catalog.system.segment_size, &mut take)? {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn read_all(&self, catalog: &Catalog, timeline: &Timeline, range: Range<Position>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(catalog, timeline, range, |part| {
            bytes.extend_from_slice(part);
            Ok(())
        })?;
        Ok(bytes)
    }

    fn read_piece(
        &self,
        owner: &Timeline,
        Range { start: mut next, end }: Range<Position>,
        segment_size: u64,
        take: &mut impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<bool> {
        let entries = self.entries(owner, Position(end.0.next_multiple_of(segment_size)))?;
        // Without an end, a scan would fetch several segments ahead.
        let last = entries.iter().find(|entry| entry.0 >= end).map_or(u64::MAX, |entry| entry.1);
        let entries = if entries.iter().any(|entry| entry.0 <= next) { entries } else { self.entries(owner, next)? };
        let first = entries.iter().find(|entry| entry.0 <= next).map_or(0, |entry| entry.1).max(owner.first_lsn);

        // The first scan needs no node for what the store has. The second does without the index, should that be wrong.
        let scans: [&dyn Fn() -> _; 2] =
            [&|| self.log.scan_partial(first..=last), &|| self.log.scan(owner.first_lsn..)];
        for scan in scans {
            for record in scan() {
                let record = match record {
                    // The index may point past the log's end.
                    Err(error) if error.kind() == ErrorKind::NotFound && first > owner.first_lsn => break,
                    record => record?,
                };
                let run = Run::of(&record)?;
                if run.timeline != owner.id || run.start > next {
                    break;
                }
                for part in run.parts(next..end) {
                    if !take(part)? {
                        return Ok(false);
                    }
                }
                next = next.max(run.end);
                if next >= end {
                    return Ok(true);
                }
            }
        }
        let lack = format!("it lacks timeline {}'s WAL at {next}", owner.id);
        Err(self.refuse(ErrorKind::Corrupt, format!("{lack}: run `btrlog verify`")))
    }

    /// Walks the WAL records that lie before `end`, from ever further back, until it has found `enough` or has
    /// begun at the segment of `oldest`.
    pub(crate) fn examine(
        &self,
        catalog: &Catalog,
        timeline: &Timeline,
        Range { start: oldest, end }: Range<Position>,
        enough: impl Fn(&Tail) -> bool,
    ) -> Result<Tail> {
        let (size, mut reach) = (catalog.system.segment_size, 1);
        loop {
            let start = Position(end.0.saturating_sub(reach)).max(oldest.min(end)).floor(size);
            let mut walker = Walker::new(&catalog.system, start);
            let mut last_commit = None;
            let mut patches = Patches::default();
            self.read(catalog, timeline, start..end, |bytes| {
                walker.feed(bytes, |record, meaning| match meaning {
                    Meaning::Transaction(_) => last_commit = Some(record.start),
                    Meaning::Tablespace(tablespace) => patches.bytes.extend(tablespace.patches.bytes),
                    _ => {}
                })
            })?;
            let tail = Tail { start, walker, last_commit, patches };
            if enough(&tail) || start <= oldest {
                return Ok(tail);
            }
            reach = reach.saturating_mul(2).max(size + 1);
        }
    }
}
