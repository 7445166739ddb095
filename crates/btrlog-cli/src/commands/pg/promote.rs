//! `pg promote`.

use std::net::SocketAddr;

use btrlog_pg::{Promoted, Promotion, Source};
use clap::Args;
use serde_json::json;

use crate::commands::node::resolve;
use crate::failure::Result;
use crate::options::Global;
use crate::signals;

#[derive(Debug, Args)]
pub struct Promote {
    /// The log's name
    name: String,
    /// The standby, and a superuser, as "host=db2 user=postgres". PGHOST and the like fill in the rest
    #[arg(long, value_name = "CONNINFO")]
    source: String,
    /// Take a replica that has more WAL than the log, and keep those commits too
    #[arg(long)]
    allow_ahead: bool,
    /// Do all but the promotion itself, as Patroni's pre_promote
    #[arg(long)]
    prepare: bool,
    /// Where the standby fetches the rest of the log from this process [default: the address that it sees, any port]
    #[arg(long, value_name = "HOST:PORT", value_parser = resolve)]
    listen: Option<SocketAddr>,
}

impl Promote {
    pub fn run(self, global: &Global) -> Result<()> {
        let promotion = Promotion {
            source: Source::parse(&self.source)?,
            listen: self.listen,
            allows_ahead: self.allow_ahead,
            only_prepares: self.prepare,
            timeout: global.timeout,
        };
        let archive = super::archive(global, &self.name)?;
        let promoted = promotion.run(&archive, &*signals::stop_flag()?, &|event| super::observe(global, event))?;
        let Promoted { timeline, position, is_primary } = promoted;
        let text = match is_primary {
            true => format!(
                "the server is the primary, on timeline {timeline} from {position}. Its commits wait until `btrlog pg \
                 stream` runs for it"
            ),
            false => format!(
                "the old primary is fenced, and the standby has all of the log, up to {position}. Promote it now: it \
                 will take timeline {timeline}"
            ),
        };
        global.report(json!({"timeline": timeline, "position": position, "promoted": is_primary}), text)
    }
}
