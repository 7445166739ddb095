//! `simulate SEED` replays one seed and prints every event. `simulate FROM..TO [THREADS]` runs many.
//! With `--failover` first, they are trials of leases. Either may be followed by `--without RULE`, to see the checker catch a safety rule being switched off.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use btrlog_proto::rules::{self, Rule};

const FAILURES_SHOWN_MAX: u64 = 20;

fn main() -> ExitCode {
    match run(std::env::args().skip(1).collect()) {
        Some(true) => ExitCode::SUCCESS,
        Some(false) => ExitCode::FAILURE,
        None => {
            eprintln!(
                "usage: simulate [--failover] SEED | FROM..TO [THREADS] [--without RULE]\nrules: {:?}",
                Rule::ALL
            );
            ExitCode::from(2)
        }
    }
}

/// Whether all went well, or `None` for bad arguments.
fn run(mut arguments: Vec<String>) -> Option<bool> {
    let is_failover = arguments.extract_if(.., |argument| argument == "--failover").count() > 0;
    let simulate = if is_failover { btrlog_sim::simulate_failover } else { btrlog_sim::simulate };
    let mut rule = None;
    if let Some(at) = arguments.iter().position(|argument| argument == "--without") {
        let name = arguments.split_off(at).into_iter().nth(1)?;
        rule = Some(*Rule::ALL.iter().find(|rule| format!("{rule:?}") == name)?);
    }
    let Some((from, to)) = arguments.first()?.split_once("..") else {
        rules::switch_off(rule);
        let outcome = simulate(arguments[0].parse().ok()?, true);
        println!("{outcome:?}");
        return Some(outcome.is_ok());
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = arguments.get(1).map_or(Some(cores), |threads| threads.parse().ok())?;
    let failures = AtomicU64::new(0);
    let report = |seed, failure| {
        println!("seed {seed}: {failure:?}");
        failures.fetch_add(1, Ordering::Relaxed) + 1 >= FAILURES_SHOWN_MAX
    };
    let stats = btrlog_sim::simulate_many(
        simulate,
        from.parse().ok()?..to.parse().ok()?,
        threads,
        || rules::switch_off(rule),
        report,
    );
    println!("{} failed; passed: {stats:?}", failures.load(Ordering::Relaxed));
    Some(failures.into_inner() == 0)
}
