//! Every mode at once, encrypted, with faults, trims and followers. Nothing is lost, and nothing grows.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use btrlog_proto::Rng;
use btrlog_proto::format::slot::SEAL_SIZE;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::{Load, Writer};
use crate::harness::process::{Process, eventually, numbered, setting};

const ROUNDS_MIN: usize = 12;
/// It is paused but never killed, so that a leak has time to show.
const VETERAN: usize = 0;
/// Each log's name and settings, and whether its writer is killed now and then.
const LOGS: [(&str, &str, bool); 5] = [
    ("quorum", "--mode quorum", false),
    ("bucket", "--mode bucket --puts-per-second 30", false),
    ("chain", "--mode chain", false),
    (SWITCHING, "--mode quorum --fallback bucket --puts-per-second 30", true),
    ("contested", "--mode quorum", true),
];
const SWITCHING: &str = "switching";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    ResidentKiB,
    OpenFiles,
    StoredKiB,
    StoredEntries,
}

impl Measure {
    /// How much a value swings from round to round without growing.
    fn slack(self) -> u64 {
        match self {
            Measure::ResidentKiB => 4 << 10,
            Measure::OpenFiles => 8,
            Measure::StoredKiB => 2 << 10,
            Measure::StoredEntries => 100,
        }
    }
}

type Files = BTreeSet<(OsString, PathBuf)>;

#[derive(Default)]
struct Samples {
    /// A value for each round.
    values: BTreeMap<(Measure, String), Vec<u64>>,
    /// What each process had open in the last round.
    files: BTreeMap<String, Files>,
}

impl Samples {
    fn add(&mut self, measure: Measure, subject: &str, value: u64) {
        self.values.entry((measure, subject.into())).or_default().push(value);
    }

    fn add_process(&mut self, subject: &str, process: &Process) {
        self.add(Measure::ResidentKiB, subject, process.resident_size() >> 10);
        self.add_files(subject, process.open_files());
    }

    /// Only the files that outlast a round count. A store request in flight has some too, and a slow disk keeps many
    /// requests in flight.
    fn add_files(&mut self, subject: &str, files: Files) {
        let kept = self.files.get(subject).map_or(0, |earlier| earlier.intersection(&files).count());
        self.add(Measure::OpenFiles, subject, kept as u64);
        self.files.insert(subject.into(), files);
    }

    fn add_folder(&mut self, subject: &str, path: &Path) {
        let (bytes, entries) = usage(path);
        self.add(Measure::StoredKiB, subject, bytes >> 10);
        self.add(Measure::StoredEntries, subject, entries);
    }

    /// Those whose median in the last quarter of the run is above that in the second, by when pools have filled.
    fn growing(&self) -> Vec<&(Measure, String)> {
        let grows = |(key, values): &(&(Measure, String), &Vec<u64>)| {
            let medians = [0, 1, 2, 3].map(|quarter| {
                let mut part = values[quarter * values.len() / 4..(quarter + 1) * values.len() / 4].to_vec();
                part.sort();
                part[part.len() / 2]
            });
            println!("{:?} of {}, by quarter: {medians:?}", key.0, key.1);
            medians[3] > medians[1] + medians[1] / 4 + key.0.slack()
        };
        self.values.iter().filter(grows).map(|(key, _)| key).collect()
    }
}

/// The bytes and the number of files and folders. Others remove some meanwhile. Seals stay by design, one for each
/// epoch in mode `bucket`, so they and the folders that have only them are left out.
fn usage(path: &Path) -> (u64, u64) {
    let Ok(children) = path.read_dir() else {
        let size = path.metadata().map_or(0, |it| it.len());
        let is_seal = size == SEAL_SIZE && path.to_string_lossy().contains("/slot/");
        return if is_seal { (0, 0) } else { (size, 1) };
    };
    let children: Vec<_> = children.flatten().map(|child| usage(&child.path())).collect();
    let has_only_seals = !children.is_empty() && children.iter().all(|child| *child == (0, 0));
    children.iter().fold((0, u64::from(!has_only_seals)), |sum, it| (sum.0 + it.0, sum.1 + it.1))
}

struct Soak {
    rng: Rng,
    logs: Vec<(Load, Writer)>,
    samples: Samples,
    cluster: Cluster,
}

impl Soak {
    fn start(seed: u64) -> Soak {
        let cluster = Cluster::start(Setup::AUTO.secure());
        let start = |(number, (name, settings, _))| {
            let mut load = Load::on(&cluster, name, seed + number, settings);
            let writer = load.writer(&cluster, "");
            (load, writer)
        };
        let logs = (0..).zip(LOGS).map(start).collect();
        Soak { rng: Rng::from_seed(seed), logs, samples: Samples::default(), cluster }
    }

    fn round(&mut self, number: usize) {
        let (mode, victim) = (["quorum", "bucket"][self.rng.below(2) as usize], 1 + self.rng.below(2) as usize);
        self.cluster.run(&format!("set {SWITCHING} --mode {mode}")).ok();
        match number % 4 {
            0 => self.under(|cluster| cluster.kill([victim]), |cluster| cluster.restart([victim])),
            1 => self.under(|cluster| cluster.pause(VETERAN), |cluster| cluster.resume(VETERAN)),
            2 => self.under(|cluster| cluster.kill([1, 2]), |cluster| cluster.restart([1, 2])),
            _ => {
                let id = self.cluster.nodes[victim].id();
                self.under(|cluster| cluster.wipe(victim), |cluster| cluster.restart([victim]));
                self.outlive(&id);
            }
        }
        self.cluster.run("create brief").ok();
        self.cluster.pipe("append brief", numbered(1..=100)).ok();
        self.cluster.run("delete brief --yes").ok();
        for (load, _) in &mut self.logs {
            load.trim(&self.cluster);
            self.samples.add_folder(load.log, &Path::new(&self.cluster.store).join(format!("logs/{}@log", load.log)));
        }
        self.sample();
    }

    /// Kills some writers while the nodes have a fault, and returns once all commit again.
    fn under(&mut self, strike: impl FnOnce(&mut Cluster), heal: impl FnOnce(&mut Cluster)) {
        strike(&mut self.cluster);
        for ((load, writer), (.., is_killed)) in self.logs.iter_mut().zip(LOGS) {
            sleep(self.rng.duration_below(Duration::from_millis(600)));
            if is_killed && self.rng.below(2) == 0 {
                writer.process.signal(rustix::process::Signal::STOP);
                std::mem::replace(writer, load.writer(&self.cluster, "")).kill();
            }
        }
        heal(&mut self.cluster);
        self.logs.iter().for_each(|(_, writer)| writer.await_commits());
    }

    /// An epoch that names a wiped node has no failure to spare.
    fn outlive(&self, id: &String) {
        for (name, ..) in LOGS {
            eventually("the writer has left the wiped node", || !self.cluster.members(name).contains(id));
        }
        self.cluster.forget_wiped(id);
    }

    fn sample(&mut self) {
        self.samples.add_process("the node that is never killed", self.cluster.nodes[VETERAN].process());
        for ((load, writer), (name, _, is_killed)) in self.logs.iter().zip(LOGS) {
            self.samples.add_process(&format!("the follower of {name}"), &load.follower);
            if !is_killed {
                self.samples.add_process(&format!("the writer of {name}"), &writer.process);
            }
        }
        self.samples.add_folder("killed processes' writes", &Path::new(&self.cluster.store).join(".tmp"));
        self.samples.add_folder("the whole store", Path::new(&self.cluster.store));
    }
}

#[test]
#[ignore = "takes a minute, or BTRLOG_SOAK_SECONDS"]
fn nothing_is_lost_and_nothing_grows() {
    let length = Duration::from_secs(setting("BTRLOG_SOAK_SECONDS", 0));
    let (mut soak, began, mut rounds) = (Soak::start(setting("BTRLOG_CHAOS_SEED", 1)), Instant::now(), 0);
    soak.logs.iter().for_each(|(_, writer)| writer.await_commits());
    while rounds < ROUNDS_MIN || began.elapsed() < length {
        soak.round(rounds);
        rounds += 1;
    }
    println!("{rounds} rounds in {:.0} s", began.elapsed().as_secs_f64());
    let Soak { logs, samples, cluster, .. } = soak;
    let (loads, writers): (Vec<_>, Vec<_>) = logs.into_iter().unzip();
    writers.into_iter().for_each(Writer::finish);
    loads.into_iter().for_each(|load| _ = load.check(&cluster));
    let growing = samples.growing();
    // A shorter run ends before the buffers have reached their sizes.
    let counts = |(measure, _): &&(Measure, String)| *measure != Measure::ResidentKiB || length.as_secs() >= 600;
    let growing: Vec<_> = growing.into_iter().filter(counts).collect();
    assert!(growing.is_empty(), "these grow: {growing:?}");
}

#[test]
fn a_leak_is_told_from_a_swing() {
    let mut samples = Samples::default();
    let files = |numbers: std::ops::Range<u64>| numbers.map(|it| (it.to_string().into(), it.to_string().into()));
    for round in 0..40 {
        samples.add_files("leaks", files(0..10 + round).collect());
        samples.add_files("slows down", files(100 * round..101 * round).collect());
        samples.add(Measure::OpenFiles, "swings", 10 + round % 5 * 20);
        samples.add(Measure::OpenFiles, "fills", round.min(10) * 10);
    }
    assert_eq!(samples.growing(), [&(Measure::OpenFiles, "leaks".into())]);
}
