//! The ledger's primary is killed again and again, and nobody tells the others.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::testing::Cluster;
use btrlog_kv::{Options, Point};

const PATIENCE: Duration = Duration::from_secs(90);
const KILLS: usize = 3;

/// Dropping it is `kill -9`.
struct Process(Child);

impl Process {
    /// Each line that it prints goes to `lines`, with its process id.
    fn start(store: &str, directory: &Path, lines: Sender<(u32, String)>) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ledger"));
        let mut child = command.arg(store).arg(directory).stdout(Stdio::piped()).spawn().unwrap();
        let (id, stdout) = (child.id(), BufReader::new(child.stdout.take().unwrap()));
        thread::spawn(move || stdout.lines().try_for_each(|line| lines.send((id, line.unwrap()))));
        Process(child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_ledger_survives_its_primaries_with_all_its_money_and_every_acknowledged_transfer() {
    let cluster = Cluster::start().unwrap();
    let root = tempfile::tempdir().unwrap();
    let (sender, lines) = mpsc::channel();
    let start = |index: usize| Process::start(cluster.store(), &root.path().join(index.to_string()), sender.clone());
    let mut processes: Vec<_> = (0..3).map(start).collect();

    let mut printed = Vec::new();
    for kills in 0..=KILLS {
        // Only the transfers of a process that is still alive show that it has taken over.
        let mut transfers = [0; 3];
        let primary = loop {
            let (id, line) = lines.recv_timeout(PATIENCE).expect("no process has taken over");
            let by = processes.iter().position(|process| process.0.id() == id);
            by.into_iter().for_each(|index| transfers[index] += usize::from(line.starts_with("transfer")));
            printed.push(line);
            if let Some(index) = transfers.iter().position(|&count| count == 3) {
                break index;
            }
        };
        if kills < KILLS {
            processes[primary].0.kill().and_then(|()| processes[primary].0.wait()).unwrap();
            if kills == 1 {
                std::fs::remove_dir_all(root.path().join(primary.to_string())).unwrap();
            }
            processes[primary] = start(primary);
        }
    }
    assert!(processes.iter_mut().all(|process| process.0.try_wait().unwrap().is_none()), "a process has given up");
    drop((processes, sender));
    printed.extend(lines.iter().map(|(_, line)| line));

    let log = Client::connect(cluster.store()).unwrap().log("ledger").unwrap();
    let db = Options::default().log(log).restore_copy(root.path().join("audit"), Point::Latest).unwrap();
    let receipts = db.prefix("receipt/").map(|entry| String::from_utf8(entry.unwrap().value().to_vec()).unwrap());
    let receipts: Vec<_> = receipts.collect();
    for line in &printed {
        assert!(receipts.contains(line) || line.contains(": 400 in all after "), "{line:?} is not in {receipts:#?}");
    }

    let mut balances = BTreeMap::new();
    for (number, receipt) in (1..).zip(&receipts) {
        let words: Vec<_> = receipt.strip_prefix(&format!("transfer {number}: ")).unwrap().split(' ').collect();
        let amount: u64 = words[0].parse().unwrap();
        *balances.entry(words[2]).or_insert(100) -= amount;
        *balances.entry(words[4]).or_insert(100) += amount;
    }
    for (account, balance) in balances {
        assert_eq!(db.get(account).unwrap().unwrap(), u64::to_be_bytes(balance), "{account}");
    }
}
