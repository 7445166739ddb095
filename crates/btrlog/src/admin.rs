//! The calls with which an operator's program looks after logs and nodes.

use std::net::SocketAddr;
use std::ops::Range;

use btrlog_proto::admin::{Drain, Fence, Status, Verify};
use btrlog_proto::runtime::Machine;
use btrlog_proto::secure::Rights;
use btrlog_proto::tidy::{Expire, Tidy};
use btrlog_proto::{ErrorKind, NodeId};

use crate::{Client, Error, Log, Lsn, Result};

/// What [`Log::verify`] has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verified {
    /// The records that were checked.
    pub lsns: Range<Lsn>,
    /// How many of the store's objects were read.
    pub objects: u64,
    /// The first problems, each with the records that it concerns. A sound log has none.
    pub problems: Vec<(Range<Lsn>, String)>,
    /// How many problems there are, including those that are not listed.
    pub problem_count: u64,
}

/// What [`Log::tidy`] has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tidied {
    /// How many times it merged small objects into one.
    pub merged: u64,
    /// How many objects it deleted.
    pub removed: u64,
}

/// How [`Log::force_close`] has ended a log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ForceClosed {
    /// The log's last record.
    pub end_lsn: Lsn,
    /// Whether force was needed. If so, later records may have been acknowledged, and are lost.
    pub loss_possible: bool,
}

/// A registered node, from [`Client::nodes`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The id that the node prints at its start.
    pub node_id: String,
    /// The address that the node has registered.
    pub address: SocketAddr,
    /// The node's zone, if it was given one.
    pub zone: Option<String>,
    /// Whether it is being drained or has been, so that no log chooses it.
    pub draining: bool,
    /// Whether it keeps records in memory, with no journal.
    pub memory_only: bool,
    /// What the node has answered, or `None` if it is down.
    pub load: Option<NodeLoad>,
}

/// How full a node is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeLoad {
    /// The size of its journal, in bytes.
    pub journal_size: u64,
    /// How many of those bytes are in use.
    pub journal_used: u64,
    /// The size of the records that it holds and the store does not have yet.
    pub unarchived_bytes: u64,
    /// How many logs it takes appends for.
    pub open_logs: u64,
    /// Whether it has as many logs as its journal allows, and so joins no others.
    pub refuses_logs: bool,
}

/// What [`Client::drain_node`] or [`Client::forget_node`] has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Drained {
    /// How many epochs it closed. Their writers go on with other nodes.
    pub closed_epochs: usize,
    /// The logs that it passed over, because their manifests cannot be read.
    pub unreadable_logs: Vec<String>,
}

impl Log {
    /// Reads every record, and checks checksums and continuity. Damage is in the result; an error means that the check
    /// could not be made. It does not read [attachments](Self::attachments). With shards, call it on each.
    pub async fn verify(&self) -> Result<Verified> {
        let verified = self.administer(Rights::Read, Verify::new(self.log.clone())).await?;
        let plain = |lsns: Range<btrlog_proto::Lsn>| lsns.start.0..lsns.end.0;
        Ok(Verified {
            lsns: plain(verified.lsns),
            objects: verified.objects,
            problems: verified.problems.into_iter().map(|(lsns, problem)| (plain(lsns), problem)).collect(),
            problem_count: verified.problem_count,
        })
    }

    /// Applies the log's retention, merges small objects and deletes unneeded ones now, rather than when the nodes or the
    /// writer get to it. It also deletes what is left of expired consumers. The log may be in use. With shards, call it on
    /// each.
    pub async fn tidy(&self) -> Result<Tidied> {
        let expired = self.administer(Rights::Write, Expire::new(self.log.clone())).await?;
        let tidied = self.run(Tidy::new(self.log.name.clone())).await?;
        Ok(Tidied { merged: tidied.merged, removed: expired + tidied.removed + self.remove_expired_consumers().await? })
    }

    /// Like [`fence`](Self::fence), for when too many nodes are gone for good. After the client's timeout it **gives up
    /// the acknowledged records that only silent nodes have**. A key needs `admin` rights. With shards, call it on each.
    pub async fn force_close(&self) -> Result<ForceClosed> {
        let fenced = self.administer(Rights::Admin, Fence::new(self.log.clone(), true)).await?;
        Ok(ForceClosed { end_lsn: fenced.end.0, loss_possible: fenced.is_forced })
    }

    async fn administer<M: Machine>(&self, rights: Rights, machine: M) -> Result<M::Output> {
        self.connection.authorize(rights, Some(&self.log.name)).await.map_err(|error| self.error(error))?;
        self.run(machine).await
    }
}

impl Client {
    /// Asks every registered node for its load. It waits less than a second for those that are down.
    pub async fn nodes(&self) -> Result<Vec<NodeStatus>> {
        let nodes = self.connection.run(Status::default()).await.map_err(Error)?;
        let nodes = nodes.into_iter().map(|(node, load)| NodeStatus {
            node_id: node.member.id.to_string(),
            address: node.member.address,
            zone: node.member.zone,
            draining: node.draining,
            memory_only: node.memory_only,
            load: load.map(|load| NodeLoad {
                journal_size: load.journal_size,
                journal_used: load.journal_used,
                unarchived_bytes: load.unarchived_size,
                open_logs: load.open_logs,
                refuses_logs: load.refuses_logs,
            }),
        });
        Ok(nodes.collect())
    }

    /// Moves all logs off a node, so that it can be stopped. It fails with [`Conflict`](crate::ErrorKind::Conflict) if
    /// an open log would be left with too few nodes. A key needs `admin` rights for the whole cluster.
    pub async fn drain_node(&self, node_id: &str) -> Result<Drained> {
        self.drain(node_id, Drain::new).await
    }

    /// Like [`drain_node`](Self::drain_node), but also removes the node from the registry. It fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) if the node is up and has not been drained.
    pub async fn forget_node(&self, node_id: &str) -> Result<Drained> {
        self.drain(node_id, Drain::and_forget).await
    }

    async fn drain(&self, node_id: &str, machine: fn(NodeId) -> Drain) -> Result<Drained> {
        let about = |error: btrlog_proto::Error| Error(error.within(format_args!("node {node_id:?}")));
        let id = node_id.parse::<NodeId>().map_err(|problem| about(ErrorKind::Invalid.because(problem)))?;
        self.connection.authorize(Rights::Admin, None).await.map_err(about)?;
        let drained = self.connection.run(machine(id)).await.map_err(about)?;
        let unreadable_logs = drained.unreadable.iter().map(ToString::to_string).collect();
        Ok(Drained { closed_epochs: drained.closed, unreadable_logs })
    }
}
