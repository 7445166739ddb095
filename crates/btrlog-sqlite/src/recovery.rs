//! Bringing a file up to its log, or finding that it has gone its own way.
//!
//! Nothing is written before the outcome's checksum is known to be right, so a refusal leaves the file as it was.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;

use btrlog::{ErrorKind, Lsn, Nonce};

use crate::error::{Error, Result};
use crate::history::Position;
use crate::image::wal::{Frames, WalHeader};
use crate::image::{At, BLOCK, BLOCK_SIZE, Header, Image, Overlay, State, Target};
use crate::local::{self, Mark, Progress};
use crate::site::{Exclusive, Site};
use crate::sqlite::{File, WalIndex, WalState};

/// The commits since the file was last synced, replayed on top of an image.
pub struct Replayed<B> {
    pub position: Position,
    overlay: Overlay<B>,
}

/// Replays up to `last` on `base`, where SQLite sees the database as `found`.
///
/// That must be a state which the log has had, or the replay might write over a commit that has bypassed the log. Only
/// after a crash in the middle of a write, or a power loss, `may_be_torn` allows a mixture of such states.
pub fn replay<B: Image>(
    site: &Site,
    base: B,
    found: State,
    last: Option<Lsn>,
    may_be_torn: bool,
) -> Result<Replayed<B>> {
    let synced = site.sidecar.existing_anchor()?.synced;
    let mut overlay = Overlay::new(base, synced.state.size, site.directory());
    let mut is_known = may_be_torn || found == synced.state;
    let note = |position: &Position| {
        is_known |= position.state == found;
        Ok(())
    };
    let position = match site.history.commits(synced, last, site.directory()).apply_all(&mut overlay, note) {
        // The log ends before the file does.
        Err(error) if error.kind == ErrorKind::NotFound => return Err(went_back(site)),
        position => position?,
    };
    if last.unwrap_or(position.lsn).min(position.lsn) < synced.lsn.max(site.shared.progress().position.lsn) {
        return Err(went_back(site));
    }
    if !is_known || State::of(&overlay, position.state.size)? != position.state {
        return Err(site.diverged());
    }
    Ok(Replayed { position, overlay })
}

fn went_back(site: &Site) -> Error {
    let problem = "it lacks commits that this file has had: check the store, or run `btrlog repair`. To go on from the \
                   file, remove";
    site.history.refuse(ErrorKind::NotFound, format!("{problem} {} and name a new log", site.directory().display()))
}

/// Begins a rewrite by filling the file up to `size`, so that a full disk shows while nothing has happened yet.
pub fn reserve(site: &Site, mut file: &File, size: u64) -> Result<()> {
    static ZEROS: [u8; 16 * BLOCK_SIZE] = [0; _];
    let end = file.size()?;
    site.shared.is_rewriting.set(true);
    let mut offsets = (end..size).step_by(ZEROS.len());
    let written = offsets.try_for_each(|at| file.write(at, &ZEROS[..(size - at).min(ZEROS.len() as u64) as usize]));
    written.inspect_err(|_| site.shared.is_rewriting.set(file.resize(end).is_err()))
}

/// Fails unless a file without a write-ahead log is as the last commit left it. It is read only if it looks different.
pub fn check_untouched(site: &Site, file: &File, progress: &Progress) -> Result<()> {
    if progress.mark.stamp != site.stamp(file)? && State::of(file, file.size()?)? != progress.position.state {
        return Err(site.stop(site.diverged()));
    }
    Ok(())
}

/// Whose header a file gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heading {
    /// The log's.
    Logged,
    /// One in a rollback mode, whose readers notice each change of the file.
    Replica,
    /// The log's mode again, after a replica's.
    Promoted,
}

/// Has `write` change the file to the position that it returns, in such a way that a crash is noticed.
pub fn rewrite(
    site: &Site,
    Exclusive { file, .. }: &Exclusive<'_>,
    heading: Heading,
    write: impl FnOnce(&mut &File) -> Result<Position>,
) -> Result<Position> {
    let (mut file, earlier) = (*file, Header::of(file)?);
    site.shared.is_rewriting.set(true);
    let position = write(&mut file)?;
    if heading != Heading::Logged {
        Header::renew(&mut file, &earlier, heading == Heading::Promoted && position.is_wal)?;
    }
    let stamp = if Header::of(file)?.is_wal() { site.fresh_stamp(file)? } else { site.stamp(file)? };
    site.shared.set_progress(Progress::settled_at(position, stamp));
    site.shared.is_rewriting.set(false);
    site.shared.announce();
    Ok(position)
}

/// They could only undo commits, or repeat older ones.
fn remove_journals(site: &Site) -> Result<()> {
    ["-journal", "-wal", "-shm"].into_iter().try_for_each(|suffix| local::remove(&site.beside(suffix)))
}

impl Replayed<&File> {
    pub fn install(self, site: &Site, lock: &Exclusive<'_>, heading: Heading) -> Result<Position> {
        rewrite(site, lock, heading, |file| {
            remove_journals(site)?;
            self.overlay.flush(file, file.size()?).map(|()| self.position)
        })
    }
}

/// Makes a replica's file the newest snapshot, whatever it was.
pub fn reload(site: &Site, lock: &Exclusive<'_>) -> Result<Position> {
    rewrite(site, lock, Heading::Replica, |file| {
        remove_journals(site)?;
        let position = site.history.load_newest(file)?;
        site.anchor_at(file, position, true).map(|()| position)
    })
}

/// Makes visible what the log has and a database in WAL mode lacks, without disturbing its readers. It needs the
/// write lock, and `last` must be the log's settled end.
pub fn extend_wal(site: &Site, file: &File, index: &WalIndex, visible: WalState, last: Lsn) -> Result<()> {
    let path = site.beside("-wal");
    let open = || std::fs::File::options().read(true).write(true).open(&path).map_err(Error::file("open", &path));
    let (wal, mut target) = (open()?, open()?);
    let header = WalHeader::of(&wal)?.filter(|_| visible.frames > 0);
    let frames = header.map_or(Ok(Frames::default()), |it| Frames::read(&wal, it, 1..=visible.frames))?;
    let view = frames.over(file, &wal);
    let found = State::of(&view, file.size()?.max(frames.reach()))?;
    let Replayed { position, overlay } = replay(site, At(&view), found, Some(last), false)?;

    site.shared.wal_repairs.fetch_add(1, SeqCst);
    let mut mark = Mark { stamp: 0, salt: visible.salt, frames: visible.frames, commits: visible.commits };
    if found != position.state {
        let page_size = Header::of(&view)?.page_size();
        let (size, mut pages) = (u64::from(page_size), Vec::new());
        overlay.change(found, position.state.size).visit(|offset, _, _| {
            let first = pages.last().map_or(0, |last| u64::from(*last)).max(offset / size);
            pages.extend(
                (first..(offset + BLOCK).min(position.state.size).div_ceil(size)).map(|index| index as u32 + 1),
            );
            Ok(ControlFlow::Continue(()))
        })?;
        let header = header.map_or_else(|| WalHeader::write(&mut target, page_size, Nonce::random()?.0), Ok)?;

        let count = header.append(&mut target, visible.frames, &pages, &overlay, position.state.size)?;
        index.invalidate();
        mark = Mark { stamp: 0, salt: header.salt, frames: count, commits: 0 };
    }
    site.shared.set_progress(match mark.frames {
        0 => Progress { mark: Mark { stamp: site.fresh_stamp(file)?, ..mark }, ..Progress::settled_at(position, 0) },
        _ => Progress { position, settled: site.shared.progress().settled, mark },
    });
    Ok(())
}
