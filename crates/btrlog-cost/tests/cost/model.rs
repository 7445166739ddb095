use std::time::Duration;

use btrlog_cost::{Bill, MONTH_S, Prices, Usage, Workload, estimate};

/// Its records take 1,000 bytes in the store.
const BASE: Workload = Workload {
    rate: 1000.0,
    record_size: 984,
    logs: 1,
    retention: Duration::from_secs(100_000),
    followers: 0,
    poll_interval: Duration::from_millis(200),
    replicas: 3,
    segment_size: 16 << 20,
    compression_ratio: 1.0,
    puts_in_flight: 4,
    puts_per_second: 200,
    volume_batch: 1,
};
/// What one S3 PUT a second costs in a month.
const PUT_PER_S: f64 = 12.96;

fn bill(workload: &Workload, provider: &str, name: &str, zones: u32) -> Bill {
    let bills = estimate(workload, &Prices::load(None).unwrap(), provider).unwrap();
    bills.into_iter().find(|bill| bill.name == name && bill.zones == zones).unwrap()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= expected * tolerance + 1e-9, "{actual} is not {expected}");
}

#[test]
fn relays_halve_the_cross_zone_bill_of_the_paper() {
    let workload = Workload { rate: 100e6 / MONTH_S, record_size: 1000, replicas: 6, ..BASE };
    let three = bill(&workload, "s3", "quorum", 3);
    assert_near(three.cross_zone_unrelayed.unwrap(), 8.0, 0.0);
    assert_near(three.cross_zone, 4.0, 0.0);
    assert_eq!(bill(&workload, "s3", "quorum", 1).cross_zone, 0.0);
    // With a replica in each zone, there is nobody to pass a record on to.
    let plain = bill(&Workload { replicas: 3, ..workload }, "s3", "quorum", 3);
    assert_eq!(plain.cross_zone_unrelayed, Some(three.cross_zone));
}

#[test]
fn a_saturated_bucket_log_pays_for_its_puts_in_flight() {
    let saturated = |puts_in_flight, puts_per_second| {
        bill(&Workload { rate: 1e5, record_size: 0, puts_in_flight, puts_per_second, ..BASE }, "s3", "bucket", 3)
    };
    for (in_flight, commits_per_s) in [(1, 17.0), (4, 57.0), (16, 184.0)] {
        assert_near(saturated(in_flight, 100_000).commits_per_s.unwrap(), commits_per_s, 0.02);
    }
    assert_near(saturated(1, 100_000).requests, 220.0, 0.05);
    assert_near(saturated(16, 100_000).requests, 2400.0, 0.05);
    assert_near(saturated(16, 10).commits_per_s.unwrap(), 10.0, 0.001);
}

/// In PUTs: one of those, three LISTs and four GETs.
const FLUSH: f64 = 4.0 + 4.0 * 0.08;

#[test]
fn a_quiet_log_pays_for_each_append_or_each_flush() {
    let quiet = Workload { rate: 100.0, logs: 10_000, ..BASE };
    // A fold: a segment, an eighth of a merge, a swap and its share of a tidying pass. A GET costs 0.08 of a PUT.
    let (bucket_fold, chain_fold) = (4.125 + 5.0 * 0.08, 2.375 + 1.375 * 0.08);
    assert_near(bill(&quiet, "s3", "bucket", 1).requests, 100.0 * PUT_PER_S * (1.0 + bucket_fold / 128.0), 0.002);
    assert_near(bill(&quiet, "s3", "chain", 1).requests, 100.0 * PUT_PER_S * (1.0 + chain_fold / 32.768), 0.002);
    assert_near(bill(&quiet, "s3", "quorum", 1).requests, 10_000.0 / 700.0 * FLUSH * PUT_PER_S, 1e-9);
}

#[test]
fn a_busy_quorum_log_pays_for_segments_and_nodes() {
    let one = bill(&BASE, "s3", "quorum", 1);
    assert_near(one.requests, 1e6 / f64::from(16 << 20) * FLUSH * PUT_PER_S, 1e-9);
    assert_near(one.storage, 100.0 * 0.023, 1e-9);
    assert_near(one.total(), one.requests + one.storage + 3.0 * 0.156 * 720.0, 1e-9);
    let many = Workload { rate: 250_000.0, record_size: 8, logs: 10, ..BASE };
    assert_eq!([1, 3].map(|zones| bill(&many, "s3", "quorum", zones).node_count), [4, 6]);
}

#[test]
fn compression_shrinks_only_segments() {
    let plain = Workload { followers: 1, ..BASE };
    let compressed = Workload { compression_ratio: 4.0, ..plain.clone() };
    for (name, shrinks) in [("quorum", 4.0), ("bucket", 4.0), ("chain", 4.0), ("gp3", 1.0), ("io2", 1.0)] {
        let [a, b] = [&plain, &compressed].map(|workload| bill(workload, "s3", name, 3));
        assert_near(b.storage, a.storage / shrinks, 1e-9);
        // S3 charges for requests, whatever their size.
        assert_eq!((a.requests, a.cross_zone, a.nodes), (b.requests, b.cross_zone, b.nodes), "{name}");
    }
}

#[test]
fn a_store_that_charges_for_bytes_charges_in_full_for_slots_and_blobs() {
    let prices = Prices::load(None).unwrap();
    let month = Usage { bytes_put: 5e7 * MONTH_S, ..Usage::default() };
    let one_copy = month.cost(&prices, prices.store("s3-express").unwrap());
    assert!(one_copy > 0.0);
    // At this rate no segment is small enough to be merged, so each record is in just one.
    let plain = Workload { rate: 50_000.0, followers: 1, ..BASE };
    let compressed = Workload { compression_ratio: 4.0, ..plain.clone() };
    for name in ["quorum", "bucket", "chain"] {
        let [a, b] = [&plain, &compressed].map(|workload| bill(workload, "s3-express", name, 1));
        assert_near(a.requests - b.requests, 0.75 * one_copy, 1e-9);
    }
}

#[test]
fn followers_pay_for_polls_and_commits() {
    let followed = Workload { followers: 2, ..BASE };
    let (with, without) = (bill(&followed, "s3", "bucket", 1), bill(&BASE, "s3", "bucket", 1));
    assert_near(
        with.requests - without.requests,
        2.0 * (with.commits_per_s.unwrap() + 1.0 / 0.055) * 2.592 * 0.4,
        1e-9,
    );
    let idle = Workload { rate: 1.0 / MONTH_S, ..followed };
    assert_near(bill(&idle, "s3", "chain", 1).requests, 2.0 / 0.255 * 2.592 * 0.4, 1e-4);
    let copies = |workload| bill(workload, "s3", "quorum", 3).cross_zone / (0.984 * 2592.0 * 0.02);
    assert_near(copies(&BASE), 2.0, 1e-9);
    assert_near(copies(&followed), 2.0 + 4.0 / 3.0, 1e-9);
}

#[test]
fn a_chain_commits_once_a_round_trip_at_most() {
    let commits = |provider, record_size| {
        bill(&Workload { rate: 2000.0, record_size, ..BASE }, provider, "chain", 1).commits_per_s.unwrap()
    };
    assert_near(commits("s3", 100), 17.0, 0.02);
    assert_near(commits("s3", 10_000), 8.5, 0.02);
    assert_near(commits("s3-express", 100), 98.0, 0.03);
    assert_near(commits("gcs", 0), 1.0, 0.001);
}

#[test]
fn volumes_pay_by_tier() {
    let busy = Workload { rate: 70_000.0, record_size: 1984, ..BASE };
    let io2 = bill(&busy, "s3", "io2", 1);
    assert_near(io2.requests, 32_000.0 * (0.065 + 0.046) + 6000.0 * 0.032, 1e-9);
    assert_near(io2.storage, 14_000.0 * 0.125, 1e-9);
    assert_near(bill(&busy, "s3", "gp3", 1).requests, 67_000.0 * 0.005 + (134.0 - 125.0) * 0.04, 1e-9);
    let mirrored = bill(&busy, "s3", "io2", 3);
    assert_near(mirrored.total(), 3.0 * io2.total() + bill(&busy, "s3", "quorum", 3).cross_zone, 1e-9);
    let tiny = Workload { rate: 1.0, ..BASE };
    assert_near(bill(&tiny, "s3", "io2", 1).total(), 100.0 * 0.065 + 4.0 * 0.125, 1e-9);
    assert_near(bill(&tiny, "s3", "gp3", 1).total(), 0.08, 1e-9);
}

#[test]
fn what_cannot_keep_up_says_why() {
    let heavy = Workload { rate: 300_000.0, ..BASE };
    for (workload, provider, name, zones, why) in [
        (&heavy, "s3", "quorum", 1, "load that a node takes"),
        (&heavy, "s3", "bucket", 1, "window"),
        (&heavy, "s3", "chain", 1, "window"),
        (&Workload { rate: 5000.0, puts_per_second: 1, ..BASE }, "s3", "bucket", 1, "at most 4 MiB"),
        (&heavy, "s3", "io2", 1, "300000 IOPS"),
        (&Workload { retention: Duration::from_secs(1 << 27), ..BASE }, "s3", "gp3", 1, "--retention"),
        (&Workload { record_size: 8 << 20, ..BASE }, "s3", "gp3", 1, "MiB/s"),
        (&Workload { replicas: 2, ..BASE }, "s3", "quorum", 3, "3 replicas"),
        (&BASE, "s3-express", "bucket", 3, "one zone"),
    ] {
        let obstacle = bill(workload, provider, name, zones).obstacle;
        assert!(obstacle.as_ref().is_some_and(|it| it.contains(why)), "{name}: {obstacle:?}");
    }
    let spread = estimate(&Workload { logs: 100, ..heavy }, &Prices::load(None).unwrap(), "s3").unwrap();
    assert!(spread.len() == 10 && spread.iter().all(|bill| bill.obstacle.is_none()));
}

#[test]
fn the_extremes_give_finite_bills() {
    for (rate, logs, record_size) in [(1.0 / MONTH_S, 100_000_000, 0), (1e10, 1, 8 << 20)] {
        let bills = estimate(&Workload { rate, logs, record_size, ..BASE }, &Prices::load(None).unwrap(), "r2");
        assert!(bills.unwrap().iter().all(|bill| bill.total().is_finite() && bill.total() > 0.0));
    }
}
