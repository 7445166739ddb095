//! The packed layout: what it writes, what it takes, and that it gives room back.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use btrlog_kv::internal::names::{PACKED, SUPER};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, ErrorKind, Layout, Options};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Fault, SimDisk, Trap};
use crate::model::{self, Map, refusal};
use crate::workload::{
    NEVER, Shape, clear, durability, fill, new_disk, numbered, plain_options, threaded_options, tiny, wait_until,
};

/// A database of some megabytes then has as many segments as a large one has for each of its streams.
fn quick_options() -> Options {
    plain_options().durability(durability(false, NEVER)).checkpoint_size(1 << 20)
}

fn space(disk: &SimDisk) -> usize {
    disk.space_of(PACKED).0
}

#[test]
fn uniform_overwrites_write_and_take_little() {
    const COUNT: usize = 100_000;
    let (disk, dice) = (new_disk(), &mut Dice::new(0));
    let db = disk.open(&quick_options()).unwrap();
    let put =
        |number: usize, dice: &mut Dice| db.put(number.to_be_bytes(), [dice.bytes(60), vec![0; 60]].concat()).unwrap();
    let mut numbers: Vec<_> = (0..COUNT).collect();
    dice.shuffle(&mut numbers);
    numbers.into_iter().for_each(|number| put(number, dice));
    let written = || disk.written_to(PACKED) + disk.written_to(SUPER);
    let (mut before, mut peak) = (0, 0);
    for step in 0..2 * COUNT {
        put(dice.below(COUNT), dice);
        if step == COUNT {
            before = written();
        }
        if step > COUNT && step % 500 == 0 {
            peak = peak.max(space(&disk));
        }
    }
    let ratios = [written() - before, peak].map(|bytes| bytes as f64 / (128 * COUNT) as f64);
    println!("written and taken, for each byte: {ratios:?}; {:?}", db.stats());
    assert!(ratios[0] < 4.5 && ratios[1] < 1.2, "{ratios:?}");
}

#[test]
fn space_stays_bounded_under_any_pattern_of_writes() {
    const DATA: usize = 4 << 20;
    type Pattern = fn(usize, usize, &mut Dice) -> usize;
    let patterns: [(&str, Pattern); 6] = [
        ("uniform", |_, count, dice| dice.below(count)),
        ("one key", |_, _, _| 7),
        ("skewed", |_, count, dice| dice.skewed(count)),
        ("in order", |step, count, _| step % count),
        // Each segment gets a record that outlives all the others in it.
        (
            "hot among cold",
            |step, count, dice| if step % 20 == 0 { step / 20 % count } else { dice.below(200) * 97 % count },
        ),
        ("a moving window", |step, count, dice| (step / 8 + dice.below(count / 10)) % count),
    ];
    for (name, pattern) in patterns {
        for size in [300, 4500, 40_000] {
            let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
            let (db, count) = (disk.open(&quick_options()).unwrap(), DATA / size);
            fill(&db, &mut map, 0..count, size, dice);
            db.checkpoint().unwrap();
            let mut peak = 0;
            for step in 0..(4 * count).clamp(1000, 20_000) {
                let number = pattern(step, count, dice);
                fill(&db, &mut map, number..number + 1, size, dice);
                if step % 50 == 0 {
                    peak = peak.max(space(&disk));
                }
            }
            println!("{name}, {size} bytes: {:.2}", peak as f64 / DATA as f64);
            // Segments of 32 KiB lose a lot at their ends.
            assert!(peak < DATA * 5 / 2, "{name}, {size} bytes: {peak}");
            model::assert_holds(&db, &map);
        }
    }
}

#[test]
fn an_open_database_gives_deleted_datas_space_back_unasked() {
    for size in [500, 20_000] {
        let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
        let db = disk.open(&threaded_options().checkpoint_interval(Duration::from_millis(5))).unwrap();
        let count = (10 << 20) / size;
        fill(&db, &mut map, 0..count, size, dice);
        // What stays is spread over all segments.
        let doomed = (0..count).filter(|number| number % 20 != 0).map(|number| (numbered(number), None)).collect();
        model::commit(&db, &doomed).unwrap();
        model::apply(&mut map, doomed);
        wait_until("the file is small and short", || space(&disk) < 2 << 20 && disk.space_of(PACKED).1 < 4 << 20);
        model::assert_holds(&db, &map);
    }
}

#[test]
fn a_close_leaves_an_emptied_database_nearly_as_small_as_a_new_one() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let options = Options::default().tuning(Tuning { threads: false, ..Tuning::default() });
    let db = disk.open(&options).unwrap();
    assert!(disk.space_of(PACKED) <= (8192, 8192), "{:?}", disk.space_of(PACKED));
    fill(&db, &mut map, 0..10_000, 500, dice);
    fill(&db, &mut map, 10_000..10_100, 50_000, dice);
    db.checkpoint().unwrap();
    clear(&db, &mut map);
    db.close().unwrap();
    let (space, size) = disk.space_of(PACKED);
    assert!(space <= 256 << 10 && size <= 4 << 20, "{space} in {size}");
    model::assert_holds(&disk.open(&options).unwrap(), &map);
}

#[test]
fn many_short_openings_take_no_more_than_one() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    for round in 0..300 {
        fill(&disk.open(&plain_options()).unwrap(), &mut map, round % 50..round % 50 + 1, 1000, dice);
        assert!(space(&disk) < 800 << 10, "{} in round {round}", space(&disk));
    }
    model::assert_holds(&disk.open(&plain_options()).unwrap(), &map);
}

/// A database with dead records in most segments, and commits that no checkpoint has.
fn worn(disk: &SimDisk, options: &Options, dice: &mut Dice) -> (Db, Map) {
    let (db, mut map) = (disk.open(options).unwrap(), Map::new());
    fill(&db, &mut map, 0..1500, 400, dice);
    fill(&db, &mut map, 1500..1530, 10_000, dice);
    for _ in 0..400 {
        let number = dice.below(1530);
        fill(&db, &mut map, number..number + 1, if number < 1500 { 400 } else { 10_000 }, dice);
    }
    (db, map)
}

#[test]
fn a_crash_at_each_step_of_cleaning_loses_nothing() {
    for_seeds(3, |mut dice| {
        let dice = &mut dice;
        let (original, options) = (SimDisk::new(dice), Shape::of(Layout::Packed, dice).options(dice));
        let (db, map) = worn(&original, &options, dice);
        original.crash(Fault::Kill);
        drop(db);
        for after in 0.. {
            let disk = original.fork();
            let db = disk.open(&options).unwrap();
            let before = db.stats().segments_cleaned;
            disk.set_trap(Some(Trap::at_change(dice.pick(&[Fault::PowerCut, Fault::PowerCut, Fault::Kill]), after)));
            if db.shrink().is_ok() {
                assert!(db.stats().segments_cleaned > before && after > 5, "{after} steps: {:?}", db.stats());
                break;
            }
            drop(db);
            model::assert_holds(&disk.open(&options).unwrap(), &map);
        }
    });
}

#[test]
fn reads_stay_right_while_their_records_move() {
    let (disk, dice) = (new_disk(), &mut Dice::new(0));
    let options = quick_options().checkpoint_size(64 << 10).tuning(Tuning { threads: true, ..tiny() });
    let (db, mut map) = worn(&disk, &options, dice);
    let (steady, is_done) = (map.clone(), AtomicBool::new(false));
    thread::scope(|scope| {
        for mut dice in [dice.split(), dice.split()] {
            let (db, steady, is_done) = (&db, &steady, &is_done);
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    let key = numbered(dice.below(765) * 2);
                    assert_eq!(db.get(&key).unwrap().as_ref(), steady.get(&key));
                }
            });
        }
        while db.stats().segments_cleaned < 300 {
            let number = dice.below(765) * 2 + 1;
            fill(&db, &mut map, number..number + 1, if number < 1500 { 400 } else { 10_000 }, dice);
        }
        is_done.store(true, Relaxed);
    });
    model::assert_holds(&db, &map);
}

#[test]
fn cleaning_neither_hides_damage_nor_stops_at_it() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let db = disk.open(&plain_options()).unwrap();
    fill(&db, &mut map, 0..200, 5000, dice);
    db.checkpoint().unwrap();
    let marker = map.remove(&numbered(100)).unwrap();
    disk.flip(PACKED, disk.contents(PACKED).windows(16).position(|bytes| *bytes == marker[..16]).unwrap(), 0);
    for number in (0..200).filter(|&number| number != 100).cycle().step_by(2).take(1000) {
        fill(&db, &mut map, number..number + 1, 5000, dice);
    }
    db.shrink().unwrap();
    refusal(db.get(numbered(100)), ErrorKind::Corrupt, "damaged");
    refusal(db.check(), ErrorKind::Corrupt, "damaged");
    db.delete(numbered(100)).unwrap();
    model::assert_holds(&db, &map);
}
