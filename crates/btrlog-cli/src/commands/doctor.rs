//! `doctor`.

use std::path::PathBuf;

use btrlog::ErrorKind;
use btrlog_check::doctor::{self, Diagnosis, Grade};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::output::{self, counted};
use crate::signals;

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// Also time the disk under this directory, such as a node's; safe while the node runs
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Doctor {
    pub fn run(self, global: &Global) -> Result<()> {
        signals::survive_file_size_limit()?;
        let mut grades = Vec::new();
        let mut printed = Ok(());
        let mut report = |diagnosis: Diagnosis| {
            output::progress("");
            grades.push((diagnosis.check, diagnosis.grade));
            if printed.is_ok() {
                printed = print(global, &diagnosis);
            }
            output::progress("checking...");
        };
        doctor::examine_machine(self.dir.as_deref(), &mut report);
        doctor::examine_cluster(global.connect().as_ref().map_err(|failure| failure.message.clone()), &mut report);
        output::progress("");
        printed?;

        let count = |grade| grades.iter().filter(|it| it.1 == grade).count() as u64;
        let [passed, warnings, failures, skipped] =
            [Grade::Ok, Grade::Warning, Grade::Failure, Grade::Skipped].map(count);
        global.report(
            json!({ "ok": failures == 0, "passed": passed, "warnings": warnings, "failures": failures, "skipped": skipped }),
            format!("{passed} ok, {}, {}, {skipped} skipped", counted(warnings, "warning"), counted(failures, "failure")),
        )?;
        let mut failed: Vec<_> = grades.iter().filter(|it| it.1 == Grade::Failure).map(|it| it.0).collect();
        failed.sort_unstable();
        failed.dedup();
        if failed.is_empty() {
            return Ok(());
        }
        Err(Failure::new(ErrorKind::Other, format!("failed: {}; each finding says what to change", failed.join(", "))))
    }
}

fn print(global: &Global, Diagnosis { check, node, grade, detail, fix, figures }: &Diagnosis) -> Result<()> {
    let status = match grade {
        Grade::Ok => "ok",
        Grade::Warning => "warning",
        Grade::Failure => "failure",
        Grade::Skipped => "skipped",
    };
    if global.json {
        let mut json = json!({ "check": check, "status": status, "detail": detail, "fix": fix });
        if let Some(node) = node {
            (json["node_id"], json["address"]) = (json!(node.id), json!(node.address));
        }
        figures.iter().for_each(|(name, figure)| json[name] = json!(figure));
        return output::line(json);
    }
    let subject = node.as_ref().map_or(String::new(), |node| format!("{} at {}: ", node.id, node.address));
    output::line(output::printable(&format!("{status:7}  {check:14}  {subject}{detail}")))?;
    fix.iter().try_for_each(|fix| output::line(output::printable(&format!("{:25}-> {fix}", ""))))
}
