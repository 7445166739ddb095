//! Which keys are allowed. The rules are the same for every store, so that data can move between them.

use crate::Request;

/// Leaves room for the directory store's `.NAME.doc` in a 255-byte file name.
const PART_BYTES_MAX: usize = 250;

pub(crate) fn check(key: &str) -> Result<(), &'static str> {
    key.split('/').try_for_each(|part| match part {
        "" => Err("a part of the key is empty"),
        _ if part.starts_with('.') => Err("a part of the key starts with a dot"),
        _ if part.len() > PART_BYTES_MAX => Err("a part of the key is longer than 250 bytes"),
        _ if part.contains(|c: char| c.is_ascii_control()) => Err("the key holds a control character"),
        _ => Ok(()),
    })
}

pub(crate) fn check_prefix(prefix: &str) -> Result<(), &'static str> {
    check(prefix.strip_suffix('/').ok_or("a prefix must end in a slash")?)
}

pub(crate) fn check_request(request: &Request) -> Result<(), &'static str> {
    let (_, key) = describe(request);
    match request {
        Request::List { .. } => check_prefix(key),
        Request::Folders { .. } => check(key.strip_suffix('/').unwrap_or(key)),
        Request::GetPart { range, .. } if range.is_empty() => Err("a part of an object has at least one byte"),
        _ => check(key),
    }
}

/// Whether it is one of the keys on which a store is tried before its first use.
pub(crate) fn is_probe(key: &str) -> bool {
    key.rsplit('/').next().is_some_and(|name| name.starts_with("check-"))
}

pub(crate) fn is_segment(key: &str) -> bool {
    key.rsplit('/').nth(1) == Some("seg")
}

pub(crate) fn is_lease(key: &str) -> bool {
    key.rsplit('/').nth(1).is_some_and(|folder| folder.ends_with(btrlog_proto::format::keys::LEASE_MARKER))
}

/// A verb for messages, and the request's key or prefix.
pub(crate) fn describe(request: &Request) -> (&'static str, &str) {
    match request {
        Request::Compute(_) => ("compute", "job"),
        Request::Get { key, .. }
        | Request::GetPart { key, .. }
        | Request::Load { key }
        | Request::Reload { key, .. } => ("read", key),
        Request::Create { key, .. } => ("create", key),
        Request::Swap { key, .. } => ("write", key),
        Request::Delete { key } => ("delete", key),
        Request::List { prefix, .. } | Request::Folders { prefix } => ("list", prefix),
    }
}
