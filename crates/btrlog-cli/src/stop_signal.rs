//! Which signal has asked the process to stop. `signals` records it here, below the output that has to give way to it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

/// The signal's number, or zero while none has been caught.
pub static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn received() -> Option<i32> {
    Some(RECEIVED.load(SeqCst) as i32).filter(|signal| *signal != 0)
}
