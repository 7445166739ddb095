//! Congestion control and loss detection towards one port of a node, shared by all logs.
//!
//! A receipt says only that a datagram arrived. What is durable is a matter between writer and node.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::wire::Ranges;
use crate::{Epoch, Instant, Lsn, NodeId, TaskId};

const WINDOW_FIRST: usize = 256 << 10;
const WINDOW_MIN: usize = 32 << 10;
const WINDOW_MAX: usize = 4 << 20;
const WINDOW_STEP: usize = 8 << 10;
/// The window shrinks while datagrams queue for longer than this, or than a round trip without a queue. What is held
/// back waits in its writer, where it delays no other log.
const QUEUE_DELAY_MAX: Duration = Duration::from_millis(3);
/// The shortest round trip is forgotten after one to two of these, because paths and disks change.
const BASE_PERIOD: Duration = Duration::from_secs(10);
/// Receipts wait for the node's disk, whose ordinary hiccups should not look like loss.
const TIMEOUT_MIN: Duration = Duration::from_millis(10);
const TIMEOUT_MAX: Duration = Duration::from_millis(500);

/// Before a timeout, the last datagram is sent again this often, each after a round trip's patience. That costs little
/// if it was only a delay, since nothing is taken for lost.
const PROBES_MAX: u32 = 3;
/// A thread may wait this long for a core.
const PROBE_DELAY_MIN: Duration = Duration::from_micros(200);
/// A path that has lost a datagram is expected to lose another for this long.
const LOSS_MEMORY: Duration = Duration::from_secs(5);

/// After this many timeouts in a row, only one datagram at a time is risked.
const TIMEOUTS_SUSPECT: u32 = 3;
const OVERDUE_MAX: usize = 32;
/// A longer round trip means that a process was paused, which says nothing about the next one.
const SAMPLE_MAX: Duration = Duration::from_millis(2500);

/// A byte within an epoch's encoded records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BytePosition {
    pub lsn: Lsn,
    pub offset: u32,
}

impl From<Lsn> for BytePosition {
    fn from(lsn: Lsn) -> BytePosition {
        BytePosition { lsn, offset: 0 }
    }
}

/// What one frame carried, and whom to tell if it is lost.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub task: TaskId,
    pub epoch: Epoch,
    pub range: Range<BytePosition>,
}

#[derive(Debug)]
struct Sent {
    at: Instant,
    size: usize,
    pieces: usize,
    arrived: bool,
}

#[derive(Debug)]
pub(super) struct Flight {
    /// Consecutive datagrams, up to `next_number`.
    sent: VecDeque<Sent>,
    pieces: VecDeque<Piece>,
    unassigned_pieces: usize,
    next_number: u64,
    highest_arrived: u64,
    size: usize,
    window: usize,
    /// Below this the window doubles each round trip; above it, it grows by a step.
    threshold: usize,
    /// Losses of earlier datagrams belong to a congestion event that has been answered.
    recovery_number: u64,
    /// Datagrams that timed out, and the window to go back to if they arrived after all.
    doubted: Option<(Range<u64>, usize)>,
    /// The last datagram of each recent timeout, and when it was sent: a late receipt still teaches the round trip.
    overdue: VecDeque<(u64, Instant)>,
    pub round_trip: Option<Duration>,
    deviation: Duration,
    /// The size of the record in the last frame, if it was in fragments.
    pub fragmented_size: usize,
    /// The shortest round trips of the last period and of this one, and when this one ends.
    base: ([Duration; 2], Instant),
    receipt_at: Instant,
    timeouts: u32,
    /// The probes since the last receipt, and when the last one was due.
    probes: (u32, Instant),
    lossy_until: Instant,
}

impl Default for Flight {
    fn default() -> Self {
        Flight {
            sent: VecDeque::new(),
            pieces: VecDeque::new(),
            unassigned_pieces: 0,
            next_number: 1,
            highest_arrived: 0,
            size: 0,
            window: WINDOW_FIRST,
            threshold: WINDOW_MAX,
            recovery_number: 0,
            doubted: None,
            overdue: VecDeque::new(),
            round_trip: None,
            deviation: Duration::ZERO,
            fragmented_size: 0,
            base: ([Duration::MAX; 2], Instant(0)),
            receipt_at: Instant(0),
            timeouts: 0,
            probes: (0, Instant(0)),
            lossy_until: Instant(0),
        }
    }
}

impl Flight {
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    pub fn timeouts(&self) -> u32 {
        self.timeouts
    }

    pub fn is_suspect(&self) -> bool {
        self.timeouts >= TIMEOUTS_SUSPECT
    }

    /// The port has answered in another way.
    pub fn forgive(&mut self) {
        self.timeouts = 0;
    }

    pub fn has_room(&self) -> bool {
        if self.is_suspect() { self.is_empty() } else { self.size < self.window }
    }

    /// Relayed datagrams are paced by the relay's window, so this one's only catches a node that falls behind.
    pub fn has_room_by_relay(&self) -> bool {
        self.timeouts == 0 && self.size < 4 * self.window
    }

    fn expected(&self) -> Duration {
        self.round_trip.map_or(2 * TIMEOUT_MIN, |round_trip| 2 * round_trip + 4 * self.deviation)
    }

    /// How long an answer may take.
    pub fn patience(&self) -> Duration {
        let expected = self.expected();
        (expected.max(TIMEOUT_MIN) * (1 << self.timeouts.min(8))).min(TIMEOUT_MAX.max(expected))
    }

    pub fn add_piece(&mut self, piece: Piece) {
        self.pieces.push_back(piece);
        self.unassigned_pieces += 1;
    }

    /// Records a datagram that holds the pieces added since the last one.
    pub fn add_datagram(&mut self, now: Instant, size: usize) {
        self.sent.push_back(Sent {
            at: now,
            size,
            pieces: std::mem::take(&mut self.unassigned_pieces),
            arrived: false,
        });
        self.next_number += 1;
        self.size += size;
    }

    fn first_number(&self) -> u64 {
        self.next_number - self.sent.len() as u64
    }

    /// Whether `numbers` show that a timeout was only a delay.
    pub fn is_cleared_by(&self, numbers: &Ranges) -> bool {
        self.doubted.as_ref().is_some_and(|(doubted, _)| numbers.iter().any(|range| range.contains(&doubted.start)))
    }

    pub fn handle_receipt(&mut self, now: Instant, numbers: &Ranges, node: NodeId, lost: &mut Vec<(NodeId, Piece)>) {
        let first = self.first_number();
        let was_limiting = 2 * self.size >= self.window;
        if self.is_cleared_by(numbers)
            && let Some((_, window)) = self.doubted.take()
        {
            self.window = self.window.max(window);
            self.threshold = self.threshold.max(window);
        }
        let (mut arrived_size, mut newest) = (0, None);
        for range in numbers.iter() {
            if let Some(index) = self.overdue.iter().rposition(|(number, _)| range.contains(number)) {
                self.sample(now.since(self.overdue[index].1));
                self.overdue.drain(..=index);
                self.timeouts = 0;
                self.receipt_at = now;
            }
            for number in range.start.max(first)..range.end.min(self.next_number) {
                let sent = &mut self.sent[(number - first) as usize];
                if !std::mem::replace(&mut sent.arrived, true) {
                    arrived_size += sent.size;
                    newest = newest.max(Some(sent.at));
                    self.highest_arrived = self.highest_arrived.max(number);
                }
            }
        }
        let Some(newest) = newest else { return };
        self.size -= arrived_size;
        self.timeouts = 0;
        self.probes.0 = 0;
        self.receipt_at = now;
        self.sample(now.since(newest));
        if let Some(least) = self.window_for_delay(now, now.since(newest)).filter(|&least| self.window >= least) {
            // By an eighth in each round trip.
            self.window = self.window.saturating_sub(arrived_size / 8).max(least);
        } else if was_limiting {
            let growth =
                if self.window < self.threshold { arrived_size } else { WINDOW_STEP * arrived_size / self.window };
            self.window = (self.window + growth).min(WINDOW_MAX);
        }
        self.settle_gaps(now, node, lost);
    }

    /// A timeout may be a stall, but a gap is a loss.
    fn settle_gaps(&mut self, now: Instant, node: NodeId, lost: &mut Vec<(NodeId, Piece)>) {
        if self.gap_at() <= now {
            self.lossy_until = now + LOSS_MEMORY;
        }
        self.settle(|flight| flight.gap_at() <= now, node, lost);
    }

    pub fn is_lossy(&self, now: Instant) -> bool {
        now < self.lossy_until
    }

    /// Nothing follows the last datagram, so no gap can show that it is lost.
    pub fn probe_at(&self) -> Instant {
        let (count, probed_at) = self.probes;
        let may_probe = count < PROBES_MAX && self.timeouts == 0 && self.round_trip.is_some();
        let last = self.sent.back().filter(|sent| may_probe && !sent.arrived);
        last.map_or(Instant::NEVER, |sent| {
            sent.at.max(self.receipt_at).max(probed_at) + self.expected().max(PROBE_DELAY_MIN) * (1 << count)
        })
    }

    /// Names what the last datagram carried, if a probe is due.
    pub fn probe(&mut self, now: Instant, node: NodeId, again: &mut Vec<(NodeId, Piece)>) {
        if let Some(last) = self.sent.back().filter(|_| self.probe_at() <= now) {
            again.extend(self.pieces.range(self.pieces.len() - last.pieces..).map(|piece| (node, piece.clone())));
            self.probes = (self.probes.0 + 1, now);
        }
    }

    /// How far the window should shrink for a round trip this long, if at all.
    fn window_for_delay(&mut self, now: Instant, sample: Duration) -> Option<usize> {
        let ([last, this], ends_at) = &mut self.base;
        if now >= *ends_at {
            *last = *this;
            *this = Duration::MAX;
            *ends_at = now + BASE_PERIOD;
        }
        *this = sample.min(*this);
        let base = (*last).min(*this);
        let delay = sample - base;
        let delay_max = QUEUE_DELAY_MAX.max(base);
        // A busy machine causes some delay too. Much more than that comes from many clients' windows together.
        let (least, records) = if delay > 4 * delay_max { (WINDOW_MIN, 2) } else { (WINDOW_FIRST, 4) };
        // A large record is itself a queue at the disk, and the next must be on its way meanwhile.
        (delay > delay_max).then_some(least.max(records * self.fragmented_size).min(WINDOW_MAX))
    }

    fn sample(&mut self, sample: Duration) {
        let sample = sample.min(SAMPLE_MAX);
        // An estimate that is long, and far too long, comes from a stall that is over.
        if self.round_trip.take_if(|estimate| *estimate > TIMEOUT_MAX / 5 && *estimate > 16 * sample).is_some() {
            self.deviation = sample;
        }
        let round_trip = self.round_trip.unwrap_or(sample);
        self.deviation = (3 * self.deviation + round_trip.abs_diff(sample)) / 4;
        self.round_trip = Some((7 * round_trip + sample) / 8);
    }

    /// When the oldest datagram counts as lost because a later one has arrived. One that was only overtaken may have
    /// missed a disk write, so it gets a second round trip.
    fn gap_at(&self) -> Instant {
        let overtaken = self.sent.front().filter(|_| self.first_number() < self.highest_arrived);
        overtaken.map_or(Instant::NEVER, |sent| sent.at + self.expected())
    }

    /// Forgets the oldest datagrams as far as they have arrived or are lost.
    fn settle(&mut self, is_oldest_lost: impl Fn(&Flight) -> bool, node: NodeId, lost: &mut Vec<(NodeId, Piece)>) {
        while let Some(sent) = self.sent.front().filter(|sent| sent.arrived || is_oldest_lost(self)) {
            let number = self.first_number();
            let pieces = self.pieces.drain(..sent.pieces);
            if !sent.arrived {
                lost.extend(pieces.map(|piece| (node, piece)));
                self.size -= sent.size;
                if number >= self.recovery_number {
                    self.recovery_number = self.next_number;
                    self.window = (self.window / 2).max(WINDOW_MIN);
                    self.threshold = self.window;
                }
            }
            self.sent.pop_front();
        }
    }

    pub fn timeout_at(&self) -> Instant {
        self.sent
            .front()
            .map_or(Instant::NEVER, |sent| sent.at.max(self.receipt_at) + self.patience())
            .min(self.gap_at())
    }

    pub fn handle_timeout(&mut self, now: Instant, node: NodeId, lost: &mut Vec<(NodeId, Piece)>) {
        self.settle_gaps(now, node, lost);
        if self.timeout_at() > now {
            return;
        }
        if self.timeouts == 0 {
            self.doubted = Some((self.first_number()..self.next_number, self.window));
        }
        if self.overdue.len() == OVERDUE_MAX {
            self.overdue.pop_front();
        }
        self.overdue.extend(self.sent.back().map(|sent| (self.next_number - 1, sent.at)));
        self.timeouts = self.timeouts.saturating_add(1);
        self.settle(|_| true, node, lost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flight_of(count: u64) -> Flight {
        let mut flight = Flight::default();
        for lsn in (1..=count).map(Lsn) {
            flight.add_piece(Piece { task: TaskId(1), epoch: Epoch(1), range: lsn.into()..(lsn + 1).into() });
            flight.add_datagram(Instant(0), 1000);
        }
        flight
    }

    #[test]
    fn gaps_in_one_flight_halve_the_window_once() {
        let (mut flight, mut lost) = (flight_of(10), Vec::new());
        flight.handle_receipt(Instant(100), &Ranges::new([1..2, 3..5, 6..10]), NodeId(1), &mut lost);
        assert!(lost.is_empty(), "they may only have been overtaken");
        flight.handle_timeout(flight.timeout_at(), NodeId(1), &mut lost);
        let lost: Vec<_> = lost.iter().map(|(_, piece)| piece.range.start.lsn.0).collect();
        assert_eq!(lost, [2, 5], "nothing has overtaken 10");
        assert_eq!((flight.window, flight.size), (WINDOW_FIRST / 2, 1000));
    }

    #[test]
    fn a_queue_shrinks_the_window_and_a_long_path_does_not() {
        // The first round trip is that of the path. Each later one is as long as given.
        let window_after = |path_ms: u64, later_ms: u64| {
            let (mut flight, mut now) = (Flight { window: WINDOW_MAX, ..Flight::default() }, Instant(0));
            for round in 0..60 {
                flight.add_datagram(now, flight.window);
                now = now + Duration::from_millis(if round == 0 { path_ms } else { later_ms });
                flight.handle_receipt(
                    now,
                    &Ranges::new(std::iter::once(round + 1..round + 2)),
                    NodeId(1),
                    &mut Vec::new(),
                );
            }
            flight.window
        };
        assert_eq!(window_after(1, 20), WINDOW_MIN);
        assert_eq!(
            [window_after(1, 3), window_after(1, 8), window_after(50, 80)],
            [WINDOW_MAX, WINDOW_FIRST, WINDOW_MAX]
        );
    }

    #[test]
    fn the_last_datagram_is_probed_for_after_a_few_round_trips_at_no_cost_to_the_window() {
        let (mut flight, mut lost) = (flight_of(2), Vec::new());
        let (round_trip, node) = (Duration::from_micros(300), NodeId(1));
        flight.handle_receipt(Instant(0) + round_trip, &Ranges::new(std::iter::once(1..2)), node, &mut lost);
        assert_eq!(flight.probe_at(), Instant(0) + 3 * round_trip);
        for _ in 0..PROBES_MAX {
            assert!(flight.probe_at() < flight.timeout_at());
            flight.probe(flight.probe_at(), node, &mut lost);
        }
        assert_eq!(lost.iter().map(|(_, piece)| piece.range.start.lsn.0).collect::<Vec<_>>(), [2; PROBES_MAX as usize]);
        assert_eq!((flight.probe_at(), flight.window, flight.timeouts), (Instant::NEVER, WINDOW_FIRST, 0));

        let now = Instant(0) + 20 * round_trip;
        assert!(!flight.is_lossy(now));
        flight.add_datagram(now, 1000);
        flight.handle_receipt(now + round_trip, &Ranges::new(std::iter::once(3..4)), node, &mut lost);
        assert!(flight.is_lossy(now + round_trip) && flight.is_empty());
    }

    #[test]
    fn a_timeout_that_was_only_a_delay_is_taken_back() {
        let (mut flight, mut lost) = (flight_of(4), Vec::new());
        flight.handle_timeout(flight.timeout_at(), NodeId(1), &mut lost);
        assert_eq!((lost.len(), flight.window), (4, WINDOW_FIRST / 2));
        flight.handle_receipt(Instant(1), &Ranges::new(std::iter::once(1..5)), NodeId(1), &mut lost);
        assert_eq!(flight.window, WINDOW_FIRST);
    }
}
