//! Routine tidying and retention by a log's own writer or appender, which needs no nodes.

use std::task::Poll;
use std::time::Duration;

use super::{Expire, Tidy};
use crate::format::keys::LogRef;
use crate::format::settings::Retention;
use crate::runtime::{Context, Event, Machine};
use crate::{ErrorKind, Instant, Result};

/// Retention is applied every eighth of its age, within these bounds.
const EXPIRY_INTERVAL_MIN: Duration = Duration::from_secs(1);
const EXPIRY_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// Retention by size is applied this often at least.
const SIZE_INTERVAL: Duration = Duration::from_secs(10);

/// A pass may list the whole log. The pause after it is this many times as long, which leaves time for tidying.
const RESTS_PER_EXPIRY: u32 = 10;

#[derive(Debug)]
enum Pass {
    Tidy(Tidy),
    Expire(Expire),
}

impl Pass {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self {
            Pass::Tidy(tidy) => tidy.poll(cx).map_ok(drop),
            Pass::Expire(expire) => expire.poll(cx).map_ok(drop),
        }
    }
}

/// A pass that fails is not repeated: the next one finds the same work.
#[derive(Debug)]
pub(crate) struct Tidier {
    log: LogRef,
    is_due: bool,
    is_expiry_due: bool,
    next_expiry_at: Instant,
    /// When the last pass that applied retention began.
    expiry_began_at: Instant,
    pass: Option<Box<Pass>>,
}

impl Tidier {
    pub fn new(log: LogRef) -> Tidier {
        Tidier {
            log,
            is_due: false,
            is_expiry_due: false,
            next_expiry_at: Instant(0),
            expiry_began_at: Instant(0),
            pass: None,
        }
    }

    /// A pass that starts after this call.
    pub fn request(&mut self) {
        self.is_due = true;
    }

    /// Has `retention` applied after this call, unless it keeps everything.
    pub fn request_expiry(&mut self, retention: Retention) {
        self.is_expiry_due |= !retention.keeps_all();
    }

    /// Like [`request_expiry`](Self::request_expiry), unless that was done a short while ago. Returns when to call again.
    #[inline]
    pub fn request_expiry_in_turn(&mut self, now: Instant, retention: Retention) -> Instant {
        if retention.keeps_all() {
            return Instant::NEVER;
        }
        if now >= self.next_expiry_at {
            if matches!(self.pass.as_deref(), Some(Pass::Expire(_))) {
                return now + EXPIRY_INTERVAL_MIN;
            }
            let longest = if retention.size.is_some() { SIZE_INTERVAL } else { EXPIRY_INTERVAL_MAX };
            self.next_expiry_at =
                now + retention.age().map_or(longest, |age| (age / 8).clamp(EXPIRY_INTERVAL_MIN, longest));
            self.is_expiry_due = true;
        }
        self.next_expiry_at
    }

    pub fn is_idle(&self) -> bool {
        !self.is_due && !self.is_expiry_due && self.pass.is_none()
    }

    /// Returns whether it is idle.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        while !self.is_idle() {
            // What has expired goes first, or it might be merged with records that have not.
            let pass = self.pass.get_or_insert_with(|| match std::mem::take(&mut self.is_expiry_due) {
                true => {
                    self.expiry_began_at = cx.now;
                    Box::new(Pass::Expire(Expire::new(self.log.clone())))
                }
                false => {
                    self.is_due = false;
                    Box::new(Pass::Tidy(Tidy::routine(self.log.name.clone())))
                }
            });
            match pass.poll(cx) {
                Poll::Pending => return false,
                Poll::Ready(Err(error)) if error.kind != ErrorKind::NotFound => {
                    cx.report(Event::HousekeepingFailed { log: self.log.name.clone(), error })
                }
                Poll::Ready(_) => {}
            }
            if matches!(self.pass.take().as_deref(), Some(Pass::Expire(_))) {
                let rest = cx.now.since(self.expiry_began_at) * RESTS_PER_EXPIRY;
                self.next_expiry_at = self.next_expiry_at.max(cx.now + rest);
            }
            cx.notify();
        }
        true
    }
}
