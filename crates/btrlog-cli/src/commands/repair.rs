//! `repair` and `detach`: what to do with a store that has gone back, and with a copy of one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_proto::LogId;
use btrlog_proto::admin::{self, ListLogs, Readmit, Repaired, RestoreRegistry, Status};
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::limits::DOCUMENT_SIZE_MAX;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::secure::Rights;
use serde_json::json;

use crate::dev_directory::DevDirectory;
use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::output::{self, counted};
use crate::shards::in_order;

#[derive(Debug, clap::Args)]
pub struct Repair {
    /// The log's name [default: every log, and the nodes' entries in the registry]
    name: Option<String>,
    /// Do without nodes that do not answer, and so without any records that only they hold
    #[arg(long)]
    force: bool,
    /// The log's id, if its manifest is gone and its objects do not tell
    #[arg(long, requires = "name")]
    id: Option<LogId>,
    /// Only replace a missing or damaged registry, with a backup of it or the file `policy` of a node's directory
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "force"])]
    registry: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Detach {
    /// Confirm that --store is a copy, and is to do without the records that only the nodes have
    #[arg(long, short)]
    yes: bool,
    /// Go on even if none of the original's nodes answers to say that it is a copy
    #[arg(long)]
    force: bool,
}

/// A log to look at, and what it must be if its manifest does not say.
type Subject = (LogName, Option<(LogId, Option<LogSettings>)>);

#[derive(Default)]
struct Tally {
    logs: u64,
    changed: u64,
    incomplete: u64,
}

impl Repair {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect()?;
        if let Some(path) = &self.registry {
            return restore_registry(global, &client, path);
        }
        let name = self.name.as_deref().map(|it| LogName::new(it).map_err(|error| Failure::from(error).about_log(it)));
        let name = name.transpose()?;
        client.authorize(if name.is_none() || self.force { Rights::Admin } else { Rights::Write }, name.as_ref())?;
        let nodes = client.run(Status::default())?;
        let prepare = |repair: admin::Repair| if self.force { repair.forced() } else { repair };
        let Some(name) = name else {
            let tally = mend(global, &client, find_all(&client, "")?, false, prepare)?;
            let up = nodes.iter().filter(|(_, load)| load.is_some()).map(|(node, _)| node.member.id);
            let readmitted = client.run(Readmit::new(up.collect()))?;
            let mut text = format!("looked at {}, and repaired {}", counted(tally.logs, "log"), tally.changed);
            if readmitted > 0 {
                text += &format!("; {} will join new epochs again", counted(readmitted as u64, "node"));
            }
            global.report(
                json!({ "logs": tally.logs, "repaired": tally.changed, "readmitted_nodes": readmitted }),
                text,
            )?;
            return tally.conclude();
        };
        let by_shards = find_all(&client, &format!("{name}/@"))?.into_iter().find(|(parent, _)| *parent == name);
        let hint = self.id.map(|id| (id, None)).or(by_shards.and_then(|(_, hint)| hint));
        let tally = mend(global, &client, vec![(name, hint)], true, prepare)?;
        if nodes.iter().any(|(node, load)| load.is_some_and(|load| load.forgettings > node.forgettings)) {
            output::warn(
                "the nodes join no new log until the whole store is repaired: run `btrlog repair` with no name",
            );
        }
        tally.conclude()
    }
}

impl Detach {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect()?;
        let about = |failure: Failure| failure.about(format_args!("store {}", client.store().url()));
        if !self.yes {
            let message = "detaching cuts it off from its nodes for good, and ends each log where the store's records \
                           end: add --yes if it is a copy";
            return Err(about(Failure::new(ErrorKind::Invalid, message)));
        }
        let logs = find_all(&client, "")?;
        if logs.is_empty() && client.run(LoadRegistry::default())?.nodes.is_empty() {
            return Err(about(Failure::new(ErrorKind::NotFound, "it has no logs and no nodes; check --store")));
        }
        let nodes = client.run(admin::Detach::new(self.force)).map_err(|error| about(error.into()))?;
        let tally = mend(global, &client, logs, false, admin::Repair::detaching)?;
        if let Some(aside) = DevDirectory::of(&global.store)?.set_nodes_aside()? {
            output::note(format!("moved the directories of `btrlog dev`'s old nodes to {}", aside.display()));
        }
        let text = format!(
            "detached {} from {}: it is a store of its own, with {}",
            client.store().url(),
            counted(nodes.len() as u64, "node"),
            counted(tally.logs, "log")
        );
        global.report(json!({ "logs": tally.logs, "detached_nodes": nodes.len() }), text)?;
        tally.conclude()
    }
}

impl Tally {
    fn conclude(&self) -> Result<()> {
        if self.incomplete == 0 {
            return Ok(());
        }
        let message = format!(
            "records of {} are missing, and reads stop there: restore their objects, or trim past them",
            counted(self.incomplete, "log")
        );
        Err(Failure::new(ErrorKind::Corrupt, message))
    }
}

/// Every name that has a folder, or whose shards have, whatever has become of its manifest.
fn find_all(client: &Client, prefix: &str) -> Result<Vec<Subject>> {
    let mut subjects = BTreeMap::new();
    for (name, manifest) in client.run(ListLogs::new(prefix).with_all_unreadable())? {
        let Some((parent, index)) = name.split_shard() else {
            subjects.entry(name).or_insert(None);
            continue;
        };
        let hint: &mut Option<(LogId, Option<LogSettings>)> = subjects.entry(parent).or_default();
        let shards = hint.and_then(|(_, settings)| settings).map_or(0, |settings| settings.shards).max(index + 1);
        let own = manifest.map(|Manifest { log_id, settings, .. }| (LogRef::parent_id(log_id, index), Some(settings)));
        *hint = own.or(*hint).map(|(id, settings)| (id, settings.map(|it| LogSettings { shards, ..it })));
    }
    Ok(subjects.into_iter().collect())
}

/// Repairs the logs, and then their shards. Unless they were `named`, folders with nothing in them are passed over.
fn mend(
    global: &Global,
    client: &Client,
    mut subjects: Vec<Subject>,
    named: bool,
    prepare: impl Fn(admin::Repair) -> admin::Repair + Sync,
) -> Result<Tally> {
    let mut tally = Tally::default();
    let mut outcome = Ok(());
    while !subjects.is_empty() {
        let current = std::mem::take(&mut subjects);
        let work = |index: usize| {
            let (name, hint) = &current[index];
            let repair =
                hint.iter().fold(admin::Repair::new(name.clone()), |it, &(id, settings)| it.assuming(id, settings));
            match client.run(prepare(repair)) {
                Err(error) if error.kind() == ErrorKind::NotFound && !named => Ok(None),
                other => other.map(Some).map_err(|error| Failure::from(error).about_log(name.as_str())),
            }
        };
        let count = |repaired: Option<Repaired>| {
            let Some(repaired) = repaired else { return Ok(()) };
            let Repaired { log, settings, is_changed, missing, .. } = &repaired;
            for index in (0..settings.shards).filter(|_| settings.shards > 1) {
                let LogRef { name, id } = log.shard(index)?;
                subjects.push((name, Some((id, Some(LogSettings { shards: 1, ..*settings })))));
            }
            tally.logs += 1;
            tally.changed += u64::from(*is_changed);
            tally.incomplete += u64::from(!missing.is_empty());
            if named || *is_changed || !missing.is_empty() { report(global, &repaired) } else { Ok(()) }
        };
        outcome = outcome.and(in_order(current.len(), work, count));
    }
    outcome.map(|()| tally)
}

fn report(global: &Global, Repaired { log, settings, is_changed, findings, lsns, missing }: &Repaired) -> Result<()> {
    let name = log.name.as_str();
    let first = lsns.start.0;
    let last = (lsns.end - 1).0;
    let gaps: Vec<_> = missing.iter().map(|lsns| (lsns.start.0, (lsns.end - 1).0)).collect();
    let contents = match settings.shards {
        1 if last < first => "no records".into(),
        1 => format!("records {first}..{last}"),
        shards => format!("{shards} shards"),
    };
    let mut text = format!("{} {name}: {contents}", if *is_changed { "repaired" } else { "nothing to repair in" });
    text.extend(gaps.iter().map(|(first, last)| format!("; {first}..{last} are MISSING")));
    text.extend(findings.iter().map(|finding| format!("; {finding}")));
    let missing: Vec<_> = gaps.iter().map(|(first, last)| json!({ "first_lsn": first, "last_lsn": last })).collect();
    let json = json!({
        "name": name, "changed": is_changed, "first_lsn": first, "last_lsn": last, "missing": missing, "findings": findings,
    });
    global.report(json, text)
}

fn restore_registry(global: &Global, client: &Client, path: &Path) -> Result<()> {
    let unusable = |cause: String| {
        let message = format!("{cause}; give the file `policy` of a node's directory, or a backup of the registry");
        Failure::new(ErrorKind::Invalid, message).about(path.display())
    };
    let bytes = btrlog_io::read_small(path, DOCUMENT_SIZE_MAX as usize).map_err(|error| unusable(error.to_string()))?;
    let problem = "it is no registry that this btrlog reads, or it has been changed, if only in its white space";
    let registry = Registry::decode("it", &bytes).map_err(|_| unusable(problem.into()))?;
    let nodes = registry.nodes.len() as u64;
    let is_restored = client.run(RestoreRegistry::new(registry))?;
    let text = match is_restored {
        true => format!(
            "restored the registry, with {}; restart any others, and run `btrlog repair`",
            counted(nodes, "node")
        ),
        false => "the store's registry is sound, and stays".into(),
    };
    global.report(json!({ "restored": is_restored }), text)
}
