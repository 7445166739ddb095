//! The one error type.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use btrlog::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The cause and the next step.
    pub message: String,
    /// The SQLSTATE, if the error is the server's.
    state: Option<String>,
}

/// The SQLSTATEs that change what happens next.
pub mod state {
    pub const STARTING: &str = "57P03";
    pub const WAL_REMOVED: &str = "58P01";
    pub const SLOT_INVALID: &str = "55000";
    pub const RECOVERY_CONFLICT: &str = "40001";
    pub const NO_SUCH_SETTING: &str = "42704";
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Error {
        Error { kind, message: message.to_string(), state: None }
    }

    pub(crate) fn invalid(message: impl Display) -> Error {
        Error::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn of_server(state: &str, message: impl Display) -> Error {
        let kind = match state {
            _ if state.starts_with("28") || state == "42501" => ErrorKind::Unauthorized,
            // Connections, resources, an operator's doing, and a slot that is in use or is being made by another.
            _ if ["08", "53", "57", "55006", "42710"].iter().any(|class| state.starts_with(class)) => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Other,
        };
        Error { state: Some(state.into()), ..Error::new(kind, message) }
    }

    /// For a client of ours.
    pub(crate) fn sql_state(&self) -> &str {
        self.state.as_deref().unwrap_or("58000")
    }

    pub(crate) fn is_of_server(&self) -> bool {
        self.state.is_some()
    }

    pub(crate) fn has_state(&self, state: &str) -> bool {
        self.state.as_deref() == Some(state)
    }

    /// Whether the same call may succeed later with nothing changed.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::OverLimit)
    }

    pub(crate) fn about(self, subject: impl Display) -> Error {
        Error { message: format!("{subject}: {}", self.message), ..self }
    }

    /// For `map_err`. `action` completes "cannot ...".
    pub(crate) fn file<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
        move |error| Error::new(ErrorKind::Other, format!("cannot {action} {}: {error}", path.display()))
    }

    pub(crate) fn no_thread(error: io::Error) -> Error {
        Error::new(ErrorKind::Other, format!("cannot start a thread: {error}"))
    }

    /// zstd has failed for a reason other than its input.
    pub(crate) fn compression(error: io::Error) -> Error {
        Error::new(ErrorKind::Other, format!("zstd has failed: {error}: check that there is enough memory"))
    }

    pub(crate) fn newer(what: impl Display, version: impl Display) -> Error {
        Error::new(ErrorKind::Other, format!("{what} has format {version}, which is newer than this btrlog: upgrade"))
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
