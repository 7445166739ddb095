//! What the processes that have a database open share in memory. None of it is relied on after a reboot.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

use crate::error::{Error, Result};
use crate::history::Position;
use crate::image::{State, Target};

const SIZE: usize = 4096;
const WORDS: usize = 14;

/// How the files looked after the last commit. If they look otherwise, they have to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// That of the database's file, or 0 while checkpoints may change that.
    pub stamp: u64,
    pub salt: u64,
    pub frames: u32,
    /// As the write-ahead log's index counts them.
    pub commits: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The last commit.
    pub position: Position,
    /// The last one that the database's file is known to hold whole, without SQLite's write-ahead log.
    pub settled: Position,
    pub mark: Mark,
}

impl Progress {
    /// The file has all of `position`.
    pub fn settled_at(position: Position, stamp: u64) -> Progress {
        Progress { position, settled: position, mark: Mark { stamp, ..Mark::default() } }
    }
}

/// A flag that any byte is valid for, since it lies in a file.
#[derive(Debug)]
#[repr(transparent)]
pub struct Flag(AtomicU32);

impl Flag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    pub fn set(&self, value: bool) {
        self.0.store(value.into(), SeqCst);
    }
}

/// Its first field stays where it is in every version.
#[derive(Debug)]
#[repr(C)]
pub struct Fields {
    pub version: AtomicU64,
    /// The boot in which the rest was written.
    pub boot: AtomicU64,
    /// Until this [time](now), the primary's lease is known to hold.
    pub lease_end: AtomicU64,
    /// The [time](now) at which a commit to the write-ahead log began that is not visible yet, or 0.
    pub committing_since: AtomicU64,
    /// Only records of this attempt at a commit may be appended.
    pub attempt: AtomicU64,
    /// It rises whenever a repair may have replaced frames of the write-ahead log.
    pub wal_repairs: AtomicU64,
    /// The log may be ahead of the file, and the file may have only a part of a commit.
    pub is_rewriting: Flag,
    pub is_replica: Flag,

    /// Nothing works any more until all connections have closed.
    pub is_stopped: Flag,
    /// Its last bit says which slot is current. A process that is killed leaves only the other one torn.
    turn: AtomicU32,
    slots: [[AtomicU64; WORDS]; 2],
}

/// Nanoseconds, by a clock that all processes share.
#[inline]
pub fn now() -> u64 {
    btrlog_io::time_since_boot().as_nanos() as u64
}

impl Fields {
    pub fn progress(&self) -> Progress {
        loop {
            let turn = self.turn.load(SeqCst);
            let words = self.slots[turn as usize % 2].each_ref().map(|word| word.load(SeqCst));
            if self.turn.load(SeqCst) == turn {
                let position = |at: usize| {
                    let state = State { size: words[at + 1], checksum: words[at + 2] };
                    Position { lsn: words[at], state, is_wal: words[at + 3] != 0, log_bytes: words[at + 4] }
                };
                let mark =
                    Mark { stamp: words[10], salt: words[11], frames: words[12] as u32, commits: words[13] as u32 };
                return Progress { position: position(0), settled: position(5), mark };
            }
        }
    }

    /// A quick look at the mark, which may be outdated at once.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.slots[self.turn.load(SeqCst) as usize % 2][12].load(SeqCst) != 0
    }

    /// It needs SQLite's lock for writing.
    pub fn set_progress(&self, Progress { position, settled, mark }: Progress) {
        let words = |it: Position| [it.lsn, it.state.size, it.state.checksum, it.is_wal.into(), it.log_bytes];
        let mark = [mark.stamp, mark.salt, mark.frames.into(), mark.commits.into()];
        let turn = self.turn.load(SeqCst).wrapping_add(1);
        let words = words(position).into_iter().chain(words(settled)).chain(mark);
        self.slots[turn as usize % 2].iter().zip(words).for_each(|(slot, word)| slot.store(word, SeqCst));
        self.turn.store(turn, SeqCst);
    }

    /// Ends every [`wait_for`](Self::wait_for) early.
    pub fn announce(&self) {
        let _ = futex::wake(&self.turn, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Returns whether the position has reached `lsn`, after at most `timeout`.
    pub fn wait_for(&self, lsn: u64, timeout: Duration) -> bool {
        let turn = self.turn.load(SeqCst);
        if self.progress().position.lsn < lsn {
            let _ = futex::wait(&self.turn, futex::Flags::empty(), turn, timeout.try_into().ok().as_ref());
        }
        self.progress().position.lsn >= lsn
    }

    /// From now on, nothing of an earlier attempt is appended.
    pub fn next_attempt(&self) -> u64 {
        self.attempt.fetch_add(1, SeqCst).wrapping_add(1)
    }
}

#[derive(Debug)]
pub struct Shared(NonNull<Fields>);

// SAFETY: it points to atomics only.
unsafe impl Send for Shared {}
// SAFETY: likewise.
unsafe impl Sync for Shared {}

impl Shared {
    /// No other process may be making the file at the same time. It must not be one that is locked, since a forked
    /// child's mapping would keep the lock.
    pub fn map(file: &File) -> Result<Shared> {
        const { assert!(size_of::<Fields>() <= SIZE) };
        let failed = |error| Error::io("map the memory that the database's processes share", error);
        // On a full disk, a store to a hole would kill the process.
        if file.metadata().map_err(failed)?.len() < SIZE as u64 {
            Target::write(&mut file.try_clone().map_err(failed)?, 0, &[0; SIZE])?;
        }
        // SAFETY: this makes a new mapping, of bytes that exist.
        let start = unsafe { mmap(null_mut(), SIZE, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0) };
        Ok(Shared(NonNull::new(start.map_err(|error| failed(error.into()))?.cast()).expect("a mapping has an address")))
    }
}

impl Deref for Shared {
    type Target = Fields;

    #[inline]
    fn deref(&self) -> &Fields {
        // SAFETY: the mapping lives as long as this, and any bytes are valid for its fields.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), SIZE) };
    }
}
