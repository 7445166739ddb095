//! The commands that manage logs and the registry.

use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use btrlog_mock::{Call, Latency, MockStore, Reply, Server};
use serde_json::json;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{Process, eventually, is_running, numbered};

crate::end_to_end!(the_life_of_a_log, a_node_is_retired_under_a_writer);

fn the_life_of_a_log(setup: Setup) {
    let cluster = Cluster::in_memory(setup);
    assert_eq!(cluster.json("list"), json!({ "logs": 0 }));
    assert!(cluster.run("create shop/wal --segment-size 1K").quiet().contains("mode quorum"));
    assert_eq!(cluster.json("create other --mode quorum --replicas 1")["write_quorum"], 1);
    assert_eq!(cluster.run("list").quiet(), "other\nshop/wal\n");
    assert_eq!(cluster.json("list sh")["name"], "shop/wal");

    cluster.pipe("append shop/wal", numbered(1..=500)).ok();
    cluster.run("hold set shop/wal backup --at 100").quiet();
    assert_eq!(cluster.run("hold list shop/wal").quiet(), "backup  100\n");
    assert!(cluster.run("trim shop/wal --before 400").quiet().contains("LSN 100, where hold backup"));
    cluster.run("hold release shop/wal backup").quiet();
    assert_eq!(cluster.json("trim shop/wal --before 400")["first_lsn"], 400);
    cluster.run("trim shop/wal --before 502").exits(2, "501 at most");
    cluster.run("read shop/wal --from 399").exits(7, "trimmed");
    cluster.run("tidy shop/wal").quiet();
    for options in ["", "--last 200"] {
        assert_eq!(cluster.run(&format!("read shop/wal {options}")).quiet(), numbered(400..=500));
    }

    let info = cluster.json("info shop/wal");
    let expected = json!({
        "name": "shop/wal", "mode": "quorum", "epoch": 1, "open": false, "first_lsn": 400, "committed_lsn": 500,
        "archived_lsn": 500, "members": [],
    });
    expected.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(info[field], *value, "{field}"));
    assert_eq!(cluster.json("verify shop/wal")["ok"], true);
    assert_eq!(cluster.json("force-close shop/wal --yes")["loss_possible"], false);
    cluster.run("delete shop/wal --yes").quiet();
    assert_eq!(cluster.run("list").quiet(), "other\n");
}

fn a_node_is_retired_under_a_writer(setup: Setup) {
    let mut cluster = Cluster::start_with(setup, 4, "--memory-only --zone west");
    assert!(cluster.run("status").quiet().contains("tolerates 2 more failures"));
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks --zone west");
    assert_eq!(writer.commit("1"), 1);
    let member = cluster.json("info a")["members"][0]["node_id"].clone();
    let index = cluster.nodes.iter().position(|node| member == node.id()).unwrap();
    let (id, address) = (cluster.nodes[index].id(), cluster.nodes[index].address());

    cluster.run(&format!("forget {id}")).exits(4, &format!("node \"{id}\": it is up"));
    assert_eq!(cluster.json(&format!("drain {}", &id[..10]))["node_id"], *id);
    let status = cluster.status_of(index);
    assert!(status["draining"] == true && status["memory_only"] == true && status["zone"] == "west", "{status}");
    assert_eq!(cluster.json("status")["tolerates"], 1);
    assert_eq!(writer.commit("2"), 2);
    assert!(!cluster.run("info a").ok().contains(&id));

    cluster.terminate(index).ok();
    assert_eq!(cluster.status_of(index)["up"], false);
    cluster.run(&format!("forget {address}")).quiet();
    cluster.run(&format!("drain {id}")).exits(3, "btrlog status");
    writer.finish("3\n").ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=3));
}

#[test]
fn the_flush_age_archives_an_open_log() {
    let cluster = Cluster::start_with(Setup::AUTO, 3, "--memory-only --flush-age 100ms --listen localhost:0");
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("1"), 1);
    eventually("the record is archived", || cluster.json("info a")["archived_lsn"] == 1);
    assert_eq!(cluster.json("info a")["open"], true);
}

#[test]
fn an_unreadable_manifest_keeps_no_node_in_service_unless_that_holds_its_log() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 5, "--memory-only");
    let body =
        |cluster: &Cluster, name| files::find(&cluster.store, &format!("{name}@log/.manifest.doc/body")).remove(0);
    for name in ["junk", "lost", "newer"] {
        cluster.run(&format!("create {name} --mode bucket")).ok();
    }
    fs::write(body(&cluster, "junk"), "junk").unwrap();
    fs::remove_file(body(&cluster, "lost")).unwrap();
    assert_eq!(cluster.run("list").exits(0, "log \"lost\": its manifest is damaged"), "junk\nlost\nnewer\n");
    files::make_newer(&body(&cluster, "newer"), 0);

    cluster.run("create open --replicas 5").ok();
    let mut writer = cluster.spawn("append open --acks");
    assert_eq!(writer.commit("1"), 1);
    eventually("the node has the log", || cluster.status_of(0)["open_logs"] == 1);
    let (path, ids) = (body(&cluster, "open"), [0, 1].map(|index| cluster.nodes[index].id()));
    let intact = fs::read(&path).unwrap();
    fs::write(&path, "junk").unwrap();
    for command in ["drain", "forget"] {
        cluster.run(&format!("{command} {} --timeout 1s", ids[0])).exits(8, "the node still holds 1 open");
    }
    fs::write(&path, intact).unwrap();
    cluster.run(&format!("drain {}", ids[0])).exits(0, "log \"newer\" was passed over");
    cluster.run(&format!("forget {}", ids[0])).exits(0, "log \"junk\" was passed over");
    assert_eq!(writer.commit("2"), 2);

    cluster.kill([1]);
    cluster.run(&format!("drain {}", ids[1])).exits(6, "does not answer whether it holds");
    cluster.run(&format!("forget {}", ids[1])).exits(0, "log \"lost\" was passed over");
    writer.finish("3\n").ok();
    assert_eq!(cluster.run("read open").quiet(), numbered(1..=3));
}

#[test]
fn shards_are_visited_together_and_reported_in_order() {
    let mock = MockStore::start(Latency::Fixed(Duration::from_millis(50)));
    let cluster = Cluster::start_with(Setup::AUTO, 0, "").on_mock(&mock);
    cluster.run("create a --shards 20").ok();
    for command in ["info", "fence", "force-close --yes", "verify", "tidy"] {
        let (process, mut most) = (cluster.spawn(&format!("{command} a --json")), 0);
        eventually("it has ended", || {
            most = most.max(mock.statistics().in_flight);
            !is_running(process.pid())
        });
        assert!(most > 4, "{command} had {most} requests in flight");
        let printed = process.wait().quiet();
        let places: Vec<_> = (0..20).map(|index| printed.find(&format!("\"a/@{index}\"")).unwrap()).collect();
        assert!(places.is_sorted(), "{printed}");
    }
}

#[test]
fn a_listing_asks_the_store_only_for_its_prefix() {
    let (report, targets) = mpsc::sync_channel(16);
    let answer = move |call: &Call| match call.target.contains("list-type") {
        true => {
            report.send(call.target.replace("%2F", "/")).unwrap();
            Reply::Http { status: 200, headers: String::new(), body: "<ListBucketResult></ListBucketResult>".into() }
        }
        false => Reply::refusal(404, "NoSuchKey", ""),
    };
    let (mock, server) = (MockStore::start(Latency::None), Server::start(([127, 0, 0, 1], 0).into(), answer).unwrap());
    let cluster = Cluster::start_with(Setup::AUTO, 0, "").on_mock(&mock);
    for prefix in ["sh", "shop/", "shop/ord"] {
        Process::spawn(cluster.command("list").arg(prefix).env("AWS_ENDPOINT_URL", server.endpoint())).wait().quiet();
        let asked: Vec<_> = targets.try_iter().collect();
        assert!(asked.len() == 1 && format!("{}&", asked[0]).contains(&format!("/logs/{prefix}&")), "{asked:?}");
    }
}
