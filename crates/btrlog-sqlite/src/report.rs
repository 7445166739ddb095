//! Telling the user what has gone wrong. A VFS can return only a number.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::{Error, code};
use crate::sqlite;

/// A thread does not print the same message again within this time.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);

thread_local! {
    static LAST: RefCell<Option<(String, Instant)>> = const { RefCell::new(None) };
}

/// The cause of this thread's last failure in the extension, and the next step.
///
/// SQLite's own message is only "unable to open database file" or "disk I/O error".
pub fn last_error() -> Option<String> {
    LAST.with_borrow(|last| last.as_ref().map(|it| it.0.clone()))
}

/// Returns the code for SQLite.
pub fn report(path: &Path, error: &Error) -> c_int {
    let (message, code) = (format!("{}: {error}", path.display()), error.code.unwrap_or(code::IOERR));
    sqlite::log(code, &message);
    // A connection may be closed by the destructor of another of the thread's variables.
    let _ = LAST.try_with(|last| {
        if last.borrow().as_ref().is_none_or(|(earlier, at)| *earlier != message || at.elapsed() > REPEAT_INTERVAL) {
            let _ = writeln!(std::io::stderr(), "btrlog: {}", message.replace(char::is_control, "?"));
            last.replace(Some((message, Instant::now())));
        }
    });
    code
}
