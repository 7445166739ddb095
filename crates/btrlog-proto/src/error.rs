//! The one error type.

use std::sync::Arc;

use crate::store::{Failure, FailureKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Defined by what the caller does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    Other,
    Invalid,
    NotFound,
    Conflict,
    Fenced,
    Unavailable,
    Trimmed,
    Corrupt,
    Unauthorized,
    OverLimit,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The cause and, where there is one, the next step. Whoever shows it adds the log's name.
    pub message: String,
    /// What the store or the system reported, if it began there. The message has its text too.
    pub cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl PartialEq for Error {
    fn eq(&self, other: &Error) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

// The cause is only ever read, so a panic cannot leave it half changed.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

impl Error {
    pub fn caused_by(self, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error { cause: Some(Arc::new(cause)), ..self }
    }

    /// Whether something is out of reach, or the store is out of order. Neither says anything of a log or a key.
    pub fn is_outage(&self) -> bool {
        let failure = self.cause.as_ref().and_then(|cause| cause.downcast_ref::<Failure>());
        self.kind == ErrorKind::Unavailable || failure.is_some_and(|it| it.kind == FailureKind::Broken)
    }

    /// Puts `context` before the message.
    pub fn within(self, context: impl std::fmt::Display) -> Error {
        Error { message: format!("{context}: {}", self.message), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Error {
        Error { kind, ..self }
    }
}

impl ErrorKind {
    /// Whether trying again helps only once somebody has changed a key or a limit.
    pub(crate) fn is_refusal(self) -> bool {
        matches!(self, ErrorKind::Unauthorized | ErrorKind::OverLimit)
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), cause: None }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let kind = match failure.kind {
            FailureKind::Transient => ErrorKind::Unavailable,
            FailureKind::Broken => ErrorKind::Other,
            FailureKind::Denied => ErrorKind::Unauthorized,
            FailureKind::Invalid => ErrorKind::Invalid,
        };
        kind.because(&failure.message).caused_by(failure)
    }
}
