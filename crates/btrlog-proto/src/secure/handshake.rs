//! The two messages of Noise `NNpsk0`: the client's hello and the node's welcome.

use bytes::BufMut;
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState};

use super::session::Terms;
use super::{Key, Scope, Secret, Session, random};
use crate::format::codec::Input;
use crate::limits::NAME_SIZE_MAX;
use crate::wire::{Hello, MAC_SIZE, Versions, Welcome};
use crate::{KeyId, SessionId};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PUBLIC_KEY_SIZE: usize = 32;
/// Every scope is padded to the longest. That hides its length, and keeps a hello larger than any answer.
const SCOPE_SIZE: usize = 10 + NAME_SIZE_MAX;
/// Later versions may add to either payload.
const PAYLOAD_SIZE_MAX: usize = 1024;

/// The prologue is all that a hello says in the clear, so that nobody can talk the two sides into an older version.
fn builder<'a>(material: &'a [u8; 32], prologue: &'a [u8]) -> Builder<'a> {
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = Builder::with_resolver(PROTOCOL.parse().expect("snow knows it"), Box::new(resolver));
    builder.psk(0, material).and_then(|builder| builder.prologue(prologue)).expect("each is set once")
}

fn write(state: &mut HandshakeState, payload: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + PUBLIC_KEY_SIZE + payload.len() + MAC_SIZE, 0);
    state.write_message(payload, &mut out[start..]).expect("it is our turn, and there is room");
}

fn new_id() -> SessionId {
    SessionId(u64::from_le_bytes(random()))
}

/// A client's handshake, waiting for the welcome.
#[derive(Debug)]
pub(crate) struct Initiator {
    pub id: SessionId,
    pub hello: Vec<u8>,
    state: HandshakeState,
    scope: Scope,
    secret: KeyId,
}

impl Initiator {
    pub fn new(key: &Key, versions: Versions) -> Initiator {
        let id = new_id();
        let mut payload = key.scope.encode();
        let mut hello = Hello::encode_prologue(id, versions, key.secret, &key.scope.digest());
        let mut state = builder(&key.material, &hello).build_initiator().expect("NNpsk0 needs nothing else");
        payload.resize(SCOPE_SIZE, 0);
        write(&mut state, &payload, &mut hello);
        Initiator { id, hello, state, scope: key.scope.clone(), secret: key.secret }
    }

    /// Gives itself back if the welcome is forged, so that the real one still counts.
    pub fn finish(mut self: Box<Self>, welcome: &Welcome<'_>) -> Result<Session, Box<Initiator>> {
        let mut payload = [0; PAYLOAD_SIZE_MAX];
        let Ok(size) = self.state.read_message(welcome.message, &mut payload) else { return Err(self) };
        let mut input = Input(&payload[..size]);
        let (Some(remote_id), Some(version)) = (input.u64().map(SessionId), input.u8()) else { return Err(self) };
        let terms = Terms { version, remote_id, is_client: true, scope: self.scope, secret: self.secret };
        Ok(Session::new(self.state.into_stateless_transport_mode().expect("both messages have passed"), terms))
    }
}

/// A hello that was written by a holder of its key, though perhaps long ago.
#[derive(Debug)]
pub(crate) struct Responder {
    pub scope: Scope,
    state: HandshakeState,
}

impl Responder {
    /// Takes a few hashes, and no Diffie-Hellman.
    pub fn verify(hello: &Hello<'_>, secret: &Secret) -> Option<Responder> {
        let mut state = builder(&secret.derive(&hello.scope_digest), hello.prologue).build_responder().ok()?;
        let mut payload = [0; PAYLOAD_SIZE_MAX];
        let size = state.read_message(hello.message, &mut payload).ok().filter(|&size| size >= SCOPE_SIZE)?;
        let scope = Scope::decode(&mut Input(&payload[..size])).filter(|scope| scope.digest() == hello.scope_digest)?;
        Some(Responder { scope, state })
    }

    /// Returns our id for the session, and the welcome.
    pub fn accept(mut self, hello: &Hello<'_>, version: u8) -> (SessionId, Session, Vec<u8>) {
        let id = new_id();
        let mut payload = Vec::new();
        let mut welcome = Welcome::encode_head(hello.id);
        payload.put_u64_le(id.0);
        payload.put_u8(version);
        write(&mut self.state, &payload, &mut welcome);
        let terms = Terms { version, remote_id: hello.id, is_client: false, scope: self.scope, secret: hello.secret };
        (
            id,
            Session::new(self.state.into_stateless_transport_mode().expect("both messages have passed"), terms),
            welcome,
        )
    }
}
