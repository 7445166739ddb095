//! Reading on a thread, with a timeout, and ending that from another.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use crate::{ErrorKind, Record, Result};

/// See [`crate::Scan`]. After [`Unavailable`](ErrorKind::Unavailable), the next item is another try at the same record.
/// Any other error is the last item.
#[derive(Debug)]
pub struct Scan {
    scan: crate::Scan,
    canceller: Canceller,
    has_failed: bool,
}

/// Ends a [`Scan`] from any thread.
///
/// ```
/// # let cluster = btrlog::testing::Cluster::with_nodes(0)?;
/// # let log = btrlog::blocking::Client::connect(cluster.store())?.create("accounts", Default::default())?;
/// let follower = log.follow(..);
/// let canceller = follower.canceller();
/// let thread = std::thread::spawn(move || follower.count());
/// canceller.cancel();
/// assert_eq!(thread.join().unwrap(), 0);
/// # Ok::<(), btrlog::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Canceller(Arc<Signal>);

#[derive(Debug, Default)]
struct Signal {
    is_cancelled: AtomicBool,
    waiter: Mutex<Option<Waker>>,
}

impl Canceller {
    /// From now on the scan returns `None`, also from a call that is waiting.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Ordering::SeqCst);
        let waiter = self.0.waiter.lock().unwrap_or_else(PoisonError::into_inner).take();
        waiter.into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Ordering::SeqCst)
    }
}

impl Scan {
    pub(super) fn new(scan: crate::Scan) -> Scan {
        Scan { scan, canceller: Canceller(Arc::default()), has_failed: false }
    }

    /// See [`crate::Scan::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.scan.is_ready()
    }

    /// See [`crate::Scan::is_complete`]. A scan that has failed for good, or has been cancelled, is not.
    pub fn is_complete(&self) -> bool {
        !self.is_over() && self.scan.is_complete()
    }

    /// A handle with which another thread can end this scan.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Like [`next`](Iterator::next), but [`Pending`](Poll::Pending) if that would wait longer than `timeout`. The scan
    /// goes on fetching meanwhile, and the next call takes up where this one left off.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Option<Result<Record>>> {
        self.next_within(Some(timeout))
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.has_failed || self.canceller.is_cancelled()
    }

    #[inline]
    fn next_within(&mut self, timeout: Option<Duration>) -> Poll<Option<Result<Record>>> {
        if self.is_over() {
            return Poll::Ready(None);
        }
        if !self.scan.check_fetched() {
            match ready!(self.fetch(timeout)) {
                Ok(true) => {}
                Ok(false) => return Poll::Ready(None),
                Err(error) => return Poll::Ready(Some(Err(error))),
            }
        }
        Poll::Ready(Some(Ok(self.scan.take_fetched())))
    }

    /// Waits until the next record is here. Returns false at the end, or once the scan is cancelled.
    fn fetch(&mut self, timeout: Option<Duration>) -> Poll<Result<bool>> {
        let connection = self.scan.log().connection.clone();
        let canceller = &self.canceller;
        let mut next = pin!(self.scan.fetch());
        let next = poll_fn(|cx| {
            *canceller.0.waiter.lock().unwrap_or_else(PoisonError::into_inner) = Some(cx.waker().clone());
            if canceller.is_cancelled() { Poll::Ready(Ok(false)) } else { next.as_mut().poll(cx) }
        });
        let Some(outcome) = connection.serve_for(next, timeout.unwrap_or(Duration::MAX)) else { return Poll::Pending };
        self.has_failed = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable);
        Poll::Ready(outcome)
    }
}

impl Iterator for Scan {
    type Item = Result<Record>;

    #[inline]
    fn next(&mut self) -> Option<Result<Record>> {
        match self.next_within(None) {
            Poll::Ready(item) => item,
            Poll::Pending => unreachable!("there is no timeout"),
        }
    }
}
