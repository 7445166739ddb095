//! The sending side of streaming replication, so that a standby can follow the log as it would a primary.

mod command;
mod login;
mod peer;
mod positions;
mod session;
mod wal;

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use login::{Credentials, Tls};
use peer::{Peer, violation};
use positions::Positions;
use session::Session;

use crate::archive::Archive;
use crate::link::is_readable;
use crate::server::{Acceptor, Verifier, quote_option};
use crate::{Error, Event, Observer, Result};

/// A further standby is turned away.
const STANDBYS_MAX: usize = 32;
/// One more closes the oldest, so that idle connections cannot keep a standby out.
const LOGINS_MAX: usize = 32;
const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
const SLICE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Sender {
    listener: TcpListener,
    credentials: Credentials,
    /// For how long retention keeps the WAL of a standby that has gone. `None` keeps no positions.
    pub expiry: Option<Duration>,
    /// The least timeline to claim. A standby then stores a history for each up to that, and never picks one of them.
    pub(crate) timeline_claimed: AtomicU32,
    /// Some standby has logged in.
    pub(crate) was_reached: AtomicBool,
    /// The timeline that was claimed to the last standby that then asked for WAL.
    pub(crate) timeline_learned: AtomicU32,
}

/// What the connections' threads share.
struct Shared<'a> {
    sender: &'a Sender,
    archive: &'a Archive,
    stop: &'a AtomicBool,
    observe: Observer<'a>,
    positions: Positions,
    standbys: AtomicUsize,
}

struct Connection<'scope> {
    socket: TcpStream,
    opened_at: Instant,
    has_logged_in: Arc<AtomicBool>,
    thread: ScopedJoinHandle<'scope, ()>,
}

/// How a standby finds a sender.
pub struct Route {
    pub host: String,
    pub port: u16,
    /// The standby's `application_name`.
    pub name: String,
    pub password: String,
}

impl Route {
    /// Its `primary_conninfo`.
    pub fn conninfo(&self) -> String {
        self.conninfo_with("password", &self.password)
    }

    /// Channel binding proves that the other end knows the password, whatever its certificate is. A root that does not
    /// exist keeps libpq from looking for its usual one.
    pub(crate) fn conninfo_with(&self, key: &str, value: &str) -> String {
        let ([host, name, value], port) = ([&self.host, &self.name, value].map(quote_option), self.port);
        format!(
            "host={host} port={port} user=btrlog application_name={name} sslmode=require channel_binding=require \
             gssencmode=disable sslrootcert=none {key}={value}"
        )
    }
}

impl std::fmt::Debug for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Route").field("host", &self.host).field("name", &self.name).finish_non_exhaustive()
    }
}

impl Sender {
    /// Without the paths of a certificate and its key, it makes one up.
    pub fn listen(address: SocketAddr, password: &str, certificate: Option<(PathBuf, PathBuf)>) -> Result<Sender> {
        let tls = match certificate {
            Some((certificate, key)) => Acceptor::load(&certificate, &key).map(|_| Tls::Files { certificate, key })?,
            None => Tls::SelfSigned(Acceptor::self_signed()?),
        };
        let listener = TcpListener::bind(address).and_then(|it| it.set_nonblocking(true).map(|()| it));
        let listener = listener.map_err(|error| {
            let is_in_use = error.kind() == std::io::ErrorKind::AddrInUse;
            let kind = if is_in_use { ErrorKind::Conflict } else { ErrorKind::Invalid };
            Error::new(kind, format!("cannot listen on {address}: {error}: give another --listen"))
        })?;
        let credentials = Credentials { tls, verifier: Verifier::new(password)? };
        let (timeline_claimed, timeline_learned) = (0.into(), 0.into());
        Ok(Sender {
            listener,
            credentials,
            expiry: None,
            timeline_claimed,
            was_reached: false.into(),
            timeline_learned,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().expect("a bound socket has an address")
    }

    /// Serves until `stop` is set.
    pub fn run(&self, archive: &Archive, stop: &AtomicBool, observe: Observer<'_>) -> Result<()> {
        let positions = Positions::default();
        let shared = &Shared { sender: self, archive, stop, observe, positions, standbys: 0.into() };
        thread::scope(|scope| {
            if let Some(expiry) = self.expiry {
                let keep = move || shared.positions.keep(archive, expiry, stop, observe);
                thread::Builder::new()
                    .name("pg-positions".into())
                    .spawn_scoped(scope, keep)
                    .map_err(Error::no_thread)?;
            }
            let mut connections = VecDeque::new();
            while !stop.load(Relaxed) {
                let accepted = is_readable(&self.listener, SLICE).and_then(|_| self.listener.accept());
                close_slow_logins(&mut connections, accepted.is_ok());
                match accepted.and_then(|(socket, address)| shared.open(scope, socket, address)) {
                    Ok(connection) => connections.push_back(connection),
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                    // A lack of descriptors or threads would otherwise spin.
                    Err(_) => thread::sleep(SLICE),
                }
            }
            connections.iter().for_each(|connection| _ = connection.socket.shutdown(Shutdown::Both));
            Ok(())
        })
    }
}

fn close_slow_logins(connections: &mut VecDeque<Connection<'_>>, makes_room: bool) {
    connections.retain(|connection| !connection.thread.is_finished());
    let is_logging_in = |connection: &Connection<'_>| !connection.has_logged_in.load(Relaxed);
    let count = connections.iter().filter(|it| is_logging_in(it)).count() + usize::from(makes_room);
    let mut excess = count.saturating_sub(LOGINS_MAX);
    connections.retain(|connection| {
        let is_closed = is_logging_in(connection) && (excess > 0 || connection.opened_at.elapsed() > LOGIN_TIME_MAX);
        if is_closed {
            excess = excess.saturating_sub(1);
            _ = connection.socket.shutdown(Shutdown::Both);
        }
        !is_closed
    });
}

impl Shared<'_> {
    fn open<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        socket: TcpStream,
        address: SocketAddr,
    ) -> std::io::Result<Connection<'scope>> {
        let (handle, has_logged_in) = (socket.try_clone()?, Arc::<AtomicBool>::default());
        let (mut peer, flag) = (Peer::new(socket, address)?, has_logged_in.clone());
        let serve = move || {
            if let Err(error) = self.serve(&mut peer, &flag) {
                // What is wrong on this machine is not for strangers.
                let is_public = flag.load(Relaxed) || error.is_of_server();
                peer.fail(&if is_public { error.clone() } else { violation("the login has failed") });
                if !peer.has_left && !self.stop.load(Relaxed) {
                    (self.observe)(Event::Warning(format!("{peer}: {error}")));
                }
            }
        };
        let thread = thread::Builder::new().name("pg-standby".into()).spawn_scoped(scope, serve)?;
        Ok(Connection { socket: handle, opened_at: Instant::now(), has_logged_in, thread })
    }

    fn serve(&self, peer: &mut Peer, has_logged_in: &AtomicBool) -> Result<()> {
        self.sender.credentials.admit(peer)?;
        has_logged_in.store(true, Relaxed);
        self.sender.was_reached.store(true, Relaxed);
        let outcome = match self.standbys.fetch_add(1, Relaxed) {
            STANDBYS_MAX.. => {
                let problem = format!("{STANDBYS_MAX} standbys are connected: run another `btrlog pg send`");
                Err(Error::of_server("53300", problem))
            }
            _ => {
                let Shared { sender, archive, stop, observe, positions, .. } = self;
                let (claimed, learned) = (&sender.timeline_claimed, &sender.timeline_learned);
                Session { archive, peer, stop, observe: *observe, positions, claimed, learned, identified: 0 }.run()
            }
        };
        self.standbys.fetch_sub(1, Relaxed);
        outcome
    }
}
