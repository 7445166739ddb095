//! Backups that share chunks, backups of standbys, pins, and fetching WAL ahead.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::files;
use crate::harness::postgres::{Postgres, Site, append, hand_over, program};
use crate::harness::process::{Process, eventually};
use crate::pg::drill::objects;

const FILL: &str = "CREATE TABLE filler AS SELECT n, sha512(n::text::bytea) FROM generate_series(1, 60000) n";

/// Restores, and has `pg_verifybackup` check the files and the WAL.
#[track_caller]
fn verified(site: &Site, name: &str, options: &[&str]) {
    site.restore(name, options).ok();
    Process::spawn(program("pg_verifybackup").arg(site.path(name))).wait().ok();
}

fn uploaded(backup: &Value) -> u64 {
    backup["uploaded_bytes"].as_u64().unwrap()
}

fn add_tablespace(site: &Site, server: &Postgres, name: &str) -> String {
    let path = site.path(name);
    fs::create_dir(&path).unwrap();
    hand_over(&path);
    server.query(&format!("CREATE TABLESPACE {name} LOCATION '{}'", path.display()));
    format!("--tablespace={}=moved \"{name}\"", path.display())
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_backup_uploads_what_has_changed_or_is_damaged_and_restores_by_itself() {
    let site = Site::new();
    let server = site.create("one");
    // So that a restore adds a line to this file.
    append(&site.path("one/postgresql.conf"), "include_if_exists '/nowhere.conf'\n");
    let _bridge = site.bridge(&server);
    let older = add_tablespace(&site, &server, "older");
    server.query("ALTER TABLE keys SET TABLESPACE older");
    server.query(FILL);
    server.query("VACUUM ANALYZE");
    let full = uploaded(&site.back_up(&server, ""));
    let mut keys = server.insert(5);
    let second = site.back_up(&server, "--keep 1");
    assert!(uploaded(&second) < full / 10, "{second} after {full}");
    assert_eq!(site.cluster.json("pg info db")["backups"], Value::from([second]));
    let newer = add_tablespace(&site, &server, "newer");
    keys.extend(server.insert(5));
    verified(&site, "copy", &["--copy"]);
    assert_eq!(site.start("copy").keys(), keys);

    assert!(uploaded(&site.back_up(&server, "--full")) > full * 9 / 10);
    let pack = objects(&site, "/pack-").pop().unwrap();
    files::flip(&pack, pack.metadata().unwrap().len() - 20, 1);
    site.cluster.run("verify db").exits(8, "The next `btrlog pg backup` does without it");
    assert!(uploaded(&site.back_up(&server, "")) > full * 9 / 10);
    assert_eq!(site.cluster.json("pg prune db --keep 1")["pinned"], 2);
    assert_eq!(site.cluster.json("pg prune db --keep 1 --force")["removed"], 2);
    site.cluster.run("verify db").ok();
    verified(&site, "two", &["--take-over", &older, &newer]);
    assert_eq!(site.start("two").keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_standby_gives_backups_also_across_a_change_of_timeline() {
    let site = Site::new();
    let primary = site.create("one");
    let _bridge = site.bridge(&primary);
    let replica = site.replica("replica", &primary);
    let mut keys = primary.insert(5);
    replica.await_keys(&keys);
    let back_up = |servers: &[&Postgres], role: &str| {
        let hosts: Vec<_> = servers.iter().map(|server| server.address.to_string()).collect();
        let source = format!("postgresql://bridge@{}?target_session_attrs={role}", hosts.join(","));
        Process::spawn(&mut site.command("pg backup db --json", &source)).wait()
    };
    back_up(&[&primary], "standby").exits(6, "it is no standby");
    back_up(&[&replica], "primary").exits(6, "it is a standby");
    assert_eq!(back_up(&[&primary, &replica], "prefer-standby").json()["from_standby"], true);

    // That backup makes two standbys which the log feeds. One is promoted, and the other gives a backup in turn.
    let sender = site.sender("");
    verified(&site, "fed", &["--standby", "--sender", &sender.address.to_string()]);
    let (fed, heir) = (site.start("fed"), site.standby("heir", &sender));
    // The pages that this leaves dirty keep the first checkpoint after the promotion busy for a minute.
    primary.query(FILL);
    site.promote(&heir, "").wait().ok();
    let _bridge = site.bridge(&heir);
    back_up(&[&replica], "any").exits(5, "let it follow the new primary");
    keys.extend(heir.insert(5));
    fed.await_keys(&keys);
    let spanning = site.back_up(&fed, "--keep 1");
    assert_eq!(spanning["timeline"], 2);
    assert_eq!(back_up(&[&fed, &heir], "any").json()["from_standby"], false);
    keys.extend(heir.insert(5));
    site.cluster.run("verify db").ok();

    verified(&site, "two", &["--take-over", "--backup", spanning["backup"].as_str().unwrap()]);
    assert_eq!(fs::read_to_string(site.path("two/backup_manifest")).unwrap().matches("\"Timeline\"").count(), 2);
    let last = site.start("two");
    assert_eq!((last.query("SHOW primary_conninfo"), last.keys()), (String::new(), keys));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn retention_goes_by_time_and_spares_a_backup_in_progress() {
    let site = Site::new();
    let (server, _bridge) = site.protected("one");
    let (keys, time) = (server.insert(5), server.query("SELECT now()"));
    // At this rate it would take minutes.
    let slow = site.spawn("pg backup db --max-rate 32KiB/s", &server);
    let throttled = "SELECT count(*) FROM pg_stat_activity WHERE wait_event ILIKE 'BaseBackupThrottle'";
    eventually("the server holds back", || server.query(throttled) == "1");
    server.insert(1);
    site.back_up(&server, "--keep-for 1h");
    let pruned = site.cluster.json("pg prune db --keep 1");
    assert_eq!([&pruned["removed"], &pruned["pinned"]], [0, 1]);
    slow.stop(Signal::KILL).ends_by(Signal::KILL);
    assert!(site.cluster.run("pg info db").ok().contains("which has not finished"));
    assert_eq!(site.cluster.json("pg prune db --keep-for 1h --keep 1 --force")["removed"], 0);
    assert_eq!(site.restored("copy", &["--copy", "--target-time", &time]).keys(), keys);
    assert_eq!(site.cluster.json("pg prune db --keep-for 1ms --force")["removed"], 1);

    // A spread checkpoint has next to nothing to write here.
    server.set("log_checkpoints", "on");
    server.query("CHECKPOINT");
    site.back_up(&server, "--checkpoint spread");
    eventually("it was spread", || server.process().stderr().contains("checkpoint starting: force wait"));
    for (option, message) in [
        ("--max-rate 100", "needs a unit"),
        ("--max-rate 2GiB", "32KiB to 1GiB"),
        ("--keep-for 7", "needs a unit"),
        ("--keep-for 3m", "min or months"),
        ("--checkpoint now", "spread"),
    ] {
        site.spawn(&format!("pg backup db {option}"), &server).wait().exits(2, message);
    }
    site.cluster.run("pg prune db").exits(2, "--keep-for");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn wal_is_fetched_ahead_within_a_bound_and_nothing_stays_behind() {
    let site = Site::new();
    let (server, _bridge) = site.protected("one");
    let first = server.query("SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    server.churn(8);
    let keys = server.insert(5);
    let until = site.restore("two", &["--take-over"]).json()["wal_end"].as_str().unwrap().to_owned();

    let name = |step: u32| format!("{}{:08X}", &first[..16], u32::from_str_radix(&first[16..], 16).unwrap() + step);
    let fetch = |name: &str, options: &str| site.cluster.run(&format!("pg fetch-wal db {name} out {options}"));
    let bounds = format!("--until {until} --new-timeline 2 --ahead 3MiB");
    let (out, ahead) = (site.cluster.directory.path().join("out"), site.cluster.directory.path().join("btrlog.ahead"));
    let await_ahead = |step: u32| {
        eventually("three segments wait", || ahead.join(name(step + 3)).exists());
        let size: u64 = files::find(&ahead, "").iter().map(|path| path.metadata().unwrap().len()).sum();
        assert_eq!(size, 3 << 20);
    };
    fetch(&name(0), &bounds).ok();
    await_ahead(0);
    // What waits needs no store.
    fetch(&name(1), &format!("{bounds} --store nowhere")).ok();
    let early = fs::read(&out).unwrap();
    fetch(&name(1), "").ok();
    assert!(early == fs::read(&out).unwrap());
    await_ahead(1);
    fetch(&name(20), &bounds).exits(1, "");
    (2..=8).for_each(|step| _ = fetch(&name(step), &bounds).ok());
    assert!(!ahead.exists());

    // A restore that has been replaced learns of it before its server opens.
    fetch(&name(0), &bounds).ok();
    await_ahead(0);
    site.restore("three", &[]).ok();
    fetch("00000002.history", &bounds).exits(205, "another restore has replaced this one");
    assert!(!ahead.exists());
    let server = site.start("three");
    assert!(server.keys() == keys && !server.data.join("pg_wal/btrlog.ahead").exists());
}
