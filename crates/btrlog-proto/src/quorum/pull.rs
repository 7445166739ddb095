//! Fetching one epoch's records from its members, for readers and for recovery.
//!
//! Every member is asked what it holds; one that holds the next record is asked for a burst of bytes. The members
//! of an epoch hold the same bytes, so a record may start at one and go on at another.

use std::time::Duration;

use crate::audit::outdated;
use crate::format::manifest::{Member, OpenEpoch};
use crate::format::name::LogName;
use crate::format::quota::Limit;
use crate::format::record::{self, Run, Stamp};
use crate::net::denied;
use crate::rules::Rule;
use crate::runtime::{Context, Reply};
use crate::wire::{Assignment, Body, Fetch, Holdings, Refusal, Watch};
use crate::{Backoff, Instant, LogId, Lsn, Nonce, RangeSet, Result};

const BURST_MIN: usize = 16 << 10;
const BURST_FIRST: usize = 128 << 10;
/// The most that a pull asks for at once, and that a node sends for one request.
pub(crate) const BURST_MAX: usize = 1 << 20;
/// The longest pause between two questions, which is how often a watch is renewed.
pub(crate) const ASK_LONGEST: Duration = Duration::from_millis(500);

/// A transfer's last datagram may overtake the others by this much.
const REORDER_PATIENCE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) enum Purpose {
    /// Seal the members, and take every record.
    Probe(Assignment),
    /// Take committed records, and have the members push news of more.
    Read(LogName, Watch),
    /// Ask each member once.
    Survey(LogName),
}

#[derive(Debug)]
struct Source {
    member: Member,
    holdings: Option<Holdings>,
    answered_at: Option<Instant>,
    /// The position, and whether it was known to be committed, when the member was last asked.
    asked: Option<(Lsn, bool)>,
    ask_at: Instant,
    backoff: Backoff,
    /// Transfers in a row that brought nothing.
    failures: u32,
    /// It has said that it never joined the epoch.
    is_stranger: bool,
    /// It has said that the epoch is closed, or is none of its store's.
    has_refused: bool,
}

#[derive(Debug)]
struct Transfer {
    source: usize,
    /// Where its first byte belongs in the pull's `bytes`.
    start: usize,
    received: RangeSet<usize>,
    /// How many bytes the member has sent, once it has said so.
    sent: Option<usize>,
    deadline: Instant,
}

#[derive(Debug)]
pub(crate) struct Pull {
    stamp: Stamp,
    nonce: Nonce,
    purpose: Purpose,
    sources: Vec<Source>,
    next: Lsn,
    /// Bytes from the start of record `next` on.
    bytes: Vec<u8>,
    commit: Lsn,
    floor: Lsn,
    has_new_refusal: bool,
    is_denied: bool,
    /// A member has not joined the epoch to seal it, for its tenant's sake.
    pub limit: Option<Limit>,
    transfer: Option<Transfer>,
    serial: u32,
    burst: usize,
}

impl Pull {
    pub fn new(log: LogId, open: &OpenEpoch, purpose: Purpose, next: Lsn) -> Pull {
        let source = |member: &Member| Source {
            member: member.clone(),
            holdings: None,
            answered_at: None,
            asked: None,
            ask_at: Instant(0),
            backoff: Backoff::default(),
            failures: 0,
            is_stranger: false,
            has_refused: false,
        };
        Pull {
            stamp: Stamp { log, epoch: open.epoch },
            nonce: open.nonce,
            purpose,
            sources: open.members.iter().map(source).collect(),
            next,
            bytes: Vec::new(),
            commit: Lsn(0),
            floor: Lsn(0),
            has_new_refusal: false,
            is_denied: false,
            limit: None,
            transfer: None,
            serial: 0,
            burst: BURST_FIRST,
        }
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub fn next(&self) -> Lsn {
        self.next
    }

    /// The highest watermark seen.
    pub fn commit(&self) -> Lsn {
        self.commit
    }

    /// The highest floor seen.
    pub fn floor(&self) -> Lsn {
        self.floor
    }

    /// Takes a watermark of this epoch from elsewhere.
    pub fn learn_commit(&mut self, commit: Lsn) {
        self.commit = self.commit.max(commit);
    }

    pub fn seek(&mut self, next: Lsn) {
        self.next = next;
        self.transfer = None;
        self.bytes.clear();
    }

    pub fn answers(&self) -> impl Iterator<Item = &Holdings> + Clone {
        self.sources.iter().filter_map(|source| source.holdings.as_ref())
    }

    /// Whether another member has refused the epoch since the last call. The caller then reads the manifest again.
    pub fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.has_new_refusal)
    }

    /// Fails if fewer members than `needed` are left. The manifest must have shown the epoch open since they refused it.
    pub fn check_refusals(&self, needed: usize) -> Result<()> {
        let refusers: Vec<_> =
            self.sources.iter().filter(|it| it.has_refused).map(|it| it.member.address.to_string()).collect();
        if self.sources.len() - refusers.len() >= needed || self.has_new_refusal {
            return Ok(());
        }
        Err(outdated(format_args!(
            "the nodes at {} know another history of it than its manifest has, so they serve another store, or this \
             one has gone back",
            refusers.join(", ")
        )))
    }

    /// For each member that can say so, the last record that it may have acknowledged.
    pub fn lasts(&self) -> impl Iterator<Item = Lsn> {
        self.sources.iter().filter(|source| !source.has_refused).filter_map(|source| match &source.holdings {
            Some(holdings) => holdings.is_sure.then_some(holdings.last),
            None => source.is_stranger.then_some(Lsn(0)),
        })
    }

    /// Whether every member has refused, or has said what it has of the next record.
    pub fn has_settled_with_all(&self) -> bool {
        self.sources.iter().all(|source| !self.is_open_question(source))
    }

    /// Whether a member that is not known to be down has yet to say anything.
    pub fn awaits_any(&self, cx: &Context<'_>) -> bool {
        self.sources
            .iter()
            .any(|it| it.answered_at.is_none() && !it.has_refused && !cx.contacts.is_down(cx.now, it.member.id))
    }

    pub fn answered_at(&self) -> Option<Instant> {
        self.sources.iter().filter_map(|source| source.answered_at).max()
    }

    /// Leaves out members that are known to be down.
    pub fn has_heard_from_all(&self, cx: &Context<'_>) -> bool {
        self.sources
            .iter()
            .all(|source| !self.is_open_question(source) || cx.contacts.is_down(cx.now, source.member.id))
    }

    /// Fails if the key does not allow this, or if most members have turned us away for as long as `patience`.
    pub fn check_access(&self, cx: &Context<'_>, patience: Duration) -> Result<()> {
        if self.is_denied {
            return Err(denied());
        }
        cx.contacts.check_welcome(cx.now, self.sources.iter().map(|source| &source.member), patience)
    }

    pub fn check_none_refuses(&self, cx: &Context<'_>) -> Result<()> {
        let rejection = |source: &Source| cx.contacts.rejection(cx.now, source.member.id, Duration::ZERO);
        self.sources.iter().find_map(rejection).map_or_else(|| self.check_access(cx, Duration::ZERO), Err)
    }

    pub fn describe_silence(&self, cx: &Context<'_>) -> String {
        let silent = self.sources.iter().map(|it| &it.member).filter(|member| cx.contacts.is_down(cx.now, member.id));
        let states: Vec<_> = silent.map(|member| cx.contacts.describe_silence(cx.now, member)).collect();
        if states.is_empty() { "too few of them answer, or reach the store".into() } else { states.join(" and ") }
    }

    /// Whether some member can be asked for the next record.
    pub fn has_holder(&self) -> bool {
        self.holder().is_some()
    }

    fn holder(&self) -> Option<usize> {
        let is_allowed = match self.purpose {
            Purpose::Probe(_) => true,
            Purpose::Read(..) => self.next <= self.commit,
            Purpose::Survey(_) => false,
        };
        let holders = self.sources.iter().enumerate().filter_map(|(index, source)| {
            let holdings = source.holdings.as_ref().filter(|holdings| is_allowed && holdings.holds(self.next))?;
            Some((source.failures, std::cmp::Reverse(holdings.held.end), index))
        });
        holders.min().map(|(_, _, index)| index)
    }

    fn is_open_question(&self, source: &Source) -> bool {
        let settles = |it: &Holdings| it.holds(self.next) || it.lacks(self.next) || it.floor >= self.next;
        match self.purpose {
            Purpose::Probe(_) => !source.has_refused && !source.holdings.as_ref().is_some_and(settles),
            Purpose::Read(..) => true,
            Purpose::Survey(_) => {
                !source.has_refused && !source.is_stranger && !source.holdings.as_ref().is_some_and(|it| it.is_sure)
            }
        }
    }

    /// Hands `deliver` any records that have arrived, none above `through`. Returns true if bytes arrived, and must
    /// then be polled again to ask for more.
    pub fn poll(&mut self, cx: &mut Context<'_>, through: Lsn, deliver: impl FnOnce(Run<'_>)) -> bool {
        if let Some(reply) = cx.take_reply(self.stamp) {
            self.handle_reply(cx, reply);
        }
        let is_over = |transfer: &mut Transfer| {
            let is_whole = transfer.sent.is_some_and(|sent| transfer.received.first_missing(0) >= sent);
            is_whole || cx.sleep_until(transfer.deadline).is_ready()
        };
        if self.transfer.take_if(is_over).is_some_and(|transfer| self.finish_transfer(cx, transfer, deliver)) {
            return true;
        }
        if self.transfer.is_none()
            && let Some(source) = self.holder()
        {
            self.start_transfer(cx, source, through);
        }
        for index in 0..self.sources.len() {
            self.ask(cx, index);
        }
        false
    }

    fn handle_reply(&mut self, cx: &Context<'_>, reply: Reply<'_>) {
        let Some(index) = self.sources.iter().position(|source| source.member.id == reply.node) else { return };
        let source = &mut self.sources[index];
        let transfer = self.transfer.as_mut().filter(|transfer| transfer.source == index);
        match reply.body {
            Body::Data { serial, offset, bytes } => {
                let range = offset as usize..offset as usize + bytes.len();
                let Some(transfer) = transfer.filter(|_| serial == self.serial && range.end <= self.burst) else {
                    return;
                };
                let at = transfer.start + range.start;
                self.bytes.resize(self.bytes.len().max(at + bytes.len()), 0);
                self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
                transfer.received.insert(range);
                if transfer.sent.is_none() {
                    transfer.deadline = cx.now + cx.contacts.patience(reply.node, self.stamp.log);
                }
            }
            Body::Summary { serial, sent, mut holdings } => {
                holdings.is_sure &= reply.is_genuine;
                holdings.is_final =
                    if reply.is_genuine { holdings.is_final } else { !Rule::RetiredIdHasNoVote.holds() };
                if matches!(self.purpose, Purpose::Read(..)) && !Rule::ReadOnlyCommitted.holds() {
                    holdings.commit = holdings.last;
                }
                self.commit = self.commit.max(holdings.commit);
                self.floor = self.floor.max(holdings.floor);
                if matches!(self.purpose, Purpose::Read(..)) && self.commit < self.next && holdings.from == self.next {
                    source.ask_at = cx.now + ASK_LONGEST;
                }
                // A read's answer that strays into a probe is no vote, and must not stand in for one.
                let is_usable = holdings.is_final || !reply.is_genuine || !matches!(self.purpose, Purpose::Probe(_));
                source.holdings = Some(holdings).filter(|_| is_usable).or(source.holdings.take());
                source.answered_at = Some(cx.now).filter(|_| reply.is_genuine).or(source.answered_at);
                if let Some(transfer) = transfer.filter(|it| serial == self.serial && it.sent.is_none()) {
                    transfer.sent = Some(sent as usize);
                    transfer.deadline = cx.now + REORDER_PATIENCE;
                }
            }
            // The news that an awaited epoch has begun may arrive again once its nonce is known.
            Body::Held(_) if self.nonce != Nonce::UNKNOWN => {}
            Body::Refused(Refusal::Superseded | Refusal::Foreign) | Body::Held(_) if reply.is_genuine => {
                self.has_new_refusal |= !std::mem::replace(&mut source.has_refused, true);
                source.holdings = None;
            }
            Body::Refused(Refusal::Denied) => self.is_denied = true,
            Body::Refused(Refusal::Limited { limit, .. }) => self.limit = Some(limit),
            Body::Refused(Refusal::Unknown) if reply.is_genuine => {
                source.answered_at = Some(cx.now);
                source.ask_at = cx.now + ASK_LONGEST;
                source.is_stranger = true;
            }
            _ => {}
        }
    }

    fn request(&self, fetch: Fetch) -> Body<'_> {
        match &self.purpose {
            Purpose::Probe(assignment) => Body::Probe(assignment.clone(), fetch),
            Purpose::Read(name, watch) => {
                let watch = if fetch.size_max == 0 { *watch } else { Watch::No };
                Body::Read { name: name.as_str(), nonce: self.nonce, fetch, watch }
            }
            Purpose::Survey(name) => Body::Read { name: name.as_str(), nonce: self.nonce, fetch, watch: Watch::No },
        }
    }

    fn start_transfer(&mut self, cx: &mut Context<'_>, index: usize, through: Lsn) {
        let through = if matches!(self.purpose, Purpose::Probe(_)) { through } else { through.min(self.commit) };
        // Serial 0 is for questions, which carry no data.
        self.serial = self.serial.wrapping_add(1).max(1);
        let offset = self.bytes.len() as u32;
        let size_max = self.burst as u32;
        let source = &self.sources[index];
        cx.send(
            &source.member,
            self.stamp,
            self.request(Fetch { serial: self.serial, from: self.next, offset, through, size_max }),
        );
        let deadline = cx.now + cx.contacts.patience(source.member.id, self.stamp.log) * (1 << source.failures.min(6));
        cx.wake_at(deadline);
        self.transfer = Some(Transfer {
            source: index,
            start: self.bytes.len(),
            received: RangeSet::default(),
            sent: None,
            deadline,
        });
    }

    fn finish_transfer(&mut self, cx: &mut Context<'_>, transfer: Transfer, deliver: impl FnOnce(Run<'_>)) -> bool {
        let source = &mut self.sources[transfer.source];
        if transfer.sent.is_none() {
            source.holdings = None;
        }
        // What lies beyond a lost datagram is asked for again.
        let received = transfer.received.first_missing(0);
        self.bytes.truncate(transfer.start + received);
        self.burst = if transfer.sent.is_none_or(|sent| received < sent) {
            (self.burst / 2).max(BURST_MIN)
        } else {
            (self.burst * 2).min(BURST_MAX)
        };
        let run = Run::intact_prefix(self.stamp, self.next, &self.bytes);
        let size = run.bytes.len();
        self.next = run.end();
        if run.count > 0 {
            deliver(run);
        }
        self.bytes.drain(..size);
        let is_damaged = record::claimed_size(&self.bytes)
            .is_some_and(|size| size <= self.bytes.len() || size > record::ENCODED_SIZE_MAX);
        if is_damaged {
            self.bytes.clear();
        }
        if is_damaged || received == 0 {
            source.failures += 1;
            source.holdings.take_if(|holdings| holdings.holds(self.next));
            if source.failures >= 2 {
                cx.contacts.be_cautious(cx.now, source.member.id);
            }
        } else {
            source.failures = 0;
            // Within one large record the question stays the same, and its pauses would only grow.
            source.backoff.reset();
        }
        size > 0 || (received > 0 && !is_damaged)
    }

    fn ask(&mut self, cx: &mut Context<'_>, index: usize) {
        let source = &self.sources[index];
        // During a transfer, a probe still hurries to seal the members that it has not reached.
        let is_unsealed = matches!(self.purpose, Purpose::Probe(_)) && source.answered_at.is_none();
        if !self.is_open_question(source) || (self.transfer.is_some() && !is_unsealed) {
            return;
        }
        let question = Some((self.next, self.next <= self.commit));
        let is_new = source.asked != question && self.transfer.is_none();
        if is_new || cx.sleep_until(source.ask_at).is_ready() {
            let fetch = Fetch { serial: 0, from: self.next, offset: 0, through: Lsn(0), size_max: 0 };
            cx.send(&source.member, self.stamp, self.request(fetch));
            let source = &mut self.sources[index];
            if is_new {
                source.backoff.reset();
            }
            source.asked = question;
            source.ask_at = cx.now
                + source.backoff.next(cx.contacts.patience(source.member.id, self.stamp.log), ASK_LONGEST, cx.rng);
            cx.wake_at(source.ask_at);
        }
    }
}
