//! A connection to a server, and the messages that may come on it at any time.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use rustls::Connection;

use super::tls;
use crate::link::{Link, Message, Socket};
use crate::{Error, Result};

/// A server sends WAL and backups in far smaller messages, and only a history in one that may be large.
const MESSAGE_SIZE_MAX: usize = 8 << 20;
/// At most this many warnings are kept between two calls of `take_warnings`.
const WARNINGS_MAX: usize = 1000;

#[derive(Debug)]
pub struct Wire {
    pub link: Link,
    /// How long `receive` waits.
    pub patience: Duration,
    warnings: Vec<String>,
    /// How many warnings came while `warnings` was full.
    dropped_warnings: u64,
    /// What the server last reported of `default_transaction_read_only`.
    pub is_read_only: bool,
    /// Likewise of `in_hot_standby`.
    pub is_standby: bool,
    /// Whether the server has sent an error.
    pub has_objected: bool,
}

pub fn broken(error: io::Error) -> Error {
    if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
        return tls::explain(error);
    }
    let error = if is_timeout(&error) { io::Error::other("it does not answer") } else { error };
    Error::new(ErrorKind::Unavailable, format!("{error}: check that the server is running and can be reached"))
}

/// Whether the error is one of those in which a socket's timeout shows.
pub fn is_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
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
    let mut state = String::new();
    let mut parts = Vec::new();
    loop {
        match body.try_get_u8().map_err(malformed)? {
            0 => return Ok((state, parts.join("; "))),
            b'C' => state = text(&mut body)?,
            b'M' | b'D' | b'H' => parts.push(text(&mut body)?),
            _ => _ = text(&mut body)?,
        }
    }
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>, patience: Duration) -> Wire {
        let link = Link::new(socket);
        Wire {
            link,
            patience,
            warnings: Vec::new(),
            dropped_warnings: 0,
            is_read_only: false,
            is_standby: false,
            has_objected: false,
        }
    }

    /// Returns false if the server has no TLS. Otherwise the link must be encrypted next.
    pub fn ask_for_tls(&mut self) -> Result<bool> {
        self.send(|buffer| {
            frontend::ssl_request(buffer);
            Ok(())
        })?;
        // One byte only: whatever followed it would pass for encrypted.
        let mut answer = [0];
        self.link.socket.read_exact(&mut answer).map_err(broken)?;
        match answer {
            [b'S'] => Ok(true),
            [b'N'] => Ok(false),
            [b'E'] => Err(Error::new(ErrorKind::Unavailable, "it takes no connection now: see its log")),
            _ => Err(malformed(())),
        }
    }

    pub fn tls(&self) -> Option<&Connection> {
        self.link.tls()
    }

    pub fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut buffer = BytesMut::with_capacity(64);
        write(&mut buffer).map_err(Error::invalid)?;
        self.link.send(&buffer).map_err(broken)
    }

    /// Reads once, if anything comes within `wait`.
    pub fn fill(&mut self, wait: Duration) -> Result<bool> {
        self.link.fill(wait).map_err(broken)
    }

    /// The next message that has been read already. The server's errors are errors here too.
    pub fn take(&mut self) -> Result<Option<Message>> {
        while let Some(Message { tag, body }) = self.link.take(MESSAGE_SIZE_MAX).map_err(malformed)? {
            match tag {
                b'E' => {
                    self.has_objected = true;
                    return Err(report(body).map(|(state, message)| Error::of_server(&state, message))?);
                }
                b'N' => match report(body)? {
                    // This state means success, so the message is a notice and no warning.
                    (state, _) if state == "00000" => {}
                    (_, warning) => self.warn(warning),
                },
                b'S' => {
                    if let Some(value) = body.strip_prefix(b"default_transaction_read_only\0") {
                        self.is_read_only = value == b"on\0";
                    } else if let Some(value) = body.strip_prefix(b"in_hot_standby\0") {
                        self.is_standby = value == b"on\0";
                    }
                }
                _ => return Ok(Some(Message { tag, body })),
            }
        }
        Ok(None)
    }

    pub fn warn(&mut self, warning: String) {
        match self.warnings.len() < WARNINGS_MAX {
            true => self.warnings.push(warning),
            false => self.dropped_warnings += 1,
        }
    }

    /// The warnings since the last call: the server's, and ours about the connection.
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
