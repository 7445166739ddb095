//! Making a separate database, from a log's past or from a directory that may be in use.

use std::path::Path;

use btrlog::Lsn;

use super::Db;
use crate::engine::{Fill, last_checkpoint};
use crate::keys::Key;
use crate::redo::{Batch, Position, Replay};
use crate::remote::Source;
use crate::start::Start;
use crate::{ErrorKind, Options, Point, Range, Result};

const ATTEMPTS_MAX: usize = 10;
/// A backup passes over its data once, and may run beside the database's own cache.
const BACKUP_CACHE_SIZE: usize = 32 << 20;
const PIECE_SIZE: usize = 256 << 10;

impl Options {
    /// Builds the log's database, as it was at `point`, in an empty `directory`. The result is a separate database with
    /// a local redo log, and its [position](Db::position) says which commit was the last.
    ///
    /// It fences nobody and changes nothing in the store, so it needs only the right to read. It fails as
    /// [`Trimmed`](ErrorKind::Trimmed) for a point before the oldest snapshot; see [`retain`](Options::retain). If it is
    /// interrupted, call it again.
    #[doc(alias("point_in_time", "pitr", "fork"))]
    pub fn restore_copy(&self, directory: impl AsRef<Path>, point: Point) -> Result<Db> {
        self.validate(Start::Restore)?;
        let source = Source::of(self.log.as_ref().expect("it has been validated"))?;
        let (mut plan, mut attempts) = (source.plan(point)?, 1);
        loop {
            let error = match self.fill(directory.as_ref(), &|replay| source.carry_out(&plan, replay)) {
                Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Trimmed) => error,
                outcome => return outcome,
            };
            // A newer snapshot may have removed this one, and the records after it.
            let failed = std::mem::replace(&mut plan, source.plan(point)?);
            if plan == failed {
                return Err(error);
            }
            if attempts == ATTEMPTS_MAX {
                return Err(source.outrun());
            }
            attempts += 1;
        }
    }

    /// Like [`Db::back_up`], for a directory that another process may have open. It never keeps that one from opening
    /// or committing.
    pub fn back_up(&self, directory: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Lsn> {
        let (directory, target) = (directory.as_ref(), target.as_ref());
        self.validate(Start::BackUp)?;
        let options = Options { cache_size: self.cache_size.min(BACKUP_CACHE_SIZE), ..self.clone() };
        // From here on, a writer puts off the checkpoints that it can.
        let disk = options.find_disk(directory, Start::BackUp)?;
        let overtaken = || {
            ErrorKind::Conflict.because(
                "the database keeps taking checkpoints that cannot wait for a backup, as it does when it is opened or \
                 closed: try again when it takes fewer",
            )
        };
        let mut failure = overtaken();
        for _ in 0..ATTEMPTS_MAX {
            // Nothing overwrites a checkpoint's pages or the log after it, until the next one is durable.
            let checkpoint = last_checkpoint(&*disk)?;
            let check = || if last_checkpoint(&*disk)? == checkpoint { Ok(()) } else { Err(overtaken()) };
            failure = match Db::start(disk.clone(), directory, &options, Start::BackUp, None) {
                Ok(reader) => match reader.copy_into(target, check) {
                    Err(error) => check().map_or_else(Ok, |()| Err(error))?,
                    copied => return copied,
                },
                // A local log that grows while it is read can seem to have a gap.
                Err(error) if error.kind() == ErrorKind::Corrupt => check().err().unwrap_or(error),
                Err(error) => check().map_or_else(Ok, |()| Err(error))?,
            };
        }
        Err(failure)
    }

    /// Creates a local database, which is not one until `fill` has succeeded.
    fn fill(&self, directory: &Path, fill: Fill<'_>) -> Result<Db> {
        let options = Options { log: None, retain: None, disk: None, ..self.clone() };
        Db::start(options.find_disk(directory, Start::Copy)?, directory, &options, Start::Copy, Some(fill))
    }
}

impl Db {
    /// Writes the data as it is at one moment, with every commit so far, into an empty directory. The result is a
    /// separate database with a local redo log. It returns the [position](Db::position) of that moment.
    ///
    /// Commits go on meanwhile. Checkpoints that come by themselves are put off, so a local log grows; any other makes
    /// the backup begin again. If it is interrupted, `target` does not open until it has been called again.
    #[doc(alias("backup", "copy"))]
    pub fn back_up(&self, target: impl AsRef<Path>) -> Result<Lsn> {
        if self.engine.is_read_only {
            return self.copy_into(target.as_ref(), || Ok(()));
        }
        // A replica's last checkpoint may be from before the log's start.
        self.checkpoint()?;
        self.engine.options.back_up(&self.directory, target)
    }

    /// For a read-only handle. `check` has the last word on whether what was read is sound.
    fn copy_into(&self, target: &Path, check: impl Fn() -> Result<()>) -> Result<Lsn> {
        let lsn = self.position()?;
        let fill = |replay: &mut Replay<'_>| {
            let mut piece = Batch::default();
            for entry in Range::everything(self.engine.view()?) {
                let (space, entry) = entry?;
                piece.push(Key { space, bytes: entry.key() }, Some(entry.value()));
                if piece.0.len() >= PIECE_SIZE {
                    replay.apply(std::mem::take(&mut piece).ops())?;
                }
            }
            replay.apply(piece.ops())?;
            replay.move_to(Position { lsn, ..Position::default() });
            check()
        };
        let own = &self.engine.options;
        let options = own.clone().cache_size(own.cache_size.min(BACKUP_CACHE_SIZE)).page_size(self.stats().page_size);
        let options = Options { layout: Some(self.stats().layout), ..options };
        let about_target = |error: crate::Error| error.about(format_args!("cannot back up into {target:?}"));
        options.fill(target, &fill).and_then(Db::close).map(|()| lsn).map_err(about_target)
    }
}
