//! `fence` and `force-close`.

use btrlog::internal::LogExt;
use btrlog_proto::admin::{Fence, Fenced};
use btrlog_proto::secure::Rights;
use serde_json::json;

use crate::failure::Result;
use crate::options::{Global, Target};

pub fn fence(global: &Global, target: &Target) -> Result<()> {
    target.each(&global.connect()?, |log| {
        let (name, end) = (log.name(), log.fence()?);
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
    /// Not needed; accepted because `delete` takes it
    #[arg(long = "yes", short = 'y', hide = true)]
    _yes: bool,
}

impl ForceClose {
    pub fn run(self, global: &Global) -> Result<()> {
        let report = |name: &str, fenced: Fenced| {
            let verdict = match fenced.is_forced {
                true => {
                    "too few nodes answered or an object is damaged, so later records may have been acknowledged and are lost"
                }
                false => "no force was needed, and nothing is lost",
            };
            global.report(
                json!({ "name": name, "end_lsn": fenced.end.0, "loss_possible": fenced.is_forced }),
                format!("closed {name} at LSN {}: {verdict}", fenced.end),
            )
        };
        global.operate(&self.target, Rights::Admin, |log| Fence::new(log.to_ref(), true), report)
    }
}
