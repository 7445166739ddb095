//! Answers a server's request for a password, if `require_auth` and `channel_binding` allow its method.

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use postgres_protocol::message::frontend;

use super::login::refused;
use super::options::Options;
use super::scram::{Channel, Scram};
use super::source::{Host, Source};
use super::wire::{Wire, malformed, text};
use super::{password, tls};
use crate::link::Message;
use crate::{Error, Result};

pub const ACCEPTED: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
pub const SASL: u32 = 10;
pub const SASL_CONTINUE: u32 = 11;
pub const SASL_FINAL: u32 = 12;
const WRONG_PASSWORD: &str = "28P01";
/// The names that `require_auth` takes.
const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Binding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Debug)]
pub struct Demands {
    /// The methods that the server may ask for.
    methods: Vec<&'static str>,
    binding: Binding,
}

impl Demands {
    pub fn read(options: &Options) -> Result<Demands> {
        let bindings = [("disable", Binding::Disable), ("prefer", Binding::Prefer), ("require", Binding::Require)];
        Ok(Demands {
            methods: allowed_methods(options)?,
            binding: options.choose("channel_binding", Binding::Prefer, &bindings)?,
        })
    }

    fn check(&self, method: &str) -> Result<()> {
        if !self.methods.contains(&method) {
            return Err(refused(format!(
                "its method of authentication is \"{method}\", which require_auth forbids: check the host and its \
                 pg_hba.conf"
            )));
        }
        if self.binding == Binding::Require && method != "scram-sha-256" { Err(unbound()) } else { Ok(()) }
    }
}

fn allowed_methods(options: &Options) -> Result<Vec<&'static str>> {
    let Some(list) = options.get("require_auth") else { return Ok(METHODS.into()) };
    let forbids = list.starts_with('!');
    if list.split(',').any(|item| item.starts_with('!') != forbids) {
        return Err(options.invalid("require_auth", "must have a ! before either every method or none"));
    }
    let listed: Vec<_> = list.split(',').map(|item| item.strip_prefix('!').unwrap_or(item)).collect();
    if !listed.iter().all(|method| METHODS.contains(method)) {
        return Err(options.invalid("require_auth", format!("must list some of {}", METHODS.join(","))));
    }
    Ok(METHODS.into_iter().filter(|method| listed.contains(method) != forbids).collect())
}

fn unbound() -> Error {
    refused("channel_binding=require needs TLS with an RSA or ECDSA certificate, and scram-sha-256 in pg_hba.conf")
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

/// Returns once the server has accepted the user.
pub fn authenticate(wire: &mut Wire, source: &Source, host: &Host) -> Result<()> {
    let (code, body) = request(wire)?;
    let mut rest = body.clone();
    let mechanisms: Vec<_> = std::iter::from_fn(|| text(&mut rest).ok().filter(|name| !name.is_empty())).collect();
    let offers = |mechanism| mechanisms.iter().any(|name| name == mechanism);
    let method = match code {
        ACCEPTED => "none",
        CLEARTEXT => "password",
        MD5 => "md5",
        SASL if offers(SCRAM_SHA_256) || offers(SCRAM_SHA_256_PLUS) => "scram-sha-256",
        _ => {
            return Err(refused("btrlog lacks its method of authentication: use scram-sha-256 or cert in pg_hba.conf"));
        }
    };
    // The method is checked before anything that derives from the password is sent.
    source.authentication.check(method)?;
    if code == ACCEPTED {
        return Ok(());
    }
    let missing = || {
        refused(
            "it asks for a password: put it in a line of ~/.pgpass that fits, saved as UTF-8, in PGPASSWORD or in the connection string",
        )
    };
    let password = password::find(source, host)?.ok_or_else(missing)?;
    let mut send = |text: &str| wire.send(|buffer| frontend::password_message(text.as_bytes(), buffer));
    let answered = match code {
        CLEARTEXT => send(&password.text),
        MD5 => {
            send(&md5_hash(source.user.as_bytes(), password.text.as_bytes(), body[..].try_into().map_err(malformed)?))
        }
        _ => scram(wire, source.authentication.binding, offers(SCRAM_SHA_256_PLUS), &password.text),
    };
    answered.and_then(|()| expect(wire, ACCEPTED).map(drop)).map_err(|mut error| {
        if let Some(file) = password.file.filter(|_| error.has_state(WRONG_PASSWORD)) {
            error.message += &format!(": check its line in {}, where a space at the end counts", file.display());
        }
        error
    })
}

fn scram(wire: &mut Wire, binding: Binding, offers_binding: bool, password: &str) -> Result<()> {
    if offers_binding && wire.tls().is_none() {
        return Err(refused("it takes the connection for encrypted, which it is not: check what lies in between"));
    }
    let (mechanism, channel) = match wire.tls().filter(|_| binding != Binding::Disable).and_then(tls::end_point) {
        Some(hash) if offers_binding => (SCRAM_SHA_256_PLUS, Channel::Bound(hash)),
        _ if binding == Binding::Require => return Err(unbound()),
        Some(_) => (SCRAM_SHA_256, Channel::NotOffered),
        None => (SCRAM_SHA_256, Channel::Unbound),
    };
    let scram = Scram::new(channel)?;
    wire.send(|buffer| frontend::sasl_initial_response(mechanism, scram.first_message().as_bytes(), buffer))?;
    let (answer, expected) = scram.answer(&expect(wire, SASL_CONTINUE)?, password)?;
    wire.send(|buffer| frontend::sasl_response(answer.as_bytes(), buffer))?;
    expected.check(&expect(wire, SASL_FINAL)?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::server::options::tests::message;
    use crate::server::source::tests::source;

    /// Against a server that makes these requests. Returns the outcome, and all that the server was sent.
    fn against(options: &str, requests: &[(u32, &[u8])]) -> (Result<()>, String) {
        let (client, mut server) = UnixStream::pair().unwrap();
        for (code, body) in requests {
            let size = 8 + body.len() as u32;
            server.write_all(&[&b"R"[..], &size.to_be_bytes(), &code.to_be_bytes(), body].concat()).unwrap();
        }
        let source = source(&format!("password=hunter2 {options}")).unwrap();
        let outcome = authenticate(&mut Wire::new(Box::new(client), source.connect_timeout), &source, &source.hosts[0]);
        let mut sent = Vec::new();
        server.read_to_end(&mut sent).unwrap();
        (outcome, String::from_utf8_lossy(&sent).into())
    }

    #[test]
    fn a_method_that_is_forbidden_gets_no_password() {
        for options in ["require_auth=scram-sha-256,none", "require_auth=!md5,!password", "channel_binding=require"] {
            for request in [(CLEARTEXT, &b""[..]), (MD5, b"salt")] {
                let (outcome, sent) = against(options, &[request]);
                assert!(message(outcome).contains(options.split('=').next().unwrap()), "{options}");
                assert_eq!(sent, "X\0\0\0\u{4}", "only the end of the session is sent");
            }
        }
        let (outcome, sent) = against("require_auth=password", &[(CLEARTEXT, b""), (ACCEPTED, b"")]);
        assert!(outcome.is_ok() && sent.contains("hunter2"));
    }

    #[test]
    fn a_server_may_ask_for_nothing_only_if_that_is_allowed() {
        for (list, is_allowed) in [("''", true), ("none,md5", true), ("!md5", true), ("md5", false), ("!none", false)] {
            assert_eq!(against(&format!("require_auth={list}"), &[(ACCEPTED, b"")]).0.is_ok(), is_allowed, "{list}");
        }
    }

    #[test]
    fn scram_cannot_be_cut_short_or_mistaken() {
        assert!(message(against("", &[(SASL, b"SCRAM-SHA-256\0\0"), (ACCEPTED, b"")]).0).contains("broke off"));
        assert!(message(against("", &[(SASL, b"SCRAM-SHA-256-PLUS\0\0")]).0).contains("for encrypted"));
        assert!(message(against("", &[(SASL, b"OAUTHBEARER\0\0")]).0).contains("lacks its method"));
    }
}
