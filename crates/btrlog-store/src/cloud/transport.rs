//! The HTTP layer below `object_store`.
//!
//! `object_store` folds different answers together: 409 with 412, a missing bucket with a missing key. So an error
//! response becomes an [`ErrorResponse`] here, which passes through `object_store` untouched as an error's source.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use futures_util::TryStreamExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};

use super::dialer::Dialer;
use super::error_response::ErrorResponse;
use super::page;
use crate::Failure;

/// This bounds any answer but an object. A full page of the longest keys is far smaller.
const ANSWER_SIZE_MAX: usize = 16 << 20;

/// An answer that no sound store gives.
#[derive(Debug)]
pub(super) struct BadAnswer(pub &'static str);

impl fmt::Display for BadAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for BadAnswer {}

/// Marks the answer to a write whose object a lifecycle rule is going to delete.
#[derive(Clone, Copy)]
pub(super) struct Expires;

/// Clones share their connections.
#[derive(Clone, Debug)]
pub(super) struct Transport(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    dialer: Dialer,
    pool: Mutex<Pool>,
    origin: OnceLock<String>,
}

#[derive(Debug)]
struct Pool {
    client: reqwest::Client,
    made_at: Instant,
    has_just_failed: bool,
}

impl Pool {
    fn new(dialer: &Dialer) -> Result<Pool, Failure> {
        Ok(Pool { client: dialer.client()?, made_at: Instant::now(), has_just_failed: false })
    }
}

impl Transport {
    pub fn new(dialer: Dialer) -> Result<Transport, Failure> {
        Ok(Transport(Arc::new(Shared { pool: Mutex::new(Pool::new(&dialer)?), dialer, origin: OnceLock::new() })))
    }

    /// Where the first request went.
    pub fn origin(&self) -> Option<&str> {
        self.0.origin.get().map(String::as_str)
    }

    /// Sees to it that no later request gets a connection from the pool that was in use at `at`. What has killed one
    /// connection has often killed them all, and a single one cannot be taken out anyway.
    pub fn discard_connections(&self, at: Instant) {
        let mut pool = self.pool();
        if pool.made_at <= at
            && let Ok(fresh) = Pool::new(&self.0.dialer)
        {
            *pool = fresh;
        }
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let uri = request.uri();
        if let Some((scheme, host)) = uri.scheme().zip(uri.authority()) {
            self.0.origin.get_or_init(|| format!("{scheme}://{host}"));
        }
        let client = self.pool().client.clone();
        let began = Instant::now();
        let outcome = client.call(request).await;
        // Servers close a connection now and then, so only the second failure in a row condemns the others.
        let had_failed = std::mem::replace(&mut self.pool().has_just_failed, outcome.is_err());
        // MinIO closes the connection after a 412 without saying so, which would fail the next request on it.
        let is_closed = |response: &HttpResponse| {
            let server = response.headers().get("server");
            response.status() == 412 && server.is_some_and(|server| server.as_bytes().starts_with(b"MinIO"))
        };
        if outcome.as_ref().map_or(had_failed, is_closed) {
            self.discard_connections(began);
        }
        outcome
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let has = |pair| request.uri().query().is_some_and(|query| query.split('&').any(|it| it == pair));
        let is_batch = has("comp=batch");
        let is_listing = has("list-type=2") || has("comp=list");
        let (mut head, body) = self.exchange(request).await?.into_parts();
        if !head.status.is_success() {
            let body = match read(body).await {
                Err(_) if head.status == 412 => Vec::new(),
                body => body?,
            };
            return Err(wrap(ErrorResponse::read(head.status.as_u16(), &head.headers, &body)));
        }
        if head.headers.get("x-amz-expiration").is_some_and(|it| it.as_bytes().starts_with(b"expiry-date")) {
            head.extensions.insert(Expires);
        }
        if !is_batch && !is_listing {
            return Ok(HttpResponse::from_parts(head, body));
        }
        let body = read(body).await?;
        let text = String::from_utf8_lossy(&body);
        let text =
            if is_batch { check_batch(&text)? } else { page::filter(&text).map_err(|cause| wrap(BadAnswer(cause)))? };
        Ok(HttpResponse::from_parts(head, text.into()))
    }
}

fn wrap(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}

async fn read(body: HttpResponseBody) -> Result<Vec<u8>, HttpError> {
    let mut parts = body.bytes_stream();
    let mut bytes = Vec::new();
    while let Some(part) = parts.try_next().await? {
        if bytes.len() + part.len() > ANSWER_SIZE_MAX {
            return Err(wrap(BadAnswer("its answer is too long; check that the endpoint is an object store")));
        }
        bytes.extend_from_slice(&part);
    }
    Ok(bytes)
}

/// Azure deletes in a batch, here of one, whose own status is a success even if the delete was refused or put off.
fn check_batch(text: &str) -> Result<String, HttpError> {
    let word_after = |start| text.lines().find_map(|line| line.strip_prefix(start)?.split_whitespace().next());
    match word_after("HTTP/1.1 ").and_then(|status| status.parse().ok()) {
        Some(status @ 300..) => {
            let code = word_after("x-ms-error-code:").unwrap_or_default().into();
            Err(wrap(ErrorResponse { status, code, message: String::new() }))
        }
        _ => Ok(text.into()),
    }
}
