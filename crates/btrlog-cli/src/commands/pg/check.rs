//! `pg check`.

use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_pg::{Finding, Source};
use clap::Args;
use serde_json::json;

use super::Server;
use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::units;

#[derive(Debug, Args)]
pub struct Check {
    #[command(flatten)]
    server: Server,
    /// The newest backup must be no older than this
    #[arg(long, value_name = "AGE", default_value = "2d", value_parser = units::parse_age)]
    max_backup_age: Duration,
}

impl Check {
    pub fn run(self, global: &Global) -> Result<()> {
        let source = Source::parse(&self.server.source)?;
        let archive = super::archive(global, &self.server.name)?;
        let findings =
            btrlog_pg::check(&archive, &source, self.max_backup_age, &|event| super::observe(global, event))?;
        for Finding { check, is_ok, detail } in &findings {
            let status = if *is_ok { "ok" } else { "failure" };
            let json = json!({"check": check, "status": status, "detail": detail});
            global.report(json, format_args!("{status:7}  {check:7}  {detail}"))?;
        }
        let failed: Vec<_> = findings.iter().filter(|it| !it.is_ok).map(|it| it.check).collect();
        match failed.is_empty() {
            true => Ok(()),
            false => Err(Failure::new(
                ErrorKind::Other,
                format!("failed: {}; each finding says what to do", failed.join(", ")),
            )),
        }
    }
}
