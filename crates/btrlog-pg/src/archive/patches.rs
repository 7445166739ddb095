//! Bytes that a restored server gets in place of the log's, which stays as it is.

use btrlog::Document;
use serde::{Deserialize, Serialize};

use crate::Position;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patches {
    pub bytes: Vec<(Position, u8)>,
}

impl Document for Patches {
    const KIND: &'static str = "pg-patches";
    const REMEDY: &'static str = "empty the directory, and restore again";
    const VERSION: u8 = 2;
}

impl Patches {
    /// The patches to the `size` bytes from `start`, each with its offset there.
    pub fn within(&self, start: Position, size: u64) -> impl Iterator<Item = (u64, u8)> {
        self.bytes.iter().filter(move |it| (start..start + size).contains(&it.0)).map(move |it| (it.0 - start, it.1))
    }

    pub fn apply(&self, start: Position, wal: &mut [u8]) {
        self.within(start, wal.len() as u64).for_each(|(offset, byte)| wal[offset as usize] = byte);
    }
}
