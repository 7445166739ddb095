//! Six nodes in three zones, of which four must have each record.

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::Load;
use crate::harness::process::eventually;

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

#[test]
fn relays_halve_the_bytes_that_cross_zones() {
    let cluster = three_zones("--memory-only");
    let bench = |zone| cluster.json(&format!("bench append {FOUR_OF_SIX} --size 1K --duration 300ms {zone}"));
    // On a busy machine answers come late, and records are sent again, directly. So this takes a run without that.
    eventually("a run sends two copies instead of four", || {
        let report = bench("--zone a");
        let copies = |field: &str| report[field].as_f64().unwrap() / (report["acked"].as_f64().unwrap() * 1024.0);
        let (sent, unrelayed) = (copies("cross_zone_bytes"), copies("cross_zone_bytes_unrelayed"));
        println!("{sent:.2} bytes cross for each byte of a record, instead of {unrelayed:.2}");
        assert!(sent >= 1.0 && unrelayed <= 2.0 * sent, "{report}");
        // Headers add about an eighth.
        (2.0..2.4).contains(&sent) && sent < 0.52 * unrelayed
    });
    assert!(bench("")["cross_zone_bytes"].is_null());
}
