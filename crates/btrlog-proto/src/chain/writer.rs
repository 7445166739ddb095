//! A writer on a `chain` log. It gives out LSNs before they commit, so each of its batches expects its LSN, and the
//! writer is finished as soon as anybody else appends.

use super::{Appender, Condition, Promise};
use crate::epoch::{Tail, fenced_by_deletion};
use crate::format::keys::LogRef;
use crate::runtime::{Context, Task};
use crate::{ErrorKind, Lsn, Result};

const LINK_SIZE_MAX: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Chaining {
    pub appender: Appender,
    /// The batch that is being committed, with its last record.
    batch: Option<(Promise, Lsn)>,
}

impl Chaining {
    pub fn new(log: LogRef) -> Chaining {
        Chaining { appender: Appender::new(log), batch: None }
    }

    /// An error ends the writer.
    pub fn poll(&mut self, cx: &mut Context<'_>, tail: &mut Tail) -> Result<()> {
        self.appender.step(cx);
        loop {
            let first = tail.commit + 1;
            if let Some((promise, last)) = &self.batch {
                let Some(outcome) = promise.outcome() else { return Ok(()) };
                outcome.map_err(|error| {
                    let cause = match error.kind {
                        ErrorKind::Conflict => "another process appended",
                        ErrorKind::Fenced => "the log was taken over",
                        ErrorKind::NotFound => return fenced_by_deletion(),
                        // Only an LSN that was trimmed leaves the outcome open for good.
                        _ => return error.within("this writer has ended").with_kind(ErrorKind::Fenced),
                    };
                    ErrorKind::Fenced.because(format!(
                        "this writer was fenced, because {cause}, and its records from LSN {first} on are not in the \
                         log; open it again to go on"
                    ))
                })?;
                tail.commit_through(*last);
                tail.floor = *last;
                tail.shrink(cx.pool, cx.settings.tail_size);
                self.batch = None;
            } else if tail.has_pending() && cx.sleep_until(tail.due_at(first)).is_ready() {
                let lsns = tail.batches_from(first, LINK_SIZE_MAX);
                let records = (lsns.start.0..lsns.end.0).filter_map(|lsn| tail.records.record(Lsn(lsn)));
                let condition = Condition { lsn: Some(first), epoch: Some(tail.stamp.epoch) };
                let size = records.clone().map(|record| record.encoded().len()).sum();
                let promise = self.appender.enqueue(cx, records.map(|it| (it.content(), it.marks())), size, condition);
                self.batch = Some((promise.expect("an empty queue has room"), lsns.end - 1));
            } else {
                return Ok(());
            }
        }
    }
}
