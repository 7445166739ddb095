//! The subcommands.

mod append;
mod bench;
mod completions;
mod consumer;
mod cost;
mod create;
mod demo;
mod describe;
mod dev;
mod doctor;
mod fence;
mod inspect;
mod key;
mod kv;
mod limit;
mod local_nodes;
mod node;
pub mod node_options;
pub mod pg;
mod read;
mod repair;
mod retention;
mod retire;
mod serve;
mod set;
mod sqlite;
mod status;
mod store;
mod verify;

use clap::{Parser, Subcommand};

use crate::failure::Result;
use crate::options::{Global, Target};

/// A low-latency, replicated write-ahead log.
#[derive(Debug, Parser)]
#[command(name = "btrlog", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

const AFTER_HELP: &str = "\
Start with `btrlog demo`, or:
  btrlog dev &
  btrlog create orders
  seq 1000 | btrlog append orders
  btrlog read orders --last 3

Sizes are like 16MiB, in powers of 1024. Durations are like 500ms or 1m30s.

Exit codes: 0 done, 1 other failure, 2 invalid usage or input, 3 not found, 4 exists or in use, 5 fenced,
6 unavailable, 7 trimmed, 8 corrupt, 9 not authorized, 10 over a tenant's limit.";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a throwaway cluster through a node crash and a failover, and show the latency
    Demo,
    /// Keep local nodes running, until Ctrl-C or the end of a command
    Dev(dev::Dev),
    /// Run a log node
    Node(node::Node),
    /// Serve logs over HTTP, with S2's API, to any language and many writers
    Serve(serve::Serve),
    /// Create a log
    Create(create::Create),
    /// Change a log's mode or other settings, even while it is in use
    #[command(after_help = "Settings that are not named stay as they are. The defaults are those of `create`.")]
    Set(set::Set),
    /// Append stdin to a log
    Append(append::Append),
    /// Print a log's committed records
    Read(read::Read),
    /// Evict a log's writer and settle its end
    Fence(Target),
    /// Show a log's state
    Info(Target),
    /// List the logs
    List {
        /// Only those whose names start with this
        prefix: Option<String>,
    },
    /// Drop a log's oldest records
    Trim(retention::Trim),
    /// Keep records from being trimmed
    #[command(subcommand)]
    Hold(retention::Hold),
    /// Keep the positions of a log's readers
    #[command(subcommand)]
    Consumer(consumer::Consumer),
    /// Delete a log and all its records
    Delete(retention::Delete),
    /// Check a log's checksums and continuity, and all else that a restore from it needs
    Verify(Target),
    /// Apply a log's retention, merge its small objects and remove unneeded ones now
    Tidy(Target),
    /// Show the nodes, and how many more may fail
    #[command(after_help = "It exits 0 even if too many nodes are down for a quorum. `doctor` fails then.")]
    Status(status::Status),
    /// Check this machine, the store and the nodes, and say what to change
    Doctor(doctor::Doctor),
    /// Describe a node's directory, a journal or a stored object offline, or print its records
    Inspect(inspect::Inspect),
    /// Move all logs off a node, so that it can be stopped
    Drain(retire::Target),
    /// Remove a dead or drained node from the registry
    Forget(retire::Target),
    /// Close a log whose nodes are gone for good, even if that loses records
    ForceClose(fence::ForceClose),
    /// Roll logs forward after the store, a manifest or an object was put back or lost
    Repair(repair::Repair),
    /// Make a copy of a store a store of its own, for a drill or for staging
    Detach(repair::Detach),
    /// Make, replace and revoke the cluster's secret and its clients' keys
    #[command(subcommand)]
    Key(key::Key),
    /// Limit what a tenant may take of the nodes
    #[command(subcommand)]
    Limit(limit::Limit),
    /// Use a key-value database that commits to a local file or to a log
    Kv(kv::Kv),
    /// Keep a PostgreSQL server's WAL and backups, and restore it
    #[command(subcommand)]
    Pg(pg::Pg),
    /// Restore a SQLite database that commits to a log
    #[command(subcommand)]
    Sqlite(sqlite::Sqlite),
    /// Measure logs, in any mode
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Examine the object store itself
    #[command(subcommand)]
    Store(store::Store),
    /// Price a workload for a month in each mode, beside block storage
    Cost(cost::Cost),
    /// Print a script that makes a shell complete btrlog's commands
    Completions(completions::Completions),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Command::Demo => demo::run(global),
            Command::Dev(dev) => dev.run(global),
            Command::Node(node) => node.run(global),
            Command::Serve(serve) => serve.run(global),
            Command::Create(create) => create.run(global),
            Command::Set(set) => set.run(global),
            Command::Append(append) => append.run(global),
            Command::Read(read) => read.run(global),
            Command::Fence(target) => fence::fence(global, &target),
            Command::Info(target) => describe::info(global, &target),
            Command::List { prefix } => describe::list(global, &prefix.unwrap_or_default()),
            Command::Trim(trim) => trim.run(global),
            Command::Hold(hold) => hold.run(global),
            Command::Consumer(consumer) => consumer.run(global),
            Command::Delete(delete) => delete.run(global),
            Command::Verify(target) => verify::verify(global, &target),
            Command::Tidy(target) => retention::tidy(global, &target),
            Command::Status(status) => status.run(global),
            Command::Doctor(doctor) => doctor.run(global),
            Command::Inspect(inspect) => inspect.run(global),
            Command::Drain(target) => target.drain(global),
            Command::Forget(target) => target.forget(global),
            Command::ForceClose(close) => close.run(global),
            Command::Repair(repair) => repair.run(global),
            Command::Detach(detach) => detach.run(global),
            Command::Key(key) => key.run(global),
            Command::Limit(limit) => limit.run(global),
            Command::Kv(kv) => kv.run(global),
            Command::Pg(pg) => pg.run(global),
            Command::Sqlite(sqlite) => sqlite.run(global),
            Command::Bench(bench) => bench.run(global),
            Command::Store(store) => store.run(global),
            Command::Cost(cost) => cost.run(global),
            Command::Completions(completions) => completions.run(global),
        }
    }
}
