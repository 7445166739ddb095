//! Six nodes in three zones, of which four must have each record.

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::Load;

const FOUR_OF_SIX: &str = "--replicas 6 --write-quorum 4";

/// Nodes 0 and 1 are in zone a, 2 and 3 in b, and 4 and 5 in c.
fn three_zones(node_arguments: &str) -> Cluster {
    let mut cluster = Cluster::start_with(Setup::AUTO.secure(), 0, node_arguments);
    for zone in ["a", "a", "b", "b", "c", "c"] {
        cluster.add(None, &format!("--zone {zone}"));
    }
    cluster
}

#[test]
fn appends_survive_a_zone_and_records_survive_one_node_more() {
    let mut cluster = three_zones("");
    let mut load = Load::start(&cluster, 1, FOUR_OF_SIX);
    let writer = load.writer(&cluster, "--zone a");
    writer.await_acked(300);
    cluster.kill([2, 3]);
    writer.await_commits();
    cluster.kill([0]);
    writer.kill();
    load.check(&cluster);
}

#[test]
fn records_survive_a_zone_a_node_and_the_writer_all_at_once() {
    let mut cluster = three_zones("");
    let mut load = Load::start(&cluster, 2, FOUR_OF_SIX);
    let writer = load.writer(&cluster, "--zone a");
    writer.await_acked(300);
    // Paused first, so that it does nothing to save its records.
    writer.process.signal(Signal::STOP);
    cluster.kill([0, 1, 4]);
    writer.kill();
    load.check(&cluster);
}

#[test]
fn appends_survive_the_death_of_a_relay() {
    let mut cluster = three_zones("");
    let mut load = Load::start(&cluster, 3, FOUR_OF_SIX);
    // Either node of a remote zone may be its relay, so each dies in turn. A commit then needs both of the others.
    let writer = load.writer(&cluster, "--zone a");
    for victims in [[2, 4], [3, 5]] {
        writer.await_commits();
        cluster.kill(victims);
        writer.await_commits();
        cluster.restart(victims);
    }
    writer.finish();
    load.check(&cluster);
}

/// How much relays save depends on timing, since a record whose answer is late is sent again, directly. So it is the
/// simulator that shows them to halve the bytes, and this checks only what holds on a busy machine too.
#[test]
fn relays_save_bytes_that_would_cross_zones() {
    let cluster = three_zones("--memory-only");
    let bench = |arguments| cluster.json(&format!("bench append {FOUR_OF_SIX} --size 1K {arguments}"));
    let report = bench("--duration 1s --zone a");
    let sent = report["cross_zone_bytes"].as_u64().unwrap();
    let unrelayed = report["cross_zone_bytes_unrelayed"].as_u64().unwrap();
    assert!(sent >= report["acked"].as_u64().unwrap() * 1024, "a commit needs another zone: {report}");
    assert!(sent < unrelayed, "nothing was relayed: {report}");
    assert!(unrelayed <= 2 * sent, "a relay has only one other node in its zone: {report}");
    assert!(bench("--duration 300ms")["cross_zone_bytes"].is_null());
}
