//! What a request carries, within the limits.

use std::io::Read;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use axum::http::header::CONTENT_ENCODING;
use axum::http::request::Parts;
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use s2_common::http::ParseableHeader;
use s2_common::http::extract::{HeaderRejection, parse_header};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::error::{Code, Error, Result};

/// Before and after inflating. JSON may take six bytes for one of a batch's 1 MiB.
pub const JSON_SIZE_MAX: usize = 8 << 20;
pub const PROTOBUF_SIZE_MAX: usize = 2 << 20;
pub const SETTINGS_SIZE_MAX: usize = 64 << 10;
/// For all bodies together.
pub const BUDGET: usize = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

fn too_large(size_max: usize) -> Error {
    let problem = format!("the body has more than {} KiB: send less at once", size_max >> 10);
    Error::with_status(Code::Invalid, StatusCode::PAYLOAD_TOO_LARGE, problem)
}

fn crowded() -> Error {
    Error::new(Code::RateLimited, "too many bodies are on their way: try again")
}

fn too_slow() -> Error {
    Error::new(Code::RequestTimeout, "it took over 30 s to send: send less at once")
}

/// Reads and inflates a body, and takes its encoding off `parts`. The permit is its share of the memory for all.
pub async fn read_body<'a>(
    parts: &mut Parts,
    body: Body,
    size_max: usize,
    budget: &'a Semaphore,
) -> Result<(Bytes, SemaphorePermit<'a>)> {
    if body.size_hint().lower() > size_max as u64 {
        return Err(too_large(size_max));
    }
    let reserve = |size: usize| budget.try_acquire_many(size as u32).map_err(|_| crowded());
    let (mut chunks, mut bytes, mut permit) = (body.into_data_stream(), Vec::new(), reserve(0)?);
    let collect = async {
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Error::new(Code::ClientHangup, error))?;
            if bytes.len() + chunk.len() > size_max {
                return Err(too_large(size_max));
            }
            permit.merge(reserve(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok(())
    };
    tokio::time::timeout(PATIENCE, collect).await.map_err(|_| too_slow())??;
    let malformed =
        |error| Error::new(Code::BadHeader, format!("the body does not match its Content-Encoding: {error}"));
    let decoder: Box<dyn Read> = match parts.headers.remove(CONTENT_ENCODING).as_ref().map(|it| it.as_bytes()) {
        None | Some(b"identity") => return Ok((bytes.into(), permit)),
        Some(b"gzip") => Box::new(flate2::read::MultiGzDecoder::new(&bytes[..])),
        Some(b"zstd") => Box::new(zstd::Decoder::with_buffer(&bytes[..]).map_err(malformed)?),
        Some(_) => {
            return Err(Error::with_status(Code::BadHeader, StatusCode::UNSUPPORTED_MEDIA_TYPE, "use gzip or zstd"));
        }
    };
    let mut inflated = Vec::new();
    if decoder.take(size_max as u64 + 1).read_to_end(&mut inflated).map_err(malformed)? > size_max {
        return Err(too_large(size_max));
    }
    permit.merge(reserve(inflated.len())?);
    Ok((inflated.into(), permit))
}

pub async fn read_settings<'a>(
    parts: &mut Parts,
    body: Body,
    budget: &'a Semaphore,
) -> Result<(Bytes, SemaphorePermit<'a>)> {
    read_body(parts, body, SETTINGS_SIZE_MAX, budget).await
}

/// Cuts a session's body into whole frames. One that has begun counts towards the `budget`, and must end in time.
pub fn frames(body: Body, budget: Arc<Semaphore>) -> BoxStream<'static, Result<Bytes>> {
    let next = |(mut chunks, mut buffer, budget): (BodyDataStream, BytesMut, Arc<Semaphore>)| async move {
        let mut begun = None;
        loop {
            if let Some(length) =
                buffer.first_chunk().map(|&[high, middle, low]| u32::from_be_bytes([0, high, middle, low]))
            {
                if length as usize > PROTOBUF_SIZE_MAX {
                    return Err(Error::new(Code::BadFrame, "a frame has more than 2 MiB: send less at once"));
                } else if buffer.len() >= 3 + length as usize {
                    return Ok(Some((buffer.split_to(3 + length as usize).freeze(), (chunks, buffer, budget))));
                } else if begun.is_none() {
                    begun =
                        Some((budget.clone().try_acquire_many_owned(length).map_err(|_| crowded())?, Instant::now()));
                }
            }
            let chunk = match &begun {
                Some((_, at)) => {
                    tokio::time::timeout_at(*at + PATIENCE, chunks.next()).await.map_err(|_| too_slow())?
                }
                None => chunks.next().await,
            };
            match chunk {
                // An idle session should not keep the room of its largest frame.
                Some(Ok(chunk)) if buffer.is_empty() => buffer = chunk.into(),
                Some(chunk) => buffer.extend_from_slice(&chunk.map_err(|error| Error::new(Code::ClientHangup, error))?),
                None if buffer.is_empty() => return Ok(None),
                None => return Err(Error::new(Code::BadFrame, "the session has ended within a frame")),
            }
        }
    };
    futures_util::stream::try_unfold((body.into_data_stream(), BytesMut::new(), budget), next).boxed()
}

/// A field that is not known is refused, since it may be a record's body or a condition under a wrong name.
pub fn json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let unprocessable = |cause: String| Error::with_status(Code::BadJson, StatusCode::UNPROCESSABLE_ENTITY, cause);
    let text = btrlog_io::decode_text(bytes).map_err(|error| Error::new(Code::BadJson, error))?;
    let (mut parser, mut unknown) = (serde_json::Deserializer::from_str(&text), None);
    let value = serde_ignored::deserialize(&mut parser, |path| _ = unknown.get_or_insert_with(|| path.to_string()));
    let value = value.and_then(|value| parser.end().map(|()| value)).map_err(|error| match error.is_data() {
        true => unprocessable(error.to_string()),
        false => Error::new(Code::BadJson, error),
    })?;
    match unknown.map(|path| path.replace("?.", "")) {
        Some(path) => Err(unprocessable(format!("the field {path:.100} is unknown: spell it as S2's API does"))),
        None => Ok(value),
    }
}

pub fn optional_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>> {
    if bytes.is_empty() { Ok(None) } else { json(bytes) }
}

pub fn query<T: DeserializeOwned>(parts: &Parts) -> Result<T> {
    serde_urlencoded::from_str(parts.uri.query().unwrap_or("")).map_err(|error| Error::new(Code::BadQuery, error))
}

pub fn header<T: ParseableHeader<Err: std::fmt::Display>>(parts: &Parts) -> Result<Option<T>> {
    match parse_header(&parts.headers) {
        Err(HeaderRejection::MissingHeader(_)) => Ok(None),
        parsed => parsed.map(Some).map_err(|error| Error::new(Code::BadHeader, error)),
    }
}

pub fn segment<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<T> {
    let bad = |error: &dyn std::fmt::Display| Error::new(Code::BadPath, error);
    percent_encoding::percent_decode_str(text)
        .decode_utf8()
        .map_err(|error| bad(&error))?
        .parse()
        .map_err(|error| bad(&error))
}
