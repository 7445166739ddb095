//! Connections to the other gateways.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::uri::{Authority, Scheme};
use axum::http::{HeaderName, HeaderValue, Request, Response, Uri, Version, header};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;

use super::stream::moved;
use crate::error::{Error, Result};

/// A request that has it is not passed on again.
pub const FORWARDED: HeaderName = HeaderName::from_static("btrlog-forwarded");
/// Each session takes one of a connection's streams.
const SESSIONS_PER_CONNECTION: usize = 200;

#[derive(Debug)]
pub struct Peer {
    origin: Uri,
    sender: SendRequest<Body>,
}

impl Peer {
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub async fn forward(self: Arc<Self>, parts: &Parts, body: Body) -> Result<Response<Body>> {
        let mut request = Request::from_parts(parts.clone(), body);
        let mut uri = self.origin.clone().into_parts();
        uri.path_and_query = parts.uri.path_and_query().cloned();
        *request.uri_mut() = Uri::from_parts(uri).map_err(Error::invalid)?;
        *request.version_mut() = Version::HTTP_2;
        for name in [header::HOST, header::CONTENT_LENGTH, header::EXPECT] {
            request.headers_mut().remove(name);
        }
        request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
        let response = self.sender.clone().try_send_request(request).await.map_err(|mut error| {
            let is_unsent = error.take_message().is_some();
            let problem = format!("the gateway at {} has gone: {}", self.origin, error.into_error());
            if is_unsent { moved(problem) } else { Error::in_doubt(problem) }
        })?;
        Ok(response.map(|body| {
            use futures_util::StreamExt;
            // The connection counts as in use until the answer has ended.
            Body::from_stream(Body::new(body).into_data_stream().inspect(move |_| _ = &self))
        }))
    }
}

#[derive(Debug)]
pub struct Peers {
    tls: watch::Receiver<Arc<rustls::ClientConfig>>,
    lease: Duration,
    open: Mutex<HashMap<String, Vec<Arc<Peer>>>>,
}

impl Peers {
    pub fn new(tls: watch::Receiver<Arc<rustls::ClientConfig>>, lease: Duration) -> Peers {
        Peers { tls, lease, open: Mutex::default() }
    }

    pub fn find(&self, address: &str) -> Option<Arc<Peer>> {
        let open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.get(address)?
            .iter()
            .find(|peer| !peer.is_closed() && Arc::strong_count(peer) < SESSIONS_PER_CONNECTION)
            .cloned()
    }

    /// It succeeds only if a gateway answers there, since the kernel accepts connections for one that is stopped too.
    pub async fn connect(&self, address: &str) -> io::Result<Arc<Peer>> {
        if let Some(peer) = self.find(address) {
            return Ok(peer);
        }
        let patience = (self.lease / 3).max(Duration::from_millis(300));
        let peer = Arc::new(tokio::time::timeout(patience, self.dial(address)).await??);
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.values_mut().for_each(|peers| peers.retain(|peer| !peer.is_closed()));
        open.retain(|_, peers| !peers.is_empty());
        let peers = open.entry(address.into()).or_default();
        // Many streams may have been waiting for the same gateway.
        let spare = peers.iter().find(|peer| Arc::strong_count(peer) < SESSIONS_PER_CONNECTION).cloned();
        Ok(spare.unwrap_or_else(|| {
            peers.push(peer.clone());
            peer
        }))
    }

    async fn dial(&self, address: &str) -> io::Result<Peer> {
        let origin: Uri = address.parse().map_err(io::Error::other)?;
        let is_secure = origin.scheme() == Some(&Scheme::HTTPS);
        let host = origin.authority().map_or("", Authority::host).trim_matches(['[', ']']);
        let socket = TcpStream::connect((host, origin.port_u16().unwrap_or(if is_secure { 443 } else { 80 }))).await?;
        socket.set_nodelay(true)?;
        let mut sender = match is_secure {
            true => {
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                let connector = TlsConnector::from(self.tls.borrow().clone());
                self.handshake(connector.connect(name, socket).await?).await?
            }
            false => self.handshake(socket).await?,
        };
        let probe = Request::get(format!("{}/ping", address.trim_end_matches('/'))).body(Body::empty());
        match sender.send_request(probe.map_err(io::Error::other)?).await.map_err(io::Error::other)?.status() {
            status if status.is_success() => Ok(Peer { origin, sender }),
            status => Err(io::Error::other(format!("it answers {status}"))),
        }
    }

    async fn handshake(
        &self,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<SendRequest<Body>> {
        let mut builder = Builder::new(TokioExecutor::new());
        // A machine that dies closes nothing, so its silence must end the requests that wait for it.
        builder.timer(TokioTimer::new()).keep_alive_interval(self.lease / 4).keep_alive_timeout(self.lease * 3 / 4);
        // A caller that does not read its answers must not use up the connection's window.
        builder.initial_stream_window_size(64 << 10).initial_connection_window_size(16 << 20);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
