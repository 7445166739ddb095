//! The commands on logs, in every mode.

pub mod batches;
pub mod commands;
pub mod consumers;
pub mod errors;
pub mod interruptions;
pub mod modes;
pub mod paths;
pub mod retention;
pub mod streams;
pub mod times;
pub mod whole_reads;

use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};

/// Runs each scenario with the name of each mode.
macro_rules! in_every_mode {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn quorum() {
                super::$scenario("quorum");
            }

            #[test]
            fn bucket() {
                super::$scenario("bucket");
            }

            #[test]
            fn chain() {
                super::$scenario("chain");
            }
        }
    )*};
}
use in_every_mode;

/// The empty log `a`, with nodes if its mode needs them.
fn with_log(mode: &str, settings: &str) -> Cluster {
    let cluster = Cluster::start_with(Setup::AUTO, if mode == "quorum" { 3 } else { 0 }, "--memory-only");
    cluster.run(&format!("create a --mode {mode} {settings}")).quiet();
    cluster
}

#[track_caller]
fn json_lines(cluster: &Cluster, command: &str) -> Vec<Value> {
    cluster.run(&format!("{command} --json")).quiet().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
