//! A full disk under a file with holes, where even a write in place needs room.

use std::thread;

use btrlog_kv::{Db, ErrorKind, Options, Release};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Fault, SimDisk};
use crate::model::{self, Map, Writes, refusal};
use crate::tally::Tally;
use crate::workload::{Layout, Workload, fill, new_disk, numbered, plain_options, threaded_options};

/// Another program takes every block that is free.
fn fill_disk(disk: &SimDisk) {
    disk.set_capacity(Some(disk.space()));
}

/// It has far more leaves than the reserve has room for.
fn shrunk(disk: &SimDisk, options: &Options, dice: &mut Dice) -> (Db, Map) {
    let (db, mut map) = (disk.open(options).unwrap(), Map::new());
    fill(&db, &mut map, 0..3000, 1000, dice);
    db.shrink().unwrap();
    fill_disk(disk);
    (db, map)
}

#[test]
fn deletes_go_on_without_end_after_a_shrink() {
    for_seeds(6, |mut dice| {
        let dice = &mut dice;
        let (disk, options) = (SimDisk::new(dice), Layout::random(dice).options(dice));
        let (mut db, mut map) = shrunk(&disk, &options, dice);
        let mut keys: Vec<_> = map.keys().cloned().collect();
        dice.shuffle(&mut keys);
        for key in keys {
            db.delete(&key).unwrap();
            map.remove(&key);
            if dice.percent(1) {
                if dice.percent(70) {
                    disk.crash(dice.pick(&[Fault::Kill, Fault::PowerCut]));
                }
                drop(db);
                db = disk.open(&options).unwrap();
                model::assert_same(&model::collect(db.range(..)).unwrap(), &map);
            }
            fill_disk(&disk);
        }
        model::assert_holds(&db, &map);
    });
}

#[test]
fn a_delete_that_outgrows_the_reserve_is_refused_and_smaller_ones_go_on() {
    let disk = new_disk();
    let (db, mut map) = shrunk(&disk, &plain_options(), &mut Dice::new(0));
    let writes: Writes = (0..3000).step_by(7).map(|number| (numbered(number), None)).collect();
    assert!(!refusal(model::commit(&db, &writes), ErrorKind::DiskFull, "fewer keys").needs_reopen());
    for part in writes.chunks(10) {
        model::commit(&db, &part.to_vec()).unwrap();
    }
    model::apply(&mut map, writes);
    model::assert_holds(&db, &map);
}

#[test]
fn no_commit_stops_the_handle_or_its_recovery() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(60, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, layout, mut workload) = (SimDisk::new(dice), Layout::random(dice), Workload::random(dice, b""));
        let mut db = disk.open(&layout.options(dice)).unwrap();
        workload.run(&db, &mut map, 100);
        db.shrink().unwrap();
        for _ in 0..10 {
            disk.set_capacity(Some(disk.space() + dice.pick(&[0, 0, 1 << 16, 1 << 20])));
            for _ in 0..dice.below(40) {
                let writes = workload.next(&map);
                match model::commit(&db, &writes) {
                    Ok(()) => drop(model::apply(&mut map, writes)),
                    error => assert!(!refusal(error, ErrorKind::DiskFull, "make room").needs_reopen()),
                }
                if dice.percent(3) {
                    db.shrink().unwrap();
                }
            }
            if dice.percent(70) {
                disk.crash(dice.pick(&[Fault::Kill, Fault::PowerCut]));
            }
            drop(db);
            db = disk.open(&layout.options(dice)).unwrap();
            model::assert_holds(&db, &map);
        }
        tally.merge(&disk.tally());
    });
    if is_whole {
        tally.require(100, &["writes without room", "kills", "power cuts"]);
    }
}

#[test]
fn threads_delete_together_while_checkpoints_trim() {
    for_seeds(3, |mut dice| {
        let options = threaded_options().release(dice.pick(&[Release::Keep, Release::Trim])).checkpoint_size(256 << 10);
        let disk = SimDisk::new(&mut dice);
        let (db, mut map) = shrunk(&disk, &options, &mut dice);
        let mut keys: Vec<_> = map.keys().cloned().collect();
        dice.shuffle(&mut keys);
        keys.truncate(1200);
        thread::scope(|scope| {
            for part in keys.chunks(300) {
                scope.spawn(|| part.iter().for_each(|key| db.delete(key).unwrap()));
            }
        });
        keys.iter().for_each(|key| drop(map.remove(key)));
        disk.crash(Fault::PowerCut);
        drop(db);
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    });
}
