//! From a socket to a session: TLS, the start-up message and authentication.

use btrlog::ErrorKind;
use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256};
use postgres_protocol::message::frontend;

use super::source::{Binding, Host, Source, SslMode};
use super::wire::{Message, Wire, malformed, text};
use super::{certificate, tls};
use crate::{Error, Result};

const ACCEPTED: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

fn refused(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unauthorized, message)
}

/// `settings` are for the session. The user's own `options` override them.
pub fn log_in(source: &Source, host: &Host, application: &str, settings: &str) -> Result<Wire> {
    let options = format!("{settings} {}", source.option("options").unwrap_or_default());
    let parameters =
        [("user", &*source.user), ("replication", "true"), ("application_name", application), ("options", &options)];
    let attempt = |wants_tls: bool, was_encrypted: &mut bool| {
        let tls = wants_tls.then(|| tls::client(source, host)).transpose()?;
        let mut wire = Wire::connect(host, source.connect_timeout)?;
        *was_encrypted = tls.map_or(Ok(false), |tls| wire.encrypt(tls))?;
        if wants_tls && !*was_encrypted && source.ssl_mode >= SslMode::Require {
            return Err(refused("it does not offer TLS, which sslmode demands: set ssl = on there"));
        }
        wire.send(|buffer| frontend::startup_message(parameters, buffer))?;
        authenticate(&mut wire, source, host)?;
        while wire.receive()?.tag != b'Z' {}
        Ok(wire)
    };
    let mode = if host.address.starts_with('/') { SslMode::Disable } else { source.ssl_mode };
    let mut was_encrypted = false;
    let outcome = attempt(mode >= SslMode::Prefer, &mut was_encrypted).or_else(|error| {
        // `pg_hba.conf` may allow only the other kind.
        match error.has_state("28000") && (mode == SslMode::Allow || mode == SslMode::Prefer && was_encrypted) {
            true => attempt(!was_encrypted, &mut was_encrypted)
                .map_err(|second| if second.has_state("28000") { error } else { second }),
            false => Err(error),
        }
    });
    outcome.map_err(|error| match error.has_state("28000") || error.has_state("42501") {
        true => {
            let advice = "the role needs LOGIN and REPLICATION, and a line for `replication` in pg_hba.conf";
            refused(format!("{error}: {advice}"))
        }
        false => error,
    })
}

fn request(wire: &mut Wire) -> Result<(u32, Bytes)> {
    let Message { tag: b'R', mut body } = wire.receive()? else { return Err(malformed(())) };
    Ok((body.try_get_u32().map_err(malformed)?, body))
}

/// A server must not skip a step of SCRAM, in which it proves that it knows the password.
fn expect(wire: &mut Wire, wanted: u32) -> Result<Bytes> {
    let (code, body) = request(wire)?;
    if code == wanted { Ok(body) } else { Err(refused("it broke off authentication: check the host")) }
}

fn authenticate(wire: &mut Wire, source: &Source, host: &Host) -> Result<()> {
    let missing = || refused("it asks for a password: put it in ~/.pgpass, in PGPASSWORD or in the connection string");
    let password = || source.password(host)?.ok_or_else(missing);
    let answer = match request(wire)? {
        (SASL, mechanisms) => return scram(wire, source.binding, mechanisms, &password()?),
        _ if source.binding == Binding::Require => return Err(unbound()),
        (ACCEPTED, _) => return Ok(()),
        (CLEARTEXT, _) => password()?,
        (MD5, salt) => {
            md5_hash(source.user.as_bytes(), password()?.as_bytes(), salt[..].try_into().map_err(malformed)?)
        }
        _ => {
            return Err(refused("btrlog lacks its method of authentication: use scram-sha-256 or cert in pg_hba.conf"));
        }
    };
    wire.send(|buffer| frontend::password_message(answer.as_bytes(), buffer))?;
    expect(wire, ACCEPTED).map(drop)
}

fn unbound() -> Error {
    refused("channel_binding=require needs TLS with an RSA or ECDSA certificate, and scram-sha-256 in pg_hba.conf")
}

fn scram(wire: &mut Wire, binding: Binding, mut mechanisms: Bytes, password: &str) -> Result<()> {
    let offers_binding = std::iter::from_fn(|| text(&mut mechanisms).ok()).any(|name| name == SCRAM_SHA_256_PLUS);
    let end_point = wire.certificate().filter(|_| binding != Binding::Disable).and_then(certificate::end_point);
    let (mechanism, binding) = match end_point {
        Some(end_point) if offers_binding => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(end_point)),
        _ if binding == Binding::Require => return Err(unbound()),
        // Lets the server notice if its offer was removed on the way.
        Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    let failed = |error| refused(format!("it did not prove that it knows the password ({error}): check the host"));
    let mut scram = ScramSha256::new(password.as_bytes(), binding);
    wire.send(|buffer| frontend::sasl_initial_response(mechanism, scram.message(), buffer))?;
    scram.update(&expect(wire, SASL_CONTINUE)?).map_err(failed)?;
    wire.send(|buffer| frontend::sasl_response(scram.message(), buffer))?;
    scram.finish(&expect(wire, SASL_FINAL)?).map_err(failed)?;
    expect(wire, ACCEPTED).map(drop)
}
