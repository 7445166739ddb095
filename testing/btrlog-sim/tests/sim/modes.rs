//! Logs without nodes, and the fallback to them.

use std::time::Duration;

use btrlog_proto::Lsn;
use btrlog_proto::admin::Trim;
use btrlog_proto::format::keys;
use btrlog_proto::format::settings::{LogSettings, Mode};
use btrlog_proto::reader::{Extension, Selection};

use crate::scene::{MOMENT, SECOND, Scene, Stage};

const FOLLOW: Selection = Selection { from: None, until: Lsn::MAX, extension: Extension::Follow };

fn stage(mode: Mode) -> Stage {
    Stage { settings: LogSettings { mode, ..LogSettings::DEFAULT }, zones: vec![], ..Stage::default() }
}

fn with_fallback() -> Stage {
    Stage { settings: LogSettings { falls_back: true, ..LogSettings::DEFAULT }, ..Stage::default() }
}

fn is_on_bucket(scene: &Scene) -> bool {
    scene.world.manifest(&scene.log.name).floor.is_some()
}

#[test]
fn a_writer_that_loses_every_node_falls_back_within_5_s_and_returns() {
    with_fallback().play(|mut scene| {
        scene.world.store.latency = Duration::from_millis(55);
        let follower = scene.world.read(scene.new, &scene.log, FOLLOW);
        scene.commit(100);
        scene.abc().into_iter().for_each(|node| scene.world.wipe(node));
        let began = scene.world.now();
        let end = scene.commit(1);
        assert!(scene.world.now().since(began) < 5 * SECOND && is_on_bucket(&scene));
        scene.world.expect("the follower has caught up", |world| world.reading(follower).next > Some(end));

        scene.abc().into_iter().for_each(|node| scene.world.start(node));
        scene.keep_committing(10 * SECOND);
        assert_eq!(scene.members().len(), 3);
        let end = scene.commit(1);
        scene.world.crash(scene.old);
        assert_eq!((scene.fence(), scene.count()), (Ok(end), end.0));
    });
}

#[test]
fn an_idle_writer_saves_the_last_copy_of_its_records() {
    with_fallback().play(|mut scene| {
        let end = scene.commit(100);
        scene.abc().into_iter().for_each(|node| scene.world.wipe(node));
        scene.world.run_for(5 * SECOND);
        scene.world.crash(scene.old);
        assert_eq!((scene.fence(), scene.count()), (Ok(end), 100));
    });
}

#[test]
fn neither_one_dead_node_nor_a_paused_writer_causes_a_fallback() {
    with_fallback().play(|mut scene| {
        scene.world.crash(scene.nodes[0]);
        scene.keep_committing(5 * SECOND);
        scene.append();
        scene.world.pause(scene.old);
        scene.world.run_for(5 * SECOND);
        scene.world.resume(scene.old);
        scene.keep_committing(SECOND);
        assert!(!scene.world.store.objects.keys().any(|key| key.contains("/slot/")));
    });
}

#[test]
fn a_bucket_writer_keeps_to_its_cap_on_puts() {
    let mut stage = stage(Mode::Bucket);
    (stage.settings.puts_per_second, stage.settings.puts_in_flight) = (50, 16);
    stage.play(|mut scene| {
        for _ in 0..2000 {
            let lsn = scene.append();
            scene.world.hurry(scene.writer, lsn);
            scene.world.run_for(Duration::from_millis(1));
        }
        assert!((95..=100 + 16).contains(&scene.world.stats.slots), "{}", scene.world.stats.slots);
    });
}

#[test]
fn a_takeover_stops_a_bucket_writer_that_is_faster_than_its_walk() {
    let mut stage = Stage { seeds: 3, ..stage(Mode::Bucket) };
    (stage.settings.puts_per_second, stage.settings.puts_in_flight) = (100_000, 64);
    stage.play(|mut scene| {
        scene.world.store.latency = Duration::from_millis(20);
        let mut new = None;
        for step in 0..40_000 {
            let Some(lsn) = scene.world.append(scene.writer, &[10]) else { break };
            scene.world.hurry(scene.writer, lsn);
            scene.world.run_for(Duration::from_micros(250));
            if step == 2000 {
                new = Some(scene.world.open(scene.new, &scene.log, true));
            }
        }
        assert!(scene.world.writer(scene.writer).is_finished(), "the old writer is still going after 10 s");
        // The two read the manifest each in its own time.
        scene.world.expect("the new writer has opened", |world| world.writer(new.unwrap()).opened().is_some());
        assert_eq!(scene.world.writer(new.unwrap()).opened(), Some(Ok(())));
    });
}

#[test]
fn objects_and_manifests_stay_small_and_few() {
    for mode in [Mode::Bucket, Mode::Chain] {
        Stage { seeds: 1, ..stage(mode) }.play(|mut scene| {
            let (key, mut size_max, mut objects_max) = (keys::manifest(&scene.log.name), 0, 0);
            for _ in 0..20_000 {
                scene.commit(1);
                size_max = size_max.max(scene.world.store.documents[&key].len());
                objects_max = objects_max.max(scene.world.store.objects.len());
            }
            println!("{mode:?}: at most {size_max} bytes in the manifest, and {objects_max} objects");
            assert!(size_max < 32 << 10 && objects_max < 600);
            assert_eq!(scene.count(), 20_000);
        });
    }
}

#[test]
fn a_busy_appender_lets_another_have_a_turn() {
    stage(Mode::Chain).play(|mut scene| {
        scene.world.store.latency = Duration::from_millis(20);
        let (log, mut guest) = (scene.log.clone(), None);
        for step in 0..5000 {
            scene.world.submit(scene.old, &log, &[20], None).unwrap();
            scene.world.run_for(Duration::from_millis(1));
            if step == 200 {
                guest = scene.world.submit(scene.new, &log, &[20], None);
            }
        }
        assert!(scene.world.outcome(guest.unwrap()).is_some_and(|outcome| outcome.is_ok()));
    });
}

#[test]
fn a_lost_blob_fails_no_append_until_commits_must_wait_and_a_trim_gets_past_it() {
    let mut stage = stage(Mode::Chain);
    (stage.config.client.inline_size, stage.config.client.fold_commits) = (100, 4);
    stage.play(|mut scene| {
        let log = scene.log.clone();
        let append = |scene: &mut Scene, size| {
            let id = scene.world.submit(scene.new, &log, &[size], None).unwrap();
            scene.world.run_for(5 * SECOND);
            scene.world.outcome(id)
        };
        assert_eq!(append(&mut scene, 200), Some(Ok(Lsn(1))));
        scene.world.distrust_store();
        scene.world.store.objects.clear();
        let requests = scene.world.store.requests;
        (2..=32).for_each(|lsn| assert_eq!(append(&mut scene, 20), Some(Ok(Lsn(lsn)))));
        assert!(scene.world.store.requests - requests < 60);
        assert_eq!(append(&mut scene, 20), None);
        scene.world.finish(scene.old, Trim::new(scene.log.clone(), Lsn(2), None)).unwrap();
        assert_eq!((append(&mut scene, 20), scene.count()), (Some(Ok(Lsn(34))), 33));
    });
}

#[test]
fn a_large_append_gets_its_turn_among_small_ones() {
    let mut stage = stage(Mode::Chain);
    stage.config.client.window_size = 1000;
    stage.play(|mut scene| {
        let log = scene.log.clone();
        scene.world.submit(scene.new, &log, &[20], None).unwrap();
        assert!(scene.world.submit(scene.new, &log, &[5000], None).is_some());
        assert!(scene.world.submit(scene.new, &log, &[20], None).is_none(), "the window is full");
    });
}

#[test]
fn an_idle_follower_asks_a_few_times_a_second_and_an_idle_writer_never() {
    for mode in [Mode::Bucket, Mode::Chain] {
        stage(mode).play(|mut scene| {
            scene.commit(3);
            let requests_in_10_s = |scene: &mut Scene| {
                scene.world.run_for(10 * MOMENT);
                let before = scene.world.store.requests;
                scene.world.run_for(10 * SECOND);
                scene.world.store.requests - before
            };
            assert_eq!(requests_in_10_s(&mut scene), 0);
            scene.world.read(scene.new, &scene.log, FOLLOW);
            assert!((40..80).contains(&requests_in_10_s(&mut scene)));
        });
    }
}
