//! Commands that only look at logs: `info` and `list`.

use std::time::Duration;

use btrlog::blocking::Log;
use btrlog::internal::ClientExt;
use btrlog::{Holder, LogInfo, Mode};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::options::{Global, Target};
use crate::output;
use crate::shards::visit;
use crate::units::{show_age, show_size};

const BLOCKING: &str = "keeps records that retention would trim";

/// How its records commit, and which it trims by itself.
pub fn describe_settings(info: &LogInfo) -> String {
    describe_mode(info) + &retention(info).map_or(String::new(), |retention| format!("; it {retention}"))
}

fn retention(info: &LogInfo) -> Option<String> {
    let age = info.retain_age.map(|age| format!("older than {}", show_age(age)));
    let size = info.retain_size.map(|size| format!("beyond the newest {}", show_size(size)));
    let bounds: Vec<_> = age.into_iter().chain(size).collect();
    (!bounds.is_empty()).then(|| format!("trims segments {}", bounds.join(" or ")))
}

fn storage_rows(info: &LogInfo) -> [(&'static str, String); 2] {
    [("compression", info.compression.to_string()), ("retention", retention(info).unwrap_or("keeps all".into()))]
}

fn describe_mode(info: &LogInfo) -> String {
    let fallback = if info.fallback.is_some() { ", or the store if there are too few" } else { "" };
    match info.mode {
        Mode::Quorum => {
            format!("a record commits once {} of {} nodes have it{fallback}", info.write_quorum, info.replicas)
        }
        Mode::Chain => "any process may append, and a record commits once the store has it".into(),
        _ => "a record commits once the store has it".into(),
    }
}

pub fn settings_json(name: &str, info: &LogInfo) -> Value {
    json!({
        "name": name,
        "mode": info.mode.to_string(),
        "fallback": info.fallback.map(|mode| mode.to_string()),
        "shards": info.shards,
        "replicas": info.replicas,
        "write_quorum": info.write_quorum,
        "segment_size": info.segment_size,
        "puts_in_flight": info.puts_in_flight,
        "puts_per_second": info.puts_per_second,
        "compression": info.compression.to_string(),
        "retain_age_s": info.retain_age.map(|age| age.as_secs()),
        "retain_size": info.retain_size,
    })
}

fn mode_row(info: &LogInfo) -> String {
    let quorum = format!("quorum, {} of {}", info.write_quorum, info.replicas);
    match (info.mode, info.fallback) {
        (Mode::Quorum, Some(fallback)) if info.active_mode == fallback => {
            format!("{quorum}; fallen back to {fallback}")
        }
        (Mode::Quorum, Some(fallback)) => format!("{quorum}; falls back to {fallback}"),
        (Mode::Quorum, None) => quorum,
        (Mode::Bucket, _) => {
            format!("bucket, {} PUTs in flight, {} a second", info.puts_in_flight, info.puts_per_second)
        }
        (mode, _) => mode.to_string(),
    }
}

/// The holder's own words are quoted, so that they cannot pass for ours.
fn holder_rows(holder: &Holder) -> [(&'static str, String); 2] {
    let address = holder.address.as_ref().map_or(String::new(), |address| format!(" at {address:?}"));
    let lease = match (holder.lease, holder.silence) {
        (None, _) => "none, so no standby evicts it".into(),
        (Some(lease), None) => format!("{lease:?}; its silence is unknown"),
        (Some(lease), Some(silence)) => {
            format!("{lease:?}; silent for {:?}", Duration::from_millis(milliseconds(silence)))
        }
    };
    [("holder", format!("{:?}{address}", holder.name)), ("lease", lease)]
}

fn holder_json(holder: &Holder) -> Value {
    json!({
        "name": holder.name,
        "address": holder.address,
        "lease_ms": holder.lease.map(milliseconds),
        "silence_ms": holder.silence.map(milliseconds),
    })
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A log with shards has no LSNs of its own, so it shows those of each.
fn sharded_info(global: &Global, log: &Log) -> Result<()> {
    let info = log.info()?;
    let mut shards = Vec::new();
    let keep = |shard: &Log, info| {
        shards.push((shard.name().to_owned(), info));
        Ok(())
    };
    visit(log, |shard| Ok(shard.info()?), keep)?;
    if global.json {
        let mut json = info_json(log.name(), &info);
        ["epoch", "term", "first_lsn", "committed_lsn", "archived_lsn"]
            .into_iter()
            .for_each(|field| json[field] = Value::Null);
        json["open"] = shards.iter().any(|(_, info)| info.open).into();
        json["shard_infos"] = shards.iter().map(|(name, info)| info_json(name, info)).collect();
        return output::line(json);
    }
    let mut rows = vec![["name".into(), log.name().to_owned()], ["mode".into(), mode_row(&info)]];
    rows.extend(storage_rows(&info).map(|(label, value)| [label.into(), value]));
    rows.extend(shards.iter().enumerate().map(|(index, (_, info))| {
        let open = if info.open { ", open" } else { "" };
        let by = info.holder.as_ref().map_or(String::new(), |holder| format!(" by {:?}", holder.name));
        let held = info.blocking_hold.as_ref().map_or(String::new(), |hold| format!(", hold {hold} {BLOCKING}"));
        let LogInfo { first_lsn, committed_lsn, .. } = info;
        [format!("shard {index}"), format!("first LSN {first_lsn}, committed LSN {committed_lsn}{open}{by}{held}")]
    }));
    output::table(&rows)
}

pub fn info(global: &Global, target: &Target) -> Result<()> {
    let log = target.find(&global.connect()?)?;
    if log.shards() > 1 {
        return sharded_info(global, &log);
    }
    let name = log.name();
    let info = log.info()?;
    if global.json {
        return output::line(info_json(name, &info));
    }
    let doubt = if info.complete { "" } else { " or later" };
    let mut rows = vec![
        ("name", name.to_owned()),
        ("mode", mode_row(&info)),
        ("epoch", info.epoch.to_string()),
        ("term", info.term.to_string()),
        ("open", if info.open { "yes" } else { "no" }.to_owned()),
    ];
    rows.extend(info.holder.iter().flat_map(holder_rows));
    rows.extend([
        ("first LSN", info.first_lsn.to_string()),
        ("committed LSN", format!("{}{doubt}", info.committed_lsn)),
        ("archived LSN", info.archived_lsn.to_string()),
        ("segment size", show_size(info.segment_size)),
    ]);
    rows.extend(storage_rows(&info));
    for member in &info.members {
        let zone = member.zone.as_ref().map_or(String::new(), |zone| format!(" in zone {zone}"));
        rows.push(("member", format!("{} at {}{zone}", member.node_id, member.address)));
    }
    for (hold, lsn) in &info.holds {
        let effect = if info.blocking_hold.as_ref() == Some(hold) { format!(": it {BLOCKING}") } else { String::new() };
        rows.push(("hold", format!("{hold} at LSN {lsn}{effect}")));
    }
    rows.extend(info.forced_ends.iter().map(|lsn| ("forced close", format!("records may be lost after LSN {lsn}"))));
    output::table(&rows.into_iter().map(|(label, value)| [label.to_owned(), value]).collect::<Vec<_>>())
}

fn info_json(name: &str, info: &LogInfo) -> Value {
    let members =
        info.members.iter().map(|it| json!({ "node_id": it.node_id, "address": it.address, "zone": it.zone }));
    let state = json!({
        "active_mode": info.active_mode.to_string(),
        "epoch": info.epoch,
        "term": info.term,
        "open": info.open,
        "holder": info.holder.as_ref().map(holder_json),
        "first_lsn": info.first_lsn,
        "committed_lsn": info.committed_lsn,
        "archived_lsn": info.archived_lsn,
        "complete": info.complete,
        "members": members.collect::<Vec<_>>(),
        "holds": info.holds,
        "blocking_hold": info.blocking_hold,
        "forced_ends": info.forced_ends,
    });
    let objects = [settings_json(name, info), state];
    Value::Object(objects.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

pub fn list(global: &Global, prefix: &str) -> Result<()> {
    let logs = global.connect()?.list_manifests(prefix)?;
    if logs.is_empty() && global.json {
        return output::line(json!({ "logs": 0 }));
    }
    logs.iter().try_for_each(|(name, manifest)| {
        if manifest.is_none() {
            output::warn(format!("log {:?}: its manifest is damaged; see `btrlog repair`", name.as_str()));
        }
        let open = manifest.as_ref().map(|manifest| manifest.owner.is_some());
        global.report(json!({ "name": name.as_str(), "open": open }), name)
    })
}
