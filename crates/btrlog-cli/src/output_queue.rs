//! An output stream with a thread and a bounded queue of its own, so that a reader that stalls holds up nothing else.

use std::collections::VecDeque;
use std::fmt::Write;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ReadWriteFlags};

use crate::stop_signal;

/// Further messages are dropped and counted.
const MESSAGES_MAX: usize = 1024;
/// Further results wait. Consecutive numbers count as one.
const RESULTS_MAX: usize = 1 << 16;
const NUMBERS_PER_WRITE: usize = 4096;
/// How long a writer waits for a stream that has kept up so far. That keeps stdout and stderr in order.
const ORDER_TIMEOUT: Duration = Duration::from_millis(250);
/// How long results wait for their reader after a signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(1);
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub enum Chunk {
    Bytes(Vec<u8>),
    /// Each number gets a line of its own.
    Numbers(Range<u64>),
}

impl Chunk {
    pub fn write_with<E>(self, mut write: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        match self {
            Chunk::Bytes(bytes) => write(&bytes),
            Chunk::Numbers(all) => all
                .clone()
                .step_by(NUMBERS_PER_WRITE)
                .try_for_each(|from| write(lines((from..all.end).take(NUMBERS_PER_WRITE)).as_bytes())),
        }
    }
}

fn lines(numbers: impl Iterator<Item = u64>) -> String {
    let mut text = String::new();
    numbers.for_each(|number| _ = writeln!(text, "{number}"));
    text
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Chunk>,
    is_writing: bool,
    /// After a failure no result is written, since it would follow a gap.
    failure: Option<Errno>,
}

impl State {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !self.is_writing
    }

    fn outcome(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |errno| Err(errno.into()))
    }
}

pub struct OutputQueue {
    sink: Box<dyn AsFd + Send + Sync>,
    state: Mutex<State>,
    changed: Condvar,
    pub dropped: Arc<AtomicU64>,
}

impl OutputQueue {
    /// `notice` words a count of dropped messages for the reader.
    pub fn start(
        sink: impl AsFd + Send + Sync + 'static,
        notice: impl Fn(u64) -> String + Send + 'static,
    ) -> Arc<OutputQueue> {
        let queue = Arc::new(OutputQueue {
            sink: Box::new(sink),
            state: Mutex::default(),
            changed: Condvar::new(),
            dropped: Arc::default(),
        });
        let own = queue.clone();
        std::thread::spawn(move || own.run(notice));
        queue
    }

    /// Never waits, nor touches the stream, so a node's threads may call it. A full queue drops the message.
    pub fn queue_message(&self, message: Vec<u8>) {
        let mut state = self.lock();
        if state.waiting.len() < MESSAGES_MAX {
            state.waiting.push_back(Chunk::Bytes(message));
            self.changed.notify_all();
        } else {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Like `queue_message`, but a reader that keeps up has the message on return.
    pub fn send_message(&self, message: Vec<u8>) -> io::Result<()> {
        let state = self.lock();
        if state.is_idle() {
            return self.begin(state, Chunk::Bytes(message));
        }
        drop(state);
        self.queue_message(message);
        Ok(())
    }

    /// Drops nothing, and so waits if the queue is full.
    pub fn send_result(&self, chunk: Chunk) -> io::Result<()> {
        let mut state = self.wait_until(|state| state.waiting.len() < RESULTS_MAX)?;
        if state.is_idle() {
            return self.begin(state, chunk);
        }
        match (state.waiting.back_mut(), chunk) {
            (Some(Chunk::Numbers(last)), Chunk::Numbers(next)) if last.end == next.start => last.end = next.end,
            (_, chunk) => state.waiting.push_back(chunk),
        }
        Ok(())
    }

    /// Waits until all has been written. Soon after a signal, the reader counts as gone.
    pub fn wait_until_written(&self) -> io::Result<()> {
        self.wait_until(State::is_idle).map(drop)
    }

    /// Gives the reader until `deadline` to take what is queued, which an exit would lose.
    pub fn flush(&self, deadline: Instant) {
        let state = self.lock();
        let timeout = deadline.saturating_duration_since(Instant::now());
        let is_due = |state: &mut State| !state.is_idle() && state.failure != Some(Errno::PIPE);
        drop(self.changed.wait_timeout_while(state, timeout, is_due));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes a chunk to a stream that is idle, and so has nothing that must come first.
    fn begin(&self, mut state: MutexGuard<'_, State>, chunk: Chunk) -> io::Result<()> {
        let mut chunk = match chunk {
            Chunk::Numbers(few) if few.end - few.start <= NUMBERS_PER_WRITE as u64 => Chunk::Bytes(lines(few).into()),
            chunk => chunk,
        };
        if let Chunk::Bytes(bytes) = &mut chunk {
            // Where the kernel can do this, an acknowledgement waits for no other thread.
            let written = rustix::io::pwritev2(&self.sink, &[IoSlice::new(bytes)], u64::MAX, ReadWriteFlags::NOWAIT);
            bytes.drain(..written.unwrap_or(0));
            if bytes.is_empty() {
                return Ok(());
            }
        }
        state.waiting.push_back(chunk);
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, ORDER_TIMEOUT, |state| !state.is_idle());
        waited.unwrap_or_else(PoisonError::into_inner).0.outcome()
    }

    fn wait_until(&self, is_done: impl Fn(&State) -> bool) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.lock();
        let mut signalled_at = None;
        while state.failure.is_none() && !is_done(&state) {
            if stop_signal::received().is_some()
                && signalled_at.get_or_insert_with(Instant::now).elapsed() > SIGNAL_TIMEOUT
            {
                state.failure = Some(Errno::PIPE);
                break;
            }
            state = self.changed.wait_timeout(state, SIGNAL_CHECK_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        state.outcome().map(|()| state)
    }

    fn run(&self, notice: impl Fn(u64) -> String) {
        let mut reported = 0;
        loop {
            let waited = self.changed.wait_while(self.lock(), |state| state.waiting.is_empty());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let chunk = state.waiting.pop_front().filter(|it| state.failure.is_none() || matches!(it, Chunk::Bytes(_)));
            state.is_writing = true;
            drop(state);
            let write = |bytes: &[u8]| write_all(self.sink.as_fd(), bytes);
            let written = chunk.map_or(Ok(()), |chunk| chunk.write_with(write));
            let dropped = self.dropped.fetch_add(written.is_err().into(), Relaxed);
            if written.is_ok() && dropped > reported && write(notice(dropped - reported).as_bytes()).is_ok() {
                reported = dropped;
            }
            let mut state = self.lock();
            state.is_writing = false;
            state.failure = state.failure.or(written.err());
            self.changed.notify_all();
        }
    }
}

/// Takes none of the standard library's locks, which a stalled write would keep from other threads.
fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(sink, bytes) {
            Ok(0) => return Err(Errno::IO),
            Ok(written) => bytes = &bytes[written..],
            // Whoever shares the stream may have made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn numbers_wait_for_a_late_reader_in_no_space_and_arrive_in_order() {
        let (reader, writer) = io::pipe().unwrap();
        let queue = OutputQueue::start(writer, |_| unreachable!("nothing is dropped"));
        let numbers = || (1..300_000).filter(|number| number % 1000 != 0);
        numbers().for_each(|number| queue.send_result(Chunk::Numbers(number..number + 1)).unwrap());
        assert!(queue.lock().waiting.len() <= 300);
        let mut read = BufReader::new(reader).lines().map(|line| line.unwrap().parse::<u64>().unwrap());
        assert!(numbers().all(|number| read.next() == Some(number)));
        queue.wait_until_written().unwrap();
    }
}
