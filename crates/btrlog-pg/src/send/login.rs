//! From a new connection to a client that knows the password.

use std::path::PathBuf;

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};

use super::peer::{Peer, put_text, violation};
use crate::link::Message;
use crate::server::{ACCEPTED, Acceptor, SASL, SASL_CONTINUE, SASL_FINAL, Verifier, text};
use crate::{Error, Result};

const WANTS_TLS: u32 = 80_877_103;
const WANTS_GSSAPI: u32 = 80_877_104;
const PROTOCOL_3: u32 = 3 << 16;

#[derive(Debug)]
pub enum Tls {
    /// They are read at each login, so they can be renewed.
    Files {
        certificate: PathBuf,
        key: PathBuf,
    },
    SelfSigned(Acceptor),
}

#[derive(Debug)]
pub struct Credentials {
    pub tls: Tls,
    pub verifier: Verifier,
}

fn queue_step(peer: &mut Peer, step: u32, bytes: &[u8]) {
    peer.queue(b'R', |body| {
        body.put_u32(step);
        body.put_slice(bytes);
    });
}

fn receive_step(peer: &mut Peer) -> Result<Bytes> {
    match peer.receive()? {
        Message { tag: b'p', body } => Ok(body),
        _ => Err(violation("it has not logged in")),
    }
}

fn next_text(body: &mut Bytes) -> Result<String> {
    text(body).map_err(|_| violation("a message is cut short"))
}

impl Credentials {
    /// Names the peer, if it may come in.
    pub fn admit(&self, peer: &mut Peer) -> Result<()> {
        let mut end_point = if peer.begins_encrypted() { self.encrypt(peer)? } else { None };
        let (mut greeting, mut may_ask_for_gssapi) = (peer.receive_untagged()?, true);
        let version = loop {
            match greeting.try_get_u32().unwrap_or_default() {
                WANTS_TLS if peer.link.tls().is_none() => {
                    peer.link.send(b"S").map_err(|error| peer.broken(error))?;
                    end_point = self.encrypt(peer)?;
                }
                WANTS_GSSAPI if std::mem::take(&mut may_ask_for_gssapi) => {
                    peer.link.send(b"N").map_err(|error| peer.broken(error))?;
                }
                version if version >> 16 == 3 => break version,
                _ => return Err(violation("the greeting is wrong")),
            }
            greeting = peer.receive_untagged()?;
        };
        if peer.link.tls().is_none() && !peer.is_local() {
            return Err(Error::of_server("28000", "from another machine it takes only TLS: set sslmode=require"));
        }
        let name = read_greeting(peer, version, greeting)?;
        self.authenticate(peer, end_point.as_deref())?;
        peer.name = name;
        Ok(())
    }

    /// Returns what SCRAM can bind itself to.
    fn encrypt(&self, peer: &mut Peer) -> Result<Option<Vec<u8>>> {
        let acceptor = match &self.tls {
            Tls::Files { certificate, key } => Acceptor::load(certificate, key)?,
            Tls::SelfSigned(acceptor) => acceptor.clone(),
        };
        peer.link.encrypt(acceptor.accept()?).map_err(|error| peer.broken(error))?;
        Ok(acceptor.end_point)
    }

    fn authenticate(&self, peer: &mut Peer, end_point: Option<&[u8]>) -> Result<()> {
        let mut mechanisms = Vec::new();
        let names = end_point.map(|_| SCRAM_SHA_256_PLUS).into_iter().chain([SCRAM_SHA_256, ""]);
        names.for_each(|name| put_text(&mut mechanisms, name));
        queue_step(peer, SASL, &mechanisms);
        let mut first = receive_step(peer)?;
        let binds = next_text(&mut first)? == SCRAM_SHA_256_PLUS;
        let offer = self.verifier.challenge(first.get(4..).unwrap_or_default(), end_point, binds)?;
        queue_step(peer, SASL_CONTINUE, offer.challenge.as_bytes());
        let Some(proof) = offer.check(&receive_step(peer)?) else {
            let advice = "take primary_conninfo from `btrlog pg send` with --print-conninfo";
            return Err(Error::of_server("28P01", format!("the password is wrong: {advice}")));
        };
        queue_step(peer, SASL_FINAL, proof.as_bytes());
        queue_step(peer, ACCEPTED, &[]);
        Ok(())
    }
}

/// Returns the client's name.
fn read_greeting(peer: &mut Peer, version: u32, mut greeting: Bytes) -> Result<String> {
    let (mut name, mut is_physical, mut extensions) = (String::new(), false, Vec::new());
    while let Some(key) = Some(next_text(&mut greeting)?).filter(|key| !key.is_empty()) {
        let value = next_text(&mut greeting)?;
        match &*key {
            "application_name" => name = value,
            "replication" => is_physical = ["true", "on", "yes", "1"].contains(&&*value.to_ascii_lowercase()),
            _ if key.starts_with("_pq_.") => extensions.push(key),
            _ => {}
        }
    }
    if !is_physical {
        return Err(Error::of_server("0A000", "this is no database, and only feeds standbys: connect to one of those"));
    }
    if version != PROTOCOL_3 || !extensions.is_empty() {
        peer.queue(b'v', |body| {
            body.put_u32(PROTOCOL_3);
            body.put_u32(extensions.len() as u32);
            extensions.iter().for_each(|key| put_text(body, key));
        });
    }
    Ok(name)
}
