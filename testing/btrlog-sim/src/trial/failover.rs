//! A trial of leases: writers and standbys under the usual faults, on clocks that drift. Then drills on a calm cluster,
//! where it is certain whether a standby should take over.

use std::time::Duration;

use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::lease::Holder;
use btrlog_proto::format::settings::{LogSettings, Mode};
use btrlog_proto::writer::{Claim, When};

use super::faults::{Fault, Repair};
use super::work::Job;
use super::{Trial, millis};
use crate::checker::ensure;
use crate::dice::Dice;
use crate::{Process, Stats, World, WriterId};

const WRITERS_MAX: usize = 8;
const DRILL_LEASE: Duration = Duration::from_secs(1);

fn claim(when: When, lease: Option<Duration>) -> Claim {
    Claim { holder: Some(Holder::new("writer".into(), None, lease)), ..Claim::new(when) }
}

fn polls_as_open(world: &mut World, id: WriterId) -> bool {
    world.is_alive(world.process_of(id)) && world.writer(id).opened() == Some(Ok(())) && !world.writer(id).is_finished()
}

#[derive(Clone, Copy, Debug)]
enum Drill {
    Kill,
    Close,
    Pause,
    /// The nodes hear the writer, but it hears nothing.
    Deafen,
    StoreOutage,
    /// Only the store's writes fail.
    SwapOutage,
    NodeLoss,
    /// The writer does not reach one node.
    CutFromNode,
    /// Nobody reaches anybody.
    Blackout,
}

impl Trial {
    pub(super) fn run_failover(mut self) -> Stats {
        self.world.checks_leases = true;
        self.set_weather();
        let length = millis(self.rng.pick(&[100, 300, 1000]));
        let mut faults = self.draw_faults();
        faults.retain(|&fault| fault != Fault::Oversleep);
        faults.extend([Fault::Pause, Fault::Cut]);
        let fault_percent = self.rng.pick(&[10, 30]);
        for _ in 0..self.rng.within(20..=70) {
            if !self.rng.chance(fault_percent) {
                self.work_with_leases(length);
            } else if self.rng.chance(25) {
                self.split(length);
            } else {
                let fault = self.rng.pick(&faults);
                self.inject(fault);
            }
            let pause = length / (1 << self.rng.below(8));
            self.wait(pause);
        }
        self.await_holders(length);
        self.clients.iter().for_each(|&client| self.world.crash(client));
        let client = self.finale();
        if self.rng.chance(30) && (self.settings.replicas, self.settings.write_quorum) == (3, 2) {
            self.run_drills(client);
        }
        Stats { seeds: 1, ..self.world.stats }
    }

    fn work_with_leases(&mut self, length: Duration) {
        let index = self.rng.index(self.names.len());
        let log = self.log(index);
        let writer = self.writer();
        let lease = Some(length * self.rng.pick(&[1, 1, 1, 2])).filter(|_| self.rng.chance(85));
        match (self.rng.below(20), writer) {
            (0..5, Some(_)) => self.work(Job::Append),
            (5, Some(id)) if polls_as_open(&mut self.world, id) => self.world.close(id),
            (6, Some(id)) => {
                self.writers.retain(|&other| other != id);
                self.world.drop_writer(id);
            }
            (7, _) => {
                let client = self.client();
                self.world.fence(client, &log);
            }
            (8, _) if self.rng.chance(50) => {
                let job = self.rng.pick(&[Job::Drain, Job::Configure, Job::Scan, Job::Follow]);
                self.work(job);
            }
            (9..16, _) if self.writers.len() < WRITERS_MAX => {
                let client = self.client();
                let when = self.rng.pick(&[When::Vacant, When::Now, When::Now]);
                self.writers.push(self.world.claim(client, &log, claim(when, lease)));
            }
            _ => {}
        }
    }

    /// Parts the processes into two sides, in one direction or in both.
    fn split(&mut self, length: Duration) {
        let until = self.world.now + length * self.rng.pick(&[1, 2, 5]);
        let is_one_way = self.rng.chance(40);
        let processes = self.nodes.iter().chain(&self.clients).copied();
        let (left, right): (Vec<_>, Vec<_>) = processes.partition(|_| self.rng.chance(40));
        self.world.note(|| format!("{left:?} is cut from {right:?} until {until:?}, one way: {is_one_way}"));
        for (&from, &to) in left.iter().flat_map(|from| right.iter().map(move |to| (from, to))) {
            self.world.network.cuts.extend([(from, to)].into_iter().chain((!is_one_way).then_some((to, from))));
            self.repairs.push((until, Repair::Uncut(from, to)));
        }
    }

    /// Once the faults have healed, each log gets a writer whose lease holds, and all others hear that they have lost.
    fn await_holders(&mut self, length: Duration) {
        let client = self.heal();
        // A lease must outlast a round trip by far.
        self.world.store.latency = self.world.store.latency.min(length / 100);
        self.world.config.disk_latency = self.world.config.disk_latency.min(length / 100);
        for index in 0..self.names.len() {
            let log = self.log(index);
            let mut standby = None;
            let is_settled = |trial: &mut Trial| {
                let world = &mut trial.world;
                // As the public client does, if its nodes have not joined or it was evicted at once.
                if standby.is_none_or(|id| world.writer(id).is_finished()) {
                    standby = Some(world.claim(client, &log, claim(When::Vacant, Some(length))));
                    trial.writers.extend(standby);
                }
                trial.writers.retain(|&id| world.is_alive(world.process_of(id)) && !world.writer(id).is_finished());
                standby.take_if(|id| !trial.writers.contains(id));
                world.drop_finished_writers();
                let mut holders = trial.writers.clone();
                holders.retain(|&id| {
                    polls_as_open(world, id) && world.writer(id).log() == &log && world.writer(id).lease().is_some()
                });
                let manifest = world.manifest(&log.name);
                match manifest.owner.is_some() && manifest.lease().is_none() {
                    true => holders.is_empty(),
                    false => holders.len() == 1 && world.check_lease(holders[0]),
                }
            };
            self.settle("one writer has the lease", is_settled, client);
        }
    }

    fn run_drills(&mut self, client: Process) {
        self.settle("the nodes are there", |_| true, client);
        let world = &mut self.world;
        world.store.latency = world.store.latency.min(millis(2));
        world.config.disk_latency = world.config.disk_latency.min(millis(1));
        world.network.latency = world.network.latency.min(Duration::from_micros(200));
        // Before that, a client may still believe that a node is down.
        world.run_for(millis(1500));
        let mode = self.rng.pick(&[Mode::Quorum, Mode::Bucket]);
        let log = world.create(client, "drill", LogSettings { mode, falls_back: false, ..self.settings });
        let mut standbys = vec![self.add_standby(&log), self.add_standby(&log), self.add_standby(&log)];
        let mut holder = self.await_winner(&mut standbys);
        for _ in 0..3 {
            let drills: &[Drill] = match mode {
                Mode::Quorum => &[Drill::Deafen, Drill::NodeLoss, Drill::CutFromNode, Drill::Blackout],
                _ => &[Drill::SwapOutage],
            };
            let all = [&[Drill::Kill, Drill::Close, Drill::Pause, Drill::StoreOutage], drills].concat();
            let drill = self.rng.pick(&all);
            self.world.note(|| format!("{drill:?} of {holder:?}"));
            self.world.commit(holder, 1, 10);
            if self.upset(drill, holder, &log) {
                let winner = self.await_winner(&mut standbys);
                self.world.stats.lease_failovers += 1;
                self.world.network.cuts.clear();
                self.world.resume(self.world.process_of(holder));
                let is_over = |world: &mut World| !polls_as_open(world, holder);
                self.world.expect("the old writer has heard that it has lost", is_over);
                standbys.push(self.add_standby(&log));
                holder = winner;
            } else {
                self.world.stats.lease_outages += 1;
            }
            self.world.run_for(3 * DRILL_LEASE);
            let has_won = standbys.iter().any(|&id| self.world.writer(id).epoch().0 > 0);
            ensure!(!has_won, "after {drill:?}, a standby has evicted a writer that was well");
            self.world.expect("the writer has its lease", |world| world.check_lease(holder));
        }
    }

    /// Returns whether a standby should take over. If not, the fault is over.
    fn upset(&mut self, drill: Drill, holder: WriterId, log: &LogRef) -> bool {
        let process = self.world.process_of(holder);
        let duration = DRILL_LEASE / 4 * self.rng.pick(&[1, 3, 4, 5, 8, 60]) + self.rng.duration_below(millis(200));
        let world = &mut self.world;
        let ids = world.manifest(&log.name).open.iter().flat_map(|open| &open.members).map(|it| it.id);
        let ids: Vec<_> = ids.collect();
        let member = self.nodes.iter().copied().find(|&node| ids.contains(&world.node_id(node)));
        // With three healthy members, the writer has a quorum whichever is lost.
        let member = member.filter(|_| ids.len() == 3);
        match drill {
            Drill::Kill => world.crash(process),
            Drill::Close => world.close(holder),
            Drill::Pause => world.pause(process),
            Drill::Deafen => world.network.cuts.extend(self.nodes.iter().map(|&node| (node, process))),
            Drill::StoreOutage => world.store.is_down = true,
            Drill::SwapOutage => world.store.fails_swaps = true,
            Drill::NodeLoss => member.into_iter().for_each(|node| world.crash(node)),
            Drill::CutFromNode => world.network.cuts.extend(member.map(|node| (process, node))),
            Drill::Blackout => world.network.loss_percent = 100,
        }
        if matches!(drill, Drill::Kill | Drill::Close | Drill::Pause | Drill::Deafen) {
            return true;
        }
        // A standby learns of failing writes only by trying one, which it first does after a lease.
        world.run_for(if matches!(drill, Drill::SwapOutage) { duration + 2 * DRILL_LEASE } else { duration });
        world.store.heal();
        world.network.cuts.clear();
        world.network.loss_percent = 0;
        self.nodes.iter().for_each(|&node| world.start(node));
        false
    }

    fn add_standby(&mut self, log: &LogRef) -> WriterId {
        let client = self.add_client();
        self.world.claim(client, log, claim(When::Vacant, Some(DRILL_LEASE)))
    }

    fn await_winner(&mut self, standbys: &mut Vec<WriterId>) -> WriterId {
        let mut winner = None;
        self.world.expect("a standby has taken over", |world| {
            winner = standbys.iter().position(|&id| polls_as_open(world, id));
            winner.is_some()
        });
        let winner = standbys.swap_remove(winner.expect("it has been found"));
        let has_won = standbys.iter().any(|&id| self.world.writer(id).epoch().0 > 0);
        ensure!(!has_won, "two standbys have taken over from one writer");
        winner
    }
}
