//! The one error type.

use std::fmt;

use btrlog_proto::ErrorKind as Inner;

/// The result of any operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do next. The `btrlog` command exits with the code in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Report it. (1)
    Other,
    /// Correct the argument or setting; nothing has happened. (2)
    Invalid,
    /// The log or the record does not exist: create it, or wait for it. (3)
    NotFound,
    /// It exists already, or another writer has it: open it, or take it over. (4)
    Conflict,
    /// Another writer has taken over, or this one has closed without the record: stop writing. (5)
    Fenced,
    /// Try again. After a failed `sync` the outcome is unknown: call `sync` again, never `append`. (6)
    Unavailable,
    /// The record has been trimmed: start from a later one. (7)
    Trimmed,
    /// Data is damaged or missing: call an operator. (8)
    Corrupt,
    /// Fix the key, or the store's credentials. (9)
    Unauthorized,
    /// The log's tenant is at one of its limits: do less, or have it raised. After a failed `sync` the outcome is
    /// unknown, as with `Unavailable`. (10)
    OverLimit,
}

/// Its text names the log, the cause and the next step. If it began in the store or the system, its
/// [`source`](std::error::Error::source) is what they reported.
#[derive(Clone)]
pub struct Error(pub(crate) btrlog_proto::Error);

impl Error {
    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        match self.0.kind {
            Inner::Other => ErrorKind::Other,
            Inner::Invalid => ErrorKind::Invalid,
            Inner::NotFound => ErrorKind::NotFound,
            Inner::Conflict => ErrorKind::Conflict,
            Inner::Fenced => ErrorKind::Fenced,
            Inner::Unavailable => ErrorKind::Unavailable,
            Inner::Trimmed => ErrorKind::Trimmed,
            Inner::Corrupt => ErrorKind::Corrupt,
            Inner::Unauthorized => ErrorKind::Unauthorized,
            Inner::OverLimit => ErrorKind::OverLimit,
        }
    }

    /// The name may be an invalid one, so it is quoted and cut short.
    pub(crate) fn about(name: &str) -> impl Fn(btrlog_proto::Error) -> Error {
        move |error| {
            let cut = name.char_indices().nth(btrlog_proto::limits::NAME_SIZE_MAX).map(|(at, _)| at);
            let (shown, more) = cut.map_or((name, ""), |at| (&name[..at], "..."));
            Error(error.within(format_args!("log {shown:?}{more}")))
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.0)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}
