//! From a host to a session, with the second attempt that `sslmode=prefer` and `allow` make.

use std::sync::Arc;

use btrlog::ErrorKind;
use postgres_protocol::message::frontend;

use super::authentication::authenticate;
use super::socket;
use super::source::{Host, Source};
use super::tls::{self, ClientCertificate, Identity, Mode, Trust};
use super::wire::{Wire, broken, is_timeout};
use crate::error::state;
use crate::{Error, Result};

const NOT_AUTHORIZED: &str = "28000";
const NO_PRIVILEGE: &str = "42501";

/// Why an attempt failed. As in libpq, only the first two lead to a second attempt.
enum Failure {
    /// The server offers TLS, but that could not be set up.
    Tls(Error),
    /// The server sent an error before it accepted the user. `pg_hba.conf` may allow the other kind of connection.
    Rejected {
        error: Error,
        was_encrypted: bool,
    },
    Final(Error),
}

struct Login<'a> {
    source: &'a Source,
    host: &'a Host,
    parameters: &'a [(&'a str, &'a str)],
}

pub fn refused(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unauthorized, message)
}

/// `settings` are for the session. The user's own `options` override them. With a `database`, it takes SQL too.
pub fn log_in(source: &Source, host: &Host, application: &str, settings: &str, database: Option<&str>) -> Result<Wire> {
    let options = format!("{settings} {}", source.options.get("options").unwrap_or_default());
    let mut parameters = vec![("user", &*source.user), ("application_name", application), ("options", &options)];
    parameters.push(("replication", database.map_or("true", |_| "database")));
    parameters.extend(database.map(|name| ("database", name)));
    let mut wire = Login { source, host, parameters: &parameters }.run().map_err(|error| {
        let name = database.unwrap_or("replication");
        let advice = format!("the role needs LOGIN and REPLICATION, and a line for `{name}` in pg_hba.conf");
        let lacks_right = error.has_state(NOT_AUTHORIZED) || error.has_state(NO_PRIVILEGE);
        if lacks_right { refused(format!("{error}: {advice}")) } else { error }
    })?;
    // A standby's string has that standby's name, under which commits would take the bridge for it.
    if source.options.get("application_name").is_some_and(|name| name != application) {
        wire.warn(format!("the option application_name is ignored, and the session is named {application}"));
    }
    Ok(wire)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Final(error)
    }
}

impl Failure {
    fn into_error(self) -> Error {
        let (Failure::Tls(error) | Failure::Rejected { error, .. } | Failure::Final(error)) = self;
        error
    }
}

/// The error of two failed attempts. That `pg_hba.conf` has no line for one of them says least.
fn most_telling(first: Error, second: Error) -> Error {
    if second.has_state(NOT_AUTHORIZED) || first.message == second.message {
        return first;
    }
    let mut error = second;
    if !first.has_state(NOT_AUTHORIZED) {
        error.message += &format!(" (the first attempt failed too: {first})");
    }
    error
}

impl Login<'_> {
    fn run(&self) -> Result<Wire> {
        let mode = if self.host.is_local() { Mode::Disable } else { self.source.tls.mode };
        let first = match (mode, self.attempt(mode >= Mode::Prefer)) {
            (Mode::Prefer, Err(Failure::Tls(error) | Failure::Rejected { error, was_encrypted: true })) => error,
            (Mode::Allow, Err(Failure::Rejected { error, .. })) => error,
            (_, outcome) => return outcome.map_err(Failure::into_error),
        };
        let second = self.attempt(mode == Mode::Allow).map_err(Failure::into_error);
        let mut wire = second.map_err(|second| most_telling(first.clone(), second))?;
        if mode == Mode::Prefer {
            wire.warn(format!("the connection is not encrypted, as sslmode=prefer allows. With TLS: {first}"));
        }
        Ok(wire)
    }

    fn attempt(&self, wants_tls: bool) -> Result<Wire, Failure> {
        let Login { source, host, parameters } = *self;
        let mut wire = Wire::new(socket::connect(source, host)?, source.connect_timeout);
        let identity = if wants_tls { self.encrypt(&mut wire)? } else { None };
        wire.send(|buffer| frontend::startup_message(parameters.iter().copied(), buffer))?;
        authenticate(&mut wire, source, host).map_err(|error| {
            match wire.has_objected && !error.has_state(state::STARTING) {
                true => Failure::Rejected { error, was_encrypted: wire.tls().is_some() },
                false => Failure::Final(error),
            }
        })?;
        if source.tls.client_certificate == ClientCertificate::Require && !identity.is_some_and(|it| it.was_sent()) {
            return Err(Failure::Final(refused(
                "it accepted the user without a certificate, which sslcertmode=require forbids: set sslcert here, \
                 and ssl_ca_file there",
            )));
        }
        while wire.receive()?.tag != b'Z' {}
        if source.read_only.is_some_and(|wanted| wanted != (wire.is_read_only || wanted && wire.is_standby)) {
            let message = "its default_transaction_read_only does not fit target_session_attrs: change either";
            return Err(Failure::Final(Error::new(ErrorKind::Unavailable, message)));
        }
        Ok(wire)
    }

    /// Leaves the connection as it is if the server has no TLS and the mode allows that. Returns the client's identity.
    fn encrypt(&self, wire: &mut Wire) -> Result<Option<Arc<Identity>>, Failure> {
        let Login { source, host, .. } = *self;
        if !source.tls.is_direct && !wire.ask_for_tls()? {
            return match source.tls.mode >= Mode::Require {
                true => Err(refused("it does not offer TLS, which sslmode demands: set ssl = on there").into()),
                false => Ok(None),
            };
        }
        // A mistake in the files that check the server is final: it must not end in a connection that has no checks.
        let trust = Trust::load(source)?;
        let identity = Identity::load(source).map_err(Failure::Tls)?;
        wire.link.encrypt(tls::client(&source.tls, host, trust, identity.clone())?).map_err(|error| {
            if is_timeout(&error) {
                return Failure::Final(broken(error));
            }
            let mut error = broken(error);
            if source.tls.is_direct && error.is_transient() {
                error.message += ", and that it is of version 17 or later, as sslnegotiation=direct needs";
            }
            Failure::Tls(error)
        })?;
        // Without PostgreSQL's own request for TLS, only this shows that the other end is a database.
        if source.tls.is_direct && wire.tls().and_then(|tls| tls.alpn_protocol()).is_none() {
            return Err(refused("it does not announce PostgreSQL's protocol: check the port and sslnegotiation").into());
        }
        Ok(identity)
    }
}
