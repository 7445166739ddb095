//! `node`.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use btrlog_node::{Config, Control, DriverKind, NodeId};
use serde_json::json;
use tracing::info;

use crate::commands::local_nodes::Ready;
use crate::failure::Result;
use crate::options::{Global, Zone};
use crate::output::{self, counted};
use crate::{logging, signals, units};

const AFTER_HELP: &str = "\
Every option is also a variable and a key in --config: --journal-size is BTRLOG_JOURNAL_SIZE and journal-size.
A flag beats a variable, which beats the file.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Node {
    /// A TOML file with any of these options, such as: listen = "10.0.0.5:7400"
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The node's own directory; an empty or missing one is formatted
    #[arg(long)]
    dir: PathBuf,
    /// The UDP address to serve on; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0", value_parser = resolve)]
    listen: SocketAddr,
    /// Where clients reach the node, if not at --listen
    #[arg(long, value_name = "HOST[:PORT]", value_parser = resolve_with_optional_port)]
    advertise: Option<SocketAddr>,
    #[command(flatten)]
    zone: Zone,
    /// The cluster's secret, from `btrlog key init`; clients then need a key, and all traffic is encrypted
    #[arg(long, value_name = "FILE")]
    secret: Option<PathBuf>,
    /// Listen beyond loopback without --secret, so that anybody who reaches the node can read and fence every log
    #[arg(long)]
    insecure: bool,
    /// Where the journal is [default: a file in --dir]
    #[arg(long, value_name = "FILE_OR_DEVICE")]
    journal: Option<PathBuf>,
    /// The journal's size, from 64MiB; a restart can change it [default: as before, and 1GiB at first]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = units::parse_size::<u64>)]
    journal_size: Option<u64>,
    /// Keep no journal: a restart forgets all that has not been archived
    #[arg(long)]
    memory_only: bool,
    /// How many threads share the journal; a restart can change it [default: as before, and at first one for each
    /// core, with at least 256MiB each]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    threads: Option<usize>,
    /// The UDP port of the second thread; later threads take the next ones [default: any free ports]
    #[arg(long, value_name = "PORT", allow_negative_numbers = true)]
    thread_ports: Option<u16>,
    /// On a dedicated machine: keep polling this long after each event, instead of sleeping
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    spin: Option<Duration>,
    /// On a dedicated machine: keep each thread on a core of its own
    #[arg(long)]
    pin: bool,
    /// The I/O driver: auto (whichever measures faster), uring or portable
    #[arg(long, value_name = "DRIVER", default_value = "auto")]
    io: DriverKind,
    /// Archive a record by this age, even if its segment is not full [default: 10min]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    flush_age: Option<Duration>,
    /// Serve /metrics, /healthz and /readyz over HTTP at this address; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = resolve)]
    metrics: Option<SocketAddr>,
    /// How to write the log on stderr
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: logging::Format,
    /// The least that is worth a line on stderr
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: logging::Level,
    /// Stop when stdin closes, as it does however the parent dies
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
    /// For `dev`, whose new journals are smaller
    #[arg(long, hide = true, value_parser = units::parse_size::<u64>)]
    first_journal_size: Option<u64>,
    /// For tests: move logs between threads all the time
    #[arg(long, hide = true)]
    restless: bool,
    /// For tests: die after this many writes of a resize
    #[arg(long, hide = true)]
    crash_in_resize: Option<u32>,
}

impl Node {
    pub fn run(self, global: &Global) -> Result<()> {
        let dropped_log_lines = logging::start(self.log_format, self.log_level);
        output::guard_service();
        self.config.iter().for_each(|path| tracing::debug!(path = %path.display(), "read the config file"));
        let control = Arc::new(OnceLock::<(NodeId, Control)>::new());
        let shared = control.clone();
        let stop = move || match shared.get() {
            Some((id, control)) => {
                info!(node_id = %id, "stopping");
                control.stop();
            }
            // A start may wait long for the disk or the store, and is safe to abandon at any point.
            None => {
                info!("stopped while starting");
                output::flush();
                std::process::exit(0)
            }
        };
        signals::on_stop(stop.clone())?;
        signals::survive_file_size_limit()?;
        if self.exit_with_stdin {
            std::thread::spawn(move || {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                stop();
            });
        }

        let node = btrlog_node::Node::start(Config { dropped_log_lines, ..self.into_config(global) })?;
        control.get_or_init(|| (node.id, node.control()));
        let node_id = node.id.to_string();
        let address = node.address.to_string();
        let io = node.driver.to_string();
        let threads = counted(node.ports.len() as u64, "thread");
        let mut text = format!("node {node_id} is ready on {address}, with {threads} and {io} I/O");
        let mut json = json!(Ready { node_id, address, io, pid: std::process::id() });
        json["event"] = "ready".into();
        json["ports"] = node.ports.clone().into();
        let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
        json["io_trial"] =
            node.trial.map(|it| json!({ "uring_us": micros(it.uring), "portable_us": micros(it.portable) })).into();
        if let Some(metrics) = node.metrics_address() {
            json["metrics"] = metrics.to_string().into();
            text += &format!("; metrics at http://{metrics}/metrics");
        }
        global.report(json, text)?;
        let id = node.id;
        node.wait()?;
        info!(node_id = %id, "stopped");
        Ok(())
    }

    fn into_config(self, global: &Global) -> Config {
        let mut config = Config {
            advertise: self.advertise,
            zone: self.zone.name(),
            secret: self.secret,
            insecure: self.insecure,
            journal: self.journal,
            journal_size: self.journal_size,
            memory_only: self.memory_only,
            threads: self.threads,
            thread_ports: self.thread_ports,
            spin: self.spin.unwrap_or_default(),
            pin: self.pin,
            io: self.io,
            metrics: self.metrics,
            timeout: global.timeout,
            crash_in_resize: self.crash_in_resize,
            ..Config::new(&global.store, self.dir, self.listen)
        };
        config.first_journal_size = self.first_journal_size.unwrap_or(config.first_journal_size);
        config.settings.flush_age = self.flush_age.unwrap_or(config.settings.flush_age);
        if self.restless {
            config.settings.is_restless = true;
            config.settings.balance_interval = Duration::from_millis(10);
        }
        config
    }
}

/// Prefers IPv4, so that `localhost` means the same on every machine.
fn first_of(addresses: impl ToSocketAddrs) -> Result<SocketAddr, String> {
    let found =
        addresses.to_socket_addrs().map_err(|error| format!("{error}; give HOST:PORT, such as 10.0.0.5:7400"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or("that host has no address".into())
}

pub fn resolve(text: &str) -> Result<SocketAddr, String> {
    first_of(text)
}

/// Port 0 stands for the one that the node listens on.
fn resolve_with_optional_port(text: &str) -> Result<SocketAddr, String> {
    let host = text.trim_start_matches('[').trim_end_matches(']');
    if host.parse::<std::net::IpAddr>().is_ok() || !text.contains(':') { first_of((host, 0)) } else { first_of(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_may_be_host_names() {
        assert_eq!(resolve("localhost:7").unwrap().to_string(), "127.0.0.1:7");
        assert!(resolve("127.0.0.1").unwrap_err().contains("HOST:PORT"));
        for (text, address) in [("localhost", "127.0.0.1:0"), ("[::1]", "[::1]:0"), ("[::1]:7", "[::1]:7")] {
            assert_eq!(resolve_with_optional_port(text).unwrap().to_string(), address);
        }
    }
}
