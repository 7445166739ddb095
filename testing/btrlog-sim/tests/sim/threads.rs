//! Nodes with several threads, between which logs move.

use std::time::Duration;

use btrlog_proto::format::settings::LogSettings;
use btrlog_sim::{Config, WriterId};

use crate::scene::{MOMENT, SECOND, Scene, Stage};

const PAUSE: Duration = Duration::from_millis(2);

/// With a record to each of four logs every [`PAUSE`], a cost of 400 µs keeps one thread busy for most of its time.
fn two_threads(datagram_cost_us: u64) -> Stage {
    let config = Config { threads: 2, datagram_cost: Duration::from_micros(datagram_cost_us), ..Config::default() };
    Stage { config, seeds: 4, ..Stage::segments_of(20_000) }
}

fn add_writers(scene: &mut Scene, count: usize, settings: LogSettings) -> Vec<WriterId> {
    let add = |index| {
        let log = scene.world.create(scene.old, &format!("other {index}"), settings);
        scene.world.take_over(scene.old, &log)
    };
    (0..count).map(add).collect()
}

fn four_writers(scene: &mut Scene) -> Vec<WriterId> {
    let settings = scene.world.manifest(&scene.log.name).settings;
    [add_writers(scene, 3, settings), vec![scene.writer]].concat()
}

/// Returns the most records that any writer had to wait for at once.
fn keep_appending(scene: &mut Scene, writers: &[WriterId], duration: Duration) -> u64 {
    let (end, mut pending_max) = (scene.world.now() + duration, 0);
    while scene.world.now() < end {
        for &writer in writers {
            let lsn = scene.world.append(writer, &[100]).unwrap();
            pending_max = pending_max.max(lsn.0 - scene.world.writer(writer).commit().0);
        }
        scene.world.run_for(PAUSE);
    }
    pending_max
}

/// For each node.
fn logs_on_second_thread(scene: &mut Scene) -> Vec<usize> {
    scene.nodes.iter().map(|&node| scene.world.replicas(node).filter(|(thread, _)| *thread == 1).count()).collect()
}

#[test]
fn a_hot_thread_gives_logs_away_and_clients_follow() {
    two_threads(450).play(|mut scene| {
        let writers = four_writers(&mut scene);
        // A slow disk write takes three pauses, and a record that a move had lost would wait for more than five.
        assert!(keep_appending(&mut scene, &writers, SECOND) <= 5, "a move stalled a log");
        assert_eq!(logs_on_second_thread(&mut scene), [2; 3]);
        let before = scene.world.stats;
        keep_appending(&mut scene, &writers, SECOND);
        assert_eq!(scene.world.stats.moves, before.moves);
        // Out of 3,000 appends to the second threads. What is left is the members' news of segments.
        assert!(scene.world.stats.passed_on - before.passed_on < 100);
        assert_eq!(scene.world.node(scene.nodes[0]).unwrap().load().open_logs, 4);
    });
}

#[test]
fn logs_stay_where_a_move_would_gain_nothing() {
    two_threads(100).play(|mut scene| {
        let writers = four_writers(&mut scene);
        keep_appending(&mut scene, &writers, SECOND);
        assert_eq!(scene.world.stats.moves, 0, "one thread keeps up");
    });
    two_threads(2000).play(|mut scene| {
        let writers = [scene.writer];
        keep_appending(&mut scene, &writers, SECOND);
        assert_eq!(scene.world.stats.moves, 0, "one log is the whole load");
    });
}

#[test]
fn the_well_known_port_is_enough_and_outlasts_the_others() {
    two_threads(450).play(|mut scene| {
        let writers = four_writers(&mut scene);
        keep_appending(&mut scene, &writers, SECOND);
        scene.world.network.blocks_thread_ports = true;
        keep_appending(&mut scene, &writers, 3 * MOMENT);
        assert!(keep_appending(&mut scene, &writers, 3 * MOMENT) <= 3);

        scene.world.network.blocks_thread_ports = false;
        for node in scene.abc() {
            scene.restart(node);
        }
        assert!(logs_on_second_thread(&mut scene).iter().all(|&count| count > 0));
        let end = scene.commit(5);
        assert_eq!((scene.fence().unwrap(), scene.count()), (end, end.0));
    });
}

#[test]
fn a_node_remembers_more_logs_than_one_region_can() {
    let mut stage = Stage { seeds: 1, ..two_threads(5) };
    // States take 16 KiB of each region: about 110 open logs.
    (stage.config.threads, stage.config.journal_size) = (3, 256 << 10);
    stage.play(|mut scene| {
        for index in 0..170 {
            let log = scene.world.create(scene.old, &format!("{index}"), LogSettings::default());
            let writer = scene.world.take_over(scene.old, &log);
            scene.world.commit(writer, 1, 10);
            scene.world.run_for(MOMENT / 5);
        }
        scene.restart(scene.nodes[0]);
        assert_eq!(scene.world.replicas(scene.nodes[0]).count(), 171);
    });
}

#[test]
fn the_threads_of_an_idle_node_sleep() {
    two_threads(450).play(|mut scene| {
        let writers = four_writers(&mut scene);
        keep_appending(&mut scene, &writers, SECOND);
        writers.iter().for_each(|&writer| scene.world.close(writer));
        scene.world.run_for(60 * SECOND);
        let before = scene.world.stats.events;
        scene.world.run_for(60 * SECOND);
        assert_eq!(scene.world.stats.events, before);
    });
}
