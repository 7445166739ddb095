//! Turns what went wrong in a cloud request into one line, and says whether to try again.
//!
//! Nothing here is [`FailureKind::Invalid`], which promises that nothing has happened: an earlier attempt may have.

use std::error::Error as StdError;
use std::time::Duration;

use object_store::client::HttpError;

use super::error_response::ErrorResponse;
use super::timeouts::no_answer;
use super::transport::BadAnswer;
use crate::variables::Variables;
use crate::{Failure, FailureKind, failure};

const CAUSE_CHARS_MAX: usize = 300;

pub(super) enum Error {
    Store(object_store::Error),
    TimedOut(Duration),
    Other(FailureKind, &'static str),
}

impl Error {
    pub fn response(&self) -> Option<&ErrorResponse> {
        self.find()
    }

    pub fn status(&self) -> Option<u16> {
        self.response().map(|response| response.status)
    }

    /// A bare 404 is not enough: it may be about the bucket, or come from a proxy.
    pub fn is_missing_key(&self) -> bool {
        self.response().is_some_and(|it| it.status == 404 && matches!(&*it.code, "NoSuchKey" | "BlobNotFound"))
    }

    /// The connection failed before any answer.
    pub fn is_cut_off(&self) -> bool {
        self.find::<HttpError>().is_some() && self.status().is_none()
    }

    fn find<T: StdError + 'static>(&self) -> Option<&T> {
        let Self::Store(error) = self else { return None };
        chain(error).find_map(|cause| cause.downcast_ref())
    }
}

fn chain<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // The `source` of an I/O error skips the error that it wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// Keeps secrets, which servers may repeat, out of messages.
#[derive(Clone)]
pub(super) struct Redactor(Vec<String>);

impl Redactor {
    /// Hides the secrets in the variables that start with `prefix`.
    pub fn new(variables: &Variables, prefix: &str) -> Self {
        let is_secret =
            |name: &str| ["KEY", "SECRET", "TOKEN"].iter().any(|word| name.contains(word)) && !name.ends_with("_FILE");
        let mut redactor = Self(Vec::new());
        variables.starting_with(prefix).filter(|(name, _)| is_secret(name)).for_each(|(_, value)| redactor.hide(value));
        redactor
    }

    pub fn hide(&mut self, secret: &str) {
        // Hiding a dummy value such as "x" would only garble the text.
        self.0.extend((secret.len() >= 6).then(|| secret.into()));
    }

    /// Gives the innermost error alone, since the outer ones repeat it and add URLs, which may carry a signature.
    pub fn root_cause(&self, error: &(dyn StdError + 'static)) -> String {
        let mut text = chain(error).last().unwrap_or(error).to_string();
        for secret in &self.0 {
            text = text.replace(secret, "[hidden]");
        }
        let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join(" ").chars().take(CAUSE_CHARS_MAX).collect()
    }
}

type Verdict = (FailureKind, &'static str);

pub(super) const UNREACHABLE: Verdict = (FailureKind::Transient, "check that it is up and reachable");

pub(super) fn explain(error: &Error, origin: Option<&str>, redactor: &Redactor) -> Failure {
    let place = origin.map(|origin| format!(" at {origin}")).unwrap_or_default();
    let (cause, (kind, advice)) = match (error, error.find::<BadAnswer>()) {
        (Error::Other(kind, message), _) => return failure(*kind, *message),
        (_, Some(cause)) => return failure(FailureKind::Broken, format!("the server{place} is of no use: {cause}")),
        (Error::TimedOut(limit), _) => (no_answer(*limit), UNREACHABLE),
        (Error::Store(inner), _) => match error.response() {
            Some(response) => (redactor.root_cause(inner), judge(response)),
            None if error.is_cut_off() => (redactor.root_cause(inner), judge_connection(inner)),
            None => (redactor.root_cause(inner), (FailureKind::Broken, "check the endpoint and the credentials")),
        },
    };
    failure(kind, format!("{cause}{place}; {advice}"))
}

/// Judges a request that got no answer. Only a fault of TLS is final.
pub(super) fn judge_connection(error: &(dyn StdError + 'static)) -> Verdict {
    match chain(error).find_map(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => (
            FailureKind::Broken,
            "check the host's name and this machine's clock, or name its authority's certificate in SSL_CERT_FILE",
        ),
        Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            (FailureKind::Broken, "it does not seem to speak TLS, so check the endpoint's scheme and port")
        }
        _ => UNREACHABLE,
    }
}

fn judge(response: &ErrorResponse) -> Verdict {
    use FailureKind::{Broken, Denied, Transient};
    const CREDENTIALS: Verdict = (Denied, "check the credentials and what they are allowed to do");
    match (response.status, &*response.code) {
        (_, "NoSuchBucket" | "ContainerNotFound") => (Broken, "create the bucket, or correct the store's URL"),
        // These may come as 409, which otherwise passes.
        (_, "ContainerBeingDeleted" | "ContainerDisabled") => (Broken, "restore the container, or use another"),
        (_, "BlobImmutableDueToPolicy" | "BlobImmutableDueToLegalHold" | "ObjectLockedByBucketPolicy") => {
            (Denied, "take the retention rule or the hold off the prefix")
        }
        (_, "BlobArchived" | "BlobBeingRehydrated" | "InvalidObjectState") => {
            (Broken, "bring the object back from the archive tier, and take that rule off the prefix")
        }
        (_, "RequestTimeTooSkewed" | "ExpiredRequest") => (Denied, "correct this machine's clock"),
        (status, _) if status == 409 || response.is_transient() => (Transient, "try again"),
        (status, _) if status == 403 || response.rejects_token() => CREDENTIALS,
        (407, _) => (Denied, "check the proxy's user and password"),
        (404, _) => (Broken, "check that the endpoint is an object store and that the bucket exists"),
        (501, _) => (Broken, "the store lacks a feature, perhaps conditional writes; upgrade it or use another"),
        _ => (Broken, "check the region, the endpoint and the bucket's name"),
    }
}
