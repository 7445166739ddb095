//! The hold that keeps retention and `btrlog trim` from records which the collector has not given up.

use btrlog::{ErrorKind, Log, Lsn};

use crate::Result;
use crate::error::of_log;

const HOLD: &str = "slatedb-wal";

/// Holds all that the log has, unless it has the hold already. Only the collector knows what may go.
pub(crate) async fn place(log: &Log) -> Result<()> {
    loop {
        let info = log.info().await.map_err(of_log)?;
        if info.holds.contains_key(HOLD) {
            return Ok(());
        }
        match log.hold(HOLD, info.first_lsn).await {
            // A trim has come between.
            Err(error) if error.kind() == ErrorKind::Trimmed => {}
            outcome => return outcome.map_err(of_log),
        }
    }
}

/// Moves the hold, and trims up to it. `before` comes from the manifests in the store, so it is right for a later writer too.
pub(crate) async fn trim(log: &Log, before: Lsn) -> Result<()> {
    match log.hold(HOLD, before).await {
        // An earlier run has gone further, as with a lower `min_age`.
        Err(error) if error.kind() == ErrorKind::Trimmed => return Ok(()),
        outcome => outcome.map_err(of_log)?,
    }
    // It trims as the client's writer, if there is one. That may close meanwhile, and only a deposed one fails twice.
    let trimmed = match log.trim(before).await {
        Err(error) if error.kind() == ErrorKind::Fenced => log.trim(before).await,
        outcome => outcome,
    };
    trimmed.map(drop).map_err(of_log)
}
