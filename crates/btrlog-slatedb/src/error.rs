//! Errors in SlateDB's terms.

use std::error::Error;
use std::sync::Arc;

use btrlog::ErrorKind;
use slatedb::wal::WalError;

use crate::Wal;

pub(crate) fn unavailable(error: impl Error + Send + Sync + 'static) -> WalError {
    WalError::Unavailable(Arc::new(error))
}

pub(crate) fn message(text: impl Into<String>) -> Arc<dyn Error + Send + Sync> {
    Box::<dyn Error + Send + Sync>::from(text.into()).into()
}

pub(crate) fn is_passing(error: &btrlog::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OverLimit | ErrorKind::Unauthorized)
}

pub(crate) fn of_log(error: btrlog::Error) -> WalError {
    match error.kind() {
        ErrorKind::Fenced => WalError::Fenced,
        ErrorKind::Corrupt | ErrorKind::NotFound | ErrorKind::Trimmed => WalError::DataError(Arc::new(error)),
        _ if is_passing(&error) => unavailable(error),
        _ => WalError::InternalError(Arc::new(error)),
    }
}

impl Wal {
    /// The error for a state in which going on could lose writes.
    pub(crate) fn refuse(&self, reason: impl AsRef<str>) -> WalError {
        let path = &self.path;
        let log = self.log_name();
        let reason = reason.as_ref();
        WalError::DataError(message(format!("database \"{path}\" with log {log:?}: {reason}")))
    }
}
