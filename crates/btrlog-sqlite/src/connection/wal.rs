//! Commits in WAL mode.
//!
//! A commit is logged inside the write that completes its last frame. That is the last point at which it can still fail
//! and leave nothing, and the only one that SQLite passes at every `synchronous` and `locking_mode`. The frame's header
//! is written only afterwards, so no recovery can find a commit that the log lacks.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use super::Connection;
use crate::error::{Error, Result, code};
use crate::image::wal::{FRAME_HEADER_SIZE, Frames, HEADER_SIZE, Prefetched, WalHeader, commit_mark};
use crate::image::{Change, Header, State, Target};
use crate::local::{Mark, Progress, now};
use crate::recovery;
use crate::site::Pause;
use crate::sqlite::abi::{SHM_EXCLUSIVE, SHM_LOCK, SHM_UNLOCK};
use crate::sqlite::{File, WalIndex, WalState};

const WRITE_LOCK: c_int = 0;
/// A reader takes a commit that has been under way for this many nanoseconds for one whose process may have died.
const COMMIT_PATIENCE: u64 = 1_000_000_000;
/// In place of the time at which a commit began.
const HAS_FAILED: u64 = 1;

#[derive(Default)]
pub struct Wal {
    is_open: bool,
    /// There is none with `locking_mode=EXCLUSIVE` from the start.
    index: Option<WalIndex>,
    is_reading: bool,
    is_writing: bool,
    /// Whether the files are known to be as the last commit left them.
    is_checked: bool,
    /// SQLite 3.55 writes a frame's page before its header, and older versions after it.
    is_page_first: Option<bool>,
    /// The offset of the frame whose page was written last, if that was the last write.
    last_page: Option<u64>,
    /// A commit's last header, and its offset, while the page has yet to come.
    held: Option<(u64, [u8; FRAME_HEADER_SIZE])>,
    /// The transaction is in the log. SQLite may yet write headers again, to give them their checksums.
    is_logged: bool,
}

fn unexpected() -> Error {
    Error::invalid("this SQLite writes its WAL in a way that the extension does not know: upgrade the extension")
}

/// Whether nothing has been committed since `mark`. A log that has no frames and no count cannot tell.
fn is_at(visible: WalState, mark: Mark) -> bool {
    let is_same_end = (visible.salt, visible.frames) == (mark.salt, mark.frames);
    visible.commits == mark.commits && if visible.frames > 0 { is_same_end } else { mark.commits != 0 }
}

impl Connection {
    pub fn is_in_wal_mode(&self) -> bool {
        self.wal.is_open
    }

    pub fn set_wal_open(&mut self, is_open: bool) {
        self.wal = Wal { is_open, ..Wal::default() };
    }

    pub fn set_index(&mut self, index: Option<WalIndex>) {
        self.wal.index = index;
    }

    fn visible(&self) -> Option<WalState> {
        self.wal.index.as_ref().and_then(WalIndex::state)
    }

    /// The last connection has moved all frames into the file. Noting that spares the next one from reading it.
    pub fn note_last_checkpoint(&self) {
        let site = &self.database.site;
        let is_sound = self.database.check_not_inherited().and_then(|()| self.check_settled()).is_ok();
        let progress = site.shared.progress();
        if is_sound && self.visible().is_some_and(|visible| is_at(visible, progress.mark)) {
            site.shared
                .set_progress(Progress::settled_at(progress.position, site.fresh_stamp(&self.file).unwrap_or(0)));
        }
    }

    /// The connection has just got a lock for reading. After an error it must give that back.
    #[inline]
    pub fn begin_read(&mut self) -> Result<()> {
        self.database.check_not_inherited()?;
        // A writer changes its lock when it starts the log again.
        if !self.wal.is_writing {
            let (now, since) = (now(), self.database.site.shared.committing_since.load(SeqCst));
            self.check_read(now)?;
            if since != 0 && now.saturating_sub(since) > COMMIT_PATIENCE && !self.allows_stale_reads {
                self.repair_for_readers()?;
            }
            if self.has_dropped_commits() {
                self.await_repair()?;
            }
        }
        self.wal.is_reading = true;
        Ok(())
    }

    /// When SQLite before 3.50.2 builds its index again, it may stop at a frame that it has left without a checksum.
    #[inline]
    fn has_dropped_commits(&self) -> bool {
        let shared = &self.database.site.shared;
        let is_behind = |visible: WalState| {
            let mark = shared.progress().mark;
            visible.salt == mark.salt && visible.frames < mark.frames && shared.committing_since.load(SeqCst) == 0
        };
        // A commit may have become visible between the looks.
        shared.has_frames()
            && self.wal.index.as_ref().is_some_and(WalIndex::is_uncounted)
            && self.visible().is_some_and(|visible| is_behind(visible) && self.visible() == Some(visible))
    }

    #[cold]
    fn await_repair(&mut self) -> Result<()> {
        let pause = Pause::new();
        while self.has_dropped_commits() {
            if pause.began.elapsed() > self.database.site.settings.access.timeout {
                return Err(Error::local(code::BUSY, "its WAL has to be repaired: try again with the right to write"));
            }
            self.repair_for_readers()?;
            pause.sleep();
        }
        Ok(())
    }

    #[cold]
    fn repair_for_readers(&mut self) -> Result<()> {
        if !self.file.try_lock_index(WRITE_LOCK, SHM_LOCK | SHM_EXCLUSIVE).unwrap_or(false) {
            return Ok(());
        }
        let outcome = self.reconcile();
        self.file.try_lock_index(WRITE_LOCK, SHM_UNLOCK | SHM_EXCLUSIVE).and(outcome)
    }

    pub fn end_read(&mut self) {
        self.wal.is_reading = false;
    }

    /// The connection has just got the lock for writing. After an error it must give that back.
    pub fn begin_write(&mut self) -> Result<()> {
        self.database.check_not_inherited()?;
        // Checkpoints and SQLite's recovery take that lock too, outside of any transaction.
        if self.wal.is_reading {
            self.reconcile()?;
            self.wal.is_checked = true;
        }
        self.wal.is_writing = true;
        Ok(())
    }

    /// Makes sure that SQLite sees just what the log has. If that adds a commit, SQLite notices it as another's.
    fn reconcile(&self) -> Result<()> {
        let (site, file) = (&self.database.site, &*self.file);
        site.check_running()?;
        let (Some(index), Some(visible)) = (&self.wal.index, self.visible()) else { return Ok(()) };
        let mark = site.shared.progress().mark;
        let is_fresh =
            || Ok::<_, Error>(visible.frames == 0 && visible.commits == 0 && mark.stamp == site.stamp(file)?);
        if site.shared.committing_since.load(SeqCst) != 0 || !(is_at(visible, mark) || is_fresh()?) {
            let last = self.database.settle()?;
            recovery::extend_wal(site, file, index, visible, last).map_err(|error| self.stop_unless_passing(error))?;
            site.shared.committing_since.store(0, SeqCst);
        }
        Ok(())
    }

    /// The connection is about to give up the lock for writing.
    pub fn end_write(&mut self) {
        let shared = &self.database.site.shared;
        if self.wal.is_logged {
            let is_visible = self.visible().is_some_and(|visible| is_at(visible, shared.progress().mark));
            shared.committing_since.store(if is_visible { 0 } else { HAS_FAILED }, SeqCst);
        }
        let Wal { is_writing, is_checked, is_logged, last_page, .. } = &mut self.wal;
        (*is_writing, *is_checked, *is_logged, *last_page) = (false, false, false, None);
    }

    pub(super) fn finish_wal_commit(&mut self) -> Result<()> {
        if self.wal.held.take().is_some() {
            return Err(self.database.site.stop(unexpected()));
        }
        // With `locking_mode=EXCLUSIVE`, no lock has been given up.
        if std::mem::take(&mut self.wal.is_logged) {
            self.database.site.shared.committing_since.store(0, SeqCst);
        }
        Ok(())
    }

    /// The log has the commit. Checkpoints still sync, so the file stays consistent by itself.
    pub fn skips_wal_sync(&self) -> bool {
        self.wal.is_logged && !self.keeps_syncs
    }

    pub fn write_wal(&mut self, mut wal: &File, offset: u64, bytes: &[u8]) -> Result<()> {
        self.database.check_not_inherited()?;
        let (held, last_page) = (self.wal.held.take(), self.wal.last_page.take());
        let header = <[u8; FRAME_HEADER_SIZE]>::try_from(bytes).ok();
        if self.wal.is_logged && header.is_none() {
            // With `locking_mode=EXCLUSIVE`, only this shows that the logged commit has failed afterwards.
            return self.check_settled().and(Err(unexpected()));
        }
        if self.wal.is_logged || offset == 0 && bytes.len() == HEADER_SIZE {
            return wal.write(offset, bytes);
        }
        let is_page_first = *self.wal.is_page_first.get_or_insert(header.is_none());
        match (header, held) {
            (Some(header), None) if commit_mark(&header).is_none() => wal.write(offset, bytes),
            (Some(header), None) if is_page_first && last_page == Some(offset) => self.commit(wal, offset, &header),
            (Some(header), None) if !is_page_first => {
                self.wal.held = Some((offset, header));
                Ok(())
            }
            (None, _) if bytes.len() >= 512 && bytes.len().is_power_of_two() => {
                let frame = offset.saturating_sub(FRAME_HEADER_SIZE as u64);
                wal.write(offset, bytes)?;
                self.wal.last_page = Some(frame);
                held.map_or(
                    Ok(()),
                    |(at, header)| if at == frame { self.commit(wal, at, &header) } else { Err(unexpected()) },
                )
            }
            _ => Err(unexpected()),
        }
    }

    /// Logs the transaction whose last frame is at `offset`, and then writes that frame's header.
    fn commit(&mut self, mut wal: &File, offset: u64, frame_header: &[u8]) -> Result<()> {
        self.check_settled()?;
        let (site, file) = (&*self.database.site, &*self.file);
        let (header, progress) = (WalHeader::of(wal)?.ok_or_else(unexpected)?, site.shared.progress());
        let (from, last) = (progress.position, header.frame_at(offset));
        let earlier = if header.salt == progress.mark.salt { progress.mark.frames } else { 0 };
        if earlier >= last {
            return Err(site.stop(site.diverged()));
        }
        // Reading the frames back covers spills, which are written over in place, and savepoints.
        let written = Prefetched::new(wal, header.offset_of(earlier + 1)..header.offset_of(last + 1))?;
        let mut own = Frames::read(&written, header, earlier + 1..=last - 1)?;
        own.push(frame_header);
        let mut frames = site.frames();
        frames.1.extend_to(wal, header, earlier)?;
        let before = frames.1.over(file, wal);
        let is_known = self.wal.is_checked || earlier == 0 && progress.mark.stamp == site.stamp(file)?;
        if !is_known && State::of(&before, file.size()?.max(frames.1.reach()))? != from.state {
            return Err(site.stop(site.diverged()));
        }
        let (after, blocks) = (own.over(&before, &written), own.blocks());
        let marked_size = u64::from(commit_mark(frame_header).unwrap_or(0)) * u64::from(header.page_size);
        let size = Header::of(&after)?.size().unwrap_or(marked_size);
        let change = Change {
            before: &before,
            from: from.state,
            after: &after,
            size,
            touched: blocks.iter().copied(),
            cut: size,
        };

        site.shared.committing_since.store(now(), SeqCst);
        let logged = self.database.commit(&change, from, true);
        let finished = logged.and_then(|position| wal.write(offset, frame_header).map(|()| position));
        let position = finished.inspect_err(|_| site.shared.committing_since.store(HAS_FAILED, SeqCst))?;
        frames.1.merge(own);
        let commits = self.visible().map_or(0, |visible| visible.commits).wrapping_add(1);
        // The log starts again only when the file has all of it.
        let settled = if earlier == 0 { from } else { progress.settled };
        site.shared.set_progress(Progress {
            position,
            settled,
            mark: Mark { stamp: 0, salt: header.salt, frames: last, commits },
        });
        drop(frames);
        self.wal.is_checked = true;
        self.wal.is_logged = true;
        Ok(())
    }
}
