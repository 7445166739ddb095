//! Commits with a rollback journal.
//!
//! A transaction's writes wait in an overlay, and reach the file only once the log has them. SQLite does not journal free
//! pages, so after a rollback of its own the file would differ from the log's image in ways that nobody knows.

use std::rc::Rc;

use super::Connection;
use crate::error::{Error, Result};
use crate::history::Position;
use crate::image::{At, Header, Image, Overlay, State, Target};
use crate::local::Progress;
use crate::recovery;
use crate::sqlite::File;

#[derive(Default)]
pub struct Rollback {
    overlay: Option<Overlay<At<Rc<File>>>>,
    /// A commit that is in the log and in the file, while its journal could still undo it.
    logged: Option<Position>,
    has_written_header: bool,
}

impl Connection {
    /// Whether the file lacks some of this connection's writes.
    #[inline]
    pub fn has_overlay(&self) -> bool {
        self.rollback.overlay.is_some()
    }

    fn overlay(&mut self) -> Result<&mut Overlay<At<Rc<File>>>> {
        self.database.check_not_inherited()?;
        Ok(match &mut self.rollback.overlay {
            Some(overlay) => overlay,
            none => none.insert(Overlay::new(At(self.file.clone()), self.file.size()?, self.database.site.directory())),
        })
    }

    /// False if the file ends before the buffer does.
    pub fn read_overlay(&mut self, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        let overlay = self.overlay()?;
        overlay.read(offset, buffer).map(|()| offset + buffer.len() as u64 <= overlay.size())
    }

    pub fn size(&self) -> Result<u64> {
        self.rollback.overlay.as_ref().map_or_else(|| self.file.size(), |overlay| Ok(overlay.size()))
    }

    /// In WAL mode this is a checkpoint, which copies only what is logged.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.is_in_wal_mode() {
            return (&*self.file).write(offset, bytes);
        }
        self.rollback.has_written_header |= offset == 0;
        self.overlay()?.write(offset, bytes)
    }

    pub fn resize(&mut self, size: u64) -> Result<()> {
        // SQLite shortens the file only after the commit.
        let is_beyond_end = !self.has_overlay() && self.rollback.logged.is_some_and(|it| size >= it.state.size);
        if self.is_in_wal_mode() || is_beyond_end { (&*self.file).resize(size) } else { self.overlay()?.resize(size) }
    }

    /// Whether the syncs of the file and its journal are left out. The owner syncs the file now and then, and a
    /// recovery replays the log from there.
    pub fn skips_file_syncs(&self) -> bool {
        !self.is_in_wal_mode() && !self.keeps_syncs
    }

    /// SQLite has written all of a commit, or of a rollback.
    pub fn commit_overlay(&mut self, has_super_journal: bool) -> Result<()> {
        let has_written_header = std::mem::take(&mut self.rollback.has_written_header);
        let Some(overlay) = self.rollback.overlay.take() else { return Ok(()) };
        let (site, file) = (&self.database.site, &*self.file);
        let (progress, header) = (site.shared.progress(), Header::of(&overlay)?);
        let size = header.size().unwrap_or(overlay.size());
        let earlier = Header::of(file)?;
        let unchanged = State { size: earlier.size().map_or_else(|| file.size(), Ok)?, checksum: 0 };
        // A commit that writes the header raises its counter. A rollback must not fail, and leaves the file as it is.
        let is_counted = header.counter() != earlier.counter() || unchanged.size == 0;
        if has_written_header && !is_counted || overlay.change(unchanged, size).is_empty()? {
            return Ok(());
        }
        if has_super_journal {
            let problem = "a transaction has written to it and to another database, and two files cannot commit together: \
                           write to each in a transaction of its own";
            return Err(Error::invalid(problem));
        }
        self.check_settled()?;
        // An earlier rollback may have left this.
        self.rollback.logged = None;
        recovery::check_untouched(site, file, &progress)?;
        recovery::reserve(site, file, overlay.size())?;
        let change = overlay.change(progress.position.state, size);
        let position = self.database.commit(&change, progress.position, header.is_wal())?;
        let written = overlay.flush(&mut &*file, file.size()?);
        written.map_err(|error| {
            error.about("the commit is in the log, and will take effect once the file can be written")
        })?;
        self.rollback.logged = Some(position);
        // With an exclusive lock, commits need not count. But this may be a rollback, which SQLite never finishes.
        if !is_counted {
            self.settle_at(position);
        }
        Ok(())
    }

    pub(super) fn finish_rollback_commit(&mut self) -> Result<()> {
        if self.rollback.overlay.take().is_some() {
            return Err(Error::invalid(
                "SQLite has committed in a way that the extension does not know: nothing was written",
            ));
        }
        self.rollback.logged.take().into_iter().for_each(|position| self.settle_at(position));
        Ok(())
    }

    fn settle_at(&self, position: Position) {
        let site = &self.database.site;
        site.shared.set_progress(Progress::settled_at(position, site.stamp(&self.file).unwrap_or(0)));
        site.shared.is_rewriting.set(false);
    }

    /// The connection gives up its lock for writing. If it leaves a commit unfinished, the next reader repairs that.
    pub fn end_transaction(&mut self) {
        self.rollback = Rollback::default();
    }
}
