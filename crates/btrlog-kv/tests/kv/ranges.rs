//! Reads of every form, against a `BTreeMap`.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use btrlog_kv::{KEY_SIZE_MAX, Range};

use crate::dice::{Dice, for_seeds};
use crate::disk::SimDisk;
use crate::model::{self, Map};
use crate::tally::Tally;
use crate::workload::{Shape, Workload, fill, new_db, numbered};

type Bounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

/// Takes entries from the front, the back or both, until the ends meet.
#[track_caller]
fn assert_range(mut range: Range<'_>, map: &Map, contains: impl Fn(&Vec<u8>) -> bool, dice: &mut Dice) {
    let (mut expected, forwards) = (map.iter().filter(|(key, _)| contains(key)), dice.pick(&[0, 5, 50, 95, 100]));
    loop {
        let (found, expected) = if dice.percent(forwards) {
            (range.next(), expected.next())
        } else {
            (range.next_back(), expected.next_back())
        };
        let found = found.transpose().unwrap();
        assert_eq!(found.as_ref().map(|entry| entry.key()), expected.map(|(key, _)| &key[..]));
        let (Some(found), Some((_, value))) = (found, expected) else { break };
        assert!(found.value() == value, "a wrong value for {:?}", found.key());
    }
    assert!(range.next().is_none() && range.next_back().is_none(), "a range goes on after its end");
}

/// A key, or one just beside it.
fn near_key(workload: &mut Workload, dice: &mut Dice) -> Vec<u8> {
    let mut key = model::split(&workload.any_key()).1.to_vec();
    match dice.below(6) {
        0 => key.push(dice.pick(&[0, 0xff])),
        1 => key.truncate(key.len() - 1),
        _ => {}
    }
    key
}

/// A third of them run backwards, and so are empty.
fn any_bounds(workload: &mut Workload, dice: &mut Dice) -> Bounds {
    let mut keys = [near_key(workload, dice), near_key(workload, dice)];
    if dice.percent(70) {
        keys.sort();
    }
    keys.map(|key| dice.pick(&[Included(key.clone()), Excluded(key), Unbounded])).into()
}

#[test]
fn random_reads_match_a_btreemap() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(20, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, shape, mut workload) =
            (SimDisk::new(dice), Shape::random(dice), Workload::random(dice, b"").with_tables());
        for _ in 0..4 {
            let db = disk.open(&shape.options(dice).history_size(dice.pick(&[64 << 10, 64 << 20]))).unwrap();
            for _ in 0..15 {
                let (snapshot, old) = (db.begin_read().unwrap(), map.clone());
                workload.run(&db, &mut map, dice.skewed(30));
                let (mut transaction, mut own) = (db.begin_write().unwrap(), map.clone());
                for _ in 0..dice.below(6) {
                    let writes = workload.next(&own);
                    model::stage(&mut transaction, &writes).unwrap();
                    model::apply(&mut own, writes);
                }
                for _ in 0..3 {
                    let (bounds, key) = (any_bounds(&mut workload, dice), workload.any_key());
                    let (table, key) = model::split(&key);
                    let range = bounds.clone();
                    let reads = match table {
                        None => [
                            (db.range(range.clone()), db.get(key)),
                            (snapshot.range(range.clone()), snapshot.get(key)),
                            (transaction.range(range), transaction.get(key)),
                        ],
                        Some(name) => {
                            let (latest, then) = (db.table(name).unwrap(), snapshot.table(name).unwrap());
                            let within = transaction.read_table(name).unwrap();
                            [
                                (latest.range(range.clone()), latest.get(key)),
                                (then.range(range.clone()), then.get(key)),
                                (within.range(range), within.get(key)),
                            ]
                        }
                    };
                    for ((range, value), map) in reads.into_iter().zip([&map, &old, &own]) {
                        let map = model::table(map, table);
                        assert_range(range, &map, |key| bounds.contains(key), dice);
                        assert!(value.unwrap().as_ref() == map.get(key));
                    }
                }
                if dice.percent(50) {
                    transaction.commit().unwrap();
                    map = own;
                }
            }
            model::assert_holds(&db, &map);
            tally.note("named tables", db.check().unwrap().tables > 0);
            tally.note("trees of three levels or more", db.check().unwrap().depth >= 3);
        }
    });
    if is_whole {
        tally.require(10, &["trees of three levels or more", "named tables"]);
    }
}

/// Every string of up to `length` bytes from the edges of the alphabet.
fn edge_keys(length: usize) -> Vec<Vec<u8>> {
    let Some(shorter) = length.checked_sub(1).map(edge_keys) else { return vec![Vec::new()] };
    let longer = [0, 1, 0xfe, 0xff].map(|first| shorter.iter().map(move |rest| [&[first], &rest[..]].concat()));
    longer.into_iter().flatten().chain([Vec::new()]).collect()
}

#[test]
fn every_form_of_range_and_prefix_works_at_the_edges_of_the_alphabet() {
    let (db, dice) = (new_db(), &mut Dice::new(0));
    let map: Map = edge_keys(3).into_iter().map(|key| (key, dice.bytes(500))).collect();
    map.iter().for_each(|(key, value)| db.put(key, value).unwrap());
    assert_range(db.range(..), &map, |_| true, dice);
    for a in &edge_keys(2) {
        assert_range(db.range(a..), &map, |key| key >= a, dice);
        assert_range(db.range(..a), &map, |key| key < a, dice);
        assert_range(db.range(..=a), &map, |key| key <= a, dice);
        for b in &edge_keys(2) {
            assert_range(db.range(a..b), &map, |key| a <= key && key < b, dice);
            assert_range(db.range(a..=b), &map, |key| a <= key && key <= b, dice);
            assert_range(db.range((Excluded(a), Excluded(b))), &map, |key| a < key && key < b, dice);
            assert_range(db.range((Excluded(a), Included(b))), &map, |key| a < key && key <= b, dice);
        }
    }
    let (snapshot, transaction) = (db.begin_read().unwrap(), db.begin_write().unwrap());
    for prefix in &edge_keys(4) {
        for range in [db.prefix(prefix), snapshot.prefix(prefix), transaction.prefix(prefix)] {
            assert_range(range, &map, |key| key.starts_with(prefix), dice);
        }
    }
}

#[test]
fn the_empty_key_and_the_empty_value_are_like_any_other() {
    let db = new_db();
    assert_eq!(db.get("").unwrap(), None);
    model::assert_holds(&db, &Map::new());
    db.put("", "").unwrap();
    db.put([0], "").unwrap();
    assert_eq!(db.get("").unwrap(), Some(Vec::new()));
    model::assert_holds(&db, &Map::from([(vec![], vec![]), (vec![0], vec![])]));
    db.delete("").unwrap();
    db.delete("never there").unwrap();
    model::assert_holds(&db, &Map::from([(vec![0], vec![])]));
}

#[test]
fn a_bound_may_be_longer_than_any_key() {
    let (db, longest, longer) = (new_db(), vec![0xff; KEY_SIZE_MAX], vec![0xff; 5 * KEY_SIZE_MAX]);
    db.put(&longest, "last").unwrap();
    assert_eq!(db.range(..&longer).rev().map(Result::unwrap).count(), 1);
    assert_eq!(db.range(&longest..=&longest).map(Result::unwrap).count(), 1);
    assert_eq!(db.range(&longer..).count() + db.prefix(&longer).count(), 0);
}

#[test]
fn an_open_range_is_a_snapshot_while_its_entries_are_replaced() {
    let (db, dice, mut map) = (new_db(), &mut Dice::new(0), Map::new());
    fill(&db, &mut map, 0..2000, 100, dice);
    let mut seen = Map::new();
    for (number, entry) in db.range(..).enumerate() {
        seen.extend([model::pair(entry.unwrap())]);
        db.delete(numbered(1999 - number)).unwrap();
        db.put([numbered(number + 100), b"+".to_vec()].concat(), "new").unwrap();
    }
    model::assert_same(&seen, &map);
}
