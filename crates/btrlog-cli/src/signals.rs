//! Ctrl-C, SIGTERM and SIGXFSZ.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::failure::{Result, failed};
use crate::output;
use crate::stop_signal::{RECEIVED, received};

const STOP_SIGNALS: [i32; 2] = [SIGINT, SIGTERM];
/// `timeout` and some supervisors signal both a process and its group. That is one request, not two.
const ECHO_TIME: Duration = Duration::from_secs(1);

/// Calls `action` on another thread at the first signal. A later one ends the process at once.
pub fn on_stop(action: impl FnOnce() + Send + 'static) -> Result<()> {
    let uncaught = failed("signals cannot be caught");
    output::guard();
    let mut signals = Signals::new(STOP_SIGNALS).map_err(&uncaught)?;
    for signal in STOP_SIGNALS {
        signal_hook::flag::register_usize(signal, RECEIVED.clone(), signal as usize).map_err(&uncaught)?;
    }
    std::thread::spawn(move || {
        let mut signals = signals.forever();
        // One that an earlier call has caught counts for this one too.
        RECEIVED.store(received().or_else(|| signals.next()).unwrap_or(SIGTERM) as usize, SeqCst);
        let first_at = Instant::now();
        std::thread::spawn(action);
        if let Some(signal) = signals.find(|_| first_at.elapsed() > ECHO_TIME) {
            die(signal);
        }
    });
    Ok(())
}

/// Ends the process as `signal` would have if it had not been caught. Only then does a shell stop its script too.
pub fn end_by(signal: i32) -> ! {
    output::flush();
    die(signal)
}

fn die(signal: i32) -> ! {
    // A container's first process is immune to its own signals.
    if std::process::id() != 1 {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(128 + signal)
}

/// Makes a write beyond `ulimit -f` fail with an error that can be reported, instead of killing the process.
pub fn survive_file_size_limit() -> Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop).map_err(failed("signals cannot be caught"))
}

/// A flag that the signal's handler sets, so with no wait for a thread.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let late = flag.clone();
    // It covers a signal that comes before the handlers below are in place.
    on_stop(move || late.store(true, SeqCst))?;
    for signal in STOP_SIGNALS {
        signal_hook::flag::register(signal, flag.clone()).map_err(failed("signals cannot be caught"))?;
    }
    Ok(flag)
}
