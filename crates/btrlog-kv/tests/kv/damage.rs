//! Flipped bits and lost writes give an error or the right data, and never old or wrong data.

use std::ops::Range;

use btrlog_kv::internal::names::{MAPS, PACKED, PAGES, REDO, SUPER};
use btrlog_kv::{ErrorKind, Layout, Options};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Call, Fault, SimDisk, Trap};
use crate::file::BLOCK;
use crate::model::{self, Map, refusal};
use crate::tally::Tally;
use crate::workload::{
    LAYOUTS, Shape, Workload, file_of_pages, files, fill, new_disk, numbered, plain_options, threaded_options,
    wait_until,
};

/// Opens a database and reads it all. Returns whether it reports damage.
fn is_reported(disk: &SimDisk, options: &Options, map: &Map) -> bool {
    let result = disk.open(options).and_then(|db| {
        // Entry by entry, since what comes before an error must be right too.
        let mut expected = map.iter();
        for entry in db.range(..) {
            let (key, value) = model::pair(entry?);
            assert!(expected.next() == Some((&key, &value)), "old or wrong data");
        }
        assert!(expected.next().is_none(), "entries are missing");
        db.check()
    });
    result.map_err(|error| refusal::<()>(Err(error), ErrorKind::Corrupt, "damaged")).is_err()
}

fn is_flip_reported(disk: &SimDisk, options: &Options, map: &Map, name: &str, offset: usize, bit: usize) -> bool {
    struct Running<'a>(&'a str, usize, usize);
    impl Drop for Running<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                println!("bit {} of byte {} in {} was flipped", self.2, self.1, self.0);
            }
        }
    }
    let (copy, _running) = (disk.fork(), Running(name, offset, bit));
    copy.flip(name, offset, bit);
    is_reported(&copy, options, map)
}

fn places(bytes: &[u8], marker: &[u8]) -> Vec<usize> {
    (0..bytes.len()).filter(|&at| bytes[at] == marker[0] && bytes[at..].starts_with(marker)).collect()
}

#[test]
fn a_flipped_bit_anywhere_gives_an_error_or_the_right_data() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(40, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, shape) = (SimDisk::new(dice), Shape::random(dice));
        let options = shape.options(dice);
        let db = disk.open(&options).unwrap();
        Workload::random(dice, b"").run(&db, &mut map, 100);
        if dice.percent(50) {
            disk.crash(Fault::PowerCut);
        }
        drop(db);
        for &name in files(shape.layout) {
            for _ in 0..if [PACKED, PAGES, REDO].contains(&name) { 30 } else { 6 } {
                let Some(offset) = disk.telling_offset(name, dice) else { break };
                let is_reported = is_flip_reported(&disk, &options, &map, name, offset, dice.below(8));
                tally.note(if is_reported { name } else { "harmless flips" }, true);
            }
        }
    });
    println!("{tally:#?}");
    if is_whole {
        tally.require(10, &[PACKED, PAGES, REDO, MAPS[0], MAPS[1], "harmless flips"]);
    }
}

#[test]
fn a_flipped_bit_in_a_live_value_is_reported_by_check() {
    LAYOUTS.into_iter().for_each(flip_live_values);
}

fn flip_live_values(layout: Layout) {
    let (disk, dice, mut map, options) = (new_disk(), &mut Dice::new(0), Map::new(), plain_options().layout(layout));
    let name = file_of_pages(layout);
    let db = disk.open(&options).unwrap();
    fill(&db, &mut map, 0..300, 100, dice);
    fill(&db, &mut map, 300..302, 20_000, dice);
    db.checkpoint().unwrap();
    fill(&db, &mut map, 150..151, 100, dice);
    db.checkpoint().unwrap();
    assert_eq!(db.stats().deltas_written, 1);

    // In a base, in a delta, and in both ends of a large value.
    let pages = disk.contents(name);
    for (number, within) in [(0, 40), (150, 40), (299, 40), (300, 0), (301, 19_990)] {
        let copies = places(&pages, &map[&numbered(number)][within..][..8]);
        assert!(!copies.is_empty(), "value {number} is not in the file");
        let flip = || copies.iter().for_each(|&offset| disk.flip(name, offset, 0));
        flip();
        refusal(disk.fork().open(&options).unwrap().get(numbered(number)), ErrorKind::Corrupt, "damaged");
        refusal(disk.fork().open(&options).and_then(|db| db.check()), ErrorKind::Corrupt, "damaged");
        flip();
    }
    // It must read the disk, even if the page is in the cache.
    db.get(numbered(0)).unwrap();
    places(&pages, &map[&numbered(0)][40..48]).into_iter().for_each(|offset| disk.flip(name, offset, 0));
    refusal(db.check(), ErrorKind::Corrupt, "damaged");
}

/// The bytes of the log that `commit` changes.
fn record_of(disk: &SimDisk, commit: impl FnOnce()) -> Range<usize> {
    let before = disk.contents(REDO);
    commit();
    let after = disk.contents(REDO);
    let is_changed = |&at: &usize| before[at] != after[at];
    (0..before.len()).find(is_changed).unwrap()..(0..before.len()).rfind(is_changed).unwrap() + 1
}

#[test]
fn a_flipped_bit_in_the_last_redo_record_is_not_mistaken_for_a_torn_write() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(60, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, options) = (SimDisk::new(dice), Shape::random(dice).options(dice));
        // The record may be the first of the log, of a segment, after a checkpoint or after an opening.
        let mut db = disk.open(&options).unwrap();
        (0..dice.skewed(20)).for_each(|_| fill(&db, &mut map, 0..2, 30, dice));
        match dice.below(3) {
            0 => db.checkpoint().unwrap(),
            1 => db = db.close().and_then(|()| disk.open(&options)).unwrap(),
            _ => {}
        }
        let size = dice.pick(&[30, 1000, 3000, 9000]);
        let Range { start, end } = record_of(&disk, || fill(&db, &mut map, 1..2, size, dice));
        disk.crash(Fault::PowerCut);
        drop(db);
        for offset in (start..start + 40).chain((0..10).map(|_| dice.within(start..end))).chain([end - 1]) {
            let is_reported = is_flip_reported(&disk, &options, &map, REDO, offset, offset % 8);
            tally.note(if is_reported { "reported" } else { "mended or harmless" }, true);
        }
    });
    if is_whole {
        tally.require(100, &["reported", "mended or harmless"]);
    }
}

#[test]
fn any_damage_to_the_last_commit_is_reported_once_the_database_has_been_idle() {
    let (disk, mut map, options) = (new_disk(), Map::new(), threaded_options());
    let db = disk.open(&options).unwrap();
    fill(&db, &mut map, 0..1, 100, &mut Dice::new(0));
    wait_until("an empty record follows", || db.stats().log_syncs > 1);
    disk.crash(Fault::PowerCut);
    drop(db);
    let start = places(&disk.contents(REDO), &map[&numbered(0)])[0];
    (start..start + 100).for_each(|offset| disk.flip(REDO, offset, 0));
    assert!(is_reported(&disk, &options, &map));
}

#[test]
fn one_damaged_superblock_is_survived_and_two_are_reported() {
    let (disk, mut map, options) = (new_disk(), Map::new(), plain_options());
    fill(&disk.open(&options).unwrap(), &mut map, 0..100, 100, &mut Dice::new(0));
    for offset in (0..128).chain(BLOCK..BLOCK + 128) {
        assert!(!is_flip_reported(&disk, &options, &map, SUPER, offset, offset % 8));
    }
    // Opening repairs the one, so that the other can fail later.
    for offset in [20, BLOCK + 20] {
        disk.flip(SUPER, offset, 0);
        let db = disk.open(&options).unwrap();
        disk.crash(Fault::PowerCut);
        drop(db);
    }
    disk.flip(SUPER, 20, 0);
    assert!(is_flip_reported(&disk, &options, &map, SUPER, BLOCK + 20, 0));
}

/// Not of the redo log: without its last write, it is simply an earlier log.
#[test]
fn a_lost_write_of_a_checkpoint_gives_an_error_or_the_right_data() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(300, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, shape) = (SimDisk::new(dice), Shape::random(dice));
        let (options, pages) = (shape.options(dice).checkpoint_size(1 << 30), file_of_pages(shape.layout));
        let (db, mut workload) = (disk.open(&options).unwrap(), Workload::random(dice, b""));
        for _ in 0..dice.within(3..5) {
            db.checkpoint().unwrap();
            workload.run(&db, &mut map, 10);
        }
        let maps = if shape.layout == Layout::Sparse { MAPS } else { [pages; 2] };
        let name = dice.pick(&[pages, pages, pages, maps[0], maps[1], SUPER]);
        let after = if name == pages { dice.skewed(8) } else { dice.below(if name == SUPER { 2 } else { 1 }) };
        disk.set_trap(Some(Trap { fault: Fault::Lost, calls: &[Call::Write], file: Some(name), after }));
        db.close().unwrap();
        disk.set_trap(None);
        tally.note(if is_reported(&disk, &options, &map) { name } else { "harmless losses" }, disk.faults() > 0);
    });
    println!("{tally:#?}");
    if is_whole {
        tally.require(5, &[PACKED, PAGES, MAPS[0], MAPS[1], "harmless losses"]);
    }
}
