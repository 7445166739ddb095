//! Accepting connections, and speaking HTTP/1.1 or HTTP/2 on them.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::routes::handle;
use super::state::Gateway;
use crate::error::{Code, Error};

const CONNECTIONS_MAX: u64 = 10_000;
/// So many more are told why they are refused.
const REFUSALS_MAX: u64 = 100;
const HEADERS_SIZE_MAX: usize = 16 << 10;
const REQUESTS_AT_ONCE_MAX: u32 = 256;
const WINDOW_SIZE: u32 = 512 << 10;
/// For a handshake, a first request, or any request's headers in HTTP/1.1.
const PATIENCE: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// Returns when the gateway begins to stop.
pub async fn accept_all(
    gateway: &Arc<Gateway>,
    listener: TcpListener,
    tls: watch::Receiver<Option<Arc<rustls::ServerConfig>>>,
    tasks: &TaskTracker,
) {
    while let Some(accepted) = gateway.stopping.run_until_cancelled(listener.accept()).await {
        let (socket, _) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("a connection cannot be accepted: {error}; raise the limit on open files");
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        let count = gateway.metrics.connections.get();
        if count >= CONNECTIONS_MAX + REFUSALS_MAX || socket.set_nodelay(true).is_err() {
            continue;
        }
        let (gateway, tls, presence) = (gateway.clone(), tls.borrow().clone(), gateway.metrics.connections.enter());
        tasks.spawn(async move {
            let (_presence, is_refused) = (presence, count >= CONNECTIONS_MAX);
            let Some(tls) = tls.map(TlsAcceptor::from) else { return serve(gateway, socket, is_refused).await };
            if let Ok(Ok(socket)) = Box::pin(tokio::time::timeout(PATIENCE, tls.accept(socket))).await {
                Box::pin(serve(gateway, Box::new(socket), is_refused)).await;
            }
        });
    }
}

async fn serve(gateway: Arc<Gateway>, socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, is_refused: bool) {
    let (mut builder, is_used) = (Builder::new(TokioExecutor::new()), Arc::new(AtomicBool::new(false)));
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .max_buf_size(HEADERS_SIZE_MAX)
        .keep_alive(!is_refused);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_header_list_size(HEADERS_SIZE_MAX as u32);
    builder.http2().max_concurrent_streams(REQUESTS_AT_ONCE_MAX);
    // Sessions that wait must not use up the connection's window, which another gateway's other callers need.
    builder
        .http2()
        .initial_stream_window_size(WINDOW_SIZE)
        .initial_connection_window_size(REQUESTS_AT_ONCE_MAX * WINDOW_SIZE);
    let service = hyper::service::service_fn(|request: hyper::Request<Incoming>| {
        is_used.store(!is_refused, Relaxed);
        let gateway = gateway.clone();
        async move {
            Ok::<_, Infallible>(match is_refused {
                true => {
                    Error::new(Code::RateLimited, "this gateway has 10,000 connections: use another").into_response()
                }
                false => handle(gateway, request.map(Body::new)).await,
            })
        }
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let silence = async {
        tokio::time::sleep(PATIENCE).await;
        if is_used.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = silence => return,
        () = gateway.stopping.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = connection.await;
}
