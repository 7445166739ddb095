//! Applications that append to a `chain` log without being its writer.

use std::collections::BTreeMap;

use btrlog_proto::chain::{Appender, Condition, Promise};
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::runtime::Handle;
use btrlog_proto::{LogId, Lsn, Result};

use crate::checker::Value;
use crate::{Process, World};
use btrlog_proto::format::content::Content;
use btrlog_proto::format::record::Marks;

/// Enough random bytes to tell a record from every other.
const RECORD_SIZE_MIN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubmissionId(usize);

#[derive(Debug)]
struct Submission {
    process: Process,
    values: Vec<Value>,
    /// Until it is answered or withdrawn.
    promise: Option<Promise>,
    outcome: Option<Result<Lsn>>,
}

#[derive(Debug, Default)]
pub(crate) struct Submissions {
    appenders: BTreeMap<(Process, LogId), Handle<Appender>>,
    all: Vec<Submission>,
}

impl World {
    /// Submits records of these sizes as one append. `None` if the process's window is full.
    pub fn submit(
        &mut self,
        process: Process,
        log: &LogRef,
        sizes: &[usize],
        lsn: Option<Lsn>,
    ) -> Option<SubmissionId> {
        let now = self.now;
        let id = SubmissionId(self.submissions.all.len());
        self.note(|| format!("{process:?} submits {id:?} to {}, expecting {lsn:?}", log.id));
        let payloads: Vec<_> = sizes.iter().map(|&size| self.payload(size.max(RECORD_SIZE_MIN))).collect();
        let contents = payloads.iter().map(|payload| Content::of(payload));
        let known = self.submissions.appenders.remove(&(process, log.id));
        let client = self.alive(process);
        let handle = known.unwrap_or_else(|| client.start(now, Appender::new(log.clone())));
        let promise = client
            .with(now, &handle, |appender, cx| appender.submit(cx, contents.clone(), Condition { lsn, epoch: None }));
        self.submissions.appenders.insert((process, log.id), handle);
        let promise = promise.expect("the records are within the limits");
        let is_taken = promise.is_some();
        if is_taken {
            let values: Vec<_> = Marks::of_batch(contents).map(|(content, marks)| Value::of(content, marks)).collect();
            self.checker.submitted(&values, lsn);
            self.submissions.all.push(Submission { process, values, promise, outcome: None });
        }
        self.pump(process);
        is_taken.then_some(id)
    }

    /// The LSN of its first record, once that is known.
    pub fn outcome(&self, id: SubmissionId) -> Option<Result<Lsn>> {
        self.submissions.all[id.0].outcome.clone()
    }

    /// Its caller stops waiting.
    pub fn withdraw(&mut self, id: SubmissionId) {
        self.submissions.all[id.0].promise = None;
    }

    pub fn has_pending_submissions(&self) -> bool {
        self.submissions.all.iter().any(|it| it.promise.is_some() && self.is_alive(it.process))
    }

    pub(crate) fn observe_submissions(&mut self, process: Process) {
        let mut all = std::mem::take(&mut self.submissions.all);
        for submission in all.iter_mut().filter(|it| it.process == process) {
            let Some(outcome) = submission.promise.as_ref().and_then(Promise::outcome) else { continue };
            self.checker.answered(&submission.values, &outcome);
            match &outcome {
                Ok(_) => self.stats.submitted += submission.values.len() as u64,
                Err(error) => self.judge(error),
            }
            submission.promise = None;
            submission.outcome = Some(outcome);
        }
        self.submissions.all = all;
    }
}
