//! Sharing a node's logs out among the regions of a new journal.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::capacity::{Capacity, FILL_HIGH};
use super::replay::Kept;
use crate::LogId;

/// The region for each log, or `None` if they do not fit `count` regions of this capacity.
///
/// As while the node runs, logs stay together until they fill a region to the level at which it gives some away.
pub fn place(logs: &[Kept<'_>], capacity: Capacity, count: usize) -> Option<BTreeMap<LogId, usize>> {
    let sizes = logs.iter().map(|log| (log.entries_size(), log.state.entry_size() as u64, log.state.log));
    place_sizes(sizes.collect(), capacity, count)
}

/// Each log comes with its whole size, and that of its state.
fn place_sizes(mut logs: Vec<(u64, u64, LogId)>, capacity: Capacity, count: usize) -> Option<BTreeMap<LogId, usize>> {
    logs.sort_by_key(|&log| Reverse(log));
    let mut used = vec![(0, 0); count];
    let place = |(size, state_size, log)| {
        let with_log = used.iter().map(|(live, states)| (live + size, states + state_size)).enumerate();
        let fitting =
            with_log.filter(|&(_, (live, states))| live <= capacity.live_size_max() && states <= capacity.states_max());
        // All below that level count as equal, so the first of them wins.
        let (index, sizes) =
            fitting.min_by_key(|&(_, (live, states))| capacity.fill(live, states).max(FILL_HIGH - 1))?;
        used[index] = sizes;
        Some((log, index))
    };
    logs.into_iter().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A region takes 8,000 bytes in all, and 1,000 of states.
    fn regions_of(sizes: &[(u64, u64)], count: usize) -> Option<Vec<usize>> {
        let logs = (0..).zip(sizes).map(|(id, &(size, state_size))| (size, state_size, LogId(id))).collect();
        Some(place_sizes(logs, Capacity { size: 16_000, record_size: 100 }, count)?.into_values().collect())
    }

    #[test]
    fn small_logs_stay_together_and_large_ones_part() {
        assert_eq!(regions_of(&[(100, 10); 5], 3), Some(vec![0; 5]));
        assert_eq!(regions_of(&[(5000, 10), (4000, 10), (100, 10), (50, 10)], 3), Some(vec![0, 1, 2, 2]));
        assert_eq!(regions_of(&[(3000, 10), (5000, 10), (4500, 10), (3500, 10)], 2), Some(vec![0, 0, 1, 1]));
    }

    #[test]
    fn no_region_gets_more_than_its_bounds() {
        assert_eq!(regions_of(&[(8000, 1000)], 1), Some(vec![0]));
        assert_eq!(regions_of(&[(8001, 10)], 8), None);
        assert_eq!(regions_of(&[(4100, 10); 3], 2), None);
        assert_eq!(regions_of(&[(600, 600); 3], 2), None);
    }
}
