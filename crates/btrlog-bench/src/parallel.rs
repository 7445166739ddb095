//! Thread pools for jobs that wait for a store or a disk, and so need more threads than there are cores.

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

fn pool(threads: usize) -> Result<ThreadPool> {
    // Zero would ask for a thread on each core.
    let pool = ThreadPoolBuilder::new().num_threads(threads.max(1)).build();
    pool.map_err(|error| Error::other(format!("a thread cannot be started: {error}")))
}

/// Collects what `job` gives for each index below `count`, with up to `width` at once. A failure skips the rest.
pub fn map<T: Send, C: FromParallelIterator<T> + Send>(
    count: usize,
    width: usize,
    job: impl Fn(usize) -> Result<T> + Sync,
) -> Result<C> {
    pool(width.min(count))?.install(|| (0..count).into_par_iter().with_max_len(1).map(&job).collect())
}

pub fn for_each(count: usize, width: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    map(count, width, job)
}

/// Runs `job` once on each of `count` threads. Unlike those of [`map`], the jobs are sure to run at the same time.
pub fn on_threads(count: usize, job: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    pool(count)?.broadcast(|thread| job(thread.index())).into_iter().collect()
}
