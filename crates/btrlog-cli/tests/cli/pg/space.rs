//! What the bridge's WAL takes in the log, and what keeps it there.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use btrlog::blocking::Client;
use rustix::process::Signal;

use crate::harness::files;
use crate::harness::postgres::{Postgres, Site, append, program};
use crate::harness::process::{Process, eventually};

fn with_usual_segments(site: &Site) -> Postgres {
    site.create("one").shut_down();
    Process::spawn(program("pg_resetwal").arg("--wal-segsize=16").arg(site.path("one"))).wait().ok();
    let settings = "min_wal_size = 32MB\nmax_wal_size = 1GB\nwal_keep_size = 1GB\nautovacuum = off\n";
    append(&site.path("one/postgresql.conf"), settings);
    site.start("one")
}

/// Passes one connection on, with at most 1 MiB a second from the server.
fn slow_link(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut near, far) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        let (mut from, mut to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
        let mut buffer = [0; 1 << 16];
        while let Ok(size @ 1..) = (&far).read(&mut buffer)
            && near.write_all(&buffer[..size]).is_ok()
        {
            thread::sleep(Duration::from_micros(size as u64));
        }
        _ = near.shutdown(Shutdown::Both);
    });
    address
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_bridge_compares_a_switched_segment_over_a_slow_link_and_acknowledges_nothing_by_it() {
    let site = Site::new();
    let server = with_usual_segments(&site);
    let bridge = site.bridge(&server);
    server.insert(1);
    let end = server.query("SELECT pg_switch_wal()");
    let is_logged = format!("SELECT flush_lsn > '{end}'::pg_lsn + 15000000 FROM pg_stat_replication");
    eventually("the log has the padding", || server.query(&is_logged).contains('t'));
    bridge.stop(Signal::TERM).ok();

    let (session, link) = (server.hanging_insert(), slow_link(server.address));
    let source = format!("host={} port={} user=bridge sslmode=disable", link.ip(), link.port());
    let bridge = Process::spawn(&mut site.command("pg stream db --json", &source));
    let has_replied = "SELECT reply_time IS NOT NULL AND flush_lsn IS NULL FROM pg_stat_replication";
    eventually("it is comparing", || server.query(has_replied) == "t");
    assert_eq!(server.query("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), "1");
    assert_eq!(bridge.json_line()["event"], "streaming");
    session.wait().ok();
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn switched_segments_take_little_room_and_come_back_exactly() {
    let site = Site::new();
    site.cluster.run("create db --compression none").ok();
    let server = with_usual_segments(&site);
    let bridge = site.bridge(&server);
    site.back_up(&server, "");
    let mut keys = server.insert(1);

    let log = Client::connect(&site.cluster.store).unwrap().log("db").unwrap();
    let logged = || log.scan(..).map(|record| record.unwrap().data().len()).sum::<usize>();
    let before = logged();
    let mut names = Vec::new();
    for _ in 0..5 {
        names.push(server.query("SELECT pg_walfile_name(pg_switch_wal())"));
        keys.extend(server.insert(1));
    }
    bridge.stop(Signal::TERM).ok();
    let added = logged() - before;
    let stored: u64 = files::find(&site.cluster.store, "/seg/").iter().map(|it| it.metadata().unwrap().len()).sum();
    println!("five segments added {added} bytes to the {before} in the log, and the store has {stored}");
    assert!(added < 256 << 10 && (added as u64..512 << 10).contains(&stored), "{added}, {stored}");

    for name in names {
        site.cluster.run(&format!("pg fetch-wal db {name} fetched")).ok();
        let fetched = fs::read(site.cluster.directory.path().join("fetched")).unwrap();
        assert!(fetched.len() == 16 << 20 && fetched == fs::read(server.data.join("pg_wal").join(&name)).unwrap());
    }
    site.cluster.run("verify db").ok();
    // A new bridge compares the log's last WAL with the server's, and here that ends in zeros.
    let bridge = site.bridge(&server);
    let end = server.query("SELECT pg_switch_wal()");
    let is_logged = format!("SELECT flush_lsn > '{end}'::pg_lsn + 1000000 FROM pg_stat_replication");
    eventually("the log has zeros at its end", || server.query(&is_logged).contains('t'));
    bridge.stop(Signal::TERM).ok();
    let _bridge = site.bridge(&server);
    keys.extend(server.insert(1));
    assert_eq!(site.restored("two", &["--copy"]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn the_logs_retention_takes_nothing_that_a_restore_needs() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    let mut keys = server.insert(2);
    site.back_up(&server, "--keep 1");
    let first_lsn = site.cluster.json("info db")["first_lsn"].clone();
    assert!(first_lsn.as_u64().unwrap() > 1);

    // The next bridge puts back a hold that was released.
    bridge.stop(Signal::TERM).ok();
    site.cluster.run("hold release db pg").ok();
    let bridge = site.bridge(&server);
    keys.extend(server.insert(2));
    bridge.stop(Signal::TERM).ok();

    let log = Client::connect(&site.cluster.store).unwrap().log("db").unwrap();
    log.configure(btrlog::LogOptions::default().retain_age(Some(Duration::from_secs(1)))).unwrap();
    eventually("the records have expired", || log.info().unwrap().blocking_hold.as_deref() == Some("pg"));
    log.tidy().unwrap();
    assert_eq!(first_lsn, log.trim(log.info().unwrap().committed_lsn + 1).unwrap());
    assert_eq!(site.restored("two", &[]).keys(), keys);
}
