//! An answer that is no success, as the stores and the credential services word it.

use std::fmt;

use reqwest::header::HeaderMap;
use serde_json::Value;

use super::xml;

/// Codes that the providers' SDKs retry whatever the status, which is often 400.
const TRANSIENT_CODES: [&str; 24] = [
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "IDPCommunicationError",
    "InternalError",
    "RequestTimeout",
    "RequestTimeoutException",
    // The body was damaged or cut short on its way.
    "BadDigest",
    "ClientDisconnect",
    "IncompleteBody",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
    // These are OAuth's.
    "internal_failure",
    "server_error",
    "temporarily_unavailable",
];

#[derive(Debug)]
pub(super) struct ErrorResponse {
    pub status: u16,
    /// The error's code, such as `NoSuchKey`. It is empty if the server gave none.
    pub code: String,
    pub message: String,
}

impl ErrorResponse {
    /// The body may be XML, JSON or plain text.
    pub fn read(status: u16, headers: &HeaderMap, body: &[u8]) -> ErrorResponse {
        let text = String::from_utf8_lossy(body);
        let json = serde_json::from_slice(body).unwrap_or(Value::Null);
        let field = |paths: &[&str]| paths.iter().find_map(|path| json.pointer(path)?.as_str()).map(String::from);
        let code = (headers.get("x-ms-error-code").and_then(|code| code.to_str().ok()).map(String::from))
            .or_else(|| field(&["/error", "/error/code", "/error/status", "/code", "/Code"]))
            .or_else(|| xml::text(&text, "Code"));
        let message = field(&["/error_description", "/error/message", "/message", "/Message"])
            .or_else(|| xml::text(&text, "Message"))
            .or_else(|| (json.is_null() && !text.contains('<')).then(|| text.trim().into()));
        ErrorResponse { status, code: code.unwrap_or_default(), message: message.unwrap_or_default() }
    }

    /// Whether the server is busy or has had a mishap, as opposed to having judged the request.
    pub fn is_transient(&self) -> bool {
        // S3 hands on the codes of its key service with a prefix.
        let code = self.code.strip_prefix("KMS.").unwrap_or(&self.code);
        matches!(self.status, 408 | 429 | 499 | 500 | 502..) || TRANSIENT_CODES.contains(&code)
    }

    /// Whether the credentials have run out or were revoked, so that new ones may do.
    pub fn rejects_token(&self) -> bool {
        self.status == 401 || matches!(&*self.code, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired")
    }

    /// Whether a write was refused for having a checksum, or for lacking one.
    pub fn is_about_checksum(&self) -> bool {
        let message = self.message.to_ascii_lowercase();
        let names_one = message.contains("checksum") || message.contains("content-md5");
        matches!(self.status, 400 | 501) && names_one && !self.is_transient()
    }
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP {} {}", self.status, self.code)?;
        if self.message.is_empty() { Ok(()) } else { write!(f, " ({})", self.message) }
    }
}

impl std::error::Error for ErrorResponse {}
