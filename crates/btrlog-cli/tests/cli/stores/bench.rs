//! `store bench` keeps to its prefix and its bound, checks what it wrote, and cleans up. Speed is not tested.

use std::time::Duration;

use btrlog_mock::{Burst, Latency, Mishap, MockStore, Quirks};
use btrlog_store::{Request, Store};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Outcome, Process, eventually};

const BRIEF: &str = "store bench --warm-up 20ms --duration 100ms --max-bytes 8M";
const ROWS: &str = "write-4k read-4k write-1m read-1m write-16m read-16m cas chain-1 chain-16 chain-32 chain-64 \
                    bucket-16 open-chain open-bucket follow-chain follow-bucket";

fn no_nodes() -> Cluster {
    Cluster::start_with(Setup::AUTO, 0, "")
}

fn spawn(place: &Cluster, mock: &MockStore, arguments: &str) -> Process {
    Process::spawn(place.command(arguments).env("BTRLOG_STORE", btrlog_mock::URL).envs(mock.variables()))
}

fn on_mock(mock: &MockStore, arguments: &str) -> Outcome {
    spawn(&no_nodes(), mock, arguments).wait()
}

fn rows(run: &Value) -> &[Value] {
    run["phases"].as_array().unwrap()
}

fn names(run: &Value) -> String {
    rows(run).iter().map(|row| row["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_sound(run: &Value) {
    let number = |value: &Value| value.as_f64().unwrap();
    for row in rows(run) {
        assert!(number(&row["acked"]) > 0.0 && row["verified"] == row["acked"] && row["orphans"] == 0, "{row}");
        assert!(number(&row["ops_per_s"]) > 0.0 && number(&row["p50_us"]) <= number(&row["p99_us"]), "{row}");
    }
    for (field, sent) in run["sent"].as_object().unwrap() {
        assert!(number(sent) > 0.0 && number(sent) <= number(&run["bound"][field]), "{field}: {run}");
    }
}

#[test]
fn every_phase_runs_and_the_bucket_keeps_only_what_it_had() {
    let mock = MockStore::start(Latency::None);
    let store = Store::open_with(btrlog_mock::URL, mock.variables()).unwrap();
    store.execute(Request::Create { key: "bench/mine".into(), body: Vec::new() }).unwrap();
    let outcome = on_mock(&mock, &format!("--json {BRIEF}"));
    let run = outcome.json();
    assert_eq!(names(&run), ROWS);
    assert_sound(&run);
    assert_eq!(mock.keys(), ["bucket/wal/bench/mine"]);
    let arrived = mock.statistics();
    assert!(
        run["sent"]["puts"] == arrived.puts + arrived.lists - 1 && run["sent"]["gets"] == arrived.gets,
        "{arrived:?} {run}"
    );
    // The bound is announced, and no progress goes to a file.
    assert!(outcome.stderr.contains(&format!("At most {} PUTs", run["bound"]["puts"])), "{}", outcome.stderr);
    assert_eq!(outcome.stderr.lines().count(), 1);
    assert!(!outcome.stderr.contains('\r'));
}

#[test]
#[ignore = "needs MinIO: run it under .ci/with-minio"]
fn every_phase_runs_on_minio() {
    let run = Cluster::start_with(Setup::MINIO, 0, "").json(BRIEF);
    assert_eq!(names(&run), ROWS);
    assert_sound(&run);
}

#[test]
fn a_long_run_ends_at_its_limit() {
    let arguments = "--json store bench --phases write-4k,cas,chain-16,bucket,open --duration 24h --max-requests 60";
    let run = on_mock(&MockStore::start(Latency::None), arguments).json();
    assert_sound(&run);
    assert!(rows(&run).iter().all(|row| row["cut_short"] == (row["name"] != "read-4k")), "{run}");
}

#[test]
fn a_bucket_logs_operations_are_its_commits() {
    let mock = MockStore::start(Latency::Fixed(Duration::from_millis(50)));
    let run = on_mock(&mock, "--json store bench --phases bucket --warm-up 0 --duration 300ms").json();
    let row = &rows(&run)[0];
    let commits = row["ops_per_s"].as_f64().unwrap() * row["seconds"].as_f64().unwrap();
    assert!(commits >= 1.0 && commits <= mock.statistics().puts as f64, "{run}");
}

#[test]
fn a_dry_run_sends_nothing() {
    let mock = MockStore::start(Latency::None);
    let bound =
        |arguments: &str| on_mock(&mock, &format!("--json store bench --dry-run {arguments}")).json()["bound"].take();
    let (all, few) = (bound(""), bound("--phases cas"));
    let number = |field: &str| all[field].as_f64().unwrap();
    assert!((number("dollars") - (5.0 * number("puts") + 0.4 * number("gets")) / 1e6).abs() < 1e-5, "{all}");
    assert!(
        few["puts"].as_f64().unwrap() < number("puts") / 10.0 && bound("--provider r2")["dollars"] != all["dollars"]
    );
    assert!(on_mock(&mock, "store bench --dry-run").quiet().contains("by the prices of s3 on 20"));
    assert_eq!(mock.connections(), 0);
}

#[test]
fn an_interrupted_run_cleans_up() {
    let place = no_nodes();
    for phase in ["write-4k", "cas", "chain-16", "bucket-16", "open-chain", "follow-bucket"] {
        let mock = MockStore::start(Latency::Fixed(Duration::from_millis(5)));
        let bench = spawn(&place, &mock, &format!("store bench --phases {phase} --duration 1h"));
        eventually("it is under way", || mock.statistics().puts > if phase == "chain-16" { 100 } else { 20 });
        assert!(mock.keys().iter().all(|key| key.starts_with("bucket/wal/bench-")));
        bench.stop(Signal::INT).exits(1, "interrupted");
        eventually("the last request has been served", || mock.statistics().in_flight == 0);
        assert_eq!(mock.keys(), [""; 0], "{phase}");
    }
}

#[test]
fn retries_and_odd_listings_lose_nothing() {
    let mock = MockStore::with(Quirks {
        burst: Some(Burst { period: 23, length: 2 }),
        mishap: Some((7, Mishap::AnswerLost)),
        lists_unordered: true,
        ..Quirks::default()
    });
    assert_sound(&on_mock(&mock, &format!("--json {BRIEF} --phases write-4k,cas,chain-1,bucket,follow")).json());
    assert!(mock.keys().is_empty() && mock.statistics().mishaps > 0 && mock.statistics().put_off > 0);
}

#[test]
fn a_flawed_store_fails_the_run() {
    let sound = Quirks::default();
    for (quirks, phase, code, message) in [
        (Quirks { ignores_if_match: true, ..sound }, "cas", 2, "lacks compare-and-swap"),
        (Quirks { denies_access: true, ..sound }, "cas", 9, "denied"),
        (Quirks { lists_stale: true, ..sound }, "write-4k", 1, "was acknowledged, but is not listed"),
        (
            Quirks { ignores_deletes: true, ..sound },
            "bucket --timeout 5s",
            6,
            "keys may be left below s3://bucket/wal/bench-",
        ),
    ] {
        let table = on_mock(&MockStore::with(quirks), &format!("{BRIEF} --phases {phase}")).exits(code, message);
        assert_eq!(table.lines().nth(1).is_some_and(|row| !row.ends_with(" 0")), quirks.ignores_deletes, "{table}");
    }
}

#[test]
fn saved_runs_are_compared_and_drawn() {
    let place = no_nodes();
    let read = |name: &str| std::fs::read_to_string(place.directory.path().join(name)).unwrap();
    let table = place.run(&format!("{BRIEF} --phases cas,chain-1 --label <a>&b --save a.json --plot a.svg")).ok();
    assert!(
        table.starts_with("PHASE") && table.contains("\nchain-1 / cas, ops/s") && table.contains("It took"),
        "{table}"
    );
    let run = place.json(&format!("{BRIEF} --phases CAS,read-4k --save b.json"));
    assert_eq!(run, serde_json::from_str::<Value>(&read("b.json")).unwrap());
    assert_eq!(place.directory.path().join("store").read_dir().unwrap().count(), 0);

    let table = place.run("store bench --compare a.json b.json --plot both.svg").quiet();
    let cells =
        |name| table.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().collect::<Vec<_>>();
    assert!(
        table.starts_with("A: <a>&b (0.1 s after") && cells("read-4k")[1] == "-" && cells("chain-1")[2] == "-",
        "{table}"
    );
    let ratio = cells("cas")[2].parse::<f64>().unwrap() / rows(&run)[2]["ops_per_s"].as_f64().unwrap();
    assert!((0.99..1.01).contains(&ratio), "{table}");
    assert!(read("a.svg").contains("&lt;a&gt;&amp;b") && !read("a.svg").contains("read-4k"));
    assert!(read("both.svg").contains("read-4k") && read("both.svg").contains("chain-1"));
    assert_eq!(place.run("--json store bench --compare a.json b.json").quiet().lines().count(), 2);

    for (good, bad, message) in [
        ("\"cas\"", "\"chain-1\"", "one twice"),
        ("\"rate\":", "\"rate\":-", "negative"),
        ("<a>", "\\u001b", "no control character"),
        ("\"phases\"", "\"other\"", "missing field `phases`"),
    ] {
        std::fs::write(place.directory.path().join("bad.json"), read("a.json").replace(good, bad)).unwrap();
        place.run("store bench --compare a.json bad.json").exits(2, message);
    }
}

#[test]
fn bad_settings_are_refused_before_the_store_is_opened() {
    let place = no_nodes();
    for (arguments, message) in [
        ("--phases cas,nope", "no phase \"nope\": choose from write-4k"),
        ("--duration 25h", "at most 24h"),
        ("--warm-up 2h", "at most 1h"),
        ("--rate 0", "--rate must be from 1"),
        ("--max-requests 0", "--max-requests must be from 1"),
        ("--max-bytes 2T", "at most 1 TiB"),
        ("--label=", "a label must have 1 to 100"),
        ("--provider azure", "no prices for"),
        ("--save missing/a.json", "give another path"),
        ("--plot .", "give another path"),
        ("--compare missing.json", "missing.json is not a saved run"),
        ("--compare /dev/zero", "larger than 1 MiB"),
        ("--compare 1 2 3 4 5 6 7 8 9", "9"),
        ("--compare a.json --rate 5", "cannot be used with"),
    ] {
        place.run(&format!("store bench {arguments}")).exits(2, message);
    }
    assert_eq!(place.directory.path().read_dir().unwrap().count(), 0);
}
