//! What a bridge tells Prometheus and probes. `docs/operating/postgresql-monitoring.md` lists it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use btrlog_node::{Page, Route, Routes};
use btrlog_pg::Status;

/// Commits that wait this long count as hanging.
const STALL_MAX: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct BridgeRoutes {
    pub log: String,
    pub status: Arc<Status>,
}

impl Routes for BridgeRoutes {
    async fn answer(&self, route: Route) -> Result<String, String> {
        let status = &self.status;
        match route {
            Route::Metrics => Ok(self.page()),
            Route::Health if status.is_standing_by.load(Relaxed) => {
                Ok("its server is a standby, or is recovering".into())
            }
            _ if !status.is_streaming.load(Relaxed) => Err("it is not streaming: its messages say why".into()),
            _ if status.stall() > STALL_MAX => Err("the log does not commit: run `btrlog status`".into()),
            Route::Readiness if !status.commits_wait.load(Relaxed) => {
                Err("commits do not wait for it: run `btrlog pg check`".into())
            }
            _ => Ok("streaming".into()),
        }
    }
}

impl BridgeRoutes {
    fn page(&self) -> String {
        let (status, labels, mut page) = (&self.status, &[("log", &*self.log)], Page::default());
        let flag = |flag: &AtomicBool| f64::from(flag.load(Relaxed));
        let number = |number: &AtomicU64| number.load(Relaxed) as f64;
        for (name, help, value) in [
            ("pg_streaming", "Whether the bridge streams from a primary.", flag(&status.is_streaming)),
            ("pg_standing_by", "Whether its server is a standby, or is recovering.", flag(&status.is_standing_by)),
            ("pg_commits_wait", "Whether the server's settings make commits wait for it.", flag(&status.commits_wait)),
            ("pg_timeline", "The timeline that it last streamed.", status.timeline.load(Relaxed).into()),
            ("pg_lag_bytes", "WAL that the server has and the log lacks.", number(&status.lag_size)),
            ("pg_stall_seconds", "The age of the oldest record that has not committed.", status.stall().as_secs_f64()),
            ("pg_backup_time_seconds", "When the newest usable backup ended, or 0.", number(&status.backup_time)),
        ] {
            page.gauge(name, help, labels, value);
        }
        for (name, help, value) in [
            ("pg_sessions_total", "How often streaming has begun.", number(&status.sessions)),
            ("pg_logged_bytes_total", "WAL that has committed to the log.", number(&status.logged_size)),
            ("pg_records_total", "Records that have committed to the log.", number(&status.records)),
            ("pg_commit_seconds_total", "From their appends to their commits.", number(&status.commit_micros) / 1e6),
        ] {
            page.counter(name, help, labels, value);
        }
        page.finish()
    }
}
