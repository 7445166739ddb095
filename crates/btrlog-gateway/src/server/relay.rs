//! Passing appends on to the gateway that writes their stream. If that one dies, the client gets an error that it
//! can act on, and never half an answer.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use axum::body::Body;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use s2_api::v1::stream::s2s::SessionMessage;

use super::input::{SETTINGS_SIZE_MAX, frames};
use super::state::Gateway;
use crate::error::{Error, Result};
use crate::metrics::Presence;
use crate::streams::Peer;

/// In the byte after a frame's length.
const IS_TERMINAL: u8 = 0x80;

/// The owner's answers, why no more was passed on to it, and the session's count.
type Relay = (stream::BoxStream<'static, Result<Bytes>>, Arc<OnceLock<Error>>, Presence);

fn gone(error: impl std::fmt::Display) -> Error {
    Error::in_doubt(format!("the stream's gateway has gone: {error}"))
}

async fn collect(response: Response) -> Result<Response> {
    let (parts, body) = response.into_parts();
    Ok(Response::from_parts(parts, axum::body::to_bytes(body, SETTINGS_SIZE_MAX).await.map_err(gone)?.into()))
}

pub async fn append(gateway: &Gateway, peer: Arc<Peer>, parts: &Parts, body: Bytes) -> Result<Response> {
    gateway.metrics.forwarded.add(1);
    collect(peer.forward(parts, body.into()).await?).await
}

pub async fn session(
    gateway: &Gateway,
    peer: Arc<Peer>,
    parts: &Parts,
    body: Body,
    presence: Presence,
) -> Result<Response> {
    gateway.metrics.forwarded.add(1);
    // Why it has passed no more on. The client is told after the answers to all that was.
    let (cause, stopping) = (Arc::new(OnceLock::new()), gateway.stopping.clone());
    let (noted, stopped) = (cause.clone(), cause.clone());
    let stop = async move {
        stopping.cancelled().await;
        _ = stopped.set(Error::draining());
    };
    let inputs = frames(body, gateway.budget.clone()).take_until(stop);
    let inputs =
        inputs.scan((), move |(), frame| ready(frame.map_err(|error| noted.set(error)).ok().map(Ok::<_, Infallible>)));
    let response = peer.forward(parts, Body::from_stream(inputs)).await?;
    if !response.status().is_success() {
        return collect(response).await;
    }
    let next = |state: Option<Relay>| async move {
        let (mut answers, cause, presence) = state?;
        let end = |error: Error| Some((SessionMessage::Terminal(error.into()).encode(), None));
        match answers.next().await {
            Some(Ok(frame)) if frame.get(3).is_some_and(|flags| flags & IS_TERMINAL != 0) => Some((frame, None)),
            Some(Ok(frame)) => Some((frame, Some((answers, cause, presence)))),
            Some(Err(error)) => end(gone(error)),
            None => end(cause.get()?.clone()),
        }
    };
    let answers = |body| stream::unfold(Some((frames(body, gateway.budget.clone()), cause, presence)), next);
    Ok(response.map(|body| Body::from_stream(answers(body).map(Ok::<_, Infallible>))))
}
