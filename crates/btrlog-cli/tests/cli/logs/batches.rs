//! `append --atomic`, and JSON lines that carry batches, times and headers.

use std::io::Write;

use btrlog::{BATCH_SIZE_MAX, RECORD_SIZE_MAX};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{eventually, numbered};
use crate::logs::{in_every_mode, json_lines, with_log};

in_every_mode!(
    atomic_input_is_one_batch_or_nothing,
    json_lines_make_a_faithful_copy,
    a_killed_appender_leaves_no_part_of_a_batch,
    a_trim_says_why_it_stopped,
);

fn batch_ends(cluster: &Cluster) -> Vec<u64> {
    let records = json_lines(cluster, "read a");
    records.iter().filter(|it| it.get("ends_batch").is_none()).map(|it| it["lsn"].as_u64().unwrap()).collect()
}

fn atomic_input_is_one_batch_or_nothing(mode: &str) {
    let cluster = with_log(mode, "");
    assert_eq!(cluster.run("append a --atomic").quiet(), "committed nothing\n");
    assert_eq!(cluster.pipe("append a --atomic", numbered(1..=3)).quiet(), "committed 1..3\n");
    assert_eq!(cluster.pipe("append a --atomic --acks --expect-lsn 4", numbered(4..=5)).quiet(), numbered(4..=5));
    assert_eq!(cluster.pipe("append a --atomic --format raw --json", "6").json()["last_lsn"], 6);
    cluster.pipe("append a --atomic --expect-lsn 6", "x\n").exits(4, "next LSN is 7");

    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("7"), 7);
    let command = "append a --atomic --take-over --format jsonl";
    for (last, message) in [("nonsense", "line 2 of"), (r#"{"data":"","ends_batch":false}"#, "within a batch")] {
        let outcome = cluster.pipe(command, format!("{{\"data\":\"\"}}\n{last}\n"));
        assert!(outcome.exits(2, message).is_empty() && outcome.stderr.contains("nothing was appended"));
    }
    // More than a pipe holds, so it has begun to read when the signal comes.
    let mut interrupted = cluster.spawn("append a --atomic --take-over");
    interrupted.send(&"x\n".repeat(100_000));
    assert_eq!(interrupted.stop(Signal::INT).ends_by(Signal::INT), "");

    let mut endless = cluster.spawn("append a --atomic --take-over");
    let (mut stdin, line) = (endless.take_stdin(), "x".repeat(4 << 20) + "\n");
    std::thread::spawn(move || while stdin.write_all(line.as_bytes()).is_ok() {});
    endless.wait().exits(2, if mode == "chain" { "limit of 64 MiB" } else { "limit of 16 MiB" });

    assert_eq!(writer.finish("8\n").quiet(), "8\n", "none of them has fenced it");
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=8));
    assert_eq!(batch_ends(&cluster), [3, 5, 6, 7, 8]);
}

#[test]
fn the_batch_limit_is_exact_and_a_batch_goes_to_one_shard() {
    let cluster = with_log("bucket", "--shards 2");
    let lines = |size: usize| "x".repeat(RECORD_SIZE_MAX) + "\n" + &"y".repeat(size - RECORD_SIZE_MAX - 2 * 16) + "\n";
    cluster.spawn("append a --atomic").wait().exits(2, "--shard-key");
    cluster.pipe("append a --atomic --shard 1", lines(BATCH_SIZE_MAX + 1)).exits(2, "line 2 of the input takes");
    assert_eq!(cluster.json("info a --shard 1")["epoch"], 0);
    assert_eq!(cluster.pipe("append a --atomic --shard 1", lines(BATCH_SIZE_MAX)).quiet(), "committed 1..2\n");
}

fn json_lines_make_a_faithful_copy(mode: &str) {
    let cluster = with_log(mode, "");
    let headers = json!([
        { "name": "b", "value": "é\n\"" }, { "name_base64": "/w==", "value": "" }, { "name": "b", "value_base64": "/g==" },
    ]);
    let epoch = u64::from(mode != "chain");
    let at = |micros: u32| format!("2020-03-01T13:30:00.{micros:06}Z");
    let records = [
        json!({ "lsn": 1, "epoch": epoch, "data": "MQ==", "time": at(1), "headers": headers }),
        json!({ "lsn": 2, "epoch": epoch, "data": "Mg==", "time": at(1), "ends_batch": false }),
        json!({ "lsn": 3, "epoch": epoch, "data": "", "time": at(20), "headers": headers, "ends_batch": false }),
        json!({ "lsn": 4, "epoch": epoch, "data": "NA==", "time": at(300) }),
        json!({ "lsn": 5, "epoch": epoch, "data": "NQ==", "time": at(4000) }),
    ];
    cluster.pipe("append a --format jsonl", records.iter().map(|it| format!("{it}\n")).collect::<String>()).quiet();
    assert_eq!(json_lines(&cluster, "read a"), records);

    cluster.run(&format!("create b --mode {mode}")).ok();
    let cut = cluster.pipe("append b --format jsonl --acks", cluster.run("read a --json --to 3").quiet());
    assert_eq!(cut.exits(1, "none of the batch from line 2 on was appended"), "1\n");
    assert_eq!(cluster.json("info b")["open"], false);
    cluster.pipe("append b --format jsonl", cluster.run("read a --json --from 2").quiet()).quiet();
    let mut copy = json_lines(&cluster, "read b");
    copy.iter_mut().for_each(|record| record["epoch"] = epoch.into());
    assert_eq!(copy, records);
}

#[test]
fn fields_of_another_shape_are_ignored_with_one_warning() {
    let cluster = with_log("bucket", "");
    for (field, foreign) in [
        ("time", "1700000000"),
        ("time", r#""2020-03-01 13:30:00""#),
        ("time", r#"{"secs":1e999}"#),
        ("headers", r#"{"a":"b"}"#),
        ("headers", r#"[{"key":"a","value":"b"}]"#),
        ("ends_batch", r#""no""#),
    ] {
        let line = format!("{{\"data\":\"YQ==\",\"epoch\":\"any\",\"{field}\":{foreign}}}\n");
        let outcome = cluster.pipe("append a --format jsonl", line.repeat(2));
        outcome.exits(0, &format!("`{field}` that"));
        assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
    }
    let is_plain = |it: &Value| it.as_object().unwrap().len() == 4 && it["time"].as_str() > Some("2025");
    let records = json_lines(&cluster, "read a");
    assert!(records.len() == 12 && records.iter().all(is_plain), "{records:?}");

    let append = |lines: &str| cluster.pipe("append a --format jsonl", lines);
    append(r#"{"data":"","time":"9000-01-01T00:00:00Z"}"#).exits(2, "line 1 of the input is refused: a record's time");
    append(r#"{"data":"","headers":[{"name":"a","value_base64":"?"}]}"#).exits(2, "a header that is not base64");
    append("{\"data\":\"\",\"time\":null}\n{\"data\":\"\",\"time\":\"2020-01-01T00:00:00Z\"}").exits(0, "never falls");
}

fn a_killed_appender_leaves_no_part_of_a_batch(mode: &str) {
    let cluster = with_log(mode, "--segment-size 16K");
    // Each record takes several datagrams, so a batch is on its way for long.
    let data = "eHh4".repeat(4000);
    let batch = format!("{{\"data\":\"{data}\",\"ends_batch\":false}}\n{{\"data\":\"{data}\"}}\n");
    for round in 0..6 {
        let (mut appender, batch) = (cluster.spawn("append a --format jsonl --acks"), batch.clone());
        let mut stdin = appender.take_stdin();
        std::thread::spawn(move || (0..60).try_for_each(|_| stdin.write_all(batch.as_bytes())).map(|()| stdin));
        let acked: u64 = (0..=round * 3).map(|_| appender.line().parse().unwrap()).max().unwrap();
        drop(appender);
        let end = cluster.json("fence a")["end_lsn"].as_u64().unwrap();
        assert!(end >= acked && end.is_multiple_of(2), "round {round} has left the log at LSN {end}");
    }
    let ends = batch_ends(&cluster);
    assert!(ends.iter().copied().eq((1..=ends.len() as u64).map(|count| 2 * count)), "{ends:?}");
}

fn a_trim_says_why_it_stopped(mode: &str) {
    let cluster = with_log(mode, "");
    cluster.pipe("append a", numbered(1..=4)).ok();
    cluster.pipe("append a --atomic", numbered(5..=8)).ok();
    cluster.pipe("append a --atomic", numbered(9..=12)).ok();
    let trim = |before: u64| cluster.run(&format!("trim a --before {before}")).quiet();
    assert_eq!(trim(3), "trimmed a: it starts at LSN 3\n");
    cluster.run("hold set a late --at 11").ok();
    assert_eq!(trim(7), "trimmed a: it starts at LSN 5, to keep whole the batch that has LSN 7\n");
    cluster.run("hold set a early --at 6").ok();
    assert!(trim(12).ends_with("LSN 5, to keep whole the batch that has LSN 6, where hold early stopped the trim\n"));
    assert_eq!(cluster.json("trim a --before 12")["held_by"], json!(["early"]));
    assert_eq!(cluster.json("trim a --before 6")["held_by"], json!([]));
    cluster.run("hold set a early --at 9").ok();
    assert_eq!(trim(12), "trimmed a: it starts at LSN 9, where hold early stopped the trim\n");
}

#[test]
fn a_signal_drops_the_batch_that_has_not_ended() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for mode in ["bucket", "chain"] {
        cluster.run(&format!("create {mode} --mode {mode}")).ok();
        let mut appender = cluster.spawn(&format!("append {mode} --format jsonl --acks"));
        appender.send("{\"data\":\"MQ==\"}\n{\"data\":\"Mg==\",\"ends_batch\":false}\n");
        eventually("the whole one is committed", || cluster.run(&format!("read {mode}")).ok() == "1\n");
        assert_eq!(appender.stop(Signal::TERM).ends_by(Signal::TERM), "1\n");
        assert_eq!(cluster.run(&format!("read {mode}")).quiet(), "1\n");
    }
}
