//! What a log says about itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use btrlog_proto::format::manifest::EpochKind;
use btrlog_proto::lease::FindSilence;
use btrlog_proto::reader::{Demand, Extent, Survey};

use btrlog_proto::tidy::FindExpired;

use crate::{Compression, Log, Lsn, Mode, Result};

/// A log's state at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogInfo {
    /// How its records become durable.
    pub mode: Mode,
    /// See [`LogOptions::fallback`](crate::LogOptions::fallback).
    pub fallback: Option<Mode>,
    /// How they do so now. It differs from `mode` while the log has fallen back.
    pub active_mode: Mode,
    /// See [`LogOptions::shards`](crate::LogOptions::shards). With more than one, only the settings here have meaning.
    pub shards: usize,
    /// Rises with every new writer and every change of nodes. 0 before the first writer.
    pub epoch: u64,
    /// The highest that was given to [`Log::take_over_in_term`], or 0.
    pub term: u64,
    /// Whether a writer has opened it, and has neither closed it nor been fenced. That writer may be dead.
    pub open: bool,
    /// That writer, as it has described itself. Those of btrlog 0.1 have not.
    pub holder: Option<Holder>,
    /// The first record that has not been trimmed.
    pub first_lsn: Lsn,
    /// The last record that is known to be committed.
    pub committed_lsn: Lsn,
    /// The store has every record up to this one.
    pub archived_lsn: Lsn,
    /// False if a writer may have committed more than the nodes can confirm. [`Log::fence`] settles that.
    pub complete: bool,
    /// The nodes that take its appends. Empty unless an epoch is open in mode `quorum`.
    pub members: Vec<Member>,
    /// See [`LogOptions::replicas`](crate::LogOptions::replicas).
    pub replicas: usize,
    /// See [`LogOptions::write_quorum`](crate::LogOptions::write_quorum).
    pub write_quorum: usize,
    /// See [`LogOptions::segment_size`](crate::LogOptions::segment_size).
    pub segment_size: u64,
    /// See [`LogOptions::puts_in_flight`](crate::LogOptions::puts_in_flight).
    pub puts_in_flight: usize,
    /// See [`LogOptions::puts_per_second`](crate::LogOptions::puts_per_second).
    pub puts_per_second: u32,
    /// See [`LogOptions::compression`](crate::LogOptions::compression).
    pub compression: Compression,
    /// See [`LogOptions::retain_age`](crate::LogOptions::retain_age).
    pub retain_age: Option<Duration>,
    /// See [`LogOptions::retain_size`](crate::LogOptions::retain_size).
    pub retain_size: Option<u64>,
    /// Each hold's name and LSN.
    pub holds: BTreeMap<String, Lsn>,
    /// The lowest hold, if it keeps records that retention would trim now.
    pub blocking_hold: Option<String>,
    /// After each of these LSNs, an operator's forced close may have lost acknowledged records.
    pub forced_ends: Vec<Lsn>,
}

/// The writer that has a log open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// See [`WriterOptions::name`](crate::WriterOptions::name).
    pub name: String,
    /// See [`WriterOptions::address`](crate::WriterOptions::address).
    pub address: Option<String>,
    /// The length of its lease, if it has one.
    pub lease: Option<Duration>,
    /// How long ago it last renewed that, as far as that is known. In mode `bucket` this compares two machines' clocks.
    pub silence: Option<Duration>,
}

/// A node that takes a log's appends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Member {
    /// As the node prints it at its start.
    pub node_id: String,
    /// Where the node was when the epoch began.
    pub address: SocketAddr,
    /// The node's zone, if it was given one.
    pub zone: Option<String>,
}

impl Log {
    /// Asks the store and the nodes about the log.
    pub async fn info(&self) -> Result<LogInfo> {
        let extent = self.run(Survey::new(self.log.clone(), self.watermark(), Demand::Prompt)).await?;
        let is_complete = extent.is_complete();
        let Extent { manifest, committed, archived, mut silence, .. } = extent;
        if let Some(place) = manifest.holder.as_ref().and_then(|holder| holder.place.clone()) {
            silence = self.run(FindSilence::new(place)).await?;
        }
        let blocking_hold =
            match manifest.holds.iter().min_by_key(|(_, lsn)| **lsn).filter(|_| manifest.expires_records()) {
                Some((name, lsn)) => {
                    let expired = self.run(FindExpired::new(&self.log, manifest.clone())).await?;
                    (*lsn < expired.before).then(|| name.clone())
                }
                None => None,
            };
        let mode = Mode::of(manifest.settings.mode);
        let active_mode = match manifest.epoch_kind() {
            EpochKind::Quorum(_) => Mode::Quorum,
            EpochKind::Bucket { .. } => Mode::Bucket,
            EpochKind::Closed | EpochKind::Chain => mode,
        };
        let members = manifest.open.into_iter().flat_map(|open| open.members);
        Ok(LogInfo {
            mode,
            fallback: manifest.settings.falls_back.then_some(Mode::Bucket),
            active_mode,
            shards: manifest.settings.shards,
            puts_in_flight: manifest.settings.puts_in_flight,
            puts_per_second: manifest.settings.puts_per_second,
            epoch: manifest.epoch.0,
            term: manifest.term,
            open: manifest.owner.is_some(),
            holder: manifest.holder.map(|holder| {
                let lease = holder.lease();
                Holder { name: holder.name, address: holder.address, lease, silence: lease.and(silence) }
            }),
            first_lsn: manifest.trim_lsn.0,
            committed_lsn: committed.0,
            archived_lsn: archived.0,
            complete: is_complete,
            members: members
                .map(|it| Member { node_id: it.id.to_string(), address: it.address, zone: it.zone })
                .collect(),
            replicas: manifest.settings.replicas,
            write_quorum: manifest.settings.write_quorum,
            segment_size: manifest.settings.segment_size,
            compression: Compression::of(manifest.settings.compression),
            retain_age: manifest.settings.retention.age(),
            retain_size: manifest.settings.retention.size,
            blocking_hold,
            holds: manifest.holds.into_iter().map(|(name, lsn)| (name, lsn.0)).collect(),
            forced_ends: manifest.closed.iter().filter(|it| it.ending.forced).map(|it| it.ending.end.0).collect(),
        })
    }
}
