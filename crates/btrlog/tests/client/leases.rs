//! Leases and standbys through the public API. The simulator has the faults; the command line's tests kill processes.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use btrlog::{ClientOptions, ErrorKind, LogOptions, Mode, WriterOptions};

use crate::cases::Case;
use crate::cluster::{Cluster, OneLog, eventually};

/// No test waits for such a lease to run out, and no slow machine lets it.
const LONG: Option<Duration> = Some(Duration::from_secs(3600));
const SHORT: Option<Duration> = Some(Duration::from_millis(300));

fn named(name: &str, lease: Option<Duration>) -> WriterOptions {
    WriterOptions::default().name(name).lease(lease)
}

macro_rules! in_both_modes {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn quorum() {
                crate::cases::run(btrlog::Mode::Quorum, super::$case);
            }

            #[test]
            fn bucket() {
                crate::cases::run(btrlog::Mode::Bucket, super::$case);
            }
        }
    )*};
}

in_both_modes!(
    info_shows_the_holder,
    a_takeover_returns_only_once_the_old_lease_is_over,
    standbys_take_turns_as_holders_close,
    a_dropped_writer_gives_its_log_up_though_its_client_renews,
    a_takeover_of_one_log_leaves_the_clients_others_alone,
    a_conditional_takeover_spares_a_later_writer,
    a_standby_that_gives_up_leaves_nothing_behind,
    a_queued_writer_that_gives_up_at_any_moment_leaves_the_log_free,
);

fn info_shows_the_holder(Case { cluster, log, .. }: Case) {
    let writer = log.open_with(&named("db \"1\"", LONG).address("10.0.0.1:5432")).unwrap();
    assert!(writer.has_lease());
    let holder = cluster.log().info().unwrap().holder.unwrap();
    assert_eq!((&*holder.name, holder.address.as_deref(), holder.lease), ("db \"1\"", Some("10.0.0.1:5432"), LONG));
    assert!(holder.silence.is_some());
    let refusal = cluster.log().open().unwrap_err();
    assert!(refusal.to_string().contains(r#"another writer ("db \"1\"")"#), "{refusal}");

    writer.close().unwrap();
    assert!(!writer.has_lease());
    assert_eq!(writer.lost().kind(), ErrorKind::Fenced);
    assert_eq!(log.info().unwrap().holder, None);

    let plain = log.open().unwrap();
    let holder = log.info().unwrap().holder.unwrap();
    assert!(holder.name.ends_with(&format!(":{}", std::process::id())), "{holder:?}");
    assert_eq!((holder.lease, holder.silence, plain.has_lease()), (None, None, false));
    assert_eq!(plain.lost().kind(), ErrorKind::Invalid);
}

fn a_takeover_returns_only_once_the_old_lease_is_over(Case { cluster, log, options }: Case) {
    let old = log.open_with(&named("old", SHORT)).unwrap();
    old.sync(old.append(b"first").unwrap()).unwrap();
    let new = cluster.log().take_over().unwrap();
    assert!(!old.has_lease());
    assert_eq!(old.confirm().unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(old.lost().kind(), ErrorKind::Fenced);
    assert_eq!(new.next_lsn(), 2);

    let fenced = log.take_over_with(&named("fenced", SHORT)).unwrap();
    cluster.log().fence().unwrap();
    assert!(!fenced.has_lease());
    assert_eq!(fenced.lost().kind(), ErrorKind::Fenced);

    let deleted = log.open_with(&named("deleted", SHORT)).unwrap();
    cluster.log().delete().unwrap();
    let _namesake = cluster.create(options).open().unwrap();
    assert!(!deleted.has_lease());
}

fn standbys_take_turns_as_holders_close(Case { cluster, log, .. }: Case) {
    let mut holder = log.open().unwrap();
    let (winners, won) = mpsc::channel();
    for index in 0..3 {
        let (log, winners) = (cluster.log(), winners.clone());
        thread::spawn(move || winners.send(log.stand_by(&named(&format!("standby {index}"), LONG)).unwrap()).unwrap());
    }
    for turn in 1..=3 {
        holder.sync(holder.append(b"turn").unwrap()).unwrap();
        assert!(won.try_recv().is_err());
        holder.close().unwrap();
        holder = won.recv().unwrap();
        assert_eq!(holder.next_lsn(), turn + 1);
    }
    assert_eq!(log.info().unwrap().epoch, 4);
}

fn a_dropped_writer_gives_its_log_up_though_its_client_renews(Case { cluster, options, .. }: Case) {
    let client = cluster.client();
    let kept = client.create("other", options).unwrap().open_with(&named("kept", LONG)).unwrap();
    let dropped = client.log("log").unwrap().open_with(&named("dropped", LONG)).unwrap();
    dropped.sync(dropped.append(b"first").unwrap()).unwrap();
    drop(dropped);
    assert_eq!(cluster.log().stand_by(&named("standby", LONG)).unwrap().next_lsn(), 2);
    assert!(kept.has_lease());
}

fn a_takeover_of_one_log_leaves_the_clients_others_alone(Case { cluster, options, .. }: Case) {
    let client = cluster.client();
    let taken = client.log("log").unwrap().open_with(&named("taken", SHORT)).unwrap();
    let other = client.create("other", options).unwrap();
    let kept = other.open_with(&named("kept", SHORT)).unwrap();
    let _new = cluster.log().take_over().unwrap();
    assert_eq!(taken.lost().kind(), ErrorKind::Fenced);
    eventually("the other log's lease is renewed", || kept.has_lease());
    assert!(kept.lost_timeout(Duration::ZERO).is_none());
    assert_eq!(other.info().unwrap().epoch, 1);
}

fn a_conditional_takeover_spares_a_later_writer(Case { cluster, log, .. }: Case) {
    let _dead = log.open().unwrap();
    let seen = named("rival", None).if_epoch(log.info().unwrap().epoch);
    let winner = cluster.log().take_over_with(&seen).unwrap();
    assert_eq!(cluster.log().take_over_with(&seen).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(cluster.log().stand_by(&seen).unwrap_err().kind(), ErrorKind::Conflict);
    winner.sync(winner.append(b"undisturbed").unwrap()).unwrap();
    assert_eq!(log.info().unwrap().epoch, 2);
}

fn a_standby_that_gives_up_leaves_nothing_behind(Case { cluster, log, .. }: Case) {
    let holder = log.take_over_in_term(5).unwrap();
    let rival = cluster.log();
    assert_eq!(rival.stand_by(&named("late", LONG).term(4)).unwrap_err().kind(), ErrorKind::Fenced);
    let mut turns = 0..5;
    assert!(rival.stand_by_while(&named("rival", LONG).term(5), || turns.next().is_some()).unwrap().is_none());
    holder.close().unwrap();
    let next = log.open_with(&named("next", None).term(5)).unwrap();
    next.sync(next.append(b"undisturbed").unwrap()).unwrap();
    assert_eq!(log.info().unwrap().epoch, 2);
}

fn a_queued_writer_that_gives_up_at_any_moment_leaves_the_log_free(Case { cluster, log, .. }: Case) {
    for micros in (0..20).map(|step| step * 1000) {
        let mut is_first = true;
        // The standby begins with the first answer, and goes on in the background until the second.
        let goes_on = || {
            thread::sleep(Duration::from_micros(if is_first { 0 } else { micros }));
            std::mem::take(&mut is_first)
        };
        if let Some(writer) = cluster.log().stand_by_while(&named("queued", None), goes_on).unwrap() {
            writer.close().unwrap();
        }
        assert!(!log.info().unwrap().open, "after {micros} µs");
    }
}

#[test]
fn a_standby_takes_over_from_a_client_that_is_gone() {
    for (nodes, mode) in [(3, Mode::Quorum), (0, Mode::Bucket)] {
        let cluster = Cluster::with_nodes(nodes).unwrap();
        let gone = cluster.create(LogOptions::default().mode(mode)).open_with(&named("gone", SHORT)).unwrap();
        gone.sync(gone.append(b"first").unwrap()).unwrap();
        // The client goes with its last handle, before it can give the log up.
        drop(gone);
        assert_eq!(cluster.log().stand_by(&named("standby", SHORT)).unwrap().next_lsn(), 2);
    }
}

#[test]
fn without_its_nodes_a_writer_loses_its_lease_and_asks_the_store() {
    let mut cluster = Cluster::start().unwrap();
    let writer = cluster.create(LogOptions::default()).open_with(&named("writer", SHORT)).unwrap();
    (0..2).for_each(|index| cluster.stop_node(index));
    eventually("the lease has lapsed", || !writer.has_lease());
    writer.confirm().unwrap();
    cluster.start_node(0).unwrap();
    eventually("the lease holds again", || writer.has_lease());
}

#[test]
fn writers_in_turn_use_one_document_for_their_leases() {
    let cluster = Cluster::with_nodes(0).unwrap();
    cluster.create(LogOptions::default());
    for _ in 0..5 {
        cluster.log().open_with(&WriterOptions::default()).unwrap().close().unwrap();
    }
    let documents = std::fs::read_dir(format!("{}/logs/log@lease", cluster.store())).unwrap();
    assert_eq!(documents.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), [".0.doc"]);
    assert_eq!(cluster.client().list("").unwrap(), ["log"]);
}

#[test]
fn bad_options_are_refused_before_anything_happens() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let client = cluster.client_with(ClientOptions::default());
    let log = client.create("log", LogOptions::default()).unwrap();
    let default = WriterOptions::default;
    for options in [
        default().lease(Some(Duration::from_millis(99))),
        default().lease(Some(Duration::MAX)),
        default().name(""),
        default().name("two\nlines"),
        default().address("a".repeat(256)),
    ] {
        assert_eq!(log.stand_by(&options).unwrap_err().kind(), ErrorKind::Invalid, "{options:?}");
    }
    assert_eq!(log.info().unwrap().epoch, 0);

    let chain = client.create("chain", LogOptions::default().mode(Mode::Chain)).unwrap();
    assert_eq!(chain.open_with(&default()).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(chain.stand_by(&default().lease(None)).unwrap_err().kind(), ErrorKind::Invalid);
}
