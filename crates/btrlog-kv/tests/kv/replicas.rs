//! Replicas and standbys, with a log in mode `bucket`. The `btrlog` command's tests have nodes and real crashes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use btrlog_kv::ErrorKind::{Conflict, Corrupt, Fenced, InUse, Invalid, NotFound, Trimmed, Unavailable};
use btrlog_kv::internal::{OptionsExt, Tuning, verify, while_not_following};
use btrlog_kv::{Db, Durability, Options};

use crate::dice::{Dice, for_seeds};
use crate::model::{self, Map, all, refusal};
use crate::shop::{LEASE, PATIENCE, Setup, catch_up, letters, put};

/// No standby takes this for over, however busy the machine.
const LONG_LEASE: Duration = Duration::from_secs(3600);
const ACCOUNTS: usize = 300;

/// Empties one account into another, so that keys come and go, and their sum stays 0. Some values are large.
fn transfer(db: &Db, dice: &mut Dice) {
    let [(from_table, from), (to_table, to)] =
        [(); 2].map(|()| dice.below(ACCOUNTS)).map(|number| (["even", "odd"][number % 2], format!("{number:03}")));
    // Now and then, a whole range of accounts is emptied.
    let last = if dice.percent(2) { "999" } else { &from };
    let (gift, size) = (dice.within(1..1000) as i64, dice.pick(&[8, 200, 1000, 9000]));
    let value =
        |amount: i64| amount.to_le_bytes().into_iter().chain(std::iter::repeat(1)).take(size).collect::<Vec<_>>();
    db.transact(|transaction| {
        let mut table = transaction.table(from_table)?;
        let moved = sum(&model::collect(table.range(&from[..]..=last))?);
        if last == from { table.delete(&from) } else { table.delete_range(&from[..]..=last) }?;
        let mut table = transaction.table(to_table)?;
        table.put(&to, value(amount(table.get(&to)?.as_ref()) + moved + gift))?;
        transaction.put("bank", value(amount(transaction.get("bank")?.as_ref()) - gift))
    })
    .unwrap();
}

fn amount(value: Option<&Vec<u8>>) -> i64 {
    value.map_or(0, |value| i64::from_le_bytes(*value.first_chunk().unwrap()))
}

fn sum(accounts: &Map) -> i64 {
    accounts.values().map(|value| amount(Some(value))).sum()
}

/// Its commits do not wait for the store, which makes many of them quick.
fn quick_primary(setup: &Setup) -> Db {
    let options = setup.options().lease(LONG_LEASE).durability(Durability::Interval(Duration::from_millis(2)));
    options.tuning(Tuning { snapshot_object_size: 16 << 10, ..Tuning::default() }).open(setup.path("primary")).unwrap()
}

#[test]
fn a_replica_follows_takes_no_writes_and_changes_nothing_in_the_store() {
    let setup = Setup::new();
    let primary = setup.open("primary").unwrap();
    put(&primary, "ab");
    primary.upload_snapshot().unwrap();
    put(&primary, "c");
    let catalog =
        || std::fs::read_dir(setup.path(&setup.attachments("store")).join("kv/.catalog.doc")).unwrap().count();
    let before = (setup.log().info().unwrap().holds, setup.log().info().unwrap().epoch, catalog());

    let replica = setup.replica("replica").unwrap();
    assert_eq!((letters(&replica), replica.position().unwrap(), replica.is_primary()), ("abc".into(), 3, false));
    let view = replica.begin_read().unwrap();
    assert!(!replica.wait_for(4, Duration::ZERO).unwrap());
    primary.put("d", vec![7; 3 << 20]).and_then(|()| primary.delete("a")).unwrap();
    catch_up(&replica, &primary);
    model::assert_holds(&replica, &all(&primary).unwrap());
    assert_eq!(view.range(..).count(), 3);
    drop(view);

    refusal(replica.put("k", "v"), Invalid, "replica");
    refusal(replica.transact(|transaction| transaction.delete("b")), Invalid, "replica");
    refusal(replica.sync(), Invalid, "replica");
    refusal(replica.upload_snapshot(), Invalid, "replica");
    refusal(setup.replica("replica"), InUse, "in use");
    replica.shrink().and_then(|()| replica.close()).unwrap();
    refusal(setup.open("replica"), Fenced, "open_replica");
    assert_eq!((setup.log().info().unwrap().holds, setup.log().info().unwrap().epoch, catalog()), before);
    put(&primary, "e");
    assert_eq!(letters(&setup.replica("replica").unwrap()), "bcde");
}

#[test]
fn only_a_log_that_is_unused_or_has_a_database_has_replicas() {
    let setup = Setup::new();
    refusal(Options::default().open_replica(setup.path("local")), Invalid, "name its log");
    drop(Db::open(setup.path("local")).unwrap());
    refusal(setup.replica("local"), Invalid, "local redo log");
    let early = setup.replica("early").unwrap();
    let writer = setup.log().open().unwrap();
    writer.append(b"stray").and_then(|_| writer.close()).unwrap();
    refusal(setup.replica("late"), NotFound, "no database");
    let error = early.stand_by().unwrap_err();
    assert!(matches!(error.kind(), InUse | Corrupt) && !early.is_primary(), "{error:?}");
    assert_eq!(setup.log().scan(..).count(), 1);
}

#[test]
fn a_position_covers_commits_that_were_not_durable_yet() {
    let setup = Setup::new();
    let primary = setup.options().durability(Durability::Interval(Duration::MAX)).open(setup.path("db")).unwrap();
    let replica = setup.replica("replica").unwrap();
    put(&primary, "abc");
    catch_up(&replica, &primary);
    assert_eq!(letters(&replica), "abc");
}

#[test]
fn a_replica_that_snapshots_keep_overtaking_shows_only_whole_transactions() {
    let (each_commit, interval) = (Durability::EachCommit, Durability::Interval(PATIENCE));
    let mut settings = [(64 << 20, each_commit), (32 << 10, each_commit), (64 << 10, interval)].into_iter().cycle();
    for_seeds(3, |mut dice| {
        let (setup, (history_size, durability)) = (Setup::new(), settings.next().unwrap());
        let primary = quick_primary(&setup);
        // The smallest history cannot hold a reload, and the next can only on the disk.
        let options = setup.options().checkpoint_size(64 << 10);
        let options = options.history_size(history_size).cache_size(1 << 20).durability(durability);
        let replica = options.open_replica(setup.path("replica")).unwrap();
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            let auditor = scope.spawn(|| {
                let mut last = 0;
                while !is_done.load(SeqCst) {
                    match all(&replica) {
                        Ok(accounts) => {
                            let bank = amount(accounts.get(&b"bank"[..]));
                            assert!(sum(&accounts) == 0 && bank <= last, "part of a transaction, or the past");
                            last = bank;
                        }
                        Err(error) => assert!(matches!(error.kind(), Unavailable | Conflict), "{error}"),
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
            let writer = scope.spawn(|| {
                for round in 1..=2 {
                    (0..100).for_each(|_| transfer(&primary, &mut dice));
                    while_not_following(&replica, || {
                        (0..200).for_each(|_| transfer(&primary, &mut dice));
                        thread::scope(|scope| {
                            let snapshot = scope.spawn(|| primary.upload_snapshot().unwrap());
                            (0..300)
                                .take_while(|_| !snapshot.is_finished())
                                .for_each(|_| transfer(&primary, &mut dice));
                        });
                    });
                    catch_up(&replica, &primary);
                    assert_eq!(replica.stats().snapshots_loaded, round);
                }
            });
            let written = writer.join();
            is_done.store(true, SeqCst);
            written.and(auditor.join()).unwrap();
        });
        model::assert_holds(&replica, &all(&primary).unwrap());
    });
}

#[test]
fn a_directory_that_the_log_has_left_behind_is_changed_only_where_it_differs() {
    let (setup, mut dice) = (Setup::new(), Dice::new(1));
    let primary = quick_primary(&setup);
    (0..3000).for_each(|index| primary.put(format!("still{index:04}"), [0; 500]).unwrap());
    (0..100).for_each(|_| transfer(&primary, &mut dice));
    primary.table("zz").unwrap().put("", [0; 8]).unwrap();
    primary.put("zz", [0; 8]).and_then(|()| primary.sync()).unwrap();
    setup.replica("replica").unwrap().close().unwrap();
    (0..100).for_each(|_| transfer(&primary, &mut dice));
    primary.drop_table("zz").and_then(|()| primary.delete("zz")).and_then(|()| primary.upload_snapshot()).unwrap();
    refusal(setup.take_over("replica"), Trimmed, "open_replica");

    let replica = setup.replica("replica").unwrap();
    model::assert_holds(&replica, &all(&primary).unwrap());
    let stats = replica.stats();
    assert!(
        stats.snapshots_loaded == 1 && stats.bases_written + stats.deltas_written < stats.pages_used / 3,
        "{stats:?}"
    );
}

#[test]
fn a_standby_that_the_log_has_left_behind_takes_over_and_keeps_its_views() {
    let setup = Setup::new();
    let primary = setup.options().lease(LONG_LEASE).open(setup.path("primary")).unwrap();
    put(&primary, "ab");
    let standby = setup.replica("standby").unwrap();
    let view = standby.begin_read().unwrap();
    while_not_following(&standby, || {
        primary.delete("a").and_then(|()| primary.put("c", "")).and_then(|()| primary.upload_snapshot()).unwrap();
        put(&primary, "d");
        primary.close().unwrap();
    });
    standby.stand_by().unwrap();
    put(&standby, "e");
    assert_eq!((letters(&standby), standby.stats().snapshots_loaded), ("bcde".into(), 1));
    assert_eq!(model::collect(view.range(..)).unwrap().into_keys().collect::<Vec<_>>(), [b"a", b"b"]);
}

#[test]
fn a_reload_that_fails_halfway_leaves_the_old_data_whole() {
    let (setup, mut dice) = (Setup::new(), Dice::new(2));
    let primary = quick_primary(&setup);
    (0..400).for_each(|_| transfer(&primary, &mut dice));
    let old = primary.sync().and_then(|()| all(&primary)).unwrap();
    setup.replica("replica").unwrap().close().unwrap();
    (0..1500).for_each(|_| transfer(&primary, &mut dice));
    let objects = primary.upload_snapshot().unwrap().objects;
    let snapshots = setup.path(&setup.attachments("store")).join("kv/snapshot");
    let folder = snapshots.read_dir().unwrap().next().unwrap().unwrap().path();
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    assert!(objects > 10 && files.len() as u64 == objects, "{files:?}");
    std::fs::remove_file(files.last().unwrap()).unwrap();

    let options = setup.options().cache_size(1 << 20).checkpoint_size(16 << 10);
    refusal(options.open_replica(setup.path("replica")), Corrupt, "is missing");
    model::assert_holds(&Options::default().open_without_log(setup.path("replica")).unwrap(), &old);
    primary.sync().and_then(|()| primary.upload_snapshot()).unwrap();
    model::assert_holds(&options.open_replica(setup.path("replica")).unwrap(), &all(&primary).unwrap());
}

#[test]
fn a_log_that_is_trimmed_past_its_snapshot_says_so() {
    let setup = Setup::new();
    let primary = setup.open("primary").unwrap();
    put(&primary, "a");
    primary.upload_snapshot().unwrap();
    put(&primary, "bc");
    setup.log().release("kv").and_then(|()| setup.log().trim(4)).unwrap();
    refusal(setup.replica("replica"), Trimmed, "take one on the primary");
    primary.upload_snapshot().unwrap();
    assert_eq!(letters(&setup.replica("replica").unwrap()), "abc");
}

#[test]
fn a_replica_with_commits_that_the_log_has_lost_is_refused() {
    let setup = Setup::new();
    put(&setup.open("old").unwrap(), "a");
    setup.copy("store", "backup");
    put(&setup.open("old").unwrap(), "xy");
    drop(setup.replica("replica").unwrap());
    setup.copy("backup", "store");
    for later in ["", "bcd"] {
        put(&setup.take_over("new").unwrap(), later);
        for name in ["old", "replica"] {
            refusal(setup.replica(name), Corrupt, "no longer has");
        }
    }
    assert_eq!(letters(&Options::default().open_without_log(setup.path("replica")).unwrap()), "axy");
}

#[test]
fn of_identical_processes_on_an_unused_log_one_at_a_time_is_the_primary() {
    let (setup, primaries) = (Setup::new(), AtomicUsize::new(0));
    setup.log();
    thread::scope(|scope| {
        for name in ["a", "b", "c", "d"] {
            let (setup, primaries) = (&setup, &primaries);
            scope.spawn(move || {
                let db = setup.options().lease(LONG_LEASE).open_replica(setup.path(name)).unwrap();
                db.stand_by().unwrap();
                assert!(primaries.fetch_add(1, SeqCst) == 0 && db.is_primary());
                db.transact(|it| it.put("turns", [it.get("turns")?.unwrap_or_default(), vec![b'x']].concat())).unwrap();
                db.upload_snapshot().unwrap();
                primaries.fetch_sub(1, SeqCst);
                db.close().unwrap();
            });
        }
    });
    assert_eq!(setup.replica("a").unwrap().get("turns").unwrap().unwrap(), b"xxxx");
    assert!(verify(&setup.log()).unwrap().unwrap().problems.is_empty());
}

#[test]
fn a_standby_waits_for_a_live_primary_and_then_is_one_in_every_way() {
    let setup = Setup::new();
    let old = setup.options().lease(LONG_LEASE).open(setup.path("old")).unwrap();
    put(&old, "a");
    let (new, other) = (setup.replica("new").unwrap(), setup.replica("other").unwrap());
    let mut asked = 0..10;
    assert!(!new.stand_by_while(|| asked.next().is_some()).unwrap());
    put(&old, "b");
    catch_up(&new, &old);

    let mut begun = new.begin_write().unwrap();
    begun.get("c").and_then(|_| begun.put("x", "")).unwrap();
    let pages_read = new.stats().pages_read;
    thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| new.stand_by().unwrap()));
        put(&old, "c");
        old.close().unwrap();
    });
    refusal(begun.commit(), Conflict, "");
    put(&new, "d");
    assert_eq!((letters(&new), new.stats().pages_read), ("abcd".into(), pages_read));
    catch_up(&other, &new);
    assert_eq!(letters(&other), "abcd");
    new.upload_snapshot().and_then(|_| new.close()).unwrap();
    refusal(setup.open("old"), Fenced, "another directory");
    assert_eq!(letters(&setup.open("new").unwrap()), "abcd");
}

#[test]
fn a_former_primary_rejoins_without_the_commits_that_only_it_had() {
    let setup = Setup::new();
    let options = setup.options().durability(Durability::Interval(Duration::MAX));
    let old = options.open(setup.path("old")).unwrap();
    put(&old, "a");
    old.checkpoint().unwrap();
    put(&old, "xyz");
    let new = setup.take_over("new").unwrap();
    put(&new, "b");
    refusal(old.close(), Fenced, "");
    let old = options.open_replica(setup.path("old")).unwrap();
    assert_eq!(letters(&old), "ab");
    drop(new);
    old.stand_by().unwrap();
    put(&old, "c");
    old.close().unwrap();
    assert_eq!(letters(&setup.replica("new").unwrap()), "abc");
}

#[test]
fn a_transaction_that_a_crash_has_cut_short_is_shown_by_nobody() {
    let setup = Setup::new();
    let old = setup.options().lease(LEASE).open(setup.path("old")).unwrap();
    old.put("a", vec![1; 1500 << 10]).and_then(|()| old.delete("a")).and_then(|()| old.close()).unwrap();
    let (new, other) = (setup.replica("new").unwrap(), setup.replica("other").unwrap());
    // The first of that commit's two records, once more.
    let (log, writer) = (setup.log(), setup.log().open().unwrap());
    writer.append(log.read(1).unwrap().data()).and_then(|_| writer.close()).unwrap();
    assert_eq!(setup.read("old").unwrap().position().unwrap(), 3);

    new.stand_by().unwrap();
    catch_up(&other, &new);
    put(&new, "b");
    catch_up(&other, &new);
    assert_eq!((letters(&new), letters(&other)), ("b".into(), "b".into()));
}
