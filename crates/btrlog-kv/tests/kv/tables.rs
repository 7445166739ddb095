//! Named tables, range deletes and scans of keys. The random tests of the other files have them too.

use btrlog_kv::ErrorKind::{Conflict, Corrupt, DiskFull, Invalid};
use btrlog_kv::internal::Tuning;
use btrlog_kv::{Db, KEY_SIZE_MAX, Result, TABLE_NAME_SIZE_MAX, TRANSACTION_SIZE_MAX, WriteTransaction};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Call, Fault, SimDisk, Trap};
use crate::model::{self, Map, refusal};
use crate::workload::{
    LAYOUTS, Shape, file_of_pages, fill, new_db, new_disk, numbered, plain_options, threaded_options, wait_until,
};

#[test]
fn tables_take_the_longest_keys_and_never_meet() {
    let (disk, longest) = (new_disk(), "é".repeat(TABLE_NAME_SIZE_MAX / 2));
    let names = [None, Some("a"), Some("a b"), Some("ab"), Some(&longest[..])];
    let keys = [&b""[..], b"\0", b"a\0", b"a\0b", b"b", &[0xff; KEY_SIZE_MAX]];
    let value = |table: Option<&str>, key: &[u8]| format!("{table:?}").repeat(1 + key.len()).into_bytes();
    let mut map = Map::new();
    let db = disk.open(&plain_options()).unwrap();
    for (table, key) in names.into_iter().flat_map(|table| keys.map(|key| (table, key))) {
        let writes = vec![(model::in_table(table, key), Some(value(table, key)))];
        model::commit(&db, &writes).unwrap();
        model::apply(&mut map, writes);
    }
    disk.crash(Fault::PowerCut);
    drop(db);
    let db = disk.open(&plain_options()).unwrap();
    model::assert_holds(&db, &map);
    assert_eq!(db.tables().unwrap(), ["a", "a b", "ab", &longest]);

    db.drop_table("a").and_then(|()| db.drop_table("never")).and_then(|()| db.delete_range(..)).unwrap();
    db.table(&longest).unwrap().delete_prefix([0xff; KEY_SIZE_MAX]).unwrap();
    db.table("ab").unwrap().delete_range(vec![0xff; 5 * KEY_SIZE_MAX]..).unwrap();
    map.retain(|key, _| !matches!(model::split(key), (None | Some("a"), _)));
    map.pop_last();
    model::assert_holds(&db, &map);

    for name in ["", "a\0b", "a\n", &format!("{longest}x")] {
        refusal(db.table(name), Invalid, "1 to 64 bytes");
    }
    refusal(db.table("a").unwrap().put([0; KEY_SIZE_MAX + 1], ""), Invalid, "1025 bytes");
}

#[test]
fn a_transaction_spans_tables_and_its_list_of_them_is_a_read() {
    let db = new_db();
    db.table("stock").unwrap().put("apples", "7").unwrap();
    let [mut first, mut second] = [(); 2].map(|()| db.begin_write().unwrap());
    first.table("stock").unwrap().delete_range(..).unwrap();
    first.table("sold").unwrap().put("apples", "7").unwrap();
    assert_eq!((first.tables().unwrap(), db.tables().unwrap()), (vec!["sold".into()], vec!["stock".into()]));
    second.put("tables", second.tables().unwrap().concat()).unwrap();
    first.commit().unwrap();
    refusal(second.commit(), Conflict, "again");
    model::assert_holds(&db, &Map::from([(model::in_table(Some("sold"), b"apples"), "7".into())]));
}

#[test]
fn a_range_delete_is_no_read_and_conflicts_as_deletes_of_its_keys_do() {
    let conflicts = |read: &dyn Fn(&WriteTransaction<'_>)| {
        let db = new_db();
        fill(&db, &mut Map::new(), 0..400, 1000, &mut Dice::new(0));
        let mut reader = db.begin_write().unwrap();
        read(&reader);
        reader.put("result", "").unwrap();
        let mut deleter = db.begin_write().unwrap();
        deleter.delete_range(numbered(100)..numbered(300)).unwrap();
        assert_eq!(deleter.get(numbered(250)).unwrap(), None);
        db.put(numbered(250), "later").unwrap();
        deleter.commit().unwrap();
        assert_eq!(db.range(..).count(), 200);
        reader.commit().is_err_and(|error| error.kind() == Conflict)
    };
    for (number, expected) in [(99, false), (100, true), (200, true), (299, true), (300, false)] {
        assert_eq!(conflicts(&|reader| drop(reader.get(numbered(number)))), expected, "{number}");
        assert_eq!(conflicts(&|reader| reader.prefix(numbered(number)).for_each(drop)), expected, "{number}");
        let absent = [numbered(number), b"+".to_vec()].concat();
        assert!(!conflicts(&|reader| drop((reader.get(&absent), reader.prefix(&absent).count()))), "{number}");
    }
}

#[test]
fn a_range_delete_gives_back_what_the_transaction_had_put_there() {
    let (db, value) = (new_db(), vec![0; TRANSACTION_SIZE_MAX / 8]);
    let mut transaction = db.begin_write().unwrap();
    for round in 0..10 {
        transaction.put([round], &value).and_then(|()| transaction.delete_range(..=[round])).unwrap();
    }
    transaction.put([0], "kept").and_then(|()| transaction.commit()).unwrap();
    model::assert_holds(&db, &Map::from([(vec![0], "kept".into())]));
}

/// It has over a thousand leaves, and large values among them.
fn large(db: &Db, dice: &mut Dice) -> Map {
    let mut map = Map::new();
    fill(db, &mut map, 0..6000, 1500, dice);
    (0..6000).step_by(200).for_each(|first| fill(db, &mut map, first..first + 2, 30_000, dice));
    db.checkpoint().unwrap();
    map
}

#[test]
fn a_range_delete_touches_few_pages_and_its_space_comes_back_through_crashes() {
    let mut layouts = LAYOUTS.into_iter().cycle();
    for_seeds(4, |mut dice| {
        let dice = &mut dice;
        let (disk, shape) = (SimDisk::new(dice), Shape::of(layouts.next().unwrap(), dice));
        let mut db = disk.open(&shape.options(dice)).unwrap();
        let mut map = large(&db, dice);
        let before = db.stats();
        db.delete_range(numbered(3)..numbered(5995)).and_then(|()| db.checkpoint()).unwrap();
        map.retain(|key, _| !(numbered(3)..numbered(5995)).contains(key));
        let after = db.stats();
        let written = after.bases_written + after.deltas_written - before.bases_written - before.deltas_written;
        assert!(after.pages_read - before.pages_read < 20 && written < 20, "{before:?} {after:?}");

        let mut lives = 0;
        while db.check().unwrap().pages > 20 {
            (0..20).for_each(|_| db.delete("nothing").unwrap());
            if dice.percent(70) {
                db.checkpoint().unwrap();
            }
            disk.crash(Fault::PowerCut);
            drop(db);
            db = disk.open(&shape.options(dice)).unwrap();
            model::assert_holds(&db, &map);
            lives += 1;
            assert!(lives < 50, "the pages are not being freed");
        }
        assert!(lives > 2, "no crash has met a subtree that was partly freed");
    });
}

#[test]
fn the_space_of_a_deleted_range_waits_for_its_views_and_then_comes_back_by_itself() {
    let db = new_disk().open(&threaded_options().checkpoint_interval(std::time::Duration::from_millis(20))).unwrap();
    let map = large(&db, &mut Dice::new(0));
    let view = db.begin_read().unwrap();
    db.delete_range(..).unwrap();
    fill(&db, &mut Map::new(), 0..2, 30_000, &mut Dice::new(1));
    assert!(db.check().unwrap().pages > 1000);
    model::assert_same(&model::read(&view, b"").unwrap(), &map);
    drop(view);
    wait_until("the pages are free", || db.stats().pages_used < 30);
}

#[test]
fn a_range_delete_makes_room_on_a_full_disk_though_a_view_holds_it() {
    let mut layouts = LAYOUTS.into_iter().cycle();
    for_seeds(6, |mut dice| {
        let dice = &mut dice;
        let disk = SimDisk::new(dice);
        let mut shape = Shape::of(layouts.next().unwrap(), dice);
        // The reserve is a few segments, and with the tiniest it has room for little more than the delete of one key.
        shape.tuning.segment_size = Tuning::default().segment_size;
        let db = disk.open(&shape.options(dice)).unwrap();
        large(&db, dice);
        if dice.percent(50) {
            db.shrink().unwrap();
        }
        disk.set_capacity(Some(disk.space()));
        let mut put = |number: usize| db.put(numbered(number), dice.bytes(1500));
        assert!(!refusal((6000..).try_for_each(&mut put), DiskFull, "make room").needs_reopen());
        let view = db.begin_read().unwrap();
        db.delete_range(..).unwrap();
        (0..1000).try_for_each(put).unwrap();
        refusal(model::read(&view, b""), Conflict, "too old");
        assert_eq!(db.check().unwrap().entries, 1000);
    });
}

#[test]
fn a_damaged_leaf_goes_with_its_deleted_range_and_only_its_large_values_stay() {
    for (layout, has_large_value) in LAYOUTS.into_iter().flat_map(|layout| [(layout, false), (layout, true)]) {
        let (disk, mut map, name) = (new_disk(), Map::new(), file_of_pages(layout));
        let db = disk.open(&plain_options().layout(layout)).unwrap();
        fill(&db, &mut map, 0..3000, 500, &mut Dice::new(0));
        if has_large_value {
            db.put([numbered(1500), vec![0]].concat(), [1; 9000]).unwrap();
        }
        drop(db);
        let (marker, bytes) = (&map[&numbered(1500)][100..116], disk.contents(name));
        let is_marker = |&at: &usize| bytes[at] == marker[0] && bytes[at..].starts_with(marker);
        (0..bytes.len()).filter(is_marker).for_each(|at| disk.flip(name, at, 0));
        let db = disk.open(&plain_options()).unwrap();
        refusal(db.get(numbered(1500)), Corrupt, "damaged");
        db.delete_range(numbered(10)..numbered(2990)).unwrap();
        db.shrink().unwrap();
        assert!(db.stats().pages_used < 10, "{:?}", db.stats());
        map.retain(|key, _| !(numbered(10)..numbered(2990)).contains(key));
        // This takes the freed pages again.
        fill(&db, &mut map, 3000..6000, 500, &mut Dice::new(1));
        if has_large_value {
            model::assert_same(&model::all(&db).unwrap(), &map);
            refusal(db.check(), Corrupt, "not in the tree");
        } else {
            model::assert_holds(&db, &map);
        }
    }
}

#[test]
fn a_view_sees_a_deleted_range_behind_many_later_keys() {
    let (db, dice, mut map) = (new_db(), &mut Dice::new(0), Map::new());
    fill(&db, &mut map, 0..3000, 100, dice);
    let view = db.begin_read().unwrap();
    db.delete_range(..).unwrap();
    fill(&db, &mut Map::new(), 0..6000, 10, dice);
    db.delete_range(..).unwrap();
    model::assert_same(&model::collect(view.range(..)).unwrap(), &map);
    let backwards = view.range(..).rev().map(|entry| entry.unwrap().value().to_vec());
    assert!(backwards.eq(map.into_values().rev()));
}

#[test]
fn a_scan_of_keys_reads_no_large_value() {
    let (disk, mut map) = (new_disk(), Map::new());
    let db = disk.open(&plain_options()).unwrap();
    fill(&db, &mut map, 0..50, 30_000, &mut Dice::new(0));
    db.checkpoint().unwrap();
    let fault = Fault::Error(std::io::ErrorKind::Other);
    disk.set_trap(Some(Trap { calls: &[Call::Read], ..Trap::at_change(fault, 0) }));
    assert!(db.range(..).keys().rev().collect::<Result<Vec<_>>>().unwrap().iter().eq(map.keys().rev()));
    assert!(db.range(..).next().unwrap().is_err(), "the trap catches no read of a value");
}
