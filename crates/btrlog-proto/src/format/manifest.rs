//! The manifest: a log's chain of epochs. It changes only by compare-and-swap, and is never removed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::document::{Document, Revised};
use super::keys::SegmentKey;
use super::lease::Holder;
use super::link::{Link, SEGMENT_EPOCH};
use super::settings::{LogSettings, Mode};
use super::slot::{Position, SLOT_MAX};
use crate::limits::{LEASE_LENGTHS, PUTS_IN_FLIGHT_MAX, REPLICAS_MAX};
use crate::rules::Rule;
use crate::{Epoch, ErrorKind, LogId, Lsn, NodeId, Nonce, Result, Time};

/// A writer that wakes within this many epochs of its own still learns where its epoch ended.
const CLOSED_KEPT: usize = 8;
/// A node that is down for more creations of one name than this keeps that log's records for ever.
const PREDECESSORS_KEPT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// Where the node was when the epoch opened. The registry knows where it is now.
    pub address: SocketAddr,
    pub zone: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpenEpoch {
    pub epoch: Epoch,
    /// Drawn at its opening, since a manifest that is copied or put back gives out the same number again. 0 in an
    /// epoch of format 1.
    #[serde(default)]
    pub nonce: Nonce,
    pub first: Lsn,
    /// The stored form of a `bucket` epoch has none. [`Manifest::epoch_kind`] tells the kinds apart.
    pub members: Vec<Member>,
    pub write_quorum: usize,
}

impl OpenEpoch {
    /// The fewest members that share one with every write quorum.
    pub fn read_quorum(&self) -> usize {
        self.members.len() - self.write_quorum + 1
    }

    pub fn is_consistent(&self) -> bool {
        let members = &self.members;
        let distinct = (0..members.len()).all(|at| members[..at].iter().all(|other| other.id != members[at].id));
        (1..=members.len()).contains(&self.write_quorum) && members.len() <= REPLICAS_MAX && distinct
    }
}

/// Where a log's newest records are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochKind<'a> {
    /// No epoch is open, so segments and tail objects have them all.
    Closed,
    /// The epoch's members have them.
    Quorum(&'a OpenEpoch),
    /// The epoch's slots from `floor` on have them.
    Bucket { floor: Position },
    /// The manifest's own links have them.
    Chain,
}

/// An epoch that is about to be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextEpoch {
    Quorum(Vec<Member>),
    Bucket,
}

impl NextEpoch {
    pub fn fits(&self, settings: &LogSettings) -> bool {
        match self {
            NextEpoch::Quorum(members) => {
                settings.mode == Mode::Quorum && (settings.write_quorum..=settings.replicas).contains(&members.len())
            }
            NextEpoch::Bucket => settings.nodes_needed() == 0,
        }
    }
}

/// The last records of an epoch, which are committed only because the manifest names their object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TailObject {
    pub first: Lsn,
    pub nonce: Nonce,
}

/// Where an epoch ends. Every record up to `end` is in a segment or in `tail`, or was trimmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ending {
    pub end: Lsn,
    pub tail: Option<TailObject>,
    /// Closed without enough evidence: records beyond `end` may have been acknowledged, and are lost.
    pub forced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClosedEpoch {
    pub epoch: Epoch,
    #[serde(default)]
    pub nonce: Nonce,
    pub first: Lsn,
    #[serde(flatten)]
    pub ending: Ending,
    /// Lets whoever closed the epoch recognise a swap of theirs that landed unannounced.
    pub operation: Nonce,
}

/// Where routine tidying starts, so that its work does not grow with the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bookmark {
    /// Segments before this record have been tidied.
    pub lsn: Lsn,
    /// The slots of epochs before this one have been removed.
    pub epoch: Epoch,
}

/// What a manifest says of an epoch that a node or a writer has taken part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Open,
    /// The store has all of its records that count.
    Closed,
    /// The manifest is older than the epoch, or comes from another history of the log.
    Foreign,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Manifest {
    /// Rises with every change, so that no two versions have the same bytes, and hence the same ETag.
    pub revision: u64,
    /// The log's name as it appears in keys, so that a copy of its folder cannot pass for it. Empty until the manifest
    /// is bound to a key.
    #[serde(default)]
    pub name: String,
    pub log_id: LogId,
    pub deleted: bool,
    /// A log with shards, not all of which have been created yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unfinished: bool,
    /// Deleted logs of this name, newest last. Only these and a tombstone allow a sweep to remove a log's objects.
    pub predecessors: Vec<LogId>,
    pub settings: LogSettings,
    /// The first record that has not been trimmed.
    pub trim_lsn: Lsn,
    /// No trim passes any of these.
    pub holds: BTreeMap<String, Lsn>,
    /// The writer that may open the next epoch without taking over.
    pub owner: Option<Nonce>,
    /// How that writer has described itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub holder: Option<Holder>,
    /// A former writer's lease may hold for this long after this version was written. No writer appends before that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grace_millis: u64,
    /// The highest that a writer has brought. None with a lower one may open the log.
    #[serde(default, skip_serializing_if = "is_default")]
    pub term: u64,
    /// The last epoch that was opened. A chain has none, and counts its fences here.
    pub epoch: Epoch,
    /// The LSN after the last closed epoch, or that of a chain's first link.
    pub next_lsn: Lsn,
    /// No record that this accounts for is later: none of a closed epoch, a folded slot or a link, and none that is
    /// trimmed. The next writer's records are no earlier.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time: Time,
    pub open: Option<OpenEpoch>,
    pub closed: Vec<ClosedEpoch>,
    /// Set while the open epoch is in mode `bucket`. Segments hold the records of the slots before it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub floor: Option<Position>,
    /// How many slots that epoch's writer may have in flight. The setting may have changed since it was opened.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window: Option<usize>,
    /// A chain's newest commits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub links: Vec<Link>,
    /// No link may be added whose blob is of an earlier revision, so such a blob that has none can be removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub blobs_from: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tidied: Bookmark,
}

impl Manifest {
    pub fn new(log_id: LogId, settings: LogSettings) -> Manifest {
        Manifest {
            revision: 0,
            name: String::new(),
            log_id,
            deleted: false,
            unfinished: settings.shards > 1,
            predecessors: Vec::new(),
            settings,
            trim_lsn: Lsn::FIRST,
            holds: BTreeMap::new(),
            owner: None,
            holder: None,
            grace_millis: 0,
            term: 0,
            epoch: Epoch((settings.mode == Mode::Chain).into()),
            next_lsn: Lsn::FIRST,
            time: Time::NONE,
            open: None,
            closed: Vec::new(),
            floor: None,
            window: None,
            links: Vec::new(),
            blobs_from: 0,
            tidied: Bookmark::default(),
        }
    }

    pub fn epoch_kind(&self) -> EpochKind<'_> {
        match (&self.open, self.floor) {
            (Some(_), Some(floor)) => EpochKind::Bucket { floor },
            (Some(open), None) => EpochKind::Quorum(open),
            (None, _) if self.is_chain() => EpochKind::Chain,
            (None, _) => EpochKind::Closed,
        }
    }

    /// The length of the owner's lease, if it has one.
    pub fn lease(&self) -> Option<Duration> {
        self.holder.as_ref().and_then(Holder::lease)
    }

    pub fn grace(&self) -> Duration {
        Duration::from_millis(self.grace_millis)
    }

    pub fn drop_owner(&mut self) {
        self.owner = None;
        self.holder = None;
    }

    pub fn is_chain(&self) -> bool {
        self.settings.mode == Mode::Chain
    }

    pub fn check_unsharded(&self) -> Result<()> {
        match self.settings.shards {
            1 => Ok(()),
            shards => Err(ErrorKind::Invalid.because(format!(
                "it has {shards} shards, each with LSNs of its own: choose one by its key, or by its number from 0 to {}",
                shards - 1
            ))),
        }
    }

    /// Segments and tails hold every untrimmed record up to this one.
    pub fn archived(&self) -> Lsn {
        self.floor.map_or(self.next_lsn, |floor| floor.lsn) - 1
    }

    /// The LSN after the closed epochs and the links.
    pub fn end(&self) -> Lsn {
        self.next_lsn + self.links.iter().map(|link| link.count).sum()
    }

    pub fn placed_links(&self) -> impl Iterator<Item = (Range<Lsn>, &Link)> {
        self.links.iter().scan(self.next_lsn, |next, link| {
            let first = std::mem::replace(next, *next + link.count);
            Some((first..*next, link))
        })
    }

    /// Each link as the key of a segment with its records would describe it, but for the size.
    pub fn links_as_segments(&self) -> impl Iterator<Item = SegmentKey> {
        let times = self.links.iter().skip(1).map(|next| next.time).chain([self.time]);
        self.placed_links()
            .zip(times)
            .map(|((lsns, _), time)| SegmentKey { time, ..SegmentKey::untimed(lsns, SEGMENT_EPOCH) })
    }

    /// The time below which the next records may not fall.
    pub fn inherited_time(&self) -> Time {
        if Rule::TimeIsInherited.holds() { self.time } else { Time::NONE }
    }

    /// Whether retention has anything to do here.
    pub fn expires_records(&self) -> bool {
        !self.settings.retention.keeps_all() && self.settings.shards == 1
    }

    /// No trim passes this record.
    pub fn first_held(&self) -> Lsn {
        self.holds.values().copied().filter(|_| Rule::TrimObeysHolds.holds()).min().unwrap_or(Lsn::MAX)
    }

    /// Trims the records below `before`, of which the last has `time`. Returns false, and changes nothing, if they are
    /// trimmed already or any is held.
    pub fn trim(&mut self, before: Lsn, time: Time) -> bool {
        let is_due = self.trim_lsn < before && before <= self.first_held();
        if is_due {
            self.trim_lsn = before;
            self.time = self.time.max(time);
            self.prune();
        }
        is_due
    }

    /// Returns whether there were any.
    pub fn drop_links_below(&mut self, end: Lsn) -> bool {
        let count = self.placed_links().take_while(|(lsns, _)| lsns.end <= end).count();
        self.next_lsn = self.next_lsn + self.links.drain(..count).map(|link| link.count).sum();
        count > 0
    }

    /// Replaces a tombstone with a new log.
    pub fn succeed(self, log_id: LogId, settings: LogSettings) -> Manifest {
        let kept = self.predecessors.len().saturating_sub(PREDECESSORS_KEPT - 1);
        let predecessors = self.predecessors[kept..].iter().copied().chain([self.log_id]).collect();
        // The deleted log's writer may still answer reads. A chain has no writer that could wait for that.
        let grace_millis = if settings.mode == Mode::Chain { 0 } else { self.grace_millis };
        Manifest { revision: self.revision, predecessors, grace_millis, ..Manifest::new(log_id, settings) }
    }

    /// Whether it has had to leave out deleted logs of this name.
    pub fn has_forgotten_predecessors(&self) -> bool {
        self.predecessors.len() >= PREDECESSORS_KEPT
    }

    pub fn close_epoch(&mut self, mut ending: Ending, operation: Nonce) {
        if ending.forced {
            // A trim that landed meanwhile may know of more committed records than the forced close found.
            ending.end = ending.end.max(self.trim_lsn - 1);
        }
        let open = self.open.take().expect("an ending belongs to an open epoch");
        self.closed.push(ClosedEpoch { epoch: open.epoch, nonce: open.nonce, first: open.first, ending, operation });
        self.next_lsn = ending.end + 1;
        self.floor = None;
        self.window = None;
        self.prune();
    }

    pub fn open_epoch(&mut self, owner: Nonce, nonce: Nonce, next: NextEpoch) {
        assert!(self.open.is_none(), "a log has one open epoch at a time");
        self.owner = Some(owner);
        self.epoch = self.epoch.next();
        let (members, write_quorum) = match next {
            NextEpoch::Quorum(members) => (members, self.settings.write_quorum),
            NextEpoch::Bucket => {
                self.floor = Some(Position { slot: 0, lsn: self.next_lsn });
                self.window = Some(self.settings.puts_in_flight);
                (Vec::new(), 0)
            }
        };
        self.open = Some(OpenEpoch { epoch: self.epoch, nonce, first: self.next_lsn, members, write_quorum });
    }

    /// Drops the entries that no reader needs.
    pub fn prune(&mut self) {
        let trim_lsn = self.trim_lsn;
        for closed in self.closed.iter_mut().filter(|closed| closed.ending.end < trim_lsn) {
            closed.ending.tail = None;
        }
        let mut older = self.closed.len().saturating_sub(CLOSED_KEPT);
        self.closed.retain(|closed| {
            let recent = older == 0;
            older = older.saturating_sub(1);
            recent || closed.ending.tail.is_some() || closed.ending.forced
        });
    }

    pub fn closed_epoch(&self, epoch: Epoch) -> Option<&ClosedEpoch> {
        self.closed.iter().find(|closed| closed.epoch == epoch)
    }

    pub fn is_open(&self, epoch: Epoch) -> bool {
        self.open.as_ref().is_some_and(|open| open.epoch == epoch)
    }

    /// `commit` is the last record that is known to have been committed in that epoch.
    pub fn standing(&self, epoch: Epoch, nonce: Nonce, commit: Lsn) -> Standing {
        let is_same = |other: Nonce| other == nonce || !Rule::NonceIsChecked.holds();
        match (self.open.as_ref().filter(|open| open.epoch == epoch), self.closed_epoch(epoch)) {
            (Some(open), _) if is_same(open.nonce) => Standing::Open,
            (None, Some(ClosedEpoch { nonce, ending, .. }))
                if is_same(*nonce) && (ending.forced || commit <= ending.end) =>
            {
                Standing::Closed
            }
            // Its entry has been pruned.
            (None, None) if epoch <= self.epoch && commit < self.next_lsn => Standing::Closed,
            _ => Standing::Foreign,
        }
    }

    /// Records in a slot prove that the slot this many before it, and all earlier ones, were committed.
    pub fn slots_in_flight(&self) -> u64 {
        self.window.unwrap_or(PUTS_IN_FLIGHT_MAX) as u64
    }

    /// The part of a segment that belongs to the log. A node that returns after a forced close may upload more.
    pub fn clip(&self, segment: &SegmentKey) -> Range<Lsn> {
        let end = self.closed_epoch(segment.epoch).map_or(Lsn::MAX, |closed| closed.ending.end + 1);
        segment.lsns.start..segment.lsns.end.min(end)
    }

    /// Whether it knows all of a segment's records to belong to the log.
    pub fn has_whole(&self, segment: &SegmentKey) -> bool {
        let is_closed = segment.epoch <= self.epoch && segment.lsns.end <= self.end();
        self.is_open(segment.epoch) || is_closed && self.clip(segment) == segment.lsns
    }

    /// The tail objects that are part of the log, with their records.
    pub fn tails(&self) -> impl Iterator<Item = (Epoch, Nonce, Range<Lsn>)> {
        self.closed.iter().filter_map(|closed| {
            closed.ending.tail.map(|tail| (closed.epoch, tail.nonce, tail.first..closed.ending.end + 1))
        })
    }
}

impl Document for Manifest {
    const KIND: &'static str = "manifest";
    const VERSION: u8 = 2;
    const REMEDY: &'static str = "rebuild it with `btrlog repair`";

    fn bind(&mut self, key: &str) -> Result<()> {
        let name = super::keys::name_in(key);
        if self.name.is_empty() {
            self.name = name.into();
        }
        if self.name == name {
            return Ok(());
        }
        Err(ErrorKind::Corrupt.because(format!(
            "{key} in the store is the manifest of the log {:?}: its folder was copied or renamed, or the store takes \
             both spellings for one name; use that name, and to copy a log, read it and append to another",
            self.name
        )))
    }

    fn is_consistent(&self) -> bool {
        let valid = |lsn: Lsn| (Lsn::FIRST..Lsn::MAX).contains(&lsn);
        let open_valid = |open: &OpenEpoch| {
            let floor_valid = |floor: Position| {
                open.members.is_empty() && floor.slot < SLOT_MAX && valid(floor.lsn) && floor.lsn >= open.first
            };
            self.floor.map_or(open.is_consistent(), floor_valid)
                && open.epoch == self.epoch
                && open.first == self.next_lsn
                && self.owner.is_some()
        };
        let closed_valid = |closed: &ClosedEpoch| {
            let Ending { end, tail, .. } = closed.ending;
            let tail_valid = tail.is_none_or(|tail| (closed.first..=end).contains(&tail.first));
            valid(closed.first) && end < self.next_lsn && closed.first <= end + 1 && tail_valid
        };
        self.settings.check().is_ok()
            && self.revision < u64::MAX
            && self.holder.as_ref().is_none_or(|holder| holder.check().is_ok() && self.owner.is_some())
            && self.grace() <= *LEASE_LENGTHS.end()
            && (self.settings.shards == 1 || self.open.is_none())
            && valid(self.trim_lsn)
            && valid(self.next_lsn)
            && self.holds.values().all(|&lsn| valid(lsn))
            && self.links.iter().all(Link::is_consistent)
            && valid(self.end())
            && if self.is_chain() { self.open.is_none() && self.epoch > Epoch(0) } else { self.links.is_empty() }
            && self.open.as_ref().map_or(self.trim_lsn <= self.end() && self.floor.is_none(), open_valid)
            && self.blobs_from <= self.revision
            && self.window.is_none_or(|window| (1..=PUTS_IN_FLIGHT_MAX).contains(&window))
            && self.closed.iter().all(closed_valid)
    }
}

impl Revised for Manifest {
    fn revision_mut(&mut self) -> &mut u64 {
        &mut self.revision
    }

    fn is_chain(&self) -> bool {
        Manifest::is_chain(self)
    }
}
