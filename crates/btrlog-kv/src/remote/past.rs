//! Finding the snapshot and the records that make up the database as it was at some point.

use std::ops::Bound;
use std::time::{Duration, SystemTime};

use btrlog::blocking::Log;
use btrlog::{Lsn, Record};

use super::catalog::Catalog;
use super::{Snapshot, Source};
use crate::redo::Replay;
use crate::{Error, ErrorKind, Result, SnapshotInfo};

/// A time may be this far ahead, since clocks differ. Any further, and it is a mistake.
const CLOCK_SKEW_MAX: Duration = Duration::from_secs(5);

/// A point in a database's past, for [`Options::restore_copy`](crate::Options::restore_copy).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// After every commit that is durable by now.
    Latest,
    /// After the commits up to this [position](crate::Db::position), or LSN of the log.
    Position(Lsn),
    /// After the commits up to this time, by the clock of the primary that made them.
    Time(SystemTime),
}

/// A snapshot, and the last record to replay on it.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    snapshot: Snapshot,
    last: Bound<Lsn>,
}

/// What a log's store keeps of its database.
#[derive(Clone, Debug)]
pub struct Past {
    /// The directory of the last primary, on its machine.
    pub primary_path: Option<String>,
    /// Zero if only the newest snapshot is kept.
    pub retain: Duration,
    /// The earliest position that can be restored.
    pub earliest: Lsn,
    /// From this time on, any can be restored. `None` if the log still begins with the first commit.
    pub earliest_time: Option<SystemTime>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotInfo>,
}

/// Fails if the log holds no database.
pub fn past(log: &Log) -> Result<Past> {
    let catalog = Source::of(log)?.existing_catalog()?;
    let oldest = catalog.snapshots().next().filter(|oldest| oldest.until > 0);
    Ok(Past {
        primary_path: catalog.owner.opening.as_ref().map(|opening| opening.home.path.clone()),
        retain: Duration::from_millis(catalog.retain_ms),
        earliest: oldest.map_or(0, |oldest| oldest.until),
        earliest_time: oldest.filter(|oldest| oldest.time_us > 0).map(Snapshot::time),
        snapshots: catalog.snapshots().filter(|it| it.until > 0).map(Snapshot::info).collect(),
    })
}

impl Source {
    /// Fails, saying why, if the store does not have that point.
    pub fn plan(&self, point: Point) -> Result<Plan> {
        let catalog = self.existing_catalog()?;
        let last = match point {
            Point::Latest => {
                return Ok(Plan { snapshot: catalog.snapshot.unwrap_or_default(), last: Bound::Unbounded });
            }
            Point::Position(lsn) => lsn,
            Point::Time(time) => self.last_by(time)?,
        };
        let record = self.last_record(last)?;
        let origin = catalog.snapshot.is_none().then(Snapshot::default);
        let snapshot = catalog.snapshots().chain(&origin).rfind(|snapshot| snapshot.until <= last);
        let snapshot = snapshot.ok_or_else(|| self.expired(&catalog))?.clone();
        match (point, record) {
            (Point::Time(_), Some(record)) if record.time().is_none() => {
                Err(self.refuse(ErrorKind::Invalid, "has no times for its commits up to then: name a position"))
            }
            // The trimmed record may be from after that time.
            (Point::Time(time), None) if snapshot.time() > time => Err(self.expired(&catalog)),
            _ => Ok(Plan { snapshot, last: Bound::Included(last) }),
        }
    }

    /// Leaves `replay` after the last whole group.
    pub fn carry_out(&self, Plan { snapshot, last }: &Plan, replay: &mut Replay<'_>) -> Result<()> {
        self.load(snapshot, replay)?;
        if *last != Bound::Included(snapshot.lsn) {
            self.replay(self.log.scan((Bound::Included(snapshot.lsn + 1), *last)), replay)?;
        }
        replay.move_to(replay.assembler.whole);
        Ok(())
    }

    fn last_by(&self, time: SystemTime) -> Result<Lsn> {
        if time > SystemTime::now() + CLOCK_SKEW_MAX {
            return Err(ErrorKind::Invalid.because("the time is in the future: check it, and its zone"));
        }
        match self.log.seek(time + Duration::from_micros(1))? {
            ..=1 => Err(self.refuse(ErrorKind::NotFound, "had no commit by that time: check it, and its zone")),
            next => Ok(next - 1),
        }
    }

    /// `None` if it has been trimmed.
    fn last_record(&self, lsn: Lsn) -> Result<Option<Record>> {
        match (lsn > 0).then(|| self.log.read(lsn)).transpose() {
            Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => Ok(None),
            Err(error) if error.kind() == btrlog::ErrorKind::NotFound => Err(self.beyond_end(lsn)),
            read => Ok(read?),
        }
    }

    pub fn beyond_end(&self, lsn: Lsn) -> Error {
        self.refuse(ErrorKind::NotFound, &format!("has not reached position {lsn}: check it, and the log's name"))
    }

    fn expired(&self, catalog: &Catalog) -> Error {
        let problem = format!(
            "no longer reaches back that far: the earliest position that can be restored is {}. To keep more from now \
             on, give the primary `Options::retain`",
            catalog.snapshots().next().map_or(0, |oldest| oldest.until)
        );
        self.refuse(ErrorKind::Trimmed, &problem)
    }
}
