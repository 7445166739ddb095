//! The small file in a node's directory that says who the node is.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::format::document::Document;
use crate::format::registry::Registry;
use crate::journal::{BLOCK_SIZE, Geometry};
use crate::limits::{JOURNAL_SIZES, THREADS_MAX};
use crate::rules::Rule;
use crate::{NodeId, Nonce, Rng};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalInfo {
    pub nonce: Nonce,
    pub size: u64,
    /// `None` is the file `journal` in the node's directory.
    pub path: Option<String>,
    /// False until the journal has been written in full.
    pub is_formatted: bool,
    /// One for each region. Earlier blocks belong to an earlier identity, and may be damaged.
    pub trusted_from: Vec<u64>,
    /// While there is one, the journal may be half overwritten, and only the copy counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize: Option<Resize>,
}

/// A change of a journal's size or regions that has begun. What the journal held is in a copy in the node's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    /// The nonce of the new journal, and of the copy.
    pub nonce: Nonce,
    pub size: u64,
    pub threads: usize,
    pub copy_size: u64,
}

impl Resize {
    pub const COPY_NAME: &str = "journal.resize";
    /// At least two witnesses, a ring of one block, and the scratch block.
    pub const COPY_SIZES: RangeInclusive<u64> = 4 * BLOCK_SIZE as u64..=*JOURNAL_SIZES.end();

    /// The copy is a journal of one region, no larger than it needs to be.
    pub fn copy(&self) -> JournalInfo {
        JournalInfo::formatted(self.nonce, self.copy_size, 1)
    }
}

fn is_possible(size: u64, threads: usize) -> bool {
    JOURNAL_SIZES.contains(&size)
        && (1..=THREADS_MAX).contains(&threads)
        && size / threads as u64 >= *JOURNAL_SIZES.start()
}

impl JournalInfo {
    /// A journal at the default path, which is trusted throughout.
    pub fn formatted(nonce: Nonce, size: u64, threads: usize) -> JournalInfo {
        JournalInfo { nonce, size, path: None, is_formatted: true, trusted_from: vec![0; threads], resize: None }
    }

    /// Where each thread's region starts, and its shape.
    pub fn regions(&self) -> impl Iterator<Item = (u64, Geometry)> + use<> {
        let nonce = self.nonce;
        let size = self.size;
        let count = self.trusted_from.len();
        (0..count).map(move |index| Geometry::region(nonce, size, count, index))
    }

    fn is_consistent(&self) -> bool {
        let is_sound = |it: Resize| is_possible(it.size, it.threads) && Resize::COPY_SIZES.contains(&it.copy_size);
        is_possible(self.size, self.trusted_from.len())
            && self.resize.is_none_or(|resize| self.is_formatted && is_sound(resize))
            && self.trusted_from.iter().all(|&block| block < 1 << 60)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node_id: NodeId,
    /// An identity that was given up, and may still be in the registry.
    pub previous_id: Option<NodeId>,
    /// `None` until the node has registered.
    pub store_id: Option<Nonce>,
    /// Where that store was last found. Only there is its being down no reason to wait.
    pub store_url: Option<String>,
    /// `None` on a memory-only node.
    pub journal: Option<JournalInfo>,
    /// These two are its copies of the counts in its [registration](crate::format::registry::Registration).
    #[serde(default)]
    pub starts: u64,
    #[serde(default)]
    pub forgettings: u64,
}

impl Identity {
    pub fn new(rng: &mut Rng) -> Identity {
        Identity {
            node_id: NodeId(rng.word()),
            previous_id: None,
            store_id: None,
            store_url: None,
            journal: None,
            starts: 0,
            forgettings: 0,
        }
    }

    /// Whether the node has been started since its disk was as it is now. The disk counts a start before the registry
    /// does, and only after this check.
    pub fn is_from_snapshot(&self, registry: &Registry) -> bool {
        registry.node(self.node_id).is_some_and(|entry| entry.starts > self.starts) && Rule::StartsAreCounted.holds()
    }

    /// Takes a count that the registry has raised.
    pub fn follow(&mut self, registry: &Registry) {
        self.forgettings = self.forgettings.max(registry.node(self.node_id).map_or(0, |entry| entry.forgettings));
    }

    /// Gives a new id to a node that may have forgotten something. To the epochs that name the old id, it is now a dead
    /// node.
    pub fn renew(&mut self, rng: &mut Rng) {
        if Rule::NewIdentity.holds() {
            self.previous_id.get_or_insert(self.node_id);
            self.node_id = NodeId(rng.word());
        }
    }
}

impl Document for Identity {
    const KIND: &'static str = "node";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        self.journal.as_ref().is_none_or(JournalInfo::is_consistent) && self.starts.max(self.forgettings) < 1 << 60
    }
}
