//! The one error type.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use btrlog::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// SQLite's result codes.
pub mod code {
    use std::ffi::c_int;

    pub const OK: c_int = 0;
    pub const ERROR: c_int = 1;
    pub const BUSY: c_int = 5;
    pub const READONLY: c_int = 8;
    pub const IOERR: c_int = 10;
    pub const NOTFOUND: c_int = 12;
    pub const FULL: c_int = 13;
    pub const CANTOPEN: c_int = 14;
    pub const OK_LOAD_PERMANENTLY: c_int = 256;
    pub const SHORT_READ: c_int = IOERR | 2 << 8;
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The cause and the next step.
    pub message: String,
    /// What SQLite is told, if the cause is on this machine.
    pub(crate) code: Option<c_int>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Error {
        Error { kind, message: message.to_string(), code: None }
    }

    pub(crate) fn invalid(message: impl Display) -> Error {
        Error::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn local(code: c_int, message: impl Display) -> Error {
        Error { code: Some(code), ..Error::new(ErrorKind::Other, message) }
    }

    /// For `map_err`. `action` completes "cannot ...".
    pub(crate) fn file<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
        move |error| Error::io(format_args!("{action} {}", path.display()), error)
    }

    pub(crate) fn io(action: impl Display, error: io::Error) -> Error {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        Error::local(if is_full { code::FULL } else { code::IOERR }, format!("cannot {action}: {error}"))
    }

    pub(crate) fn no_thread(error: io::Error) -> Error {
        Error::io("start a thread", error)
    }

    /// Whether the same call may succeed later, perhaps after an operator has made room or renewed a key.
    pub(crate) fn may_pass(&self) -> bool {
        self.code.is_some()
            || matches!(self.kind, ErrorKind::Unavailable | ErrorKind::OverLimit | ErrorKind::Unauthorized)
    }

    pub(crate) fn about(self, subject: impl Display) -> Error {
        Error { message: format!("{subject}: {}", self.message), ..self }
    }
}

impl From<btrlog::Error> for Error {
    fn from(error: btrlog::Error) -> Error {
        Error::new(error.kind(), error)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
