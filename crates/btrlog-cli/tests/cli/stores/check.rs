//! `store check`, on sound stores and on flawed ones.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use btrlog_mock::{Burst, Dialect, LargeFlaw, Latency, Mishap, MockStore, Quirks};
use btrlog_store::{Request, Store};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::process::{Outcome, Process, btrlog, eventually, scratch};

const GATES: usize = 10;
const LOG_GATES: [&str; 4] = ["payloads", "followers", "stale-writer", "no-orphans"];

pub fn command(store: &str, arguments: &str) -> Command {
    let mut command = btrlog(Path::new(env!("CARGO_TARGET_TMPDIR")));
    command.args(["--store", store]).args(arguments.split_whitespace());
    command
}

fn spawn(mock: &MockStore, arguments: &str) -> Process {
    Process::spawn(command(btrlog_mock::URL, arguments).envs(mock.variables()))
}

/// For the server that a script in `.ci` has started.
pub fn spawn_on(name: &str, arguments: &str) -> Process {
    let get = |variable| std::env::var(variable).unwrap_or_default();
    assert_eq!(get("BTRLOG_TEST_SERVER"), name, "run this test under .ci/with-{}", name.to_lowercase());
    let (store, variables): (_, &[_]) = match name {
        "Azurite" => (
            "BTRLOG_TEST_AZURE",
            &["AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"],
        ),
        _ => ("BTRLOG_TEST_S3", &["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"]),
    };
    assert!(get(variables[0]).starts_with("http://127.0.0.1:"), "tests use only a loopback endpoint");
    Process::spawn(command(&get(store), arguments).envs(variables.iter().map(|variable| (variable, get(variable)))))
}

fn on_server(name: &str, arguments: &str) -> Outcome {
    spawn_on(name, arguments).wait()
}

struct Report(Vec<Value>);

impl Report {
    fn parse(stdout: String) -> Report {
        println!("{stdout}");
        Report(stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn summary(&self) -> &Value {
        self.0.last().unwrap()
    }

    fn detail(&self, name: &str) -> &str {
        self.0.iter().find(|line| line["gate"] == name || line["note"] == name).unwrap()["detail"].as_str().unwrap()
    }

    #[track_caller]
    fn passed(outcome: Outcome) -> Report {
        println!("{}", String::from_utf8_lossy(&outcome.stdout));
        let report = Report::parse(outcome.quiet());
        let expected =
            json!({"ok": true, "passed": GATES, "failed": [], "incomplete": [], "skipped": [], "cleaned_up": true});
        assert_eq!(*report.summary(), expected);
        report
    }
}

#[test]
fn a_directory_passes_and_keeps_only_what_it_had() {
    let directory = scratch();
    std::fs::create_dir(directory.path().join("checks")).unwrap();
    std::fs::write(directory.path().join("checks/mine"), "kept").unwrap();
    let table =
        Process::spawn(&mut command(directory.path().to_str().unwrap(), "store check --rounds 20")).wait().quiet();
    assert!(table.contains("swap-race            pass        20 of 20 rounds of 16 writers"), "{table}");
    assert!(table.ends_with(&format!("{GATES} of {GATES} gates passed\n")), "{table}");
    let count = |path: &Path| std::fs::read_dir(path).unwrap().count();
    assert_eq!((count(directory.path()), count(&directory.path().join("checks"))), (1, 1));
}

#[test]
fn a_sound_bucket_passes_and_keeps_only_what_it_had() {
    let mock = MockStore::start(Latency::None);
    let store = Store::open_with(btrlog_mock::URL, mock.variables()).unwrap();
    store.execute(Request::Create { key: "checks/mine".into(), body: Vec::new() }).unwrap();
    let report = Report::passed(spawn(&mock, "store check --json").wait());
    for (name, words) in [
        ("create-race", "100 of 100 rounds"),
        ("swap-race", "100 of 100 rounds"),
        ("swap-of-missing-key", "is refused"),
        ("a-b-a", "accepted again"),
        ("not-modified", "no content"),
        ("list-order", "in byte order"),
        ("race-latency", "losers waited"),
    ] {
        assert!(report.detail(name).contains(words), "{name}");
    }
    assert_eq!(mock.keys(), ["bucket/wal/checks/mine"]);
}

#[test]
fn harmless_habits_are_reported_and_pass() {
    let listing = Quirks { lists_unordered: true, page_size_max: Some(20), ..Quirks::default() };
    let mock = MockStore::with(Quirks { creates_on_if_match: true, ignores_conditional_get: true, ..listing });
    let report = Report::passed(spawn(&mock, "store check --json --rounds 5").wait());
    assert!(report.detail("swap-of-missing-key").contains("creates it"));
    assert!(report.detail("not-modified").contains("does not answer 304"));
    assert!(report.detail("list-order").contains("not listed in order"));
}

#[test]
fn conflicts_bursts_and_lost_answers_are_no_losses() {
    let busy = Quirks { conflicts: true, burst: Some(Burst { period: 40, length: 3 }), ..Quirks::default() };
    let mishaps = [Mishap::AnswerLost, Mishap::LandsLate(Duration::from_millis(3))];
    let mocks = mishaps.map(|mishap| MockStore::with(Quirks { mishap: Some((7, mishap)), ..busy }));
    for check in mocks.each_ref().map(|mock| spawn(mock, "store check --json --rounds 10")) {
        let report = Report::passed(check.wait());
        assert!(report.detail("swap-race").contains("got no definite answer"));
    }
}

/// The providers' limit is a second, with which it takes a minute.
#[test]
fn a_limit_on_the_writes_to_each_key_passes() {
    let mock = MockStore::with(Quirks { write_interval: Some(Duration::from_millis(100)), ..Quirks::default() });
    Report::passed(spawn(&mock, "store check --json --rounds 20").wait());
    assert!(mock.statistics().put_off > 0 && mock.keys().is_empty());
}

#[test]
fn each_flaw_fails_its_gates() {
    let sound = Quirks::default();
    for (quirks, failed) in [
        (Quirks { checks_before_writing: true, ..sound }, &["create-race", "swap-race"][..]),
        (Quirks { ignores_if_none_match: true, ..sound }, &["create-only", "create-race"]),
        (Quirks { ignores_if_match: true, ..sound }, &["compare-and-swap", "swap-race"]),
        (Quirks { reads_stale: true, ..sound }, &["read-after-write", "swap-race"]),
    ] {
        let mock = MockStore::with(quirks);
        let outcome = spawn(&mock, "store check --json --rounds 10").wait();
        let report = Report::parse(outcome.exits(1, &format!("the store failed gates {}", failed.join(", "))));
        assert_eq!((&report.summary()["ok"], &report.summary()["failed"]), (&json!(false), &json!(failed)));
        assert_eq!((&report.summary()["skipped"], mock.keys().len()), (&json!(LOG_GATES), 0));
    }
    let mock = MockStore::with(Quirks { lists_stale: true, ..sound });
    spawn(&mock, "store check --rounds 1").wait().exits(1, "the store failed gate list-after-write;");
}

/// Two of them wait out the timeout, so they run side by side.
#[test]
fn a_flaw_that_only_logs_meet_fails_its_gate() {
    let large = |flaw| Quirks { large_flaw: Some(flaw), ..Quirks::default() };
    let cases = [
        (large(LargeFlaw::LosesLastByte), "damaged"),
        (Quirks { caches_not_modified: true, ..Quirks::default() }, "in mode chain, a follower had not seen LSN"),
        (large(LargeFlaw::IgnoresConditions), "in mode bucket, a writer committed after it had been taken over"),
        (large(LargeFlaw::IgnoresDeletes), "collection left"),
    ];
    let mocks = cases.map(|(quirks, _)| MockStore::with(quirks));
    let checks = mocks.each_ref().map(|mock| spawn(mock, "store check --json --rounds 1 --timeout 8s"));
    for ((check, gate), (_, evidence)) in checks.into_iter().zip(LOG_GATES).zip(cases) {
        let outcome = check.wait();
        let report = Report::parse(outcome.exits(1, ""));
        outcome.exits(1, &format!("the store failed gate {gate};"));
        assert!(report.detail(gate).contains(evidence), "{gate}");
    }
}

#[test]
fn gcs_and_azure_mocks_pass() {
    for dialect in [Dialect::Google, Dialect::Azure] {
        let mock = MockStore::start(Latency::None);
        let check = Process::spawn(command(dialect.url(), "store check --json --rounds 5").envs(mock.variables()));
        Report::passed(check.wait());
        assert_eq!(mock.keys(), [""; 0]);
    }
}

#[test]
fn slow_losers_overlap_and_end_in_an_incomplete_gate() {
    let mock = MockStore::with(Quirks { loser_delay: Duration::from_millis(250), ..Quirks::default() });
    let outcome = spawn(&mock, "store check --json --rounds 1000 --race-time 1s").wait();
    let report = Report::parse(outcome.exits(1, "gates create-race, swap-race ran out of time"));
    assert_eq!(report.summary()["failed"], json!([]));
    assert!(mock.statistics().in_flight_max > 16 && mock.keys().is_empty());
}

#[test]
fn an_interrupt_leaves_nothing() {
    for (rounds, folder) in [(100_000, "/create-race/"), (1, "/blob/")] {
        let mock = MockStore::start(Latency::Express);
        let check = spawn(&mock, &format!("store check --rounds {rounds}"));
        eventually("the gate has begun", || mock.keys().iter().any(|key| key.contains(folder)));
        check.stop(Signal::INT).exits(1, "interrupted");
        assert_eq!(mock.keys(), [""; 0]);
    }
}

#[test]
fn keys_that_cannot_be_removed_are_named() {
    let mock = MockStore::with(Quirks { denies_deletes: true, ..Quirks::default() });
    spawn(&mock, "store check").wait().exits(9, "keys may be left below s3://bucket/wal/checks/");
}

#[test]
fn an_unavailable_store_or_a_bad_option_is_no_verdict() {
    let mock = MockStore::start(Latency::None);
    mock.set(Quirks { burst: Some(Burst { period: 1, length: 1 }), ..Quirks::default() });
    spawn(&mock, "store check --timeout 200ms").wait().exits(6, "the store was unavailable");
    for arguments in ["--rounds 0", "--rounds -1", "--rounds 100001", "--race-time 0"] {
        spawn(&mock, &format!("store check {arguments}")).wait().exits(2, arguments.split(' ').next().unwrap());
    }
}

#[test]
#[ignore = "needs MinIO: run it under .ci/with-minio"]
fn minio_passes() {
    Report::passed(on_server("MinIO", "store check --json"));
}

#[test]
#[ignore = "needs Azurite: run it under .ci/with-azurite"]
fn azurite_passes() {
    Report::passed(on_server("Azurite", "store check --json --rounds 20"));
}

#[test]
#[ignore = "needs Garage: run it under .ci/with-garage"]
fn garage_fails() {
    on_server("Garage", "create a").exits(2, "lacks create-only writes");
    assert_eq!(on_server("Garage", "list").quiet(), "");
    let report = Report::parse(
        on_server("Garage", "store check --json").exits(1, "the store failed gates create-only, compare-and-swap"),
    );
    assert_eq!(report.summary()["failed"], json!(["create-only", "compare-and-swap", "create-race", "swap-race"]));
    assert_eq!(report.summary()["cleaned_up"], true);
}
