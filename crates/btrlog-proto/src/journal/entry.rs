//! What the journal records. Each entry stands alone, because reclaiming space reorders them.

use bytes::BufMut;

use crate::format::codec::Input;
use crate::format::record::{Run, Stamp};
use crate::wire::Assignment;
use crate::{Epoch, LogId, Lsn, NodeId, Nonce};

const COMMON_SIZE: usize = 29;

/// All that a node knows about a log, apart from its records.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LogState {
    pub log: LogId,
    pub assignment: Assignment,
    /// The identity under which the node joined this epoch. Under any other, it has no say in it.
    pub member: NodeId,
    pub sealed: bool,
    /// The manifest has closed the epoch, and the records are gone.
    pub closed: bool,
    /// The store has every record up to here.
    pub floor: Lsn,
    pub commit: Lsn,
    /// How often the log has changed threads in this epoch. Of the regions that hold it, the latest counts.
    pub moves: u32,
}

impl LogState {
    pub fn stamp(&self) -> Stamp {
        Stamp { log: self.log, epoch: self.assignment.open.epoch }
    }

    pub fn entry_size(&self) -> usize {
        COMMON_SIZE + 22 + self.assignment.encoded_size()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    State(std::borrow::Cow<'a, LogState>),
    Records {
        stamp: Stamp,
        commit: Lsn,
        run: Run<'a>,
    },
    /// The region's earlier entries about this log count no more.
    Erased(LogId),
}

/// The size of the entry that starts `bytes`, if its first four bytes are there.
pub(super) fn encoded_size(bytes: &[u8]) -> Option<usize> {
    Some((Input(bytes).u32()? as usize).max(COMMON_SIZE))
}

impl<'a> Entry<'a> {
    pub const RECORDS_SIZE: usize = COMMON_SIZE + 8;
    pub const ERASED_SIZE: usize = COMMON_SIZE;

    pub fn stamp(&self) -> Stamp {
        match self {
            Entry::State(state) => state.stamp(),
            Entry::Records { stamp, .. } => *stamp,
            Entry::Erased(log) => Stamp { log: *log, epoch: Epoch(0) },
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Entry::State(state) => state.entry_size(),
            Entry::Records { run, .. } => Entry::RECORDS_SIZE + run.bytes.len(),
            Entry::Erased(_) => Entry::ERASED_SIZE,
        }
    }

    /// Returns the records, which end the entry.
    pub(super) fn encode_head(&self, out: &mut Vec<u8>) -> &'a [u8] {
        let (kind, commit) = match self {
            Entry::State(state) => (3, state.commit),
            Entry::Records { commit, .. } => (2, *commit),
            Entry::Erased(_) => (4, Lsn(0)),
        };
        let stamp = self.stamp();
        out.put_u32_le(self.size() as u32);
        out.put_u8(kind);
        [stamp.log.0, stamp.epoch.0, commit.0].into_iter().for_each(|word| out.put_u64_le(word));
        match self {
            Entry::State(state) => {
                out.put_u64_le(state.floor.0);
                out.put_u64_le(state.member.0);
                out.put_slice(&[state.sealed.into(), state.closed.into()]);
                out.put_u32_le(state.moves);
                state.assignment.encode(out);
                &[]
            }
            Entry::Records { run, .. } => {
                out.put_u64_le(run.first.0);
                run.bytes
            }
            Entry::Erased(_) => &[],
        }
    }

    pub(super) fn decode(bytes: &'a [u8]) -> Option<Entry<'a>> {
        let mut input = Input(bytes);
        let _size = input.u32()?;
        let kind = input.u8()?;
        let stamp = Stamp { log: LogId(input.u64()?), epoch: Epoch(input.u64()?) };
        let commit = input.lsn()?;
        match kind {
            // Kind 1 is from version 1, whose epochs have no nonce.
            1 | 3 => {
                let floor = input.lsn()?;
                let member = NodeId(input.u64()?);
                let sealed = input.flag()?;
                let closed = input.flag()?;
                let moves = input.u32()?;
                let nonce = if kind == 1 { Nonce(0) } else { Nonce(input.u64()?) };
                let assignment = Assignment::decode_after(nonce, &mut input, stamp.epoch)
                    .filter(|it| closed || it.open.is_consistent())?;
                let state = LogState { log: stamp.log, assignment, member, sealed, closed, floor, commit, moves };
                input.0.is_empty().then_some(Entry::State(std::borrow::Cow::Owned(state)))
            }
            2 => Some(Entry::Records { stamp, commit, run: Run::verify(stamp, input.record_lsn()?, input.0)? }),
            4 => input.0.is_empty().then_some(Entry::Erased(stamp.log)),
            _ => None,
        }
    }
}
