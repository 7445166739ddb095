//! A standby's connection, and the messages that a server sends on it.

use std::fmt;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use bytes::{BufMut, Bytes};

use crate::link::{BadSize, Link, Message};
use crate::{Error, Result};

/// A standby sends only short commands and reports.
const MESSAGE_SIZE_MAX: usize = 10_000;
/// As long as PostgreSQL's own `wal_sender_timeout`.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The types of a row's cells, by their OIDs.
#[derive(Clone, Copy)]
pub enum Type {
    BigInteger = 20,
    Text = 25,
}

#[derive(Debug)]
pub struct Peer {
    pub link: Link,
    socket: TcpStream,
    address: SocketAddr,
    /// Its `application_name`, once it has logged in.
    pub name: String,
    /// It has closed the connection, which deserves no warning.
    pub has_left: bool,
    outgoing: Vec<u8>,
}

pub fn violation(what: impl fmt::Display) -> Error {
    Error::of_server("08P01", format!("{what}: this port is for PostgreSQL's physical replication"))
}

pub fn put_text(body: &mut Vec<u8>, text: &str) {
    body.extend(text.bytes().filter(|byte| *byte != 0));
    body.push(0);
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.name {
            "" => write!(f, "the client at {}", self.address),
            name => write!(f, "standby {name:?} at {}", self.address),
        }
    }
}

impl Peer {
    pub fn new(socket: TcpStream, address: SocketAddr) -> io::Result<Peer> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let link = Link::new(Box::new(socket.try_clone()?));
        Ok(Peer { link, socket, address, name: String::new(), has_left: false, outgoing: Vec::new() })
    }

    pub fn is_local(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }

    /// Standbys often keep the default name, so their machines tell them apart.
    pub fn full_name(&self) -> String {
        let host = if self.is_local() { btrlog_io::host_name() } else { self.address.ip().to_string() };
        format!("{}@{host}", self.name)
    }

    /// Whether it opens with a TLS handshake, as under `sslnegotiation=direct`.
    pub fn begins_encrypted(&self) -> bool {
        let mut first = [0];
        self.socket.peek(&mut first).is_ok() && first == [0x16]
    }

    pub fn broken(&mut self, error: io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        self.has_left = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        match error.kind() {
            WouldBlock => silent(),
            _ => Error::new(ErrorKind::Unavailable, error),
        }
    }

    /// Reads once, if anything comes within `wait`.
    pub fn listen(&mut self, wait: Duration) -> Result<bool> {
        self.link.fill(wait).map_err(|error| self.broken(error))
    }

    pub fn take(&mut self) -> Result<Option<Message>> {
        let message = self.link.take(MESSAGE_SIZE_MAX).map_err(|BadSize| violation("a message is too long"))?;
        match message {
            Some(Message { tag: b'X', .. }) => Err(self.broken(io::ErrorKind::UnexpectedEof.into())),
            message => Ok(message),
        }
    }

    pub fn receive(&mut self) -> Result<Message> {
        self.wait_for(Peer::take)
    }

    pub fn receive_untagged(&mut self) -> Result<Bytes> {
        self.wait_for(|peer| peer.link.take_untagged(MESSAGE_SIZE_MAX).map_err(|_| violation("the greeting is wrong")))
    }

    fn wait_for<T>(&mut self, take: impl Fn(&mut Peer) -> Result<Option<T>>) -> Result<T> {
        self.flush()?;
        let began = Instant::now();
        loop {
            if let Some(taken) = take(self)? {
                return Ok(taken);
            }
            self.listen(PATIENCE.checked_sub(began.elapsed()).ok_or_else(silent)?)?;
        }
    }

    /// It goes out at the next `flush` or `receive`.
    pub fn queue(&mut self, tag: u8, write: impl FnOnce(&mut Vec<u8>)) {
        self.outgoing.push(tag);
        let start = self.outgoing.len();
        self.outgoing.put_u32(0);
        write(&mut self.outgoing);
        let size = (self.outgoing.len() - start) as u32;
        self.outgoing[start..][..4].copy_from_slice(&size.to_be_bytes());
    }

    pub fn flush(&mut self) -> Result<()> {
        let sent = self.link.send(&self.outgoing);
        self.outgoing.clear();
        sent.map_err(|error| self.broken(error))
    }

    /// A result of one row. `None` is a null.
    pub fn queue_row(&mut self, cells: &[(&str, Type, Option<&str>)]) {
        self.queue(b'T', |body| {
            body.put_u16(cells.len() as u16);
            for (name, kind, _) in cells {
                put_text(body, name);
                // It is of no table, has no fixed size and no modifier, and comes as text.
                body.put_slice(&[0; 6]);
                body.put_u32(*kind as u32);
                body.put_slice(&[0xff; 6]);
                body.put_u16(0);
            }
        });
        self.queue(b'D', |body| {
            body.put_u16(cells.len() as u16);
            for (_, _, value) in cells {
                body.put_i32(value.map_or(-1, |value| value.len() as i32));
                body.put_slice(value.unwrap_or_default().as_bytes());
            }
        });
    }

    pub fn queue_completion(&mut self, command: &str) {
        self.queue(b'C', |body| put_text(body, command));
    }

    /// Tells the standby, whose own log is where its operator looks first.
    pub fn fail(&mut self, error: &Error) {
        self.queue(b'E', |body| {
            let message = format!("btrlog: {error}");
            for (field, text) in [(b'S', "FATAL"), (b'V', "FATAL"), (b'C', error.sql_state()), (b'M', &message)] {
                body.push(field);
                put_text(body, text);
            }
            body.push(0);
        });
        _ = self.socket.set_write_timeout(Some(Duration::from_secs(1)));
        _ = self.link.send(&std::mem::take(&mut self.outgoing));
    }
}

pub fn silent() -> Error {
    Error::new(ErrorKind::Unavailable, format!("it has not answered for {} s", PATIENCE.as_secs()))
}
