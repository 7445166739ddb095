//! Failing over to a standby.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::postgres::{PASSWORD, Postgres, Site, append, assert_has, program};
use crate::harness::process::{Process, eventually, setting};

fn settings(server: &Postgres) -> String {
    let names = "'primary_conninfo', 'restore_command', 'recovery_min_apply_delay', 'max_standby_streaming_delay'";
    server.query(&format!("SELECT setting FROM pg_settings WHERE name IN ({names}) ORDER BY name"))
}

/// Returns once it streams the server's own timeline.
#[track_caller]
fn await_timeline(bridge: &Process, timeline: u64) {
    while bridge.json_line()["timeline"] != timeline {}
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_busy_primary_is_replaced_with_no_loss_and_rejoins() {
    let site = Site::new();
    let old = site.create("one");
    // pg_rewind cannot copy a socket.
    let settings = "wal_log_hints = on\nwal_keep_size = 64MB\nunix_socket_directories = ''\n";
    append(&old.data.join("postgresql.conf"), settings);
    old.shut_down();
    let mut old = site.start("one");
    let old_bridge = site.bridge(&old);
    site.back_up(&old, "");
    let sender = site.sender("");
    let [standby, other] = ["two", "three"].map(|name| site.standby(name, &sender));
    let bridge = site.spawn("pg stream db --json", &standby);

    let load = old.load();
    let mut keys = load.take(100);
    let reader = std::thread::spawn(move || load.finish());
    let promoted = site.promote(&standby, "").wait().json();
    assert_eq!((&promoted["timeline"], &promoted["promoted"]), (&2.into(), &true.into()));
    old_bridge.wait().exits(5, "");
    await_timeline(&bridge, 2);
    keys.extend(standby.insert(5));
    let session = old.hanging_insert();
    site.spawn("pg stream db", &old).wait().exits(5, "timeline 2 has replaced this server");
    site.promote(&old, "").wait().exits(5, "timeline 2 has replaced this server");
    old.kill();
    assert_eq!(session.wait().stdout, b"");
    keys.extend(reader.join().unwrap());
    assert_has(&standby, &keys);
    other.await_keys(&keys);
    // Running it again changes nothing.
    assert_eq!(site.promote(&standby, "").wait().json(), promoted);
    assert_eq!(standby.insert(1).len(), 1);

    // The steps of the manual.
    standby.query("CHECKPOINT");
    Process::spawn(program("pg_rewind").args(["-N", "--source-server", &standby.as_superuser(), "-D"]).arg(&old.data))
        .wait()
        .ok();
    let conninfo = site.cluster.run(&format!("pg send db --listen {} --print-conninfo", sender.address)).ok();
    append(&old.data.join("postgresql.auto.conf"), &format!("primary_conninfo = '{}'\n", conninfo.trim()));
    fs::write(old.data.join("standby.signal"), "").unwrap();
    let old = site.start("one");
    standby.insert(1);
    old.await_keys(&standby.keys());
    assert_eq!(old.keys(), standby.keys());

    // A primary that has been shut down first needs no rewind, and its bridge drops the slot that it has left.
    let keys = standby.keys();
    standby.shut_down();
    assert_eq!(site.promote(&old, "").wait().json()["timeline"], 3);
    bridge.wait().exits(5, "");
    let _bridge = site.bridge(&old);
    append(&site.path("two/postgresql.auto.conf"), &format!("primary_conninfo = '{}'\n", conninfo.trim()));
    fs::write(site.path("two/standby.signal"), "").unwrap();
    let standby = site.start("two");
    standby.await_keys(&(&keys | &old.insert(3)));
    assert_eq!(standby.query("SELECT slot_name FROM pg_replication_slots"), "btrlog");
    let _waiting = site.spawn("pg stream db", &standby);
    eventually("the slot has gone", || standby.query("SELECT count(*) FROM pg_replication_slots") == "0");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_replica_that_lags_gets_the_rest_and_one_that_is_ahead_is_refused() {
    let site = Site::new();
    let (mut primary, bridge) = site.protected("one");
    let [lagging, ahead] = ["lagging", "ahead"].map(|name| site.replica(name, &primary));
    // All of these would hold it up, or let commits return without the log.
    lagging.follow("");
    lagging.set("recovery_min_apply_delay", "1h");
    lagging.set("synchronous_standby_names", "");
    lagging.query("SELECT pg_wal_replay_pause()");
    primary.churn(3);
    let keys = primary.insert(20);
    drop(bridge);
    let unlogged = primary.alone("INSERT INTO keys DEFAULT VALUES RETURNING key").trim().to_owned();
    ahead.await_keys(&[unlogged.clone()].into());
    primary.kill();

    let before = settings(&ahead);
    site.promote(&ahead, "").wait().exits(4, "--allow-ahead");
    site.spawn("pg promote db", &ahead).wait().exits(9, "a line for `postgres` in pg_hba.conf");
    assert_eq!(settings(&ahead), before);
    assert!(site.cluster.json("pg info db")["reserved_timeline"].is_null());

    // An earlier promotion has come to nothing, and its timeline is skipped.
    assert_eq!(site.promote(&ahead, "--prepare --allow-ahead").wait().json()["timeline"], 2);
    assert_eq!(ahead.query("SELECT pg_is_in_recovery()"), "t");
    assert_eq!(site.promote(&lagging, "").wait().json()["timeline"], 3);
    assert_eq!(lagging.keys(), keys);
    assert_eq!(lagging.query("SHOW recovery_min_apply_delay"), "1h");
    let session = lagging.hanging_insert();
    let _bridge = site.bridge(&lagging);
    session.wait().ok();
    site.promote(&ahead, "--allow-ahead").wait().exits(4, "diverged");
    ahead.query("SELECT pg_promote()");
    site.spawn("pg stream db", &ahead).wait().exits(5, "timeline 3 has replaced this server");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_replica_that_is_ahead_can_keep_its_commits() {
    let site = Site::new();
    let (mut primary, bridge) = site.protected("one");
    let sender = site.sender("");
    let [ahead, follower, forgetful] = ["ahead", "follower", "forgetful"].map(|name| site.replica(name, &primary));
    let fed = site.standby("fed", &sender);
    let mut keys = primary.insert(5);
    bridge.stop(Signal::TERM).ok();
    primary.alone("SELECT pg_logical_emit_message(true, '', repeat('y', 3000000))");
    keys.insert(primary.alone("INSERT INTO keys DEFAULT VALUES RETURNING key").trim().into());
    primary.query("CHECKPOINT");
    keys.insert(primary.alone("INSERT INTO keys DEFAULT VALUES RETURNING key").trim().into());
    [&ahead, &follower, &forgetful].into_iter().for_each(|replica| replica.await_keys(&keys));
    primary.kill();
    forgetful.query("CHECKPOINT");
    site.promote(&forgetful, "--allow-ahead").wait().exits(4, "has removed the WAL that follows");

    // The first to be promoted dies before it has a bridge, and the other has followed it.
    let (mut first, ahead) = (ahead, follower);
    assert_eq!(site.promote(&first, "--allow-ahead").wait().json()["timeline"], 2);
    ahead.follow(&format!("{} password='{PASSWORD}'", first.source()));
    eventually("it follows", || ahead.query("SELECT received_tli FROM pg_stat_wal_receiver") == "2");
    first.alone("CREATE TABLE unlogged_so_far ()");
    eventually("it has replayed that", || ahead.query("SELECT to_regclass('unlogged_so_far') IS NULL") == "f");
    first.kill();
    site.promote(&ahead, "").wait().exits(4, "--allow-ahead");
    assert_eq!(site.promote(&ahead, "--allow-ahead").wait().json()["timeline"], 3);
    // No checkpoint takes the WAL that the log lacks.
    (0..2).for_each(|_| _ = ahead.query("CHECKPOINT"));
    let bridge = site.spawn("pg stream db --json", &ahead);
    await_timeline(&bridge, 3);
    keys.extend(ahead.insert(5));
    fed.await_keys(&keys);
    assert_eq!(site.restored("copy", &["--copy"]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_standby_of_another_server_is_refused() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    server.shut_down();
    bridge.stop(Signal::TERM).ok();
    site.copy("one", "clone");
    let (server, clone) = (site.start("one"), site.start("clone"));
    let _bridge = site.bridge(&server);
    clone.alone("INSERT INTO keys DEFAULT VALUES");
    server.insert(3);
    server.churn(2);
    clone.shut_down();
    fs::write(site.path("clone/standby.signal"), "").unwrap();
    let clone = site.start("clone");
    site.promote(&clone, "--allow-ahead").wait().exits(4, "is different");
    assert_eq!(site.promote(&server, "").wait().json()["timeline"], 1);
    assert_eq!(server.insert(1).len(), 1);
}

/// Kills a promotion that has changed the standby's settings, and has not fenced.
fn kill_while_feeding(site: &Site, standby: &Postgres) {
    let replayer = standby.query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'");
    let replayer = Pid::from_raw(replayer.parse().unwrap()).unwrap();
    kill_process(replayer, Signal::STOP).unwrap();
    let (before, run) = (standby.query("SHOW primary_conninfo"), site.promote(standby, "--allow-ahead"));
    eventually("it feeds the standby", || standby.query("SHOW primary_conninfo") != before);
    drop(run);
    kill_process(replayer, Signal::CONT).unwrap();
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn the_standbys_own_settings_outlast_runs_that_are_killed() {
    let site = Site::new();
    let (mut primary, bridge) = site.protected("one");
    let standby = site.replica("two", &primary);
    let command = r#"false "%f", \ é"#;
    standby.set("restore_command", command);
    standby.set("max_standby_streaming_delay", "7s");
    drop(bridge);
    standby.await_keys(&[primary.alone("INSERT INTO keys DEFAULT VALUES RETURNING key").trim().into()].into());
    primary.kill();

    let before = settings(&standby);
    (0..2).for_each(|_| kill_while_feeding(&site, &standby));
    site.promote(&standby, "").wait().exits(4, "--allow-ahead");
    eventually("its settings are back", || settings(&standby) == before);

    kill_while_feeding(&site, &standby);
    standby.set("max_standby_streaming_delay", "9s");
    site.promote(&standby, "--allow-ahead").wait().ok();
    eventually("its command is back", || standby.query("SHOW restore_command") == command);
    assert_eq!(standby.query("SHOW max_standby_streaming_delay"), "9s");
    assert_eq!(standby.query("SHOW max_standby_archive_delay"), "30s");
    let file = standby.data.join("btrlog-promotion.json");
    assert_eq!(fs::read(&file).unwrap(), b"");
    fs::write(&file, "{").unwrap();
    site.promote(&standby, "").wait().exits(1, "btrlog-promotion.json in its data directory is damaged");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn it_can_be_killed_at_any_time_and_run_again_twice_at_once() {
    let seed = setting("BTRLOG_SEED", 1);
    println!("seed {seed}");
    let site = Site::new();
    let (mut primary, mut bridge) = site.protected("0");
    let mut keys = primary.insert(1);
    for round in 1..=2 {
        let standby = site.replica(&round.to_string(), &primary);
        standby.follow("");
        keys.extend(primary.insert(10));
        // Each run lives a little longer than the last, until one gets through.
        let mut life = Duration::from_millis((seed * 7 + round * 5) % 20);
        while standby.query("SELECT pg_is_in_recovery()") == "t" {
            let run = site.promote(&standby, "");
            std::thread::sleep(life);
            drop(run);
            life += life / 8 + Duration::from_millis(10);
        }
        let timelines = [(); 2].map(|()| site.promote(&standby, "")).map(|run| run.wait().json()["timeline"].clone());
        assert_eq!(timelines, [round + 1; 2]);
        eventually("its settings are back", || settings(&standby).lines().next() == Some("30000"));
        assert!(!settings(&standby).contains("btrlog"));
        bridge.wait().exits(5, "");
        (bridge, primary) = (site.bridge(&standby), standby);
        keys.extend(primary.insert(1));
        assert_has(&primary, &keys);
    }
}
