//! Looking at the store before anything final, forgetting logs, and reads that are whole.

use std::time::Duration;

use btrlog_proto::admin::{DeleteLog, Readmit, Repair, Trim};
use btrlog_proto::format::keys::{self, ObjectKey};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::wire::Body;
use btrlog_proto::{ErrorKind, Lsn};

use crate::scene::{MOMENT, SECOND, Scene, Stage, play};

fn known_logs(scene: &mut Scene) -> usize {
    scene.abc().into_iter().map(|node| scene.world.replicas(node).count()).sum()
}

fn forgetful() -> Stage {
    let mut stage = Stage::default();
    stage.config.node.is_forgetful = true;
    stage
}

#[test]
fn nodes_serve_many_times_the_logs_that_they_have_room_for() {
    let mut stage = Stage { seeds: 1, ..Stage::default() };
    // Room for about 200.
    stage.config.journal_size = 256 << 10;
    stage.play(|mut scene| {
        for round in 0..2400 {
            // One name is used more often than its manifest can remember.
            let name = if round % 2 == 0 { "again".into() } else { format!("log {round}") };
            let log = scene.world.create(scene.new, &name, Default::default());
            let writer = scene.world.take_over(scene.new, &log);
            scene.world.commit(writer, 1, 10);
            scene.world.close(writer);
            scene.world.expect("it has closed", |world| world.writer(writer).is_finished());
            scene.world.abandon(writer);
            if round % 2 == 0 {
                scene.world.finish(scene.new, DeleteLog::new(log)).unwrap();
            }
            scene.world.run_for(MOMENT);
        }
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        assert!(known_logs(&mut scene) < 3 * 100, "{}", known_logs(&mut scene));
        assert_eq!(scene.commit(1), Lsn(1));
    });
}

#[test]
fn a_fence_outlasts_the_nodes_memory_of_it() {
    forgetful().play(|mut scene| {
        scene.commit(3);
        scene.world.pause(scene.old);
        assert_eq!(scene.fence(), Ok(Lsn(3)));
        scene.world.run_for(60 * SECOND);
        assert_eq!(known_logs(&mut scene), 0);
        scene.world.resume(scene.old);
        let lsn = scene.append();
        assert_eq!(scene.world.sync(scene.writer, lsn).unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!((known_logs(&mut scene), scene.count()), (0, 3));
    });
}

#[test]
fn a_node_keeps_a_closed_log_that_a_restored_store_shows_open() {
    forgetful().play(|mut scene| {
        scene.commit(3);
        let backup = scene.world.back_up();
        scene.world.close(scene.writer);
        let is_closed = |world: &mut btrlog_sim::World, node| world.replicas(node).all(|(_, it)| it.state.closed);
        scene.world.expect("all know of the close", |world| scene.nodes.iter().all(|&node| is_closed(world, node)));
        scene.world.put_back(&backup);
        scene.world.run_for(100 * SECOND);
        assert_eq!(known_logs(&mut scene), 3);
        let repaired = scene.world.finish(scene.new, Repair::new(scene.log.name.clone()));
        let nodes = scene.abc().map(|node| scene.world.node_id(node));
        scene.world.finish(scene.new, Readmit::new(nodes.into())).unwrap();
        assert_eq!(repaired.unwrap().lsns, Lsn(1)..Lsn(4), "no LSN is given out twice");
    });
}

#[test]
fn the_few_nodes_that_have_forgotten_a_log_give_a_restored_store_away_in_a_large_cluster() {
    for (replicas, write_quorum) in [(3, 2), (1, 1)] {
        let mut stage = Stage { zones: vec![None; 10], ..forgetful() };
        (stage.settings.replicas, stage.settings.write_quorum) = (replicas, write_quorum);
        stage.play(|mut scene| {
            let write_and_forget = |scene: &mut Scene| {
                scene.commit(3);
                scene.world.close(scene.writer);
                scene.world.run_for(60 * SECOND);
                assert!(scene.nodes.iter().all(|&node| scene.world.replicas(node).count() == 0));
            };
            write_and_forget(&mut scene);
            let backup = scene.world.back_up();
            scene.writer = scene.world.take_over(scene.old, &scene.log);
            write_and_forget(&mut scene);
            scene.world.put_back(&backup);
            scene.world.refresh_nodes();
            scene.world.run_for(SECOND);
            assert_eq!(scene.fence().unwrap_err().kind, ErrorKind::Corrupt);
        });
    }
}

#[test]
fn a_store_outage_just_after_an_opening_stalls_no_commit() {
    play(|mut scene| {
        scene.world.store.latency = Duration::from_millis(50);
        scene.writer = scene.world.take_over(scene.new, &scene.log);
        scene.world.store.is_down = true;
        let began = scene.world.now();
        scene.commit(1);
        assert!(scene.world.now().since(began) < MOMENT / 10);
    });
}

#[test]
fn a_scan_beside_a_busy_writer_neither_waits_nor_evicts_it() {
    play(|mut scene| {
        scene.world.store.latency = Duration::from_micros(100);
        for _ in 0..50 {
            let acknowledged = scene.commit(3);
            scene.append();
            let selection = Selection { from: Some(acknowledged), until: Lsn::MAX, extension: Extension::Whole };
            let scan = scene.world.read(scene.new, &scene.log, selection);
            // A slow write takes 6 ms, and the janitor, who would evict the writer, waits for a second.
            assert!(scene.world.run_until(MOMENT / 2, |world| world.reading(scan).outcome.is_some()));
            assert!(scene.world.reading(scan).outcome == Some(Ok(true)) && scene.world.reading(scan).count > 0);
        }
        assert_eq!(scene.epoch(), 1);
    });
}

#[test]
fn the_lost_manifest_of_a_log_that_was_trimmed_within_its_open_epoch_is_rebuilt() {
    Stage::segments_of(1024).play(|mut scene| {
        scene.commit(40);
        scene.world.run_for(SECOND);
        scene.world.finish(scene.new, Trim::new(scene.log.clone(), Lsn(25), None)).unwrap();
        let end = scene.commit(3);
        scene.world.crash(scene.old);
        scene.world.stop_checking();
        scene.world.store.documents.remove(&keys::manifest(&scene.log.name));

        scene.world.finish(scene.new, Repair::new(scene.log.name.clone())).unwrap();
        let first = scene.world.manifest(&scene.log.name).trim_lsn;
        assert!(Lsn::FIRST < first && first <= Lsn(25), "{first}");
        assert_eq!(scene.fence(), Ok(end));
    });
}

#[test]
fn a_scan_has_the_commit_that_its_dead_writer_never_announced() {
    play(|mut scene| {
        let (end, began) = (scene.commit(5), scene.world.now());
        scene.world.crash(scene.old);
        assert_eq!(scene.count(), end.0);
        assert!(scene.world.now().since(began) < 4 * SECOND);
    });
}

#[test]
fn a_repair_copies_no_part_of_a_batch_from_a_node_that_missed_the_rest() {
    play(|mut scene| {
        let (key, backup) = (keys::manifest(&scene.log.name), scene.world.back_up());
        scene.writer = scene.world.take_over(scene.old, &scene.log);
        // Each node misses the last record of one batch.
        let missed: Vec<_> = scene.abc().into_iter().zip([4, 8, 12].map(Lsn)).collect();
        scene.world.network.filter = Some(Box::new(
            move |_, to, body| matches!(body, Body::Append { first, records, .. } if !records.is_empty() && missed.contains(&(to, *first))),
        ));
        for _ in 0..3 {
            scene.commit(1);
            let last = scene.world.append_batch(scene.writer, &[1000; 3]).unwrap();
            scene.world.sync(scene.writer, last).unwrap();
        }
        scene.commit(1);
        scene.world.crash(scene.old);
        scene.world.stop_checking();
        scene.world.store.documents.insert(key.clone(), backup.documents[&key].clone());

        let repaired = scene.world.finish(scene.new, Repair::new(scene.log.name.clone())).unwrap();
        assert_eq!((repaired.lsns, repaired.missing), (Lsn(1)..Lsn(14), vec![]));
        assert!(repaired.findings.iter().any(|it| it.starts_with("copied records")), "{:?}", repaired.findings);
        for key in scene.world.store.objects.keys() {
            if let Some((_, ObjectKey::Segment(segment))) = keys::parse(&keys::folder(&scene.log.name), key) {
                assert!(segment.lsns.end.0 % 4 == 1 || segment.lsns.end.0 % 4 == 2, "{key} ends within a batch");
            }
        }
    });
}
