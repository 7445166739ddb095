//! Node processes on this machine, for `dev` and `demo`.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use serde::{Deserialize, Serialize};

use super::node_options;
use crate::failure::{Failure, Result, failed};

pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const READY_LINE_SIZE_MAX: u64 = 4096;

/// What a node prints once it serves.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Ready {
    pub node_id: String,
    pub address: String,
    pub io: String,
    pub pid: u32,
}

/// Dropping it stops the process.
#[derive(Debug)]
pub struct LocalNode {
    pub process: Child,
    pub ready: Ready,
}

/// Starts nodes in `directory/1`, `directory/2` and so on, and waits until all serve. `None` if `stop` came first.
pub fn start(
    count: usize,
    store: &str,
    directory: &Path,
    arguments: &[String],
    stop: &AtomicBool,
) -> Result<Option<Vec<LocalNode>>> {
    let program = std::env::current_exe().map_err(failed("this program's own file cannot be found"))?;
    let mut nodes = Vec::new();
    let mut readers = Vec::new();
    for number in 1..=count {
        let mut command = Command::new(&program);
        command.args(["node", "--json", "--exit-with-stdin", "--log-level=warn", "--store", store]).args(arguments);
        command.arg("--dir").arg(directory.join(number.to_string()));
        // They are meant for a node that stands alone.
        node_options::variables().iter().for_each(|name| _ = command.env_remove(name));
        // A group of its own keeps Ctrl-C from the node, so that its clients can finish first.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = command.spawn().map_err(failed("a node process cannot start"))?;
        let stdout = process.stdout.take().expect("it was piped");
        nodes.push(LocalNode { process, ready: Ready::default() });
        readers.push(thread::spawn(move || {
            let line = BufReader::new(stdout.take(READY_LINE_SIZE_MAX)).lines().next()?.ok()?;
            serde_json::from_str::<Ready>(&line).ok()
        }));
    }
    for (index, (node, reader)) in nodes.iter_mut().zip(readers).enumerate() {
        while !reader.is_finished() {
            if stop.load(Ordering::Relaxed) {
                return Ok(None);
            }
            thread::sleep(POLL_INTERVAL);
        }
        node.ready = reader.join().ok().flatten().ok_or_else(|| {
            let failure = Failure::new(ErrorKind::Other, format!("node {} did not start: see above", index + 1));
            let status = wait_for(&mut node.process, STOP_TIMEOUT).filter(|status| !status.success());
            Failure { code: status.map_or(failure.code, exit_code), ..failure }
        })?;
    }
    Ok(Some(nodes))
}

impl Drop for LocalNode {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        if wait_for(&mut self.process, STOP_TIMEOUT).is_none() {
            let _ = self.process.kill();
            let _ = self.process.wait();
        }
    }
}

pub fn wait_for(process: &mut Child, timeout: Duration) -> Option<ExitStatus> {
    let began = Instant::now();
    loop {
        match process.try_wait() {
            Ok(None) if began.elapsed() < timeout => thread::sleep(POLL_INTERVAL),
            outcome => return outcome.ok().flatten(),
        }
    }
}

/// Gives the code that a shell would report, which for a signal is 128 more than its number.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8)
}
