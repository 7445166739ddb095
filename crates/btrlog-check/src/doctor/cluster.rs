//! The shape of the cluster: how many nodes, where, with what disks, and whom they serve.

use std::collections::BTreeSet;

use btrlog_proto::admin::failures_tolerated;
use btrlog_proto::format::registry::Registration;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::wire::NodeLoad;

use super::{Diagnosis, Report};

/// Judges by a log with the default settings.
pub(super) fn examine(nodes: &[(Registration, Option<NodeLoad>)], report: Report<'_>) {
    let LogSettings { replicas, write_quorum, .. } = LogSettings::DEFAULT;
    let serving: Vec<_> = nodes.iter().filter(|(node, _)| !node.draining).collect();
    let count = serving.len();
    let up = serving.iter().filter(|(_, load)| load.is_some()).count();
    let on_disk = serving.iter().filter(|(node, _)| !node.memory_only).count();
    let state = format!("{up} of {count} up and not draining");
    let size = match failures_tolerated(nodes, replicas, write_quorum) {
        None if count >= write_quorum => Diagnosis::failure(
            "cluster-size",
            format!("{state}: there is no quorum, so a log with the default settings cannot be written"),
            "start the nodes that are down, or new ones",
        ),
        _ if count < replicas => Diagnosis::warning(
            "cluster-size",
            format!("{state}: with fewer than {replicas} nodes, none may fail"),
            format!("start {} more with `btrlog node`, each on a machine of its own", replicas - count),
        ),
        None | Some(0) => Diagnosis::warning(
            "cluster-size",
            format!("{state}: the next failure may stop writes"),
            "start the nodes that are down, or new ones",
        ),
        Some(_) if on_disk < replicas => Diagnosis::warning(
            "cluster-size",
            format!("{state}, but only {on_disk} with a journal: a power cut may lose acknowledged records"),
            format!("run at least {replicas} nodes without --memory-only"),
        ),
        Some(spare) => Diagnosis::ok("cluster-size", format!("{state}: {spare} more may fail")),
    };
    report(size.with("nodes", count as u64).with("nodes_up", up as u64));

    let zones: BTreeSet<_> = serving.iter().filter_map(|(node, _)| node.member.zone.as_deref()).collect();
    let unplaced = serving.iter().filter(|(node, _)| node.member.zone.is_none()).count();
    let names = zones.iter().take(replicas + 1).copied().collect::<Vec<_>>().join(", ");
    let spread = format!("run nodes in {replicas} zones, and give each its --zone");
    let warn = |detail: String| Diagnosis::warning("cluster-zones", detail, &spread);
    let placement = match zones.len() {
        0 => warn("no node names a zone, so all replicas of a log may be in one".into()),
        _ if unplaced > 0 => warn(format!("{unplaced} of {count} nodes name no zone")),
        1 => warn(format!("all nodes are in zone {names}, and fail with it")),
        few if few < replicas => warn(format!("with only the zones {names}, one holds a whole write quorum")),
        many => Diagnosis::ok("cluster-zones", format!("the nodes are in {many} zones")),
    };
    report(placement.with("zones", zones.len() as u64));
    report(access(nodes));
}

fn access(nodes: &[(Registration, Option<NodeLoad>)]) -> Diagnosis {
    let open: Vec<_> = nodes.iter().map(|(node, _)| node).filter(|node| node.secrets.is_empty()).collect();
    match open.iter().filter(|node| !node.member.address.ip().is_loopback()).count() {
        _ if open.is_empty() => Diagnosis::ok("cluster-access", "every node asks for a key, and encrypts"),
        0 => Diagnosis::ok("cluster-access", "the nodes without a secret are registered on loopback"),
        exposed => Diagnosis::warning(
            "cluster-access",
            format!("{exposed} of {} nodes serve anybody who reaches them, in the clear", nodes.len()),
            "make a secret with `btrlog key init`, and start every node with --secret",
        ),
    }
}
