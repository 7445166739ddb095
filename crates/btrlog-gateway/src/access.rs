//! Who may do what.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;

use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Read,
    Write,
}

#[derive(Clone, Debug)]
pub enum Denial {
    /// The token is malformed, foreign or revoked.
    Unknown(String),
    NotAllowed(String),
}

/// The cluster's keys, as bearer tokens. Its calls must not wait.
pub trait Keys: std::fmt::Debug + Send + Sync {
    /// Without a log, it checks only the token and its rights.
    fn check(&self, token: &str, need: Need, log: Option<&str>) -> Result<(), Denial>;

    /// What the names of all logs start with that a valid token is for.
    fn prefix(&self, token: &str) -> String;

    /// Signatures of `text` that no tenant can make, one for each secret, the newest first.
    fn sign(&self, text: &str) -> Vec<String>;
}

/// A request's token. A session asks it again for each message, so that a revocation ends it.
#[derive(Clone, Debug)]
pub struct Caller(Option<(Arc<dyn Keys>, Arc<str>)>);

impl Caller {
    pub fn of(keys: Option<&Arc<dyn Keys>>, request: &Parts) -> Result<Caller> {
        let Some(keys) = keys else { return Ok(Caller(None)) };
        let header = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
            Error::new(
                Code::Authn,
                "send `Authorization: Bearer KEY`, with the last line of a file from `btrlog key issue`",
            )
        })?;
        let caller = Caller(Some((keys.clone(), token.1.trim().into())));
        caller.check(Need::Read, None).map(|()| caller)
    }

    pub fn check(&self, need: Need, log: Option<&str>) -> Result<()> {
        match self.0.as_ref().map_or(Ok(()), |(keys, token)| keys.check(token, need, log)) {
            Ok(()) => Ok(()),
            Err(Denial::Unknown(problem)) => Err(Error::new(Code::Authn, problem)),
            Err(Denial::NotAllowed(problem)) => Err(Error::new(Code::PermissionDenied, problem)),
        }
    }

    /// The longer of `prefix` and the key's own, so that a listing never depends on another tenant's logs.
    pub fn narrow(&self, prefix: &str) -> Option<String> {
        let own = self.0.as_ref().map(|(keys, token)| keys.prefix(token)).unwrap_or_default();
        if prefix.starts_with(&own) { Some(prefix.into()) } else { own.starts_with(prefix).then_some(own) }
    }

    pub fn may_read(&self, log: &str) -> bool {
        self.check(Need::Read, Some(log)).is_ok()
    }
}

fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
    host == "localhost"
        || host.ends_with(".localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// Refuses what a web page has sent. One whose own name has been made to lead here sends no `Origin` with a GET, so a
/// gateway that `trusts_loopback` checks that name too.
pub fn refuse_browsers(request: &Parts, trusts_loopback: bool) -> Result<()> {
    let is_typed_in = request.headers.get("sec-fetch-site").is_none_or(|site| site == "none");
    if request.headers.contains_key(ORIGIN) || !is_typed_in {
        return Err(Error::new(Code::PermissionDenied, "web pages may not call this gateway: call it from a server"));
    }
    let header = request.headers.get(HOST).map(|host| Authority::try_from(host.as_bytes()).ok());
    let mut names = request.uri.authority().cloned().map(Some).into_iter().chain(header);
    if trusts_loopback && !names.all(|name| name.is_some_and(|name| is_loopback(name.host()))) {
        let problem = "without keys this gateway answers only as localhost: use that name, or start it with --secret";
        return Err(Error::new(Code::PermissionDenied, problem));
    }
    Ok(())
}
