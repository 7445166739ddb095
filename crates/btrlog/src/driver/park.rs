//! How a blocking caller waits for long. It leaves the socket to others, whose commits would otherwise go through it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// `None` if the future is still pending after `timeout`. It can then be waited for again.
pub(crate) fn park_on<T>(mut future: Pin<&mut impl Future<Output = T>>, timeout: Duration) -> Option<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let began_at = Instant::now();
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(began_at.elapsed())?);
    }
}
