//! What each mode uses. Rates are for one log and one second.

use btrlog_proto::chain::{FOLD_SIZE_MAX, FOLDS_PER_TIDY, INLINE_SIZE_DUE, LISTEN_INTERVAL};
use btrlog_proto::limits::SLOT_SIZE_MAX;
use btrlog_proto::node;
use btrlog_proto::runtime::Settings;

use crate::pipeline::{Pace, Pipeline};
use crate::{Bill, MIB, MONTH_S, Prices, StorePrices, Usage, Workload};

/// How often a follower of a quorum log reads the manifest.
const MANIFEST_POLL_S: f64 = 2.0;
/// A pass of routine tidying lists the log twice, and reads its manifest before that and after each listing.
const TIDY: Usage = Usage { puts: 2.0, gets: 3.0, ..NOTHING };
/// Small segments are merged eight at a time.
const MERGE_SHARE: Usage = Usage { puts: 1.0 / 8.0, gets: 1.0, ..NOTHING };
const MERGED_SIZE_MAX: f64 = MIB;
const NOTHING: Usage = Usage { puts: 0.0, gets: 0.0, bytes_put: 0.0, bytes_got: 0.0 };
const PUT: Usage = Usage { puts: 1.0, ..NOTHING };
const GET: Usage = Usage { gets: 1.0, ..NOTHING };
/// After a commit, a follower's pauses double this often until they reach its poll interval.
const EAGER_POLLS: f64 = 6.0;

pub(crate) fn quorum(workload: &Workload, prices: &Prices, store: &StorePrices, zones: u32) -> Bill {
    let bytes = workload.log_bytes_per_s();
    let followers = f64::from(workload.followers);
    let replicas = workload.replicas;
    let full = bytes / (workload.segment_size as f64).max(workload.stored_record_size());
    // The age counts from a segment's first record.
    let aged = 1.0 / (node::Settings::default().flush_age.as_secs_f64() + 1.0 / workload.log_rate());
    // All members and the writer read the manifest. All but the uploader also list the store, at the price of a PUT.
    let flush = (PUT + GET) * (1.0 + f64::from(replicas));
    let bytes_put = workload.segment_bytes_per_s();
    let usage = flush * full.max(aged) + Usage { gets: followers / MANIFEST_POLL_S, bytes_put, ..NOTHING };

    let remote = replicas - replicas.div_ceil(zones);
    // A follower reads from any member, wherever that is.
    let followed = followers * f64::from(zones - 1) / f64::from(zones);
    let copy = prices.gb(workload.payload_bytes_per_month()) * prices.cross_zone.gb.0;

    let node = &prices.node;
    let load = (workload.log_rate() / node.appends_per_s_max.0).max(bytes / MIB / node.mib_per_s_max.0);
    let needed = (load * f64::from(workload.logs)).max(1.0) * f64::from(replicas);
    let node_count = (needed / f64::from(zones)).ceil() * f64::from(zones);
    Bill {
        cross_zone: copy * (f64::from(remote.min(zones - 1)) + followed),
        cross_zone_unrelayed: Some(copy * (f64::from(remote) + followed)),
        nodes: node_count * node.hour.0 * MONTH_S / 3600.0,
        node_count: node_count as u64,
        ..in_store("quorum", workload, prices, store, usage)
    }
    .unless(replicas < zones, || format!("{zones} zones need at least {zones} replicas"))
    .unless(load > 1.0, || format!("a log has {load:.2} times the load that a node takes: use more logs"))
}

pub(crate) fn bucket(workload: &Workload, prices: &Prices, store: &StorePrices) -> Bill {
    let pipeline = Pipeline {
        rate: workload.log_rate(),
        in_flight: workload.puts_in_flight as usize,
        commits_per_s_max: workload.puts_per_second.into(),
        round_trips: 1,
    };
    let pace = pipeline.pace(store);
    let bytes = workload.log_bytes_per_s();
    let commits = pace.commits_per_s;
    let settings = Settings::default();
    let folds = (commits / settings.fold_commits as f64).max(bytes / workload.segment_size as f64).min(commits);
    let floor_moves = folds.min(1.0 / settings.floor_interval.as_secs_f64());
    let usage = Usage { puts: commits, bytes_put: bytes, ..NOTHING }
        + segments(workload, folds)
        + (GET + PUT + TIDY) * floor_moves
        + followers(workload, commits + polls(workload, store, commits), bytes);
    // A slot takes at least one record, however large.
    let is_overfull =
        bytes / commits > (SLOT_SIZE_MAX as f64).max(workload.stored_record_size()) && commits < 0.9 * pipeline.rate;
    paced(in_store("bucket", workload, prices, store, usage), workload, pace).unless(is_overfull, || {
        "a commit holds at most 4 MiB: raise --puts-in-flight or --puts-per-second, or use more logs".into()
    })
}

pub(crate) fn chain(workload: &Workload, prices: &Prices, store: &StorePrices) -> Bill {
    let bytes = workload.log_bytes_per_s();
    let settings = Settings::default();
    let commits_per_s_max = store.key_writes_per_s_max.map_or(f64::INFINITY, |limit| limit.0);
    let inline = Pipeline { rate: workload.log_rate(), in_flight: 1, commits_per_s_max, round_trips: 1 };
    let mut pace = inline.pace(store);
    let has_blobs = bytes / pace.commits_per_s > settings.inline_size as f64;
    if has_blobs {
        pace = Pipeline { round_trips: 2, ..inline }.pace(store);
    }
    let commits = pace.commits_per_s;
    let fold_size = if has_blobs { FOLD_SIZE_MAX } else { INLINE_SIZE_DUE } as f64;
    let folds = (commits / settings.fold_commits.div_ceil(2) as f64).max(bytes / fold_size).min(commits);
    let head_reads = (commits + polls(workload, store, commits)).min(1000.0 / store.put_p50_ms.0);
    let swaps = if has_blobs {
        // A fold reads them back.
        let blobs = Usage { puts: commits, gets: commits, bytes_put: bytes, bytes_got: bytes };
        blobs + PUT * commits + followers(workload, head_reads + commits, bytes)
    } else {
        // Each commit writes all records that have not been folded, in base64: on average half of a fold's.
        let written = bytes * (commits / folds + 1.0) / 2.0 * 4.0 / 3.0;
        Usage { puts: commits, bytes_put: written, ..NOTHING } + followers(workload, head_reads, written)
    };
    let idle_for = |round_trips: f64| (-inline.rate * round_trips * store.put_p50_ms.0 / 1000.0).exp();
    // Folded records leave the manifest with the next commit, or with a swap of their own if no record waits.
    let housekeeping = (PUT * idle_for(1.0) + TIDY * (1.0 / FOLDS_PER_TIDY as f64)) * folds
        + GET * (commits * (1.0 - idle_for(4.0))).min(1.0 / LISTEN_INTERVAL.as_secs_f64());
    paced(in_store("chain", workload, prices, store, swaps + segments(workload, folds) + housekeeping), workload, pace)
}

/// Every record is written again in a segment, and small ones are merged once. Their number and the merging go by
/// the size before compression.
fn segments(workload: &Workload, folds: f64) -> Usage {
    let bytes = workload.log_bytes_per_s();
    let count = folds.max(bytes / (workload.segment_size as f64).max(workload.stored_record_size()));
    let is_merged = bytes / count < MERGED_SIZE_MAX.min(workload.segment_size as f64 / 4.0);
    let stored = workload.segment_bytes_per_s();
    let merges = Usage { bytes_put: stored, bytes_got: stored, ..MERGE_SHARE * count };
    Usage { puts: count, bytes_put: stored, ..NOTHING } + if is_merged { merges } else { NOTHING }
}

/// A follower's GETs that find nothing. It asks sooner after each commit, but has one under way at a time.
fn polls(workload: &Workload, store: &StorePrices, commits: f64) -> f64 {
    let round_trip_s = store.put_p50_ms.0 / 1000.0;
    (1.0 / (workload.poll_interval.as_secs_f64() + round_trip_s) + EAGER_POLLS * commits).min(1.0 / round_trip_s)
}

fn followers(workload: &Workload, gets: f64, bytes: f64) -> Usage {
    Usage { gets, bytes_got: bytes, ..NOTHING } * f64::from(workload.followers)
}

fn in_store(name: &str, workload: &Workload, prices: &Prices, store: &StorePrices, usage: Usage) -> Bill {
    let logs = f64::from(workload.logs);
    let kept = logs * workload.segment_bytes_per_s() * workload.retention.as_secs_f64();
    let requests = usage.cost(prices, store) * logs * MONTH_S;
    let storage = prices.gb(kept) * store.gb_month.0;
    Bill { name: name.into(), requests, storage, ..Bill::default() }
}

/// A writer stops taking records while its window is full of uncommitted ones.
fn paced(bill: Bill, workload: &Workload, pace: Pace) -> Bill {
    let waiting = workload.log_bytes_per_s() * pace.delay_s / MIB;
    let window = Settings::default().window_size as f64 / MIB;
    Bill { commits_per_s: Some(pace.commits_per_s), ..bill }.unless(waiting > window, || {
        format!("{waiting:.0} MiB of a log would await a commit, and a writer's window has {window} MiB: use more logs")
    })
}
