//! Making sure that a restore stops no healthy primary.

use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Lsn};

use crate::Result;
use crate::archive::{Archive, RollCall};

/// A bridge that has not answered by then is taken for dead. This leaves a second for the store.
const PATIENCE: Duration = RollCall::PERIOD.saturating_add(RollCall::SERVER_PATIENCE).saturating_add(SECOND);
const SECOND: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// A question to the log's bridge.
pub struct Inquiry<'a> {
    archive: &'a Archive,
    epoch: u64,
    /// `None` if the log has no writer to ask.
    question: Option<u64>,
    asked_at: Instant,
}

/// The log was found to have no bridge with a live server.
pub struct Vacancy<'a> {
    inquiry: Inquiry<'a>,
    committed: Lsn,
}

impl<'a> Inquiry<'a> {
    pub fn begin(archive: &'a Archive) -> Result<Inquiry<'a>> {
        let info = archive.log.info()?;
        let question = info.open.then(|| archive.ask_for_bridge()).transpose()?;
        Ok(Inquiry { archive, epoch: info.epoch, question, asked_at: Instant::now() })
    }

    pub fn conclude(self) -> Result<Vacancy<'a>> {
        if self.question.map(|question| self.is_streaming(question)).transpose()? == Some(true) {
            let problem = "its bridge is streaming from a live server, which a restore would stop. For a trial, add \
                           --copy. Only to replace that server, add --take-over";
            return Err(self.archive.refuse(ErrorKind::Conflict, problem));
        }
        Ok(Vacancy { committed: self.archive.log.info()?.committed_lsn, inquiry: self })
    }

    fn is_streaming(&self, question: u64) -> Result<bool> {
        let committed = || self.archive.log.info().map(|info| info.committed_lsn);
        // By then the nodes have settled the end that a dead bridge has left.
        let (mut halfway, mut last_look) = (None, self.asked_at + PATIENCE);
        loop {
            let now = Instant::now();
            if let Some(answer) = self.archive.roll_call()?.answer_to(question) {
                return Ok(answer);
            }
            match halfway {
                None if now > self.asked_at + PATIENCE / 2 => {
                    (halfway, last_look) = (Some(committed()?), last_look.max(now + SECOND));
                }
                // A bridge that is cut off from the store still commits.
                Some(before) if now > last_look => return Ok(committed()? > before),
                _ => std::thread::sleep(POLL_PERIOD),
            }
        }
    }
}

impl Vacancy<'_> {
    /// The server or its bridge may have come back during the download. Only a log that has not stirred is not asked again.
    pub fn confirm(self) -> Result<()> {
        let Inquiry { archive, epoch, question, .. } = self.inquiry;
        let has_answered = |question| archive.roll_call().map(|call| call.answer_to(question).is_some());
        let info = archive.log.info()?;
        if info.epoch != epoch
            || info.committed_lsn > self.committed
            || question.map(has_answered).transpose()? == Some(true)
        {
            Inquiry::begin(archive)?.conclude()?;
        }
        Ok(())
    }
}
