//! The HTTP server: one request for each connection, with a bound on their number, size and time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;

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

use crate::{Result, bind, failed};

/// One more closes the oldest, so that idle clients cannot keep a probe out.
pub(super) const CONNECTIONS_MAX: usize = 64;
const HEAD_SIZE_MAX: usize = 16 << 10;
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(10);
/// The pause after an error, such as a lack of file descriptors, that would otherwise spin.
const ACCEPT_DELAY: Duration = Duration::from_millis(100);
/// Prometheus's text format, which the probes' plain text may claim too.
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Metrics,
    Health,
    Readiness,
}

/// What a process serves.
pub trait Routes: Clone + Send + Sync + 'static {
    /// The page of metrics, or the reason why a probe passes or fails.
    fn answer(&self, route: Route) -> impl Future<Output = Result<String, String>> + Send;
}

/// Dropping it closes the port and every connection.
#[derive(Debug)]
pub struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Server {
    /// `routes` may spawn tasks, which then run on the server's thread.
    pub fn start<R: Routes>(address: SocketAddr, routes: impl FnOnce() -> R) -> Result<Server> {
        let listener = bind(address, "--metrics", std::net::TcpListener::bind)?;
        let start = || -> io::Result<Server> {
            let address = listener.local_addr()?;
            listener.set_nonblocking(true)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            {
                let _context = runtime.enter();
                runtime.spawn(accept(TcpListener::from_std(listener)?, routes()));
            }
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

async fn accept(listener: TcpListener, routes: impl Routes) {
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
        connections.push_back(tokio::spawn(converse(stream, routes.clone())));
    }
}

async fn converse(stream: TcpStream, routes: impl Routes) {
    let service = service_fn(|request| respond(request, &routes));
    let mut builder = http1::Builder::new();
    // `nc` and its kind close their half once they have sent the request.
    builder.keep_alive(false).half_close(true).max_buf_size(HEAD_SIZE_MAX);
    let _ = tokio::time::timeout(CONNECTION_TIME_MAX, builder.serve_connection(TokioIo::new(stream), service)).await;
}

async fn answer(path: &str, routes: &impl Routes) -> (StatusCode, String) {
    let (route, failed) = match path {
        "/metrics" => (Route::Metrics, "no metrics"),
        "/healthz" => (Route::Health, "unhealthy"),
        "/readyz" => (Route::Readiness, "not ready"),
        _ => return (StatusCode::NOT_FOUND, "not found: try /metrics, /healthz or /readyz\n".into()),
    };
    match routes.answer(route).await {
        Ok(page) if route == Route::Metrics => (StatusCode::OK, page),
        Ok(reason) => (StatusCode::OK, format!("ok: {reason}\n")),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{failed}: {reason}\n")),
    }
}

async fn respond(request: Request<Incoming>, routes: &impl Routes) -> Result<Response<String>, Infallible> {
    let (status, body) = match *request.method() {
        Method::GET | Method::HEAD => answer(request.uri().path(), routes).await,
        _ => (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    Ok(response)
}
