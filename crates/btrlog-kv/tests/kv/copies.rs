//! Copies from a log's past, backups of a database in use, and the feed of changes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;
use std::thread;
use std::time::{Duration, SystemTime};

use btrlog_kv::ErrorKind::{Corrupt, InUse, Invalid, NotFound, Trimmed};
use btrlog_kv::internal::{OptionsExt, Tuning, past, verify};
use btrlog_kv::{Change, Changes, Commit, Db, Durability, Options, Point, Result};

use crate::dice::for_seeds;
use crate::model::{self, Map, refusal};
use crate::shop::{Setup, catch_up, letters, put};
use crate::workload::Workload;

const HOUR: Duration = Duration::from_secs(3600);

/// What a copy at `point` has, and its position.
fn copied(setup: &Setup, point: Point) -> Result<(String, u64)> {
    let directory = tempfile::tempdir().unwrap();
    let copy = setup.options().restore_copy(directory.path(), point)?;
    Ok((letters(&copy), copy.position()?))
}

#[test]
fn a_bad_delete_is_undone_though_a_later_primary_was_not_told_to_retain() {
    let setup = Setup::new();
    put(&setup.options().retain(HOUR).open(setup.path("db")).unwrap(), "ab");
    let db = setup.open("db").unwrap();
    for letter in ["c", "d"] {
        db.upload_snapshot().unwrap();
        put(&db, letter);
    }
    db.transact(|transaction| ["a", "b", "c"].iter().try_for_each(|key| transaction.delete(key))).unwrap();
    db.upload_snapshot().unwrap();

    for (position, expected) in (0..).zip(["", "a", "ab", "abc", "abcd", "d"]) {
        assert_eq!(copied(&setup, Point::Position(position)).unwrap(), (expected.into(), position));
    }
    assert_eq!(copied(&setup, Point::Latest).unwrap(), ("d".into(), 5));
    let time_of = |lsn| setup.log().read(lsn).unwrap().time().unwrap();
    assert_eq!(copied(&setup, Point::Time(time_of(5) - Duration::from_micros(1))).unwrap().0, "abcd");
    assert_eq!(copied(&setup, Point::Time(time_of(5))).unwrap().0, "d");
    refusal(copied(&setup, Point::Position(6)), NotFound, "has not reached position 6");
    refusal(copied(&setup, Point::Position(u64::MAX)), NotFound, "has not reached");
    refusal(copied(&setup, Point::Time(time_of(1) - HOUR)), NotFound, "no commit by that time");
    refusal(copied(&setup, Point::Time(SystemTime::now() + HOUR)), Invalid, "future");
    let before_the_delete = time_of(4);

    // Nobody has been fenced.
    put(&db, "e");
    db.close().unwrap();
    let db = setup.options().retain(Duration::ZERO).open(setup.path("db")).unwrap();
    db.upload_snapshot().unwrap();
    assert_eq!((past(&setup.log()).unwrap().snapshots.len(), setup.log().info().unwrap().first_lsn), (1, 7));
    let folders = setup.path(&setup.attachments("store")).join("kv/snapshot").read_dir().unwrap();
    assert_eq!(folders.flat_map(|folder| folder.unwrap().path().read_dir().unwrap()).count(), 1);
    refusal(copied(&setup, Point::Position(5)), Trimmed, "the earliest position that can be restored is 6");
    refusal(copied(&setup, Point::Time(before_the_delete)), Trimmed, "Options::retain");
    assert_eq!(copied(&setup, Point::Time(SystemTime::now())).unwrap(), ("de".into(), 6));
}

#[test]
fn what_is_retained_outlasts_takeovers_and_a_trim_by_hand_stops_no_snapshot() {
    let setup = Setup::new();
    put(&setup.options().retain(HOUR).open(setup.path("old")).unwrap(), "a");
    let standby = setup.replica("standby").unwrap();
    standby.stand_by().unwrap();
    put(&standby, "b");
    standby.upload_snapshot().and_then(|_| standby.close()).unwrap();
    // It is behind the snapshot, and the log still has what it lacks.
    let db = setup.take_over("old").unwrap();
    put(&db, "c");
    db.upload_snapshot().unwrap();
    assert_eq!((setup.log().trim(4).unwrap(), copied(&setup, Point::Position(1)).unwrap().0), (1, "a".into()));

    setup.log().release("kv").and_then(|()| setup.log().trim(3)).unwrap();
    put(&db, "d");
    db.upload_snapshot().unwrap();
    refusal(copied(&setup, Point::Position(1)), Trimmed, "");
    assert_eq!((setup.log().trim(5).unwrap(), copied(&setup, Point::Position(3)).unwrap().0), (3, "abc".into()));
}

#[test]
fn a_copy_is_a_separate_database_and_has_no_part_of_a_commit() {
    let setup = Setup::new();
    refusal(setup.options().restore_copy(setup.path("copy"), Point::Latest), NotFound, "no database");
    refusal(Options::default().restore_copy(setup.path("copy"), Point::Latest), Invalid, "name its log");
    refusal(Options::default().retain(HOUR).open(setup.path("copy")), Invalid, "backups");
    assert!(!setup.path("copy").exists());
    let db = setup.open("db").unwrap();
    put(&db, "a");
    db.put("b", vec![1; 1500 << 10]).unwrap();
    assert_eq!((db.position().unwrap(), copied(&setup, Point::Position(2)).unwrap()), (3, ("a".into(), 1)));

    let copy = setup.options().restore_copy(setup.path("copy"), Point::Latest).unwrap();
    put(&copy, "x");
    put(&db, "c");
    // As after a crash, the commit is only in its own log.
    setup.copy("copy", "crashed");
    drop(copy);
    refusal(setup.options().restore_copy(setup.path("copy"), Point::Latest), InUse, "empty one");
    let copy = Db::open(setup.path("crashed")).unwrap();
    assert_eq!((letters(&copy), copy.check().unwrap().entries, letters(&db)), ("abx".into(), 3, "abc".into()));
}

#[test]
fn an_unfinished_copy_does_not_open_until_it_is_made_again() {
    let setup = Setup::new();
    let db = setup.open("db").unwrap();
    put(&db, "a");
    db.upload_snapshot().unwrap();
    std::fs::remove_dir_all(setup.path(&setup.attachments("store")).join("kv/snapshot")).unwrap();
    refusal(setup.options().restore_copy(setup.path("copy"), Point::Latest), Corrupt, "is missing");
    refusal(Db::open(setup.path("copy")), InUse, "has not finished");
    refusal(Options::default().open_read_only(setup.path("copy")), InUse, "has not finished");
    db.sync().and_then(|()| db.upload_snapshot()).unwrap();
    assert_eq!(letters(&setup.options().restore_copy(setup.path("copy"), Point::Latest).unwrap()), "a");
}

/// Each round changes keys all over the tree, and replaces a large value.
fn round_writes(round: u32) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let key = move |index: u32| format!("{:04}", (round * 7 + index * 401) % 2000).into_bytes();
    let small = (0..5).map(move |index| (key(index), round.to_le_bytes().repeat(100)));
    small.chain([(b"round".to_vec(), round.to_le_bytes().repeat(3000))])
}

#[test]
fn a_backup_among_commits_and_checkpoints_is_of_one_moment() {
    for durability in [Durability::EachCommit, Durability::Interval(Duration::from_millis(5))] {
        let setup = Setup::new();
        // Its history could hold no view for as long as a backup takes.
        let options = Options::default().cache_size(1 << 20).history_size(16 << 10).checkpoint_size(64 << 10);
        let db = options.durability(durability).page_size(16 << 10).open(setup.path("db")).unwrap();
        let commit = |round| db.transact(|it| round_writes(round).try_for_each(|(key, value)| it.put(key, value)));
        let round_of = |db: &Db| u32::from_le_bytes(*db.get("round").unwrap().unwrap().first_chunk().unwrap());
        (0..200).try_for_each(commit).unwrap();
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| (200..20_000).take_while(|_| !is_done.load(SeqCst)).try_for_each(commit).unwrap());
            let backups = scope.spawn(|| {
                for name in ["own", "other"] {
                    let (before, target) = (round_of(&db), setup.path(name));
                    db.sync().unwrap();
                    let position = match name {
                        "own" => db.back_up(&target),
                        _ => Options::default().back_up(setup.path("db"), &target),
                    };
                    let backup = Db::open(target).unwrap();
                    assert!(round_of(&backup) >= before && backup.position().unwrap() == position.unwrap());
                    model::assert_holds(&backup, &(0..=round_of(&backup)).flat_map(round_writes).collect::<Map>());
                }
            });
            let outcome = backups.join();
            is_done.store(true, SeqCst);
            outcome.unwrap();
        });
        db.check().unwrap();
    }
}

#[test]
fn a_backup_takes_any_database_and_only_an_empty_target() {
    let setup = Setup::new();
    let db = setup.open("db").unwrap();
    put(&db, "ab");
    let replica = setup.replica("replica").unwrap();
    assert_eq!((db.back_up(setup.path("one")).unwrap(), replica.back_up(setup.path("two")).unwrap()), (2, 2));
    refusal(db.back_up(setup.path("one")), InUse, "empty one");
    refusal(db.back_up(setup.path("db")), InUse, "in use");
    refusal(db.back_up(setup.path("store")), Invalid, "choose an empty directory");
    refusal(Options::default().back_up(setup.path("db"), setup.path("new")), Invalid, "commits to log");
    refusal(Options::default().back_up(setup.path("typo"), setup.path("new")), NotFound, "no database");
    assert!(!setup.path("new").exists());
    drop(db);
    // This saves a directory whose log is gone.
    Options::default().open_without_log(setup.path("db")).unwrap().back_up(setup.path("three")).unwrap();
    for name in ["one", "two", "three"] {
        assert_eq!(letters(&Db::open(setup.path(name)).unwrap()), "ab");
    }
}

fn shown(commit: Result<Commit>) -> String {
    let commit = commit.unwrap();
    let change = |change: Change<'_>| {
        let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
        let table = change.table().map(|name| format!("{name}:")).unwrap_or_default();
        match change {
            Change::Put { key, value, .. } => format!(" {table}{}=Some({})", text(key), value.len()),
            Change::Delete { key, .. } => format!(" {table}{}=None", text(key)),
            Change::DeleteRange { start, end, .. } => {
                format!(" {table}{}..{}", text(start), text(end.unwrap_or_default()))
            }
        }
    };
    format!("{}:{}", commit.position(), commit.changes().map(change).collect::<String>())
}

#[test]
fn a_feed_gives_whole_commits_under_its_prefix_across_primaries() {
    let setup = Setup::new();
    let mut feed = Changes::follow(&setup.log(), "a/", 0).unwrap();
    assert!(feed.next_timeout(Duration::from_millis(10)).is_pending());
    let db = setup.open("old").unwrap();
    db.transact(|it| ["a/1", "b/1", "a/2"].iter().try_for_each(|key| it.put(key, vec![1; 400 << 10]))).unwrap();
    db.put("b/2", "").and_then(|()| db.close()).unwrap();
    let db = setup.take_over("new").unwrap();
    db.delete("a/1").and_then(|()| db.put("a", "")).unwrap();

    let expected = ["2: a/1=Some(409600) a/2=Some(409600)", "4: a/1=None"];
    assert_eq!(feed.by_ref().take(2).map(shown).collect::<Vec<_>>(), expected);
    while feed.last_position() < 5 {
        assert!(feed.next_timeout(Duration::from_millis(10)).is_pending());
    }
    let scan = |after| Changes::scan(&setup.log(), "a/", after);
    assert_eq!(scan(0).unwrap().map(shown).collect::<Vec<_>>(), expected);
    assert_eq!(shown(db.changes("a/", 2).unwrap().next().unwrap()), expected[1]);
    assert_eq!(scan(5).unwrap().count(), 0);
    refusal(scan(1).unwrap().next().unwrap(), Invalid, "in the middle of a commit");
    refusal(scan(6), NotFound, "has not reached position 6");
    refusal(db.changes("a/", u64::MAX), NotFound, "has not reached");

    db.upload_snapshot().unwrap();
    let mut late = db.changes("a/", 4).unwrap();
    refusal(late.next().unwrap(), Trimmed, "no longer has the commits after position 4");
    assert!(matches!(late.next_timeout(Duration::ZERO), Poll::Ready(None)));
    db.put("a/3", "x").unwrap();
    assert_eq!([shown(feed.next().unwrap()), shown(scan(5).unwrap().next().unwrap())], ["6: a/3=Some(1)"; 2]);
    refusal(Db::open(setup.path("local")).unwrap().changes("", 0), Invalid, "local");
}

#[test]
fn a_feed_names_tables_and_cuts_ranges_down_to_its_prefix() {
    let setup = Setup::new();
    let db = setup.open("db").unwrap();
    db.table("t").unwrap().put("a/1", "x").and_then(|()| db.drop_table("t")).unwrap();
    db.delete_range("a/5"..).and_then(|()| db.delete_range("b"..="c")).unwrap();
    let feed = |prefix| Changes::scan(&setup.log(), prefix, 0).unwrap();
    let lines = |feed: Changes| feed.map(shown).collect::<Vec<_>>();
    assert_eq!(lines(feed("")), ["1: t:a/1=Some(1)", "2: t:..", "3: a/5..", "4: b..c\\x00"]);
    assert_eq!(lines(feed("a/").only_table(Some("t")).unwrap()), ["1: t:a/1=Some(1)", "2: t:a/..a0"]);
    assert_eq!(lines(feed("a/").only_table(None).unwrap()), ["3: a/5..a0"]);
    refusal(feed("").only_table(Some("")), Invalid, "name");
}

#[test]
fn tables_and_range_deletes_reach_every_kind_of_copy() {
    for_seeds(4, |mut dice| {
        let (setup, mut map) = (Setup::new(), Map::new());
        let options = setup.options().retain(HOUR).durability(Durability::Interval(HOUR));
        let options = options.tuning(Tuning { snapshot_object_size: 8 << 10, ..Tuning::default() });
        let db = options.open(setup.path("db")).unwrap();
        let replica = setup.replica("replica").unwrap();
        let mut workload = Workload::random(&mut dice, b"").with_tables();
        workload.run(&db, &mut map, 100);
        let (position, earlier) = (db.position().unwrap(), map.clone());
        // The snapshot is of no one moment.
        thread::scope(|scope| {
            scope.spawn(|| db.upload_snapshot().unwrap());
            workload.run(&db, &mut map, 150);
        });
        catch_up(&replica, &db);
        model::assert_holds(&replica, &map);
        assert_eq!(verify(&setup.log()).unwrap().unwrap().problem_count, 0);

        let mut followed = Map::new();
        for commit in Changes::scan(&setup.log(), "", 0).unwrap() {
            model::apply(&mut followed, commit.unwrap().changes().map(model::from_feed).collect());
        }
        model::assert_same(&followed, &map);
        let copy = setup.options().restore_copy(setup.path("copy"), Point::Position(position));
        model::assert_holds(&copy.unwrap(), &earlier);
        db.back_up(setup.path("backup")).and_then(|_| db.close()).unwrap();
        model::assert_holds(&Db::open(setup.path("backup")).unwrap(), &map);
        model::assert_holds(&setup.options().restore(setup.path("restored")).unwrap(), &map);
    });
}
