//! Views, and which transactions conflict.

use btrlog_kv::{Db, ErrorKind, Result, WriteTransaction};

use crate::dice::{Dice, for_seeds};
use crate::disk::SimDisk;
use crate::model::{self, Map, refusal};
use crate::tally::Tally;
use crate::workload::{Shape, Workload, clear, fill, new_db, new_disk, numbered, plain_options};

#[test]
fn snapshots_outlast_overwrites_splits_merges_and_checkpoints() {
    let (db, dice, mut map) = (new_db(), &mut Dice::new(0), Map::new());
    let mut snapshots = Vec::new();
    // Each step frees pages, or takes those that the step before has freed.
    for (count, size) in [(500, 100), (500, 100), (40, 30_000), (3000, 200), (40, 20_000), (0, 0), (1000, 1500)] {
        snapshots.push((db.begin_read().unwrap(), map.clone()));
        if count == 0 {
            clear(&db, &mut map);
        }
        fill(&db, &mut map, 0..count, size, dice);
        db.checkpoint().unwrap();
        db.shrink().unwrap();
    }
    dice.shuffle(&mut snapshots);
    for (snapshot, map) in snapshots {
        model::assert_same(&model::collect(snapshot.range(..)).unwrap(), &map);
        for key in (0..3000).step_by(7).map(numbered) {
            assert!(snapshot.get(&key).unwrap().as_ref() == map.get(&key));
        }
        // Lets the engine prune for the snapshots that have gone.
        db.delete("nothing").unwrap();
    }
    model::assert_holds(&db, &map);
}

#[test]
fn a_snapshot_that_needs_too_much_history_fails_and_holds_up_nobody() {
    const LIMIT: usize = 1 << 20;
    let (db, dice, mut map) = (
        new_disk().open(&plain_options().history_size(LIMIT).history_disk_size(0)).unwrap(),
        &mut Dice::new(0),
        Map::new(),
    );
    fill(&db, &mut map, 0..3000, 1000, dice);
    let (snapshot, mut transaction, mut range) = (db.begin_read().unwrap(), db.begin_write().unwrap(), db.range(..));
    transaction.get(numbered(0)).unwrap();
    transaction.put("late", "write").unwrap();
    let mut most = 0;
    for first in (0..3000).step_by(100) {
        fill(&db, &mut map, first..first + 100, 1000, dice);
        most = most.max(db.stats().history_bytes);
    }
    assert!((LIMIT / 2..=LIMIT).contains(&most), "{most}");
    assert!(!refusal(snapshot.get(numbered(0)), ErrorKind::Conflict, "old").needs_reopen());
    refusal(range.by_ref().collect::<Result<Vec<_>>>(), ErrorKind::Conflict, "old");
    assert!(range.next().is_none());
    refusal(transaction.commit(), ErrorKind::Conflict, "");
    model::assert_holds(&db, &map);
}

#[test]
fn a_transaction_is_private_until_it_commits_and_can_be_abandoned() {
    let db = new_db();
    db.put("a", "old").unwrap();
    let mut transaction = db.begin_write().unwrap();
    transaction.delete("a").unwrap();
    transaction.put("b", "new").unwrap();
    let before = Map::from([("a".into(), "old".into())]);
    model::assert_holds(&db, &before);
    drop(transaction);
    let failing = |transaction: &mut WriteTransaction<'_>| {
        transaction.put("c", "new")?;
        transaction.put([0; 2000], "")
    };
    refusal(db.transact(failing), ErrorKind::Invalid, "key");
    model::assert_holds(&db, &before);
}

#[derive(Debug, PartialEq)]
enum Shop {
    SoldOut,
    Engine(ErrorKind),
}

impl From<btrlog_kv::Error> for Shop {
    fn from(error: btrlog_kv::Error) -> Shop {
        Shop::Engine(error.kind())
    }
}

#[test]
fn an_error_of_the_application_commits_nothing_even_in_a_repeat() {
    let (db, mut attempts) = (new_db(), 0);
    db.put("stock", "1").unwrap();
    let outcome = db.try_transact(|transaction| {
        attempts += 1;
        transaction.put("order", "placed")?;
        transaction.get("stock")?.ok_or(Shop::SoldOut)?;
        Ok(db.delete("stock")?)
    });
    assert_eq!((outcome, attempts), (Err(Shop::SoldOut), 2));
    model::assert_holds(&db, &Map::new());
    let oversized = db.try_transact(|transaction| Ok(transaction.put([0; 2000], "")?));
    assert_eq!(oversized, Err(Shop::Engine(ErrorKind::Invalid)));
}

#[test]
fn a_view_that_was_too_old_is_repeated_behind_the_error_of_the_application() {
    let (db, mut attempts) = (new_disk().open(&plain_options().history_size(0)).unwrap(), 0);
    let outcome = db.try_transact(|transaction| {
        attempts += 1;
        if attempts == 1 {
            db.put("stock", "1")?;
        }
        let stock = transaction.get("stock")?.ok_or(Shop::SoldOut)?;
        Ok::<_, Shop>(transaction.put("sold", stock)?)
    });
    assert_eq!((outcome, attempts), (Ok(()), 2));
    assert_eq!(db.get("sold").unwrap(), Some("1".into()));
}

#[test]
fn an_error_within_ok_never_commits() {
    fn write_and_return<T>(db: &Db, output: impl Fn() -> T) -> Result<T> {
        db.transact(|transaction| transaction.put("order", "placed").map(|()| output()))
    }
    let db = new_db();
    refusal(write_and_return(&db, || Err::<(), _>(Shop::SoldOut)), ErrorKind::Invalid, "try_transact");
    refusal(write_and_return(&db, || Err::<String, _>(())), ErrorKind::Invalid, "try_transact");
    refusal(write_and_return(&db, || Err::<u64, Box<str>>("no".into())), ErrorKind::Invalid, "try_transact");
    // With nothing written, there is no doubt about what is meant.
    assert_eq!(db.transact(|_| Ok(Err::<(), _>(Shop::SoldOut))).unwrap(), Err(Shop::SoldOut));
    model::assert_holds(&db, &Map::new());

    write_and_return(&db, || Ok::<_, Shop>(1)).unwrap().unwrap();
    write_and_return(&db, || Some(Err::<(), _>(Shop::SoldOut))).unwrap();
    write_and_return(&db, || true).unwrap();
    assert_eq!(db.stats().commits, 3);
}

#[test]
fn write_skew_is_refused() {
    let db = new_db();
    let [first, second] = ["alice", "bob"].map(|doctor| {
        let mut transaction = db.begin_write().unwrap();
        assert_eq!((transaction.get("alice").unwrap(), transaction.get("bob").unwrap()), (None, None));
        transaction.put(doctor, "away").unwrap();
        transaction
    });
    first.commit().unwrap();
    assert!(!refusal(second.commit(), ErrorKind::Conflict, "again").needs_reopen());
    model::assert_holds(&db, &Map::from([("alice".into(), "away".into())]));
}

/// Whether a transaction that does `read` among the keys b, d, f and h conflicts with a later change of `key`.
fn conflicts(read: fn(&WriteTransaction<'_>), key: &str, change: fn(&Db, &str) -> Result<()>) -> bool {
    let db = new_db();
    ["b", "d", "f", "h"].into_iter().for_each(|key| db.put(key, "old").unwrap());
    let mut transaction = db.begin_write().unwrap();
    read(&transaction);
    transaction.put("z", "result").unwrap();
    change(&db, key).unwrap();
    let result = transaction.commit();
    assert_eq!(db.get("z").unwrap().is_some(), result.is_ok());
    result.is_err_and(|error| error.kind() == ErrorKind::Conflict)
}

#[track_caller]
fn assert_guards(read: fn(&WriteTransaction<'_>), expected: &str) {
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "z"].into_iter();
    let puts: String = keys.clone().filter(|key| conflicts(read, key, |db, key| db.put(key, "new"))).collect();
    assert_eq!(puts, expected);
    for key in keys.filter(|key| "bdfh".contains(key)) {
        assert_eq!(conflicts(read, key, |db, key| db.delete(key)), expected.contains(key), "deleting {key}");
    }
}

#[test]
fn a_commit_conflicts_with_changes_to_exactly_what_it_has_read() {
    assert_guards(|_| {}, "");
    assert_guards(|transaction| drop((transaction.get("b"), transaction.get("e"))), "be");
    // Phantoms.
    assert_guards(|transaction| transaction.range("c".."g").for_each(drop), "cdef");
    assert_guards(|transaction| transaction.range("c"..="g").rev().for_each(drop), "cdefg");
    assert_guards(|transaction| transaction.prefix("e").for_each(drop), "e");
    // The unread part of a range does not count.
    assert_guards(|transaction| drop(transaction.range(..)), "");
    assert_guards(|transaction| transaction.range(..).take(2).for_each(drop), "abcd");
    assert_guards(|transaction| transaction.range(.."j").rev().take(2).for_each(drop), "fghi");
    assert_guards(
        |transaction| {
            let mut range = transaction.range(.."j");
            drop((range.next(), range.next_back()));
        },
        "abhi",
    );
}

#[test]
fn transact_begins_again_after_a_conflict_and_gives_up_in_the_end() {
    let db = new_db();
    let attempt = |disturbances: u32| {
        let mut attempts = 0u32;
        db.transact(|transaction| {
            attempts += 1;
            transaction.get("contested")?;
            if attempts <= disturbances {
                db.put("contested", attempts.to_le_bytes())?;
            }
            transaction.put("attempts", attempts.to_string()).map(|()| attempts)
        })
    };
    assert_eq!(attempt(3).unwrap(), 4);
    refusal(attempt(u32::MAX), ErrorKind::Conflict, "");
    assert_eq!(db.get("attempts").unwrap(), Some("4".into()));
}

/// What one of several interleaved transactions has read: the first or last entries from or up to a key.
struct Probe {
    key: Vec<u8>,
    is_forward: bool,
    count: usize,
}

impl Probe {
    fn of_map(&self, map: &Map) -> Vec<(Vec<u8>, Vec<u8>)> {
        let owned = |(key, value): (&Vec<u8>, &Vec<u8>)| (key.clone(), value.clone());
        match self.is_forward {
            true => map.range(self.key.clone()..).take(self.count).map(owned).collect(),
            false => map.range(..=self.key.clone()).rev().take(self.count).map(owned).collect(),
        }
    }

    fn of_transaction(&self, transaction: &WriteTransaction<'_>) -> Vec<(Vec<u8>, Vec<u8>)> {
        let owned = |entry: Result<_>| model::pair(entry.unwrap());
        match self.is_forward {
            true => transaction.range(&self.key..).take(self.count).map(owned).collect(),
            false => transaction.range(..=&self.key).rev().take(self.count).map(owned).collect(),
        }
    }
}

#[test]
fn interleaved_transactions_commit_only_if_their_reads_still_hold() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(20, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let db = SimDisk::new(dice).open(&Shape::random(dice).options(dice)).unwrap();
        let (mut workload, mut open) = (Workload::random(dice, b""), Vec::new());
        for _ in 0..200 {
            let transaction = db.begin_write().unwrap();
            let probe = Probe { key: workload.any_key(), is_forward: dice.percent(50), count: dice.skewed(100) };
            let seen = probe.of_transaction(&transaction);
            assert!(seen == probe.of_map(&map));
            open.push((transaction, probe, seen));
            if open.len() == 5 {
                let (mut transaction, probe, seen) = open.swap_remove(dice.below(5));
                let writes = workload.next(&map);
                model::stage(&mut transaction, &writes).unwrap();
                let result = transaction.commit();
                tally.note(if result.is_ok() { "commits" } else { "conflicts" }, true);
                if result.is_ok() {
                    assert!(seen == probe.of_map(&map), "a transaction has committed on a stale read");
                    model::apply(&mut map, writes);
                } else {
                    refusal(result, ErrorKind::Conflict, "again");
                }
            }
        }
        model::assert_holds(&db, &map);
    });
    if is_whole {
        tally.require(300, &["commits", "conflicts"]);
    }
}
