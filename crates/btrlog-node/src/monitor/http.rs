//! The HTTP server: one request for each connection, with a bound on their number, size and time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::Subject;
use super::survey::Surveyor;
use crate::{Result, bind, failed};

/// One more closes the oldest, so that idle clients cannot keep a probe out.
pub(super) const CONNECTIONS_MAX: usize = 64;
const HEAD_SIZE_MAX: usize = 16 << 10;
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(10);
/// The pause after an error, such as a lack of file descriptors, that would otherwise spin.
const ACCEPT_DELAY: Duration = Duration::from_millis(100);
/// Prometheus's text format, which the probes' plain text may claim too.
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Dropping it closes the port and every connection.
#[derive(Debug)]
pub(super) struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Server {
    pub fn start(address: SocketAddr, subject: Arc<Subject>) -> Result<Server> {
        let listener = bind(address, "--metrics", std::net::TcpListener::bind)?;
        let start = || -> io::Result<Server> {
            let address = listener.local_addr()?;
            listener.set_nonblocking(true)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = {
                let _context = runtime.enter();
                TcpListener::from_std(listener)?
            };
            runtime.spawn(accept(listener, subject));
            let (stop, stopped) = oneshot::channel();
            let thread = thread::Builder::new().name("btrlog-monitor".into()).spawn(move || {
                let _ = runtime.block_on(stopped);
            })?;
            Ok(Server { address, running: Some((stop, thread)) })
        };
        start().map_err(failed("its metrics server cannot start"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn accept(listener: TcpListener, subject: Arc<Subject>) {
    let surveyor = Surveyor::spawn();
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_DELAY).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == CONNECTIONS_MAX
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        connections.push_back(tokio::spawn(converse(stream, subject.clone(), surveyor.clone())));
    }
}

async fn converse(stream: TcpStream, subject: Arc<Subject>, surveyor: Surveyor) {
    let service = service_fn(|request| respond(request, &subject, &surveyor));
    let mut builder = http1::Builder::new();
    // `nc` and its kind close their half once they have sent the request.
    builder.keep_alive(false).half_close(true).max_buf_size(HEAD_SIZE_MAX);
    let _ = tokio::time::timeout(CONNECTION_TIME_MAX, builder.serve_connection(TokioIo::new(stream), service)).await;
}

async fn respond(
    request: Request<Incoming>,
    subject: &Subject,
    surveyor: &Surveyor,
) -> Result<Response<String>, Infallible> {
    let (status, body) = match *request.method() {
        Method::GET | Method::HEAD => subject.answer(request.uri().path(), surveyor).await,
        _ => (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    Ok(response)
}
