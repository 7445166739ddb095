//! Whether a writer that has slept through a takeover and a trim is refused when it wakes.

use btrlog::ErrorKind;
use btrlog::blocking::Writer;

use crate::probe::Probe;
use crate::scratch_log::ScratchLog;
use crate::{GateError, GateResult};

pub(crate) fn stale_writer(probe: &Probe, logs: &mut [ScratchLog<'_>]) -> GateResult {
    for scratch in logs {
        scratch.abandon_writer();
        let stale = scratch.log.take_over()?;
        commit(scratch, &stale)?;

        let log = probe.connect()?.log(scratch.log.name())?;
        let successor = log.take_over()?;
        commit(scratch, &successor)?;
        commit(scratch, &successor)?;
        successor.close()?;
        // The trim goes past the LSN that the stale writer would use next.
        let first = log.trim(scratch.next_lsn() - 1)?;
        scratch.acknowledged = scratch.acknowledged.split_off(&first);

        match stale.append(&scratch.payload(true)).and_then(|lsn| stale.sync(lsn)) {
            Ok(()) => {
                return Err(GateError::Violation(scratch.violation("a writer committed after it had been taken over")));
            }
            Err(error) if error.kind() == ErrorKind::Fenced => scratch.read_back()?,
            Err(error) => return Err(error.into()),
        }
    }
    Ok("in both modes, a writer was refused after a takeover and a trim".into())
}

fn commit(scratch: &mut ScratchLog<'_>, writer: &Writer) -> GateResult<()> {
    let payload = scratch.payload(false);
    let lsn = writer.append(&payload)?;
    writer.sync(lsn)?;
    scratch.acknowledge(lsn, payload)
}
