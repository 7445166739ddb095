//! `limit`.

use btrlog::internal::ClientExt;
use btrlog_proto::admin::Amendment;
use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::quota::Quota;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::secure::Rights;
use clap::{ArgGroup, Subcommand};
use serde_json::{Value, json};

use crate::amend::amend;
use crate::failure::Result;
use crate::options::Global;
use crate::output;
use crate::units::{self, parse_bound};

#[derive(Debug, Subcommand)]
pub enum Limit {
    /// Set limits on the logs under a prefix; those that are not named stay, and `none` lifts one
    #[command(group(ArgGroup::new("limits").required(true).multiple(true)))]
    Set {
        /// The logs: shop/ is those under it, shop also the log of that name, and "" is all
        #[arg(value_parser = Prefix::new)]
        prefix: Prefix,
        /// How many logs there may be, each shard included
        #[arg(long, group = "limits", value_name = "N", allow_hyphen_values = true, value_parser = parse_count)]
        logs: Option<Bound>,
        /// Records a second, on each node
        #[arg(long, group = "limits", value_name = "N", allow_hyphen_values = true, value_parser = parse_count)]
        appends_per_second: Option<Bound>,
        /// Bytes of records a second, on each node
        #[arg(long, group = "limits", value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_size)]
        bytes_per_second: Option<Bound>,
        /// Bytes that each node holds and the store does not have yet
        #[arg(long, group = "limits", value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_size)]
        unarchived_bytes: Option<Bound>,
    },
    /// Remove all limits on a prefix
    Remove {
        /// As it was given to `limit set`
        #[arg(value_parser = Prefix::new)]
        prefix: Prefix,
    },
    /// Print the limits
    List,
}

type Bound = units::Bound<u64>;

fn parse_count(text: &str) -> Result<Bound, String> {
    parse_bound(text, |text| match units::parse_rate(text) {
        Ok(count) if count.fract() == 0.0 => Ok(count as u64),
        _ => Err("give a whole number such as 500 or 10k, or none".into()),
    })
}

fn parse_size(text: &str) -> Result<Bound, String> {
    parse_bound(text.trim().trim_end_matches("/s"), units::parse_size)
}

impl Limit {
    pub fn run(self, global: &Global) -> Result<()> {
        let (prefix, amendment) = match self {
            Limit::Set { prefix, logs, appends_per_second, bytes_per_second, unarchived_bytes } => {
                let changes = [logs, appends_per_second, bytes_per_second, unarchived_bytes].map(|it| Some(it?.0));
                (prefix.clone(), Amendment::Limit { prefix, changes })
            }
            Limit::Remove { prefix } => (prefix.clone(), Amendment::Unlimit(prefix)),
            Limit::List => return list(global),
        };
        let (registry, unconfirmed) = amend(global, amendment, false)?;
        let quota = registry.limits.get(&prefix).copied().unwrap_or_default();
        let mut wider = registry.limits.keys().filter(|it| **it != prefix && it.includes(&prefix));
        if let Some(wider) = wider.next_back().filter(|_| registry.limits.contains_key(&prefix)) {
            output::warn(format!(
                "only the longest prefix counts, so the limits on {wider:?} do not apply to these logs"
            ));
        }
        let mut json = to_json(&prefix, quota);
        json["unconfirmed"] = json!(unconfirmed);
        let [_, logs, appends, bytes, unarchived] = to_row(&prefix, quota);
        let text =
            format!("limits on {prefix:?}: logs {logs}, appends/s {appends}, bytes/s {bytes}, unarchived {unarchived}");
        global.report(json, text)
    }
}

fn list(global: &Global) -> Result<()> {
    let client = global.connect()?;
    let scope = client.authorize(Rights::Read, None)?;
    let mut limits = client.run(LoadRegistry::default())?.limits;
    let own = scope.map_or(Prefix::ALL, |scope| scope.prefix);
    limits.retain(|prefix, _| own.includes(prefix) || prefix.includes(&own));
    if limits.is_empty() {
        return global.report(json!({ "limits": 0 }), "no limits; set some with `btrlog limit set`");
    }
    if global.json {
        return limits.iter().try_for_each(|(prefix, &quota)| output::line(to_json(prefix, quota)));
    }
    let header = ["PREFIX", "LOGS", "APPENDS/S", "BYTES/S", "UNARCHIVED"].map(String::from);
    output::table(
        &[header].into_iter().chain(limits.iter().map(|(prefix, &it)| to_row(prefix, it))).collect::<Vec<_>>(),
    )
}

fn to_json(prefix: &Prefix, quota: Quota) -> Value {
    let mut json = json!(quota);
    json["prefix"] = json!(prefix);
    json
}

fn to_row(prefix: &Prefix, quota: Quota) -> [String; 5] {
    let count = |limit: Option<u64>| limit.map_or("none".into(), |count| count.to_string());
    let size = |limit: Option<u64>| limit.map_or("none".into(), units::show_size);
    let Quota { logs, appends_per_second, bytes_per_second, unarchived_bytes } = quota;
    [format!("{prefix:?}"), count(logs), count(appends_per_second), size(bytes_per_second), size(unarchived_bytes)]
}
