//! Real nodes inside a test's own process. It needs the feature `testing`:
//!
//! ```toml
//! [dev-dependencies]
//! btrlog = { path = "../btrlog/crates/btrlog", features = ["testing"] }
//! ```
//!
//! ```
//! let mut cluster = btrlog::testing::Cluster::start()?;
//! let log = btrlog::blocking::Client::connect(cluster.store())?.create("accounts", Default::default())?;
//! let writer = log.open()?;
//!
//! cluster.stop_node(0);
//! writer.sync(writer.append(b"two nodes are enough")?)?;
//!
//! cluster.start_node(0)?;
//! assert_eq!(log.take_over()?.next_lsn(), 2);
//! # Ok::<(), btrlog::Error>(())
//! ```

use std::net::Ipv4Addr;
use std::path::PathBuf;

use btrlog_node::{Config, DriverKind, Node};
use btrlog_proto::ErrorKind;
use btrlog_proto::limits::JOURNAL_SIZES;
use tempfile::TempDir;

use crate::{Error, Result};

const NODES_MAX: usize = 64;

/// Nodes that run as threads, on loopback, with a directory for a store. They sync as any others do.
///
/// All its files are in a new directory under `TMPDIR`: 64 MiB for each node, and the logs. Dropping it stops the
/// nodes and removes that directory. Clusters share nothing, so tests can run in parallel.
#[derive(Debug)]
pub struct Cluster {
    /// This field comes before `root`, so that the nodes stop before their files go.
    nodes: Vec<Option<Node>>,
    store: String,
    root: TempDir,
}

impl Cluster {
    /// Starts three nodes, and returns once they serve.
    pub fn start() -> Result<Cluster> {
        Cluster::with_nodes(3)
    }

    /// Starts up to 64 nodes. With none, new logs are in mode [`Bucket`](crate::Mode::Bucket).
    pub fn with_nodes(count: usize) -> Result<Cluster> {
        if count > NODES_MAX {
            let problem = format!("a test cluster of {count} nodes is not possible: choose 0 to {NODES_MAX}");
            return Err(Error(ErrorKind::Invalid.because(problem)));
        }
        let root = tempfile::Builder::new().prefix("btrlog-cluster-").tempdir().map_err(no_directory)?;
        let store = root.path().join("store").into_os_string().into_string();
        let store = store.map_err(|_| no_directory("its path is not UTF-8"))?;
        let mut cluster = Cluster { nodes: (0..count).map(|_| None).collect(), store, root };
        (0..count).try_for_each(|index| cluster.start_node(index))?;
        Ok(cluster)
    }

    /// The store's directory, for [`Client::connect`](crate::Client::connect) or another process's `--store`.
    pub fn store(&self) -> &str {
        &self.store
    }

    /// The id by which [`Member`](crate::Member) and [`NodeStats`](crate::NodeStats) name a node, while it runs.
    pub fn node_id(&self, index: usize) -> Option<String> {
        Some(self.nodes.get(index)?.as_ref()?.id.to_string())
    }

    /// Stops a node if it runs, and keeps its disk. Nodes count from 0.
    ///
    /// # Panics
    ///
    /// If there is no such node.
    pub fn stop_node(&mut self, index: usize) {
        self.nodes[index] = None;
    }

    /// Stops a node and empties its disk, as if the machine were lost. It starts again with a new id.
    ///
    /// # Panics
    ///
    /// If there is no such node.
    pub fn wipe_node(&mut self, index: usize) -> Result<()> {
        self.stop_node(index);
        match std::fs::remove_dir_all(self.directory(index)) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(no_directory(error)),
            _ => Ok(()),
        }
    }

    /// Starts a node unless it runs, and returns once it has recovered and serves.
    ///
    /// # Panics
    ///
    /// If there is no such node.
    pub fn start_node(&mut self, index: usize) -> Result<()> {
        if self.nodes[index].is_none() {
            let mut config = Config::new(&self.store, self.directory(index), (Ipv4Addr::LOCALHOST, 0).into());
            config.journal_size = Some(*JOURNAL_SIZES.start());
            // On a loaded machine a node can miss heartbeats, which must not change what is archived.
            config.settings.degraded_flush_age = config.settings.flush_age;
            // A test of retention should not have to wait for long.
            config.settings.retention_pause = std::time::Duration::from_millis(500);
            // One node differs, so that a test meets both drivers where io_uring is allowed.
            config.io = if index == 0 { DriverKind::Portable } else { DriverKind::Auto };
            self.nodes[index] = Some(Node::start(config).map_err(Error)?);
        }
        Ok(())
    }

    fn directory(&self, index: usize) -> PathBuf {
        self.root.path().join(format!("node-{index}"))
    }
}

fn no_directory(cause: impl std::fmt::Display) -> Error {
    Error(ErrorKind::Other.because(format!("the test cluster cannot use its directory: {cause}; check TMPDIR")))
}
