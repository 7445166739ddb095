//! The usual start of a script: registered nodes, a client, a log and its writer.

use std::time::Duration;

use btrlog_proto::admin::Fence;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::wire::Body;
use btrlog_proto::{Lsn, NodeId, Result};
use btrlog_sim::{Config, Failure, Process, World, WriterId};

pub const MOMENT: Duration = Duration::from_millis(100);
pub const SECOND: Duration = Duration::from_secs(1);

pub struct Scene {
    pub world: World,
    pub nodes: Vec<Process>,
    /// The first writer's process.
    pub old: Process,
    /// Another client.
    pub new: Process,
    pub log: LogRef,
    pub writer: WriterId,
}

pub struct Stage {
    pub config: Config,
    pub settings: LogSettings,
    pub zones: Vec<Option<&'static str>>,
    pub relays: bool,
    pub seeds: u64,
}

impl Default for Stage {
    fn default() -> Stage {
        Stage {
            config: Config::default(),
            settings: LogSettings::default(),
            zones: vec![None; 3],
            relays: true,
            seeds: 10,
        }
    }
}

impl Stage {
    pub fn segments_of(segment_size: u64) -> Stage {
        Stage { settings: LogSettings { segment_size, ..LogSettings::default() }, ..Stage::default() }
    }

    /// Runs the script under several seeds, which vary the timing and which node leads. `BTRLOG_TRACE_SEED` prints
    /// the events of one.
    pub fn play(&self, mut script: impl FnMut(Scene)) {
        for seed in first_seed()..first_seed() + self.seeds {
            if let Err(failure) = Failure::catch(|| script(self.scene(seed))) {
                panic!("seed {seed}: {failure:?}");
            }
        }
    }

    fn scene(&self, seed: u64) -> Scene {
        let trace = std::env::var("BTRLOG_TRACE_SEED").is_ok_and(|traced| traced == seed.to_string());
        let mut world = World::new(seed, Config { trace, ..self.config.clone() });
        let nodes: Vec<_> = self.zones.iter().map(|&zone| world.add_node(zone)).collect();
        world.expect("the nodes have registered", |world| nodes.iter().all(|&node| world.is_registered(node)));
        let zone = self.zones.first().copied().flatten();
        let (old, new) = (world.add_client(zone, self.relays), world.add_client(zone, self.relays));
        let log = world.create(old, "log", self.settings);
        let writer = world.take_over(old, &log);
        world.run_for(MOMENT);
        Scene { world, nodes, old, new, log, writer }
    }
}

/// `BTRLOG_SEED` moves every test to other seeds, on which it must pass too.
pub fn first_seed() -> u64 {
    std::env::var("BTRLOG_SEED").map_or(0, |seed| seed.parse().expect("BTRLOG_SEED is a number"))
}

pub fn play(script: impl FnMut(Scene)) {
    Stage::default().play(script);
}

pub fn is_append(body: &Body<'_>) -> bool {
    matches!(body, Body::Append { .. } | Body::Fragment { .. })
}

impl Scene {
    pub fn abc(&self) -> [Process; 3] {
        [self.nodes[0], self.nodes[1], self.nodes[2]]
    }

    pub fn commit(&mut self, count: usize) -> Lsn {
        self.world.commit(self.writer, count, 100)
    }

    pub fn append(&mut self) -> Lsn {
        self.world.append(self.writer, &[100]).unwrap()
    }

    pub fn fence(&mut self) -> Result<Lsn> {
        Ok(self.world.finish(self.new, Fence::new(self.log.clone(), false))?.end)
    }

    /// Reads the log from another client. The checker compares every record.
    pub fn count(&mut self) -> u64 {
        self.world.read_all(self.new, &self.log).unwrap()
    }

    pub fn epoch(&self) -> u64 {
        self.world.manifest(&self.log.name).epoch.0
    }

    pub fn members(&self) -> Vec<NodeId> {
        let open = self.world.manifest(&self.log.name).open.iter();
        open.flat_map(|open| open.members.iter().map(|member| member.id)).collect()
    }

    pub fn floor(&mut self, node: Process) -> Lsn {
        self.world.replicas(node).find(|(_, replica)| replica.state.log == self.log.id).unwrap().1.state.floor
    }

    pub fn restart(&mut self, node: Process) {
        self.world.crash(node);
        self.world.start(node);
    }

    pub fn replace(&mut self, node: Process) {
        self.world.wipe(node);
        self.world.start(node);
        self.world.expect("the replacement has registered", |world| world.is_registered(node));
    }

    /// Commits steadily for this long.
    pub fn keep_committing(&mut self, duration: Duration) {
        let end = self.world.now() + duration;
        while self.world.now() < end {
            self.commit(2);
            self.world.run_for(Duration::from_millis(20));
        }
    }
}
