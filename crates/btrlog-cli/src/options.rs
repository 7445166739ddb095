//! Options that several commands share.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use btrlog::blocking::{Client, Log};
use btrlog::{ClientOptions, ErrorKind};
use btrlog_cost::Prices;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde_json::Value;

use crate::failure::{Failure, Result};
use crate::{output, paths, units};

pub const STORE_DEFAULT: &str = "./btrlog-data";

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// A directory, or a file://, s3://bucket/prefix, gs:// or az:// URL
    #[arg(long, global = true, value_name = "URL", env = "BTRLOG_STORE", hide_env_values = true)]
    #[arg(default_value = STORE_DEFAULT)]
    pub store: String,
    /// The client's key, from `btrlog key issue`, if the nodes have a secret
    #[arg(long, global = true, value_name = "FILE", env = "BTRLOG_KEY_FILE", hide_env_values = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(|path| paths::expand(path).map(OsString::from)))]
    pub key: Option<OsString>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to wait without progress before exit 6
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    pub timeout: Duration,
}

impl Global {
    pub fn client_options(&self) -> ClientOptions {
        // An empty variable counts as unset.
        let key = self.key.iter().filter(|path| !path.is_empty());
        key.fold(ClientOptions::default().timeout(self.timeout), ClientOptions::key_file)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect_with(&self.store, self.client_options())?)
    }

    pub fn log(&self, name: &str) -> Result<Log> {
        Ok(self.connect()?.log(name)?)
    }

    /// Prints one line in the form that was asked for.
    pub fn report(&self, json: Value, text: impl Display) -> Result<()> {
        if self.json { output::line(json) } else { output::line(output::printable(&text.to_string())) }
    }
}

#[derive(Debug, Default, Args)]
pub struct Zone {
    /// The zone that this process runs in
    #[arg(long, env = "BTRLOG_ZONE", hide_env_values = true)]
    zone: Option<String>,
}

impl Zone {
    /// An empty variable counts as unset.
    pub fn name(&self) -> Option<String> {
        self.zone.clone().filter(|zone| !zone.is_empty())
    }

    pub fn apply(&self, options: ClientOptions) -> ClientOptions {
        self.name().into_iter().fold(options, ClientOptions::zone)
    }
}

/// A log's name, and which of its shards is meant.
#[derive(Debug, Args)]
pub struct Target {
    /// The log's name
    pub name: String,
    /// Of a log with shards, the one with this number, from 0
    #[arg(long, value_name = "I", allow_negative_numbers = true, conflicts_with = "shard_key")]
    shard: Option<usize>,
    /// Of a log with shards, the one that this key belongs to
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    shard_key: Option<OsString>,
}

impl Target {
    /// The shard that was chosen, or else the whole log.
    pub fn find(&self, client: &Client) -> Result<Log> {
        let log = client.log(&self.name)?;
        match self.shard.or(self.shard_key.as_ref().map(|key| log.shard_for(key.as_encoded_bytes()))) {
            Some(index) => Ok(log.shard(index)?),
            None => Ok(log),
        }
    }

    /// Refuses a whole log with shards, for a command that works on one run of LSNs.
    pub fn one(&self, client: &Client) -> Result<Log> {
        let log = self.find(client)?;
        if log.shards() > 1 {
            let count = log.shards();
            let last = log.shards() - 1;
            let message = format!("it has {count} shards: choose one with --shard-key KEY, or --shard 0 to {last}");
            return Err(Failure::new(ErrorKind::Invalid, message).about_log(&self.name));
        }
        Ok(log)
    }
}

/// Whose prices apply.
#[derive(Debug, Args)]
pub struct Pricing {
    /// Whose prices apply: s3, s3-express, r2, tigris, gcs, or a store in --prices
    #[arg(long, value_name = "NAME", default_value = "s3")]
    pub provider: String,
    /// A price file to use instead of the built-in one
    #[arg(long, value_name = "FILE")]
    prices: Option<PathBuf>,
}

impl Pricing {
    pub fn load(&self) -> Result<Prices> {
        Ok(Prices::load(self.prices.as_deref())?)
    }
}
