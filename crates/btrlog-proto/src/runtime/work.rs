//! Work for the processor that would hold up commits, such as compressing a segment. The store's threads do it.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, ready};

use super::{Call, Context};
use crate::Result;
use crate::store::{Job, Request, Response};

/// Work on this many bytes takes less time than handing it to another thread.
const INLINE_SIZE_MAX: usize = 4 << 10;

/// Dropping it abandons the work, unless that has begun.
#[derive(Debug)]
pub(crate) struct Work<T> {
    result: Arc<Mutex<Option<T>>>,
    call: Option<Call>,
}

impl Context<'_> {
    /// `size` is the number of bytes that `work` goes through.
    pub(crate) fn start_work<T: Send + 'static>(
        &mut self,
        size: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Work<T> {
        if size <= INLINE_SIZE_MAX {
            return Work { result: Arc::new(Mutex::new(Some(work()))), call: None };
        }
        let result = Arc::<Mutex<Option<T>>>::default();
        let wanted = Arc::downgrade(&result);
        let job = Job::new(move || {
            if let Some(result) = wanted.upgrade() {
                let done = work();
                *result.lock().unwrap_or_else(PoisonError::into_inner) = Some(done);
            }
        });
        Work { result, call: Some(self.issue(Request::Compute(job)).awaiting(size as u64)) }
    }

    /// It is ready once.
    pub(crate) fn poll_work<T>(&mut self, work: &mut Work<T>) -> Poll<Result<T>> {
        if let Some(call) = &mut work.call {
            ready!(self.poll_call(call))?;
        }
        let result = work.result.lock().unwrap_or_else(PoisonError::into_inner).take();
        Poll::Ready(result.ok_or_else(|| Response::Computed.unexpected()))
    }
}
