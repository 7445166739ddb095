//! Finding the closed logs that the store can answer for without a node.

use std::task::{Poll, ready};

use super::Tidy;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{Manifest, Standing};
use crate::runtime::{Call, Context, Machine};
use crate::{Epoch, LogId, Lsn, Nonce, Result};

const RUNNING_MAX: usize = 32;

/// A log's last epoch on a node, and that epoch's commit point.
#[derive(Debug)]
pub(crate) struct Closed {
    pub log: LogRef,
    pub epoch: Epoch,
    pub nonce: Nonce,
    pub commit: Lsn,
}

#[derive(Debug)]
struct Look {
    closed: Closed,
    call: Option<Call>,
    tidy: Option<Box<Tidy>>,
    has_tidied: bool,
}

impl Look {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let Closed { log, epoch, nonce, commit } = &self.closed;
        loop {
            if let Some(tidy) = &mut self.tidy {
                ready!(tidy.poll(cx))?;
                self.tidy = None;
                self.has_tidied = true;
            }
            let Some(loaded) = ready!(cx.load::<Manifest>(&mut self.call, &keys::manifest(&log.name)))? else {
                return Poll::Ready(Ok(false));
            };
            let manifest = loaded.document;
            if manifest.deleted || manifest.log_id != log.id {
                return Poll::Ready(Ok(true));
            }
            // Beside an older manifest, a tail would pass for an orphan. A segment gives that manifest away.
            let has_tails = manifest.tails().next().is_some();
            if !has_tails || self.has_tidied {
                return Poll::Ready(Ok(!has_tails && manifest.standing(*epoch, *nonce, *commit) == Standing::Closed));
            }
            self.tidy = Some(Box::new(Tidy::routine(log.name.clone())));
        }
    }
}

/// Returns those whose epoch the manifest still shows as closed, with all records in segments.
#[derive(Debug)]
pub(crate) struct FindSettled {
    waiting: Vec<Closed>,
    running: Vec<Look>,
    settled: Vec<LogId>,
}

impl FindSettled {
    pub fn new(logs: Vec<Closed>) -> FindSettled {
        FindSettled { waiting: logs, running: Vec::new(), settled: Vec::new() }
    }
}

impl Machine for FindSettled {
    type Output = Vec<LogId>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<LogId>>> {
        let mut index = 0;
        loop {
            if self.running.len() < RUNNING_MAX {
                self.running.extend(self.waiting.pop().map(|closed| Look {
                    closed,
                    call: None,
                    tidy: None,
                    has_tidied: false,
                }));
            }
            let Some(look) = self.running.get_mut(index) else { break };
            let Poll::Ready(outcome) = look.poll(cx) else {
                index += 1;
                continue;
            };
            let look = self.running.swap_remove(index);
            self.settled.extend(Some(look.closed.log.id).filter(|_| outcome == Ok(true)));
        }
        if self.running.is_empty() { Poll::Ready(Ok(std::mem::take(&mut self.settled))) } else { Poll::Pending }
    }
}
