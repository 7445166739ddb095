//! A disk that stays full under a file that has given its spare room back, so that every write needs some.

use std::thread;

use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, ErrorKind, Layout, Options, Release};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Fault, SimDisk};
use crate::model::{self, Map, Writes, refusal};
use crate::tally::Tally;
use crate::workload::{LAYOUTS, Shape, Workload, fill, new_disk, numbered, plain_options, threaded_options, tiny};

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
    for_seeds(10, |mut dice| {
        let dice = &mut dice;
        let (disk, options) = (SimDisk::new(dice), Shape::random(dice).options(dice));
        let (mut db, mut map) = shrunk(&disk, &options, dice);
        let mut keys: Vec<_> = map.keys().cloned().collect();
        dice.shuffle(&mut keys);
        for key in keys {
            db.delete(&key).unwrap();
            map.remove(&key);
            // A database that is all but empty keeps no reserve while it is closed.
            if dice.percent(1) && map.len() > 20 {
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
    LAYOUTS.into_iter().for_each(outgrow_the_reserve);
}

fn outgrow_the_reserve(layout: Layout) {
    let disk = new_disk();
    let tuning = Tuning { segment_size: Tuning::default().segment_size, ..tiny() };
    let (db, mut map) = shrunk(&disk, &plain_options().layout(layout).tuning(tuning), &mut Dice::new(0));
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
    let is_whole = for_seeds(120, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let (disk, shape, mut workload) =
            (SimDisk::new(dice), Shape::random(dice), Workload::random(dice, b"").with_tables());
        let mut db = disk.open(&shape.options(dice)).unwrap();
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
            db = disk.open(&shape.options(dice)).unwrap();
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
    for_seeds(6, |mut dice| {
        let options = threaded_options().checkpoint_size(256 << 10);
        let options = match dice.pick(&LAYOUTS) {
            Layout::Sparse => options.release(dice.pick(&[Release::Keep, Release::Trim])),
            _ => options,
        };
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
