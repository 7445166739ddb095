//! Kinds of fault that have cost other log systems data. `docs/understanding/safety.md` lists them all, with their
//! tests.

use std::time::Duration;

use btrlog_proto::admin::{Drain, Hold, Trim};
use btrlog_proto::format::keys;
use btrlog_proto::journal::{BLOCK_SIZE, HEAD_SIZE};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::tidy::Tidy;
use btrlog_proto::wire::Body;
use btrlog_proto::{ErrorKind, Lsn};

use crate::scene::{MOMENT, SECOND, Stage, is_append, play};

#[test]
fn a_fence_is_not_forgotten_when_nodes_are_replaced() {
    play(|mut scene| {
        let ([a, b, _], end) = (scene.abc(), scene.commit(7));
        scene.world.pause(scene.old);
        scene.world.take_over(scene.new, &scene.log);
        scene.replace(a);
        scene.replace(b);
        scene.world.resume(scene.old);
        let lsn = scene.append();
        assert_eq!(scene.world.sync(scene.writer, lsn).unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!(scene.world.writer(scene.writer).commit(), end);
    });
}

#[test]
fn an_incomplete_fence_lets_nothing_commit_past_the_end() {
    play(|mut scene| {
        let ([a, b, c], old, new) = (scene.abc(), scene.old, scene.new);
        scene.commit(7);
        // LSN 8 is on A, and on its way to B and C. The new writer hears from B and C alone.
        scene.world.network.filter = Some(Box::new(move |from, to, body| from == old && to != a && is_append(body)));
        let lsn = scene.append();
        scene.world.run_for(Duration::from_millis(5));
        scene.world.network.cut(new, a);
        assert_eq!(scene.fence(), Ok(Lsn(7)));
        [b, c].into_iter().for_each(|node| scene.restart(node));
        scene.world.release_held();
        assert_eq!(scene.world.sync(scene.writer, lsn).unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!(scene.count(), 7);
    });
}

#[test]
fn a_fence_that_races_an_append_to_the_disk_includes_it() {
    play(|mut scene| {
        scene.commit(7);
        scene.world.run_for(2 * SECOND);
        scene.world.config.disk_latency = SECOND / 2;
        let lsn = scene.append();
        scene.world.run_for(Duration::from_millis(1));
        assert_eq!(scene.world.writer(scene.writer).commit(), Lsn(7), "it waits for the disk");
        assert_eq!(scene.fence(), Ok(lsn));
        assert_eq!(scene.world.sync(scene.writer, lsn), Ok(()));
    });
}

#[test]
fn damage_is_not_taken_for_absence() {
    let flip_a_bit = |journal: &mut [u8]| {
        let is_record = |block: &&mut [u8]| block[150..].iter().take(30).any(|&byte| byte != 0);
        journal[HEAD_SIZE..].chunks_mut(BLOCK_SIZE).rfind(is_record).unwrap()[150] ^= 1;
    };
    let cut_short = |journal: &mut [u8]| journal[HEAD_SIZE + 2 * BLOCK_SIZE..].fill(0);
    for damage in [flip_a_bit, cut_short] {
        play(|mut scene| {
            let [a, b, c] = scene.abc();
            scene.commit(7);
            scene.world.network.cut(scene.old, c);
            let (end, id) = (scene.commit(1), scene.world.node_id(a));
            scene.world.crash(scene.old);
            scene.world.run_for(MOMENT);
            [a, b].into_iter().for_each(|node| scene.world.crash(node));
            damage(scene.world.journal(a));
            scene.world.start(a);
            assert_ne!(scene.world.node_id(a), id);

            assert_eq!(scene.fence().unwrap_err().kind, ErrorKind::Unavailable, "it waits for B");
            scene.world.start(b);
            assert_eq!(scene.fence(), Ok(end));
            assert_eq!(scene.count(), 8);
        });
    }
}

#[test]
fn one_frozen_node_does_not_block_a_takeover() {
    play(|mut scene| {
        let end = scene.commit(7);
        scene.world.pause(scene.nodes[2]);
        let began = scene.world.now();
        let writer = scene.world.take_over(scene.new, &scene.log);
        assert_eq!(scene.world.commit(writer, 1, 10), end + 1);
        assert!(scene.world.now().since(began) < 2 * MOMENT, "simulated time, far below any timeout");
    });
}

#[test]
fn every_ack_survives_a_power_cut_everywhere() {
    Stage { seeds: 200, ..Stage::segments_of(1024) }.play(|mut scene| {
        scene.commit(20);
        let lsn = scene.append();
        scene.world.append(scene.writer, &[3000; 8]);
        scene.world.sync(scene.writer, lsn).unwrap();
        let (acknowledged, ids) = (scene.world.writer(scene.writer).commit(), scene.members());
        scene.world.crash(scene.old);
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        assert!(scene.nodes.iter().all(|&node| ids.contains(&scene.world.node_id(node))), "a tear retires nobody");
        assert!(scene.fence().unwrap() >= acknowledged);
        assert!(scene.count() >= acknowledged.0);
    });
}

#[test]
fn a_failed_sync_is_no_vote() {
    Stage { seeds: 50, ..Stage::default() }.play(|mut scene| {
        let committed = scene.commit(3);
        let [sound, failing, frozen] = scene.abc();
        scene.world.pause(frozen);
        scene.world.run_for(MOMENT);
        scene.world.fail_next_sync(failing, 0);
        let lsn = scene.append();
        assert!(scene.world.run_until(MOMENT, |world| world.stats.failed_syncs == 1));
        assert_eq!(scene.world.writer(scene.writer).commit(), committed);

        // The commit needs the node that has failed, so that node must have the record for good.
        scene.world.sync(scene.writer, lsn).unwrap();
        scene.world.crash(scene.old);
        scene.world.crash(sound);
        scene.restart(failing);
        scene.restart(frozen);
        assert!(scene.fence().unwrap() >= lsn);
    });
}

#[test]
fn clean_up_never_acts_on_bad_metadata() {
    Stage::segments_of(1024).play(|mut scene| {
        let end = scene.commit(95);
        scene.world.run_for(SECOND);
        let (objects, key) = (scene.world.store.objects.clone(), keys::manifest(&scene.log.name));

        scene.world.store.fails_swaps = true;
        let trimmed = scene.world.finish(scene.new, Trim::new(scene.log.clone(), Lsn(90), None));
        assert_eq!(trimmed.unwrap_err().kind, ErrorKind::Unavailable);
        scene.world.store.heal();

        // A node's own records of its logs are destroyed, and the manifest is damaged and then missing.
        scene.world.distrust_store();
        let manifest = scene.world.store.documents.insert(key.clone(), "btrlog-manifest 1 0\n{}".into()).unwrap();
        scene.world.crash(scene.nodes[0]);
        scene.world.journal(scene.nodes[0])[HEAD_SIZE..][..BLOCK_SIZE].fill(7);
        scene.world.start(scene.nodes[0]);
        let tidied = scene.world.finish(scene.new, Tidy::new(scene.log.name.clone()));
        assert_eq!(tidied.unwrap_err().kind, ErrorKind::Corrupt);
        scene.world.run_for(30 * SECOND);
        scene.world.store.documents.remove(&key);
        scene.world.finish(scene.new, Tidy::new(scene.log.name.clone())).unwrap();
        scene.world.run_for(30 * SECOND);
        assert_eq!(scene.world.store.objects, objects);

        scene.world.store.documents.insert(key, manifest);
        assert_eq!(scene.fence(), Ok(end), "the nodes have kept their records too");
        assert_eq!(scene.count(), 95);
    });
}

#[test]
fn a_drain_amid_other_failures_waits_until_the_tail_is_safe() {
    play(|mut scene| {
        let [a, b, c] = scene.abc();
        let spare = scene.world.add_node(None);
        for other in [scene.old, scene.new, b, c, spare] {
            scene.world.network.cut(a, other);
        }
        scene.commit(10);
        let (id, epoch) = (scene.world.node_id(c), scene.epoch());
        scene.world.add_node(None);
        scene.world.run_for(MOMENT);
        scene.world.crash(b);
        scene.world.pause(scene.old);
        scene.world.launch(scene.new, Drain::new(id));
        scene.world.run_for(5 * SECOND);
        assert!(scene.world.has_pending_operations() && scene.epoch() == epoch, "only C can be asked");

        scene.world.start(b);
        scene.world.resume(scene.old);
        scene.keep_committing(3 * SECOND);
        assert!(!scene.world.has_pending_operations() && !scene.members().contains(&id));
        scene.world.wipe(c);
        let end = scene.commit(1);
        scene.world.network.heal();
        assert_eq!((scene.fence(), scene.count()), (Ok(end), end.0));
    });
}

#[test]
fn a_full_node_restarts_uploads_and_reclaims() {
    play(|mut scene| {
        scene.world.store.is_down = true;
        let lsn = scene.world.append(scene.writer, &[10_000; 200]).unwrap();
        for _ in 0..5 {
            scene.world.run_for(SECOND);
            assert!(scene.world.node(scene.nodes[0]).unwrap().load().busy_replies > 0);
            scene.abc().into_iter().for_each(|node| scene.restart(node));
        }
        assert!(scene.world.writer(scene.writer).commit() < lsn);
        scene.world.store.heal();
        assert_eq!(scene.world.sync(scene.writer, lsn), Ok(()));
        assert_eq!((scene.fence(), scene.count()), (Ok(lsn), 200));
    });
}

#[test]
fn a_member_whose_store_hangs_is_replaced() {
    Stage { zones: vec![None; 4], ..Stage::segments_of(50_000) }.play(|mut scene| {
        let member = scene.members()[0];
        let stuck = scene.nodes.iter().copied().find(|&node| scene.world.node_id(node) == member).unwrap();
        scene.world.store.hangs_for = [stuck].into();
        for _ in 0..150 {
            scene.world.commit(scene.writer, 2, 10_000);
            scene.world.run_for(MOMENT);
        }
        assert!(scene.members().len() == 3 && !scene.members().contains(&member));
    });
}

#[test]
fn a_stuck_uploader_is_relieved_and_throttles_only_its_log() {
    Stage::segments_of(50_000).play(|mut scene| {
        let quiet_log = scene.world.create(scene.new, "quiet", Default::default());
        let quiet = scene.world.take_over(scene.new, &quiet_log);
        // One of the three is the leader. It drops nothing on its peers' word, so it fills up, and they go on without
        // it.
        for stuck in scene.abc() {
            scene.world.store.hangs_for = [stuck].into();
            let (before, end) = (scene.floor(stuck), scene.world.commit(scene.writer, 200, 10_000));
            assert_eq!(scene.floor(stuck), before);
            assert!(scene.abc().into_iter().all(|node| node == stuck || scene.floor(node) > end - 50));
            scene.world.store.heal();
            scene.world.run_for(40 * SECOND);
        }

        // So that all three take part again.
        scene.writer = scene.world.take_over(scene.old, &scene.log);
        scene.world.run_for(SECOND);
        scene.world.store.hangs_for = scene.abc().into();
        let lsn = scene.world.append(scene.writer, &[10_000; 200]).unwrap();
        scene.world.run_for(SECOND);
        scene.world.commit(quiet, 100, 100);
        assert!(scene.world.writer(scene.writer).commit() < lsn);
        for node in scene.abc() {
            assert_eq!(scene.world.node(node).unwrap().load().throttled_log, Some(scene.log.id));
            assert!(scene.world.alarms(node).iter().all(|alarm| alarm.log == scene.log.name));
            assert!(scene.world.alarms(node).iter().any(|alarm| alarm.message.contains("throttled")));
        }
    });
}

#[test]
fn a_node_that_stops_during_a_write_acknowledges_nothing_and_the_others_carry_on() {
    play(|mut scene| {
        let ([a, _, c], old) = (scene.abc(), scene.old);
        scene.commit(7);
        scene.world.run_for(2 * SECOND);
        scene.world.network.cut(old, c);
        scene.world.config.disk_latency = Duration::from_millis(5);
        let lsn = scene.append();
        scene.world.run_for(Duration::from_millis(1));
        // As the driver does when the write reports an error.
        scene.world.crash(a);
        scene.world.run_for(SECOND);
        assert_eq!(scene.world.writer(scene.writer).synced(lsn), None, "B alone is no quorum");
        scene.world.network.heal();
        assert_eq!(scene.commit(1), lsn + 1);
    });
}

#[test]
fn housekeeping_does_not_evict_a_healthy_writer() {
    Stage::segments_of(1024).play(|mut scene| {
        for _ in 0..40 {
            let lsn = scene.commit(25);
            scene.world.launch(scene.new, Trim::new(scene.log.clone(), lsn - 30, None));
            scene.world.launch(scene.new, Trim::new(scene.log.clone(), lsn - 25, None));
            scene.world.launch(scene.new, Tidy::new(scene.log.name.clone()));
        }
        scene.world.expect("the trims have ended", |world| !world.has_pending_operations());
        assert_eq!((scene.epoch(), scene.count()), (1, 26));
    });
}

#[test]
fn retention_never_overtakes_a_reader_in_silence() {
    for is_held in [true, false] {
        Stage { seeds: 2, ..Stage::segments_of(20_000) }.play(|mut scene| {
            scene.world.commit(scene.writer, 1000, 10_000);
            scene.fence().unwrap();
            if is_held {
                scene.world.finish(scene.new, Hold::new(scene.log.clone(), "replay", Some(Lsn(500)))).unwrap();
            }
            let reader = scene.world.read(
                scene.old,
                &scene.log,
                Selection { from: Some(Lsn(500)), until: Lsn::MAX, extension: Extension::Whole },
            );
            scene.world.reading(reader).is_stalled = true;
            scene.world.run_for(SECOND);
            let first = scene.world.finish(scene.new, Trim::new(scene.log.clone(), Lsn(900), None)).unwrap();
            scene.world.unstall(reader);
            scene.world.expect("the replay ends", |world| world.reading(reader).outcome.is_some());
            let reading = scene.world.reading(reader);
            if is_held {
                assert_eq!((first, reading.count, &reading.outcome), (Lsn(500), 501, &Some(Ok(true))));
            } else {
                let error = reading.outcome.clone().unwrap().unwrap_err();
                assert!(
                    error.kind == ErrorKind::Trimmed && error.message.contains("the first record is 900"),
                    "{error}"
                );
            }
        });
    }
}

#[test]
fn a_fragmented_record_appears_once_and_whole_or_not_at_all() {
    let mut stage = Stage { seeds: 40, ..Stage::default() };
    (stage.config.journal_size, stage.config.record_size_max) = (8 << 20, 1 << 20);
    let (mut ends, mut fragments_max) = (std::collections::BTreeSet::new(), 0);
    stage.play(|mut scene| {
        let network = &mut scene.world.network;
        (network.loss_percent, network.duplicate_percent, network.straggler_percent) = (5, 20, 2);
        // The writer dies after more and more fragments, up to more than the record needs.
        fragments_max += 150;
        let (sent, limit) = (std::rc::Rc::new(std::cell::Cell::new(0)), fragments_max);
        let counter = sent.clone();
        network.filter = Some(Box::new(move |_, _, body| {
            counter.set(counter.get() + u32::from(matches!(body, Body::Fragment { .. })));
            false
        }));
        scene.world.append(scene.writer, &[1 << 20]);
        scene.world.run_until(5 * SECOND, |_| sent.get() >= limit);
        scene.world.crash(scene.old);

        let end = scene.fence().unwrap();
        assert_eq!(scene.count(), end.0);
        ends.insert(end.0);
    });
    assert_eq!(ends, [0, 1].into());
}

#[test]
fn a_large_record_is_recovered_soon_although_its_datagrams_overtake_each_other() {
    let mut stage = Stage::default();
    stage.config.journal_size = 8 << 20;
    stage.config.record_size_max = 1 << 20;
    stage.play(|mut scene| {
        let end = scene.world.commit(scene.writer, 1, 1 << 20);
        scene.world.crash(scene.old);
        let began = scene.world.now();
        assert_eq!(scene.fence(), Ok(end));
        assert!(scene.world.now().since(began) < SECOND, "in simulated time");
    });
}

#[test]
fn nodes_that_restart_into_a_throttling_store_back_off_say_why_and_recover() {
    Stage::segments_of(10 * (100 + 16)).play(|mut scene| {
        scene.commit(5);
        scene.world.store.is_down = true;
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        let (end, before) = (scene.commit(5), scene.world.store.refusals);
        scene.world.run_for(60 * SECOND);
        assert!(scene.world.store.refusals - before < 3 * 3 * 60, "at most a few requests a second from each node");
        for node in scene.abc() {
            assert!(scene.world.alarms(node).iter().any(|alarm| alarm.message.contains("503 Slow Down")));
        }
        scene.world.store.heal();
        scene.world.run_for(20 * SECOND);
        assert_eq!(scene.abc().map(|node| scene.floor(node)), [end; 3]);
        assert_eq!(scene.epoch(), 1);
    });
}
