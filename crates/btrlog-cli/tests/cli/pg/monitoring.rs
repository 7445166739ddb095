//! `pg check`, and what a bridge tells Prometheus and PostgreSQL about itself.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::postgres::{Postgres, Site, append};
use crate::harness::process::{Process, eventually};
use crate::harness::scrape::{Endpoint, Page};
use crate::nodes::dashboards::{read, words_from};

const ALERTS: &str = "deploy/prometheus/postgresql.yml";
const MANUAL: &str = "docs/operating/postgresql-monitoring.md";

/// The checks that fail. The exit code must agree.
#[track_caller]
fn failures(site: &Site, source: &str, options: &str) -> BTreeSet<String> {
    let outcome = Process::spawn(&mut site.command(format!("pg check db --json {options}").trim(), source)).wait();
    let lines = String::from_utf8(outcome.stdout.clone()).unwrap();
    let findings: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(findings.len(), 5, "{}", outcome.stderr);
    let failed = findings.iter().filter(|it| it["status"] != "ok").map(|it| it["check"].as_str().unwrap().to_owned());
    let failed: BTreeSet<_> = failed.collect();
    outcome.exits(i32::from(!failed.is_empty()), "");
    failed
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn check_fails_for_each_way_in_which_a_server_is_unprotected() {
    let site = Site::new();
    let server = site.create("one");
    let bridge = site.bridge(&server);
    let fails = |source: &str, options: &str, expected: &[&str]| {
        assert_eq!(Vec::from_iter(failures(&site, source, options)), expected);
    };
    fails(&server.source(), "", &["backup"]);
    site.back_up(&server, "");
    server.query("ALTER ROLE ALL SET synchronous_commit = off");
    fails(&server.source(), "", &[]);
    append(&server.data.join("pg_hba.conf"), "host postgres bridge 127.0.0.0/8 scram-sha-256\n");
    server.reload();
    fails(&format!("{} dbname=postgres", server.source()), "--max-backup-age 1ms", &["backup", "commits"]);

    bridge.stop(Signal::TERM).ok();
    server.set("synchronous_standby_names", "*");
    server.set("max_slot_wal_keep_size", "4MB");
    server.alone("SELECT pg_logical_emit_message(true, '', repeat('y', 3200000))");
    crate::pg::drill::objects(&site, "/pack-").iter().for_each(|it| fs::remove_file(it).unwrap());
    fails(&server.source(), "", &["backup", "bridge", "commits", "slot"]);
    assert!(failures(&site, &site.create("other").source(), "").contains("server"));
}

fn bridge_with_metrics(site: &Site, server: &Postgres) -> (Process, Endpoint) {
    let bridge = site.spawn("pg stream db --json --metrics 127.0.0.1:0", server);
    let endpoint = Endpoint(bridge.json_line()["address"].as_str().unwrap().into());
    (bridge, endpoint)
}

#[test]
#[ignore = "needs PostgreSQL and promtool: run it under .ci/with-postgres, with .ci/install-promtool on the PATH"]
fn a_bridge_tells_how_it_is() {
    let site = Site::new();
    let (server, first) = site.protected("one");
    first.stop(Signal::TERM).ok();
    let (_bridge, endpoint) = bridge_with_metrics(&site, &server);
    let page = || Page(endpoint.get("/metrics").1);
    endpoint.passes("/readyz");
    server.churn(1);
    assert!(page().sum("btrlog_pg_logged_bytes_total") > 1e6 && page().sum("btrlog_pg_backup_time_seconds") > 1e9);
    assert_eq!(page().sum("btrlog_pg_streaming{log=\"db\"}"), 1.0);
    crate::compatibility::interface::assert_metrics_listed("metrics-postgresql.txt", &page());

    // The usual alerts on lag go by these.
    let lag = "SELECT replay_lsn = pg_current_wal_lsn() AND replay_lag IS NULL FROM pg_stat_replication \
               WHERE application_name = 'btrlog'";
    server.query("SET synchronous_commit = remote_apply; INSERT INTO keys DEFAULT VALUES");
    eventually("it shows no lag", || server.query(lag) == "t");

    [0, 1].into_iter().for_each(|node| site.cluster.pause(node));
    let session = server.hanging_insert();
    eventually("it is unhealthy", || {
        endpoint.get("/healthz") == (503, "unhealthy: the log does not commit: run `btrlog status`\n".into())
    });
    assert!(page().sum("btrlog_pg_stall_seconds") > 5.0 && page().sum("btrlog_pg_lag_bytes") > 0.0);
    [0, 1].into_iter().for_each(|node| site.cluster.resume(node));
    session.wait().ok();
    endpoint.passes("/healthz");

    server.set("synchronous_commit", "local");
    eventually("it is not ready", || endpoint.get("/readyz").1.contains("commits do not wait"));
    assert_eq!((endpoint.get("/healthz").0, page().sum("btrlog_pg_commits_wait")), (200, 0.0));
    drop(server);
    eventually("it is unhealthy", || endpoint.get("/healthz").1.contains("not streaming"));

    let (page, manual) = (page().0, read(MANUAL));
    Process::spawn(Command::new("promtool").args(["check", "metrics"])).finish(&page).quiet();
    assert_eq!(words_from("btrlog_", &manual), words_from("btrlog_", &page));
    assert!(words_from("btrlog_", &read(ALERTS)).is_subset(&words_from("btrlog_", &page)));
}

#[test]
fn every_alert_has_a_next_step_a_test_and_a_row_in_the_manual() {
    crate::nodes::dashboards::assert_alerts_are_explained(ALERTS, MANUAL);
}

#[test]
fn no_supervisor_restarts_a_bridge_after_a_final_exit() {
    assert!(read("docs/using/postgresql.md").contains("Do not restart it after exit 2, 4, 5 or 8."));
    assert!(read("deploy/systemd/btrlog-pg-stream@.service").contains("\nRestartPreventExitStatus=2 4 5 8\n"));
    assert!(read("deploy/patroni/btrlog-patroni").contains(" in 0 | 2 | 4 | 5 | 8) exit "));
}
