//! A disk that keeps what was synced, and anything or nothing of what was not.

use std::ops::Range;

use btrlog_proto::Rng;
use btrlog_proto::journal::{BLOCK_SIZE, HEAD_SIZE};

use crate::dice::Dice;

const SECTOR_SIZE: usize = 512;

#[derive(Debug)]
pub(crate) struct Disk {
    pub bytes: Vec<u8>,
    pending: Option<(usize, Vec<u8>)>,
    /// The next write to end reports an error.
    pub fails_sync: bool,
    /// The last completed write, if it may be damaged without that being an undetectable loss. Damage to the newest
    /// write looks like a tear until a later one vouches for it; the design accepts that risk.
    may_rot_outside: Option<Range<usize>>,
    has_rotted: bool,
    written_end: usize,
}

impl Disk {
    pub fn new(size: usize) -> Disk {
        Disk {
            bytes: vec![0; size],
            pending: None,
            fails_sync: false,
            may_rot_outside: None,
            has_rotted: false,
            written_end: HEAD_SIZE,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.pending.is_some()
    }

    pub fn start_write(&mut self, offset: u64, bytes: &[u8]) {
        assert!(offset as usize + bytes.len() <= self.bytes.len() && bytes.len().is_multiple_of(BLOCK_SIZE));
        assert!(self.pending.replace((offset as usize, bytes.to_vec())).is_none());
    }

    pub fn finish_write(&mut self) {
        let (offset, bytes) = self.pending.take().expect("a write was started");
        self.bytes[offset..offset + bytes.len()].copy_from_slice(&bytes);
        self.may_rot_outside = Some(offset..offset + bytes.len());
        self.written_end = self.written_end.max(offset + bytes.len());
    }

    /// Leaves anything or nothing of the write that is under way, as a power cut or a failed sync does. Returns whether
    /// there was one.
    pub fn tear(&mut self, rng: &mut Rng) -> bool {
        self.may_rot_outside = None;
        self.has_rotted = false;
        let Some((offset, bytes)) = self.pending.take() else { return false };
        let kept_percent = rng.pick(&[0, 0, 50, 90, 100]);
        let garbage_percent = rng.pick(&[0, 10]);
        let unit = rng.pick(&[SECTOR_SIZE, BLOCK_SIZE]);
        for (old, new) in self.bytes[offset..].chunks_mut(unit).zip(bytes.chunks(unit)) {
            if rng.chance(garbage_percent) {
                old.fill(rng.word() as u8);
            } else if rng.chance(kept_percent) {
                old.copy_from_slice(new);
            }
        }
        true
    }

    /// Flips a bit near the start of a recent block, once between two starts of the node. Returns whether it did.
    pub fn rot(&mut self, rng: &mut Rng) -> bool {
        let Some(newest) = self.may_rot_outside.clone().filter(|_| !self.has_rotted) else { return false };
        let near = if newest.start < HEAD_SIZE { self.written_end } else { newest.start } / BLOCK_SIZE;
        let reach = rng.pick(&[2, 8, 1000]).min(near);
        let at = (near - 1 - rng.index(reach)) * BLOCK_SIZE + rng.index(100);
        self.has_rotted = !newest.contains(&at);
        if self.has_rotted {
            self.bytes[at] ^= 1 << rng.below(8);
        }
        self.has_rotted
    }
}
