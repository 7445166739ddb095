//! Back-pressure, congestion and slow nodes. All times are simulated.

use std::time::Duration;

use btrlog_proto::Lsn;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::limits::{JOURNAL_SIZES, RECORD_SIZE_MAX};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_sim::{Config, World};

use crate::scene::{MOMENT, SECOND, Stage, play};

#[test]
fn a_store_outage_lets_a_writer_go_on_to_a_bound_then_wait_then_recover() {
    let mut stage = Stage::segments_of(50_000);
    stage.config.client.window_size = 100_000;
    stage.play(|mut scene| {
        scene.world.store.is_down = true;
        scene.world.commit(scene.writer, 300, 1000);
        while scene.world.append(scene.writer, &[1000; 50]).is_some() {
            scene.world.run_for(SECOND);
        }
        let (stalled, journal_size) = (scene.world.writer(scene.writer).commit(), scene.world.config.journal_size);
        scene.world.run_for(100 * SECOND);
        assert_eq!(scene.world.writer(scene.writer).commit(), stalled);
        assert!(
            scene.nodes.iter().all(|&node| scene.world.node(node).unwrap().load().unarchived_size <= journal_size / 2)
        );

        scene.world.store.heal();
        let end = scene.world.commit(scene.writer, 2000, 1000);
        assert_eq!(scene.epoch(), 1, "no janitor took the wait for a death");
        assert_eq!((scene.fence(), scene.count()), (Ok(end), end.0));
    });
}

#[test]
fn a_frozen_node_never_stalls_the_quorum_and_is_useful_when_it_thaws() {
    Stage::segments_of(50_000).play(|mut scene| {
        let [a, _, c] = scene.abc();
        scene.world.pause(c);
        // As long as the nodes have room, which takes uploads by the other two.
        for _ in 0..300 {
            let began = scene.world.now();
            scene.world.commit(scene.writer, 5, 1000);
            assert!(scene.world.now().since(began) < MOMENT / 2);
            scene.world.run_for(MOMENT / 2);
        }
        scene.world.resume(c);
        scene.world.crash(a);
        let began = scene.world.now();
        scene.commit(1);
        assert!(scene.world.now().since(began) < SECOND);
    });
}

#[test]
fn the_smallest_journal_takes_the_largest_records_through_outages_and_crashes() {
    let mut stage = Stage { seeds: 2, ..Stage::default() };
    (stage.config.journal_size, stage.config.record_size_max) = (*JOURNAL_SIZES.start(), RECORD_SIZE_MAX);
    (stage.config.datagram_size, stage.config.write_blocks) = (8952, 256);
    stage.config.disk_latency = Duration::from_millis(2);
    stage.play(|mut scene| {
        // This record stays in the journal while the other log laps it.
        scene.world.commit(scene.writer, 1, RECORD_SIZE_MAX);
        let busy_log = scene.world.create(scene.new, "busy", Default::default());
        let busy = scene.world.take_over(scene.new, &busy_log);
        for round in 0..120 {
            scene.world.store.is_down = round % 40 >= 25;
            scene.world.append(busy, &[100, RECORD_SIZE_MAX, 100]);
            scene.world.run_for(Duration::from_millis(5 + round * 7 % 40));
            scene.restart(scene.nodes[0]);
        }
        scene.world.store.heal();
        // Only the node that has been crashing can make the quorum now.
        scene.world.crash(scene.nodes[1]);
        scene.world.crash(scene.old);
        let end = scene.world.commit(busy, 8, RECORD_SIZE_MAX);
        assert_eq!(scene.world.read_all(scene.new, &busy_log), Ok(end.0));
        assert_eq!((scene.fence(), scene.count()), (Ok(Lsn(1)), 1));
    });
}

#[test]
fn a_close_that_failed_for_want_of_the_store_can_be_repeated() {
    play(|mut scene| {
        scene.commit(5);
        for is_down in [true, false] {
            scene.world.store.is_down = is_down;
            scene.world.close(scene.writer);
            scene.world.expect("the close ends", |world| world.writer(scene.writer).is_finished());
            assert_eq!(scene.world.writer(scene.writer).finished().unwrap().is_err(), is_down);
        }
        assert_eq!((scene.world.manifest(&scene.log.name).owner, scene.count()), (None, 5));
    });
}

#[test]
fn a_long_pause_does_not_slow_later_retransmissions() {
    play(|mut scene| {
        scene.append();
        scene.world.pause(scene.old);
        scene.world.run_for(8 * SECOND);
        scene.world.resume(scene.old);
        scene.world.run_for(MOMENT);
        scene.commit(1);
        scene.world.run_for(MOMENT);
        scene.world.network.loss_percent = 100;
        let (lsn, began) = (scene.append(), scene.world.now());
        scene.world.network.heal();
        scene.world.sync(scene.writer, lsn).unwrap();
        assert!(scene.world.now().since(began) < MOMENT);
    });
}

#[test]
fn an_idle_log_neither_loses_its_record_nor_stops_the_ring() {
    Stage { seeds: 3, ..Stage::default() }.play(|mut scene| {
        scene.commit(1);
        let busy_log = scene.world.create(scene.new, "busy", Stage::segments_of(20_000).settings);
        let busy = scene.world.take_over(scene.new, &busy_log);
        (0..3000).for_each(|_| _ = scene.world.commit(busy, 1, 100));
        assert_eq!(scene.floor(scene.nodes[0]), Lsn(0), "ten laps have not forced it into the store");
        scene.world.crash(scene.old);
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        assert_eq!((scene.fence(), scene.count()), (Ok(Lsn(1)), 1));
    });
}

#[test]
fn a_commit_takes_one_round_trip_and_no_store_request() {
    let mut stage = Stage::default();
    stage.config.memory_only = true;
    stage.play(|mut scene| {
        let (latency, requests) = (Duration::from_millis(2), scene.world.store.requests);
        scene.world.network.latency = latency;
        for _ in 0..100 {
            let began = scene.world.now();
            scene.commit(3);
            assert!(scene.world.now().since(began) < 3 * latency);
        }
        assert_eq!(scene.world.store.requests, requests);
    });
}

#[test]
fn an_idle_writers_last_commit_is_pushed_to_followers() {
    play(|mut scene| {
        let follower = scene.world.read(
            scene.new,
            &scene.log,
            Selection { from: None, until: Lsn::MAX, extension: Extension::Follow },
        );
        for round in 1..=20 {
            scene.world.run_for(Duration::from_millis(137 * round));
            scene.commit(1);
            scene.world.run_for(Duration::from_millis(2));
            assert_eq!(scene.world.reading(follower).count, round);
        }
    });
}

#[test]
fn large_records_commit_over_a_round_trip_of_seconds() {
    play(|mut scene| {
        scene.commit(10);
        scene.world.network.latency = SECOND;
        assert_eq!(scene.world.commit(scene.writer, 5, 10_000), Lsn(15));
    });
}

#[test]
fn many_stalled_writers_share_their_looks_at_the_registry() {
    Stage { seeds: 1, ..Stage::default() }.play(|mut scene| {
        let logs: Vec<_> =
            (0..200).map(|at| scene.world.create(scene.old, &format!("log{at}"), Default::default())).collect();
        let writers: Vec<_> = logs.iter().map(|log| scene.world.take_over(scene.old, log)).collect();
        scene.abc().into_iter().for_each(|node| scene.world.crash(node));
        let before = scene.world.store.requests;
        writers.iter().for_each(|&writer| _ = scene.world.append(writer, &[10]));
        scene.world.run_for(10 * SECOND);
        assert!(scene.world.store.requests - before < 50);
        scene.abc().into_iter().for_each(|node| scene.world.start(node));
        assert!(writers.iter().all(|&writer| scene.world.sync(writer, Lsn(1)).is_ok()));
    });
}

#[test]
fn a_path_that_swallows_large_datagrams_is_still_written_and_read() {
    play(|mut scene| {
        scene.world.network.black_hole_above = Some(1280);
        scene.world.commit(scene.writer, 20, 10_000);
        assert_eq!((scene.fence(), scene.count()), (Ok(Lsn(20)), 20));
    });
}

/// Eight clients append 8 MB to a disk that takes 16 MB/s. Returns how long a quiet log's commits take meanwhile, how
/// long it all takes, and how often a node has said BUSY: all from the run whose quiet commits are the median.
fn overload(backlog_size_max: usize) -> (Duration, Duration, u64) {
    let mut runs = Vec::new();
    let mut config = Config { journal_size: 32 << 20, disk_latency: Duration::from_millis(2), ..Config::default() };
    config.node.backlog_size_max = backlog_size_max;
    Stage { config, seeds: 15, ..Stage::default() }.play(|mut scene| {
        let open = |index| {
            let client = scene.world.add_client(None, false);
            let log = scene.world.create(client, &format!("heavy {index}"), LogSettings::default());
            scene.world.take_over(client, &log)
        };
        let heavy: Vec<_> = (0..8).map(open).collect();
        heavy.iter().for_each(|&writer| _ = scene.world.commit(writer, 1, 10));
        let began = scene.world.now();
        heavy.iter().for_each(|&writer| _ = scene.world.append(writer, &[1000; 1000]).unwrap());
        scene.world.run_for(MOMENT);
        (0..3).for_each(|_| _ = scene.commit(1));
        let quiet = scene.world.now().since(began + MOMENT) / 3;
        let is_done = |world: &mut World| heavy.iter().all(|&writer| world.writer(writer).commit() == Lsn(1001));
        assert!(!is_done(&mut scene.world) && scene.world.run_until(10 * SECOND, is_done));
        let busy_replies = scene.world.node(scene.nodes[0]).unwrap().load().busy_replies;
        runs.push((quiet, scene.world.now().since(began), busy_replies));
    });
    runs.sort_unstable();
    runs[runs.len() / 2]
}

#[test]
fn heavy_writers_are_shed_so_that_a_quiet_log_stays_fast() {
    let (quiet, _, busy_replies) = overload(usize::MAX);
    assert!(quiet > MOMENT / 2 && busy_replies == 0, "{quiet:?}");
    let (quiet, all, busy_replies) = overload(256 << 10);
    // With the disk's slow writes, the queue takes 21 ms on average, and all the records take 670 ms.
    assert!(quiet < 2 * MOMENT / 5 && all < 8 * MOMENT && busy_replies > 0, "{quiet:?} and {all:?}");
}
