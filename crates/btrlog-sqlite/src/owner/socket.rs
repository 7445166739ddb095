//! How the other processes on a machine reach the one that has the log.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use btrlog::{ErrorKind, Lsn};
use rustix::net::SendFlags;

use crate::error::{Error, Result};
use crate::history::RECORD_SIZE_MAX;
use crate::local::fork::Unshared;
use crate::local::{self, SOCKET, Sidecar};

#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    /// The answer to a commit's last record waits until that is durable.
    Append {
        attempt: u64,
        record: &'a [u8],
        is_last: bool,
    },
    /// Waits until all that has been appended is durable, and gives the last LSN.
    Settle,
    /// Succeeds if the file is still the primary.
    Confirm,
    Snapshot,
}

/// `None` if the owner has gone, perhaps after it has done as it was asked.
pub type Answer = Result<Option<Lsn>>;

const DONE: u8 = 0;
const GONE: u8 = 1;
/// An error's tag is its place here, after those two.
const KINDS: [ErrorKind; 8] = {
    use ErrorKind::*;
    [Other, Invalid, NotFound, Fenced, Unavailable, Corrupt, Unauthorized, OverLimit]
};

/// A socket's path may have only 107 bytes, so it goes by way of the directory's descriptor.
fn with_short_path<T>(sidecar: &Sidecar, use_path: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(&sidecar.directory)?;
    use_path(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()).into())
}

pub fn listen(sidecar: &Sidecar) -> Result<Unshared<UnixListener>> {
    let path = sidecar.directory.join(SOCKET);
    local::remove(&path)?;
    let listener = sidecar.make(&path, || with_short_path(sidecar, UnixListener::bind));
    let listener = listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    listener.map(Unshared::new).map_err(Error::file("listen at", &path))
}

/// A message is a tag (1), a number (8), a length (4), and that many bytes.
#[derive(Debug)]
pub struct Stream(pub Unshared<UnixStream>);

impl Stream {
    pub fn connect(sidecar: &Sidecar) -> io::Result<Stream> {
        with_short_path(sidecar, UnixStream::connect).map(|stream| Stream(Unshared::new(stream)))
    }

    fn send(&self, tag: u8, number: u64, body: &[u8]) -> io::Result<()> {
        let message = [&[tag][..], &number.to_le_bytes(), &(body.len() as u32).to_le_bytes(), body].concat();
        let mut rest = &message[..];
        while !rest.is_empty() {
            // The application may not be ignoring SIGPIPE.
            rest = &rest[rustix::io::retry_on_intr(|| rustix::net::send(&*self.0, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    fn receive(&self, body: &mut Vec<u8>) -> io::Result<(u8, u64)> {
        let (mut stream, mut header) = (&*self.0, [0; 13]);
        stream.read_exact(&mut header)?;
        let length = u32::from_le_bytes(*header.last_chunk().expect("it has 13 bytes")) as usize;
        if length > RECORD_SIZE_MAX {
            return Err(io::ErrorKind::InvalidData.into());
        }
        body.resize(length, 0);
        stream.read_exact(body)?;
        Ok((header[0], u64::from_le_bytes(*header[1..].first_chunk().expect("it has 13 bytes"))))
    }

    /// After an error, the stream is of no more use.
    pub fn ask(&self, request: Request<'_>, timeout: Duration) -> io::Result<Answer> {
        let timeout = Some(timeout).filter(|_| !matches!(request, Request::Snapshot));
        self.0.set_read_timeout(timeout)?;
        self.0.set_write_timeout(timeout)?;
        match request {
            Request::Append { attempt, record, is_last } => self.send(is_last.into(), attempt, record),
            Request::Settle => self.send(2, 0, &[]),
            Request::Confirm => self.send(3, 0, &[]),
            Request::Snapshot => self.send(4, 0, &[]),
        }?;
        let mut body = Vec::new();
        Ok(match self.receive(&mut body)? {
            (DONE, lsn) => Ok(Some(lsn)),
            (GONE, _) => Ok(None),
            (tag, _) => {
                Err(Error::new(*KINDS.get(tag as usize - 2).unwrap_or(&KINDS[0]), String::from_utf8_lossy(&body)))
            }
        })
    }

    /// Returns when either side has closed it.
    pub fn serve(&self, handle: impl Fn(Request<'_>) -> Answer) -> io::Result<()> {
        let mut body = Vec::new();
        loop {
            let request = match self.receive(&mut body)? {
                (tag @ (0 | 1), attempt) => Request::Append { attempt, record: &body, is_last: tag == 1 },
                (2, _) => Request::Settle,
                (3, _) => Request::Confirm,
                (4, _) => Request::Snapshot,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
            match handle(request) {
                Ok(Some(lsn)) => self.send(DONE, lsn, &[]),
                Ok(None) => self.send(GONE, 0, &[]),
                Err(Error { kind, message, .. }) => {
                    self.send(2 + KINDS.iter().position(|it| *it == kind).unwrap_or(0) as u8, 0, message.as_bytes())
                }
            }?;
        }
    }
}
