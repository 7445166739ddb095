//! Why a request has failed, in the terms of S2's API.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use btrlog::ErrorKind;
pub use s2_api::v1::error::ErrorCode as Code;
use s2_api::v1::error::{ErrorInfo, ErrorResponse, StandardError};
use s2_api::v1::stream::s2s::TerminalMessage;
use s2_api::v1::stream::{AppendConditionFailed, TailResponse};
use s2_common::record::StreamPosition;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub enum Error {
    /// Clients go by the code to decide whether a retry is safe, so it must not claim that nothing has happened.
    Coded(Code, StatusCode, String),
    Condition(AppendConditionFailed),
    /// A read starts at or after this tail.
    Unwritten(StreamPosition),
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Error {
        Error::Coded(code, code.status(), message.to_string())
    }

    pub fn invalid(message: impl Display) -> Error {
        Error::new(Code::Invalid, message)
    }

    pub fn with_status(code: Code, status: StatusCode, message: impl Display) -> Error {
        Error::Coded(code, status, message.to_string())
    }

    pub fn is(&self, code: Code) -> bool {
        matches!(self, Error::Coded(own, ..) if *own == code)
    }

    pub fn draining() -> Error {
        Error::new(Code::ServerDraining, "this gateway is stopping: connect again")
    }

    /// For a failure after records have been handed to the log.
    pub fn in_doubt(error: impl Display) -> Error {
        Error::new(
            Code::Unavailable,
            format!("{error}. The append may yet commit: check the tail before you repeat it"),
        )
    }

    fn into_api(self) -> ErrorResponse {
        match self {
            Error::Coded(code, status, message) => {
                ErrorResponse::Standard(StandardError { status, info: ErrorInfo { code: code.into(), message } })
            }
            Error::Condition(failure) => ErrorResponse::AppendConditionFailed(failure),
            Error::Unwritten(tail) => ErrorResponse::Unwritten(TailResponse { tail: tail.into() }),
        }
    }

    pub fn into_json(self) -> String {
        self.into_api().to_parts().1
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Error::Coded(_, _, message) => f.write_str(message),
            other => f.write_str(&other.clone().into_json()),
        }
    }
}

impl From<btrlog::Error> for Error {
    fn from(error: btrlog::Error) -> Error {
        let code = match error.kind() {
            ErrorKind::Invalid => Code::Invalid,
            ErrorKind::NotFound => Code::StreamNotFound,
            ErrorKind::Conflict => Code::TransactionConflict,
            ErrorKind::Fenced | ErrorKind::Unavailable | ErrorKind::Trimmed => Code::Unavailable,
            ErrorKind::Unauthorized => Code::PermissionDenied,
            ErrorKind::OverLimit => Code::QuotaExhausted,
            ErrorKind::Corrupt => Code::Storage,
            _ => Code::Other,
        };
        Error::new(code, error)
    }
}

impl From<s2_common::ValidationError> for Error {
    fn from(error: s2_common::ValidationError) -> Error {
        Error::invalid(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.into_api().into_response()
    }
}

impl From<Error> for TerminalMessage {
    fn from(error: Error) -> TerminalMessage {
        let (status, body) = error.into_api().to_parts();
        TerminalMessage { status: status.as_u16(), body }
    }
}
