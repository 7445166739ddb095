//! A store and its node processes, which tests can kill, pause, restart and wipe. All are killed on drop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::process::{Outcome, Process, btrlog_in, scratch};

pub const JOURNAL_SIZE: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Setup {
    pub io: &'static str,
    is_on_minio: bool,
    is_restless: bool,
    pub is_secure: bool,
}

impl Setup {
    pub const PORTABLE: Setup = Setup { io: "portable", ..Setup::AUTO };
    /// It has encryption too, so that each scenario runs both with and without.
    pub const URING: Setup = Setup { io: "uring", is_secure: true, ..Setup::AUTO };
    pub const AUTO: Setup = Setup { io: "auto", is_on_minio: false, is_restless: false, is_secure: false };
    pub const MINIO: Setup = Setup { is_on_minio: true, ..Setup::AUTO };

    /// Nodes have three threads, and move logs between them all the time.
    pub fn restless(self) -> Setup {
        Setup { is_restless: true, ..self }
    }

    /// Nodes have the secret in the file `secret`, and commands use that as their key.
    pub fn secure(self) -> Setup {
        Setup { is_secure: true, ..self }
    }
}

/// Stays free while its node is down: the IP address is this process's own, and the port is below the ephemeral ones.
pub fn private_address(host: u8) -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(17_400);
    let [.., high, low] = std::process::id().to_be_bytes();
    ([127, high, low, 2 + host], NEXT_PORT.fetch_add(1, Ordering::Relaxed)).into()
}

#[derive(Default)]
pub struct Node {
    /// `None` while it is down.
    process: Option<Process>,
    /// The line that it printed at its last start.
    pub ready: Value,
    /// Besides those that all nodes get.
    arguments: String,
    namespace: Option<String>,
}

impl Node {
    pub fn id(&self) -> String {
        self.ready["node_id"].as_str().unwrap().to_owned()
    }

    pub fn address(&self) -> String {
        self.ready["address"].as_str().unwrap().to_owned()
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the node is down")
    }
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub store: String,
    /// Split at spaces, for each node that is started from now on.
    pub node_arguments: String,
    /// `None` leaves `--journal-size` to the other arguments.
    pub journal_size: Option<u64>,
    /// The network namespace of clients.
    pub namespace: Option<String>,
    setup: Setup,
    variables: Vec<(&'static str, String)>,
    /// Last, so that it outlives the nodes.
    pub directory: TempDir,
}

impl Cluster {
    /// Three nodes with journals.
    pub fn start(setup: Setup) -> Cluster {
        Cluster::start_with(setup, 3, "")
    }

    /// Three nodes that start at once, for tests that are not about the disk.
    pub fn in_memory(setup: Setup) -> Cluster {
        Cluster::start_with(setup, 3, "--memory-only")
    }

    pub fn start_with(setup: Setup, count: usize, node_arguments: &str) -> Cluster {
        let directory = scratch();
        let (mut store, mut variables) = (directory.path().join("store").display().to_string(), Vec::new());
        if setup.is_on_minio {
            let get = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use .ci/with-minio"));
            assert!(get("AWS_ENDPOINT_URL").starts_with("http://127.0.0.1:"), "tests use only a loopback endpoint");
            let names = ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"];
            variables.extend(names.map(|name| (name, get(name))));
            store = format!("{}/cli{}", get("BTRLOG_TEST_S3"), directory.path().file_name().unwrap().display());
        }
        if setup.is_secure {
            Process::spawn(btrlog_in(None, directory.path()).args(["key", "init", "--out", "secret"])).wait().ok();
            variables.extend(["BTRLOG_SECRET", "BTRLOG_KEY_FILE"].map(|name| (name, "secret".into())));
        }
        let node_arguments = node_arguments.to_owned();
        let journal_size = Some(if setup.is_restless { 3 * JOURNAL_SIZE } else { JOURNAL_SIZE });
        let mut cluster = Cluster {
            nodes: Vec::new(),
            store,
            node_arguments,
            journal_size,
            namespace: None,
            setup,
            variables,
            directory,
        };
        cluster.nodes.resize_with(count, Node::default);
        cluster.restart(0..count);
        cluster
    }

    /// For a cluster that has no node yet.
    pub fn on_mock(mut self, mock: &btrlog_mock::MockStore) -> Cluster {
        self.store = btrlog_mock::URL.into();
        self.variables.extend(mock.variables().map(|(name, value)| (&*name.leak(), value)));
        self
    }

    /// Starts one more node, and returns its index.
    pub fn add(&mut self, namespace: Option<String>, arguments: &str) -> usize {
        let index = self.nodes.len();
        self.nodes.push(Node { arguments: arguments.to_owned(), namespace, ..Node::default() });
        self.restart([index]);
        index
    }

    /// Replaces those that `add` gave the node, from its next start on.
    pub fn set_arguments(&mut self, index: usize, arguments: &str) {
        self.nodes[index].arguments = arguments.to_owned();
    }

    /// The binary on this store, with arguments split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_in(self.namespace.as_deref(), arguments)
    }

    pub fn command_in(&self, namespace: Option<&str>, arguments: &str) -> Command {
        let mut command = btrlog_in(namespace, self.directory.path());
        command.env("BTRLOG_STORE", &self.store).envs(self.variables.clone()).args(arguments.split_whitespace());
        command
    }

    pub fn spawn(&self, arguments: &str) -> Process {
        Process::spawn(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn pipe(&self, arguments: &str, input: impl AsRef<[u8]>) -> Outcome {
        self.spawn(arguments).finish(input)
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Outcome {
        self.pipe(arguments, "")
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.run(&format!("--json {arguments}")).json()
    }

    /// The node's entry in `status`.
    pub fn status_of(&self, index: usize) -> Value {
        let status = self.json("status");
        let id = self.nodes[index].id();
        status["nodes"].as_array().unwrap().iter().find(|node| node["node_id"] == *id).cloned().unwrap_or_default()
    }

    /// The ids that the log's open epoch names, if it has one.
    pub fn members(&self, log: &str) -> Vec<String> {
        let info = self.json(&format!("info {log}"));
        info["members"].as_array().unwrap().iter().map(|it| it["node_id"].as_str().unwrap().to_owned()).collect()
    }

    pub fn node_directory(&self, index: usize) -> PathBuf {
        self.directory.path().join(format!("node-{index}"))
    }

    pub fn node_command(&self, index: usize) -> Command {
        let (io, common) = (self.setup.io, &self.node_arguments);
        let (namespace, own) = self.nodes.get(index).map_or((None, ""), |it| (it.namespace.as_deref(), &it.arguments));
        let size = self.journal_size.map_or(String::new(), |size| format!("--journal-size {size}"));
        let threads = if self.setup.is_restless { "--threads 3 --restless" } else { "" };
        // With its stdin as a leash, a node does not outlive a test run that is killed.
        let arguments = format!("node --json --exit-with-stdin --io {io} {size} {threads} {common} {own}");
        let mut command = self.command_in(namespace, &arguments);
        command.arg("--dir").arg(self.node_directory(index));
        command
    }

    /// Kills these nodes if they are up, starts them on new ports, and waits until they serve.
    pub fn restart(&mut self, indices: impl IntoIterator<Item = usize> + Clone) {
        self.kill(indices.clone());
        for index in indices.clone() {
            self.nodes[index].process = Some(Process::spawn(&mut self.node_command(index)));
        }
        for index in indices {
            let node = &mut self.nodes[index];
            node.ready = node.process().json_line();
            assert_eq!(node.ready["event"], "ready");
            assert!(self.setup.io == "auto" || node.ready["io"] == self.setup.io);
        }
    }

    /// `kill -9`, to all of them before any is waited for.
    pub fn kill(&mut self, indices: impl IntoIterator<Item = usize>) {
        let victims: Vec<_> = indices.into_iter().filter_map(|index| self.nodes[index].process.take()).collect();
        victims.iter().for_each(|victim| victim.signal(Signal::KILL));
    }

    pub fn terminate(&mut self, index: usize) -> Outcome {
        self.nodes[index].process.take().unwrap().stop(Signal::TERM)
    }

    /// For a node that stops by itself.
    pub fn await_exit(&mut self, index: usize) -> Outcome {
        self.nodes[index].process.take().unwrap().wait()
    }

    pub fn pause(&self, index: usize) {
        self.nodes[index].process().signal(Signal::STOP);
    }

    pub fn resume(&self, index: usize) {
        self.nodes[index].process().signal(Signal::CONT);
    }

    /// So that no later epoch names it. A successor at the same address has removed it already.
    #[track_caller]
    pub fn forget_wiped(&self, id: &str) {
        let forgotten = self.run(&format!("forget {id}"));
        assert!(matches!(forgotten.code, Some(0 | 3)), "{}", forgotten.stderr);
    }

    /// Kills the node and loses its disk.
    pub fn wipe(&mut self, index: usize) {
        self.kill([index]);
        std::fs::remove_dir_all(self.node_directory(index)).unwrap();
    }
}
