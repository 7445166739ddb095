//! `demo`: the product's promises, tried on real processes.

mod writers;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use btrlog::blocking::{Client, Writer};
use btrlog::{ErrorKind, LogOptions, Lsn};
use btrlog_bench::{Latencies, Payloads};
use serde_json::{Value, json};
use writers::{LEASE, Standby};

use crate::commands::local_nodes::{self, LocalNode};
use crate::failure::{Failure, Result, failed};
use crate::options::Global;
use crate::{output, signals};

const LOG: &str = "demo";
const RECORD_SIZE: usize = 128;
const RECORDS_PER_STEP: u64 = 2000;
/// Ends a step early on a slow disk.
const STEP_DURATION_MAX: Duration = Duration::from_secs(1);
const STANDBY_START: Duration = Duration::from_millis(200);
const TMPFS_MAGIC: u64 = 0x0102_1994;

pub fn run(global: &Global) -> Result<()> {
    let stop = signals::stop_flag()?;
    let parent = scratch_parent();
    if is_in_memory(&parent) {
        output::warn(format!("{} is in memory, so syncs cost nothing; set TMPDIR to a disk", parent.display()));
    }
    let directory = tempfile::Builder::new().prefix("btrlog-demo-").tempdir_in(&parent);
    let directory =
        directory.map_err(failed(format!("no directory can be made in {}; set TMPDIR", parent.display())))?;
    let store = directory.path().join("store").to_string_lossy().into_owned();
    let arguments = ["--journal-size=64MiB".to_owned()];
    let mut nodes = local_nodes::start(3, &store, directory.path(), &arguments, &stop)?.ok_or_else(interrupted)?;
    let mut demo = Demo { global, stop: &stop, payloads: Payloads::new(LOG, RECORD_SIZE) };
    let summary = demo.play(&store, &mut nodes)?;
    drop(nodes);
    directory.close().map_err(failed("the demo's directory cannot be removed"))?;
    global.report(summary, "Stopped the nodes and removed their files. To keep a cluster running: btrlog dev")
}

fn is_in_memory(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|about| about.f_type as u64 == TMPFS_MAGIC)
}

/// Latencies mean something only on a disk, and `/tmp` often is none.
fn scratch_parent() -> PathBuf {
    let usual = std::env::temp_dir();
    let lasting = Path::new("/var/tmp");
    let is_writable = rustix::fs::access(lasting, rustix::fs::Access::WRITE_OK).is_ok();
    if std::env::var_os("TMPDIR").is_none() && is_in_memory(&usual) && is_writable { lasting.into() } else { usual }
}

fn interrupted() -> Failure {
    Failure::new(ErrorKind::Other, "interrupted before the demo had finished")
}

struct Demo<'a> {
    global: &'a Global,
    stop: &'a AtomicBool,
    payloads: Payloads,
}

impl Demo<'_> {
    /// Returns the summary.
    fn play(&mut self, store: &str, nodes: &mut [LocalNode]) -> Result<Value> {
        let global = self.global;
        let connect = || Client::connect_with(store, btrlog::ClientOptions::default().timeout(global.timeout));
        let ready: Vec<_> = nodes.iter().map(|node| &node.ready).collect();
        let addresses: Vec<_> = ready.iter().map(|node| node.address.as_str()).collect();
        global.report(
            json!({ "event": "started", "nodes": ready }),
            format!("1. Started three log nodes, each a process with its own journal: {}.", addresses.join(", ")),
        )?;

        let first = connect()?.create(LOG, LogOptions::default())?.open()?;
        let text =
            format!("2. Appending {RECORD_SIZE}-byte records one by one. Each commits once two nodes have synced it.");
        global.report(json!({ "event": "opened", "record_size": RECORD_SIZE }), text)?;
        let healthy = self.append(&first)?;

        let victim = &mut nodes[0];
        victim.process.kill().and_then(|()| victim.process.wait()).map_err(failed("a node cannot be killed"))?;
        global.report(
            json!({ "event": "killed", "node_id": victim.ready.node_id }),
            format!("3. Killed the node on {} with kill -9. The writer carries on.", victim.ready.address),
        )?;
        self.append(&first)?;

        let log = connect()?.log(LOG)?;
        let began = Instant::now();
        let second = log.take_over()?;
        let takeover_ms = began.elapsed().as_micros() as f64 / 1000.0;
        let next = second.next_lsn();
        global.report(
            json!({ "event": "took_over", "takeover_ms": takeover_ms, "next_lsn": next }),
            format!("4. A second writer took the log over in {takeover_ms:.1} ms, and continues at LSN {next}."),
        )?;
        self.append(&second)?;
        self.show_refusal(&first)?;

        second.close()?;
        let acked = self.fail_over(store, second.next_lsn())?;
        let verified = self.payloads.verify(&log, acked, self.stop)?;
        global.report(
            json!({ "event": "verified", "verified": verified }),
            format!("8. Read the log back and verified it: all {verified} acknowledged records, and no others."),
        )?;
        let p50 = healthy.quantile_us(0.5);
        let p99 = healthy.quantile_us(0.99);
        Ok(json!({ "event": "done", "acked": acked, "verified": verified, "p50_us": p50, "p99_us": p99 }))
    }

    fn append(&mut self, writer: &Writer) -> Result<Latencies> {
        let began = Instant::now();
        let first = writer.next_lsn();
        let mut latencies = Latencies::default();
        for lsn in first..first + RECORDS_PER_STEP {
            if self.stop.load(Ordering::Relaxed) {
                return Err(interrupted());
            }
            let payload = self.payloads.get(lsn);
            let appended_at = Instant::now();
            writer.sync(writer.append(payload)?)?;
            latencies.record(appended_at.elapsed());
            if began.elapsed() > STEP_DURATION_MAX {
                break;
            }
        }
        let last = writer.committed_lsn();
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|it| latencies.quantile_us(it));
        self.global.report(
            json!({
                "event": "appended", "first_lsn": first, "last_lsn": last, "p50_us": p50, "p99_us": p99, "max_us": max,
            }),
            format!("   committed {first}..{last}, latency p50 {p50:.0} µs, p99 {p99:.0} µs, max {max:.0} µs"),
        )?;
        Ok(latencies)
    }

    /// Kills a writer that another process stands by for, and returns the last LSN. `next` is the log's next one.
    fn fail_over(&mut self, store: &str, next: Lsn) -> Result<Lsn> {
        let mut writer = Standby::start(store, LOG, self.global.timeout)?;
        writer.send(self.payloads.get(next))?;
        writer.await_commit(self.stop)?.ok_or_else(interrupted)?;
        let mut standby = Standby::start(store, LOG, self.global.timeout)?;
        standby.send(self.payloads.get(next + 1))?;
        let (writer_pid, standby_pid, lease_ms) = (writer.pid(), standby.pid(), LEASE.as_millis() as u64);
        self.global.report(
            json!({ "event": "standing_by", "writer_pid": writer_pid, "standby_pid": standby_pid, "lease_ms": lease_ms }),
            format!(
                "6. Started `btrlog append --standby --lease {LEASE:?}` twice. Process {writer_pid} is the writer, and \
                 {standby_pid} waits."
            ),
        )?;
        // The time below is that of a standby that was waiting, without its start.
        std::thread::sleep(STANDBY_START);

        let began = Instant::now();
        drop(writer);
        let lsn = standby.await_commit(self.stop)?.ok_or_else(interrupted)?;
        let failover_ms = began.elapsed().as_micros() as f64 / 1000.0;
        self.global.report(
            json!({ "event": "failed_over", "failover_ms": failover_ms, "last_lsn": lsn }),
            format!(
                "7. Killed the writer with kill -9. The standby took over by itself, and {failover_ms:.0} ms later it had \
                 committed LSN {lsn}."
            ),
        )?;
        standby.close()?;
        Ok(lsn)
    }

    fn show_refusal(&self, fenced: &Writer) -> Result<()> {
        match fenced.append(b"from the fenced writer").and_then(|lsn| fenced.sync(lsn)) {
            Err(error) if error.kind() == ErrorKind::Fenced => self.global.report(
                json!({ "event": "refused", "error": error.to_string() }),
                "5. The first writer tried another record and was refused: it is fenced.",
            ),
            Err(error) => Err(error.into()),
            Ok(()) => Err(Failure::new(ErrorKind::Other, "the fenced writer committed a record; report this")),
        }
    }
}
