//! `status`.

mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_proto::LogId;
use btrlog_proto::admin::{self, ListLogs, failures_tolerated};
use btrlog_proto::format::registry::Registration;
use btrlog_proto::limits::REPLICAS_MAX;
use btrlog_proto::wire::NodeLoad;
use serde_json::{Value, json};
use watch::View;

use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units::{self, show_size};

/// When no log is open, the quorum of a log with the default settings stands in.
const WRITE_QUORUM_DEFAULT: u64 = 2;

/// A node that is down has no load.
type Node = (Registration, Option<NodeLoad>);

/// Nodes report a log by its id.
#[derive(Default)]
struct LogNames(BTreeMap<LogId, String>);

impl LogNames {
    /// Reads every manifest, so only if there is a log to name. A failing store is the usual cause of throttling,
    /// and must not hide it.
    fn for_throttled(client: &Client, nodes: &[Node]) -> LogNames {
        if nodes.iter().all(|(_, load)| load.and_then(|load| load.throttled_log).is_none()) {
            return LogNames::default();
        }
        let logs = client.run(ListLogs::new("")).unwrap_or_else(|error| {
            output::warn(format!("throttled logs are shown by id, since their names cannot be read: {error}"));
            Vec::new()
        });
        LogNames(logs.into_iter().filter_map(|(name, it)| Some((it?.log_id, name.as_str().to_owned()))).collect())
    }

    fn throttled(&self, load: &Option<NodeLoad>) -> Option<String> {
        let id = load.as_ref()?.throttled_log?;
        Some(self.0.get(&id).cloned().unwrap_or_else(|| id.to_string()))
    }
}

#[derive(Debug, clap::Args)]
pub struct Status {
    /// Keep showing it, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// How often to ask
    #[arg(long, value_name = "DURATION", default_value = "2s", allow_hyphen_values = true, requires = "watch")]
    #[arg(value_parser = units::parse_positive_duration)]
    interval: Duration,
}

impl Status {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect()?;
        if self.watch {
            return watch::watch(global, self.interval, move || Cluster::ask(&client));
        }
        let cluster = Cluster::ask(&client)?;
        if global.json { output::line(cluster.json()) } else { cluster.print() }
    }
}

struct Cluster {
    nodes: Vec<Node>,
    names: LogNames,
    up: usize,
    quorum: u64,
    /// How many more nodes may fail. `None` without a quorum.
    spare: Option<u64>,
}

impl Cluster {
    fn ask(client: &Client) -> Result<Cluster> {
        let nodes = client.run(admin::Status::default())?;
        let names = LogNames::for_throttled(client, &nodes);
        let up = nodes.iter().filter(|(_, load)| load.is_some()).count();

        let quorums = nodes.iter().filter_map(|(_, load)| load.map(|load| load.write_quorum_max));
        let quorum = quorums.filter(|quorum| *quorum > 0).max().unwrap_or(WRITE_QUORUM_DEFAULT);
        // Nodes report the quorum alone, so take it for a majority.
        let write_quorum = quorum.min(REPLICAS_MAX as u64) as usize;
        let spare = failures_tolerated(&nodes, 2 * write_quorum - 1, write_quorum).map(|count| count as u64);
        Ok(Cluster { nodes, names, up, quorum, spare })
    }
}

impl View for Cluster {
    fn json(&self) -> Value {
        json!({
            "nodes": self.nodes.iter().map(|node| node_json(node, &self.names)).collect::<Vec<_>>(),
            "nodes_up": self.up,
            "write_quorum": self.quorum,
            "has_quorum": self.spare.is_some(),
            "tolerates": self.spare.unwrap_or(0),
        })
    }

    fn print(&self) -> Result<()> {
        let Cluster { nodes, names, up, quorum, spare } = self;
        if nodes.is_empty() {
            return output::line(
                "no quorum: no node is registered in this store; start some with `btrlog dev` or `btrlog node`",
            );
        }
        let header = ["NODE", "ADDRESS", "ZONE", "STATE", "JOURNAL", "UNARCHIVED", "JUNK"].map(String::from);
        output::table(&[header].into_iter().chain(nodes.iter().map(|node| node_row(node, names))).collect::<Vec<_>>())?;
        let verdict = match spare {
            Some(spare) => format!("tolerates {}", counted(*spare, "more failure")),
            None => format!("has no quorum, which takes {quorum} that are up and not draining, spread over its zones"),
        };
        output::line(format!("{up} of {} up: the cluster {verdict}", counted(nodes.len() as u64, "node")))
    }
}

fn node_json((node, load): &Node, names: &LogNames) -> Value {
    json!({
        "node_id": node.member.id.to_string(),
        "address": node.member.address,
        "zone": node.member.zone,
        "up": load.is_some(),
        "draining": node.draining,
        "memory_only": node.memory_only,
        "journal_size": load.map(|load| load.journal_size),
        "journal_used": load.map(|load| load.journal_used),
        "unarchived_bytes": load.map(|load| load.unarchived_size),
        "open_logs": load.map(|load| load.open_logs),
        "junk_datagrams": load.map(|load| load.junk_datagrams),
        "busy_replies": load.map(|load| load.busy_replies),
        "throttled_log": names.throttled(load),
        "refuses_logs": load.map(|load| load.refuses_logs),
        "threads": load.map(|load| load.threads),
        "log_moves": load.map(|load| load.log_moves),
    })
}

fn node_row((node, load): &Node, names: &LogNames) -> [String; 7] {
    let states = [
        Some(if load.is_some() { "up" } else { "down" }.to_owned()),
        node.draining.then(|| "draining".into()),
        load.is_some_and(|load| load.refuses_logs).then(|| "refuses new logs".into()),
        names.throttled(load).map(|name| format!("throttles {name:?}")),
    ];
    let if_up = |show: fn(NodeLoad) -> String| load.map_or("-".into(), show);
    [
        node.member.id.to_string(),
        node.member.address.to_string(),
        node.member.zone.clone().unwrap_or("-".into()),
        states.into_iter().flatten().collect::<Vec<_>>().join(", "),
        match node.memory_only {
            true => "memory-only".into(),
            false => if_up(|load| format!("{} of {}", show_size(load.journal_used), show_size(load.journal_size))),
        },
        if_up(|load| show_size(load.unarchived_size)),
        if_up(|load| load.junk_datagrams.to_string()),
    ]
}
