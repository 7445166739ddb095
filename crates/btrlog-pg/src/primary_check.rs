//! Whether a primary is healthy: its bridge streams from it. A restore stops no such primary unasked.

use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Lsn};

use crate::Result;
use crate::archive::{Archive, Probe};

/// A bridge that has not answered by then is taken for dead. This leaves a second for the store.
const PATIENCE: Duration = Probe::PERIOD.saturating_add(Probe::SERVER_PATIENCE).saturating_add(SECOND);
const SECOND: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// A question to the log's bridge.
pub struct PrimaryCheck<'a> {
    archive: &'a Archive,
    epoch: u64,
    /// `None` if the log has no writer to ask.
    question: Option<u64>,
    asked_at: Instant,
}

/// The log was found to have no bridge with a live server.
pub struct NoPrimary<'a> {
    check: PrimaryCheck<'a>,
    committed: Lsn,
}

impl<'a> PrimaryCheck<'a> {
    pub fn begin(archive: &'a Archive) -> Result<PrimaryCheck<'a>> {
        let info = archive.log.info()?;
        let question = info.open.then(|| archive.ask_for_bridge()).transpose()?;
        Ok(PrimaryCheck { archive, epoch: info.epoch, question, asked_at: Instant::now() })
    }

    pub fn finds_bridge(archive: &Archive) -> Result<bool> {
        PrimaryCheck::begin(archive)?.is_streaming()
    }

    pub fn conclude(self) -> Result<NoPrimary<'a>> {
        if self.is_streaming()? {
            let problem = "its bridge is streaming from a live server, which a restore would stop. For a trial, add \
                           --copy. Only to replace that server, add --take-over";
            return Err(self.archive.refuse(ErrorKind::Conflict, problem));
        }
        Ok(NoPrimary { committed: self.archive.log.info()?.committed_lsn, check: self })
    }

    fn is_streaming(&self) -> Result<bool> {
        let Some(question) = self.question else { return Ok(false) };
        let committed = || self.archive.log.info().map(|info| info.committed_lsn);
        // By then the nodes have settled the end that a dead bridge has left.
        let (mut halfway, mut last_look) = (None, self.asked_at + PATIENCE);
        loop {
            let now = Instant::now();
            if let Some(answer) = self.archive.probe()?.answer_to(question) {
                return Ok(answer);
            }
            match halfway {
                None if now > self.asked_at + PATIENCE / 2 => {
                    halfway = Some(committed()?);
                    last_look = last_look.max(now + SECOND);
                }
                // A bridge that is cut off from the store still commits.
                Some(before) if now > last_look => return Ok(committed()? > before),
                _ => std::thread::sleep(POLL_PERIOD),
            }
        }
    }
}

impl NoPrimary<'_> {
    /// The server or its bridge may have come back during the download. So this asks again, unless nothing
    /// has happened to the log since.
    pub fn confirm(self) -> Result<()> {
        let PrimaryCheck { archive, epoch, question, .. } = self.check;
        let has_answered = |question| archive.probe().map(|probe| probe.answer_to(question).is_some());
        let info = archive.log.info()?;
        if info.epoch != epoch
            || info.committed_lsn > self.committed
            || question.map(has_answered).transpose()? == Some(true)
        {
            PrimaryCheck::begin(archive)?.conclude()?;
        }
        Ok(())
    }
}
