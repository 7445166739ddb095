//! Encryption over long times and through faults, and tenants' limits.

use std::time::Duration;

use btrlog_proto::admin::{Fence, Status};
use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::quota::Quota;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::secure::{Keyring, Rights, Secret};
use btrlog_proto::{ErrorKind, Lsn};
use btrlog_sim::{Config, Process, World, WriterId};

use crate::scene::{MOMENT, SECOND, Scene, Stage};

fn encrypted() -> Stage {
    Stage { config: Config { is_encrypted: true, ..Config::default() }, seeds: 3, ..Stage::default() }
}

fn handshakes(world: &mut World, client: Process) -> u64 {
    let now = world.now();
    world.client(client).unwrap().stats(now).handshakes
}

#[test]
fn sessions_are_renewed_without_a_pause() {
    Stage { seeds: 1, ..encrypted() }.play(|mut scene| {
        for _ in 0..35 * 6 {
            let began = scene.world.now();
            scene.commit(1);
            assert!(scene.world.now().since(began) < MOMENT / 10, "in simulated time");
            scene.world.run_for(10 * SECOND);
        }
        assert_eq!((handshakes(&mut scene.world, scene.old), scene.epoch()), (4 * 3, 1));
    });
}

#[test]
fn an_idle_writer_outlives_its_sessions_and_a_restart_of_every_node() {
    encrypted().play(|mut scene| {
        scene.commit(1);
        scene.world.run_for(3600 * SECOND);
        scene.commit(1);
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        let began = scene.world.now();
        assert_eq!(scene.commit(1), Lsn(3));
        assert!(scene.world.now().since(began) < MOMENT, "in simulated time");
        assert_eq!((scene.epoch(), scene.fence(), scene.count()), (1, Ok(Lsn(3)), 3));
    });
}

/// The state machines leave the scope to the nodes, as a client that has been tampered with would.
#[test]
fn the_nodes_stop_a_fence_with_a_weak_foreign_or_forged_key() {
    encrypted().play(|mut scene| {
        let secret = scene.world.config.secret().unwrap();
        let mut forged = Secret::from_bytes([2; 32]).issue(Rights::Admin, Prefix::ALL);
        forged.secret = secret.fingerprint();
        let other = Prefix::new("other/").unwrap();
        for key in [secret.issue(Rights::Read, Prefix::ALL), secret.issue(Rights::Admin, other), forged] {
            for force in [false, true] {
                let (client, began) = (scene.world.add_client(None, false), scene.world.now());
                scene.world.client(client).unwrap().set_keys(Keyring(vec![key.clone()]));
                let refusal = scene.world.finish(client, Fence::new(scene.log.clone(), force)).unwrap_err();
                assert_eq!(refusal.kind, ErrorKind::Unauthorized, "{refusal}");
                assert!(scene.world.now().since(began) < 2 * SECOND, "in simulated time");
                scene.commit(1);
            }
        }
        assert_eq!(scene.epoch(), 1);
    });
}

#[test]
fn a_client_tries_its_older_key_on_nodes_that_lack_the_newer_secret() {
    encrypted().play(|mut scene| {
        let secrets = [Secret::from_bytes([2; 32]), scene.world.config.secret().unwrap()];
        let keys = secrets.map(|secret| secret.issue(Rights::Admin, Prefix::ALL));
        scene.world.client(scene.new).unwrap().set_keys(Keyring(keys.into()));
        assert!(scene.world.finish(scene.new, Status::default()).unwrap().iter().all(|(_, load)| load.is_some()));
    });
}

/// The scene's own log has no tenant. Returns the writers of `count` logs that have.
fn limited(quota: Quota, count: usize, script: impl Fn(Scene, Vec<WriterId>)) {
    let limits = [(Prefix::new("t/").unwrap(), quota)].into();
    let config = Config { limits, threads: 2, journal_size: 8 << 20, ..Config::default() };
    let mut stage = Stage { config, seeds: 3, ..Stage::default() };
    stage.config.node.is_restless = true;
    stage.play(|mut scene| {
        let open = |index| {
            let log = scene.world.create(scene.new, &format!("t/{index}"), LogSettings::default());
            scene.world.take_over(scene.new, &log)
        };
        let writers = (0..count).map(open).collect();
        script(scene, writers)
    });
}

fn committed(scene: &mut Scene, writers: &[WriterId]) -> u64 {
    writers.iter().map(|&writer| scene.world.writer(writer).commit().0).sum()
}

/// Keeps the scene's own log busy meanwhile, and checks that its commits stay fast.
fn run_beside(scene: &mut Scene, duration: Duration) {
    let end = scene.world.now() + duration;
    while scene.world.now() < end {
        let began = scene.world.now();
        scene.commit(1);
        assert!(scene.world.now().since(began) < MOMENT / 2, "in simulated time");
        scene.world.run_for(MOMENT / 2);
    }
}

#[test]
fn a_tenant_gets_its_rate_over_all_its_logs_and_little_is_sent_for_nothing() {
    let appends = Quota { appends_per_second: Some(200), ..Quota::default() };
    let bytes = |rate| Quota { bytes_per_second: Some(rate), ..Quota::default() };
    for (quota, size, rate) in [(appends, 100, 200), (bytes(50_800), 500, 100), (bytes(500_000), 10_000, 50)] {
        limited(quota, 3, |mut scene, writers| {
            writers.iter().for_each(|&writer| _ = scene.world.append(writer, &vec![size; 12 * rate]).unwrap());
            run_beside(&mut scene, SECOND);
            let sent = |scene: &mut Scene| {
                let now = scene.world.now();
                scene.world.client(scene.new).unwrap().stats(now).nodes[0].traffic.direct
            };
            let before = (committed(&mut scene, &writers), sent(&mut scene));
            run_beside(&mut scene, 10 * SECOND);
            let (count, sent) = (committed(&mut scene, &writers) - before.0, sent(&mut scene) - before.1);
            println!("{quota:?}: {count} records in 10 s, for {sent} bytes to one node");
            assert!((9 * rate..=11 * rate).contains(&(count as usize)), "{count} records");
            assert!(sent < 8 * count * size as u64, "{sent} bytes");
        });
    }
}

#[test]
fn a_tenant_at_its_unarchived_limit_waits_for_the_store_and_others_do_not() {
    limited(Quota { unarchived_bytes: Some(100_000), ..Quota::default() }, 2, |mut scene, writers| {
        scene.world.store.is_down = true;
        writers.iter().for_each(|&writer| _ = scene.world.append(writer, &[1000; 500]).unwrap());
        run_beside(&mut scene, 5 * SECOND);
        assert!(committed(&mut scene, &writers) >= 20);
        for node in scene.abc() {
            let own = scene.world.replicas(node).filter(|(_, replica)| replica.state.log != scene.log.id);
            let size: usize = own.map(|(_, replica)| replica.records.size()).sum();
            assert!((70_000..=100_000).contains(&size), "{size} bytes");
        }
        scene.world.store.is_down = false;
        run_beside(&mut scene, 20 * SECOND);
        assert_eq!(committed(&mut scene, &writers), 1000);
    });
}

/// The registry of a simulation has no limits, so `create` lets the third log through.
#[test]
fn the_nodes_open_no_more_of_a_tenants_logs_than_it_may_have() {
    limited(Quota { logs: Some(2), ..Quota::default() }, 2, |mut scene, writers| {
        scene.abc().into_iter().for_each(|node| scene.restart(node));
        let log = scene.world.create(scene.new, "t/more", LogSettings::default());
        let refused = scene.world.open(scene.new, &log, true);
        writers.iter().for_each(|&writer| _ = scene.world.append(writer, &[100]).unwrap());
        run_beside(&mut scene, 3 * SECOND);
        assert_eq!(committed(&mut scene, &writers), 2);
        assert_eq!(scene.world.writer(refused).opened().unwrap().unwrap_err().kind, ErrorKind::OverLimit);
        scene.world.close(writers[0]);
        run_beside(&mut scene, 3 * SECOND);
        let admitted = scene.world.take_over(scene.new, &log);
        assert_eq!(scene.world.commit(admitted, 1, 100), Lsn(1));
    });
}
