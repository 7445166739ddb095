//! A log is the same through the gateway and through the library.

use btrlog_s2::{AppendAck, ReadBatch, batch};
use rustix::process::Signal;
use serde_json::json;

use super::{APPEND, Gateway, trim};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::eventually;

#[test]
fn each_door_shows_what_the_other_has_written() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let gateway = Gateway::with_stream(&cluster, "");
    let records = r#"{"records": [{"body": "tea", "headers": [["kind", "order"]], "timestamp": 1700000000123}, {"body": "jam"}]}"#;
    assert_eq!(gateway.ok(APPEND, records)["start"], json!({ "seq_num": 0, "timestamp": 1_700_000_000_123u64 }));
    assert_eq!(cluster.run("read shop-prod/orders").ok(), "tea\njam\n");
    let first = cluster.run("read shop-prod/orders --to 1 --format jsonl").ok();
    assert!(first.contains("2023-11-14T22:13:20.123000Z") && first.contains(r#""ends_batch":false"#), "{first}");
    assert_eq!(cluster.json("info shop-prod/orders")["retain_age_s"], json!(null));
    gateway.ok("PATCH streams/orders", r#"{"retention_policy": {"age": 3000000000}}"#);
    gateway.ok("PUT streams/other", "{}");
    cluster.run("set shop-prod/other --retain-age 3650d").ok();
    assert_eq!(gateway.ok("GET streams/other", "")["retention_policy"], json!({ "age": 3650 * 86_400 }));
    gateway.ok("DELETE streams/other", "");

    // A clean stop gives the log up.
    gateway.process.stop(Signal::TERM).ok();
    let (gateway, mut writer) =
        (Gateway::start(&cluster, ""), cluster.spawn("append shop-prod/orders --acks --lease 1s"));
    writer.commit("ham");
    assert_eq!(gateway.bodies("seq_num=1"), ["jam", "ham"]);
    btrlog_s2::run(async {
        let mut frames = gateway.connect().await.unwrap().read_session("orders", "").await.unwrap();
        assert_eq!(frames.next::<ReadBatch>().await.unwrap().unwrap().tail.unwrap().seq_num, 3);
        writer.commit("egg");
        assert_eq!(frames.next::<ReadBatch>().await.unwrap().unwrap().records[0].body, "egg");
    });
    for request in [APPEND, "DELETE streams/orders", "DELETE basins/shop-prod"] {
        gateway.refuses(request, records, 409, "is no gateway");
    }
    assert_eq!(writer.commit("still the writer"), 5);
    // It is not evicted when it has died either.
    writer.stop(Signal::KILL).ends_by(Signal::KILL);
    gateway.refuses(APPEND, records, 409, "btrlog fence");
    cluster.run("fence shop-prod/orders").ok();
    let ack = gateway.ok(APPEND, records);
    let stored = gateway.ok("GET streams/orders/records?seq_num=5", "");
    assert_eq!((&ack["start"]["seq_num"], &ack["start"]["timestamp"]), (&json!(5), &stored["records"][0]["timestamp"]));
}

#[test]
fn a_record_that_is_dated_back_is_kept_for_the_streams_age_from_its_arrival() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let (age, record) = (r#"{"retention_policy": {"age": 3600}}"#, r#"{"records": [{"body": "x", "timestamp": 5}]}"#);
    let gateway = Gateway::start(&cluster, "");
    gateway.ok("PUT basins/shop-prod", "{}");
    gateway.ok("PUT streams/orders", age);
    gateway.ok(APPEND, record);
    gateway.ok("PUT streams/later", "{}");
    gateway.ok("POST streams/later/records", record);
    // That closes the logs, so their records are in segments.
    gateway.process.stop(Signal::TERM).ok();

    let gateway = Gateway::start(&cluster, "");
    for (stream, method) in [("orders", "GET"), ("orders", "PUT"), ("orders", "PATCH"), ("later", "PATCH")] {
        gateway.ok(&format!("{method} streams/{stream}"), if method == "GET" { "" } else { age });
        cluster.run(&format!("tidy shop-prod/{stream}")).ok();
        assert_eq!(cluster.run(&format!("read shop-prod/{stream}")).ok(), "x\n", "{method} {stream}");
        assert_eq!(gateway.ok(&format!("GET streams/{stream}"), "")["retention_policy"], json!({ "age": 3600 }));
    }
    assert_eq!(cluster.json("info shop-prod/orders")["retain_age_s"], 3600);
}

#[test]
fn logs_of_the_library_are_listed_and_holds_protect_them() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for name in ["shop-prod/db", "shop-prod/a/b", "short/x", "accounts"] {
        cluster.run(&format!("create {name}")).ok();
    }
    cluster.run("hold set shop-prod/db kv --at 1").ok();
    let gateway = Gateway::start(&cluster, "");
    let names = |request, field: &str| {
        gateway.ok(request, "")[field].as_array().unwrap().iter().map(|it| it["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(names("GET basins", "basins"), ["shop-prod"]);
    gateway.ok("PATCH basins/shop-prod", r#"{"create_stream_on_append": true}"#);
    gateway.append("made", "").unwrap();
    assert_eq!(names("GET streams", "streams"), ["a/b", "db", "orders"]);
    gateway.refuses("POST streams", r#"{"stream": "a/b"}"#, 409, "resource_already_exists");
    gateway.refuses("DELETE basins/shop-prod", "", 422, "has the hold");
    assert_eq!(names("GET streams?start_after=a%2Fb", "streams"), ["db", "orders"]);
    for (name, cause) in
        [("a%2F..%2Fb", "not a valid log name"), ("@basin", "reserved"), (&"x".repeat(300), "the limit is 255")]
    {
        gateway.refuses(&format!("PUT streams/{name}"), "", 422, cause);
    }
    cluster.run("create shop-prod/wide --shards 2").ok();
    gateway.refuses("DELETE streams/wide", "", 422, "has shards");
    cluster.pipe("append shop-prod/db", "x".repeat(3 << 20) + "\n").ok();
    assert_eq!(
        gateway.ok("GET streams/db/records?seq_num=0", "")["records"][0]["body"].as_str().unwrap().len(),
        3 << 20
    );
    let in_session = btrlog_s2::run(async {
        gateway.connect().await?.read_session("db", "seq_num=0").await?.next::<ReadBatch>().await
    });
    assert!(in_session.unwrap_err().1.contains("too large for a session"));
}

#[test]
fn events_resume_after_the_last_one_and_after_a_trim() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let gateway = Gateway::with_stream(&cluster, "");
    ["a", "b", "c", "d"].iter().for_each(|body| _ = gateway.append(body, "").unwrap());
    let events = |query, more| {
        gateway.raw(
            &format!(
                "GET /v1/streams/orders/records?{query} HTTP/1.1\nHost: localhost\nAccept: text/event-stream{more}"
            ),
            b"",
        )
    };
    let first = events("seq_num=0&count=2", "");
    assert!(first.contains("event: batch\nid: 1,2,18\n") && first.contains("data: [DONE]"), "{first}");
    let rest = events("seq_num=0&count=3", "\nLast-Event-ID: 1,2,18");
    assert!(
        rest.contains("id: 2,3,27\n") && rest.contains(r#""body":"c""#) && !rest.contains(r#""body":"d""#),
        "{rest}"
    );
    assert!(events("wait=1", "").contains("event: ping"));
    gateway.ok(APPEND, &trim(2));
    assert_eq!(gateway.bodies("seq_num=0&count=2"), ["c", "d"]);
}

#[test]
fn a_stream_that_is_empty_for_long_enough_goes_if_it_has_asked_to() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let gateway = Gateway::start(&cluster, "");
    gateway.ok("PUT basins/shop-prod", "");
    for name in ["orders", "unused"] {
        gateway.ok(&format!("PUT streams/{name}"), r#"{"delete_on_empty": {"min_age_secs": 1}}"#);
    }
    gateway.ok("PUT streams/kept", "");
    gateway.append("keeps it", "").unwrap();
    gateway.process.stop(Signal::TERM).ok();
    let gateway = Gateway::start(&cluster, "");
    eventually("the deletion", || gateway.call("GET streams/unused", "").is_err());
    assert_eq!(cluster.run("list shop-prod/").ok().matches("shop-prod/").count(), 3);
}

#[test]
fn a_reader_that_stalls_costs_little_and_misses_nothing() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let gateway = Gateway::with_stream(&cluster, "");
    btrlog_s2::run(async {
        let mut readers = Vec::new();
        for _ in 0..8 {
            let mut frames = gateway.connect().await.unwrap().read_session("orders", "").await.unwrap();
            frames.next::<ReadBatch>().await.unwrap();
            readers.push(frames);
        }
        let (inputs, mut acks) = gateway.connect().await.unwrap().append_session("orders").await.unwrap();
        for _ in 0..100 {
            inputs.send(&batch(vec![vec![7; 100_000]; 10])).await;
            acks.next::<AppendAck>().await.unwrap().unwrap();
        }
        let size = gateway.process.resident_size();
        assert!(size < 400 << 20, "{size} bytes, while 800 MB are due");
        let mut next = 0;
        while next < 1000 {
            for record in readers[0].next::<ReadBatch>().await.unwrap().unwrap().records {
                assert_eq!(record.seq_num, next);
                next += 1;
            }
        }
    });
}

#[test]
fn what_each_release_has_stored_keeps_its_settings_token_and_trim() {
    for fixture in crate::compatibility::fixtures::fixtures("gateway") {
        let gateway = Gateway::of(fixture.spawn("serve --json --listen 127.0.0.1:0"));
        assert_eq!(gateway.ok("GET basins/shop-prod", "")["create_stream_on_append"], true);
        let config = gateway.ok("GET streams/orders", "");
        assert_eq!(config["retention_policy"], json!({ "age": 3_000_000_000_u64 }));
        assert_eq!(config["timestamping"]["mode"], "arrival");
        assert_eq!(gateway.append("d", r#", "fencing_token": "other""#).unwrap_err().0, 412);
        assert_eq!(gateway.append("d", r#", "fencing_token": "token""#).unwrap(), 5);
        assert_eq!(gateway.bodies("seq_num=0"), ["b", "token", "\0\0\0\0\0\0\0\u{1}", "c", "d"]);
    }
}
