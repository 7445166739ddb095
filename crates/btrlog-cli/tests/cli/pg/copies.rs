//! A copy touches nothing of production's, and tablespaces that are newer than the backup can be restored.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::files;
use crate::harness::postgres::{Postgres, Site, append, hand_over};
use crate::harness::process::eventually;

fn add_tablespace(site: &Site, server: &Postgres, name: &str) -> PathBuf {
    let path = site.path(name);
    fs::create_dir_all(&path).unwrap();
    hand_over(&path);
    server.query(&format!("CREATE TABLESPACE {name} LOCATION '{}'", path.display()));
    path
}

fn contents(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    files::find(folder, "").into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_copy_writes_only_inside_its_own_directory() {
    let site = Site::new();
    let server = site.create("one");
    let outside = site.path("outside");
    fs::create_dir(&outside).unwrap();
    hand_over(&outside);
    let (data, outside_name) = (server.data.display().to_string(), outside.display());
    server.shut_down();
    let settings = format!(
        "data_directory = '{data}'\nexternal_pid_file = '{outside_name}/pid'\nlog_directory = '{outside_name}'\n\
         archive_mode = on\narchive_command = 'touch {outside_name}/%f'\n"
    );
    fs::write(site.path("one/more.conf"), settings).unwrap();
    append(&site.path("one/postgresql.conf"), "include 'more.conf'\n");
    let server = site.start("one");
    let _bridge = site.bridge(&server);
    let (older, unused) = (add_tablespace(&site, &server, "older"), add_tablespace(&site, &server, "unused"));
    site.back_up(&server, "");
    server.query("DROP TABLESPACE unused");
    let newer = add_tablespace(&site, &server, "newer");
    server.query("ALTER TABLE keys SET TABLESPACE newer");
    let (keys, time) = (server.insert(5), server.query("SELECT now()"));
    server.query("UPDATE keys SET key = gen_random_uuid()");
    server.shut_down();

    let watched = [&older, &unused, &newer, &outside, &site.path("one")].map(PathBuf::clone);
    let before = watched.clone().map(|folder| contents(&folder));
    let copy = site.restored("copy", &["--copy", "--target-time", &time]);
    assert_eq!(copy.keys(), keys);
    assert_eq!(copy.query("SHOW log_directory"), "log");
    copy.query("CREATE TABLE t TABLESPACE older AS SELECT pg_switch_wal()");
    assert!(before == watched.clone().map(|folder| contents(&folder)));
    copy.shut_down();
    assert!(before == watched.map(|folder| contents(&folder)));
    assert_eq!(site.start("copy").keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_copy_does_not_subscribe_but_a_successor_does() {
    let site = Site::new();
    let upstream = site.create("upstream");
    upstream.set("synchronous_standby_names", "");
    upstream.set("wal_level", "logical");
    upstream.shut_down();
    let upstream = site.start("upstream");
    upstream.query("CREATE PUBLICATION p FOR TABLE keys");
    let (server, bridge) = site.protected("one");
    let source = format!("postgresql://postgres@{}/postgres", upstream.address);
    server.query(&format!("CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION p WITH (copy_data = false)"));
    server.shut_down();
    drop(bridge);
    let keys = upstream.insert(3);

    let copy = site.restored("copy", &["--copy"]);
    assert_eq!(copy.query("SELECT count(*) FROM pg_stat_activity WHERE backend_type LIKE 'logical%'"), "0");
    let successor = site.restored("two", &["--take-over"]);
    let _bridge = site.bridge(&successor);
    eventually("it has caught up", || successor.keys() == keys);
    assert!(copy.keys().is_empty());
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_new_tablespace_is_restored_in_place_or_elsewhere() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    // The same directory serves two in turn.
    add_tablespace(&site, &server, "a");
    server.query("DROP TABLESPACE a");
    let space = add_tablespace(&site, &server, "a");
    server.query("ALTER TABLE keys SET TABLESPACE a");
    let mut keys = server.insert(5);
    site.restore("two", &["--take-over"]).exits(4, "--tablespace");
    keys.extend(server.insert(1));
    drop((server, bridge));
    fs::remove_dir_all(&space).unwrap();
    let location = "SELECT pg_tablespace_location(max(oid)) FROM pg_tablespace";

    let server = site.restored("two", &["--take-over"]);
    let bridge = site.bridge(&server);
    assert_eq!((server.keys(), server.query(location).into()), (keys.clone(), space.clone()));
    let last = add_tablespace(&site, &server, "b");
    drop((server, bridge));

    let moves =
        [(&space, "moved a"), (&last, "moved b")].map(|(old, new)| format!("--tablespace={}={new}", old.display()));
    let server = site.restored("three", &["--take-over", &moves[0], &moves[1]]);
    let _bridge = site.bridge(&server);
    keys.extend(server.insert(5));
    assert_eq!((server.keys(), server.query(location).into()), (keys, site.path("moved b")));
    assert!(!server.data.join("btrlog.patches").exists());
    site.cluster.run("verify db").ok();

    // The backup's view is that the first one still has this place.
    fs::remove_dir_all(&space).unwrap();
    fs::create_dir(&space).unwrap();
    hand_over(&space);
    server.query(&format!("CREATE TABLESPACE c LOCATION '{}'", space.display()));
    server.query("CREATE DATABASE app TABLESPACE a");
    server.query("ALTER DATABASE app SET TABLESPACE c");
    site.restored("copy", &["--copy"]).query("CREATE DATABASE proof TEMPLATE app");
}
