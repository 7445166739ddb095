//! A connection, and the messages on it.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::ClientConnection;

use super::source::Host;
use crate::{Error, Result};

/// A server sends WAL and backups in far smaller messages, and only a history in one that may be large.
const MESSAGE_SIZE_MAX: usize = 8 << 20;
/// Between two calls of `take_warnings`.
const WARNINGS_MAX: usize = 1000;
const READ_SIZE: usize = 256 << 10;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

trait Socket: Read + Write + AsFd + Send + std::fmt::Debug {}
impl Socket for TcpStream {}
impl Socket for UnixStream {}

#[derive(Debug)]
pub struct Wire {
    socket: Box<dyn Socket>,
    tls: Option<ClientConnection>,
    received: BytesMut,
    scratch: Box<[u8]>,
    /// How long `receive` waits.
    pub patience: Duration,
    warnings: Vec<String>,
    /// Those that came while `warnings` was full.
    dropped_warnings: u64,
}

#[derive(Debug)]
pub struct Message {
    pub tag: u8,
    pub body: Bytes,
}

pub fn broken(error: io::Error) -> Error {
    // That is how a socket's timeout shows.
    let error = if error.kind() == io::ErrorKind::WouldBlock { io::Error::other("it does not answer") } else { error };
    let (kind, advice) = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => (
            ErrorKind::Unauthorized,
            "check sslrootcert, and that the certificate is of X.509 version 3 with the host in its subjectAltName",
        ),
        Some(rustls::Error::AlertReceived(_)) => (ErrorKind::Unauthorized, "check sslcert, and the server's log"),
        _ => (ErrorKind::Unavailable, "check that the server is running and can be reached"),
    };
    Error::new(kind, format!("{error}: {advice}"))
}

pub fn malformed<T>(_: T) -> Error {
    Error::new(ErrorKind::Other, "its answer is not that of a PostgreSQL server: check the host and the port")
}

/// The next string that ends in a zero.
pub fn text(body: &mut Bytes) -> Result<String> {
    let size = body.iter().position(|byte| *byte == 0).ok_or(()).map_err(malformed)?;
    Ok(String::from_utf8_lossy(&body.split_to(size + 1)[..size]).into_owned())
}

/// The SQLSTATE and the text of an error or a notice.
fn report(mut body: Bytes) -> Result<(String, String)> {
    let (mut state, mut parts) = (String::new(), Vec::new());
    loop {
        match body.try_get_u8().map_err(malformed)? {
            0 => return Ok((state, parts.join("; "))),
            b'C' => state = text(&mut body)?,
            b'M' | b'D' | b'H' => parts.push(text(&mut body)?),
            _ => _ = text(&mut body)?,
        }
    }
}

fn connect(host: &Host, timeout: Duration) -> io::Result<Box<dyn Socket>> {
    if host.address.starts_with('/') {
        let socket = UnixStream::connect(format!("{}/.s.PGSQL.{}", host.address, host.port))?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        return Ok(Box::new(socket));
    }
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in (&*host.address, host.port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    Ok(Box::new(socket))
}

impl Wire {
    pub fn connect(host: &Host, patience: Duration) -> Result<Wire> {
        let (socket, scratch) = (connect(host, patience).map_err(broken)?, vec![0; READ_SIZE].into());
        Ok(Wire {
            socket,
            tls: None,
            received: BytesMut::new(),
            scratch,
            patience,
            warnings: Vec::new(),
            dropped_warnings: 0,
        })
    }

    /// Returns false if the server has no TLS.
    pub fn encrypt(&mut self, mut tls: ClientConnection) -> Result<bool> {
        self.send(|buffer| {
            frontend::ssl_request(buffer);
            Ok(())
        })?;
        // One byte only: whatever followed it would pass for encrypted.
        let mut answer = [0];
        self.socket.read_exact(&mut answer).map_err(broken)?;
        match answer {
            [b'S'] => {}
            [b'N'] => return Ok(false),
            [b'E'] => return Err(Error::new(ErrorKind::Unavailable, "it takes no connection now: see its log")),
            _ => return Err(malformed(())),
        }
        while tls.is_handshaking() {
            tls.complete_io(&mut self.socket).map_err(broken)?;
        }
        self.tls = Some(tls);
        Ok(true)
    }

    /// The server's, if the connection is encrypted.
    pub fn certificate(&self) -> Option<&[u8]> {
        Some(self.tls.as_ref()?.peer_certificates()?.first()?)
    }

    pub fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut buffer = BytesMut::with_capacity(64);
        write(&mut buffer).map_err(Error::invalid)?;
        let Some(tls) = &mut self.tls else { return self.socket.write_all(&buffer).map_err(broken) };
        tls.writer().write_all(&buffer).map_err(broken)?;
        while tls.wants_write() {
            tls.write_tls(&mut self.socket).map_err(broken)?;
        }
        Ok(())
    }

    /// Reads once, if anything comes within `wait`.
    pub fn fill(&mut self, wait: Duration) -> Result<bool> {
        let timeout = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ };
        match poll(&mut [PollFd::new(&self.socket.as_fd(), PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => return Ok(false),
            polled => polled.map_err(|error| broken(error.into()))?,
        };
        let size = self.socket.read(&mut self.scratch).map_err(broken)?;
        let mut bytes = &self.scratch[..size];
        let Some(tls) = self.tls.as_mut().filter(|_| size > 0) else {
            self.received.extend_from_slice(bytes);
            return if size > 0 { Ok(true) } else { Err(broken(io::Error::other("the connection was closed"))) };
        };
        while !bytes.is_empty() && tls.read_tls(&mut bytes).map_err(broken)? > 0 {
            let state = tls.process_new_packets().map_err(|error| broken(io::Error::other(error)))?;
            let start = self.received.len();
            self.received.resize(start + state.plaintext_bytes_to_read(), 0);
            tls.reader().read_exact(&mut self.received[start..]).map_err(broken)?;
        }
        Ok(true)
    }

    /// The next message that has been read already. The server's errors are errors here too.
    pub fn take(&mut self) -> Result<Option<Message>> {
        while let Some(&[tag, a, b, c, d]) = self.received.first_chunk() {
            let size = u32::from_be_bytes([a, b, c, d]) as usize;
            if !(4..=MESSAGE_SIZE_MAX).contains(&size) {
                return Err(malformed(()));
            }
            if self.received.len() <= size {
                break;
            }
            let body = self.received.split_to(1 + size).split_off(5).freeze();
            match tag {
                b'E' => return Err(report(body).map(|(state, message)| Error::of_server(&state, message))?),
                b'N' => match report(body)? {
                    // A mere notice.
                    (state, _) if state == "00000" => {}
                    (_, warning) if self.warnings.len() < WARNINGS_MAX => self.warnings.push(warning),
                    _ => self.dropped_warnings += 1,
                },
                b'S' => {}
                _ => return Ok(Some(Message { tag, body })),
            }
        }
        Ok(None)
    }

    /// The server's warnings since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let dropped = Some(std::mem::take(&mut self.dropped_warnings)).filter(|count| *count > 0);
        self.warnings.extend(dropped.map(|count| format!("it gave {count} more warnings: see its log")));
        std::mem::take(&mut self.warnings)
    }

    pub fn receive(&mut self) -> Result<Message> {
        let began = Instant::now();
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            let left = self.patience.checked_sub(began.elapsed());
            self.fill(left.ok_or_else(|| broken(io::Error::other("it does not answer")))?)?;
        }
    }
}

impl Drop for Wire {
    /// Spares the server's log a line about an unexpected end.
    fn drop(&mut self) {
        let _ = self.send(|buffer| {
            frontend::terminate(buffer);
            Ok(())
        });
    }
}
