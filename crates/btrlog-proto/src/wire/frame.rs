//! The messages of the protocol.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use crate::format::manifest::OpenEpoch;
use crate::format::name::LogName;
use crate::format::quota::Limit;
use crate::format::record::Stamp;
use crate::{Epoch, KeyId, LogId, Lsn, NodeId, Nonce, SessionId};

pub const FRAME_HEADER_SIZE: usize = 23;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// Chosen by whoever asks, and repeated in the reply, which it routes.
    pub task: u32,
    pub stamp: Stamp,
    pub body: Body<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// Starts an epoch on a member, once the member's own store shows it. Answered by `Ack`.
    Open(Assignment),
    /// Whole records. `commit` is the writer's watermark. Answered by `Ack`.
    Append {
        nonce: Nonce,
        commit: Lsn,
        first: Lsn,
        records: &'a [u8],
    },
    /// Part of a record of `size` encoded bytes. Answered by `Ack` once the record is whole.
    Fragment {
        nonce: Nonce,
        commit: Lsn,
        lsn: Lsn,
        size: u32,
        offset: u32,
        bytes: &'a [u8],
    },
    /// An idle writer's watermark. Answered by `Ack`.
    Commit {
        nonce: Nonce,
        commit: Lsn,
    },
    /// Has the node report the end of this epoch to whoever renews `lease`. Answered by `Bound`.
    Bind {
        nonce: Nonce,
        lease: Nonce,
    },
    /// A client's sign of life, for all epochs that are bound to its lease. Answered by `Renewed`.
    Renew(Renewal),
    /// Seals the epoch, and only then reads. Answered by any `Data`, then `Summary`.
    Probe(Assignment, Fetch),
    /// Answered like `Probe`, or by `Held` once the node has an epoch that was asked for with [`Nonce::UNKNOWN`].
    Read {
        name: &'a str,
        nonce: Nonce,
        fetch: Fetch,
        watch: Watch,
    },
    /// Asks which epoch of the log the node holds, whatever the frame's. Answered by `Held`.
    Inquire(&'a str),
    /// The sender's manifest has closed this epoch, so the node should look at its own. Not answered.
    Closed(&'a str),
    /// The sender's store holds every record up to `floor`, so the node should look at its own. Not answered.
    Archived {
        name: &'a str,
        floor: Lsn,
        by: NodeId,
    },
    /// A member is uploading, so the others need not. Not answered.
    Flushing(&'a str),
    /// Answered by `Load`.
    Ping,
    /// A node's heartbeat, with how far one region of its journal is durable. Answered by `Recalled`.
    Beat {
        from: NodeId,
        region: u16,
        position: u64,
    },
    /// The registry has reached this revision, so a node that has an older one should read it. Answered by `Load`.
    Refresh(u64),
    /// Leads a datagram whose other frames the node also passes to a peer, as the peer's datagram `number`.
    Relay {
        to: NodeId,
        number: u64,
        port: u16,
        /// The writer's with that port, as the peer calls it.
        session: SessionId,
    },
    /// Leads a relayed datagram: replies go to this address.
    Origin(SocketAddr),
    /// Names a relayed writer that has a key: its session, and the key that the relay has heard it use.
    Voucher {
        session: SessionId,
        key: KeyId,
    },

    /// Numbers of datagrams that have arrived. Each port has its own, and the frame's task is that port.
    Receipt(Ranges),
    /// `held` is durable on this node.
    Ack {
        floor: Lsn,
        commit: Lsn,
        held: Ranges,
    },
    Refused(Refusal),
    /// Bytes of the records that a fetch asked for, `offset` bytes into the answer.
    Data {
        serial: u32,
        offset: u32,
        bytes: &'a [u8],
    },
    /// Ends the answer to a fetch, which had `sent` bytes of data.
    Summary {
        serial: u32,
        sent: u32,
        holdings: Holdings,
    },
    /// The lease's incarnation on this node.
    Bound(Nonce),
    Renewed(Renewed<'a>),
    Load(NodeLoad),
    Held(Held),
    /// The furthest position that the node has heard of for that region of the asker's journal.
    Recalled {
        region: u16,
        position: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewal {
    pub lease: Nonce,
    /// These two repeat the last answer, so that the node can forget the epochs that it has reported.
    pub incarnation: Option<Nonce>,
    pub seen: u64,
    /// By the client's clock. The answer repeats it.
    pub sent_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Renewed<'a> {
    pub lease: Nonce,
    /// Drawn whenever the node begins to remember the lease. `None` if no epoch is bound to it.
    pub incarnation: Option<Nonce>,
    pub sent_at: u64,
    /// How many ended epochs it has reported, with these.
    pub seen: u64,
    /// More epochs have ended than fit, so this answer grants nothing.
    pub has_more: bool,
    /// The log and the number of each epoch that has ended since.
    pub ended: &'a [u8],
}

impl Renewed<'_> {
    /// These fit the smallest datagram.
    pub const ENDED_MAX: usize = 48;

    pub fn put_ended(out: &mut Vec<u8>, stamp: Stamp) {
        out.extend([stamp.log.0, stamp.epoch.0].map(u64::to_le_bytes).as_flattened());
    }

    pub fn ended(&self) -> impl Iterator<Item = Stamp> {
        let (pairs, _) = self.ended.as_chunks::<8>().0.as_chunks::<2>();
        pairs
            .iter()
            .map(|pair| pair.map(u64::from_le_bytes))
            .map(|[log, epoch]| Stamp { log: LogId(log), epoch: Epoch(epoch) })
    }
}

/// Whether a second `Summary` should follow as soon as there is news.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    No,
    News,
    /// A scan cannot end without it, so an epoch whose writer is silent should be closed soon.
    Urgent,
}

/// The one epoch of a log that a node knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    /// It has no members once the epoch is closed.
    pub assignment: Assignment,
    /// In a closed epoch it is the end, if the node has learned that.
    pub commit: Lsn,
    /// The last record that it has, which may have been acknowledged though `commit` is lower.
    pub last: Lsn,
}

impl Held {
    pub fn is_closed(&self) -> bool {
        self.assignment.open.members.is_empty()
    }
}

impl Body<'_> {
    /// The name of its log. Rights go by name, and a tenant can give any id to a log of its own. So each request that
    /// can be the first about a log, or that a node sends on a log's behalf, has the name too.
    #[inline]
    pub fn name(&self) -> Option<&str> {
        match self {
            Body::Open(assignment) | Body::Probe(assignment, _) => Some(assignment.name.as_str()),
            Body::Read { name, .. }
            | Body::Inquire(name)
            | Body::Closed(name)
            | Body::Archived { name, .. }
            | Body::Flushing(name) => Some(name),
            _ => None,
        }
    }

    /// The nonce of its epoch, for the requests that act on one.
    #[inline]
    pub fn nonce(&self) -> Option<Nonce> {
        match self {
            Body::Open(assignment) | Body::Probe(assignment, _) => Some(assignment.open.nonce),
            Body::Append { nonce, .. }
            | Body::Fragment { nonce, .. }
            | Body::Commit { nonce, .. }
            | Body::Bind { nonce, .. }
            | Body::Read { nonce, .. } => Some(*nonce),
            _ => None,
        }
    }

    pub const APPEND_SIZE: usize = FRAME_HEADER_SIZE + 24;
    pub const FRAGMENT_SIZE: usize = FRAME_HEADER_SIZE + 32;
    pub const DATA_SIZE: usize = FRAME_HEADER_SIZE + 8;
    /// More than the frame that replaces it, so that the relayed datagram fits too.
    pub const RELAY_SIZE: usize = FRAME_HEADER_SIZE + 26;
}

/// What a member must know about its epoch. Zones are left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Assignment {
    pub name: LogName,
    pub open: OpenEpoch,
}

/// Asks for up to `size_max` bytes of the records `from..=through`, starting `offset` bytes into the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub serial: u32,
    pub from: Lsn,
    pub offset: u32,
    pub through: Lsn,
    pub size_max: u32,
}

/// What a member has of an epoch, from one LSN on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holdings {
    pub from: Lsn,
    pub floor: Lsn,
    pub commit: Lsn,
    /// The first records that it holds at or after `from`; [`Lsn::MAX`] twice if there are none.
    pub held: Range<Lsn>,
    /// The last record that it holds, or its floor.
    pub last: Lsn,
    /// It is sure to have forgotten nothing, so what it lacks it has not acknowledged.
    pub is_sure: bool,
    /// It is durably sealed as well, so it never will.
    pub is_final: bool,
    /// How long ago the writer last renewed its lease here, at least. If it is final, later renewals do not count.
    pub silence: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    /// No room for this record now.
    Busy(Lsn),
    Sealed,
    /// The epoch is closed.
    Superseded,
    /// The node has not been told of this epoch.
    Unknown,
    /// The node's store, or its own memory, has another history of the log than the caller's store.
    Foreign,
    /// The key does not allow it.
    Denied,
    /// The log's tenant has no room for this record, and will have none for as long as `wait`.
    Limited {
        lsn: Lsn,
        limit: Limit,
        wait: Duration,
    },
}

impl Refusal {
    /// The first record that should be sent again.
    pub(crate) fn lsn(self) -> Option<Lsn> {
        if let Refusal::Busy(lsn) | Refusal::Limited { lsn, .. } = self { Some(lsn) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeLoad {
    pub journal_size: u64,
    pub journal_used: u64,
    pub unarchived_size: u64,
    pub open_logs: u64,
    /// Over the open logs.
    pub write_quorum_max: u64,
    pub junk_datagrams: u64,
    pub busy_replies: u64,
    /// The last log that was refused for lack of room, unless that is over.
    pub throttled_log: Option<LogId>,
    /// It has as many logs as its journal allows, and joins no others.
    pub refuses_logs: bool,
    pub threads: u64,
    /// How often a log has changed threads.
    pub log_moves: u64,
    /// The revision of the registry whose revocations and limits are in force.
    pub revision: u64,
    /// That registry's mark.
    pub mark: Nonce,
    /// What its entry in the registry must count at least.
    pub forgettings: u64,
}

impl NodeLoad {
    /// The load of two threads together.
    pub(crate) fn plus(self, other: NodeLoad) -> NodeLoad {
        NodeLoad {
            journal_size: self.journal_size + other.journal_size,
            journal_used: self.journal_used + other.journal_used,
            unarchived_size: self.unarchived_size + other.unarchived_size,
            open_logs: self.open_logs + other.open_logs,
            write_quorum_max: self.write_quorum_max.max(other.write_quorum_max),
            junk_datagrams: self.junk_datagrams + other.junk_datagrams,
            busy_replies: self.busy_replies + other.busy_replies,
            throttled_log: self.throttled_log.or(other.throttled_log),
            // New logs start on the first thread.
            refuses_logs: self.refuses_logs,
            threads: self.threads,
            log_moves: self.log_moves + other.log_moves,
            revision: self.revision.min(other.revision),
            mark: self.mark,
            forgettings: self.forgettings,
        }
    }
}

/// A short list of half-open ranges, held inline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges {
    pub(super) count: usize,
    pub(super) ranges: [(u64, u64); Ranges::CAPACITY],
}

impl Ranges {
    /// More would make every frame slow to move.
    pub const CAPACITY: usize = 6;

    /// Keeps as many as fit.
    pub fn new(all: impl IntoIterator<Item = Range<u64>>) -> Ranges {
        let mut list = Ranges::default();
        for range in all.into_iter().take(Ranges::CAPACITY) {
            list.ranges[list.count] = (range.start, range.end);
            list.count += 1;
        }
        list
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges[..self.count].iter().map(|&(start, end)| start..end)
    }
}

impl<'a> Frame<'a> {
    /// A frame about the node, not about a log.
    pub fn bare(body: Body<'a>) -> Frame<'a> {
        Frame { task: 0, stamp: Stamp::default(), body }
    }
}
