//! Appends, alone and in sessions.

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryFutureExt};
use prost::Message;
use s2_api::data::{Format, Json, Proto};
use s2_api::mime::{self, JsonOrProto};
use s2_api::v1::config::StreamConfigHeader;
use s2_api::v1::stream::s2s::{CompressionAlgorithm, FrameDecoder, FramedMessageStream, SessionMessage};
use s2_api::v1::stream::{self as api, proto};
use tokio::sync::mpsc;
use tokio_util::codec::Decoder;

use super::input::{self, JSON_SIZE_MAX, PROTOBUF_SIZE_MAX};
use super::relay;
use super::state::{Gateway, Target};
use crate::access::Need;
use crate::error::{Code, Error, Result};
use crate::streams::{FORWARDED, Route, Stream, Submitted, moved};

/// A session reads no more while this many of its appends have not been answered.
const PIPELINE_MAX: usize = 256;
/// A stream moves only at a crash or after it has been idle.
const TRIES_MAX: usize = 4;

async fn route(gateway: &Gateway, target: &Target, parts: &Parts, is_retry: bool) -> Result<Route> {
    let is_forwarded = parts.headers.contains_key(FORWARDED);
    let find = || gateway.streams.route(&target.log, is_retry || is_forwarded);
    let route = match find().await {
        Err(error) if error.is(Code::StreamNotFound) => {
            let config = input::header::<StreamConfigHeader>(parts)?.map(|it| it.0).unwrap_or_default();
            let Target { caller, basin, stream, .. } = target;
            gateway.catalog.create_on_use(caller, basin, stream, config, |basin| basin.create_stream_on_append).await?;
            find().await
        }
        route => route,
    };
    match route? {
        Route::There(_) if is_forwarded => Err(moved("the stream has moved to another gateway")),
        route => Ok(route),
    }
}

pub async fn append(gateway: Arc<Gateway>, target: Target, mut parts: Parts, body: Body) -> Result<Response> {
    let kind = mime::content_type(&parts.headers);
    if kind.as_ref().is_some_and(mime::is_s2s_proto) {
        return session(gateway, target, parts, body).await;
    }
    let is_protobuf = kind.as_ref().is_some_and(mime::is_protobuf);
    let size_max = if is_protobuf { PROTOBUF_SIZE_MAX } else { JSON_SIZE_MAX };
    let (bytes, _permit) = input::read_body(&mut parts, body, size_max, &gateway.budget).await?;
    let mut outcome = Err(Error::draining());
    for tries in (0..TRIES_MAX).take_while(|_| !gateway.stopping.is_cancelled()) {
        let input = match is_protobuf {
            true => {
                proto::AppendInput::decode(bytes.clone()).map_err(|it| Error::new(Code::BadProto, it))?.try_into()?
            }
            false => {
                input::json::<api::AppendInput>(&bytes)?.decode(input::header::<Format>(&parts)?.unwrap_or_default())?
            }
        };
        outcome = match route(&gateway, &target, &parts, tries > 0).await? {
            Route::Here(stream) => stream.submit(input).and_then(Submitted::acknowledge).await.map(|ack| {
                match mime::accept(&parts.headers).as_ref().and_then(JsonOrProto::from_mime) {
                    Some(JsonOrProto::Proto) => Proto(proto::AppendAck::from(ack)).into_response(),
                    _ => Json(api::AppendAck::from(ack)).into_response(),
                }
            }),
            Route::There(peer) => relay::append(&gateway, peer, &parts, bytes.clone()).await,
        };
        // Only what has certainly appended nothing is tried again.
        if !outcome.as_ref().map_or_else(|error| error.is(Code::HotServer), |it| it.status() == StatusCode::BAD_GATEWAY)
        {
            break;
        }
    }
    outcome
}

async fn session(gateway: Arc<Gateway>, target: Target, parts: Parts, body: Body) -> Result<Response> {
    let presence = gateway.begin_session()?;
    // Its body can be sent only once, so it does not go by what this gateway remembers.
    let stream = match route(&gateway, &target, &parts, true).await? {
        Route::Here(stream) => stream,
        Route::There(peer) => return relay::session(&gateway, peer, &parts, body, presence).await,
    };
    let inputs = input::frames(body, gateway.budget.clone());
    // A task of its own submits, so that a client that does not read its answers holds up no other.
    let (sender, mut receiver) = mpsc::channel(PIPELINE_MAX);
    tokio::spawn(async move {
        if let Err(error) = submit_all(&gateway, &target, &stream, inputs, &sender).await {
            _ = sender.send(Err(error)).await;
        }
        drop(presence);
    });
    let acknowledge =
        |submitted: Result<Submitted>| async { submitted?.acknowledge().await.map(proto::AppendAck::from) };
    let acks = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)).then(acknowledge).boxed();
    Ok(([(CONTENT_TYPE, "s2s/proto")], Body::from_stream(FramedMessageStream::new(CompressionAlgorithm::None, acks)))
        .into_response())
}

fn decode_frame(frame: Bytes) -> std::io::Result<proto::AppendInput> {
    match FrameDecoder.decode(&mut frame.into())? {
        Some(SessionMessage::Regular(data)) => data.try_into_proto(),
        _ => Err(std::io::Error::other("a client may not send a terminal frame")),
    }
}

/// It stops at the first failure, and stays with one writer, so no append overtakes one that has failed.
async fn submit_all(
    gateway: &Gateway,
    target: &Target,
    stream: &Arc<Stream>,
    mut inputs: BoxStream<'static, Result<Bytes>>,
    sender: &mpsc::Sender<Result<Submitted>>,
) -> Result<()> {
    let mut stopping = std::pin::pin!(gateway.stopping.cancelled());
    while let Ok(room) = sender.reserve().await {
        let input = tokio::select! {
            biased;
            () = &mut stopping => return Err(Error::draining()),
            input = inputs.next() => input,
            () = sender.closed() => None,
        };
        let Some(frame) = input else { break };
        let input = decode_frame(frame?).map_err(|error| Error::new(Code::BadFrame, error))?.try_into()?;
        target.check(Need::Write)?;
        room.send(Ok(stream.submit(input).await?));
    }
    Ok(())
}
