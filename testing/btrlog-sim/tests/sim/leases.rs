//! What leases cost, and how soon a standby takes over, in virtual time.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::lease::Holder;
use btrlog_proto::format::settings::{LogSettings, Mode};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::wire::Body;
use btrlog_proto::writer::{Claim, When};
use btrlog_proto::{Epoch, Lsn};
use btrlog_sim::{Config, Process, World, WriterId};

use crate::scene::first_seed;

const SECOND: Duration = Duration::from_secs(1);

fn cluster() -> (World, Vec<Process>) {
    let mut world = World::new(first_seed(), Config { journal_size: 8 << 20, ..Config::default() });
    let nodes: Vec<_> = (0..3).map(|_| world.add_node(None)).collect();
    world.expect("the nodes have registered", |world| nodes.iter().all(|&node| world.is_registered(node)));
    (world, nodes)
}

fn stand_by(world: &mut World, client: Process, log: &LogRef, lease: Duration) -> WriterId {
    let holder = Some(Holder::new("writer".into(), None, Some(lease)));
    world.claim(client, log, Claim { holder, ..Claim::new(When::Vacant) })
}

fn hold(world: &mut World, client: Process, name: &str, mode: Mode, lease: Duration) -> (LogRef, WriterId) {
    let log = world.create(client, name, LogSettings { mode, ..LogSettings::DEFAULT });
    let writer = stand_by(world, client, &log, lease);
    world.expect("it is the writer", |world| world.writer(writer).opened() == Some(Ok(())));
    (log, writer)
}

/// The frames that `client` sends, and the requests that reach the store, in twenty seconds.
fn traffic(world: &mut World, client: Process) -> (u64, u64) {
    let (frames, requests) = (Rc::new(Cell::new(0)), world.store.requests);
    let counter = frames.clone();
    world.network.filter = Some(Box::new(move |from, _, _| {
        counter.set(counter.get() + u64::from(from == client));
        false
    }));
    world.run_for(20 * SECOND);
    (frames.get(), world.store.requests - requests)
}

#[test]
fn the_traffic_of_idle_logs_does_not_grow_with_their_number() {
    for mode in [Mode::Quorum, Mode::Bucket] {
        let [few, many] = [1, 100].map(|count| {
            let (mut world, nodes) = cluster();
            let client = world.add_client(None, false);
            let writers: Vec<_> =
                (0..count).map(|it| hold(&mut world, client, &format!("{it}"), mode, SECOND)).collect();
            let calm = traffic(&mut world, client);
            world.crash(nodes[0]);
            let degraded = traffic(&mut world, client);
            for (log, writer) in writers {
                assert!(world.check_lease(writer));
                assert_eq!(world.manifest(&log.name).epoch, Epoch(1));
            }
            [calm.0, calm.1, degraded.0, degraded.1]
        });
        assert!(few[0] + few[1] >= 60, "in mode {mode:?}, the renewals were not counted: {few:?}");
        assert!(few.iter().zip(many).all(|(few, many)| many <= few + few / 4 + 30), "{mode:?}: {few:?}, {many:?}");
    }
}

#[test]
fn an_idle_writer_without_a_lease_sends_nothing() {
    for mode in [Mode::Quorum, Mode::Bucket] {
        let (mut world, _) = cluster();
        let client = world.add_client(None, false);
        let log = world.create(client, "log", LogSettings { mode, ..LogSettings::DEFAULT });
        world.take_over(client, &log);
        world.run_for(SECOND);
        assert_eq!(traffic(&mut world, client), (0, 0));
    }
}

#[test]
fn idle_writers_with_a_lease_replace_a_member_that_is_down() {
    let (mut world, nodes) = cluster();
    let client = world.add_client(None, false);
    let writers: Vec<_> = (0..20).map(|it| hold(&mut world, client, &format!("{it}"), Mode::Quorum, SECOND)).collect();
    let lost = world.node_id(nodes[0]);
    world.add_node(None);
    world.crash(nodes[0]);
    world.run_for(10 * SECOND);
    for (log, writer) in writers {
        assert!(world.manifest(&log.name).open.as_ref().unwrap().members.iter().all(|member| member.id != lost));
        assert!(world.check_lease(writer));
    }
}

#[test]
fn a_lease_outlasts_restarts_of_all_nodes_while_the_store_is_down() {
    let (mut world, nodes) = cluster();
    let [client, rival] = [(); 2].map(|()| world.add_client(None, false));
    let (log, writer) = hold(&mut world, client, "log", Mode::Quorum, SECOND);
    let standby = stand_by(&mut world, rival, &log, SECOND);
    world.run_for(SECOND);
    world.store.is_down = true;
    for node in nodes {
        world.crash(node);
        world.start(node);
        world.run_for(5 * SECOND);
        assert!(world.check_lease(writer));
    }
    world.store.heal();
    world.run_for(10 * SECOND);
    assert!(world.check_lease(writer));
    assert_eq!(world.writer(standby).opened(), None);
}

#[test]
fn a_janitor_that_closes_a_dead_writers_epoch_for_a_scan_does_not_delay_the_standby() {
    let (mut world, _) = cluster();
    let [client, rival] = [(); 2].map(|()| world.add_client(None, false));
    let (log, writer) = hold(&mut world, client, "log", Mode::Quorum, 5 * SECOND);
    let standby = stand_by(&mut world, rival, &log, 5 * SECOND);
    world.run_for(SECOND);
    world.commit(writer, 1, 10);
    world.crash(client);
    world.read(rival, &log, Selection { from: None, until: Lsn::MAX, extension: Extension::Whole });
    assert!(world.run_until(3 * SECOND, |world| world.manifest(&log.name).open.is_none()));
    assert!(world.run_until(9 * SECOND / 2, |world| world.writer(standby).opened() == Some(Ok(()))));
}

#[test]
fn a_standby_whose_own_opening_has_sat_out_a_blackout_lets_the_winner_come_back() {
    let (mut world, nodes) = cluster();
    let [client, rival] = [(); 2].map(|()| world.add_client(None, false));
    let log = world.create(client, "log", LogSettings::DEFAULT);
    let cut = |process| nodes.iter().map(move |&node| (process, node));
    world.network.cuts.extend(cut(rival));
    let standby = stand_by(&mut world, rival, &log, SECOND);
    world.run_for(SECOND / 10);
    let writer = stand_by(&mut world, client, &log, SECOND);
    world.expect("it is the writer", |world| world.writer(writer).opened() == Some(Ok(())));
    world.network.cuts.extend(cut(client));
    world.run_for(SECOND * 6 / 5);
    // The standby is the first to be heard again.
    world.network.cuts.retain(|&(from, _)| from == client);
    let has_asked = Rc::new(Cell::new(false));
    let asked = has_asked.clone();
    world.network.filter = Some(Box::new(move |from, _, body| {
        asked.set(asked.get() || from == rival && matches!(body, Body::Read { .. }));
        false
    }));
    world.expect("the standby has asked about the writer", |_| has_asked.get());
    world.run_for(SECOND / 20);
    world.network.cuts.clear();
    world.run_for(3 * SECOND);
    assert_eq!(world.writer(standby).opened(), None);
    assert!(world.check_lease(writer));
}
