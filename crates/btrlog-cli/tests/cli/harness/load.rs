//! Writers that append without end and a follower, all entered in a ledger.

use std::io::{self, BufRead, BufReader, Write};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use btrlog_proto::Rng;
use rustix::process::Signal;

use crate::harness::cluster::Cluster;
use crate::harness::ledger::{Content, Entry, Ledger};
use crate::harness::process::{Outcome, PATIENCE, Process, eventually, is_running};

pub const LOG: &str = "busy";
const UNACKED_MAX: usize = 128;
const BURST_MAX: u64 = 8;
/// Leaves processor time for the other tests.
const BURST_INTERVAL: Duration = Duration::from_millis(4);
const SMALL_SIZE_MAX: u64 = 300;
const LARGE_ONE_IN: usize = 200;

/// Hands each whole line of stdout to `take`, on a thread. A process that is killed may leave half a line.
fn spawn_watched(mut command: Command, mut take: impl FnMut(&str) + Send + 'static) -> (Process, JoinHandle<()>) {
    let (stdout, pipe) = io::pipe().unwrap();
    let process = Process::spawn_into(&mut command, pipe.into());
    let watcher = thread::spawn(move || {
        let (mut stdout, mut line) = (BufReader::new(stdout), String::new());
        while stdout.read_line(&mut line).unwrap() > 0 {
            line.strip_suffix('\n').into_iter().for_each(&mut take);
            line.clear();
        }
    });
    (process, watcher)
}

fn parse_entry(line: &str) -> Entry {
    let record: serde_json::Value = serde_json::from_str(line).unwrap();
    let data = BASE64_STANDARD.decode(record["data"].as_str().unwrap()).unwrap();
    (record["lsn"].as_u64().unwrap(), Content::of(data))
}

/// The filling differs from place to place, so that parts that change places show.
fn record(label: String, size: usize, rng: &mut Rng) -> String {
    let (size, mut text) = (size.max(label.len()), label);
    while text.len() < size {
        text += &format!("{:016x}", rng.word()).repeat(7);
    }
    text[..size].into()
}

#[derive(Default)]
struct Progress {
    sent: AtomicUsize,
    acked: AtomicUsize,
    is_ending: AtomicBool,
}

/// An `append --acks --take-over` process.
pub struct Writer {
    pub process: Process,
    progress: Arc<Progress>,
    threads: [JoinHandle<()>; 2],
}

impl Writer {
    /// Waits for the commit of records that have not been sent yet, so that old acknowledgements do not count.
    #[track_caller]
    pub fn await_commits(&self) {
        self.await_acked(self.progress.sent.load(SeqCst) + 20);
    }

    #[track_caller]
    pub fn await_acked(&self, count: usize) {
        eventually("the writer commits", || {
            assert!(is_running(self.process.pid()), "the writer has exited: {}", self.process.stderr());
            self.progress.acked.load(SeqCst) >= count
        });
    }

    /// Waits for the exit, and until the ledger has every acknowledgement.
    #[track_caller]
    pub fn wait(self) -> Outcome {
        let outcome = self.process.wait();
        self.threads.into_iter().for_each(|thread| thread.join().unwrap());
        outcome
    }

    pub fn kill(self) {
        self.process.signal(Signal::KILL);
        let outcome = self.wait();
        assert_eq!(outcome.code, None, "the writer had exited already: {}", outcome.stderr);
    }

    /// Ends its input. It must commit all of it.
    #[track_caller]
    pub fn finish(self) {
        let progress = self.progress.clone();
        progress.is_ending.store(true, SeqCst);
        self.wait().ok();
        assert_eq!(progress.acked.load(SeqCst), progress.sent.load(SeqCst));
    }
}

pub struct Load {
    /// The network namespace of writers.
    pub namespace: Option<String>,
    /// The size of every 200th record.
    pub large_size: usize,
    pub log: &'static str,
    pub follower: Process,
    rng: Rng,
    writers: usize,
    ledger: Arc<Mutex<Ledger>>,
    followed: Arc<Mutex<Vec<Entry>>>,
    /// What was read from the log before it was trimmed.
    trimmed: Vec<Entry>,
}

impl Load {
    pub fn start(cluster: &Cluster, seed: u64, log_arguments: &str) -> Load {
        Load::on(cluster, LOG, seed, log_arguments)
    }

    /// Creates the log, with small segments so that archiving is always under way, and starts to follow it.
    pub fn on(cluster: &Cluster, log: &'static str, seed: u64, log_arguments: &str) -> Load {
        println!("seed {seed}");
        cluster.run(&format!("create {log} --segment-size 128K {log_arguments}")).ok();
        let followed = Arc::<Mutex<Vec<_>>>::default();
        let command = cluster.command(&format!("read {log} --follow --json --timeout {}", PATIENCE.as_secs()));
        let seen = followed.clone();
        let (follower, _) = spawn_watched(command, move |line| seen.lock().unwrap().push(parse_entry(line)));
        let rng = Rng::from_seed(seed);
        let ledger = Arc::default();
        let trimmed = Vec::new();
        Load { namespace: None, large_size: 30_000, log, follower, rng, writers: 0, ledger, followed, trimmed }
    }

    pub fn writer(&mut self, cluster: &Cluster, arguments: &str) -> Writer {
        self.writers += 1;
        let log = self.log;
        let arguments = format!("append {log} --acks --take-over --timeout {} {arguments}", PATIENCE.as_secs());
        let (progress, (unacked, awaited)) = (Arc::<Progress>::default(), mpsc::channel());

        let (ledger, shared) = (self.ledger.clone(), progress.clone());
        let command = cluster.command_in(self.namespace.as_deref(), &arguments);
        let (mut process, watcher) = spawn_watched(command, move |lsn| {
            let content = awaited.try_recv().expect("more was acknowledged than sent");
            ledger.lock().unwrap().acked.push((lsn.parse().unwrap(), content));
            shared.acked.fetch_add(1, SeqCst);
        });

        let (ledger, shared, mut stdin) = (self.ledger.clone(), progress.clone(), process.take_stdin());
        let (number, large_size, pid) = (self.writers, self.large_size, process.pid());
        let mut rng = Rng::from_seed(self.rng.word());
        let feeder = thread::spawn(move || {
            while !shared.is_ending.load(SeqCst) && is_running(pid) {
                let room = UNACKED_MAX.saturating_sub(shared.sent.load(SeqCst) - shared.acked.load(SeqCst));
                for _ in 0..room.min(1 + rng.below(BURST_MAX) as usize) {
                    let count = shared.sent.fetch_add(1, SeqCst) + 1;
                    let size = if count % LARGE_ONE_IN == 10 { large_size } else { rng.below(SMALL_SIZE_MAX) as usize };
                    let record = record(format!("writer {number} record {count} "), size, &mut rng);
                    let content = Content::of(&record);
                    ledger.lock().unwrap().sent.insert(content);
                    if unacked.send(content).is_err() || writeln!(stdin, "{record}").is_err() {
                        return;
                    }
                }
                thread::sleep(BURST_INTERVAL);
            }
        });
        Writer { process, progress, threads: [watcher, feeder] }
    }

    /// Reads and trims all that the follower has seen.
    pub fn trim(&mut self, cluster: &Cluster) {
        let (name, last) = (self.log, self.followed.lock().unwrap().len());
        let read = cluster.run(&format!("read {name} --json --to {last}")).ok();
        self.trimmed.extend(read.lines().map(parse_entry));
        let before = self.trimmed.len() + 1;
        assert_eq!(cluster.json(&format!("trim {name} --before {before}"))["first_lsn"], before);
    }

    /// Once all writers have been waited for: fences the log, reads it and holds it against the ledger.
    pub fn check(self, cluster: &Cluster) -> Ledger {
        let (name, mut log) = (self.log, self.trimmed);
        let end = cluster.json(&format!("fence {name}"))["end_lsn"].as_u64().unwrap() as usize;
        log.extend(cluster.run(&format!("read {name} --json")).quiet().lines().map(parse_entry));
        let ledger = std::mem::take(&mut *self.ledger.lock().unwrap());
        // First without the follower, which would wait in vain for a record that is lost.
        assert_eq!(ledger.check(&log, &[]), Ok(()));
        assert_eq!(log.len(), end);
        eventually("the follower has caught up", || {
            assert!(is_running(self.follower.pid()), "the follower has exited: {}", self.follower.stderr());
            self.followed.lock().unwrap().len() >= end
        });
        assert_eq!(ledger.check(&log, &self.followed.lock().unwrap()), Ok(()));
        let verified = cluster.json(&format!("verify {name}"));
        assert!(verified["ok"] == true && verified["complete"] == true && verified["last_lsn"] == end, "{verified}");
        assert_eq!(cluster.json(&format!("info {name}"))["forced_ends"], serde_json::json!([]));
        assert!(!ledger.acked.is_empty());
        println!("{name}: {} writers, {} records acknowledged, {end} in the log", self.writers, ledger.acked.len());
        ledger
    }
}
