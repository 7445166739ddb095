//! A client of S2's API over HTTP/2 in the clear. Unlike the SDKs it retries nothing, so its caller sees every failure.

use std::convert::Infallible;

use axum::body::{Body, BodyDataStream};
use axum::http::{Request, request};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
pub use s2_api::v1::stream::proto::{AppendAck, AppendInput, AppendRecord, ReadBatch};
use s2_api::v1::stream::s2s::{CompressionAlgorithm, FrameDecoder, SessionMessage};
use tokio::sync::mpsc;
use tokio_util::codec::Decoder;

pub const BASIN: &str = "shop-prod";

/// A status and a body. The status is 0 if the connection has failed.
pub type Failure = (u16, String);

fn broken(error: impl std::fmt::Display) -> Failure {
    (0, error.to_string())
}

pub fn run<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime").block_on(future)
}

pub fn batch(bodies: impl IntoIterator<Item = impl Into<Bytes>>) -> AppendInput {
    let records = bodies.into_iter().map(|body| AppendRecord { body: body.into(), ..Default::default() }).collect();
    AppendInput { records, ..Default::default() }
}

#[derive(Clone, Debug)]
pub struct Connection {
    sender: SendRequest<Body>,
    address: String,
    pub token: String,
}

impl Connection {
    pub async fn open(address: &str) -> Result<Connection, Failure> {
        let socket = tokio::net::TcpStream::connect(address).await.map_err(broken)?;
        socket.set_nodelay(true).map_err(broken)?;
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(socket)).await.map_err(broken)?;
        tokio::spawn(connection);
        Ok(Connection { sender, address: address.into(), token: "none".into() })
    }

    fn request(&self, method: &str, path: &str, kind: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("http://{}/v1/{path}", self.address));
        request
            .header("s2-basin", BASIN)
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", kind)
    }

    async fn send(&self, request: request::Builder, body: Body) -> Result<Body, Failure> {
        let response = self.sender.clone().send_request(request.body(body).map_err(broken)?).await.map_err(broken)?;
        let (status, body) = (response.status(), Body::new(response.into_body()));
        if status.is_success() { Ok(body) } else { Err((status.as_u16(), text(body).await?)) }
    }

    /// With JSON both ways.
    pub async fn call(&self, method: &str, path: &str, json: &str) -> Result<String, Failure> {
        text(self.send(self.request(method, path, "application/json"), json.to_owned().into()).await?).await
    }

    pub async fn append_session(&self, stream: &str) -> Result<(Inputs, Frames), Failure> {
        let (sender, mut receiver) = mpsc::channel(1024);
        let body =
            Body::from_stream(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Ok::<_, Infallible>));
        let acks = self.send(self.request("POST", &format!("streams/{stream}/records"), "s2s/proto"), body).await?;
        Ok((Inputs(sender), Frames { chunks: acks.into_data_stream(), buffer: BytesMut::new() }))
    }

    pub async fn read_session(&self, stream: &str, query: &str) -> Result<Frames, Failure> {
        let batches = self
            .send(self.request("GET", &format!("streams/{stream}/records?{query}"), "s2s/proto"), Body::empty())
            .await?;
        Ok(Frames { chunks: batches.into_data_stream(), buffer: BytesMut::new() })
    }
}

async fn text(body: Body) -> Result<String, Failure> {
    Ok(String::from_utf8_lossy(&axum::body::to_bytes(body, 64 << 20).await.map_err(broken)?).into())
}

/// Dropping it ends the session.
#[derive(Debug)]
pub struct Inputs(mpsc::Sender<Bytes>);

impl Inputs {
    /// A failure shows in the answers.
    pub async fn send(&self, input: &AppendInput) {
        self.send_raw(SessionMessage::regular(CompressionAlgorithm::None, input).expect("it fits a frame").encode())
            .await;
    }

    pub async fn send_raw(&self, bytes: Bytes) {
        _ = self.0.send(bytes).await;
    }
}

#[derive(Debug)]
pub struct Frames {
    chunks: BodyDataStream,
    buffer: BytesMut,
}

impl Frames {
    pub async fn next<M: prost::Message + Default>(&mut self) -> Result<Option<M>, Failure> {
        loop {
            match FrameDecoder.decode(&mut self.buffer).map_err(broken)? {
                Some(SessionMessage::Regular(data)) => return data.try_into_proto().map(Some).map_err(broken),
                Some(SessionMessage::Terminal(end)) => return Err((end.status, end.body)),
                None => match self.chunks.next().await {
                    Some(chunk) => self.buffer.extend_from_slice(&chunk.map_err(broken)?),
                    None => return Ok(None),
                },
            }
        }
    }
}
