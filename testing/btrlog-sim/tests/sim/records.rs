//! Batches, times, retention and reading in parts.

use std::time::Duration;

use btrlog_proto::admin::{Configure, Hold, Seek, Trim};
use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::quota::Quota;
use btrlog_proto::format::settings::{Choices, Compression, Mode, Retention};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::tidy::Expire;
use btrlog_proto::{ErrorKind, Lsn, Time};

use crate::scene::{MOMENT, SECOND, Scene, Stage, play};
use btrlog_proto::format::keys;

const MODES: [Mode; 3] = [Mode::Quorum, Mode::Bucket, Mode::Chain];

fn stage_in(mode: Mode, segment_size: u64) -> Stage {
    let mut stage = Stage::segments_of(segment_size);
    stage.settings.mode = mode;
    stage
}

fn first(scene: &Scene) -> Lsn {
    scene.world.manifest(&scene.log.name).trim_lsn
}

fn close(scene: &mut Scene) {
    scene.world.close(scene.writer);
    scene.world.expect("it has closed", |world| world.writer(scene.writer).is_finished());
}

#[test]
fn a_writer_that_dies_within_a_batch_leaves_all_of_it_or_none() {
    for mode in MODES {
        let (mut patience, mut counts) = (Duration::from_micros(20), Vec::new());
        Stage { seeds: 30, ..stage_in(mode, 1024) }.play(|mut scene| {
            scene.commit(1);
            scene.world.network.loss_percent = 40;
            let last = scene.world.append_batch(scene.writer, &[1000; 20]).unwrap();
            scene.world.run_for(patience);
            patience = patience * 3 / 2;
            scene.world.crash(scene.old);
            scene.world.network.loss_percent = 0;
            let end = scene.fence().unwrap();
            assert!(end == Lsn(1) || end == last, "{end}");
            counts.push(scene.count());
        });
        assert!(counts.contains(&21) && (counts.contains(&1) || mode != Mode::Quorum), "{mode:?}: {counts:?}");
    }
}

#[test]
fn a_batch_far_over_a_tenants_limit_commits() {
    let mut stage = Stage::default();
    let quota = Quota { unarchived_bytes: Some(2000), appends_per_second: Some(100), ..Quota::default() };
    stage.config.limits.insert(Prefix::new("log").unwrap(), quota);
    stage.play(|mut scene| {
        for _ in 0..3 {
            let last = scene.world.append_batch(scene.writer, &[100; 200]).unwrap();
            assert_eq!(scene.world.sync(scene.writer, last), Ok(()));
        }
        assert_eq!((scene.count(), scene.epoch()), (600, 1));
    });
}

#[test]
fn a_batch_that_takes_longer_than_the_timeout_is_not_given_up() {
    let mut stage = Stage { seeds: 3, ..Stage::default() };
    stage.config.client.timeout = 3 * SECOND;
    let quota = Quota { appends_per_second: Some(20), ..Quota::default() };
    stage.config.limits.insert(Prefix::new("log").unwrap(), quota);
    stage.play(|mut scene| {
        let began = scene.world.now();
        scene.world.append_batch(scene.writer, &[100; 200]).unwrap();
        close(&mut scene);
        assert!(scene.world.now().since(began) > 6 * SECOND);
        assert_eq!((scene.world.writer(scene.writer).finished(), scene.count()), (Some(Ok(())), 200));
    });
}

#[test]
fn time_does_not_fall_with_a_slow_clock_even_after_all_was_trimmed() {
    for mode in MODES {
        stage_in(mode, 1024).play(|mut scene| {
            scene.world.shift_clock(scene.old, 3600);
            let ahead = Time(scene.world.time().0 + 3_600_000_000);
            let end = scene.commit(15);
            scene.world.finish(scene.old, Trim::new(scene.log.clone(), end + 1, None)).unwrap();
            scene.world.crash(scene.old);
            scene.writer = scene.world.take_over(scene.new, &scene.log);
            scene.commit(2);
            assert_eq!(scene.world.finish(scene.new, Seek::new(scene.log.clone(), ahead, None)), Ok(end + 1));
        });
    }
}

#[test]
fn a_seek_takes_a_few_requests_among_thousands_of_segments() {
    Stage { seeds: 1, ..stage_in(Mode::Quorum, 1024) }.play(|mut scene| {
        let mut marks = Vec::new();
        for round in 0..400 {
            // The rate changes a hundredfold halfway.
            scene.world.run_for(if round < 200 { MOMENT / 10 } else { SECOND });
            marks.push((scene.world.time(), scene.world.commit(scene.writer, 20, 1100) - 19));
        }
        close(&mut scene);
        scene.world.run_for(100 * SECOND);
        assert!(scene.world.store.objects.len() > 5000);
        let outside = [(Time::FIRST, Lsn::FIRST), (scene.world.time(), Lsn(8001))];
        for (time, lsn) in marks.into_iter().step_by(37).chain(outside) {
            let before = scene.world.store.requests;
            assert_eq!(scene.world.finish(scene.new, Seek::new(scene.log.clone(), time, None)), Ok(lsn));
            let requests = scene.world.store.requests - before;
            assert!(requests <= 12, "{requests} requests for LSN {lsn}");
        }
    });
}

#[test]
fn one_cold_record_costs_one_block_where_the_store_serves_ranges() {
    let mut stage = Stage { seeds: 2, ..Stage::default() };
    stage.config.journal_size = 16 << 20;
    stage.settings.compression = Compression::None;
    stage.play(|mut scene| {
        scene.world.commit(scene.writer, 300, 10_000);
        close(&mut scene);
        scene.world.run_for(100 * SECOND);
        for (refuses_parts, sizes) in [(false, 10_000..260 << 10), (true, 3_000_000..3_100_000)] {
            scene.world.store.refuses_parts = refuses_parts;
            let before = scene.world.store.downloaded_size;
            let selection = Selection { from: Some(Lsn(150)), until: Lsn(151), extension: Extension::Whole };
            let scan = scene.world.read(scene.new, &scene.log, selection);
            scene.world.expect("the scan ends", |world| world.reading(scan).outcome.is_some());
            assert_eq!(scene.world.reading(scan).count, 1);
            assert!(sizes.contains(&(scene.world.store.downloaded_size - before)));
        }
    });
}

#[test]
fn retention_by_age_trims_old_segments_up_to_a_hold() {
    let mut stage = stage_in(Mode::Quorum, 1024);
    stage.settings.retention = Retention { age: Some(60), size: None };
    stage.play(|mut scene| {
        let expire = |scene: &mut Scene| {
            scene.world.finish(scene.new, Expire::new(scene.log.clone())).unwrap();
            first(scene)
        };
        scene.world.finish(scene.new, Hold::new(scene.log.clone(), "backup", Some(Lsn(4)))).unwrap();
        let old = scene.world.commit(scene.writer, 5, 1100);
        scene.world.run_for(50 * SECOND);
        scene.world.commit(scene.writer, 5, 1100);
        assert_eq!(expire(&mut scene), Lsn(1));
        scene.world.run_for(20 * SECOND);
        assert_eq!(expire(&mut scene), Lsn(4));
        scene.world.finish(scene.new, Hold::new(scene.log.clone(), "backup", None)).unwrap();
        assert_eq!(expire(&mut scene), old + 1);
        assert_eq!(scene.count(), 5);
    });
}

#[test]
fn a_writer_keeps_its_log_near_the_retained_size_in_every_mode() {
    for mode in MODES {
        let mut stage = Stage { seeds: 3, ..stage_in(mode, 1024) };
        stage.settings.retention = Retention { age: None, size: Some(20_000) };
        stage.settings.compression = Compression::None;
        stage.play(|mut scene| {
            (0..100).for_each(|_| _ = scene.world.commit(scene.writer, 2, 1000));
            close(&mut scene);
            let count = scene.count();
            assert!((18..=100).contains(&count), "{mode:?} keeps {count} records");
        });
    }
}

fn retain_size(scene: &mut Scene, size: Option<u64>) {
    let choices = Choices { retain_size: Some(size), ..Choices::default() };
    scene.world.finish(scene.new, Configure::new(scene.log.clone(), choices)).unwrap();
}

#[test]
fn passes_that_race_each_other_and_a_fold_keep_the_retained_size() {
    for mode in MODES {
        let mut stage = Stage { seeds: 20, ..stage_in(mode, 1024) };
        stage.settings.compression = Compression::None;
        stage.play(|mut scene| {
            (0..40).for_each(|_| _ = scene.world.commit(scene.writer, 1, 1100));
            retain_size(&mut scene, Some(10_000));
            for _ in 0..60 {
                scene.world.launch(scene.new, Expire::new(scene.log.clone()));
                let end = scene.world.commit(scene.writer, 1, 1100);
                assert!(first(&scene) + 8 <= end, "{mode:?} keeps only {}..={end}", first(&scene));
            }
            assert!(first(&scene) > Lsn(30));
        });
    }
}

#[test]
fn retention_does_not_go_by_a_manifest_that_was_put_back() {
    Stage::segments_of(1024).play(|mut scene| {
        scene.world.commit(scene.writer, 5, 1100);
        close(&mut scene);
        retain_size(&mut scene, Some(1));
        let (key, backup) = (keys::manifest(&scene.log.name), scene.world.back_up());
        retain_size(&mut scene, None);
        scene.writer = scene.world.take_over(scene.old, &scene.log);
        scene.world.commit(scene.writer, 5, 1100);
        close(&mut scene);
        scene.world.stop_checking();
        scene.world.store.documents.insert(key.clone(), backup.documents[&key].clone());

        let error = scene.world.finish(scene.new, Expire::new(scene.log.clone())).unwrap_err();
        assert_eq!((error.kind, &scene.world.store.documents[&key]), (ErrorKind::Corrupt, &backup.documents[&key]));
    });
}

#[test]
fn a_trim_stops_at_the_start_of_a_batch() {
    for mode in MODES {
        stage_in(mode, 1024).play(|mut scene| {
            scene.commit(2);
            let last = scene.world.append_batch(scene.writer, &[100; 50]).unwrap();
            scene.world.sync(scene.writer, last).unwrap();
            assert_eq!(scene.world.finish(scene.new, Trim::new(scene.log.clone(), last, None)), Ok(Lsn(3)));
            assert_eq!(scene.world.finish(scene.new, Trim::new(scene.log.clone(), last + 1, None)), Ok(last + 1));
        });
    }
}

#[test]
fn a_writer_that_is_fenced_while_it_trims_trims_nothing_after_that() {
    let mut patience = Duration::ZERO;
    let mut outcomes = Vec::new();
    Stage { seeds: 20, ..Stage::default() }.play(|mut scene| {
        let end = scene.commit(5);
        scene.world.trim_as(scene.writer, end);
        scene.world.run_for(patience);
        patience += Duration::from_millis(1);
        scene.world.pause(scene.old);
        scene.world.take_over(scene.new, &scene.log);
        let at_takeover = first(&scene);
        scene.world.resume(scene.old);
        scene.world.expect("the trim ends", |world| !world.has_pending_operations());
        assert_eq!(first(&scene), at_takeover);
        outcomes.push(at_takeover);
    });
    assert!(outcomes.contains(&Lsn(1)) && outcomes.contains(&Lsn(5)), "{outcomes:?}");
}

#[test]
fn a_fenced_writer_is_told_why_it_cannot_trim() {
    play(|mut scene| {
        let end = scene.commit(5);
        let ownership = scene.world.writer(scene.writer).ownership();
        scene.fence().unwrap();
        let trim = Trim::new(scene.log.clone(), end, None).by(Some(ownership));
        assert_eq!(scene.world.finish(scene.old, trim).unwrap_err().kind, ErrorKind::Fenced);
    });
}
