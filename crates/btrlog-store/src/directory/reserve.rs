//! Space that is set aside in `.reserve`. Trimming or deleting a log begins with a write, which a full disk would refuse.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::folder::Folder;
use super::present;

const FOLDER: &str = ".reserve";
/// There are several, because a disk can also run out of files.
const PIECES: usize = 16;
const PIECE_SIZE: u64 = 64 << 10;

/// How much of the reserve a write may use up.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    /// A write that takes more room than it frees gets only half, so that a run of those leaves enough to trim.
    Half,
    All,
}

/// Processes share it without a lock. At worst, one takes the room that another has just freed, which then frees more.
#[derive(Default)]
pub(super) struct Reserve {
    /// This is only what this process knows; another may have drawn on it since.
    is_whole: AtomicBool,
}

impl Reserve {
    /// Runs `write`, and again with more room for as long as it finds the disk full.
    pub fn draw<T>(&self, root: &Folder, claim: Claim, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut pieces = (if matches!(claim, Claim::All) { 0 } else { PIECES / 2 }..PIECES).rev();
        loop {
            match write() {
                Err(error) if is_full(&error) => {
                    self.is_whole.store(false, Relaxed);
                    let Ok(folder) = root.child(FOLDER) else { return Err(error) };
                    if !pieces.any(|piece| folder.remove(&piece.to_string()).is_ok()) {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Takes back what is missing, as far as there is room. Nothing is synced, since the next process looks again.
    pub fn refill(&self, root: &Folder) {
        let fill = || {
            let folder = present(root.child(FOLDER))?.map_or_else(|| root.make_child(FOLDER), Ok)?;
            (0..PIECES).try_for_each(|piece| folder.allocate(&piece.to_string(), PIECE_SIZE))
        };
        if !self.is_whole.swap(true, Relaxed) && fill().is_err_and(|error| is_full(&error)) {
            self.is_whole.store(false, Relaxed);
        }
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
