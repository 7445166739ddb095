//! `read --since` and `--until`.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;

use crate::harness::cluster::Cluster;
use crate::harness::process::{eventually, numbered};
use crate::logs::{in_every_mode, json_lines, with_log};

in_every_mode!(times_choose_records, a_follower_keeps_to_its_times);

/// A time that is this many seconds after midnight, long ago.
fn at(second: u64) -> String {
    format!("2020-03-01T{:02}:{:02}:{:02}Z", second / 3600, second / 60 % 60, second % 60)
}

fn line(number: u64, time: &str) -> String {
    format!(r#"{{"data":"{}","time":"{time}"}}"#, BASE64_STANDARD.encode(number.to_string()))
}

/// Each is the number of its second.
pub fn append_old(cluster: &Cluster, seconds: RangeInclusive<u64>) {
    let lines: String = seconds.map(|second| line(second, &at(second)) + "\n").collect();
    cluster.pipe("append a --format jsonl", lines).quiet();
}

fn times_choose_records(mode: &str) {
    let cluster = with_log(mode, "--segment-size 4K");
    assert_eq!(cluster.run("read a --since 1h --until now").quiet(), "");
    append_old(&cluster, 1..=600);
    cluster.pipe("append a", "601\n").ok();
    let (early, late) = (at(100), at(500));
    for (options, expected) in [
        (format!("--since {early} --until {late}"), numbered(100..=499)),
        ("--since 2020-03-01T02:09:57.000001+02:00".into(), numbered(598..=601)),
        ("--until 2020-02-29T19:00:02.5-05:00".into(), numbered(1..=2)),
        ("--since 10m".into(), numbered(601..=601)),
        ("--until 1h --last 2".into(), numbered(599..=600)),
        (format!("--since {early} --from 98 --to 101"), numbered(100..=101)),
        (format!("--since {early} --from 497 --to 550 --until {late}"), numbered(497..=499)),
        (format!("--since {late} --last 999 --partial --until {}", at(502)), numbered(500..=501)),
        (format!("--since {late} --to 7"), "".into()),
        (format!("--since {late} --until {late}"), "".into()),
        (format!("--until {}", at(1)), "".into()),
        ("--since 9000-01-01T00:00:00Z".into(), "".into()),
    ] {
        assert_eq!(cluster.run(&format!("read a {options}")).quiet(), expected, "{options}");
    }
    let printed = json_lines(&cluster, "read a --last 1")[0]["time"].as_str().unwrap().to_owned();
    assert_eq!(cluster.run(&format!("read a --since {printed}")).quiet(), "601\n");
    cluster.run("trim a --before 601").ok();
    assert_eq!(cluster.run(&format!("read a --since {early}")).quiet(), "601\n");
    assert_eq!(cluster.run(&format!("read a --until {late}")).quiet(), "");
}

fn a_follower_keeps_to_its_times(mode: &str) {
    let cluster = with_log(mode, "");
    append_old(&cluster, 1..=2);
    let ahead = |hours: u64| humantime::format_rfc3339(SystemTime::now() + Duration::from_secs(hours * 3600));
    let [first, second, third] = [1, 2, 3].map(|hours| ahead(hours).to_string());
    let follower = cluster.spawn(&format!("read a --follow --since {first} --until {third}"));
    let (recent, interrupted) =
        (format!("read a --follow --last 1 --until {second}"), format!("read a -f --until {first}"));
    let [recent, interrupted] = [recent, interrupted].map(|it| cluster.spawn(&it));
    assert_eq!([recent.line(), interrupted.line()], ["2", "1"]);
    interrupted.stop(Signal::TERM).ends_by(Signal::TERM);

    let mut writer = cluster.spawn("append a --format jsonl --acks");
    writer.commit(&line(3, &at(3)));
    writer.commit(&line(4, &first));
    assert_eq!(follower.line(), "4");
    writer.commit(&line(5, &second));
    writer.commit(&line(6, &third));
    assert_eq!([follower.wait().quiet(), recent.wait().quiet()], ["5\n", "3\n4\n"]);
}

#[test]
fn a_partial_read_by_time_needs_no_node() {
    let mut cluster = with_log("quorum", "");
    append_old(&cluster, 1..=5);
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("6");
    eventually("the nodes have it", || cluster.run("read a --since 1h --partial").ok() == "6\n");
    cluster.kill(0..3);
    drop(writer);
    let options = [format!("--since {}", at(4)), "--since 1h".into(), format!("--until {}", at(3))];
    let [old, new, bounded] = options.map(|it| cluster.spawn(&format!("read a --partial {it} --timeout 1h")));
    assert!(old.wait().exits(0, "may be incomplete").starts_with("4\n5\n"));
    new.wait().exits(0, "may be incomplete");
    assert_eq!(bounded.wait().quiet(), "1\n2\n");
}
