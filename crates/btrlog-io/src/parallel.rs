//! Overlapping the uploads or downloads of a snapshot's objects.

use std::collections::VecDeque;
use std::io;
use std::thread::{self, ScopedJoinHandle};

const RUNNING_MAX: usize = 4;

/// Runs `work` on a few inputs at once, each on a thread, and hands the results to `finish` in the inputs' order. It
/// takes an input only shortly before its turn, so memory stays bounded, and it stops at the first error.
pub fn in_parallel<I: Send, O: Send, E: Send>(
    inputs: impl Iterator<Item = Result<I, E>>,
    work: impl Fn(I) -> Result<O, E> + Sync,
    finish: impl FnMut(O) -> Result<(), E>,
    no_thread: fn(io::Error) -> E,
) -> Result<(), E> {
    in_parallel_up_to(RUNNING_MAX, inputs, work, finish, no_thread)
}

/// Like [`in_parallel`], on `running_max` inputs at once. That must not be 0.
pub fn in_parallel_up_to<I: Send, O: Send, E: Send>(
    running_max: usize,
    inputs: impl Iterator<Item = Result<I, E>>,
    work: impl Fn(I) -> Result<O, E> + Sync,
    mut finish: impl FnMut(O) -> Result<(), E>,
    no_thread: fn(io::Error) -> E,
) -> Result<(), E> {
    fn join<O>(running: ScopedJoinHandle<'_, O>) -> O {
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
    let work = &work;
    thread::scope(|scope| {
        let mut running = VecDeque::new();
        for input in inputs {
            if running.len() == running_max {
                finish(join(running.pop_front().expect("it is full"))?)?;
            }
            let input = input?;
            running.push_back(thread::Builder::new().spawn_scoped(scope, move || work(input)).map_err(no_thread)?);
        }
        running.into_iter().try_for_each(|running| finish(join(running)?))
    })
}
