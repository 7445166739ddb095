//! Reading WAL by position.

use std::ops::Range;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, LogInfo};

use super::record::Run;
use super::walk::{Findings, Walker};
use super::{Archive, Catalog, Timeline};
use crate::{Position, Result};

const SETTLING_TIME: Duration = Duration::from_secs(2);

/// How far the log has a timeline.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub position: Position,
    /// False if a bridge may have committed more.
    pub is_certain: bool,
}

impl Archive {
    pub fn end_of(&self, timeline: &Timeline) -> Result<End> {
        self.end_by(timeline, || Ok(self.log.info()?))
    }

    /// Like `end_of`, but under a busy bridge it is certain too: of all that had committed before this call.
    pub(crate) fn settled_end_of(&self, timeline: &Timeline) -> Result<End> {
        self.end_by(timeline, || {
            let (mut info, mut advances, began) = (self.log.info()?, 0, Instant::now());
            while !info.complete && began.elapsed() < SETTLING_TIME {
                std::thread::sleep(SETTLING_TIME / 20);
                let before = std::mem::replace(&mut info, self.log.info()?).committed_lsn;
                // Only a living writer moves the end beyond what is archived, again and again.
                advances += u32::from(info.committed_lsn > before.max(info.archived_lsn));
                info.complete |= advances == 2;
            }
            Ok(info)
        })
    }

    fn end_by(&self, timeline: &Timeline, survey: impl FnOnce() -> Result<LogInfo>) -> Result<End> {
        if let Some(position) = timeline.end {
            return Ok(End { position, is_certain: true });
        }
        let info = survey()?;
        if info.committed_lsn < timeline.first_lsn {
            return Ok(End { position: timeline.start, is_certain: info.complete });
        }
        let record = self.log.read(info.committed_lsn)?;
        match Run::of(&record)? {
            run if run.timeline == timeline.id => Ok(End { position: run.end(), is_certain: info.complete }),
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
        let Some(pieces) = catalog.pieces(timeline, range.clone()) else {
            let (id, Range { start, end }) = (timeline.id, range);
            let problem = format!("it does not keep timeline {id} from {start} to {end}: restore from a later backup");
            return Err(self.refuse(ErrorKind::Trimmed, problem));
        };
        let segment_size = catalog.system.segment_size;
        pieces.into_iter().try_for_each(|(owner, range)| self.read_piece(owner, range, segment_size, &mut take))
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
        take: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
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
                if run.end() > next {
                    take(&run.bytes[(next - run.start) as usize..(run.end().min(end) - run.start) as usize])?;
                    next = run.end();
                }
                if next >= end {
                    return Ok(());
                }
            }
        }
        let lack = format!("it lacks timeline {}'s WAL at {next}", owner.id);
        Err(self.refuse(ErrorKind::Corrupt, format!("{lack}: run `btrlog verify`")))
    }

    /// Walks the WAL records that lie before `end`, from ever further back, until the findings are `enough` or it has
    /// begun at the segment of `oldest`.
    pub(crate) fn examine(
        &self,
        catalog: &Catalog,
        timeline: &Timeline,
        Range { start: oldest, end }: Range<Position>,
        enough: impl Fn(&Findings) -> bool,
    ) -> Result<Findings> {
        let (size, mut reach) = (catalog.system.segment_size, 1);
        loop {
            let start = Position(end.0.saturating_sub(reach)).max(oldest.min(end)).floor(size);
            let mut walker = Walker::new(&catalog.system, start);
            self.read(catalog, timeline, start..end, |bytes| walker.feed(bytes))?;
            if enough(&walker.findings) || start <= oldest {
                return Ok(walker.findings);
            }
            reach = reach.saturating_mul(2).max(size + 1);
        }
    }
}
