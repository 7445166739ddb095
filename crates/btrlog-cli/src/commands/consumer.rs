//! `consumer`.

use std::time::Duration;

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn};
use serde_json::{Value, json};

use crate::failure::{Failure, Result};
use crate::options::{Global, Target};
use crate::{output, times, units};

#[derive(Debug, clap::Subcommand)]
pub enum Consumer {
    /// Save a position, or move it. It keeps no record from being trimmed; a hold does
    Save {
        #[command(flatten)]
        target: Target,
        /// The consumer's name
        consumer: String,
        /// The first record that it has not dealt with
        #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
        #[arg(value_parser = clap::value_parser!(u64).range(1..btrlog_proto::Lsn::MAX.0))]
        at: Lsn,
        /// Forget it once it has not been saved for this long [default: never]
        #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_age)]
        expire: Option<Duration>,
    },
    /// Print a consumer's position
    Show {
        #[command(flatten)]
        target: Target,
        /// The consumer's name
        consumer: String,
    },
    /// List a log's consumers
    List {
        #[command(flatten)]
        target: Target,
    },
    /// Forget a consumer
    Remove {
        #[command(flatten)]
        target: Target,
        /// The consumer's name
        consumer: String,
    },
}

impl Consumer {
    pub fn run(self, global: &Global) -> Result<()> {
        let (Consumer::Save { target, .. }
        | Consumer::Show { target, .. }
        | Consumer::List { target }
        | Consumer::Remove { target, .. }) = &self;
        let log = target.one(&global.connect()?)?;
        let name = log.name();
        match self {
            Consumer::Save { consumer, at, expire, .. } => {
                log.save_consumer(&consumer, at, expire)?;
                let text = format!("consumer {consumer} of {name} goes on at LSN {at}");
                global.report(json!({ "name": name, "consumer": consumer, "next_lsn": at }), text)
            }
            Consumer::Show { consumer, .. } => show(global, &log, &consumer),
            Consumer::List { .. } => {
                let consumers = log.consumers()?;
                match global.json {
                    true => output::line(
                        json!({ "name": name, "consumers": Value::from_iter(consumers.iter().map(to_json)) }),
                    ),
                    false => table(&consumers),
                }
            }
            Consumer::Remove { consumer, .. } => {
                log.remove_consumer(&consumer)?;
                let text = format!("{name} has no consumer {consumer} now");
                global.report(json!({ "name": name, "consumer": consumer, "next_lsn": null }), text)
            }
        }
    }
}

fn show(global: &Global, log: &Log, name: &str) -> Result<()> {
    let Some(consumer) = log.consumer(name)? else {
        let message = format!("it has no consumer {name:?}, or that has expired; see `btrlog consumer list`");
        return Err(Failure::new(ErrorKind::NotFound, message).about_log(log.name()));
    };
    if !global.json {
        return table(&[consumer]);
    }
    let mut json = to_json(&consumer);
    json["name"] = log.name().into();
    output::line(json)
}

fn to_json(consumer: &btrlog::Consumer) -> Value {
    json!({
        "consumer": consumer.name,
        "next_lsn": consumer.next_lsn,
        "saved_at": times::show(consumer.saved_at),
        "expires_at": consumer.expires_at.map(times::show),
    })
}

fn table(consumers: &[btrlog::Consumer]) -> Result<()> {
    let row = |it: &btrlog::Consumer| {
        let expires = it.expires_at.map_or("never".into(), times::show);
        [it.name.clone(), it.next_lsn.to_string(), times::show(it.saved_at), expires]
    };
    let titles = (!consumers.is_empty()).then(|| ["CONSUMER", "NEXT LSN", "SAVED", "EXPIRES"].map(String::from));
    output::table(&titles.into_iter().chain(consumers.iter().map(row)).collect::<Vec<_>>())
}
