//! The nodes and the servers. All are killed on drop.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use btrlog::blocking::Client;
use btrlog::{LogOptions, Mode};
use btrlog_linearizable::LOG;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const SERVERS: usize = 3;
pub const NODES: usize = 3;

/// Dropping it is `kill -9`.
pub struct Process(Child);

impl Process {
    /// Returns once it serves.
    fn start(role: &str, paths: &[PathBuf]) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_linearizable-process"));
        command.env_clear().arg(role).args(paths).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next();
        assert!(line.is_some(), "a {role} did not start");
        process
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A process is `None` while it is dead.
pub struct Processes {
    pub servers: [Option<Process>; SERVERS],
    pub nodes: [Option<Process>; NODES],
    /// Last, so that it outlives them.
    root: TempDir,
}

impl Processes {
    pub fn start(mode: Mode) -> Processes {
        let root = tempfile::tempdir().unwrap();
        let mut processes = Processes { servers: Default::default(), nodes: Default::default(), root };
        if mode == Mode::Quorum {
            (0..NODES).for_each(|index| processes.start_node(index));
        }
        let client = Client::connect(processes.path("store", 0).to_str().unwrap()).unwrap();
        // A trim takes whole segments.
        client.create(LOG, LogOptions::default().mode(mode).segment_size(16 << 10)).unwrap();
        (0..SERVERS).for_each(|index| processes.start_server(index));
        processes
    }

    pub fn sockets(&self) -> [PathBuf; SERVERS] {
        std::array::from_fn(|index| self.path("socket", index))
    }

    pub fn start_node(&mut self, index: usize) {
        self.nodes[index] = Some(Process::start("node", &[self.path("store", 0), self.path("node", index)]));
    }

    pub fn start_server(&mut self, index: usize) {
        let paths = [self.path("store", 0), self.path("server", index), self.path("socket", index)];
        let _ = std::fs::remove_file(&paths[2]);
        self.servers[index] = Some(Process::start("server", &paths));
    }

    pub fn wipe_server(&mut self, index: usize) {
        self.servers[index] = None;
        // It may have been killed before it made one.
        if self.path("server", index).exists() {
            std::fs::remove_dir_all(self.path("server", index)).unwrap();
        }
    }

    pub fn server(&self, index: usize) -> &Process {
        self.servers[index].as_ref().expect("it is alive")
    }

    pub fn assert_none_has_ended(&mut self) {
        for process in self.servers.iter_mut().chain(&mut self.nodes).flatten() {
            assert_eq!(process.0.try_wait().unwrap(), None, "a process has ended by itself: see its stderr");
        }
    }

    fn path(&self, kind: &str, index: usize) -> PathBuf {
        self.root.path().join(format!("{kind}-{index}"))
    }
}
