//! Visiting a log's shards, several at a time.

use std::collections::VecDeque;
use std::thread;

use btrlog::ErrorKind;
use btrlog::blocking::Log;

use crate::failure::{Result, failed};
use crate::output;

/// Each visit may hold a few segments in memory.
const VISITS_MAX: usize = 16;

/// Runs `work` on each shard, or on the log itself if it has none, and `report` on the results in the shards' order.
/// Returns the first failure.
pub fn visit<T: Send>(
    log: &Log,
    work: impl Fn(&Log) -> Result<T> + Sync,
    mut report: impl FnMut(&Log, T) -> Result<()>,
) -> Result<()> {
    let on_shard = |index| {
        let shard = log.shard(index)?;
        work(&shard).map(|output| (shard, output))
    };
    in_order(log.shards(), on_shard, |(shard, output)| report(&shard, output))
}

/// After a failure it starts no more, but still reports those that have begun, since they may have changed something.
pub fn in_order<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
    mut report: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let work = &work;
    let mut waiting = 0..count;
    let mut first = Ok(());
    thread::scope(|scope| {
        let mut running = VecDeque::new();
        loop {
            for index in waiting.by_ref().take(VISITS_MAX - running.len()) {
                running.push_back(thread::Builder::new().spawn_scoped(scope, move || work(index)));
            }
            let Some(next) = running.pop_front() else { return first };
            let joined = next.map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            let done = joined.map_err(failed("a thread cannot start")).and_then(|output| report(output?));
            let Err(failure) = done else { continue };
            // Damage in one shard says nothing about the next.
            if !failure.is(ErrorKind::Corrupt) {
                waiting = 0..0;
            }
            match &first {
                Ok(()) => first = Err(failure),
                Err(_) => output::note(format!("error: {}", failure.message)),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::failure::Failure;

    #[test]
    fn visits_overlap_and_are_reported_in_order() {
        let (all_at_once, mut seen) = (Barrier::new(VISITS_MAX), Vec::new());
        let work = |index| {
            all_at_once.wait();
            Ok(index)
        };
        let report = |index| {
            seen.push(index);
            Ok(())
        };
        in_order(3 * VISITS_MAX, work, report).unwrap();
        assert!(seen.into_iter().eq(0..3 * VISITS_MAX));
    }

    #[test]
    fn an_outage_starts_no_more_visits_and_hides_none_that_began() {
        for (kind, end) in [(ErrorKind::Unavailable, VISITS_MAX), (ErrorKind::Corrupt, 100)] {
            let mut seen = Vec::new();
            let report = |index| {
                seen.push(index);
                Ok(())
            };
            let work = |index| if index == 0 { Err(Failure::new(kind, "")) } else { Ok(index) };
            assert!(in_order(100, work, report).unwrap_err().is(kind));
            assert!(seen.into_iter().eq(1..end));
        }
    }
}
