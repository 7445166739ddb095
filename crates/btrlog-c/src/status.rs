//! Turning errors and panics into a status and a text.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use btrlog::ErrorKind;

/// One of the codes below, which are also the exit codes of the `btrlog` command. Treat any other as BTRLOG_ERROR.
pub type Status = c_int;

/// Done.
pub const BTRLOG_OK: Status = 0;
/// Any other failure: report it.
pub const BTRLOG_ERROR: Status = 1;
/// Correct the argument or option. Nothing has happened.
pub const BTRLOG_INVALID: Status = 2;
/// The log or the record does not exist.
pub const BTRLOG_NOT_FOUND: Status = 3;
/// The log exists already, has a writer, or is past the epoch that was given.
pub const BTRLOG_CONFLICT: Status = 4;
/// Another writer has taken over, or this one has closed without the record: stop writing.
pub const BTRLOG_FENCED: Status = 5;
/// Try again. After btrlog_sync or btrlog_poll the outcome is unknown: keep waiting, and never append the record again.
pub const BTRLOG_UNAVAILABLE: Status = 6;
/// The record has been trimmed.
pub const BTRLOG_TRIMMED: Status = 7;
/// Data is damaged or missing.
pub const BTRLOG_CORRUPT: Status = 8;
/// Fix the key or the store's credentials. Otherwise like BTRLOG_UNAVAILABLE.
pub const BTRLOG_UNAUTHORIZED: Status = 9;
/// The log's tenant is at one of its limits. Otherwise like BTRLOG_UNAVAILABLE.
pub const BTRLOG_OVER_LIMIT: Status = 10;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: Status,
    pub message: String,
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure { status: BTRLOG_INVALID, message: message.into() }
}

pub(crate) fn other(message: impl Into<String>) -> Failure {
    Failure { status: BTRLOG_ERROR, message: message.into() }
}

/// The library's errors name its Rust calls, and these do the same here.
const COUNTERPARTS: [(&str, &str); 5] = [
    ("`ClientOptions::key_file`", "the option key_file"),
    ("`Log::scan_partial`", "btrlog_scan_start_partial"),
    ("`Log::fence`", "btrlog_take_over"),
    ("`Log::take_over`", "btrlog_take_over"),
    ("`Log::open_with`", "btrlog_open_with"),
];

impl From<btrlog::Error> for Failure {
    fn from(error: btrlog::Error) -> Failure {
        let status = match error.kind() {
            ErrorKind::Invalid => BTRLOG_INVALID,
            ErrorKind::NotFound => BTRLOG_NOT_FOUND,
            ErrorKind::Conflict => BTRLOG_CONFLICT,
            ErrorKind::Fenced => BTRLOG_FENCED,
            ErrorKind::Unavailable => BTRLOG_UNAVAILABLE,
            ErrorKind::Trimmed => BTRLOG_TRIMMED,
            ErrorKind::Corrupt => BTRLOG_CORRUPT,
            ErrorKind::Unauthorized => BTRLOG_UNAUTHORIZED,
            ErrorKind::OverLimit => BTRLOG_OVER_LIMIT,
            _ => BTRLOG_ERROR,
        };
        let message = COUNTERPARTS.iter().fold(error.to_string(), |message, (rust, c)| message.replace(rust, c));
        Failure { status, message }
    }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn catch(body: impl FnOnce() -> Result<()>) -> Result<()> {
    // A panic poisons the lock of any state that it leaves half changed.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let text = text.unwrap_or("no message");
        Err(other(format!("btrlog panicked ({text}): please report it; free the client's handles and connect again")))
    })
}

/// The body of every call that returns a status.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(Failure { status, message }) = catch(body) else { return BTRLOG_OK };
    let message = c_string(&message);
    // The slot is gone in a thread's last destructors.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// The body of every call that frees. It leaves the last error alone, since hosts clean up before they report it.
pub(crate) fn quietly(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}

/// Why this thread's last failed call failed, and what to do. Never NULL, and valid until its next call fails.
#[unsafe(no_mangle)]
pub extern "C" fn btrlog_last_error() -> *const c_char {
    catch_unwind(|| LAST_ERROR.try_with(|last| last.borrow().as_ptr()).ok()).ok().flatten().unwrap_or(c"".as_ptr())
}
