//! Servers that look like the log's own, and are not.

use rustix::process::Signal;

use crate::harness::postgres::{Postgres, Site, append};
use crate::harness::process::eventually;

fn switch(server: &Postgres) {
    server.query("SELECT pg_switch_wal()");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_server_that_was_rolled_back_is_refused_although_its_last_segments_end_alike() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    server.set("autovacuum", "off");
    server.shut_down();
    bridge.stop(Signal::TERM).ok();
    site.copy("one", "snapshot");
    let server = site.start("one");
    let bridge = site.bridge(&server);
    // Both sides write records of the same sizes at the same places.
    let write = |server: &Postgres, text: &str| {
        server.alone(&format!("SELECT pg_logical_emit_message(true, '', '{text}')"));
        switch(server);
    };
    write(&server, "ours");
    let is_flushed = "SELECT restart_lsn >= pg_current_wal_lsn() FROM pg_replication_slots";
    eventually("the log has it", || server.query(is_flushed) == "t");
    bridge.stop(Signal::TERM).ok();

    let snapshot = site.start("snapshot");
    write(&snapshot, "mine");
    site.spawn("pg stream db", &snapshot).wait().exits(4, "diverged");
    assert_eq!(site.bridge(&server).stop(Signal::TERM).code, Some(0));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn only_a_server_that_forks_where_the_restore_does_may_take_its_timeline() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    server.shut_down();
    bridge.stop(Signal::TERM).ok();
    site.copy("one", "standby");
    std::fs::write(site.path("standby/standby.signal"), "").unwrap();
    append(&site.path("standby/postgresql.conf"), "wal_keep_size = 64MB\n");
    let server = site.start("one");
    let bridge = site.bridge(&server);
    let (keys, time) = (server.insert(2), server.query("SELECT now()"));
    server.insert(2);
    drop(server);
    bridge.stop(Signal::TERM).ok();

    site.restore("two", &["--target-time", &time]).ok();
    let standby = site.start("standby");
    standby.query("SELECT pg_promote()");
    site.spawn("pg stream db", &standby).wait().exits(4, "lacks WAL that the log has");
    let restored = site.start("two");
    let _bridge = site.bridge(&restored);
    assert_eq!(restored.keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_server_that_is_restored_to_before_an_earlier_fork_is_admitted() {
    let site = Site::new();
    let (server, _bridge) = site.protected("one");
    let (keys, position) = (server.insert(2), server.query("SELECT pg_current_wal_insert_lsn()"));
    server.churn(3);
    let two = site.restored("two", &["--take-over"]);
    let _bridge = site.bridge(&two);
    two.insert(1);
    let three = site.restored("three", &["--take-over", "--target-lsn", &position]);
    let _bridge = site.bridge(&three);
    let keys = &keys | &three.insert(1);
    assert_eq!(site.restored("copy", &["--copy"]).keys(), keys);
}
