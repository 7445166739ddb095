//! Three servers share a log, and are killed, paused, closed and deposed while clients use them. A checker that is not
//! ours then looks for an order that explains every answer.
//!
//! `BTRLOG_LINEARIZABLE_SEED` picks the faults and the requests, but not their timing. `BTRLOG_LINEARIZABLE_SECONDS` makes
//! a run longer.

mod clients;
mod history;
mod processes;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use btrlog::Mode;
use btrlog_linearizable::{Action, Answer, LEASE, Request};
use btrlog_proto::Rng;
use clients::{Clients, PATIENCE};
use history::{Event, Lagging, is_linearizable};
use processes::{NODES, Processes, SERVERS};
use rustix::process::Signal;

const CLIENTS_PER_SERVER: usize = 3;
/// So many commits show that a server is the primary, and change both pairs.
const COMMITS_PER_WAIT: usize = 20;
/// About the longest that a standby takes to follow a primary that closes.
const HAND_OVER: Duration = Duration::from_millis(200);
/// How often a run may deal all faults, beyond its time, to reach what it must.
const DEALS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// The primary is killed, and starts again before its lease is over.
    Kill,
    /// It starts again after the failover, with an empty disk.
    KillAndWipe,
    /// The primary sleeps until its successor has committed.
    Pause,
    /// It sleeps for about its lease, so that it and the standbys race.
    PauseBriefly,
    PauseReplica,
    Close,
    /// The primary closes, and both standbys are killed at about the time that one takes over.
    KillSuccessors,
    /// The same, but they sleep until the former primary has the log again.
    PauseSuccessors,
    /// A replica takes the log while the primary lives.
    TakeOver,
    /// A node is killed, and then the primary.
    KillNode,
}

#[test]
fn histories_are_linearizable_in_mode_quorum() {
    run(Mode::Quorum);
}

#[test]
fn histories_are_linearizable_in_mode_bucket() {
    run(Mode::Bucket);
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn run(mode: Mode) {
    let seed = setting("BTRLOG_LINEARIZABLE_SEED", 1);
    let length = Duration::from_secs(setting("BTRLOG_LINEARIZABLE_SECONDS", 0));
    println!("BTRLOG_LINEARIZABLE_SEED={seed}, in mode {mode}");
    let processes = Processes::start(mode);
    let clients = &Clients::new(processes.sockets());
    let rounds = thread::scope(|scope| {
        let mut trial = Trial { mode, rng: Rng::from_seed(seed), processes, clients };
        for server in (0..SERVERS).cycle().take(SERVERS * CLIENTS_PER_SERVER) {
            let rng = Rng::from_seed(trial.rng.word());
            scope.spawn(move || clients.work(server, rng));
        }
        let (began, mut extra_deals) = (Instant::now(), 0);
        loop {
            trial.deal();
            if began.elapsed() >= length {
                let lack = find_lack(&clients.events());
                let Some(lack) = lack else { break trial.finish() };
                extra_deals += 1;
                assert!(extra_deals < DEALS_MAX, "the run shows nothing without {lack}");
            }
        }
    });

    let events = clients.events();
    println!("mode {mode}, {rounds} faults: {:?}", count(&events));
    for (pair, events) in by_pair(&events) {
        let broken = events.iter().find(|event| matches!(event.answer, Answer::Broken(_)));
        assert!(broken.is_none(), "no fault explains {broken:?}");
        assert!(
            is_linearizable(&events, Lagging::AreLeftOut),
            "pair {pair} is not linearizable: {}",
            keep(mode, &events)
        );
    }
}

struct Trial<'a> {
    mode: Mode,
    rng: Rng,
    processes: Processes,
    clients: &'a Clients,
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.clients.is_over.store(true, SeqCst);
    }
}

impl Trial<'_> {
    /// Has each fault happen once, in a random order.
    fn deal(&mut self) {
        use Fault::*;
        let mut faults = vec![Kill, KillAndWipe, Pause, PauseBriefly, PauseReplica, Close, TakeOver];
        faults.extend([KillSuccessors, PauseSuccessors]);
        faults.extend((self.mode == Mode::Quorum).then_some(KillNode));
        while !faults.is_empty() {
            let fault = faults.swap_remove(self.rng.below(faults.len() as u64) as usize);
            let primary = self.await_commits(None);
            println!(
                "mode {}, pairs {:?}: {fault:?}, with server {primary} as primary",
                self.mode,
                self.clients.pairs()
            );
            self.strike(fault, primary);
            self.await_commits(None);
            self.clients.round.fetch_add(1, SeqCst);
        }
    }

    fn strike(&mut self, fault: Fault, primary: usize) {
        let replica = (primary + 1 + self.rng.below(SERVERS as u64 - 1) as usize) % SERVERS;
        match fault {
            Fault::Kill => {
                self.processes.servers[primary] = None;
                self.processes.start_server(primary);
            }
            Fault::KillAndWipe => {
                self.processes.wipe_server(primary);
                self.await_commits(Some(primary));
                self.processes.start_server(primary);
            }
            Fault::Pause | Fault::PauseReplica => {
                let sleeper = if fault == Fault::Pause { primary } else { replica };
                self.processes.server(sleeper).signal(Signal::STOP);
                self.await_commits(Some(sleeper));
                self.wake(sleeper);
            }
            Fault::PauseBriefly => {
                self.processes.server(primary).signal(Signal::STOP);
                thread::sleep(LEASE / 2 + self.rng.duration_below(LEASE));
                self.wake(primary);
            }
            Fault::Close => drop(self.clients.ask(primary, 0, Action::Close)),
            Fault::KillSuccessors | Fault::PauseSuccessors => {
                let standbys = || (0..SERVERS).filter(move |&server| server != primary);
                let close = self.clients.call(primary, Request { pair: 0, action: Action::Close });
                thread::sleep(self.rng.duration_below(HAND_OVER));
                if fault == Fault::KillSuccessors {
                    standbys().for_each(|server| self.processes.servers[server] = None);
                    standbys().for_each(|server| self.processes.start_server(server));
                    self.clients.finish(close);
                } else {
                    standbys().for_each(|server| self.processes.server(server).signal(Signal::STOP));
                    self.clients.finish(close);
                    self.await_commits(None);
                    standbys().for_each(|server| self.wake(server));
                }
            }
            Fault::TakeOver => drop(self.clients.ask(replica, 0, Action::TakeOver)),
            Fault::KillNode => {
                let node = self.rng.below(NODES as u64) as usize;
                self.processes.nodes[node] = None;
                let primary = self.await_commits(None);
                self.processes.servers[primary] = None;
                self.await_commits(Some(primary));
                self.processes.start_node(node);
                self.processes.start_server(primary);
            }
        }
    }

    /// A server that wakes finds new reads waiting, before it can have heard what it has missed.
    fn wake(&mut self, server: usize) {
        let actions = [Action::Get { key: 0 }, Action::GetBoth, Action::Scan];
        let requests = self.clients.pairs().map(|pair| actions.map(|action| Request { pair, action }));
        let calls: Vec<_> = requests.as_flattened().iter().map(|&request| self.clients.call(server, request)).collect();
        self.processes.server(server).signal(Signal::CONT);
        calls.into_iter().for_each(|call| drop(self.clients.finish(call)));
    }

    /// Waits until a server other than `except` has acknowledged new commits, and returns it.
    fn await_commits(&mut self, except: Option<usize>) -> usize {
        let (began, since, skipped) = (Instant::now(), self.clients.tick(), self.clients.events().len());
        loop {
            thread::sleep(Duration::from_millis(10));
            let events = self.clients.events();
            let is_new = |event: &&Event| event.is_commit() && event.called > since && Some(event.server) != except;
            if let Some(event) = events[skipped..].iter().filter(is_new).skip(COMMITS_PER_WAIT).last() {
                return event.server;
            }
            self.processes.assert_none_has_ended();
            assert!(began.elapsed() < PATIENCE, "no server commits: {:#?}", events.last_chunk::<20>());
        }
    }

    /// Reads every pair from a server that has only the log to go by, so that no later loss stays hidden. Returns the
    /// number of rounds.
    fn finish(mut self) -> usize {
        self.processes.assert_none_has_ended();
        (0..SERVERS).for_each(|server| self.processes.wipe_server(server));
        self.processes.start_server(0);
        let [rounds, last] = self.clients.pairs();
        for pair in 0..=last {
            while !matches!(self.clients.ask(0, pair, Action::GetBoth), Answer::Saw(_)) {
                self.await_commits(None);
            }
        }
        rounds
    }
}

fn by_pair(events: &[Event]) -> BTreeMap<usize, Vec<Event>> {
    let mut pairs = BTreeMap::<_, Vec<_>>::new();
    events.iter().for_each(|event| pairs.entry(event.request.pair).or_default().push(event.clone()));
    pairs
}

fn count(events: &[Event]) -> BTreeMap<&'static str, usize> {
    let mut counts = BTreeMap::new();
    for event in events {
        let what = match (event.request.action, &event.answer) {
            (Action::Put { .. }, Answer::Done) => "writes",
            (Action::Swap { .. }, Answer::Done) => "swaps that won",
            (Action::Swap { .. }, Answer::Saw(_)) => "swaps that lost",
            (Action::Put { .. } | Action::Swap { .. }, Answer::Unknown) => "unknown outcomes",
            (Action::Close, Answer::Done) => "closes",
            (Action::TakeOver, Answer::Done) => "forced takeovers",
            (Action::GetAt { .. }, Answer::Saw(_)) => "reads at a position",
            (_, Answer::Saw(_)) => "reads",
            (Action::Get { .. } | Action::GetBoth | Action::Scan, Answer::Deposed) => "reads refused by the deposed",
            _ => continue,
        };
        *counts.entry(what).or_default() += 1;
    }
    // By the time of the call, since a primary that wakes may still acknowledge an old commit.
    let mut commits: Vec<_> = events.iter().filter(|event| event.is_commit()).collect();
    commits.sort_by_key(|event| event.called);
    counts.insert("failovers", commits.windows(2).filter(|pair| pair[0].server != pair[1].server).count());
    counts
}

/// What has yet to happen before a verdict means something.
fn find_lack(events: &[Event]) -> Option<String> {
    let counts = count(events);
    let least = [
        ("failovers", 4),
        ("closes", 1),
        ("forced takeovers", 1),
        ("writes", 50),
        ("swaps that won", 20),
        ("swaps that lost", 1),
        ("reads", 100),
        ("reads at a position", 10),
        ("reads refused by the deposed", 3),
        ("unknown outcomes", 1),
    ];
    if let Some((what, least)) = least.iter().find(|(what, least)| counts.get(what).unwrap_or(&0) < least) {
        return Some(format!("{least} {what}: {counts:?}"));
    }
    // The same history must be rejected once its replicas pass for the primary. The two newest pairs are left out, since
    // their writes may not all have returned.
    let is_caught =
        |events: &Vec<Event>| !is_linearizable(events, Lagging::Count) && is_linearizable(events, Lagging::AreLeftOut);
    (!by_pair(events).values().rev().skip(2).any(is_caught)).then(|| "a stale read that the checker rejects".into())
}

/// Saves a pair's events, and says where.
fn keep(mode: Mode, events: &[Event]) -> String {
    let path = format!("{}/history-{mode}.txt", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, events.iter().map(|event| format!("{event:?}\n")).collect::<String>()).unwrap();
    format!("see {path}")
}
