//! Logs without nodes, on mocks that behave as the providers' documentation says that their stores may.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use btrlog_mock::{Burst, Dialect, Latency, Mishap, MockStore, Quirks, Reply, Server};
use rustix::process::Signal;

use crate::harness::process::Process;
use crate::stores::check::{command, spawn_on};

const COMMITS: usize = 12;
const BURST: Option<Burst> = Some(Burst { period: 10, length: 2 });
/// The providers' limit is a second, which only makes the same retries take longer.
const WRITE_INTERVAL: Option<Duration> = Some(Duration::from_millis(40));

fn spawn(mock: &MockStore, dialect: Dialect, arguments: &str) -> Process {
    Process::spawn(command(dialect.url(), arguments).envs(mock.variables()))
}

/// Commits records one by one, of which every fourth is large, and returns them by their LSNs.
fn append(mut writer: Process, name: usize) -> Vec<(u64, String)> {
    let record = |index: usize| format!("{name}-{index} ").repeat(if index % 4 == 1 { 20_000 } else { 1000 });
    let acknowledged = (0..COMMITS).map(record).map(|record| (writer.commit(&record), record)).collect();
    assert_eq!(writer.finish("").quiet(), "");
    acknowledged
}

/// A log's life in each mode. Every acknowledged record must show once, at its LSN. Returns how often the
/// quirks struck during the appends, in modes `bucket` and `chain`.
fn live_through(dialect: Dialect, quirks: Quirks) -> [u64; 2] {
    [("bucket", 1), ("chain", 2)].map(|(mode, writers)| {
        let mock = MockStore::with(quirks);
        let spawn = |arguments: &str| spawn(&mock, dialect, arguments);
        spawn(&format!("create a --mode {mode} --segment-size 16K")).wait().quiet();
        let follower = spawn("read a --follow");
        let before = mock.statistics();
        let acknowledged: BTreeMap<_, _> = thread::scope(|scope| {
            let start = |name| (spawn("append a --acks"), name);
            let writers: Vec<_> =
                (0..writers).map(start).map(|(it, name)| scope.spawn(move || append(it, name))).collect();
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        });
        let after = mock.statistics();

        assert!(acknowledged.keys().copied().eq(1..=(writers * COMMITS) as u64), "{mode}: {:?}", acknowledged.keys());
        assert!(acknowledged.values().all(|record| follower.line() == *record), "{mode}: the follower differs");
        assert_eq!(follower.stop(Signal::TERM).stdout.len(), 0);
        let from = |lsn| acknowledged.range(lsn..).map(|(_, record)| format!("{record}\n")).collect::<String>();
        assert!(spawn("read a").wait().quiet() == from(1), "{mode}: the log differs");
        assert_eq!(spawn("verify a --json").wait().json()["ok"], true);
        spawn("trim a --before 7").wait().quiet();
        spawn("tidy a").wait().quiet();
        assert!(spawn("read a").wait().quiet() == from(7), "{mode}: the trimmed log differs");
        assert_eq!(spawn("list").wait().quiet(), "a\n");
        spawn("delete a --yes").wait().quiet();
        assert!(!mock.keys().iter().any(|key| key.contains("/seg/")), "{mode}: {:?}", mock.keys());
        (after.put_off + after.mishaps) - (before.put_off + before.mishaps)
    })
}

fn live_through_blows(dialect: Dialect, quirks: Quirks) {
    assert!(!live_through(dialect, quirks).contains(&0), "the quirks never struck");
}

fn with_mishap(dialect: Dialect, mishap: Mishap) {
    live_through_blows(dialect, Quirks { mishap: Some((3, mishap)), ..Quirks::default() });
}

#[test]
fn s3_answers_409() {
    live_through_blows(
        Dialect::S3,
        Quirks { conflicts: true, mishap: Some((3, Mishap::Conflict)), ..Quirks::default() },
    );
}

#[test]
fn s3_answers_503_and_lists_in_short_pages() {
    live_through_blows(Dialect::S3, Quirks { burst: BURST, page_size_max: Some(5), ..Quirks::default() });
}

#[test]
fn express_lists_in_any_order() {
    let quirks = Quirks { lists_unordered: true, page_size_max: Some(2), ..Quirks::default() };
    live_through(Dialect::S3, quirks);
}

/// A `bucket` writer seldom writes twice to a key, so it need not meet the limit.
#[test]
fn r2_limits_the_writes_to_a_key() {
    let [_, in_chain] = live_through(Dialect::S3, Quirks { write_interval: WRITE_INTERVAL, ..Quirks::default() });
    assert!(in_chain > 0);
}

#[test]
fn gcs_limits_the_writes_to_a_key_and_answers_503() {
    let quirks = Quirks { write_interval: WRITE_INTERVAL, burst: BURST, ..Quirks::default() };
    live_through_blows(Dialect::Google, quirks);
}

#[test]
fn azure_answers_503_and_lists_in_short_pages() {
    live_through_blows(Dialect::Azure, Quirks { burst: BURST, page_size_max: Some(5), ..Quirks::default() });
}

#[test]
fn a_write_lands_and_its_answer_is_lost() {
    with_mishap(Dialect::S3, Mishap::AnswerLost);
}

#[test]
fn a_write_lands_and_is_answered_with_500() {
    for dialect in [Dialect::S3, Dialect::Google, Dialect::Azure] {
        with_mishap(dialect, Mishap::AnswerWrong);
    }
}

#[test]
fn a_proxy_repeats_a_write() {
    with_mishap(Dialect::S3, Mishap::Repeated);
}

#[test]
fn a_write_is_answered_late() {
    with_mishap(Dialect::S3, Mishap::AnswerLate(Duration::from_millis(30)));
}

/// The retry comes after about 10 ms, so the first attempt lands now before it and now after.
#[test]
fn a_write_lands_after_its_connection_has_closed() {
    for delay_ms in [12, 60] {
        with_mishap(Dialect::S3, Mishap::LandsLate(Duration::from_millis(delay_ms)));
    }
}

#[test]
fn missing_credentials_a_missing_bucket_and_denied_access_are_explained() {
    for (dialect, variable, denial, absence) in [
        (Dialect::S3, "AWS_ACCESS_KEY_ID", "AccessDenied", "NoSuchBucket"),
        (Dialect::Google, "GOOGLE_APPLICATION_CREDENTIALS", "AccessDenied", "NoSuchBucket"),
        (Dialect::Azure, "AZURE_STORAGE_ACCOUNT_NAME", "AuthorizationPermissionMismatch", "ContainerNotFound"),
    ] {
        for arguments in ["store check", "list", "create a", "append a", "read a"] {
            let mock = MockStore::start(Latency::None);
            let endpoints = mock.variables().into_iter().filter(|(_, value)| *value == mock.endpoint());
            let keyless = Process::spawn(command(dialect.url(), arguments).envs(endpoints)).wait();
            assert_eq!(keyless.exits(9, &format!("no credentials; set {variable}")), "");
            assert_eq!(mock.connections(), 0);

            mock.set(Quirks { denies_access: true, ..Quirks::default() });
            let denied = spawn(&mock, dialect, arguments).wait();
            assert_eq!(denied.exits(9, &format!("HTTP 403 {denial}")) + &denied.exits(9, "check the credentials"), "");
            mock.set(Quirks { lacks_bucket: true, ..Quirks::default() });
            let missing = spawn(&mock, dialect, arguments).wait();
            assert_eq!(missing.exits(1, &format!("HTTP 404 {absence}")) + &missing.exits(1, "create the bucket"), "");
        }
    }
}

#[test]
fn a_writer_whose_access_is_withdrawn_says_so() {
    for mode in ["bucket", "chain"] {
        let mock = MockStore::start(Latency::None);
        spawn(&mock, Dialect::S3, &format!("create a --mode {mode}")).wait().quiet();
        // Longer than the test's patience, since waiting cannot help.
        let mut writer = spawn(&mock, Dialect::S3, "append a --acks --timeout 95s");
        assert_eq!(writer.commit("1"), 1);
        mock.set(Quirks { denies_access: true, ..Quirks::default() });
        assert_eq!(writer.finish("2\n").exits(9, "check the credentials"), "");
    }
}

#[test]
#[ignore = "needs Azurite: run it under .ci/with-azurite"]
fn logs_make_a_round_trip_on_azurite() {
    let spawn = |arguments: &str| spawn_on("Azurite", arguments);
    for mode in ["bucket", "chain"] {
        spawn(&format!("create {mode} --mode {mode} --segment-size 16K")).wait().quiet();
        let acknowledged = append(spawn(&format!("append {mode} --acks")), 0);
        let from = |index| acknowledged[index..].iter().map(|(_, record)| format!("{record}\n")).collect::<String>();
        assert!(spawn(&format!("read {mode}")).wait().quiet() == from(0), "{mode}: the log differs");
        spawn(&format!("trim {mode} --before 7")).wait().quiet();
        assert!(spawn(&format!("read {mode}")).wait().quiet() == from(6), "{mode}: the trimmed log differs");
        assert_eq!(spawn(&format!("verify {mode} --json")).wait().json()["ok"], true);
        assert_eq!(spawn("list").wait().quiet(), format!("{mode}\n"));
        spawn(&format!("delete {mode} --yes")).wait().quiet();
    }
}

/// The agent throttles every other fetch, and its credentials last a second.
#[test]
fn commands_outlast_a_busy_credential_service_and_take_no_proxy_to_loopback() {
    let (mock, fetches) = (MockStore::start(Latency::None), AtomicUsize::new(0));
    let serve = |handler: Box<dyn Fn() -> Reply + Send + Sync>| {
        Server::start(([127, 0, 0, 1], 0).into(), move |_| handler()).unwrap()
    };
    let grant = r#"{"AccessKeyId":"a","SecretAccessKey":"b","Token":"c","Expiration":"2020-01-01T00:00:00Z"}"#;
    let agent = serve(Box::new(move || match fetches.fetch_add(1, Ordering::Relaxed) % 2 {
        0 => Reply::refusal(400, "Throttling", "Rate exceeded"),
        _ => Reply::Http { status: 200, headers: String::new(), body: grant.into() },
    }));
    let proxy = serve(Box::new(|| Reply::refusal(403, "Proxy", "It was not to be asked")));
    let spawn = |arguments| {
        let mut command = command(btrlog_mock::URL, arguments);
        command.env("AWS_ENDPOINT_URL", mock.endpoint()).env("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.endpoint());
        Process::spawn(command.envs(["HTTP_PROXY", "http_proxy", "ALL_PROXY"].map(|name| (name, proxy.endpoint()))))
    };
    spawn("create a --mode chain").wait().ok();
    assert_eq!(spawn("append a --acks").finish("1\n").ok(), "1\n");
    assert_eq!(spawn("read a").wait().ok(), "1\n");
    assert_eq!(proxy.connections(), 0);
}
