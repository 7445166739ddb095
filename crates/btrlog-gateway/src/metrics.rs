//! Counts for Prometheus. They name no stream, so anybody who can connect may read them.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Counts one until the result is dropped.
    pub fn enter(self: &Arc<Self>) -> Presence {
        self.add(1);
        Presence(self.clone())
    }
}

#[derive(Debug)]
pub struct Presence(Arc<Count>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct Metrics {
    /// By the first digit of the status.
    pub responses: [Count; 6],
    pub appended_records: Count,
    pub appended_bytes: Count,
    pub read_records: Count,
    pub forwarded: Count,
    pub takeovers: Count,
    pub connections: Arc<Count>,
    pub sessions: Arc<Count>,
    pub owned_streams: Arc<Count>,
}

impl Metrics {
    pub fn page(&self) -> String {
        let mut page = String::new();
        let mut add = |name: &str, help: &str, samples: &[(&str, &Count)]| {
            let (name, kind) =
                (format!("btrlog_gateway_{name}"), if name.ends_with("_total") { "counter" } else { "gauge" });
            _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
            samples.iter().for_each(|(labels, count)| _ = writeln!(page, "{name}{labels} {}", count.get()));
        };
        let [_, _, done, _, refused, failed] = &self.responses;
        let statuses = [("{status=\"2xx\"}", done), ("{status=\"4xx\"}", refused), ("{status=\"5xx\"}", failed)];
        add("responses_total", "Responses, by the class of their status.", &statuses);
        add("appended_records_total", "Records that it has committed.", &[("", &self.appended_records)]);
        add("appended_bytes_total", "Their metered bytes.", &[("", &self.appended_bytes)]);
        add("read_records_total", "Records that it has sent to readers.", &[("", &self.read_records)]);
        add("forwarded_total", "Appends and sessions that it has passed to another gateway.", &[("", &self.forwarded)]);
        add("takeovers_total", "Streams that it has taken from a gateway that was gone.", &[("", &self.takeovers)]);
        add("connections", "Open connections.", &[("", &self.connections)]);
        add("sessions", "Sessions and reads under way.", &[("", &self.sessions)]);
        add("owned_streams", "Streams whose writer it is.", &[("", &self.owned_streams)]);
        page
    }
}
