//! Commands that decide what is kept: `trim`, `hold`, `delete` and `tidy`.

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn, Tidied};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::{Global, Target};
use crate::output::{self, counted};
use crate::shards;

#[derive(Debug, clap::Args)]
pub struct Trim {
    #[command(flatten)]
    target: Target,
    /// The first record to keep
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    before: Lsn,
}

impl Trim {
    pub fn run(self, global: &Global) -> Result<()> {
        let log = self.target.one(&global.connect()?)?;
        let name = log.name();
        let first = log.trim(self.before)?;
        let holds = if first < self.before { log.info()?.holds } else { Default::default() };
        // A trim goes back from the lowest hold, or else from the LSN that was asked for, to the start of a batch.
        let limit = holds.values().copied().fold(self.before, Lsn::min).max(first);
        let is_in_the_way = |lsn: Lsn| lsn <= limit && lsn < self.before;
        let held_by: Vec<_> = holds.into_iter().filter(|(_, lsn)| is_in_the_way(*lsn)).map(|(hold, _)| hold).collect();
        let mut text = format!("trimmed {name}: it starts at LSN {first}");
        if first < limit {
            text += &format!(", to keep whole the batch that has LSN {limit}");
        }
        if !held_by.is_empty() {
            text += &format!(", where hold {} stopped the trim", held_by.join(" and hold "));
        }
        global.report(json!({ "name": name, "first_lsn": first, "held_by": held_by }), text)
    }
}

#[derive(Debug, clap::Subcommand)]
pub enum Hold {
    /// Place a hold, or move it
    Set {
        #[command(flatten)]
        target: Target,
        /// The hold's name
        hold: String,
        /// The first record to keep
        #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
        #[arg(value_parser = clap::value_parser!(u64).range(1..btrlog_proto::Lsn::MAX.0))]
        at: Lsn,
    },
    /// Remove a hold
    Release {
        #[command(flatten)]
        target: Target,
        /// The hold's name
        hold: String,
    },
    /// List a log's holds
    List {
        #[command(flatten)]
        target: Target,
    },
}

impl Hold {
    pub fn run(self, global: &Global) -> Result<()> {
        let (Hold::Set { target, .. } | Hold::Release { target, .. } | Hold::List { target }) = &self;
        let log = target.one(&global.connect()?)?;
        let name = log.name();
        match self {
            Hold::Set { hold, at, .. } => {
                log.hold(&hold, at)?;
                let text = format!("hold {hold} keeps {name} from LSN {at} on");
                global.report(json!({ "name": name, "hold": hold, "lsn": at }), text)
            }
            Hold::Release { hold, .. } => {
                log.release(&hold)?;
                global.report(
                    json!({ "name": name, "hold": hold, "lsn": null }),
                    format!("{name} has no hold {hold} now"),
                )
            }
            Hold::List { .. } => {
                let holds = log.info()?.holds;
                if global.json {
                    return output::line(json!({ "name": name, "holds": holds }));
                }
                output::table(&holds.into_iter().map(|(hold, lsn)| [hold, lsn.to_string()]).collect::<Vec<_>>())
            }
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Delete {
    /// The log's name
    name: String,
    /// Confirm that its records are to go for good
    #[arg(long, short)]
    yes: bool,
}

impl Delete {
    pub fn run(self, global: &Global) -> Result<()> {
        let name = &self.name;
        if !self.yes {
            let message = "deleting it removes all its records for good: add --yes to do that";
            return Err(Failure::new(ErrorKind::Invalid, message).about_log(name));
        }
        global.log(name)?.delete()?;
        global.report(json!({ "name": name, "deleted": true }), format!("deleted {name}"))
    }
}

pub fn tidy(global: &Global, target: &Target) -> Result<()> {
    let report = |log: &Log, Tidied { merged, removed, .. }| {
        let name = log.name();
        global.report(
            json!({ "name": name, "merged": merged, "removed": removed }),
            format!("tidied {name}: {}, {} removed", counted(merged, "merge"), counted(removed, "object")),
        )
    };
    shards::visit(&target.find(&global.connect()?)?, |log| Ok(log.tidy()?), report)
}
