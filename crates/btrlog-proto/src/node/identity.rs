//! The small file in a node's directory that says who the node is.

use serde::{Deserialize, Serialize};

use crate::format::document::Document;
use crate::format::registry::Registry;
use crate::journal::Geometry;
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
}

impl JournalInfo {
    /// Where each thread's region starts, and its shape.
    pub fn regions(&self) -> impl Iterator<Item = (u64, Geometry)> + use<> {
        let (nonce, size, count) = (self.nonce, self.size, self.trusted_from.len());
        (0..count).map(move |index| Geometry::region(nonce, size, count, index))
    }

    fn is_consistent(&self) -> bool {
        let count = self.trusted_from.len();
        JOURNAL_SIZES.contains(&self.size)
            && (1..=THREADS_MAX).contains(&count)
            && self.size / count as u64 >= *JOURNAL_SIZES.start()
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

    /// For a node that may have forgotten something. To the epochs that name the old id, it is now a dead node.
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
