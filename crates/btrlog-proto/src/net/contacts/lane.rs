//! What waits for one of a node's ports, and what is on its way there. Each of a node's threads has a port.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use crate::net::Packer;
use crate::net::flight::Flight;
use crate::wire::{Body, Frame};
use crate::{Instant, LogId, TaskId};

/// Further control frames are dropped, and sent again by their tasks.
const CONTROL_SIZE_MAX: usize = 256 << 10;
const PING_INTERVAL_FIRST: Duration = Duration::from_millis(10);
const PING_INTERVAL_MAX: Duration = Duration::from_secs(5);
const DISUSE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Lane {
    /// 0 for the well-known one.
    pub port: u16,
    /// It has answered a ping, and not fallen silent since. A firewall may block all but the well-known port.
    pub is_open: bool,
    /// Writers that have records for this port.
    pub writers: VecDeque<(TaskId, LogId)>,
    pub flight: Flight,
    pub unanswered_since: Option<Instant>,
    /// Encoded frames that bypass the window.
    control: Vec<u8>,
    /// A frame that tests whether the path carries datagrams of a size.
    pub padded: Option<(Frame<'static>, usize)>,
    heard_of_at: Instant,
    ping_at: Instant,
    ping_interval: Duration,
}

impl Lane {
    pub fn new(port: u16) -> Lane {
        Lane {
            port,
            is_open: port == 0,
            writers: VecDeque::new(),
            flight: Flight::default(),
            unanswered_since: None,
            control: Vec::new(),
            padded: None,
            heard_of_at: Instant(0),
            ping_at: Instant(0),
            ping_interval: PING_INTERVAL_FIRST,
        }
    }

    pub fn address(&self, mut well_known: SocketAddr) -> SocketAddr {
        if self.port != 0 {
            well_known.set_port(self.port);
        }
        well_known
    }

    pub fn has_waiting(&self) -> bool {
        !(self.writers.is_empty() && self.control.is_empty() && self.padded.is_none())
    }

    pub fn is_idle(&self) -> bool {
        !self.has_waiting() && self.flight.is_empty()
    }

    pub fn is_disused(&self, now: Instant) -> bool {
        self.port != 0 && self.is_idle() && now.since(self.heard_of_at) > DISUSE
    }

    /// A reply has named this port.
    pub fn hear_of(&mut self, now: Instant) {
        self.heard_of_at = now;
        if !self.is_open && now >= self.ping_at {
            self.push_control(now, &Frame::bare(Body::Ping));
            self.ping_at = now + self.ping_interval;
            self.ping_interval = (2 * self.ping_interval).min(PING_INTERVAL_MAX);
        }
    }

    pub fn open(&mut self) {
        if !std::mem::replace(&mut self.is_open, true) {
            self.ping_interval = PING_INTERVAL_FIRST;
            self.flight.forgive();
        }
    }

    /// Its writers go to `well_known`. What is in flight follows once it counts as lost.
    pub fn close_if_silent(&mut self, now: Instant, well_known: &mut Lane) {
        let is_silent = self.unanswered_since.is_some_and(|since| now.since(since) > 2 * self.flight.patience());
        if self.is_open && (is_silent || self.flight.timeouts() >= 2) {
            self.is_open = false;
            well_known.writers.append(&mut self.writers);
            if well_known.control.len() < CONTROL_SIZE_MAX {
                well_known.control.append(&mut self.control);
            }
        }
    }

    pub fn push_control(&mut self, now: Instant, frame: &Frame<'_>) {
        if self.control.len() < CONTROL_SIZE_MAX {
            frame.encode(&mut self.control);
        }
        self.unanswered_since.get_or_insert(now);
    }

    pub fn pack_control(&mut self, packer: &mut Packer<'_>) {
        let mut control = self.control.as_slice();
        while let Some(frame) = Frame::encoded_size(control).and_then(|size| control.split_off(..size)) {
            packer.push_encoded(frame);
        }
        self.control.clear();
        packer.finish();
        if let Some((frame, size)) = self.padded.take() {
            packer.push(&frame);
            packer.pad(size.saturating_sub(packer.size()));
            packer.finish();
        }
    }
}
