//! Reads: in one answer, as server-sent events, and in sessions.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use btrlog::Log;
use futures_util::{Stream, StreamExt};
use prost::Message;
use s2_api::data::{Format, Json, Proto};
use s2_api::mime::JsonOrProto;
use s2_api::v1::stream::proto::ReadBatch;
use s2_api::v1::stream::s2s::FramedMessageStream;
use s2_api::v1::stream::sse::{self, LastEventId};
use s2_api::v1::stream::{self as api, ReadRequest, TailResponse};
use s2_common::config::OptionalStreamConfig;
use s2_common::read_extent::ReadLimit;
use s2_common::record::StreamPosition;
use s2_common::stream::{ReadEnd, ReadFrom, ReadStart};
use tokio::sync::mpsc;

use super::input;
use super::state::{Gateway, Target};
use crate::access::Need;
use crate::error::{Code, Error, Result};
use crate::metrics::Presence;
use crate::records::{COUNT_MAX, Reader, find_tail, metered_size, to_json};

const UNARY_WAIT_MAX: Duration = Duration::from_secs(60);
/// A client that takes nothing for this long loses what has been read ahead for it.
const STALL: Duration = Duration::from_millis(500);
/// A session's frame has at most 2 MiB, before and after compression.
const MESSAGE_SIZE_MAX: usize = (2 << 20) - 4096;

async fn locate(gateway: &Gateway, target: &Target, config: OptionalStreamConfig) -> Result<(Log, StreamPosition)> {
    if let Some((stream, tail)) = gateway.streams.owned(&target.log).and_then(|it| Some((it.clone(), it.tail()?))) {
        return Ok((stream.log.clone(), tail));
    }
    let (Target { caller, basin, stream, .. }, catalog) = (target, &gateway.catalog);
    let log = match catalog.stream(basin, stream).await {
        Err(error) if error.is(Code::StreamNotFound) => {
            catalog.create_on_use(caller, basin, stream, config, |basin| basin.create_stream_on_read).await?;
            catalog.stream(basin, stream).await?
        }
        log => log?,
    };
    find_tail(&log).await.map(|tail| (log, tail))
}

pub async fn tail(gateway: &Gateway, target: &Target) -> Result<Response> {
    let (_, tail) = locate(gateway, target, OptionalStreamConfig::default()).await?;
    Ok(Json(TailResponse { tail: tail.into() }).into_response())
}

pub async fn read(gateway: Arc<Gateway>, target: Target, mut parts: Parts) -> Result<Response> {
    let mut start = ReadStart::try_from(input::query::<api::ReadStart>(&parts)?)?;
    let mut end = ReadEnd::from(input::query::<api::ReadEnd>(&parts)?);
    let request =
        ReadRequest::from_request_parts(&mut parts, &()).await.map_err(|it| Error::new(Code::BadHeader, it))?;
    let presence = gateway.begin_session()?;
    match &request {
        ReadRequest::Unary { .. } => {
            let count = end.limit.count().unwrap_or(COUNT_MAX).min(COUNT_MAX);
            end.limit = ReadLimit::from_count_and_bytes(Some(count), end.limit.bytes());
            end.wait = end.wait.map(|wait| wait.min(UNARY_WAIT_MAX));
        }
        ReadRequest::EventStream { last_event_id: Some(last), .. } => {
            start.from = ReadFrom::SeqNum(last.seq_num.saturating_add(1));
            let (count, bytes) = (end.limit.count(), end.limit.bytes());
            end.limit = ReadLimit::from_count_and_bytes(
                count.map(|it| it.saturating_sub(last.count)),
                bytes.map(|it| it.saturating_sub(last.bytes)),
            );
        }
        _ => {}
    }
    let (ReadRequest::Unary { create_stream_config_patch: config, .. }
    | ReadRequest::EventStream { create_stream_config_patch: config, .. }
    | ReadRequest::S2s { create_stream_config_patch: config, .. }) = &request;
    let (log, tail) = locate(&gateway, &target, config.clone()).await?;
    let reader = Reader::start(log, gateway.sources.clone(), tail, start, end).await?;
    Ok(match request {
        ReadRequest::Unary { format, response_mime, .. } => {
            let batch = first_batch(&gateway, &target, reader).await?;
            match response_mime {
                JsonOrProto::Json => Json(to_json(format, &batch)).into_response(),
                JsonOrProto::Proto => Proto(batch).into_response(),
            }
        }
        ReadRequest::EventStream { format, last_event_id, .. } => {
            let given = last_event_id.map_or((0, 0), |last| (last.count.min(1 << 60), last.bytes.min(1 << 60)));

            Sse::new(events(batches(gateway, target, reader, presence), format, given)).into_response()
        }
        ReadRequest::S2s { response_compression, .. } => {
            let batches = batches(gateway, target, reader, presence).map(|batch| batch.and_then(fit_frame));
            ([(CONTENT_TYPE, "s2s/proto")], Body::from_stream(FramedMessageStream::new(response_compression, batches)))
                .into_response()
        }
    })
}

async fn next_batch(gateway: &Gateway, target: &Target, reader: &mut Reader) -> Result<Option<ReadBatch>> {
    let batch = gateway.stopping.run_until_cancelled(reader.next_batch()).await.ok_or_else(Error::draining)??;
    target.check(Need::Read)?;
    gateway.metrics.read_records.add(batch.as_ref().map_or(0, |batch| batch.records.len()));
    Ok(batch)
}

async fn first_batch(gateway: &Gateway, target: &Target, mut reader: Reader) -> Result<ReadBatch> {
    let mut last = ReadBatch::default();
    while let Some(batch) = next_batch(gateway, target, &mut reader).await? {
        last = batch;
        if !last.records.is_empty() {
            break;
        }
    }
    Ok(last)
}

/// A task of its own reads, so that it can tell when the client has stalled.
fn batches(
    gateway: Arc<Gateway>,
    target: Target,
    mut reader: Reader,
    presence: Presence,
) -> impl Stream<Item = Result<ReadBatch>> + Unpin {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let _presence = presence;
        loop {
            let room = match tokio::time::timeout(STALL, sender.reserve()).await {
                Ok(room) => room,
                Err(_) => {
                    reader.rest();
                    sender.reserve().await
                }
            };
            let batch = tokio::select! {
                () = sender.closed() => None,
                batch = next_batch(&gateway, &target, &mut reader) => batch.transpose(),
            };
            let (Ok(room), Some(batch)) = (room, batch) else { return };
            let has_failed = batch.is_err();
            room.send(batch);
            if has_failed {
                return;
            }
        }
    });
    futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))
}

fn fit_frame(batch: ReadBatch) -> Result<ReadBatch> {
    match batch.records.first().filter(|_| batch.encoded_len() > MESSAGE_SIZE_MAX) {
        Some(record) => {
            Err(Error::invalid(format!("record {} is too large for a session: read it by itself", record.seq_num)))
        }
        None => Ok(batch),
    }
}

fn events(
    batches: impl Stream<Item = Result<ReadBatch>>,
    format: Format,
    mut given: (usize, usize),
) -> impl Stream<Item = Result<Event, axum::Error>> {
    let mut has_failed = false;
    batches.map(Some).chain(futures_util::stream::iter([None])).filter_map(move |batch| {
        let event = match batch {
            None if has_failed => None,
            None => Some(sse::done_event()),
            Some(Err(error)) => {
                has_failed = true;
                Some(sse::error_event(error.into_json()))
            }
            Some(Ok(batch)) => match batch.records.last() {
                None => batch
                    .tail
                    .map(|it| sse::ping_event(StreamPosition { seq_num: it.seq_num, timestamp: it.timestamp })),
                Some(last) => {
                    given = (
                        given.0 + batch.records.len(),
                        given.1 + batch.records.iter().map(metered_size).sum::<usize>(),
                    );
                    let id = LastEventId { seq_num: last.seq_num, count: given.0, bytes: given.1 };
                    Some(Event::default().event("batch").id(id.to_string()).json_data(to_json(format, &batch)))
                }
            },
        };
        std::future::ready(event)
    })
}
