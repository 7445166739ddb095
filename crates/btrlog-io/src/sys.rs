//! Small helpers around system calls, mostly for those that `rustix` does not have.

use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use libc::c_int;

/// Turns a system call's return value into its count or `errno`.
pub(crate) fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Says what failed, and keeps the kind.
pub(crate) fn context(what: impl Display, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// Caps a timeout at 68 years, so that it fits every kernel time type.
pub(crate) fn clamp_timeout(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(i32::MAX as u64))
}

pub(crate) fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    check(unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), length) })
        .map(drop)
}

pub(crate) fn get_option(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<c_int> {
    let mut value: c_int = 0;
    let mut length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `value`; both outlive the call.
    check(unsafe { libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw mut value).cast(), &mut length) })?;
    Ok(value)
}

/// A message header with null pointers and zero lengths. Some C libraries give it private padding fields.
pub(crate) fn empty_header() -> libc::mmsghdr {
    // SAFETY: it holds only integers and raw pointers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}
