//! Measures btrlog-kv beside other engines. Each command prints a JSON line for each run.

mod beside;
mod import;
mod redb;
mod reopen;
mod rocksdb;
mod speed;
mod steady;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use btrlog_bench::kv::Engine;
use btrlog_bench::{Error, Result};
use clap::Parser;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Measures btrlog-kv beside other engines. `bench/run` gives the arguments, and reads the output.
#[derive(Debug, Parser)]
enum Command {
    /// Run the workloads of `btrlog bench ycsb` on each engine in turn, with a sync per commit
    Speed(speed::Speed),
    /// Import rows into a new database, and measure the time and the space
    Import(import::Import),
    /// Measure the bytes written and the space under uniform overwrites, as `btrlog bench write-amp` does
    Steady(steady::Steady),
    /// Measure the time to open what `steady` has left of btrlog-kv, and the memory to work on it
    Reopen(reopen::Reopen),
    /// Measure btrlog-kv's slowest read beside a large commit
    Beside(beside::Beside),
}

trait Peer: Engine {
    /// Finishes the work that writes have left behind, so that it falls into nobody's run.
    fn settle(&self) -> Result<()>;

    /// For the record.
    fn describe(&self) -> String;
}

/// For `map_err`.
fn failed<E: std::fmt::Display>(subject: &str) -> impl Fn(E) -> Error {
    move |error| Error::other(format!("{subject}: {error}"))
}

fn print(line: &serde_json::Value) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(failed("stdout"))
}

fn run(command: Command) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone()).map_err(failed("signals"))?;
    }
    match command {
        Command::Speed(speed) => speed.run(&stop),
        Command::Import(import) => import.run(&stop),
        Command::Steady(steady) => steady.run(&stop),
        Command::Reopen(reopen) => reopen.run(),
        Command::Beside(beside) => beside.run(),
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
