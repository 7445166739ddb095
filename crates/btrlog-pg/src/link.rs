//! One end of a connection that speaks PostgreSQL's protocol: a socket, its TLS, and the frames on it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::Connection;

const READ_SIZE: usize = 256 << 10;

pub trait Socket: Read + Write + AsFd + Send + std::fmt::Debug {
    /// The address under which the other end sees this machine.
    fn own_address(&self) -> io::Result<IpAddr>;
}

impl Socket for TcpStream {
    fn own_address(&self) -> io::Result<IpAddr> {
        self.local_addr().map(|address| address.ip())
    }
}

impl Socket for UnixStream {
    fn own_address(&self) -> io::Result<IpAddr> {
        Ok(Ipv4Addr::LOCALHOST.into())
    }
}

#[derive(Debug)]
pub struct Link {
    /// Only for what comes before the first frame.
    pub socket: Box<dyn Socket>,
    tls: Option<Connection>,
    received: BytesMut,
    scratch: Box<[u8]>,
}

#[derive(Debug)]
pub struct Message {
    pub tag: u8,
    pub body: Bytes,
}

/// A frame's size is impossible, or above the limit.
#[derive(Debug)]
pub struct BadSize;

impl Link {
    pub fn new(socket: Box<dyn Socket>) -> Link {
        Link { socket, tls: None, received: BytesMut::new(), scratch: vec![0; READ_SIZE].into() }
    }

    pub fn encrypt(&mut self, tls: impl Into<Connection>) -> io::Result<()> {
        // Anybody on the way could have added it, and it would pass for encrypted.
        if !self.received.is_empty() {
            return Err(io::Error::other("it has sent something in the clear after asking for TLS"));
        }
        // From here on nothing goes out in the clear, even if the handshake fails.
        let tls = self.tls.insert(tls.into());
        // `send` writes each message out before it takes the next.
        tls.set_buffer_limit(None);
        while tls.is_handshaking() {
            tls.complete_io(&mut self.socket)?;
        }
        decrypt(tls, &mut self.received)
    }

    pub fn tls(&self) -> Option<&Connection> {
        self.tls.as_ref()
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.socket.write_all(bytes) };
        tls.writer().write_all(bytes)?;
        while tls.wants_write() {
            tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }

    /// Reads once, if anything comes within `wait`.
    pub fn fill(&mut self, wait: Duration) -> io::Result<bool> {
        if !is_readable(self.socket.as_fd(), wait)? {
            return Ok(false);
        }
        let size = self.socket.read(&mut self.scratch)?;
        let mut bytes = &self.scratch[..size];
        match &mut self.tls {
            _ if size == 0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
            None => self.received.extend_from_slice(bytes),
            Some(tls) => {
                while !bytes.is_empty() && tls.read_tls(&mut bytes)? > 0 {
                    decrypt(tls, &mut self.received)?;
                }
            }
        }
        Ok(true)
    }

    /// The next message that has been read whole.
    pub fn take(&mut self, size_max: usize) -> Result<Option<Message>, BadSize> {
        let frame = self.take_frame(1, size_max)?;
        Ok(frame.map(|mut frame| Message { tag: frame.get_u8(), body: frame.split_off(4) }))
    }

    /// The same for the messages that open a connection, which have no tag.
    pub fn take_untagged(&mut self, size_max: usize) -> Result<Option<Bytes>, BadSize> {
        Ok(self.take_frame(0, size_max)?.map(|mut frame| frame.split_off(4)))
    }

    fn take_frame(&mut self, tag_size: usize, size_max: usize) -> Result<Option<Bytes>, BadSize> {
        let Some(size) = self.received.get(tag_size..).and_then(<[u8]>::first_chunk) else { return Ok(None) };
        let size = u32::from_be_bytes(*size) as usize;
        if !(4..=size_max).contains(&size) {
            return Err(BadSize);
        }
        Ok((self.received.len() >= tag_size + size).then(|| self.received.split_to(tag_size + size).freeze()))
    }
}

/// Waits at most `wait` for that.
pub fn is_readable(socket: impl AsFd, wait: Duration) -> io::Result<bool> {
    let timeout = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ };
    match poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&timeout)) {
        Ok(0) | Err(rustix::io::Errno::INTR) => Ok(false),
        polled => Ok(polled.map(|_| true)?),
    }
}

fn decrypt(tls: &mut Connection, received: &mut BytesMut) -> io::Result<()> {
    let state = tls.process_new_packets().map_err(io::Error::other)?;
    let start = received.len();
    received.resize(start + state.plaintext_bytes_to_read(), 0);
    tls.reader().read_exact(&mut received[start..])
}
