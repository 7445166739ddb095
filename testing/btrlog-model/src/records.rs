//! Records in a few bytes, and the way from there to the shipped types and back.

use std::net::SocketAddr;

use btrlog_proto::format::content::Content;
use btrlog_proto::format::manifest::Member;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::record::{Marks, Stamp};
use btrlog_proto::{Epoch, LogId, Lsn, NodeId, RecordBuffer};

pub(crate) const NODES: usize = 3;
pub(crate) const EPOCHS_MAX: usize = 3;
pub(crate) const LSNS_MAX: usize = 3;
pub(crate) const LOG: LogId = LogId(1);

pub(crate) fn lsn(number: u8) -> Lsn {
    Lsn(number.into())
}

pub(crate) fn stamp(epoch: u8) -> Stamp {
    Stamp { log: LOG, epoch: Epoch(epoch.into()) }
}

pub(crate) fn small(number: u64) -> u8 {
    number.try_into().expect("LSNs and epochs stay within the bounds")
}

/// The same in every epoch, so that nodes are interchangeable. Each node knows which epochs name its identity.
pub(crate) fn members() -> Vec<Member> {
    let member = |id| Member { id: NodeId(id), address: SocketAddr::from(([0; 4], 0)), zone: None };
    (0..NODES as u64).map(member).collect()
}

pub(crate) fn name() -> LogName {
    LogName::new("log").expect("a valid name")
}

/// One value for each epoch, from 1 on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ByEpoch<T>([T; EPOCHS_MAX]);

impl<T> std::ops::Index<u8> for ByEpoch<T> {
    type Output = T;
    fn index(&self, epoch: u8) -> &T {
        &self.0[usize::from(epoch) - 1]
    }
}

impl<T> std::ops::IndexMut<u8> for ByEpoch<T> {
    fn index_mut(&mut self, epoch: u8) -> &mut T {
        &mut self.0[usize::from(epoch) - 1]
    }
}

/// The first of two LSNs whose records every writer appends as one batch. All others are batches by themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Batch(pub Option<u8>);

impl Batch {
    pub fn is_split_after(self, at: u8) -> bool {
        self.0 == Some(at)
    }

    pub fn marks(self, at: u8) -> Marks {
        Marks { has_previous: self.is_split_after(at - 1), has_next: self.is_split_after(at), ends_segment: false }
    }
}

/// At most one record for each LSN. A record's payload is the number of the client that wrote it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Records([u8; LSNS_MAX]);

impl Records {
    pub const ALL: Records = Records([1; LSNS_MAX]);

    pub fn get(self, at: u8) -> Option<u8> {
        self.0.get(usize::from(at).checked_sub(1)?)?.checked_sub(1)
    }

    pub fn set(&mut self, at: u8, writer: u8) {
        self.0[usize::from(at) - 1] = writer + 1;
    }

    pub fn remove(&mut self, at: u8) {
        self.0[usize::from(at) - 1] = 0;
    }

    pub fn extend(&mut self, other: Records) {
        other.iter().for_each(|(at, writer)| self.set(at, writer));
    }

    /// The last of the records that follow `floor` without a gap, or `floor`.
    pub fn reach(self, floor: u8) -> u8 {
        (floor + 1..).take_while(|&at| self.get(at).is_some()).last().unwrap_or(floor)
    }

    /// A bit for each LSN.
    pub fn bits(self) -> u8 {
        self.iter().fold(0, |bits, (at, _)| bits | 1 << at)
    }

    /// Each LSN with its writer.
    pub fn iter(self) -> impl Iterator<Item = (u8, u8)> {
        (1..).zip(self.0).filter_map(|(at, value)| Some((at, value.checked_sub(1)?)))
    }

    pub fn filter(self, keep: impl Fn(u8) -> bool) -> Records {
        Records(std::array::from_fn(|index| if keep(index as u8 + 1) { self.0[index] } else { 0 }))
    }

    pub fn encode(self, epoch: u8) -> RecordBuffer {
        self.encode_with(epoch, Batch::default())
    }

    pub fn encode_with(self, epoch: u8, batch: Batch) -> RecordBuffer {
        let mut buffer = RecordBuffer::default();
        for (at, writer) in self.iter() {
            buffer.push(&mut Default::default(), stamp(epoch), lsn(at), Content::of(&[writer]), batch.marks(at));
        }
        buffer
    }

    pub fn decode(buffer: &RecordBuffer) -> Records {
        let value = |index| buffer.record(Lsn::FIRST + index as u64).map_or(0, |record| record.content().data[0] + 1);
        Records(std::array::from_fn(value))
    }
}
