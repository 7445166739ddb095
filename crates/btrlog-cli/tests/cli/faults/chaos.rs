//! Random faults in nodes, writers and the network, under load. The seed fixes the faults, but not their timing.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use btrlog_proto::Rng;
use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::ledger::Ledger;
use crate::harness::load::{LOG, Load, Writer};
use crate::harness::network::Network;
use crate::harness::process::{eventually, setting};

const SEED_DEFAULT: u64 = 1;
const NODES: usize = 3;
/// In a network, the nodes' hosts come first, and then these.
const WRITER_HOST: usize = NODES;
const READER_HOST: usize = NODES + 1;
const HOSTS: usize = NODES + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum NodeFault {
    KillOne,
    PauseOne,
    WipeOne,
    PauseTwo,
    KillAll,
    /// Cuts some of one node's links, each in one direction or both.
    CutOne,
    /// Parts the hosts in two, leaving the writer at most one node.
    Split,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum WriterFault {
    Spare,
    Kill,
    /// Its successor is killed too, at about the time that it takes over.
    KillTwice,
    /// It is taken over while it runs.
    Replace,
    PauseBriefly,
    /// It is taken over, and resumed in a later phase.
    PauseAndReplace,
}

const PROCESS_FAULTS: [NodeFault; 5] =
    [NodeFault::KillOne, NodeFault::PauseOne, NodeFault::WipeOne, NodeFault::PauseTwo, NodeFault::KillAll];
const NETWORK_FAULTS: [NodeFault; 4] = [NodeFault::CutOne, NodeFault::CutOne, NodeFault::Split, NodeFault::Split];
const WRITER_FAULTS: [WriterFault; 6] = [
    WriterFault::Spare,
    WriterFault::Kill,
    WriterFault::KillTwice,
    WriterFault::Replace,
    WriterFault::PauseBriefly,
    WriterFault::PauseAndReplace,
];

/// Deals every card before any comes again, so that even a short run has each kind of fault.
struct Deck<T> {
    cards: Vec<T>,
    left: Vec<T>,
    dealt: BTreeMap<T, usize>,
}

impl<T: Copy + Ord> Deck<T> {
    fn new(cards: Vec<T>) -> Deck<T> {
        Deck { cards, left: Vec::new(), dealt: BTreeMap::new() }
    }

    fn deal(&mut self, rng: &mut Rng) -> T {
        if self.left.is_empty() {
            self.left.clone_from(&self.cards);
        }
        let card = self.left.swap_remove(rng.below(self.left.len() as u64) as usize);
        *self.dealt.entry(card).or_default() += 1;
        card
    }

    fn has_dealt_all(&self) -> bool {
        self.cards.iter().all(|card| self.dealt.contains_key(card))
    }
}

struct Chaos<'a> {
    rng: Rng,
    load: Load,
    /// Writers that have been taken over while they run, and while they are paused.
    deposed: Vec<Writer>,
    sleepers: Vec<Writer>,
    /// The last id that was wiped, while it may be in the registry.
    wiped: Option<String>,
    network: Option<&'a Network>,
    /// The log has a fallback, and spends half of the phases in mode `bucket`.
    changes_modes: bool,
    cluster: Cluster,
}

impl<'a> Chaos<'a> {
    fn new(cluster: Cluster, network: Option<&'a Network>) -> Chaos<'a> {
        let seed = setting("BTRLOG_CHAOS_SEED", SEED_DEFAULT);
        let (rng, mut load) = (Rng::from_seed(seed), Load::start(&cluster, seed, ""));
        load.namespace = network.and_then(|network| network.namespace(WRITER_HOST));
        Chaos {
            rng,
            load,
            deposed: Vec::new(),
            sleepers: Vec::new(),
            wiped: None,
            network,
            changes_modes: false,
            cluster,
        }
    }

    /// Goes on beyond its time until each kind of fault has happened.
    fn run(mut self, seconds_default: u64) -> Ledger {
        let length = Duration::from_secs(setting("BTRLOG_CHAOS_SECONDS", seconds_default));
        let network_faults = self.network.iter().flat_map(|_| NETWORK_FAULTS);
        let mut node_faults = Deck::new(PROCESS_FAULTS.into_iter().chain(network_faults).collect());
        let mut writer_faults = Deck::new(WRITER_FAULTS.into());
        let mut writer = self.load.writer(&self.cluster, "");
        writer.await_commits();
        let began = Instant::now();
        while began.elapsed() < length || !node_faults.has_dealt_all() || !writer_faults.has_dealt_all() {
            let faults = (node_faults.deal(&mut self.rng), writer_faults.deal(&mut self.rng));
            let victim = self.rng.below(NODES as u64) as usize;
            println!("{:5.1} s: {faults:?}, from node {victim}", began.elapsed().as_secs_f64());
            writer = self.phase(writer, victim, faults);
        }
        self.wake_sleepers();
        self.await_deposed();
        writer.await_commits();
        writer.kill();
        println!("nodes: {:?}\nwriters: {:?}", node_faults.dealt, writer_faults.dealt);
        self.load.check(&self.cluster)
    }

    /// Returns the writer that has the log afterwards, once it has committed.
    fn phase(&mut self, writer: Writer, victim: usize, (fault, writer_fault): (NodeFault, WriterFault)) -> Writer {
        if fault == NodeFault::WipeOne {
            self.outlive_wiped();
        }
        // An epoch that names a wiped node has no failure to spare: its takeover may have to wait for the healing.
        let is_whole = self.wiped.as_ref().is_none_or(|id| !self.cluster.members(LOG).contains(id));
        let keeps_quorum = is_whole && !matches!(fault, NodeFault::PauseTwo | NodeFault::KillAll | NodeFault::Split);

        if self.changes_modes && self.rng.below(2) == 0 {
            self.cluster.run(&format!("set {LOG} --mode bucket")).ok();
        }
        self.strike(fault, victim);
        if self.rng.below(3) == 0 {
            self.wake_sleepers();
        }
        self.linger(60);
        let writer = self.strike_writer(writer, writer_fault);
        if keeps_quorum {
            writer.await_commits();
        }
        // Now and then for long enough that the others declare the victim dead.
        let longest = if self.rng.below(4) == 0 { 2500 } else { 400 };
        self.linger(longest);
        self.heal(fault, victim);
        writer.await_commits();
        if self.changes_modes {
            self.cluster.run(&format!("set {LOG} --mode quorum")).ok();
        }
        self.await_deposed();
        self.linger(200);
        writer
    }

    fn linger(&mut self, longest_ms: u64) {
        sleep(self.rng.duration_below(Duration::from_millis(longest_ms)));
    }

    fn strike(&mut self, fault: NodeFault, victim: usize) {
        match fault {
            NodeFault::KillOne => self.cluster.kill([victim]),
            NodeFault::KillAll => self.cluster.kill(0..NODES),
            NodeFault::PauseOne => self.cluster.pause(victim),
            NodeFault::PauseTwo => [victim, (victim + 1) % NODES].into_iter().for_each(|it| self.cluster.pause(it)),
            NodeFault::WipeOne => {
                self.wiped = Some(self.cluster.nodes[victim].id());
                self.cluster.wipe(victim);
            }
            NodeFault::CutOne => {
                let links = (0..HOSTS).filter(|host| *host != victim).flat_map(|it| [(it, victim), (victim, it)]);
                links.filter(|_| self.rng.below(3) > 0).for_each(|(from, to)| self.network.unwrap().cut(from, to));
            }
            NodeFault::Split => {
                let mut side = vec![WRITER_HOST];
                side.extend([victim, READER_HOST].into_iter().filter(|_| self.rng.below(2) == 0));
                let links = (0..HOSTS).flat_map(|from| (0..HOSTS).map(move |to| (from, to)));
                let across = links.filter(|(from, to)| side.contains(from) != side.contains(to));
                across.for_each(|(from, to)| self.network.unwrap().cut(from, to));
            }
        }
    }

    fn heal(&mut self, fault: NodeFault, victim: usize) {
        match fault {
            NodeFault::KillOne | NodeFault::WipeOne => self.cluster.restart([victim]),
            NodeFault::KillAll => self.cluster.restart(0..NODES),
            NodeFault::PauseOne | NodeFault::PauseTwo => (0..NODES).for_each(|node| self.cluster.resume(node)),
            NodeFault::CutOne | NodeFault::Split => self.network.unwrap().mend(),
        }
    }

    fn strike_writer(&mut self, writer: Writer, fault: WriterFault) -> Writer {
        match fault {
            WriterFault::Spare => return writer,
            WriterFault::Kill => writer.kill(),
            WriterFault::KillTwice => {
                writer.kill();
                let successor = self.load.writer(&self.cluster, "");
                self.linger(80);
                successor.kill();
            }
            WriterFault::Replace => self.deposed.push(writer),
            WriterFault::PauseBriefly => {
                writer.process.signal(Signal::STOP);
                self.linger(1000);
                writer.process.signal(Signal::CONT);
                return writer;
            }
            WriterFault::PauseAndReplace => {
                writer.process.signal(Signal::STOP);
                self.sleepers.push(writer);
            }
        }
        self.load.writer(&self.cluster, "")
    }

    fn wake_sleepers(&mut self) {
        self.sleepers.iter().for_each(|writer| writer.process.signal(Signal::CONT));
        self.deposed.append(&mut self.sleepers);
    }

    fn await_deposed(&mut self) {
        self.deposed.drain(..).for_each(|writer| _ = writer.wait().exits(5, "fenced"));
    }

    /// Two wiped members of one epoch are beyond what a log survives.
    fn outlive_wiped(&mut self) {
        let Some(id) = self.wiped.take() else { return };
        eventually("the writer has left the wiped node", || {
            let members = self.cluster.members(LOG);
            !members.is_empty() && !members.contains(&id)
        });
        self.cluster.forget_wiped(&id);
    }
}

#[test]
fn no_acknowledged_record_is_lost_on_a_directory() {
    Chaos::new(Cluster::start(Setup::AUTO), None).run(8);
}

#[test]
fn no_acknowledged_record_is_lost_while_modes_change() {
    let chaos = Chaos::new(Cluster::start(Setup::AUTO.secure()), None);
    chaos.cluster.run(&format!("set {LOG} --fallback bucket")).ok();
    Chaos { changes_modes: true, ..chaos }.run(8);
}

#[test]
#[ignore = "needs MinIO: run it under .ci/with-minio"]
fn no_acknowledged_record_is_lost_on_minio() {
    Chaos::new(Cluster::start(Setup::MINIO.restless()), None).run(40);
}

#[test]
#[ignore = "needs root, ip and nft"]
fn no_acknowledged_record_is_lost_on_a_lossy_network() {
    const LARGE_SIZE: usize = 1 << 20;
    let network = Network::new(HOSTS);
    let mut cluster = Cluster::start_with(Setup::AUTO.restless().secure(), 0, "");
    cluster.namespace = network.namespace(READER_HOST);
    for host in 0..NODES {
        cluster.add(network.namespace(host), &format!("--listen {}:7400", Network::address(host)));
    }
    let mut chaos = Chaos::new(cluster, Some(&network));
    chaos.load.large_size = LARGE_SIZE;
    let large = chaos.run(30).acked.iter().filter(|(_, content)| content.size == LARGE_SIZE).count();

    let [cut, lost, oversized] = ["cut", "lost", "oversized"].map(|counter| network.packets(counter));
    let [arrived, fragments, reassembled] =
        ["InReceives", "FragCreates", "ReasmReqds"].map(|it| network.ip_statistic(it));
    println!("{large} records of 1 MiB; of {arrived} packets, {lost} were lost and {cut} were cut off");
    assert!(large >= 5 && cut > 0);
    assert!((0.04..0.06).contains(&(lost as f64 / (arrived - cut) as f64)));
    assert_eq!((fragments, reassembled, oversized), (0, 0, 0));
}
