//! Hot standbys that the log feeds.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::postgres::{Postgres, Site, hand_over, program};
use crate::harness::process::{Process, eventually};

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn it_follows_the_log_across_timelines_and_is_never_ahead() {
    let site = Site::new();
    let (primary, bridge) = site.protected("one");
    let mut keys = primary.insert(5);
    let sender = site.sender("");
    let standby = site.standby("standby", &sender);
    // More than the sender holds of one record.
    primary.churn(6);
    keys.extend(primary.insert(5));
    standby.await_keys(&keys);
    assert_eq!(primary.query("SELECT application_name FROM pg_stat_replication WHERE state = 'streaming'"), "btrlog");
    assert_eq!(
        standby.query("SELECT ssl FROM (SELECT conninfo ~ 'sslmode=require' ssl FROM pg_stat_wal_receiver) it"),
        "t"
    );

    let address = sender.address;
    sender.process.stop(Signal::TERM).quiet();
    let _sender = site.sender_at(address, "");
    standby.reload();

    // This commit is on the primary's disk, and so would be on an ordinary replica's.
    bridge.stop(Signal::TERM).ok();
    primary.alone("INSERT INTO keys DEFAULT VALUES");
    drop(primary);
    // The first restore's timeline is never used.
    site.restore("unused", &[]).ok();
    let restored = site.restored("two", &[]);
    let _bridge = site.bridge(&restored);
    keys.extend(restored.insert(5));
    standby.await_keys(&keys);
    assert_eq!(standby.keys(), keys);
    assert_eq!(standby.query("SELECT received_tli FROM pg_stat_wal_receiver"), "3");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn it_gets_no_part_of_a_record_that_the_next_timeline_may_drop() {
    let site = Site::new();
    site.cluster.run("create db --mode bucket --puts-per-second 5 --segment-size 1MiB").ok();
    let (primary, bridge) = site.protected("one");
    let sender = site.sender("");
    let [promoted, other] = ["two", "three"].map(|name| site.standby(name, &sender));
    let keys = primary.insert(2);
    let end = || site.cluster.json("pg info db")["timelines"][0]["end"].as_str().unwrap().to_owned();
    let is_beyond = |server: &Postgres, position: &str| {
        server.query(&format!("SELECT '{}'::pg_lsn - {position} > 2 << 20", end())) == "t"
    };
    let before = format!("'{}'", end());
    let _session =
        Process::spawn(primary.psql().args(["-c", "SELECT pg_logical_emit_message(true, '', repeat('y', 80000000))"]));
    eventually("a part is in the log", || is_beyond(&other, &before));
    drop((bridge, primary));

    assert_eq!(site.promote(&promoted, "").wait().json()["timeline"], 2);
    assert!(is_beyond(&other, "pg_last_wal_receive_lsn()"), "it has got a part, or the log all of the record");
    let _bridge = site.bridge(&promoted);
    other.await_keys(&(&keys | &promoted.insert(2)));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn retention_keeps_what_a_stopped_standby_needs() {
    let site = Site::new();
    site.cluster.run("create db --segment-size 1MiB").ok();
    let (primary, _bridge) = site.protected("one");
    let sender = site.sender("");
    let address = sender.address.to_string();
    let standbys = || site.cluster.json("pg info db")["standbys"].as_array().unwrap().clone();
    let move_on = || {
        primary.churn(4);
        let keys = primary.insert(2);
        site.back_up(&primary, "--keep 1");
        keys
    };
    // One has never run, and its backup goes.
    site.restore("standby", &["--standby", "--sender", &address]).ok();
    site.restore("abandoned", &["--standby", "--sender", &address]).ok();
    let keys = move_on();
    let standby = site.start("standby");
    standby.await_keys(&keys);
    let has_reported = |it: &serde_json::Value| it["consumer"].as_str().unwrap().contains('@');
    let (running, abandoned) =
        (|| standbys().into_iter().find(has_reported), || standbys().into_iter().find(|it| !has_reported(it)));
    eventually("its position has moved", || {
        standbys().len() == 2 && running().is_some_and(|it| it["position"] != abandoned().unwrap()["position"])
    });
    standby.shut_down();
    site.cluster.run(&format!("consumer remove db {}", abandoned().unwrap()["consumer"].as_str().unwrap())).ok();

    let first_lsn = || site.cluster.json("info db")["first_lsn"].as_u64().unwrap();
    let before = first_lsn();
    let keys = [move_on(), move_on()].into_iter().flatten().collect();
    assert!(first_lsn() > before, "nothing was trimmed");
    site.start("standby").await_keys(&keys);
    let abandoned = site.launch("abandoned");
    eventually("it is told why", || abandoned.process().stderr().contains("it does not keep the WAL at"));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn the_sender_lets_in_only_those_who_know_the_password() {
    let site = Site::new();
    let (primary, _bridge) = site.protected("one");
    let [certificate, key, password, archive] = ["tls.crt", "tls.key", "password", "wal"].map(|name| site.path(name));
    let address = crate::harness::cluster::private_address(0);
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=sender -addext".split(' '));
    openssl.arg(format!("subjectAltName=IP:{}", address.ip())).arg("-out").arg(&certificate).arg("-keyout").arg(&key);
    Process::spawn(&mut openssl).wait().ok();
    // As an editor on Windows saves it.
    fs::write(&password, "\u{feff}it's é\r\n").unwrap();
    let options = format!(
        "--password-file {} --tls-cert {} --tls-key {}",
        password.display(),
        certificate.display(),
        key.display()
    );
    site.cluster.run(&format!("pg send db {options}")).exits(2, "chmod 600");
    fs::set_permissions(&password, fs::Permissions::from_mode(0o600)).unwrap();
    let sender = site.sender_at(address, &options);
    site.cluster.run(&format!("pg send db --listen {address}")).exits(4, "give another --listen");

    // Connections that say nothing keep nobody out, and nonsense gets an error.
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    let (mut browser, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    browser.read_to_end(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("the greeting is wrong"));

    let place = format!("host={} port={} user=anybody", address.ip(), address.port());
    let ask = |options: &str, password: &str, command: &str| {
        let mut psql = program("psql");
        Process::spawn(psql.env("PGPASSWORD", password).args(["-XAtw", &format!("{place} {options}"), "-c", command]))
            .wait()
    };
    let verified = format!("sslmode=verify-full channel_binding=require sslrootcert={}", certificate.display());
    let system = primary.query("SELECT system_identifier FROM pg_control_system()");
    for tls in [&*verified, "sslmode=disable"] {
        let options = format!("replication=true {tls}");
        assert!(ask(&options, "it's é", "IDENTIFY_SYSTEM").ok().starts_with(&format!("{system}|1|0/")));
        ask(&options, "wrong", "IDENTIFY_SYSTEM").exits(2, "the password is wrong");
    }
    ask("", "it's é", "SELECT 1").exits(2, "this is no database");
    ask("replication=true", "it's é", "BASE_BACKUP").exits(2, "BASE_BACKUP is refused");

    // Another client of the protocol gets the very bytes that the primary has.
    fs::create_dir(&archive).unwrap();
    hand_over(&archive);
    primary.set("wal_keep_size", "64MB");
    let mut receiver = program("pg_receivewal");
    let _receiver = Process::spawn(receiver.env("PGPASSWORD", "it's é").args(["-nd", &place, "-D"]).arg(&archive));
    assert_eq!(sender.process.json_line()["standby"], "pg_receivewal");
    let name = primary.query("SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    primary.churn(2);
    eventually("it has the segment", || archive.join(&name).exists());
    assert!(fs::read(archive.join(&name)).unwrap() == fs::read(primary.data.join("pg_wal").join(name)).unwrap());
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_standby_fetches_only_whole_segments_and_outlasts_a_failure() {
    let site = Site::new();
    let (primary, _bridge) = site.protected("one");
    let last = || primary.query("SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    let (whole, within) = (last(), primary.query("SELECT pg_current_wal_insert_lsn()"));
    primary.churn(1);
    let [whole, unfinished] = [whole, last()].map(|name| format!("pg fetch-wal db {name} segment"));
    site.cluster.run(&unfinished).ok();
    fs::write(site.cluster.directory.path().join("standby.signal"), "").unwrap();
    site.cluster.run(&whole).ok();
    site.cluster.run(&unfinished).exits(1, "");
    site.cluster.run(&format!("{whole} --key missing")).exits(1, "missing");

    // Nor does it get what a restore has gone back on.
    let restored = site.restored("two", &["--take-over", "--target-lsn", &within]);
    let _bridge = site.bridge(&restored);
    site.cluster.run(&whole).exits(1, "");
}

#[test]
fn mistakes_are_refused_before_anything_is_done() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("pg send db").exits(3, "");
    cluster.run("create db").ok();
    for command in
        ["send db", "restore db --standby --pgdata data", "promote db --source port=1", "check db --source port=1"]
    {
        cluster.run(&format!("pg {command}")).exits(3, "holds no PostgreSQL server");
    }
    for options in ["--copy", "--target-lsn 0/1", "--sender nowhere", "--sender a,b:1"] {
        cluster.run(&format!("pg restore db --standby --pgdata data {options}")).exits(2, "");
    }
    assert!(!cluster.directory.path().join("data").exists());
    assert!(cluster.run("pg send --help").ok().contains("[default: 127.0.0.1:5445]"));
}
