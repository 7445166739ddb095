//! Writers in processes of their own, which the demo can kill.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use btrlog::{ErrorKind, Lsn};
use serde_json::json;

use crate::commands::local_nodes::{self, POLL_INTERVAL};
use crate::failure::{Failure, Result, failed};

pub const LEASE: Duration = Duration::from_secs(1);

/// `btrlog append --standby`. Dropping it is `kill -9`.
pub struct Standby {
    process: Child,
    acks: Receiver<String>,
    timeout: Duration,
}

impl Standby {
    pub fn start(store: &str, log: &str, timeout: Duration) -> Result<Standby> {
        let program = std::env::current_exe().map_err(failed("this program's own file cannot be found"))?;
        let mut command = Command::new(program);
        command.args(["append", log, "--standby", "--acks", "--format=jsonl", "--store", store]);
        command.arg(format!("--lease={}ms", LEASE.as_millis()));
        // They are meant for another cluster.
        command.env_remove("BTRLOG_KEY_FILE").env_remove("BTRLOG_ZONE");
        // A group of its own keeps Ctrl-C from it, so that the demo alone says what has happened.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = command.spawn().map_err(failed("a writer's process cannot start"))?;
        let stdout = BufReader::new(process.stdout.take().expect("it was piped"));
        let (sender, acks) = mpsc::sync_channel(1);
        std::thread::spawn(move || stdout.lines().map_while(|line| line.ok()).try_for_each(|line| sender.send(line)));
        Ok(Standby { process, acks, timeout })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// It appends the record once it is the writer.
    pub fn send(&mut self, record: &[u8]) -> Result<()> {
        let stdin = self.process.stdin.as_mut().expect("it was piped");
        let line = format!("{}\n", json!({ "data": STANDARD.encode(record) }));
        stdin.write_all(line.as_bytes()).map_err(failed("a writer's process has ended"))
    }

    /// Waits for the next record's commit. `None` if `stop` came first.
    pub fn await_commit(&self, stop: &AtomicBool) -> Result<Option<Lsn>> {
        let began = Instant::now();
        while !stop.load(Ordering::Relaxed) {
            match self.acks.recv_timeout(POLL_INTERVAL).map(|line| line.parse()) {
                Ok(Ok(lsn)) => return Ok(Some(lsn)),
                Err(RecvTimeoutError::Timeout) if began.elapsed() < self.timeout.saturating_add(LEASE) => {}
                Err(RecvTimeoutError::Timeout) => {
                    let problem = "a writer's process has not committed in time; give a longer --timeout";
                    return Err(Failure::new(ErrorKind::Unavailable, problem));
                }
                _ => return Err(Failure::new(ErrorKind::Other, "a writer's process has failed: see above")),
            }
        }
        Ok(None)
    }

    /// Ends its input, so that it closes the log.
    pub fn close(mut self) -> Result<()> {
        drop(self.process.stdin.take());
        match local_nodes::wait_for(&mut self.process, self.timeout) {
            Some(status) if status.success() => Ok(()),
            _ => Err(Failure::new(ErrorKind::Other, "a writer's process has not closed the log: see above")),
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
