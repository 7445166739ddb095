//! The same job for many items, on a bounded number of threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

/// Calls `job` for each index below `count`. After a failure, no further job starts.
pub fn for_each(count: usize, width: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices
            .take_while(|&index| index < count)
            .try_for_each(&job)
            .inspect_err(|_| next.store(count, Ordering::Relaxed))
    };
    std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work);
        let threads: Vec<_> = (0..width.min(count)).map(spawn).collect();
        threads.into_iter().try_for_each(|thread| {
            let thread = thread.map_err(|error| Error::other(format!("a thread cannot be started: {error}")))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_is_visited_once_unless_a_job_fails() {
        let visits: Vec<_> = (0..100).map(|_| AtomicUsize::new(0)).collect();
        let visit = |index: usize| {
            visits[index].fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        for_each(100, 7, visit).unwrap();
        assert!(visits.iter().all(|count| count.load(Ordering::Relaxed) == 1));
        let failed = for_each(100, 1, |index| if index == 3 { Err(Error::other("third")) } else { visit(index) });
        assert_eq!(failed.unwrap_err().message, "third");
        assert_eq!(visits.iter().filter(|count| count.load(Ordering::Relaxed) == 2).count(), 3);
    }
}
