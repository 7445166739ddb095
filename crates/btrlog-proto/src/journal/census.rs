//! What a journal holds of each log, by the rules of a node's replay but without keeping any record.

use std::collections::BTreeMap;

use super::{Entry, LogState};
use crate::{Epoch, LogId, Lsn, RangeSet};

#[derive(Clone, Debug, Default)]
pub struct Holding {
    pub region: usize,
    pub epoch: Epoch,
    /// `None` if damage has taken it. A node then drops the records.
    pub state: Option<LogState>,
    /// The highest commit point that the node had heard of. The log's own may be higher.
    pub commit: Lsn,
    pub held: RangeSet<Lsn>,
}

impl Holding {
    fn drop_archived(&mut self) {
        if let Some(state) = &self.state {
            self.held.remove_below(if state.closed { Lsn::MAX } else { state.floor + 1 });
        }
    }
}

#[derive(Debug, Default)]
pub struct Census(BTreeMap<(LogId, usize), Holding>);

impl Census {
    pub fn add(&mut self, region: usize, entry: Entry<'_>) {
        let stamp = entry.stamp();
        let holding = self.0.entry((stamp.log, region)).or_insert_with(|| Holding { region, ..Holding::default() });
        if stamp.epoch > holding.epoch {
            *holding = Holding { region, epoch: stamp.epoch, ..Holding::default() };
        }
        match entry {
            Entry::Erased(log) => _ = self.0.remove(&(log, region)),
            _ if stamp.epoch < holding.epoch => {}
            Entry::State(state) => {
                holding.commit = holding.commit.max(state.commit);
                holding.state = Some(state.into_owned());
                holding.drop_archived();
            }
            Entry::Records { commit, run, .. } => {
                holding.commit = holding.commit.max(commit);
                holding.held.insert(run.lsns());
            }
        }
    }

    /// Each log once, from the region that has its latest epoch and most moves.
    pub fn finish(self) -> BTreeMap<LogId, Holding> {
        let rank = |it: &Holding| (it.state.as_ref().map(|state| (it.epoch, state.moves)), it.epoch, it.region);
        let mut logs = BTreeMap::new();
        for ((log, _), mut holding) in self.0 {
            holding.drop_archived();
            if logs.get(&log).is_none_or(|best| rank(best) < rank(&holding)) {
                logs.insert(log, holding);
            }
        }
        logs
    }
}
