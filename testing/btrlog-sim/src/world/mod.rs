//! Processes, and what can be done to them.

pub(crate) mod app;
mod clock;
mod events;
mod leases;
mod operator;
mod submit;

pub use app::{ReaderId, Reading};
pub use operator::{Backup, Snapshot};
pub use submit::SubmissionId;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use btrlog_proto::client::Client;
use btrlog_proto::format::manifest::Member;
use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::record::Stamp;
use btrlog_proto::node::{Alarm, Mail, Outboxes, Replica, Worker};
use btrlog_proto::runtime::Ticket;
use btrlog_proto::secure::{Keyring, Rights};
use btrlog_proto::store::{Outcome, Request};
use btrlog_proto::{Instant, NodeId, Rng, runtime};

use crate::checker::Checker;
use crate::dice::Dice;
use crate::host::Host;
use crate::host::policy_keeper::Turn;
use crate::promises::Promises;
use crate::world::app::Apps;
use crate::world::leases::Successions;
use crate::world::submit::Submissions;
use crate::{Config, Network, Process, Stats, Store};

#[derive(Debug)]
enum Role {
    Host(Box<Host>),
    Client(Option<Box<Client>>),
}

#[derive(Debug)]
struct Machine {
    role: Role,
    zone: Option<String>,
    port: u16,
    uses_copy: bool,
    /// Counts starts. Only datagrams pass from one life to the next.
    life: u32,
    /// How many microseconds its calendar clock is ahead.
    clock_error: i64,
    /// How many nanoseconds its steady clock counts for each thousand. A node's counts them all.
    pace: u64,
    /// A client's. A node has one for each thread.
    timer_at: Instant,
    /// What has happened to a paused process.
    inbox: Option<Vec<Input>>,
}

/// One thread, in one life of its process.
#[derive(Clone, Copy, Debug)]
struct Recipient {
    life: u32,
    /// The store that the process was on in that life.
    uses_copy: bool,
    thread: usize,
}

#[derive(Debug)]
enum Input {
    Datagram { from: SocketAddr, port: u16, bytes: Vec<u8> },
    Store(Recipient, Ticket, Outcome),
    Written(Recipient),
    Mail(Recipient, Mail),
    Timer(Recipient),
}

#[derive(Debug)]
enum Event {
    Input(Process, Input),
    /// A request reaches the store. With no ticket, its sender has been told that it failed.
    Request(Process, Recipient, Option<Ticket>, Request),
}

#[derive(Debug)]
pub struct World {
    pub config: Config,
    pub network: Network,
    pub store: Store,
    /// Only its contents count. It is as slow and as faulty as the real one.
    pub copy: Store,
    pub stats: Stats,
    /// After each event, it checks that no deposed writer has a lease.
    pub checks_leases: bool,
    pub(crate) now: Instant,
    pub(crate) rng: Rng,
    pub(crate) checker: Checker,
    pub(crate) apps: Apps,
    pub(crate) submissions: Submissions,
    successions: Successions,
    promises: Promises,
    machines: Vec<Machine>,
    events: BTreeMap<(Instant, u64), Event>,
    scheduled: u64,
    outboxes: Outboxes,
}

fn address(process: Process, port: u16) -> SocketAddr {
    ([127, 0, (process.0 >> 8) as u8, process.0 as u8], port).into()
}

fn process_at(address: SocketAddr) -> Option<Process> {
    let std::net::IpAddr::V4(ip) = address.ip() else { return None };
    Some(Process(ip.to_bits() as usize & 0xffff))
}

impl World {
    /// Has no faults until it is given some.
    pub fn new(seed: u64, config: Config) -> World {
        let mut network = Network::default();
        let mut checker = Checker::default();
        network.latency = Duration::from_micros(50);
        checker.trusts_store = true;
        World {
            config,
            network,
            store: Store { latency: Duration::from_millis(2), ..Store::default() },
            copy: Store::default(),
            stats: Stats::default(),
            now: Instant(0),
            rng: Rng::from_seed(seed),
            checker,
            apps: Apps::default(),
            submissions: Submissions::default(),
            checks_leases: false,
            successions: Successions::default(),
            promises: Promises::default(),
            machines: Vec::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            outboxes: Outboxes::default(),
        }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn note(&self, what: impl FnOnce() -> String) {
        if self.config.trace {
            println!("{:>11.6} {}", self.now.0 as f64 / 1e9, what());
        }
    }

    fn add(&mut self, role: Role, zone: Option<&str>) -> Process {
        self.machines.push(Machine {
            role,
            zone: zone.map(String::from),
            port: 1,
            uses_copy: false,
            life: 0,
            clock_error: 0,
            pace: 1000,
            timer_at: Instant::NEVER,
            inbox: None,
        });
        Process(self.machines.len() - 1)
    }

    pub fn add_node(&mut self, zone: Option<&str>) -> Process {
        let host = Box::new(Host::new(&self.config, &mut self.rng));
        let process = self.add(Role::Host(host), zone);
        self.start(process);
        process
    }

    /// With `relays`, the client is told its zone.
    pub fn add_client(&mut self, zone: Option<&str>, relays: bool) -> Process {
        let settings =
            runtime::Settings { zone: zone.filter(|_| relays).map(String::from), ..self.config.client.clone() };
        let mut client = Box::new(Client::new(settings, Rng::from_seed(self.rng.word())));
        if let Some(secret) = self.config.secret() {
            client.set_keys(Keyring(vec![secret.issue(Rights::Write, Prefix::ALL)]));
        }
        let process = self.add(Role::Client(Some(client)), zone);
        self.tell_time(process);
        process
    }

    fn host(&mut self, process: Process) -> &mut Host {
        let Role::Host(host) = &mut self.machines[process.0].role else { panic!("{process:?} is a client") };
        host
    }

    /// A node's first thread.
    pub fn node(&mut self, process: Process) -> Option<&Worker> {
        self.host(process).workers().next()
    }

    /// With the thread that has each.
    pub fn replicas(&mut self, process: Process) -> impl Iterator<Item = (usize, &Replica)> {
        let workers = self.host(process).workers().enumerate();
        workers.flat_map(|(thread, worker)| worker.replicas().map(move |replica| (thread, replica)))
    }

    /// Holds up the writes that one thread starts before `until`.
    pub fn stall_region(&mut self, process: Process, thread: usize, until: Instant) {
        self.host(process).regions.get_mut(thread).into_iter().for_each(|region| region.stalled_until = until);
    }

    pub fn node_id(&mut self, process: Process) -> NodeId {
        self.host(process).identity.node_id
    }

    pub fn is_registered(&self, process: Process) -> bool {
        matches!(&self.machines[process.0].role, Role::Host(host) if host.is_registered())
    }

    pub fn alarms(&mut self, process: Process) -> &[Alarm] {
        &self.host(process).alarms
    }

    /// The bytes of a node's first region, for a script to damage.
    pub fn journal(&mut self, process: Process) -> &mut [u8] {
        &mut self.host(process).regions[0].disk.bytes
    }

    /// Stops checking that the store has all that it should, because a script is about to damage it.
    pub fn distrust_store(&mut self) {
        self.checker.trusts_store = false;
    }

    pub fn client(&mut self, process: Process) -> Option<&mut Client> {
        let Role::Client(client) = &mut self.machines[process.0].role else { return None };
        client.as_deref_mut()
    }

    pub fn is_alive(&self, process: Process) -> bool {
        match &self.machines[process.0].role {
            Role::Host(host) => !host.threads.is_empty(),
            Role::Client(client) => client.is_some(),
        }
    }

    pub fn is_running(&self, process: Process) -> bool {
        self.is_alive(process) && self.machines[process.0].inbox.is_none()
    }

    /// Starts a node, unless it is alive.
    pub fn start(&mut self, process: Process) {
        let Machine { role: Role::Host(host), .. } = &mut self.machines[process.0] else { return };
        if host.threads.is_empty() {
            self.stats.damaged_journals += u64::from(host.boot(self.now, &self.config, &mut self.rng));
            let id = host.identity.node_id;
            if !self.promises.is_void(id) {
                self.check_promises(process);
            }
            self.note(|| format!("{process:?} starts as {id}"));
            self.tell_time(process);
            self.attend(process);
        }
    }

    fn check_promises(&self, process: Process) {
        let Role::Host(host) = &self.machines[process.0].role else { return };
        let is_closed = |stamp: Stamp| {
            let is_closed = self.checker.logs.get(&stamp.log).is_some_and(|history| history.is_closed(stamp.epoch));
            is_closed || host.has_strayed || self.checker.is_off
        };
        self.promises.check(
            host.identity.node_id,
            &host.workers().flat_map(Worker::replicas).collect::<Vec<_>>(),
            is_closed,
        );
    }

    /// Gives a node's policy keeper a turn.
    fn attend(&mut self, process: Process) {
        let Machine { role: Role::Host(host), zone, port, inbox: None, .. } = &mut self.machines[process.0] else {
            return;
        };
        let id = host.identity.node_id;
        match host.attend(self.now, &self.config, || Member {
            id,
            address: address(process, *port),
            zone: zone.clone(),
        }) {
            Turn::Idle => return,
            Turn::Acted => {}
            Turn::Trusted if self.promises.reinstate(id) => self.check_promises(process),
            Turn::Trusted => {}
            Turn::Behind => {
                host.identity.renew(&mut self.rng);
                self.crash(process);
                return self.start(process);
            }
        }
        (0..self.config.threads).for_each(|thread| self.pump_thread(process, thread));
    }

    pub(crate) fn uses_copy(&self, process: Process) -> bool {
        self.machines[process.0].uses_copy
    }

    /// Has one of a node's threads get an error for its next write. The machine stays up.
    pub fn fail_next_sync(&mut self, process: Process, thread: usize) {
        self.host(process).regions.get_mut(thread).into_iter().for_each(|region| region.disk.fails_sync = true);
    }

    pub(crate) fn heal_disk(&mut self, process: Process) {
        self.host(process).regions.iter_mut().for_each(|region| region.disk.fails_sync = false);
    }

    /// The driver stops at a failed sync, and its supervisor starts it again. Unlike in a power cut, the other threads'
    /// writes reach the disk, although nobody hears of them.
    fn restart_after_failed_sync(&mut self, process: Process, thread: usize) {
        self.note(|| format!("{process:?} fails a sync"));
        self.stats.failed_syncs += 1;
        let regions = self.host(process).regions.iter_mut().enumerate();
        for (_, region) in regions.filter(|(other, region)| *other != thread && region.disk.is_busy()) {
            region.disk.finish_write();
        }
        self.crash(process);
        self.start(process);
    }

    /// Cuts the power.
    pub fn crash(&mut self, process: Process) {
        self.note(|| format!("{process:?} crashes"));
        let machine = &mut self.machines[process.0];
        machine.life += 1;
        machine.inbox = None;
        machine.timer_at = Instant::NEVER;
        match &mut machine.role {
            Role::Client(client) => *client = None,
            Role::Host(host) => {
                host.threads.clear();
                for region in &mut host.regions {
                    self.stats.torn_writes += u64::from(region.disk.tear(&mut self.rng));
                }
            }
        }
    }

    /// Replaces a node's disk with an empty one, and leaves it stopped.
    pub fn wipe(&mut self, process: Process) {
        self.crash(process);
        let Role::Host(host) = &mut self.machines[process.0].role else { return };
        host.format(&self.config, &mut self.rng);
        host.identity.renew(&mut self.rng);
        self.stats.wipes += 1;
    }

    /// Gives a stopped node another address.
    pub fn relocate(&mut self, process: Process) {
        self.machines[process.0].port += u16::from(!self.is_alive(process));
    }

    pub fn rot(&mut self, process: Process) {
        let Role::Host(host) = &mut self.machines[process.0].role else { return };
        let thread = self.rng.index(self.config.threads);
        if host.regions.get_mut(thread).is_some_and(|region| region.disk.rot(&mut self.rng)) {
            self.note(|| format!("{process:?} has a bit flipped"));
        }
    }

    pub fn pause(&mut self, process: Process) {
        self.note(|| format!("{process:?} pauses"));
        self.machines[process.0].inbox.get_or_insert_default();
    }

    pub fn resume(&mut self, process: Process) {
        for input in self.machines[process.0].inbox.take().unwrap_or_default() {
            self.schedule(Duration::ZERO, Event::Input(process, input));
        }
        self.attend(process);
    }

    /// Removes the network's filter, and delivers what it has held back.
    pub fn release_held(&mut self) {
        self.network.filter = None;
        for (from, to, bytes) in std::mem::take(&mut self.network.held) {
            let from = address(from, self.machines[from.0].port);
            let port = self.machines[to.0].port;
            self.schedule(Duration::ZERO, Event::Input(to, Input::Datagram { from, port, bytes }));
        }
    }
}
