//! After the faults have healed, everything must finish, and every acknowledged record must be there.

use std::time::Duration;

use btrlog_proto::admin::{Configure, Fence, Readmit, Repair, Repaired, Verify};
use btrlog_proto::format::keys::{self, LogRef, ObjectKey};
use btrlog_proto::format::link::Link;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::slot::SEAL_SIZE;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::tidy::Tidy;
use btrlog_proto::{ErrorKind, Instant, Lsn, Result};

use super::Trial;
use crate::checker::ensure;
use crate::dice::Dice;
use crate::{Failure, FailureKind, Process, World};
use btrlog_proto::format::settings::Choices;

/// Longer than any datagram or store request can be delayed.
const ECHO_TIME: Duration = Duration::from_millis(1100);

pub(super) fn must<T>(what: &str, result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        Failure::raise(FailureKind::Progress, format!("{what} failed after the faults had healed: {error}"))
    })
}

/// Of the objects of logs without nodes, only seals outlive a tidying, and the blobs of the `links` that it began with.
fn check_no_orphans(world: &World, log: &LogRef, links: &[Link]) {
    let folder = keys::folder(&log.name);
    for (key, object) in &world.store.objects {
        let is_orphan = match keys::parse(&folder, key) {
            Some((_, ObjectKey::Slot(..))) => object.len() as u64 != SEAL_SIZE,
            Some((_, ObjectKey::Blob(..))) => !links.iter().any(|link| log.blob_of(link).as_ref() == Some(key)),
            _ => false,
        };
        if is_orphan {
            Failure::raise(FailureKind::Progress, format!("tidying left {key}"));
        }
    }
}

impl Trial {
    /// Returns the one client that is left.
    pub(super) fn finale(&mut self) -> Process {
        let had_late_requests = self.world.stats.ambiguous_requests > 0;
        let client = self.heal();
        if had_late_requests {
            self.world.run_for(ECHO_TIME);
        }
        if self.world.checker.has_stray_node {
            self.readmit(client);
        }
        // Operations that are still running could take over, delete or drain behind the checks below.
        self.settle(
            "all operations and writers have settled",
            |trial| {
                let Trial { world, writers, .. } = trial;
                let is_settled = |&id: &crate::WriterId| {
                    !world.is_alive(world.process_of(id)) || {
                        let writer = world.writer(id);
                        writer.is_finished() || (writer.opened().is_some() && writer.commit() + 1 == writer.next_lsn())
                    }
                };
                writers.iter().all(is_settled) && !world.has_pending_operations() && !world.has_pending_submissions()
            },
            client,
        );

        // So could retention trim behind them.
        let has_retention = !std::mem::take(&mut self.settings.retention).keeps_all();
        for index in 0..self.names.len() {
            let log = match self.world.manifest(&self.names[index]).deleted {
                true => self.world.create(client, &self.names[index].to_string(), self.settings),
                false => self.log(index),
            };
            if has_retention {
                let choices = Choices { retain_age: Some(None), retain_size: Some(None), ..Choices::default() };
                must("ending retention", self.world.finish(client, Configure::new(log.clone(), choices)));
            }
            self.check_log(client, &log);
        }
        self.clients.iter().filter(|&&other| other != client).for_each(|&other| self.world.crash(other));
        client
    }

    /// Forces it only if it waits for so many nodes that are gone for good that they could have been a quorum.
    pub(super) fn repair_log(&mut self, client: Process, name: &LogName) -> Result<Repaired> {
        let repaired = self.world.finish(client, Repair::new(name.clone()));
        if !repaired.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
            return repaired;
        }
        let ids: Vec<_> = self.nodes.iter().map(|&node| self.world.node_id(node)).collect();
        let registry = self.world.finish(client, LoadRegistry::default())?;
        match registry.nodes.iter().filter(|it| !ids.contains(&it.member.id)).count() >= self.settings.write_quorum {
            true => self.world.finish(client, Repair::new(name.clone()).forced()),
            false => repaired,
        }
    }

    /// A node that has been on the copy may have counted its forgettings there.
    fn readmit(&mut self, client: Process) {
        for name in self.names.clone() {
            match self.repair_log(client, &name) {
                Err(error) if error.kind == ErrorKind::NotFound => {}
                other => _ = must("a repair", other),
            }
        }
        let nodes = self.nodes.iter().map(|&node| self.world.node_id(node)).collect();
        must("readmitting the nodes", self.world.finish(client, Readmit::new(nodes)));
    }

    /// Returns a fresh client.
    pub(super) fn heal(&mut self) -> Process {
        self.world.note(|| "healing".into());
        self.drillers.drain(..).for_each(|client| self.world.crash(client));
        // A path that swallows large datagrams, or a firewall, is no fault that heals.
        let network = &mut self.world.network;
        let lasting = (network.black_hole_above, network.blocks_thread_ports);
        network.heal();
        (network.black_hole_above, network.blocks_thread_ports) = lasting;
        self.world.store.heal();
        self.nodes.iter().for_each(|&node| self.world.heal_disk(node));
        self.repair_until(Instant::NEVER);
        self.world
            .expect("the nodes have registered", |world| self.nodes.iter().all(|&node| world.is_registered(node)));
        self.readers.iter().for_each(|&id| self.world.unstall(id));
        self.world.config.client.timeout = Duration::from_secs(30);
        self.add_client()
    }

    /// Waits as an operator would: replacing drained nodes, and forcing only what the fault model cannot close.
    pub(super) fn settle(&mut self, what: &str, mut is_done: impl FnMut(&mut Trial) -> bool, client: Process) {
        for round in 0..130 {
            if is_done(self) && round > 0 {
                return;
            }
            let candidates =
                must("reading the registry", self.world.finish(client, LoadRegistry::default())).candidates().count();
            (candidates..self.settings.replicas).for_each(|_| self.add_node());
            for index in 0..self.names.len() {
                let log = self.log(index);
                let open = self.world.manifest(&self.names[index]).open.clone();
                let ids: Vec<_> = self.nodes.iter().map(|&node| self.world.node_id(node)).collect();
                if open.is_some_and(|open| {
                    let survivors = open.members.iter().filter(|it| ids.contains(&it.id)).count();
                    !open.members.is_empty() && survivors < open.read_quorum()
                }) {
                    self.world.stats.forced_closes += 1;
                    _ = self.world.finish(client, Fence::new(log, true));
                }
            }
            self.world.run_for(Duration::from_millis(10 << round.min(7)));
        }
        Failure::raise(FailureKind::Progress, format!("waited in vain until {what}"));
    }

    pub(super) fn check_log(&mut self, client: Process, log: &LogRef) {
        self.settle("the nodes are there", |_| true, client);
        let world = &mut self.world;
        let writer = world.take_over(client, log);
        let end = world.commit(writer, 3, self.rng.pick(&[10, 3000, world.config.record_size_max]));
        for &id in &self.readers {
            let has_caught_up = |world: &mut World| {
                let reading = world.reading(id);
                let process = reading.process;
                let is_done = reading.log != *log || reading.outcome.is_some() || reading.next > Some(end);
                is_done || !world.is_alive(process)
            };
            world.expect(&format!("{id:?} has caught up"), has_caught_up);
        }
        if self.rng.chance(50) {
            world.close(writer);
            world.expect("the last writer has closed", |world| world.writer(writer).is_finished());
        } else {
            ensure!(
                must("a fence", world.finish(client, Fence::new(log.clone(), false))).end == end,
                "a fence missed the end"
            );
        }
        let links = world.manifest(&log.name).links.clone();
        must("tidying", world.finish(client, Tidy::new(log.name.clone())));
        check_no_orphans(world, log, &links);
        let count = must("a scan", world.read_all(client, log));
        let first = world.manifest(&log.name).trim_lsn;
        ensure!(first + count == end + 1, "the log has {count} records from LSN {first} on, but ends at {end}");
        world.checker.check_seeks(log.id);
        if self.rng.chance(20) {
            let verified = must("verifying", world.finish(client, Verify::new(log.clone())));
            ensure!(verified.problem_count == 0 && verified.lsns.end == Lsn(end.0 + 1), "verifying found {verified:?}");
        }
        ensure!(world.manifest(&log.name).tails().count() == 0, "tidying left a tail in the manifest");
    }
}
