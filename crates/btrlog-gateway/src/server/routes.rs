//! From a request's method and path to what it does.

use std::sync::{Arc, PoisonError};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use s2_api::data::Json;
use s2_api::v1::basin::{CreateBasinRequest, EnsureBasinRequest};
use s2_api::v1::config as api;
use s2_api::v1::stream::CreateStreamRequest;
use s2_common::basin::BasinName;
use s2_common::resources::{PROVISION_RESULT_HEADER, ProvisionMode, ProvisionResult};
use s2_common::stream::StreamName;
use serde::Serialize;

use super::input::{self, json, optional_json, query, segment};
use super::state::{Gateway, Target};
use super::{append, read};
use crate::access::{Caller, Need, refuse_browsers};
use crate::error::{Code, Error, Result};
use crate::names::{log_of, marker_of};

pub async fn handle(gateway: Arc<Gateway>, request: Request<Body>) -> Response {
    let response = dispatch(gateway.clone(), request).await.unwrap_or_else(IntoResponse::into_response);
    gateway.metrics.responses.get(usize::from(response.status().as_u16() / 100)).inspect(|count| count.add(1));
    response
}

fn no_such(parts: &Parts) -> Error {
    Error::with_status(
        Code::BadPath,
        StatusCode::NOT_FOUND,
        format!("there is no {} of this path: see S2's API", parts.method),
    )
}

async fn dispatch(gateway: Arc<Gateway>, request: Request<Body>) -> Result<Response> {
    let (parts, body) = request.into_parts();
    refuse_browsers(&parts, gateway.trusts_loopback)?;
    if gateway.stopping.is_cancelled() {
        return Err(Error::draining());
    }
    let uri = parts.uri.clone();
    let path = match (uri.path().strip_prefix("/v1/"), uri.path()) {
        (Some(path), _) => path.split('/').take(5).collect::<Vec<_>>(),
        (_, "/ping") => return Ok("ok\n".into_response()),
        (_, "/health") => {
            let illness = gateway.illness.lock().unwrap_or_else(PoisonError::into_inner).clone();
            return illness.map_or(Ok("ok\n".into_response()), |illness| Err(Error::new(Code::Unavailable, illness)));
        }
        (_, "/metrics") => {
            return Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4")], gateway.metrics.page()).into_response());
        }
        _ => return Err(no_such(&parts)),
    };
    let caller = Caller::of(gateway.keys.as_ref(), &parts)?;
    if parts.headers.contains_key("s2-encryption-key") {
        return Err(Error::new(
            Code::NotImplemented,
            "btrlog does not encrypt with a client's key: encrypt the bodies yourself",
        ));
    }
    let need = if parts.method == Method::GET { Need::Read } else { Need::Write };
    let basin = || {
        input::header::<BasinName>(&parts)?
            .ok_or_else(|| Error::new(Code::BadHeader, "name the basin in the header S2-Basin"))
    };
    let target = |stream: &str| {
        let (basin, stream): (_, StreamName) = (basin()?, segment(stream)?);
        let target = Target { caller: caller.clone(), log: log_of(&basin, &stream)?, basin, stream };
        target.check(need).map(|()| target)
    };
    // Each is boxed, so that a request holds memory only for what it does.
    match (&parts.method, &path[..]) {
        (&Method::POST, ["streams", stream, "records"]) => {
            Box::pin(append::append(gateway, target(stream)?, parts, body)).await
        }
        (&Method::GET, ["streams", stream, "records"]) => Box::pin(read::read(gateway, target(stream)?, parts)).await,
        (&Method::GET, ["streams", stream, "records", "tail"]) => {
            Box::pin(read::tail(&gateway, &target(stream)?)).await
        }
        (_, ["streams", stream]) => Box::pin(one_stream(&gateway, target(stream)?, parts, body)).await,
        (_, ["streams"]) => Box::pin(all_streams(&gateway, &caller, basin()?, parts, body)).await,
        (_, ["basins", basin]) => {
            let basin = segment(basin)?;
            caller.check(need, Some(&marker_of(&basin)))?;
            Box::pin(one_basin(&gateway, &caller, basin, parts, body)).await
        }
        (_, ["basins"]) => Box::pin(all_basins(&gateway, &caller, parts, body)).await,
        (_, ["access-tokens", ..]) => {
            Err(Error::new(Code::NotImplemented, "a token is a key: use `btrlog key issue` and `key revoke`"))
        }
        (_, ["metrics" | "locations", ..]) => {
            Err(Error::new(Code::NotImplemented, "btrlog has no locations, and its metrics are at /metrics"))
        }
        _ => Err(no_such(&parts)),
    }
}

fn provisioned(outcome: ProvisionResult<impl Serialize>, is_creation: bool) -> Response {
    let (status, word) = match outcome {
        ProvisionResult::Created(_) => (StatusCode::CREATED, "created"),
        ProvisionResult::Updated(_) => (StatusCode::OK, "updated"),
        ProvisionResult::Noop(_) => (if is_creation { StatusCode::CREATED } else { StatusCode::OK }, "noop"),
    };
    (status, [(PROVISION_RESULT_HEADER.clone(), HeaderValue::from_static(word))], Json(outcome.into_inner()))
        .into_response()
}

fn creation(parts: &Parts) -> Result<ProvisionMode> {
    Ok(ProvisionMode::CreateOnly { request_token: input::header(parts)? })
}

fn config<A: TryInto<C, Error = s2_common::ValidationError>, C: Default>(given: Option<A>) -> Result<C> {
    Ok(given.map(A::try_into).transpose()?.unwrap_or_default())
}

async fn all_basins(gateway: &Gateway, caller: &Caller, mut parts: Parts, body: Body) -> Result<Response> {
    let (bytes, _permit) = input::read_settings(&mut parts, body, &gateway.budget).await?;
    match parts.method {
        Method::GET => Ok(Json(gateway.catalog.list_basins(caller, query(&parts)?).await?).into_response()),
        Method::POST => {
            let request: CreateBasinRequest = json(&bytes)?;
            caller.check(Need::Write, Some(&marker_of(&request.basin)))?;
            Ok(provisioned(
                gateway.catalog.provision_basin(request.basin, config(request.config)?, creation(&parts)?).await?,
                true,
            ))
        }
        _ => Err(no_such(&parts)),
    }
}

async fn one_basin(
    gateway: &Gateway,
    caller: &Caller,
    basin: BasinName,
    mut parts: Parts,
    body: Body,
) -> Result<Response> {
    let (bytes, _permit) = input::read_settings(&mut parts, body, &gateway.budget).await?;
    let catalog = &gateway.catalog;
    let config = match parts.method {
        Method::GET => catalog.basin(&basin).await?,
        Method::PATCH => {
            catalog.reconfigure_basin(&basin, json::<api::BasinReconfiguration>(&bytes)?.try_into()?).await?
        }
        Method::PUT => {
            let config = config(optional_json::<EnsureBasinRequest>(&bytes)?.and_then(|request| request.config))?;
            return Ok(provisioned(catalog.provision_basin(basin, config, ProvisionMode::Ensure).await?, false));
        }
        Method::DELETE => {
            return catalog.delete_basin(caller, &basin).await.map(|()| StatusCode::ACCEPTED.into_response());
        }
        _ => return Err(no_such(&parts)),
    };
    Ok(Json(api::BasinConfig::from(config)).into_response())
}

async fn all_streams(
    gateway: &Gateway,
    caller: &Caller,
    basin: BasinName,
    mut parts: Parts,
    body: Body,
) -> Result<Response> {
    let (bytes, _permit) = input::read_settings(&mut parts, body, &gateway.budget).await?;
    let catalog = &gateway.catalog;
    match parts.method {
        Method::GET => Ok(Json(catalog.list_streams(caller, &basin, query(&parts)?).await?).into_response()),
        Method::POST => {
            let request: CreateStreamRequest = json(&bytes)?;
            caller.check(Need::Write, Some(&log_of(&basin, &request.stream)?))?;
            Ok(provisioned(
                catalog.provision_stream(&basin, request.stream, config(request.config)?, creation(&parts)?).await?,
                true,
            ))
        }
        _ => Err(no_such(&parts)),
    }
}

async fn one_stream(
    gateway: &Gateway,
    Target { basin, stream, .. }: Target,
    mut parts: Parts,
    body: Body,
) -> Result<Response> {
    let (bytes, _permit) = input::read_settings(&mut parts, body, &gateway.budget).await?;
    let catalog = &gateway.catalog;
    if parts.method == Method::PUT {
        let config = config(optional_json::<api::StreamConfig>(&bytes)?)?;
        return Ok(provisioned(catalog.provision_stream(&basin, stream, config, ProvisionMode::Ensure).await?, false));
    }
    let log = catalog.stream(&basin, &stream).await?;
    let config = match parts.method {
        Method::GET => catalog.stream_config(&log).await?,
        Method::PATCH => {
            catalog.reconfigure_stream(&basin, &log, json::<api::StreamReconfiguration>(&bytes)?.try_into()?).await?
        }
        Method::DELETE => return catalog.delete_stream(&log).await.map(|()| StatusCode::ACCEPTED.into_response()),
        _ => return Err(no_such(&parts)),
    };
    Ok(Json(api::StreamConfig::from(config)).into_response())
}
