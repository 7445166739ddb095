//! The `btrlog` command: arguments and output. **Internal: this crate has no stable API.** `docs/using/cli.md`
//! describes what scripts may rely on.

// These macros panic on a closed pipe; `output` does not.
#![warn(clippy::print_stdout, clippy::print_stderr)]

mod amend;
mod commands;
mod dev_directory;
mod engine_options;
mod failure;
mod formats;
mod input_progress;
mod lines;
mod log_options;
mod logging;
mod options;
mod output;
mod output_queue;
mod paths;
mod shards;
mod signals;
mod stop_signal;
mod times;
mod units;

use std::ffi::OsString;
use std::process::ExitCode;

use btrlog::ErrorKind;
use btrlog_store::Store;
use clap::{CommandFactory, FromArgMatches};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::commands::{Arguments, node_options};
use crate::failure::{Failure, Result};

fn run() -> Result<()> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let origins = node_options::complete(&mut words).inspect_err(|_| _ = start_json_log(&words))?;
    let parser = if origins.is_some() { node_options::command() } else { Arguments::command() };
    match paths::expanding(parser)
        .try_get_matches_from(&words)
        .and_then(|matches| Arguments::from_arg_matches(&matches))
    {
        Ok(Arguments { command, global }) => {
            command.run(&global).map_err(|failure| origins.unwrap_or_default().explain(failure))
        }
        Err(help) if !help.use_stderr() => output::line(help.to_string().trim_end()),
        Err(mistake) if start_json_log(&words) => {
            Err(Failure::new(ErrorKind::Invalid, mistake.to_string().trim_start_matches("error: ").trim_end()))
        }
        Err(mistake) => {
            mistake.to_string().lines().for_each(output::note);
            let failure = Failure::new(ErrorKind::Invalid, "");
            Err(if commands::pg::is_fetch(&words) { commands::pg::fatal(failure) } else { failure })
        }
    }
}

/// A node that was asked for JSON reports a mistake in its options as JSON too. Returns whether this is one.
fn start_json_log(words: &[OsString]) -> bool {
    node_options::asks_for_json(words).then(|| logging::start(logging::Format::Json, logging::Level::Error)).is_some()
}

/// Each request to a bucket takes a socket. A hard limit that is too low only leaves fewer in flight.
fn allow_more_files() {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|files| files < Store::FILES_WANTED) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(Store::FILES_WANTED), ..limit });
    }
}

fn main() -> ExitCode {
    allow_more_files();
    let failure = run().err();
    if let Some(failure) = failure.as_ref().filter(|failure| !failure.message.is_empty()) {
        logging::fatal(&failure.message, failure.code);
    }
    output::flush();
    ExitCode::from(failure.map_or(0, |failure| failure.code))
}
