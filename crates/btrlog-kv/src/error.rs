//! The one error type, and the failure that ends a handle.

use std::fmt::{self, Display};
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

/// The result of any operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do next. See also [`Error::needs_reopen`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Report it.
    Other,
    /// Correct the argument or setting; nothing has happened.
    Invalid,
    /// Another commit got in the transaction's way, or its view is too old. Nothing has happened: begin again.
    Conflict,
    /// The directory or the log belongs to another process or database.
    InUse,
    /// Make room on the disk.
    DiskFull,
    /// Data is damaged or missing: restore it.
    Corrupt,
    /// There is no such log or directory, or it holds no database.
    NotFound,
    /// Another directory has the log, and this one is a former primary, a replica or a copy: stop serving, or
    /// open it as a replica.
    Fenced,
    /// The log or its store does not answer, its tenant is at a limit, or a replica is loading a snapshot: try later.
    Unavailable,
    /// The log no longer reaches back to this directory, time or position: begin from a snapshot, as a restore and a
    /// replica do.
    Trimmed,
    /// Fix the log's key, or the store's credentials.
    Unauthorized,
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string().into(), needs_reopen: false, cause: None }
    }
}

/// Its text names the cause and the next step.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    needs_reopen: bool,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the [`Db`](crate::Db) now fails every call, until it is dropped and opened again. A commit that fails
    /// so may or may not have happened; any other commit that fails has not. No durable commit is lost.
    pub fn needs_reopen(&self) -> bool {
        self.needs_reopen
    }

    /// `action` completes "cannot ...".
    pub(crate) fn io(action: impl Display, error: io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull, UnexpectedEof};
        let own = match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => {
                ErrorKind::DiskFull.because(format!("the disk is full (cannot {action}: {error}): make room on it"))
            }
            UnexpectedEof => Error::damaged(format!("cannot {action}: the file has been cut short")),
            _ => ErrorKind::Other.because(format!("cannot {action}: {error}")),
        };
        Error { cause: Some(Arc::new(error)), ..own }
    }

    pub(crate) fn damaged(what: impl Display) -> Error {
        ErrorKind::Corrupt.because(format!("the database is damaged ({what}): restore it from its log or a backup"))
    }

    pub(crate) fn unmapped(page: u32) -> Error {
        Error::damaged(format!("page {page} is in the tree and not in the map"))
    }

    pub(crate) fn read_only() -> Error {
        ErrorKind::Invalid.because("the database was opened read-only: to change it, use `Options::open`")
    }

    pub(crate) fn replica() -> Error {
        ErrorKind::Invalid.because("this is a replica: write to the primary, or take its place with `Db::stand_by`")
    }

    pub(crate) fn about(self, subject: impl Display) -> Error {
        Error { message: format!("{subject}: {self}").into(), ..self }
    }

    pub(crate) fn no_database() -> Error {
        ErrorKind::NotFound.because("there is no database in this directory: check the path")
    }

    pub(crate) fn newer(what: impl Display, version: impl Display) -> Error {
        ErrorKind::Other.because(format!("{what} has format {version}, which is newer than this btrlog: upgrade"))
    }
}

impl From<btrlog::Error> for Error {
    fn from(error: btrlog::Error) -> Error {
        let kind = match error.kind() {
            btrlog::ErrorKind::Invalid => ErrorKind::Invalid,
            btrlog::ErrorKind::NotFound => ErrorKind::NotFound,
            btrlog::ErrorKind::Conflict => ErrorKind::InUse,
            btrlog::ErrorKind::Fenced => ErrorKind::Fenced,
            btrlog::ErrorKind::Unavailable | btrlog::ErrorKind::OverLimit => ErrorKind::Unavailable,
            btrlog::ErrorKind::Trimmed => ErrorKind::Trimmed,
            btrlog::ErrorKind::Corrupt => ErrorKind::Corrupt,
            btrlog::ErrorKind::Unauthorized => ErrorKind::Unauthorized,
            _ => ErrorKind::Other,
        };
        let own = kind.because(&error);
        Error { cause: Some(Arc::new(error)), ..own }
    }
}

// The cause is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

/// Turns a full disk into `false`, and success into `true`.
pub(crate) fn found_room(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::DiskFull => Ok(false),
        result => result.map(|()| true),
    }
}

/// The first failure after which memory and disk may disagree. A failed sync is never tried again, since the second
/// attempt can succeed with the data lost.
#[derive(Debug, Default)]
pub(crate) struct Health {
    failure: OnceLock<Error>,
    /// Held from the start of a sync until its outcome is known here.
    syncing: Mutex<()>,
}

impl Health {
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn fail(&self, error: Error) -> Error {
        let fatal = || {
            let message = format!("{error}; the database has stopped, and commits in progress have an unknown outcome");
            Error { needs_reopen: true, cause: error.cause.clone(), ..error.kind.because(message) }
        };
        self.failure.get_or_init(fatal).clone()
    }

    /// Runs the sync of a file that others read meanwhile.
    pub fn guard_sync(&self, sync: impl FnOnce() -> Result<()>) -> Result<()> {
        let _syncing = self.syncing.lock();
        self.guard(sync)
    }

    /// Returns the true cause of a failed read. A failing sync can drop unsynced writes before it returns, and to call
    /// that damage would send the user to a backup when opening again is enough.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let _syncing = self.syncing.lock();
        self.check().err().unwrap_or(error)
    }

    /// Runs a step that must not be left half done, by an error or by a panic.
    pub fn guard<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Unwinding<'a>(&'a Health);
        impl Drop for Unwinding<'_> {
            fn drop(&mut self) {
                self.0.fail(ErrorKind::Other.because("a thread panicked within the engine"));
            }
        }
        let unwinding = Unwinding(self);
        let result = step();
        std::mem::forget(unwinding);
        result.map_err(|error| self.fail(error))
    }
}
