//! A node's machine: its disk and identity file, which outlive the process.

pub(crate) mod policy_keeper;

use std::time::Duration;

use btrlog_proto::journal::{self, BLOCK_SIZE, Geometry, Recovered, Recovery};
use btrlog_proto::node::{Alarm, Capacity, Identity, Replay, ThreadPlace, Worker};
use btrlog_proto::{Instant, Nonce, Rng};

use crate::Config;
use crate::disk::Disk;
use crate::host::policy_keeper::PolicyKeeper;
use btrlog_proto::format::record::OVERHEAD;

/// Lower ports are well-known ones.
pub(crate) const THREAD_PORT_FIRST: u16 = 1000;

/// One thread's part of the journal.
#[derive(Debug)]
pub(crate) struct Region {
    pub disk: Disk,
    geometry: Geometry,
    trusted_from: u64,
    /// No write that starts before this ends before it.
    pub stalled_until: Instant,
}

#[derive(Debug)]
pub(crate) struct Thread {
    pub worker: Worker,
    pub thread_place: ThreadPlace,
    pub timer_at: Instant,
    pub busy_time: Duration,
}

#[derive(Debug)]
pub(crate) struct Host {
    pub identity: Identity,
    /// None on a memory-only node.
    pub regions: Vec<Region>,
    /// None while the node is stopped.
    pub threads: Vec<Thread>,
    pub policy_keeper: PolicyKeeper,
    /// It has been on the copy of the store, which may have closed epochs that the real one has not.
    pub has_strayed: bool,
    pub buffer: Vec<u8>,
    pub alarms: Vec<Alarm>,
}

impl Region {
    fn recover(&self, replay: &mut Replay) -> Recovered {
        let mut recovery = Recovery::new(self.geometry, self.trusted_from);
        while let Some((offset, size)) = recovery.poll_read(16 * BLOCK_SIZE) {
            recovery.handle_read(&self.disk.bytes[offset as usize..][..size], |entry, block| replay.add(entry, block));
        }
        recovery.finish()
    }
}

impl Host {
    pub fn new(config: &Config, rng: &mut Rng) -> Host {
        let buffer = vec![0; config.write_blocks * BLOCK_SIZE];
        let identity = Identity::new(rng);
        let mut host = Host {
            identity,
            regions: Default::default(),
            threads: Default::default(),
            policy_keeper: Default::default(),
            has_strayed: false,
            buffer,
            alarms: Default::default(),
        };
        host.format(config, rng);
        host
    }

    pub fn format(&mut self, config: &Config, rng: &mut Rng) {
        let region = |_| {
            let geometry = Geometry::new(Nonce(rng.word()), config.journal_size);
            let mut disk = Disk::new(geometry.size() as usize);
            journal::format(geometry.nonce, &mut disk.bytes);
            Region { disk, geometry, trusted_from: 0, stalled_until: Instant(0) }
        };
        self.regions = (0..if config.memory_only { 0 } else { config.threads }).map(region).collect();
    }

    /// As the real driver starts a node. Returns whether the journal was damaged.
    pub fn boot(&mut self, now: Instant, config: &Config, rng: &mut Rng) -> bool {
        let capacity = Capacity { size: config.journal_size, record_size: (config.record_size_max + OVERHEAD) as u64 };
        let mut replays: Vec<_> = (0..config.threads).map(|_| Replay::new(capacity)).collect();
        let mut journals = Vec::new();
        let mut is_damaged = false;
        for (region, replay) in self.regions.iter_mut().zip(&mut replays) {
            let recovered = region.recover(replay);
            if recovered.is_damaged {
                region.trusted_from = recovered.journal.head();
                is_damaged = true;
            }
            journals.push(recovered.journal);
        }
        if is_damaged || journals.is_empty() {
            self.identity.renew(rng);
        }
        Replay::reconcile(&mut replays);
        self.policy_keeper = PolicyKeeper::new(journals.iter().map(|journal| journal.position()).collect());
        // A port may be another thread's after a restart, or nobody's.
        let first_port = THREAD_PORT_FIRST + rng.below(3) as u16;
        let mut journals = journals.into_iter();
        for (index, replay) in replays.into_iter().enumerate() {
            let thread_place = ThreadPlace {
                index,
                count: config.threads,
                port: if index == 0 { 0 } else { first_port + index as u16 },
            };
            let id = self.identity.node_id;
            let rng = Rng::from_seed(rng.word());
            let worker = Worker::new(now, id, config.node.clone(), thread_place, replay, journals.next(), rng);

            self.threads.push(Thread { worker, thread_place, timer_at: Instant::NEVER, busy_time: Duration::ZERO });
        }
        self.publish(now, config);
        is_damaged
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.threads.iter().map(|thread| &thread.worker)
    }

    pub fn is_registered(&self) -> bool {
        !self.threads.is_empty() && self.policy_keeper.is_registered
    }
}
