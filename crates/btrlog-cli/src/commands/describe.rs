//! Commands that only look at logs: `info` and `list`.

use btrlog::blocking::Log;
use btrlog::internal::ClientExt;
use btrlog::{LogInfo, Mode};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::options::{Global, Target};
use crate::output;
use crate::shards::visit;
use crate::units::show_size;

pub fn describe_mode(info: &LogInfo) -> String {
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
    rows.extend(shards.iter().enumerate().map(|(index, (_, info))| {
        let open = if info.open { ", open" } else { "" };
        [format!("shard {index}"), format!("first LSN {}, committed LSN {}{open}", info.first_lsn, info.committed_lsn)]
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
        ("first LSN", info.first_lsn.to_string()),
        ("committed LSN", format!("{}{doubt}", info.committed_lsn)),
        ("archived LSN", info.archived_lsn.to_string()),
        ("segment size", show_size(info.segment_size)),
    ];
    for member in &info.members {
        let zone = member.zone.as_ref().map_or(String::new(), |zone| format!(" in zone {zone}"));
        rows.push(("member", format!("{} at {}{zone}", member.node_id, member.address)));
    }
    rows.extend(info.holds.iter().map(|(hold, lsn)| ("hold", format!("{hold} at LSN {lsn}"))));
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
        "first_lsn": info.first_lsn,
        "committed_lsn": info.committed_lsn,
        "archived_lsn": info.archived_lsn,
        "complete": info.complete,
        "members": members.collect::<Vec<_>>(),
        "holds": info.holds,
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
