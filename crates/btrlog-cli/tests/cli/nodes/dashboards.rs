//! The dashboard, the alerts and the manual, against what a node really serves.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, scratch};
use crate::harness::scrape::{Endpoint, Page};

const DASHBOARD: &str = "deploy/grafana/dashboard.json";
const ALERTS: &str = "deploy/prometheus/alerts.yml";
const MANUAL: &str = "docs/operating/monitoring.md";

pub fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)).unwrap()
}

pub fn words_from<'a>(prefix: &str, text: &'a str) -> BTreeSet<&'a str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let found: BTreeSet<_> = words.filter(|word| word.starts_with(prefix) && *word != prefix).collect();
    assert!(!found.is_empty(), "nothing starts with {prefix}");
    found
}

/// Of a node with two threads, an open log, and a zone and a tenant that need escaping.
pub fn live_page() -> Page {
    let arguments = "--memory-only --metrics 127.0.0.1:0 --zone a\"b\\c";
    let cluster = Cluster::start_with(Setup::AUTO.restless(), 1, arguments);
    cluster.run("limit set b\"\\/ --logs 1").ok();
    cluster.run("create a --replicas 1").ok();
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("a record");
    Endpoint::of(&cluster.nodes[0]).scrape()
}

#[test]
fn every_metric_in_use_is_served_and_every_metric_served_is_in_the_manual() {
    let page = live_page();
    let served = words_from("btrlog_", &page.0);
    for path in [DASHBOARD, ALERTS, MANUAL] {
        let text = read(path);
        let unknown: Vec<_> = words_from("btrlog_", &text).difference(&served).copied().collect();
        assert!(unknown.is_empty(), "{path} uses {unknown:?}, which no node serves");
    }
    let manual = read(MANUAL);
    for (name, kind) in page.0.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')) {
        assert!(manual.contains(&format!("\n| `{name}` | {kind} |")), "{MANUAL} lacks the {kind} {name}");
    }
}

pub fn assert_alerts_are_explained(rules: &str, manual: &str) {
    let alerts = read(rules);
    assert!(alerts.split("- alert: ").skip(1).all(|rule| rule.contains("next_step: ")));
    for path in [&rules.replace(".yml", "_test.yml"), manual] {
        assert_eq!(words_from("Btrlog", &read(path)), words_from("Btrlog", &alerts), "{path}");
    }
}

#[test]
fn every_alert_has_a_next_step_a_test_and_a_row_in_the_manual() {
    assert_alerts_are_explained(ALERTS, MANUAL);
}

#[test]
#[ignore = "needs promtool on the PATH: .ci/install-promtool gets it"]
fn promtool_has_no_complaint_about_a_live_node() {
    Process::spawn(Command::new("promtool").args(["check", "metrics"])).finish(live_page().0).quiet();
}

#[test]
#[ignore = "needs promtool on the PATH: .ci/install-promtool gets it"]
fn promtool_parses_every_query_of_the_dashboard() {
    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).map(|it| it["expr"].as_str().unwrap());
    let rule = |(index, query): (usize, &str)| json!({ "record": format!("query:{index}"), "expr": query.replace("$__rate_interval", "1m") });
    let rules: Vec<_> = queries.enumerate().map(rule).collect();
    // JSON is YAML too.
    let directory = scratch();
    let path = directory.path().join("rules.yml");
    fs::write(&path, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string()).unwrap();
    let report = Process::spawn(Command::new("promtool").args(["check", "rules"]).arg(path)).wait().ok();
    assert!(!rules.is_empty() && report.contains(&format!("SUCCESS: {} rules found", rules.len())), "{report}");
}
