//! `store check`.

use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_check::{Finding, Observer, Status};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::output::{self, counted};
use crate::{signals, units};

#[derive(Debug, clap::Args)]
pub struct Check {
    /// How often 16 writers race for a key, in each of the two race gates
    #[arg(long, value_name = "N", default_value_t = 100, allow_negative_numbers = true)]
    rounds: usize,
    /// After this long a race gate starts no further round, and is incomplete
    #[arg(long, value_name = "DURATION", default_value = "3min", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    race_time: Duration,
}

impl Check {
    pub fn run(self, global: &Global) -> Result<()> {
        let Check { rounds, race_time } = self;
        let store = global.store.clone();
        let timeout = global.timeout;
        let stop = signals::stop_flag()?;
        let mut printer = Printer { global, is_clean: true, outcome: Ok(()) };
        let findings = btrlog_check::Check { store, rounds, race_time, timeout, stop }.run(&mut printer);
        output::progress("");
        let (findings, is_clean) = (findings?, printer.is_clean);
        printer.outcome?;

        let named = |status| findings.iter().filter(|it| it.status == status).map(|it| it.name).collect::<Vec<_>>();
        let [passed, failed, incomplete, skipped] =
            [Status::Pass, Status::Fail, Status::Incomplete, Status::Skipped].map(named);
        let gates = passed.len() + failed.len() + incomplete.len() + skipped.len();
        let summary = json!({
            "ok": passed.len() == gates, "passed": passed.len(), "failed": failed, "incomplete": incomplete,
            "skipped": skipped, "cleaned_up": is_clean,
        });
        global.report(summary, format!("{} of {} passed", passed.len(), counted(gates as u64, "gate")))?;
        let list = |names: &[&str]| format!("gate{} {}", if names.len() == 1 { "" } else { "s" }, names.join(", "));
        let problem = match (failed.is_empty(), incomplete.is_empty()) {
            (true, true) => return Ok(()),
            (true, false) => format!("{} ran out of time; raise --race-time, or lower --rounds", list(&incomplete)),
            (false, _) => format!("the store failed {}; keep no log in it until it passes", list(&failed)),
        };
        Err(Failure::new(ErrorKind::Other, problem))
    }
}

/// Prints each finding as it comes, since a distant store takes a while.
struct Printer<'a> {
    global: &'a Global,
    is_clean: bool,
    outcome: Result<()>,
}

impl Observer for Printer<'_> {
    fn progress(&mut self, name: &str, done: usize, total: usize) {
        output::progress(&if total > 1 { format!("{name}: {done} of {total}") } else { format!("{name}...") });
    }

    fn found(&mut self, Finding { name, status, detail, time }: &Finding) {
        output::progress("");
        let word = match status {
            Status::Pass => "pass",
            Status::Fail => "fail",
            Status::Incomplete => "incomplete",
            Status::Skipped => "skipped",
            Status::Note => "note",
        };
        let kind = if *status == Status::Note { "note" } else { "gate" };
        let json = json!({ kind: name, "status": word, "detail": detail, "ms": time.as_millis() as u64 });
        if self.outcome.is_ok() {
            self.outcome = self.global.report(json, format!("{name:19}  {word:10}  {detail}"));
        }
    }

    fn left_over(&mut self, url: &str, cause: &btrlog_store::Failure) {
        output::progress("");
        self.is_clean = false;
        output::warn(format!("keys may be left below {url}, and can be removed by hand: {cause}"));
    }
}
