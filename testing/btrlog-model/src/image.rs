//! The shipped [`Replica`] in a few bytes.

use btrlog_proto::format::manifest::{Manifest, OpenEpoch, Standing};
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::node::Replica;
use btrlog_proto::wire::Assignment;
use btrlog_proto::{Epoch, NodeId, Nonce};

use crate::records::{LOG, Records, lsn, members, name, small, stamp};

/// What tells one epoch from another, and where it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Opening {
    pub epoch: u8,
    pub nonce: u8,
    pub first: u8,
}

impl Opening {
    pub fn of(open: &OpenEpoch) -> Opening {
        Opening { epoch: small(open.epoch.0), nonce: small(open.nonce.0), first: small(open.first.0) }
    }

    pub fn id(self) -> (Epoch, Nonce) {
        (stamp(self.epoch).epoch, Nonce(self.nonce.into()))
    }

    pub fn standing(self, manifest: &Manifest, commit: u8) -> Standing {
        let (epoch, nonce) = self.id();
        manifest.standing(epoch, nonce, lsn(commit))
    }
}

/// All that varies in a [`Replica`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Image {
    pub epoch: u8,
    pub nonce: u8,
    pub first: u8,
    pub sealed: bool,
    pub closed: bool,
    pub floor: u8,
    pub commit: u8,
    pub records: Records,
}

fn new_replica(opening: Opening) -> Replica {
    let (epoch, nonce) = opening.id();
    let write_quorum = LogSettings::default().write_quorum;
    let open = OpenEpoch { epoch, nonce, first: lsn(opening.first), members: members(), write_quorum };
    Replica::new(LOG, Assignment { name: name(), open }, NodeId(0))
}

impl Image {
    pub fn new(opening: Opening) -> Image {
        Image::of(&new_replica(opening))
    }

    pub fn of(replica: &Replica) -> Image {
        let state = &replica.state;
        let Opening { epoch, nonce, first } = Opening::of(&state.assignment.open);
        Image {
            epoch,
            nonce,
            first,
            sealed: state.sealed,
            closed: state.closed,
            floor: small(state.floor.0),
            commit: small(state.commit.0),
            records: Records::decode(&replica.records),
        }
    }

    pub fn opening(self) -> Opening {
        Opening { epoch: self.epoch, nonce: self.nonce, first: self.first }
    }

    pub fn replica(self) -> Replica {
        let mut replica = new_replica(self.opening());
        let state = &mut replica.state;
        state.sealed = self.sealed;
        state.closed = self.closed;
        state.floor = lsn(self.floor);
        state.commit = lsn(self.commit);
        replica.records = self.records.encode(self.epoch);
        replica
    }
}
