//! The protocols of GCS and Azure, as translations to and from that of S3.

use std::borrow::Cow;

use crate::{Call, Reply};

/// The mock tells it from each request, and shows the same objects in all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    S3,
    Google,
    Azure,
}

impl Dialect {
    /// A store URL for tests. Its keys start with `bucket/wal/`.
    pub const fn url(self) -> &'static str {
        match self {
            Dialect::S3 => "s3://bucket/wal",
            Dialect::Google => "gs://bucket/wal",
            Dialect::Azure => "az://bucket/wal",
        }
    }

    pub(crate) fn of(call: &Call) -> Dialect {
        match call.header("authorization") {
            _ if call.header("x-ms-version").is_some() => Dialect::Azure,
            Some(credentials) if credentials.starts_with("Bearer") => Dialect::Google,
            _ => Dialect::S3,
        }
    }

    /// Has `answer` deal with the request as if it were in the dialect of S3.
    pub(crate) fn translate(self, call: &Call, answer: impl FnOnce(&Call) -> Reply) -> Reply {
        match self {
            Dialect::S3 => answer(call),
            Dialect::Google => google(call, answer),
            Dialect::Azure => azure(call, answer),
        }
    }
}

/// A generation is the number that the ETag spells.
fn google(call: &Call, answer: impl FnOnce(&Call) -> Reply) -> Reply {
    let mut translated = Cow::Borrowed(call);
    match call.header("x-goog-if-generation-match").and_then(|generation| generation.parse::<u64>().ok()) {
        None => {}
        Some(0) => translated.to_mut().headers.push(("if-none-match".into(), "*".into())),
        Some(generation) => translated.to_mut().headers.push(("if-match".into(), format!("\"{generation:016x}\""))),
    }
    let mut reply = answer(&translated);
    if let Reply::Http { headers, .. } = &mut reply
        && let Some(generation) = headers.split('"').nth(1).and_then(|e_tag| u64::from_str_radix(e_tag, 16).ok())
    {
        *headers += &format!("x-goog-generation: {generation}\r\n");
    }
    reply
}

fn azure(call: &Call, answer: impl FnOnce(&Call) -> Reply) -> Reply {
    // Deletes come in a batch, which btrlog fills with one.
    let batch = if call.method == "POST" { String::from_utf8_lossy(&call.body) } else { "".into() };
    let deleted = batch.lines().find_map(|line| line.strip_prefix("DELETE ")?.split(' ').next());
    let reply = match deleted {
        Some(target) => answer(&Call { method: "DELETE".into(), target: target.into(), ..call.clone() }),
        None => answer(call),
    };
    let Reply::Http { status, headers, body } = reply else { return reply };
    let is = |code: &str| status >= 400 && String::from_utf8_lossy(&body).contains(code);
    let (status, code) = match status {
        412 if call.header("if-none-match").is_some() => (409, "BlobAlreadyExists"),
        412 => (412, "ConditionNotMet"),
        403 => (403, "AuthorizationPermissionMismatch"),
        503 => (503, "ServerBusy"),
        _ if is("NoSuchKey") => (404, "BlobNotFound"),
        _ if is("NoSuchBucket") => (404, "ContainerNotFound"),
        _ => (status, ""),
    };
    let headers = if code.is_empty() { headers } else { format!("x-ms-error-code: {code}\r\n") };
    if deleted.is_none() {
        return Reply::Http { status, headers, body };
    }
    let part = format!("Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status} -\r\n{headers}\r\n");
    let headers = "Content-Type: multipart/mixed; boundary=part\r\n".into();
    Reply::Http { status: 202, headers, body: format!("--part\r\n{part}--part--\r\n").into() }
}
