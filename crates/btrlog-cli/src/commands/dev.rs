//! `dev`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_node::DriverKind;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::commands::local_nodes::{self, LocalNode, exit_code, wait_for};
use crate::commands::serve::Serve;
use crate::dev_directory::{Claim, DevDirectory, NODES_MAX};
use crate::failure::{Failure, Result, failed};
use crate::options::Global;
use crate::output::{self, counted};
use crate::{signals, units};

const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A Ctrl-C at the terminal has reached the command too, so it may be ending already.
const OWN_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Dev {
    /// How many nodes to run
    #[arg(long, value_name = "N", default_value_t = 3, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=NODES_MAX.into()))]
    nodes: u8,
    /// The I/O driver: auto, uring or portable
    #[arg(long, value_name = "DRIVER", default_value = "auto")]
    io: DriverKind,
    /// The size of each journal [default: as before, and 256MiB at first]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    journal_size: Option<u64>,
    /// Keep no journals: a restart forgets all that has not been archived
    #[arg(long)]
    memory_only: bool,
    /// The cluster's secret, from `btrlog key init`; clients then need a key
    #[arg(long, value_name = "FILE")]
    secret: Option<PathBuf>,
    /// Run a gateway too, and give the command its S2_* variables
    #[arg(long, value_name = "IP:PORT", num_args = 0..=1, default_missing_value = "127.0.0.1:8080")]
    serve: Option<SocketAddr>,
    /// A command to run with BTRLOG_STORE set; its exit code becomes ours
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Dev {
    pub fn run(self, global: &Global) -> Result<()> {
        output::guard_service();
        let stop = signals::stop_flag()?;
        let directory = DevDirectory::of(&global.store)?;
        let Claim { running: _running, starting } = directory.claim()?;
        let mut arguments = vec![format!("--io={}", self.io), format!("--timeout={}ns", global.timeout.as_nanos())];
        arguments.extend(self.journal_size.map(|size| format!("--journal-size={size}")));
        arguments.push("--first-journal-size=256MiB".into());
        arguments.extend(self.memory_only.then(|| "--memory-only".into()));
        arguments.extend(self.secret.iter().map(|path| format!("--secret={}", path.display())));
        let store = &directory.store_url;
        let Some(mut nodes) = local_nodes::start(self.nodes.into(), store, &directory.path, &arguments, &stop)? else {
            // A command that never ran has not succeeded.
            return if self.command.is_empty() { Ok(()) } else { Err(Failure::new(ErrorKind::Other, "interrupted")) };
        };
        drop(starting);
        let serve = |listen| {
            Gateway::start(
                Serve::local(listen, self.secret.clone()),
                &Global { store: store.clone(), ..global.clone() },
            )
        };
        // It stops before the nodes, which it needs to give its streams up.
        let gateway = self.serve.map(serve).transpose()?;
        let url = gateway.as_ref().map(|gateway| gateway.url.as_str());
        self.announce(global, store, &nodes, url)?;
        match self.command.split_first() {
            Some((program, arguments)) => {
                let token =
                    std::env::var("S2_ACCESS_TOKEN").ok().filter(|_| self.secret.is_some()).unwrap_or("none".into());
                let variables = url
                    .map(|url| [("S2_ACCOUNT_ENDPOINT", url), ("S2_BASIN_ENDPOINT", url), ("S2_ACCESS_TOKEN", &token)]);
                let child = Command::new(program)
                    .args(arguments)
                    .env("BTRLOG_STORE", store)
                    .envs(variables.into_iter().flatten())
                    .spawn();
                let child = child.map_err(|error| {
                    Failure::new(ErrorKind::Invalid, format!("{program:?} cannot be run: {error}; correct the command"))
                })?;
                let status = supervise(child, &mut nodes, &stop, global.timeout)?;
                if status.success() { Ok(()) } else { Err(Failure { code: exit_code(status), message: String::new() }) }
            }
            None => {
                while !stop.load(Ordering::Relaxed) {
                    drop_the_dead(&mut nodes);
                    if nodes.is_empty() {
                        return Err(Failure::new(ErrorKind::Other, "all nodes have ended; run `btrlog dev` again"));
                    }
                    std::thread::sleep(WATCH_INTERVAL);
                }
                Ok(())
            }
        }
    }

    fn announce(&self, global: &Global, store: &str, nodes: &[LocalNode], url: Option<&str>) -> Result<()> {
        let ready: Vec<_> = nodes.iter().map(|node| &node.ready).collect();
        let served = url.map(|url| format!(", with a gateway at {url}")).unwrap_or_default();
        let text = format!("{} ready on store {store}{served}", counted(ready.len() as u64, "node"));
        if !global.json {
            for node in &ready {
                output::note(format!("node {} on {}, process {}", node.node_id, node.address, node.pid));
            }
            // Stdout belongs to the command.
            if !self.command.is_empty() {
                output::note(text);
                return Ok(());
            }
        }
        global.report(json!({ "event": "ready", "store": store, "nodes": ready, "gateway": url }), text)
    }
}

/// It runs on a thread until it is dropped.
struct Gateway {
    url: String,
    stop: Option<Box<dyn FnOnce()>>,
}

impl Gateway {
    fn start(serve: Serve, global: &Global) -> Result<Gateway> {
        let server = serve.bind(global)?;
        let (url, stop) = (server.url.clone(), server.stopper());
        let thread = std::thread::spawn(|| {
            server.run().unwrap_or_else(|error| output::warn(format!("the gateway has ended: {error}")))
        });
        let stop = move || {
            stop();
            let _ = thread.join();
        };
        Ok(Gateway { url, stop: Some(Box::new(stop)) })
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.stop.take().into_iter().for_each(|stop| stop());
    }
}

/// Dead nodes are not restarted: killing one is how people try out a failure.
fn drop_the_dead(nodes: &mut Vec<LocalNode>) {
    nodes.retain_mut(|node| {
        let Ok(Some(status)) = node.process.try_wait() else { return true };
        output::warn(format!("node {} has ended ({status}); restart `btrlog dev` to get it back", node.ready.node_id));
        false
    });
}

/// Waits for the command. After a signal, it has `patience` to end while the nodes still serve.
fn supervise(
    mut child: Child,
    nodes: &mut Vec<LocalNode>,
    stop: &AtomicBool,
    patience: Duration,
) -> Result<ExitStatus> {
    while !stop.load(Ordering::Relaxed) {
        if let Some(status) = wait_for(&mut child, WATCH_INTERVAL) {
            return Ok(status);
        }
        drop_the_dead(nodes);
    }
    for (wait, signal) in [(OWN_EXIT_TIMEOUT, Signal::TERM), (patience, Signal::KILL)] {
        if let Some(status) = wait_for(&mut child, wait) {
            return Ok(status);
        }
        let _ = kill_process(Pid::from_child(&child), signal);
    }
    child.wait().map_err(failed("the command cannot be waited for"))
}
