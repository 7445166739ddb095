//! Measuring the path to each node with pings of chosen sizes.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::record::Stamp;
use crate::format::registry::Registration;
use crate::runtime::{Call, Context, Machine};
use crate::wire::{Body, Frame};
use crate::{Epoch, Instant, Result};

/// Fits any path.
const SIZE_SMALL: usize = 128;
/// The first may wait for a handshake, and the fastest counts.
const SMALL_PINGS: u32 = 5;
const TRIES: u32 = 4;
const PATIENCE_SMALL: Duration = Duration::from_millis(300);
const PATIENCE_MIN: Duration = Duration::from_millis(50);

/// What is known of the way from this client to one node. Sizes are of UDP payloads.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub round_trip: Duration,
    /// What the client would send, going by the kernel's MTU and its own setting.
    pub datagram_size_expected: usize,
    /// The largest that arrived, up to that. If it is less, the path drops datagrams without a word.
    pub datagram_size_seen: usize,
}

#[derive(Debug)]
struct Probe {
    node: Registration,
    round_trips: Vec<Duration>,
    /// The largest size that has arrived, and the smallest that has not.
    bounds: (usize, Option<usize>),
    /// The ping that is on its way: its stamp, its size, and when it left.
    sent: Option<(Stamp, usize, Instant)>,
    /// The size that the kernel gave at first. A refusal on any path makes the client forget them all.
    expected: Option<usize>,
    failures: u32,
    is_done: bool,
}

impl Probe {
    fn path(&self) -> Option<Path> {
        Some(Path {
            round_trip: *self.round_trips.iter().min()?,
            datagram_size_expected: self.expected?,
            datagram_size_seen: self.bounds.0,
        })
    }

    fn next_size(&self) -> Option<usize> {
        match self.bounds {
            _ if self.round_trips.len() < SMALL_PINGS as usize => Some(SIZE_SMALL).filter(|_| self.bounds.1.is_none()),
            (seen, None) => self.expected.filter(|&size| size > seen),
            (seen, Some(lost)) => Some(seen.midpoint(lost)).filter(|&size| size > seen),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, serial: &mut u64) {
        self.expected = self.expected.or(cx.contacts.datagram_size(self.node.member.id));
        if let Some((stamp, size, sent_at)) = self.sent {
            let slowest = self.round_trips.iter().max().filter(|_| size > SIZE_SMALL);
            if cx.take_reply(stamp).is_some_and(|reply| reply.is_genuine) {
                self.round_trips.extend((size == SIZE_SMALL).then(|| cx.now.since(sent_at)));
                self.bounds.0 = size;
                self.failures = 0;
            } else if cx.sleep_until(sent_at + slowest.map_or(PATIENCE_SMALL, |&it| PATIENCE_MIN + 2 * it)).is_pending()
            {
                return;
            } else if self.failures + 1 < TRIES {
                self.failures += 1;
            } else {
                self.bounds.1 = Some(size);
                self.failures = 0;
            }
        }
        *serial += 1;
        let stamp = Stamp { epoch: Epoch(*serial), ..Stamp::default() };
        self.sent = self.next_size().map(|size| (stamp, size, cx.now));
        self.is_done = self.sent.is_none();
        if let Some((_, size, _)) = self.sent {
            cx.contacts.send_padded(&self.node.member, Frame { task: cx.task.0, stamp, body: Body::Ping }, size);
            cx.wake_at(cx.now + PATIENCE_MIN);
        }
    }
}

/// Every registered node, with its path if it answers. Only the way there is tested with large datagrams.
#[derive(Debug, Default)]
pub struct ProbePaths {
    load: Option<Call>,
    probes: Option<Vec<Probe>>,
    serial: u64,
}

impl Machine for ProbePaths {
    type Output = Vec<(Registration, Option<Path>)>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>> {
        let probes = match &mut self.probes {
            Some(probes) => probes,
            None => {
                let registry = ready!(cx.registry(&mut self.load))?;
                registry.check_keys(cx.contacts.keys())?;
                let round_trips = Vec::new;
                let bounds = (0, None);
                let probe = |node| Probe {
                    node,
                    round_trips: round_trips(),
                    bounds,
                    expected: None,
                    sent: None,
                    failures: 0,
                    is_done: false,
                };
                self.probes.insert(registry.nodes.into_iter().map(probe).collect())
            }
        };
        probes.iter_mut().filter(|probe| !probe.is_done).for_each(|probe| probe.poll(cx, &mut self.serial));
        if probes.iter().any(|probe| !probe.is_done) {
            return Poll::Pending;
        }
        cx.contacts.check_welcome(cx.now, probes.iter().map(|probe| &probe.node.member), Duration::ZERO)?;
        Poll::Ready(Ok(probes.iter().map(|probe| (probe.node.clone(), probe.path())).collect()))
    }
}
