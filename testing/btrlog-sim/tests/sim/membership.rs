//! Nodes come and go while writers go on.

use btrlog_proto::admin::{Drain, Fence};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::{ErrorKind, Lsn};

use crate::scene::{MOMENT, SECOND, Stage, play};

#[test]
fn replacing_every_node_under_load_loses_nothing() {
    play(|mut scene| {
        let follower = scene.world.read(
            scene.new,
            &scene.log,
            Selection { from: None, until: Lsn::MAX, extension: Extension::Follow },
        );
        let original = scene.members();
        for node in scene.abc() {
            scene.keep_committing(SECOND);
            scene.replace(node);
        }
        scene.keep_committing(SECOND);
        let end = scene.commit(1);
        scene.world.run_for(MOMENT);
        assert!(scene.members().iter().all(|id| !original.contains(id)));
        assert_eq!((scene.world.reading(follower).count, scene.count()), (end.0, end.0));
    });
}

#[test]
fn replacing_every_node_of_an_idle_log_loses_nothing() {
    play(|mut scene| {
        scene.commit(5);
        scene.world.crash(scene.old);
        for node in scene.abc() {
            scene.replace(node);
            scene.world.run_for(10 * SECOND);
        }
        assert_eq!((scene.fence(), scene.count()), (Ok(Lsn(5)), 5));
    });
}

#[test]
fn a_live_writer_outlives_all_its_members_at_once() {
    play(|mut scene| {
        scene.commit(5);
        scene.abc().into_iter().for_each(|node| scene.replace(node));
        assert_eq!((scene.commit(1), scene.epoch()), (Lsn(6), 2));
        assert_eq!((scene.fence(), scene.count()), (Ok(Lsn(6)), 6));
    });
}

#[test]
fn a_writer_moves_off_a_dead_node_only_if_there_is_a_spare() {
    play(|mut scene| {
        let dead = scene.world.node_id(scene.nodes[0]);
        scene.world.crash(scene.nodes[0]);
        scene.keep_committing(30 * SECOND);
        assert_eq!(scene.epoch(), 1);
        scene.world.add_node(None);
        scene.keep_committing(15 * SECOND);
        assert_eq!(scene.epoch(), 2);
        assert!(!scene.members().contains(&dead));
    });
}

#[test]
fn memory_only_nodes_are_not_chosen_while_there_are_enough_with_disks() {
    play(|mut scene| {
        let mut with_disks = scene.members();
        scene.world.config.memory_only = true;
        (0..3).for_each(|_| _ = scene.world.add_node(None));
        scene.world.crash(scene.nodes[0]);
        scene.keep_committing(5 * SECOND);
        scene.world.take_over(scene.new, &scene.log);
        with_disks.retain(|id| !scene.members().contains(id));
        assert_eq!((with_disks, scene.epoch()), (vec![], 2));
    });
}

#[test]
fn a_slow_takeover_does_not_open_its_epoch_on_a_node_that_was_drained_meanwhile() {
    play(|mut scene| {
        scene.commit(5);
        let drained = scene.members()[0];
        scene.world.store.upload_latency = 3 * SECOND;
        let writer = scene.world.open(scene.new, &scene.log, true);
        scene.world.run_for(MOMENT);
        scene.world.add_node(None);
        scene.world.run_for(MOMENT);
        scene.world.finish(scene.old, Drain::new(drained)).unwrap();
        scene.world.expect("the takeover ends", |world| world.writer(writer).opened().is_some());
        assert!(scene.members().len() == 3 && !scene.members().contains(&drained));
    });
}

#[test]
fn a_node_that_missed_a_close_finds_out() {
    Stage { seeds: 2, ..Stage::default() }.play(|mut scene| {
        scene.world.network.cut(scene.old, scene.nodes[0]);
        scene.world.close(scene.writer);
        let open_logs = |scene: &mut crate::scene::Scene| scene.world.node(scene.nodes[0]).unwrap().load().open_logs;
        scene.world.run_for(SECOND);
        assert_eq!(open_logs(&mut scene), 1);
        scene.world.run_for(scene.world.config.node.flush_age);
        assert_eq!(open_logs(&mut scene), 0);
    });
}

#[test]
fn epochs_spread_over_all_nodes() {
    Stage { zones: vec![None; 6], ..Stage::default() }.play(|mut scene| {
        for index in 1..20 {
            let log = scene.world.create(scene.old, &format!("log{index}"), Default::default());
            scene.world.take_over(scene.old, &log);
        }
        scene.world.run_for(MOMENT);
        let loads: Vec<_> = scene.nodes.iter().map(|&node| scene.world.node(node).unwrap().load().open_logs).collect();
        assert_eq!(loads, [10; 6]);
    });
}

#[test]
fn a_drain_is_refused_if_it_would_stop_a_log_and_a_live_node_is_not_forgotten() {
    play(|mut scene| {
        let [a, b, _] = scene.abc().map(|node| scene.world.node_id(node));
        scene.commit(3);
        assert_eq!(scene.world.finish(scene.new, Drain::and_forget(a)).unwrap_err().kind, ErrorKind::Conflict);
        assert_eq!(scene.world.finish(scene.new, Drain::new(a)).map(|it| it.closed), Ok(1));
        assert_eq!(scene.commit(1), Lsn(4));
        assert_eq!(scene.world.finish(scene.new, Drain::new(b)).unwrap_err().kind, ErrorKind::Conflict);
        assert_eq!(scene.world.finish(scene.new, Drain::and_forget(a)).map(|it| it.closed), Ok(0));
        assert_eq!(scene.world.finish(scene.new, LoadRegistry::default()).unwrap().nodes.len(), 2);
    });
}

#[test]
fn a_janitor_publishes_a_dead_writers_last_record() {
    play(|mut scene| {
        let end = scene.commit(5);
        scene.world.crash(scene.old);
        scene.world.run_for(5 * SECOND);
        assert_eq!(scene.members().len(), 3, "nobody is waiting, so the writer has its time");
        scene.world.run_for(15 * SECOND);
        assert_eq!((scene.members(), scene.count()), (vec![], end.0));
    });
}

#[test]
fn only_a_forced_close_gives_up_records_and_a_returning_node_cannot_bring_them_back() {
    play(|mut scene| {
        let [a, b, c] = scene.abc();
        scene.commit(5);
        scene.world.run_for(MOMENT);
        scene.world.network.cut(scene.old, c);
        scene.commit(5);
        scene.world.run_for(MOMENT);
        [scene.old, a, b].into_iter().for_each(|process| scene.world.crash(process));
        assert_eq!(scene.fence().unwrap_err().kind, ErrorKind::Unavailable);
        let forced = scene.world.finish(scene.new, Fence::new(scene.log.clone(), true)).unwrap();
        assert_eq!((forced.end, forced.is_forced), (Lsn(5), true));

        [a, b].into_iter().for_each(|node| scene.world.start(node));
        for _ in 0..20 {
            let writer = scene.world.take_over(scene.new, &scene.log);
            scene.world.commit(writer, 1, 7);
            scene.world.run_for(SECOND);
        }
        assert_eq!(scene.count(), 25);
        assert!(scene.world.manifest(&scene.log.name).closed[0].ending.forced, "the loss stays on the record");
    });
}
