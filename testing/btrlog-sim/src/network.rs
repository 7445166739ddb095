//! A network that loses, repeats, delays and damages datagrams.

use std::collections::BTreeSet;
use std::time::Duration;

use btrlog_proto::Rng;
use btrlog_proto::wire::{Body, Datagram};

use crate::Process;
use crate::dice::Dice;

/// Returns true for a frame whose datagram should be held back.
pub type Filter = Box<dyn FnMut(Process, Process, &Body<'_>) -> bool>;

#[derive(Default)]
pub struct Network {
    pub latency: Duration,
    pub loss_percent: u64,
    pub duplicate_percent: u64,
    /// Such a datagram arrives up to seconds later.
    pub straggler_percent: u64,
    pub damage_percent: u64,
    /// Larger datagrams vanish, although the sender's kernel believes that they fit.
    pub black_hole_above: Option<usize>,
    /// Of a node's ports, only the well-known one can be reached.
    pub blocks_thread_ports: bool,
    /// Directed.
    pub cuts: BTreeSet<(Process, Process)>,
    pub filter: Option<Filter>,
    /// What the filter has held back, for [`World::release_held`](crate::World::release_held).
    pub(crate) held: Vec<(Process, Process, Vec<u8>)>,
    /// Between processes with different zones.
    pub cross_zone_size: u64,
}

impl std::fmt::Debug for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Network").field("cuts", &self.cuts).finish_non_exhaustive()
    }
}

impl Network {
    pub fn cut(&mut self, a: Process, b: Process) {
        self.cuts.extend([(a, b), (b, a)]);
    }

    pub fn heal(&mut self) {
        *self = Network { latency: self.latency, cross_zone_size: self.cross_zone_size, ..Network::default() };
    }

    /// Calls `deliver` with the delay and the bytes of each copy that arrives.
    pub(crate) fn carry(
        &mut self,
        rng: &mut Rng,
        from: Process,
        to: Process,
        bytes: &[u8],
        mut deliver: impl FnMut(Duration, Vec<u8>),
    ) {
        if self.cuts.contains(&(from, to)) || self.black_hole_above.is_some_and(|size| bytes.len() > size) {
            return;
        }
        if let Some(filter) = &mut self.filter
            && Datagram::parse(bytes).into_iter().flatten().flatten().any(|frame| filter(from, to, &frame.body))
        {
            return self.held.push((from, to, bytes.to_vec()));
        }
        for _ in 0..1 + u64::from(rng.chance(self.duplicate_percent)) {
            if rng.chance(self.loss_percent) {
                continue;
            }
            let mut bytes = bytes.to_vec();
            if rng.chance(self.damage_percent) {
                let at = rng.index(bytes.len());
                if rng.chance(50) { bytes[at] ^= 1 << rng.below(8) } else { bytes.truncate(at) }
            }
            let delay = match rng.chance(self.straggler_percent) {
                true => Duration::from_millis(1 << rng.below(12)),
                false => self.latency + rng.duration_below(self.latency / 8),
            };
            deliver(delay, bytes);
        }
    }
}
