//! HTTP/1.1 on loopback. Each connection has a thread, so that a handler can sleep for an exact time.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;

/// Connections beyond these are closed at once.
const CONNECTIONS_MAX: usize = 4096;
const HEAD_SIZE_MAX: u64 = 16 << 10;
const HEADERS_MAX: usize = 64;
const BODY_SIZE_MAX: usize = 512 << 20;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    /// Path and query, as sent.
    pub target: String,
    pub body: Bytes,
    /// When its head had arrived.
    pub at: Instant,
    /// Counts the server's connections from 1.
    pub connection: u64,
    pub(crate) headers: Vec<(String, String)>,
}

impl Call {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }
}

#[derive(Clone, Debug)]
pub enum Reply {
    Http {
        status: u16,
        /// Whole lines, each with its `\r\n`.
        headers: String,
        body: Bytes,
    },
    HangUp,
    /// Keeps the connection open and never answers.
    Silence,
}

impl Reply {
    /// An error as S3 words it.
    pub fn refusal(status: u16, code: &str, message: &str) -> Reply {
        let body = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
        Reply::Http { status, headers: String::new(), body: body.into() }
    }
}

/// Dropping it closes the port and every connection.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    connections: Arc<Connections>,
}

#[derive(Debug, Default)]
struct Connections(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    open: HashMap<u64, Arc<TcpStream>>,
    accepted: u64,
    is_stopped: bool,
}

impl Connections {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Handler = dyn Fn(&Call) -> Reply + Send + Sync;

impl Server {
    /// Refuses any address but loopback, since it checks no credentials.
    pub fn start(address: SocketAddr, handler: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> io::Result<Server> {
        if !address.ip().is_loopback() {
            let message = "it is not a loopback address, and this server checks no credentials; use 127.0.0.1";
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let listener = TcpListener::bind(address)?;
        // The default backlog of 128 would make a burst of new connections wait a second.
        rustix::net::listen(&listener, CONNECTIONS_MAX as i32)?;
        let server = Server { address: listener.local_addr()?, connections: Arc::default() };
        let connections = Arc::clone(&server.connections);
        thread::Builder::new()
            .name("mock-accept".into())
            .spawn(move || accept(listener, connections, Arc::new(handler)))?;
        Ok(server)
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// How many it has accepted.
    pub fn connections(&self) -> u64 {
        self.connections.lock().accepted
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let mut table = self.connections.lock();
        table.is_stopped = true;
        table.open.values().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        // Wakes the listener, which cannot have closed the port while the lock is held.
        let _ = TcpStream::connect(self.address);
    }
}

fn accept(listener: TcpListener, connections: Arc<Connections>, handler: Arc<Handler>) {
    for stream in listener.incoming() {
        let mut table = connections.lock();
        if table.is_stopped {
            return;
        }
        let Ok(stream) = stream.map(Arc::new) else {
            drop(table);
            thread::sleep(ACCEPT_RETRY_DELAY);
            continue;
        };
        if table.open.len() < CONNECTIONS_MAX {
            table.accepted += 1;
            let id = table.accepted;
            let served = Arc::clone(&stream);
            let connections = Arc::clone(&connections);
            let handler = Arc::clone(&handler);
            let work = move || {
                let _ = serve(&served, id, &*handler);
                connections.lock().open.remove(&id);
            };
            if thread::Builder::new().name("mock-store".into()).spawn(work).is_ok() {
                table.open.insert(id, stream);
            }
        }
    }
}

fn serve(stream: &TcpStream, connection: u64, handler: &Handler) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    let mut head = Vec::new();
    loop {
        let call = match read_call(&mut reader, &mut head) {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return send(stream, 400, "Connection: close\r\n", error.to_string().as_bytes(), true);
            }
            call => Call { connection, ..call? },
        };
        match handler(&call) {
            Reply::Http { status, headers, body } => send(stream, status, &headers, &body, call.method != "HEAD")?,
            Reply::HangUp => return Ok(()),
            Reply::Silence => return io::copy(&mut reader, &mut io::sink()).map(drop),
        }
        if call.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close")) {
            return Ok(());
        }
    }
}

fn read_call(reader: &mut impl BufRead, head: &mut Vec<u8>) -> io::Result<Call> {
    let invalid = |cause: &str| io::Error::new(ErrorKind::InvalidData, cause);
    head.clear();
    let mut limited = reader.take(HEAD_SIZE_MAX);
    while !head.ends_with(b"\r\n\r\n") {
        if limited.read_until(b'\n', head)? == 0 {
            return Err(if head.is_empty() { ErrorKind::UnexpectedEof.into() } else { invalid("the head has no end") });
        }
    }
    let at = Instant::now();
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).map_err(|error| invalid(&error.to_string()))?;
    let (method, target) = request.method.zip(request.path).ok_or_else(|| invalid("the head is incomplete"))?;
    let headers = request.headers.iter().map(|it| (it.name.into(), String::from_utf8_lossy(it.value).into())).collect();
    let call = Call { method: method.into(), target: target.into(), body: Bytes::new(), at, connection: 0, headers };
    let size = call.header("content-length").map_or(Some(0), |size| size.parse().ok());
    let size = size.filter(|size| *size <= BODY_SIZE_MAX && call.header("transfer-encoding").is_none());
    let mut body = vec![0; size.ok_or_else(|| invalid("a body needs a Content-Length of at most 512 MiB"))?];
    reader.read_exact(&mut body)?;
    Ok(Call { body: body.into(), ..call })
}

/// Sends a reply in one write, if the socket has room.
fn send(mut stream: &TcpStream, status: u16, headers: &str, body: &[u8], with_body: bool) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status} \r\nContent-Length: {}\r\n{headers}\r\n", body.len());
    let mut parts = &mut [IoSlice::new(head.as_bytes()), IoSlice::new(if with_body { body } else { &[] })][..];
    while !parts.is_empty() {
        match stream.write_vectored(parts)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            size => IoSlice::advance_slices(&mut parts, size),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_served() {
        let error = Server::start(([0, 0, 0, 0], 0).into(), |_| Reply::HangUp).unwrap_err();
        assert!(error.to_string().contains("not a loopback address"), "{error}");
    }

    #[test]
    fn malformed_requests_are_refused() {
        let endless = format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(HEAD_SIZE_MAX as usize));
        for text in ["\0\r\n\r\n", "PUT /a HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", &endless] {
            assert_eq!(read_call(&mut text.as_bytes(), &mut Vec::new()).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
