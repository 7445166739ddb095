//! `append` to a `chain` log, beside any number of other processes. One thread reads stdin, and the main one commits
//! whatever has gathered during the last commit.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use btrlog::Lsn;
use btrlog::blocking::Log;
use btrlog::internal::LogExt;

use super::Append;
use super::input::Input;
use crate::failure::{Failure, Result};
use crate::formats::Batches;
use crate::input_progress::InputProgress;
use crate::options::Global;
use crate::{output, signals};

/// Reading pauses while this much has gathered.
const GATHERED_SIZE_MAX: usize = 8 << 20;
/// A large batch waits for the next commit rather than take one past this, since each is in memory several times.
const COMMIT_SIZE_MAX: usize = 10 << 20;
/// What a record takes in memory, beyond what the limit of a batch counts.
const PLACE_SIZE: usize = 32;

#[derive(Default)]
struct Gathered {
    /// Their memory serves for every second commit.
    records: Batches,
    /// The input has paused, or there is no room for more.
    is_ready: bool,
    end: Option<Result<()>>,
}

impl Gathered {
    fn has_room_for(&self, batch: &Batches) -> bool {
        let size = self.records.size() + PLACE_SIZE * self.records.count() as usize;
        size == 0 || (size < GATHERED_SIZE_MAX && size + batch.size() <= COMMIT_SIZE_MAX)
    }
}

struct Inbox {
    gathered: Mutex<Gathered>,
    changed: Condvar,
    input: InputProgress,
}

impl Inbox {
    fn when(&self, is_wanted: impl Fn(&Gathered) -> bool) -> MutexGuard<'_, Gathered> {
        let gathered = self.gathered.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed.wait_while(gathered, |gathered| !is_wanted(gathered)).unwrap_or_else(PoisonError::into_inner)
    }

    fn offer(&self) {
        let mut gathered = self.when(|_| true);
        gathered.is_ready = gathered.records.count() > 0;
        self.changed.notify_all();
    }

    fn end(&self, outcome: Result<()>) {
        self.input.stop();
        self.when(|_| true).end.get_or_insert(outcome);
        self.changed.notify_all();
    }

    /// Replaces `records` with those that have gathered. Returns how the input has ended, if these are its last.
    fn take(&self, records: &mut Batches) -> Option<Result<()>> {
        records.clear();
        let mut gathered = self.when(|gathered| gathered.is_ready || gathered.end.is_some());
        std::mem::swap(records, &mut gathered.records);
        gathered.is_ready = false;
        self.changed.notify_all();
        gathered.end.take()
    }
}

/// Stdin, which offers the records so far before each read, since that may block.
impl Read for &Inbox {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.offer();
        io::stdin().read(buffer)
    }
}

fn feed(inbox: &Inbox, input: Input) -> Result<()> {
    input.feed(inbox, &inbox.input, |batch| {
        let mut gathered = inbox.when(|_| true);
        if !gathered.has_room_for(batch) {
            drop(gathered);
            inbox.offer();
            gathered = inbox.when(|gathered| gathered.has_room_for(batch));
        }
        gathered.records.extend(batch);
        Ok(())
    })
}

fn commit(log: &Log, expected: Option<Lsn>, batches: &Batches) -> btrlog::Result<Range<Lsn>> {
    let first = batches.with_records(|records| log.append_batches(expected, records, |at| batches.ends_batch(at)))?;
    Ok(first..first + batches.count())
}

impl Append {
    pub(super) fn run_on_chain(&self, global: &Global, log: &Log, input: Input) -> Result<()> {
        let inbox =
            Arc::new(Inbox { gathered: Mutex::default(), changed: Condvar::new(), input: InputProgress::new()? });
        let for_signal = inbox.clone();
        let for_output = inbox.clone();
        let for_input = inbox.clone();
        signals::on_stop(move || for_signal.end(Ok(())))?;
        if self.acks {
            output::when_closed(move || for_output.end(Ok(())));
        }
        std::thread::spawn(move || for_input.end(feed(&for_input, input)));

        let (mut span, mut count) = (1..1, 0);
        let outcome = self.commit_all(log, &inbox, |lsns| {
            span = if count == 0 { lsns.start } else { span.start }..lsns.end;
            count += lsns.end - lsns.start;
        });
        let outcome = if count > 0 { outcome.map_err(Failure::after_commits) } else { outcome };
        if count == 0 && outcome.is_ok() {
            let next = log.info()?.committed_lsn + 1;
            span = next..next;
        }
        let printed = if count > 0 || outcome.is_ok() { self.summarise(global, log, span, count) } else { Ok(()) };
        if outcome.is_ok() {
            log.finish_housekeeping();
        }
        outcome.and(printed).and_then(|()| inbox.input.conclude(count))
    }

    fn commit_all(&self, log: &Log, inbox: &Inbox, mut committed: impl FnMut(Range<Lsn>)) -> Result<()> {
        let mut expected = self.expect_lsn;
        let mut taken = Batches::default();
        loop {
            let end = inbox.take(&mut taken);
            if taken.count() > 0 {
                let lsns = commit(log, expected, &taken)?;
                expected = expected.and(Some(lsns.end));
                committed(lsns.clone());
                if self.acks && !output::acknowledge(lsns)? {
                    return Ok(());
                }
            }
            if let Some(outcome) = end {
                return outcome;
            }
        }
    }
}
