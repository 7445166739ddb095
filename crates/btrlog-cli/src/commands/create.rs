//! `create`.

use btrlog::Mode;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::runtime::LoadRegistry;
use serde_json::Value;

use super::describe::{describe_settings, settings_json};
use crate::dev_directory::DevDirectory;
use crate::failure::{Failure, Result};
use crate::log_options::Settings;
use crate::options::Global;
use crate::output::{self, counted};

#[derive(Debug, clap::Args)]
pub struct Create {
    /// The log's name, which may contain `/`
    name: String,
    #[command(flatten)]
    settings: Settings,
    /// Make it this many independent logs, chosen by a key's hash. Records are ordered only within one
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    shards: usize,
}

impl Create {
    pub fn with_defaults(name: &str) -> Create {
        Create { name: name.to_owned(), settings: Settings::default(), shards: 1 }
    }

    pub fn run(self, global: &Global) -> Result<()> {
        let (json, text) = self.create(global, &global.connect()?)?;
        global.report(json, text)
    }

    /// Returns what there is to report, in both forms.
    pub fn create(&self, global: &Global, client: &Client) -> Result<(Value, String)> {
        let name = &self.name;
        // A bad name is for `create` to report, with no wait for the store.
        let may_use_nodes =
            LogName::new(name).is_ok() && self.settings.durability.mode.is_none_or(|mode| mode == Mode::Quorum);
        let nodes = if may_use_nodes { self.await_nodes(global, client)? } else { 0 };
        let info = client.create(name, self.settings.log_options().shards(self.shards))?.info()?;
        if info.mode == Mode::Quorum && nodes < info.replicas {
            output::warn(format!(
                "log {name:?} wants {} replicas, but the store has only {}; start more to tolerate failures",
                info.replicas,
                counted(nodes as u64, "node")
            ));
        }
        let shards = if info.shards > 1 { format!(" with {} shards", info.shards) } else { String::new() };
        let is_chosen = self.settings.durability.mode.is_none() && info.mode == Mode::Bucket;
        let reason = if is_chosen { ", because the store has no nodes" } else { "" };
        let text = format!("created {name}{shards} in mode {}{reason}: {}", info.mode, describe_settings(&info));
        Ok((settings_json(name, &info), text))
    }

    /// Returns how many the store has.
    pub fn await_nodes(&self, global: &Global, client: &Client) -> Result<usize> {
        let count = || match client.run(LoadRegistry::default()) {
            Ok(registry) => Ok(registry.nodes.iter().filter(|node| !node.draining).count()),
            Err(error) => Err(Failure::from(error).about_log(&self.name)),
        };
        match count()? {
            nodes if nodes >= self.settings.durability.replicas.unwrap_or(LogSettings::DEFAULT.replicas) => Ok(nodes),
            _ => {
                DevDirectory::of(&global.store)?.await_start();
                count()
            }
        }
    }
}
