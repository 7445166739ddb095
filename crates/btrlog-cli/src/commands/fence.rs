//! `fence` and `force-close`.

use btrlog::blocking::Log;
use btrlog::internal::LogExt;
use btrlog::{ErrorKind, ForceClosed};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::{Global, Target};
use crate::shards;

pub fn fence(global: &Global, target: &Target) -> Result<()> {
    let fence = |log: &Log| Ok(log.fence()?);
    shards::visit(&target.find(&global.connect()?)?, fence, |log, end| {
        let name = log.name();
        let text = match log.is_chain() {
            true => format!("fenced {name} at LSN {end}, but any process may go on appending to a chain"),
            false => format!("fenced {name}: it ends at LSN {end}"),
        };
        global.report(json!({ "name": name, "end_lsn": end }), text)
    })
}

#[derive(Debug, clap::Args)]
pub struct ForceClose {
    #[command(flatten)]
    target: Target,
    /// Confirm that records are to be lost if only nodes that stay silent for --timeout have them
    #[arg(long, short)]
    yes: bool,
}

impl ForceClose {
    pub fn run(self, global: &Global) -> Result<()> {
        if !self.yes {
            let message = "forcing it closed gives up, for good, the acknowledged records that only silent nodes have: \
                           try `btrlog fence` first, and add --yes if those nodes will never come back";
            return Err(Failure::new(ErrorKind::Invalid, message).about_log(&self.target.name));
        }
        let report = |log: &Log, ForceClosed { end_lsn, loss_possible, .. }| {
            let name = log.name();
            let verdict = match loss_possible {
                true => {
                    "too few nodes answered or an object is damaged, so later records may have been acknowledged and are lost"
                }
                false => "no force was needed, and nothing is lost",
            };
            global.report(
                json!({ "name": name, "end_lsn": end_lsn, "loss_possible": loss_possible }),
                format!("closed {name} at LSN {end_lsn}: {verdict}"),
            )
        };
        shards::visit(&self.target.find(&global.connect()?)?, |log| Ok(log.force_close()?), report)
    }
}
