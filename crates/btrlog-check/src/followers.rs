//! Whether readers that poll the store come to see all that is acknowledged, and nothing else.

use std::time::Duration;

use btrlog::{Client, Lsn, Scan};
use btrlog_proto::ErrorKind;

use crate::probe::Probe;
use crate::scratch_log::ScratchLog;
use crate::{GateError, GateResult};

/// How long a follower that has caught up polls in vain, which fills any cache.
const IDLE_TIME: Duration = Duration::from_millis(100);

struct Follower {
    scan: Scan,
    next: Lsn,
}

pub(crate) fn converge(probe: &Probe, logs: &mut [ScratchLog<'_>]) -> GateResult {
    let silence = || GateError::abort(ErrorKind::Unavailable, "the store does not answer; check that it is up");
    let connect = Client::connect_with(probe.store.url(), probe.client_options());
    let client = probe.wait(probe.timeout, connect)?.ok_or_else(silence)?.map_err(GateError::Abort)?;
    for scratch in logs.iter_mut() {
        let log = probe.wait(probe.timeout, client.log(scratch.log.name()))?.ok_or_else(silence)??;
        let mut followers = [1, scratch.next_lsn()].map(|next| Follower { scan: log.follow(next..), next });
        followers.iter_mut().try_for_each(|follower| follower.catch_up(probe, scratch))?;
        scratch.write()?;
        followers.iter_mut().try_for_each(|follower| follower.catch_up(probe, scratch))?;
    }
    Ok("in both modes, followers from the start and from the end saw every record".into())
}

impl Follower {
    fn catch_up(&mut self, probe: &Probe, scratch: &ScratchLog<'_>) -> GateResult<()> {
        loop {
            let is_behind = self.next < scratch.next_lsn();
            let time_max = if is_behind { probe.timeout } else { IDLE_TIME };
            match probe.wait(time_max, self.scan.next())?.transpose()?.flatten() {
                Some(record) => scratch.compare(self.next, &record)?,
                None if is_behind => {
                    // A store that is down, or has lost the record, deserves another verdict.
                    scratch.read_back()?;
                    let stall = format!("a follower had not seen LSN {} after {time_max:?}", self.next);
                    return Err(GateError::Violation(scratch.violation(stall)));
                }
                None => return Ok(()),
            }
            self.next += 1;
        }
    }
}
