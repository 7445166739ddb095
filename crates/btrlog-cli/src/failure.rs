//! Why a command failed, and its exit code.

use std::fmt::Display;

use btrlog::ErrorKind;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    pub code: u8,
    /// It is empty if the cause has been printed already.
    pub message: String,
}

/// The library's errors name its calls, and these do the same here.
const COUNTERPARTS: [(&str, &str); 4] = [
    ("`Log::take_over`", "--take-over"),
    ("`ClientOptions::key_file`", "--key or BTRLOG_KEY_FILE"),
    ("`Log::scan_partial`", "`btrlog read --partial`"),
    ("`Log::fence`", "`btrlog fence`"),
];

fn code(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::Invalid => 2,
        ErrorKind::NotFound => 3,
        ErrorKind::Conflict => 4,
        ErrorKind::Fenced => 5,
        ErrorKind::Unavailable => 6,
        ErrorKind::Trimmed => 7,
        ErrorKind::Corrupt => 8,
        ErrorKind::Unauthorized => 9,
        ErrorKind::OverLimit => 10,
        _ => 1,
    }
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Failure {
        Failure { code: code(kind), message: message.into() }
    }

    fn of_library(kind: ErrorKind, message: String) -> Failure {
        Failure::new(kind, COUNTERPARTS.iter().fold(message, |message, (call, flag)| message.replace(call, flag)))
    }

    /// A command that has committed something must not exit 2, which would say that nothing has happened.
    pub fn after_commits(self) -> Failure {
        if self.is(ErrorKind::Invalid) { Failure::new(ErrorKind::Other, self.message) } else { self }
    }

    pub fn is(&self, kind: ErrorKind) -> bool {
        self.code == code(kind)
    }

    /// Puts the subject in front of the message.
    pub fn about(self, subject: impl Display) -> Failure {
        Failure { message: format!("{subject}: {}", self.message), ..self }
    }

    pub fn about_log(self, name: &str) -> Failure {
        self.about(format_args!("log {name:?}"))
    }
}

/// Makes a function for `map_err` that says what the operating system has refused.
pub fn failed(what: impl Display) -> impl Fn(std::io::Error) -> Failure {
    move |error| Failure::new(ErrorKind::Other, format!("{what}: {error}"))
}

impl From<btrlog::Error> for Failure {
    fn from(error: btrlog::Error) -> Failure {
        Failure::of_library(error.kind(), error.to_string())
    }
}

impl From<btrlog_proto::Error> for Failure {
    fn from(error: btrlog_proto::Error) -> Failure {
        btrlog::internal::error(error).into()
    }
}

impl From<btrlog_kv::Error> for Failure {
    fn from(error: btrlog_kv::Error) -> Failure {
        Failure::of_library(btrlog_kv::internal::nearest_kind(error.kind()), error.to_string())
    }
}

impl From<btrlog_pg::Error> for Failure {
    fn from(error: btrlog_pg::Error) -> Failure {
        Failure::of_library(error.kind, error.message)
    }
}

impl From<btrlog_sqlite::internal::Error> for Failure {
    fn from(error: btrlog_sqlite::internal::Error) -> Failure {
        Failure::of_library(error.kind, error.message)
    }
}

impl From<btrlog_bench::Error> for Failure {
    fn from(error: btrlog_bench::Error) -> Failure {
        Failure::of_library(error.kind, error.message)
    }
}

impl From<btrlog_cost::Invalid> for Failure {
    fn from(error: btrlog_cost::Invalid) -> Failure {
        Failure::new(ErrorKind::Invalid, error.to_string())
    }
}
