//! Choosing the members of an epoch, by zone, health and load.

use std::collections::BTreeMap;
use std::task::{Poll, ready};
use std::time::Duration;

use super::RollCall;
use crate::format::manifest::Member;
use crate::format::settings::LogSettings;
use crate::net::REJECTION_PATIENCE;
use crate::runtime::{Call, Context, Machine};
use crate::{Error, ErrorKind, Instant, NodeId, Result};

/// How long to wait for more nodes to answer once there are enough to write.
const LATECOMER_PATIENCE: Duration = Duration::from_millis(50);
const RELOAD_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Placed {
    pub members: Vec<Member>,
    /// How many of them answered.
    pub healthy: usize,
}

/// Waits until a write quorum answers: an epoch on dead nodes could be neither written nor closed.
#[derive(Debug)]
pub struct Placement {
    settings: LogSettings,
    is_thorough: bool,
    /// Nodes that answer, but are of no use.
    shunned: Vec<NodeId>,
    load: Option<Call>,
    roll_call: Option<RollCall>,
    started_at: Option<Instant>,
    reload_at: Instant,
    enough_since: Option<Instant>,
}

impl Placement {
    /// Does not wait for answers that cannot change the choice.
    pub fn quick(settings: LogSettings) -> Placement {
        let reload_at = Instant(0);
        Placement {
            settings,
            is_thorough: false,
            shunned: Vec::new(),
            load: None,
            roll_call: None,
            started_at: None,
            reload_at,
            enough_since: None,
        }
    }

    pub(crate) fn is_for(&self, settings: LogSettings) -> bool {
        self.settings == settings
    }

    /// Waits for every node's answer, so that it counts the healthy members rightly.
    pub fn thorough(settings: LogSettings) -> Placement {
        Placement { is_thorough: true, ..Placement::quick(settings) }
    }

    /// Takes these nodes for down, in place of those of the last call.
    pub fn shun(&mut self, shunned: Vec<NodeId>) {
        self.shunned = shunned;
    }
}

impl Machine for Placement {
    type Output = Placed;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Placed>> {
        let started_at = *self.started_at.get_or_insert(cx.now);
        let LogSettings { replicas, write_quorum, .. } = self.settings;
        loop {
            let Some(roll_call) = &mut self.roll_call else {
                // Only a first look must be fresh, so that it misses no node that has just started or is draining.
                let is_first = !self.is_thorough && self.reload_at == Instant(0);
                let registry = if is_first { cx.registry(&mut self.load) } else { cx.recent_registry(&mut self.load) };
                let registry = ready!(registry)?;
                registry.check_keys(cx.contacts.keys())?;
                let mut candidates: Vec<_> = registry.candidates_for(replicas).cloned().collect();
                if candidates.len() < write_quorum {
                    return Poll::Ready(Err(no_nodes(candidates.len(), write_quorum)));
                }
                // Ties are broken by position, so this spreads logs that open at the same moment.
                let turn = cx.rng.below(candidates.len() as u64) as usize;
                candidates.rotate_left(turn);
                self.roll_call = Some(RollCall::new(candidates));
                self.reload_at = cx.now + RELOAD_INTERVAL;
                continue;
            };
            roll_call.poll(cx);
            let nodes: Vec<_> = roll_call
                .answers()
                .map(|(member, load)| {
                    (
                        member,
                        load.filter(|it| !it.refuses_logs && !self.shunned.contains(&member.id)).map(|it| it.open_logs),
                    )
                })
                .collect();
            let placed = choose(&nodes, replicas);
            if placed.healthy >= write_quorum {
                let has_choice = self.is_thorough || nodes.len() > replicas;
                let is_awaited =
                    |node: &(&Member, Option<u64>)| node.1.is_none() && !cx.contacts.is_down(cx.now, node.0.id);
                if has_choice && (nodes.iter().any(is_awaited) || self.is_thorough && placed.healthy < replicas) {
                    ready!(cx.sleep_until(*self.enough_since.get_or_insert(cx.now) + LATECOMER_PATIENCE));
                }
                return Poll::Ready(Ok(placed));
            }
            roll_call.check_welcome(cx, REJECTION_PATIENCE)?;
            if cx.sleep_for_timeout(started_at).is_ready() {
                let silent: Vec<_> =
                    nodes.iter().filter(|node| node.1.is_none()).map(|node| node.0.address.to_string()).collect();
                return Poll::Ready(Err(ErrorKind::Unavailable.because(format!(
                    "no quorum: writing takes {write_quorum} nodes, but there is no answer, or no room, at {}; start them, or \
                     add others, and see `btrlog status`",
                    silent.join(", ")
                ))));
            }
            ready!(cx.sleep_until(self.reload_at));
            self.roll_call = None;
        }
    }
}

/// The most members that one zone gets, out of `count`.
fn zone_share(sizes: impl Iterator<Item = usize> + Clone, count: usize) -> usize {
    (1..=count).find(|&share| sizes.clone().map(|size| size.min(share)).sum::<usize>() >= count).unwrap_or(count)
}

/// How many more nodes may fail, whichever they are, and still leave an epoch a write quorum. Each node comes with
/// whether it is up. `None` if there is no quorum now.
pub fn failures_tolerated(nodes: &[(&Member, bool)], replicas: usize, write_quorum: usize) -> Option<usize> {
    let mut zones = BTreeMap::<_, (usize, usize)>::new();
    for (member, is_up) in nodes {
        let (size, up) = zones.entry(&member.zone).or_default();
        *size += 1;
        *up += usize::from(*is_up);
    }
    let share = zone_share(zones.values().map(|&(size, _)| size), replicas.min(nodes.len()));
    // For each number of usable nodes below a quorum, the fewest failures that leave no more in the zones so far.
    let mut failures = vec![0; write_quorum];
    for &(_, up) in zones.values() {
        let cost = |left: usize| if left >= up.min(share) { 0 } else { up - left };
        let fewest = |total: usize| (0..=total).map(|left| failures[total - left] + cost(left)).min().unwrap_or(0);
        failures = (0..write_quorum).map(fewest).collect();
    }
    failures.last()?.checked_sub(1)
}

/// Each node comes with its load, or `None` if it did not answer.
///
/// No zone gets more members than it must, even if that means taking nodes that are down: they may come back, and
/// a zone with too many members could take the only copies of a record with it.
fn choose(nodes: &[(&Member, Option<u64>)], replicas: usize) -> Placed {
    let count = replicas.min(nodes.len());
    let mut zones = BTreeMap::<_, (usize, usize)>::new();
    nodes.iter().for_each(|(member, _)| zones.entry(&member.zone).or_default().0 += 1);
    let share = zone_share(zones.values().map(|&(size, _)| size), count);

    let mut rest = nodes.to_vec();
    let mut placed = Placed { members: Vec::new(), healthy: 0 };
    while placed.members.len() < count {
        let open = rest.iter().enumerate().filter(|(_, (member, _))| zones[&member.zone].1 < share);
        let best = open.min_by_key(|(_, (member, load))| (load.is_none(), zones[&member.zone].1, *load));
        let (member, load) = rest.remove(best.expect("the share leaves room for all members").0);
        zones.entry(&member.zone).or_default().1 += 1;
        placed.healthy += usize::from(load.is_some());
        placed.members.push(member.clone());
    }
    placed
}

pub(crate) fn no_nodes(registered: usize, write_quorum: usize) -> Error {
    let have = match registered {
        0 => "no log node is registered in this store".into(),
        _ => format!("writing takes a quorum of {write_quorum} nodes, but this store has only {registered}"),
    };
    ErrorKind::Unavailable.because(format!(
        "{have}; start three local ones with `btrlog dev`, or run `btrlog node` on each machine, with the same \
         store"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;

    fn chosen(nodes: &[(&str, Option<u64>)], replicas: usize) -> Vec<u64> {
        let member = |(id, (zone, _)): (usize, &(&str, _))| Member {
            id: NodeId(id as u64),
            address: ([127, 0, 0, 1], 1).into(),
            zone: Some(zone.to_string()),
        };
        let members: Vec<_> = nodes.iter().enumerate().map(member).collect();
        let nodes: Vec<_> = members.iter().zip(nodes).map(|(member, node)| (member, node.1)).collect();
        let mut ids: Vec<_> = choose(&nodes, replicas).members.iter().map(|member| member.id.0).collect();
        ids.sort_unstable();
        ids
    }

    #[test]
    fn healthy_and_lightly_loaded_nodes_come_first() {
        assert_eq!(
            chosen(&[("a", None), ("a", Some(9)), ("a", Some(1)), ("a", Some(2)), ("a", Some(3))], 3),
            [2, 3, 4]
        );
        assert_eq!(chosen(&[("a", None), ("a", Some(9))], 3), [0, 1]);
    }

    #[test]
    fn tolerance_counts_zones_as_placement_does() {
        let tolerated = |zones: &str, replicas, write_quorum| {
            let member = |zone: char| Member {
                id: NodeId(0),
                address: ([127, 0, 0, 1], 1).into(),
                zone: Some(zone.to_lowercase().collect()),
            };
            // Capitals are up.
            let members: Vec<_> = zones.chars().map(member).collect();
            let nodes: Vec<_> = members.iter().zip(zones.chars().map(char::is_uppercase)).collect();
            failures_tolerated(&nodes, replicas, write_quorum)
        };
        assert_eq!(
            ["AAA", "AAa", "Aaa", "", "AAAAA"].map(|it| tolerated(it, 3, 2)),
            [Some(1), Some(0), None, None, Some(3)]
        );
        assert_eq!(["AABBCC", "AABbCc", "AAbbcc"].map(|it| tolerated(it, 3, 2)), [Some(3), Some(1), None]);
        assert_eq!(["AABBCC", "AABBcc", "AAABBb"].map(|it| tolerated(it, 6, 4)), [Some(2), Some(0), Some(1)]);
    }

    #[test]
    fn no_zone_gets_more_than_its_share() {
        let up = Some(0);
        let nodes = [("a", up), ("a", up), ("a", up), ("b", up), ("b", up), ("b", up), ("c", None), ("c", None)];
        assert_eq!(chosen(&nodes, 6), [0, 1, 3, 4, 6, 7]);
        assert_eq!(chosen(&nodes, 3), [0, 3, 6]);
    }
}
