//! One seed: draw a cluster, run random work under random faults, heal the faults, and demand progress.

mod failover;
mod faults;
mod finale;
mod mishaps;
mod work;

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::name::{LogName, Prefix};
use btrlog_proto::format::quota::Quota;
use btrlog_proto::format::settings::{Compression, LogSettings, Mode, Retention};
use btrlog_proto::{Instant, Rng, node, runtime};
use mishaps::Mishap;

use crate::dice::Dice;
use crate::{Backup, Config, Failure, Process, ReaderId, Stats, SubmissionId, World, WriterId};

const ZONES: [&str; 3] = ["a", "b", "c"];

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CopyUse {
    /// Clients work on it, and reach the real nodes.
    Drill,
    /// One node is restarted on it. That may cost the log that node, so no disk is lost besides.
    StrayNode,
}

#[derive(Debug)]
struct Trial {
    world: World,
    rng: Rng,
    settings: LogSettings,
    has_zones: bool,
    /// Its clients' steady clocks drift, and it has no chains and no copy of the store.
    has_leases: bool,
    /// How many appends are batches.
    batch_percent: u64,
    names: Vec<LogName>,
    nodes: Vec<Process>,
    clients: Vec<Process>,
    writers: Vec<WriterId>,
    readers: Vec<ReaderId>,
    last_submission: Option<SubmissionId>,
    /// What happens to a copy of the store during the run.
    copy_use: Option<CopyUse>,
    has_copy: bool,
    drillers: Vec<Process>,
    /// The store at some moment of the run.
    backup: Option<Backup>,
    /// What ends each fault, and when.
    repairs: Vec<(Instant, faults::Repair)>,
}

fn draw_config(rng: &mut Rng, seed: u64, trace: bool) -> Config {
    let quota = Quota {
        appends_per_second: Some(300),
        bytes_per_second: Some(200_000),
        unarchived_bytes: Some(64 << 10),
        logs: None,
    };
    Config {
        threads: rng.pick(&[1, 1, 2, 3]),
        journal_size: rng.pick(&[256, 256, 384, 1024]) << 10,
        record_size_max: 12_000,
        write_blocks: rng.pick(&[1, 2, 8]),
        disk_latency: Duration::from_micros(rng.pick(&[50, 300, 3000, 20_000])),
        datagram_cost: Duration::from_micros(rng.pick(&[5, 500, 20_000])),
        memory_only: rng.chance(4),
        datagram_size: rng.pick(&[1024, 1472, 1472, 8952]),
        is_encrypted: seed % 8 == 7,
        limits: (seed % 7 == 6).then(|| (Prefix::new("log").expect("it is valid"), quota)).into_iter().collect(),
        node: node::Settings {
            flush_age: millis(rng.pick(&[100, 2000, 600_000])),
            degraded_flush_age: millis(rng.pick(&[20, 1000])),
            stagger: millis(rng.pick(&[4, 100, 1000])),
            janitor_patience: millis(rng.pick(&[500, 2000, 10_000])),
            tidy_delay: millis(rng.pick(&[1, 100, 1000])),
            backlog_size_max: rng.pick(&[10_000, 12 << 20, 12 << 20]),
            balance_interval: millis(rng.pick(&[5, 30, 100])),
            is_restless: rng.chance(70),
            is_forgetful: rng.chance(50),
            ..node::Settings::default()
        },
        client: runtime::Settings {
            timeout: millis(rng.pick(&[300, 3000, 30_000])),
            window_size: rng.pick(&[1, 4000, 60_000, 1 << 20]),
            tail_size: rng.pick(&[0, 30_000, 1 << 20, 1 << 20]),
            poll_interval: millis(rng.pick(&[20, 200, 1000])),
            fold_commits: rng.pick(&[1, 3, 10, 128]),
            floor_interval: millis(rng.pick(&[1, 50, 1000])),
            inline_size: rng.pick(&[100, 2000, 64 << 10]),
            slot_size: rng.pick(&[3000, 4 << 20]),
            parted_size_min: rng.pick(&[1, 128 << 10]),
            ..runtime::Settings::default()
        },
        trace,
    }
}

impl Trial {
    fn new(seed: u64, trace: bool, has_leases: bool) -> Trial {
        let mut rng = Rng::from_seed(seed);
        let config = draw_config(&mut rng, seed, trace);
        let (replicas, write_quorum) = match rng.below(20) {
            0 => rng.pick(&[(1, 1), (2, 2), (3, 3), (3, 1), (5, 3)]),
            1 | 2 => (6, 4),
            _ => (3, 2),
        };
        let segment_size = rng.pick(&[1024, 4000, 20_000, 16 << 20]);
        let (mode, falls_back) = match rng.below(8) {
            0 if has_leases => (Mode::Bucket, false),
            0 => (Mode::Chain, false),
            1 => (Mode::Bucket, rng.chance(50)),
            2 => (Mode::Quorum, true),
            _ => (Mode::Quorum, false),
        };
        let puts_in_flight = rng.pick(&[1, 4, 4, 16]);
        let puts_per_second = rng.pick(&[20, 200, 3000]);
        let settings = LogSettings {
            mode,
            falls_back,
            replicas,
            write_quorum,
            segment_size,
            puts_in_flight,
            puts_per_second,
            shards: 1,
            compression: rng.pick(&[Compression::Zstd, Compression::None]),
            retention: Retention { age: rng.chance(8).then_some(1), size: rng.chance(8).then_some(3000) },
        };
        let world = World::new(rng.word(), config);
        let has_zones = replicas == 6 || rng.chance(10);
        let copy_use = match rng.below(10) {
            _ if has_leases => None,
            0 | 1 => Some(CopyUse::Drill),
            2 if (replicas, write_quorum) == (3, 2) && !world.config.memory_only => Some(CopyUse::StrayNode),
            _ => None,
        };
        let mut trial = Trial {
            world,
            batch_percent: rng.pick(&[0, 30, 80]),
            rng,
            settings,
            has_zones,
            has_leases,
            names: Default::default(),
            nodes: Default::default(),
            clients: Default::default(),
            writers: Default::default(),
            readers: Default::default(),
            last_submission: Default::default(),
            copy_use,
            has_copy: false,
            drillers: Vec::new(),
            backup: None,
            repairs: Default::default(),
        };
        trial.world.note(|| format!("{:?} {settings:?}", trial.world.config));

        for _ in 0..replicas + trial.rng.pick(&[0, 0, 0, 1, 2]) {
            trial.add_node();
        }
        trial
            .world
            .expect("the nodes have registered", |world| trial.nodes.iter().all(|&node| world.is_registered(node)));
        let client = trial.add_client();
        for name in &["log", "log/b", "c d"][..trial.rng.pick(&[1, 1, 1, 2, 3])] {
            trial.names.push(trial.world.create(client, name, settings).name);
        }
        trial
    }

    fn add_node(&mut self) {
        let zone = Some(ZONES[self.nodes.len() % ZONES.len()]).filter(|_| self.has_zones);
        self.nodes.push(self.world.add_node(zone));
    }

    fn add_client(&mut self) -> Process {
        let zone = Some(self.rng.pick(&ZONES)).filter(|_| self.has_zones);
        let client = self.world.add_client(zone, true);
        self.world.shift_clock(client, self.rng.pick(&[0, 0, -3, 3, -3600]));
        if self.has_leases {
            self.world.set_pace(client, self.rng.pick(&[955, 1000, 1045]));
        }
        self.clients.push(client);
        client
    }

    /// Whatever log has this name now.
    fn log(&self, index: usize) -> LogRef {
        LogRef { name: self.names[index].clone(), id: self.world.manifest(&self.names[index]).log_id }
    }

    fn run(mut self) -> Stats {
        self.set_weather();
        // Each seed leaves out some kinds of work and fault, so that the others meet more often.
        let work = self.draw_work();
        let faults = self.draw_faults();
        let fault_percent = self.rng.pick(&[3, 10, 30]);
        let pace = self.rng.pick(&[12, 15, 18]);
        for _ in 0..self.rng.within(30..=160) {
            if self.backup.is_none() || self.rng.chance(2) {
                self.backup = Some(self.world.back_up());
            }
            if let Some(copy_use) = self.copy_use.filter(|_| self.rng.chance(8)) {
                self.misuse_copy(copy_use);
            } else if self.rng.chance(fault_percent) && !faults.is_empty() {
                let fault = self.rng.pick(&faults);
                self.inject(fault);
            } else {
                let job = self.rng.pick(&work);
                self.work(job);
            }
            let pause =
                if self.rng.chance(1) { millis(1500) } else { Duration::from_micros(2 << self.rng.below(pace)) };
            self.wait(pause);
        }
        let client = self.finale();
        if self.rng.chance(30) && self.copy_use != Some(CopyUse::StrayNode) {
            let favours_slots = self.settings.mode == Mode::Bucket && self.rng.chance(50);
            let mishap = if favours_slots { Mishap::LostSlot } else { self.rng.pick(&Mishap::ALL) };
            self.stage(mishap, client);
        }
        for &node in &self.nodes {
            let now = self.world.now;
            self.world.stats.forgotten_logs +=
                self.world.node(node).map_or(0, |node| node.stats(now).counters.forgotten_logs);
            self.world.stats.busy_replies += self.world.node(node).map_or(0, |node| node.load().busy_replies);
        }
        Stats { seeds: 1, ..self.world.stats }
    }
}

pub fn simulate(seed: u64, trace: bool) -> Result<Stats, Failure> {
    Failure::catch(|| Trial::new(seed, trace, false).run())
}

pub fn simulate_failover(seed: u64, trace: bool) -> Result<Stats, Failure> {
    Failure::catch(|| Trial::new(seed, trace, true).run_failover())
}

/// [`simulate`] or [`simulate_failover`].
pub type Simulation = fn(u64, bool) -> Result<Stats, Failure>;

/// Runs the seeds on `threads` threads, each of which calls `prepare` first. Stops at the first failure that
/// `report` returns true for.
pub fn simulate_many(
    simulate: Simulation,
    seeds: Range<u64>,
    threads: usize,
    prepare: impl Fn() + Sync,
    report: impl Fn(u64, Failure) -> bool + Sync,
) -> Stats {
    let shared = Mutex::new((seeds, Stats::default()));
    let lock = || shared.lock().expect("failures are caught");
    let next_seed = || lock().0.next();
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                prepare();
                while let Some(seed) = next_seed() {
                    match simulate(seed, false) {
                        Ok(stats) => lock().1.add(&stats),
                        Err(failure) => {
                            if report(seed, failure) {
                                lock().0 = 0..0;
                            }
                        }
                    }
                }
            });
        }
    });
    lock().1
}
