//! What goes wrong. Nothing here respects the fault model's budget: safety must hold regardless.

use std::time::Duration;

use btrlog_proto::admin::{DeleteLog, Fence, Trim};
use btrlog_proto::format::settings::Mode;
use btrlog_proto::node::Replica;
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::{Instant, Lsn};

use super::work::Job;
use super::{CopyUse, Trial, millis};
use crate::dice::Dice;
use crate::{Process, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    NodeCrash,
    /// Starts a fence, and cuts a node's power soon after the node is sealed.
    Ambush,
    /// Stalls one thread's writes, and cuts the power while another thread goes on.
    Straggle,
    /// Pauses a follower and a fence while a writer goes on, so that they wake at slots that have been removed.
    Oversleep,
    PowerCut,
    FailedSync,
    Wipe,
    Rot,
    ClientCrash,
    Pause,
    Cut,
    Isolate,
    StoreOutage,
    StoreCut,
    ClockJump,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Repair {
    Start(Process),
    Resume(Process),
    Uncut(Process, Process),
    Return(Process),
    StoreUp,
    StoreUncut(Process),
}

impl Trial {
    /// The faults that last for the whole run.
    pub(super) fn set_weather(&mut self) {
        let (rng, network, store) = (&mut self.rng, &mut self.world.network, &mut self.world.store);
        network.latency = Duration::from_micros(rng.pick(&[20, 200, 3000]));
        network.loss_percent = rng.pick(&[0, 0, 2, 10, 30]);
        network.duplicate_percent = rng.pick(&[0, 0, 5, 20]);
        network.straggler_percent = rng.pick(&[0, 0, 3, 20]);
        network.damage_percent = rng.pick(&[0, 0, 0, 2]);
        network.black_hole_above = Some(1200).filter(|_| rng.chance(3));
        network.blocks_thread_ports = rng.chance(10);
        store.latency = Duration::from_micros(rng.pick(&[100, 100, 2000, 30_000]));
        store.ambiguous_percent = rng.pick(&[0, 0, 5, 30]);
        store.error_percent = rng.pick(&[0, 0, 0, 10]);
        store.repeat_percent = rng.pick(&[0, 0, 0, 20]);
    }

    pub(super) fn draw_faults(&mut self) -> Vec<Fault> {
        use Fault::*;
        let all = [
            NodeCrash,
            Ambush,
            PowerCut,
            FailedSync,
            Wipe,
            Rot,
            ClientCrash,
            Pause,
            Cut,
            Cut,
            Isolate,
            StoreOutage,
            StoreCut,
            ClockJump,
        ];
        all.into_iter()
            .chain((self.world.config.threads > 1).then_some(Straggle))
            .chain((self.settings.mode == Mode::Bucket).then_some(Oversleep))
            .filter(|fault| self.copy_use != Some(CopyUse::StrayNode) || !matches!(fault, Wipe | Rot))
            .filter(|_| self.rng.chance(45))
            .collect()
    }

    pub(super) fn misuse_copy(&mut self, copy_use: CopyUse) {
        let is_first = !std::mem::replace(&mut self.has_copy, true);
        if is_first || (copy_use == CopyUse::Drill && self.rng.chance(30)) {
            self.world.note(|| "the store is copied".into());
            // Those of the last copy would see this one's history jump.
            self.drillers.drain(..).for_each(|client| self.world.crash(client));
            self.world.copy_store();
        }
        match copy_use {
            CopyUse::StrayNode if is_first => {
                let node = self.rng.pick(&self.nodes);
                self.world.use_copy(node, true);
                self.repairs.push((self.world.now + millis(1 << self.rng.within(6..=14)), Repair::Return(node)));
                self.world.stats.stray_nodes += 1;
            }
            CopyUse::StrayNode => {}
            CopyUse::Drill => {
                let index = self.rng.index(self.names.len());
                let client = self.world.add_client(None, false);
                let log = self.log(index);
                self.drillers.push(client);
                self.world.use_copy(client, true);
                self.world.stats.drills += 1;
                match self.rng.below(8) {
                    0 => self.world.launch(client, Fence::new(log, self.rng.chance(50))),
                    1 => self.world.launch(client, DeleteLog::new(log)),
                    2 => {
                        self.world.launch(client, Trim::new(log.clone(), self.world.checker.logs[&log.id].last(), None))
                    }
                    _ => self.world.drill(client, &log, 3),
                }
            }
        }
    }

    fn any_process(&mut self) -> Process {
        let group = if self.rng.chance(50) || self.clients.is_empty() { &self.nodes } else { &self.clients };
        self.rng.pick(group)
    }

    pub(super) fn inject(&mut self, fault: Fault) {
        let until = self.world.now + millis(1 << self.rng.below(12)) / 2;
        let node = self.rng.pick(&self.nodes);
        let process = self.any_process();
        self.world.note(|| format!("{fault:?} until {until:?}, of {node:?} or {process:?}"));
        let mut repairs = Vec::new();
        match fault {
            Fault::FailedSync => {
                let thread = self.rng.index(self.world.config.threads);
                self.world.fail_next_sync(node, thread);
            }
            Fault::NodeCrash | Fault::Rot | Fault::Wipe => {
                match fault {
                    Fault::Rot => self.world.rot(node),
                    Fault::Wipe => self.world.wipe(node),
                    _ => {}
                }
                self.world.crash(node);
                if self.rng.chance(10) {
                    self.world.relocate(node);
                }
                repairs.push(Repair::Start(node));
            }
            Fault::Ambush => {
                self.work(Job::Fence);
                let is_sealed = |replica: &Replica| replica.state.sealed && !replica.state.closed;
                let patience = 4 * (self.world.store.latency + self.world.network.latency);
                self.world.run_until(patience, |world| world.replicas(node).any(|(_, replica)| is_sealed(replica)));
                self.world.run_for(self.rng.duration_below(2 * self.world.config.disk_latency));
                self.world.crash(node);
                repairs.push(Repair::Start(node));
            }
            Fault::Straggle => {
                let thread = self.rng.index(self.world.config.threads);
                let count = |world: &mut World| world.replicas(node).filter(|(owner, _)| *owner == thread).count();
                let before = count(&mut self.world);
                let patience = 4 * self.world.config.node.balance_interval;
                let stalls_at_once = self.rng.chance(50);
                let crash_at = self.world.now + patience + millis(200);
                if stalls_at_once {
                    self.world.stall_region(node, thread, crash_at);
                }
                self.world.run_until(patience, |world| count(world) > before);
                self.world.stall_region(node, thread, crash_at);
                self.world.run_for(crash_at.since(self.world.now));
                self.world.crash(node);
                repairs.push(Repair::Start(node));
            }
            Fault::Oversleep => {
                let log = self.log(0);
                let latency = self.world.store.latency;
                let follower = self.add_client();
                let closer = self.add_client();
                self.readers.push(self.world.read(
                    follower,
                    &log,
                    Selection { from: None, until: Lsn::MAX, extension: Extension::Follow },
                ));
                self.world.launch(closer, Fence::new(log, false));
                self.world.run_for(self.rng.duration_below(3 * latency));
                [follower, closer].into_iter().for_each(|process| self.world.pause(process));
                self.work(Job::Stream);
                self.wait(20 * latency);
                self.world.resume(closer);
                repairs.push(Repair::Resume(follower));
            }
            Fault::PowerCut => {
                let has_clients = self.rng.chance(50);
                self.clients
                    .iter()
                    .filter(|_| has_clients)
                    .chain(&self.nodes)
                    .for_each(|&process| self.world.crash(process));
                repairs.extend(self.nodes.iter().copied().map(Repair::Start));
            }
            Fault::ClientCrash if !self.nodes.contains(&process) => self.world.crash(process),
            Fault::ClientCrash => {}
            Fault::Pause => {
                self.world.pause(process);
                repairs.push(Repair::Resume(process));
            }
            Fault::Cut => {
                let (from, to) = if self.rng.chance(70) { (process, node) } else { (node, process) };
                self.world.network.cuts.insert((from, to));
                repairs.push(Repair::Uncut(from, to));
            }
            Fault::Isolate => {
                for &other in self.nodes.iter().chain(&self.clients).filter(|&&other| other != process) {
                    self.world.network.cut(process, other);
                    repairs.push(Repair::Uncut(process, other));
                }
            }
            Fault::ClockJump => {
                self.world.shift_clock(process, self.rng.pick(&[-100_000, -2, 2, 100_000]));
                self.world.stats.clock_jumps += 1;
            }
            Fault::StoreOutage => {
                self.world.store.is_down = true;
                repairs.push(Repair::StoreUp);
            }
            Fault::StoreCut => {
                self.world.store.unreachable_from.insert(process);
                repairs.push(Repair::StoreUncut(process));
            }
        }
        self.repairs.extend(repairs.into_iter().map(|repair| (until, repair)));
    }

    /// Lets time pass, and ends the faults that are due.
    pub(super) fn wait(&mut self, duration: Duration) {
        let end = self.world.now + duration;
        while self.world.now < end {
            let next = self.repairs.iter().map(|(at, _)| *at).fold(end, Instant::min);
            self.world.run_for(next.since(self.world.now));
            self.repair_until(next);
        }
    }

    pub(super) fn repair_until(&mut self, until: Instant) {
        for (_, repair) in self.repairs.extract_if(.., |(at, _)| *at <= until) {
            match repair {
                Repair::Start(node) => self.world.start(node),
                Repair::Resume(process) => self.world.resume(process),
                Repair::Return(node) => self.world.use_copy(node, false),
                Repair::Uncut(a, b) => self.world.network.cuts.retain(|&cut| cut != (a, b) && cut != (b, a)),
                Repair::StoreUp => self.world.store.is_down = false,
                Repair::StoreUncut(process) => _ = self.world.store.unreachable_from.remove(&process),
            }
        }
    }
}
