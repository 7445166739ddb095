//! Choosing a layout, and changing it.

use btrlog_kv::internal::OptionsExt;
use btrlog_kv::internal::names::REDO;
use btrlog_kv::{ErrorKind, Layout, Options, Policy, Release, Result};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Fault, SimDisk, Trap};
use crate::model::{self, Map, refusal};
use crate::workload::{LAYOUTS, Shape, Workload, files, fill, new_disk, plain_options};

fn convert(disk: &SimDisk, layout: Layout) -> Result<()> {
    plain_options().disk(disk.mount()).convert("simulated", layout)
}

fn other(layout: Layout) -> Layout {
    if layout == Layout::Packed { Layout::Sparse } else { Layout::Packed }
}

/// Returns its layout. Nothing may be left of the other.
fn assert_whole(disk: &SimDisk, map: &Map) -> Layout {
    let db = disk.open(&plain_options()).unwrap();
    model::assert_holds(&db, map);
    let (layout, mut expected) = (db.stats().layout, files(db.stats().layout).to_vec());
    expected.sort_unstable();
    assert_eq!(disk.names(), expected);
    layout
}

/// It has commits that only its log has.
fn crashed(layout: Layout, dice: &mut Dice) -> (SimDisk, Map) {
    let (disk, mut map) = (SimDisk::new(dice), Map::new());
    let db = disk.open(&Shape::of(layout, dice).options(dice)).unwrap();
    Workload::random(dice, b"").with_tables().run(&db, &mut map, 60);
    disk.crash(Fault::PowerCut);
    (disk, map)
}

#[test]
fn a_database_goes_from_one_layout_to_the_other_and_back() {
    for_seeds(30, |mut dice| {
        let first = dice.pick(&LAYOUTS);
        let (disk, mut map) = crashed(first, &mut dice);
        for layout in [other(first), first, first] {
            convert(&disk, layout).unwrap();
            assert_eq!(assert_whole(&disk, &map), layout);
            Workload::random(&mut dice, b"").run(&disk.open(&plain_options()).unwrap(), &mut map, 20);
        }
    });
}

#[test]
fn a_conversion_that_is_cut_short_at_any_step_leaves_the_database_whole() {
    for_seeds(4, |mut dice| {
        for layout in LAYOUTS {
            let (original, map) = crashed(layout, &mut dice);
            let mut outcomes = Vec::new();
            for after in 0.. {
                let disk = original.fork();
                let error = Fault::Error(std::io::ErrorKind::Other);
                disk.set_trap(Some(Trap::at_change(dice.pick(&[Fault::PowerCut, Fault::Kill, error]), after)));
                if convert(&disk, other(layout)).is_ok() && disk.faults() == original.faults() {
                    break;
                }
                outcomes.push(assert_whole(&disk.fork(), &map));
                convert(&disk, other(layout)).unwrap();
                disk.crash(Fault::PowerCut);
                assert_eq!(assert_whole(&disk, &map), other(layout));
            }
            assert!(LAYOUTS.iter().all(|layout| outcomes.contains(layout)), "{outcomes:?}");
        }
    });
}

#[test]
fn a_conversion_gives_the_local_logs_room_back() {
    for layout in LAYOUTS {
        let (disk, mut map) = (new_disk(), Map::new());
        let db = disk.open(&plain_options().layout(layout)).unwrap();
        let least = disk.space_of(REDO);
        fill(&db, &mut map, 0..2000, 500, &mut Dice::new(0));
        disk.crash(Fault::PowerCut);
        assert!(disk.space_of(REDO).0 > 1_000_000);
        convert(&disk, other(layout)).unwrap();
        assert_eq!(disk.space_of(REDO), least);
        assert_eq!(assert_whole(&disk, &map), other(layout));
    }
}

#[test]
fn a_conversion_without_room_leaves_nothing_behind() {
    for layout in LAYOUTS {
        let (disk, mut map) = (new_disk(), Map::new());
        fill(&disk.open(&plain_options().layout(layout)).unwrap(), &mut map, 0..2000, 500, &mut Dice::new(0));
        let before = disk.space();
        disk.set_capacity(Some(before + (500 << 10)));
        refusal(convert(&disk, other(layout)), ErrorKind::DiskFull, "make room");
        assert_eq!(disk.space(), before);
        assert_eq!(assert_whole(&disk, &map), layout);
    }
}

#[test]
fn a_new_database_is_packed_unless_its_settings_are_the_sparse_layouts() {
    let layout_of = |options: Options| new_disk().open(&options).unwrap().stats().layout;
    assert_eq!(layout_of(plain_options()), Layout::Packed);
    assert_eq!(layout_of(plain_options().policy(Policy::PAPER)), Layout::Sparse);
    assert_eq!(layout_of(plain_options().release(Release::Zero)), Layout::Sparse);
    let contradiction = plain_options().layout(Layout::Packed).policy(Policy::PAPER);
    refusal(new_disk().open(&contradiction), ErrorKind::Invalid, "only the sparse layout");
    refusal(convert(&new_disk(), Layout::Packed), ErrorKind::NotFound, "no database");

    let disk = new_disk();
    drop(disk.open(&plain_options()).unwrap());
    assert_eq!(disk.open(&plain_options().policy(Policy::PAPER)).unwrap().stats().layout, Layout::Packed);
    refusal(disk.open(&plain_options().layout(Layout::Sparse)), ErrorKind::Invalid, "convert");
}
