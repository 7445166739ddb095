//! Three databases share a log, and commit, read and stand by all the time. In each round the store and the nodes fail
//! for a while, and an operator does something meanwhile. The seed fixes the rounds, but not their timing.

mod chain;
mod member;
mod site;

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use btrlog::blocking::{Client, Log};
use btrlog::{LogInfo, LogOptions, Mode};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{ErrorKind, Options, Point, Result};
use btrlog_mock::MockStore;
use member::{Member, Run};
use site::{NODES, NodeFault, Site, StoreFault};

use crate::dice::{Dice, for_seeds};
use crate::tally::Tally;

const LOG: &str = "shop";
const LEASE: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug)]
enum Deed {
    Checkpoint,
    Snapshot,
    /// The primary closes.
    HandOver,
    /// It closes and opens again, in a race with the standbys.
    Reopen,
    /// It is fenced from outside, and so stops without a last checkpoint.
    Fence,
    TakeOver,
    Restore,
    /// A replica is closed while the log is trimmed past it.
    FallBehind,
    NewReplica,
    Copy,
}

#[test]
fn no_fault_loses_or_forks_a_commit_in_mode_quorum() {
    run_seeds(Mode::Quorum);
}

#[test]
fn no_fault_loses_or_forks_a_commit_in_mode_bucket() {
    run_seeds(Mode::Bucket);
}

fn run_seeds(mode: Mode) {
    site::with_mock(|mock| {
        let mut tally = Tally::default();
        let is_whole = for_seeds(1, |dice| tally.merge(&run_seed(mock, mode, dice)));
        println!("{tally:?}");
        if is_whole {
            tally.require(20, &["commits", "views of a replica"]);
            tally.require(1, &["promotions", "takeovers", "restores", "trims past a replica", "views of a primary"]);
            let statistics = mock.statistics();
            assert!(statistics.mishaps > 0 && statistics.put_off > 0, "{statistics:?}");
        }
    });
}

/// Ends the run when one of its threads ends, as by a panic.
struct EndsRun<'a>(&'a Run);

impl Drop for EndsRun<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn run_seed(mock: &MockStore, mode: Mode, mut dice: Dice) -> Tally {
    let mut site = Site::start(mock, if mode == Mode::Quorum { NODES } else { 0 });
    // This client is patient, as one by default is. A trim takes whole segments.
    let log =
        Client::connect(&site.store).unwrap().create(LOG, LogOptions::default().mode(mode).segment_size(32 << 10));
    let (log, root, run) = (log.unwrap(), tempfile::tempdir().unwrap(), &Run::default());
    let members = ["a", "b", "c"].map(|name| Member::new(root.path().join(name)));
    let logs = members.each_ref().map(|_| find_log(run, &site.store));
    let trial = Trial { run, members: &members, logs };
    thread::scope(|scope| {
        let _ends = EndsRun(run);
        for (index, member) in members.iter().enumerate() {
            for dice in [dice.split(), dice.split()] {
                scope.spawn(move || {
                    let _ends = EndsRun(run);
                    member.work(run, dice)
                });
            }
            // The last is a mere replica, unless it is told to take over.
            if index + 1 < members.len() {
                scope.spawn(move || {
                    let _ends = EndsRun(run);
                    member.stand_by(run)
                });
            }
        }
        trial.play(&mut site, mode, &mut dice);
    });

    members.iter().for_each(|member| member.close(run));
    let db = Options::default().log(log.clone()).restore(root.path().join("last")).unwrap();
    let length = run.chain.check(&db).unwrap();
    assert_eq!(length, run.chain.state().length(), "commits have been lost");
    db.check().and_then(|_| db.close()).unwrap();
    log.verify().unwrap();
    let (mut tally, (kept, dropped)) = (run.tally.lock().clone(), run.chain.state().unknown_outcomes());
    tally.add("unknown outcomes that happened", kept as u64);
    tally.add("unknown outcomes that did not", dropped as u64);
    tally
}

fn find_log(run: &Run, store: &str) -> Log {
    let mut log = None;
    eventually(run, "the log is found", || {
        log = site::connect(store).log(LOG).ok();
        log.is_some()
    });
    log.unwrap()
}

#[track_caller]
fn eventually(run: &Run, what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(!run.is_over.load(SeqCst), "another thread has failed");
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}: {:#?}", run.tally.lock());
        thread::sleep(Duration::from_millis(5));
    }
}

struct Trial<'a> {
    run: &'a Run,
    members: &'a [Member; 3],
    /// Each member has a client of its own.
    logs: [Log; 3],
}

impl Trial<'_> {
    fn play(&self, site: &mut Site<'_>, mode: Mode, dice: &mut Dice) {
        use Deed::*;
        let mut deeds =
            [Checkpoint, Snapshot, HandOver, Reopen, Fence, TakeOver, Restore, FallBehind, NewReplica, Copy];
        let mut store_faults = StoreFault::all(dice);
        let mut node_faults = [NodeFault::None; 10];
        if mode == Mode::Quorum {
            let faults =
                [NodeFault::Stop(1), NodeFault::Stop(1), NodeFault::Stop(2), NodeFault::Stop(3), NodeFault::Wipe];
            node_faults[..faults.len()].copy_from_slice(&faults);
        }
        dice.shuffle(&mut deeds);
        dice.shuffle(&mut store_faults);
        dice.shuffle(&mut node_faults);
        self.settle();
        for ((deed, store_fault), node_fault) in deeds.into_iter().zip(store_faults).zip(node_faults) {
            let (victim, other) = (dice.below(NODES), dice.within(1..3));
            let length = Duration::from_millis(dice.within(50..700) as u64);
            println!("{deed:?}, with {store_fault:?} in the store and {node_fault:?} at node {victim} for {length:?}");
            thread::scope(|scope| {
                site.strike(store_fault, node_fault, victim);
                scope.spawn(|| {
                    thread::sleep(length);
                    site.heal();
                });
                // What a fault has stopped is done again, as an operator would.
                eventually(self.run, "the deed is done", || self.perform(deed, other));
            });
            eventually(self.run, "a wiped node is forgotten", || site.forget_wiped());
            self.settle();
        }
    }

    /// Returns whether it has succeeded. `other` says how far from the primary the replica is that it concerns.
    fn perform(&self, deed: Deed, other: usize) -> bool {
        let run = self.run;
        let Some(index) = self.members.iter().position(Member::is_primary) else {
            self.revive();
            return false;
        };
        let other = (index + other) % self.members.len();
        let (primary, replica, options) = (&self.members[index], &self.members[other], self.options(other));
        let snapshot = || primary.opened().and_then(|it| run.tolerate("snapshots", it.db.upload_snapshot())).is_some();
        match deed {
            Deed::Checkpoint => {
                for opened in self.members.iter().filter_map(Member::opened) {
                    run.tolerate("checkpoints", opened.db.checkpoint());
                }
            }
            Deed::Snapshot => return snapshot(),
            Deed::HandOver => primary.close(run),
            Deed::Reopen => primary.open(run, "reopenings", |directory| self.options(index).open(directory)),
            Deed::Fence => return run.tolerate("fences", self.logs[other].fence().map_err(Into::into)).is_some(),
            Deed::TakeOver => {
                replica.open(run, "takeovers", |directory| match options.take_over(directory) {
                    Err(error) if error.kind() == ErrorKind::Trimmed => {
                        std::fs::remove_dir_all(directory).unwrap();
                        options.take_over(directory)
                    }
                    outcome => outcome,
                });
                return replica.opened().is_some();
            }
            Deed::Restore => {
                replica.wipe(run);
                replica.open(run, "restores", |directory| options.restore(directory));
                return replica.opened().is_some();
            }
            Deed::FallBehind => {
                replica.close(run);
                let (Some(opened), Ok(before)) = (primary.opened(), self.logs[other].info()) else { return false };
                run.tolerate("bursts of commits", (0..20).try_for_each(|_| run.chain.commit(&opened.db)));
                drop(opened);
                let is_past = |after: LogInfo| after.first_lsn > before.committed_lsn + 1;
                let is_done = snapshot() && self.logs[other].info().is_ok_and(is_past);
                run.tally.lock().note("trims past a replica", is_done);
                return is_done;
            }
            Deed::NewReplica => replica.wipe(run),
            Deed::Copy => return run.tolerate("copies", self.check_copy(&options)).is_some(),
        }
        self.revive();
        true
    }

    fn check_copy(&self, options: &Options) -> Result<()> {
        let (directory, acknowledged) = (tempfile::tempdir().unwrap(), self.run.chain.state().acknowledged);
        let length = self.run.chain.check(&options.restore_copy(directory.path(), Point::Latest)?)?;
        assert!(length >= acknowledged, "a copy has {length} of {acknowledged} commits");
        Ok(())
    }

    /// Opens each database that is closed or has stopped, as a replica.
    fn revive(&self) {
        for (index, member) in self.members.iter().enumerate() {
            if member.opened().is_none_or(|it| it.db.lost_timeout(Duration::ZERO).is_some()) {
                member.open(self.run, "openings of a replica", |it| self.options(index).open_replica(it));
            }
        }
    }

    /// Without faults, some database must commit, and all must catch up.
    fn settle(&self) {
        let (run, before) = (self.run, self.run.chain.state().acknowledged);
        eventually(run, "there are new commits", || {
            self.revive();
            run.chain.state().acknowledged > before + 3
        });
        let mark = run.chain.state().mark;
        for member in self.members {
            eventually(run, "a database has caught up", || {
                self.revive();
                member.opened().and_then(|it| run.tolerate("views after a fault", it.check(run, mark))) == Some(true)
            });
        }
    }

    fn options(&self, index: usize) -> Options {
        let tuning = Tuning { snapshot_object_size: 32 << 10, snapshot_after: 2 << 20, ..Tuning::default() };
        let options = Options::default().log(self.logs[index].clone()).lease(LEASE);
        options.cache_size(1 << 20).checkpoint_size(256 << 10).tuning(tuning)
    }
}
