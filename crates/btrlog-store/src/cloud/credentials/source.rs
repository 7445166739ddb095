//! One attempt to get credentials from a service.

use std::time::Duration;

use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder};
use url::Url;

use super::Grant;
use crate::cloud::dialer::Dialer;
use crate::cloud::error_response::ErrorResponse;
use crate::cloud::errors::{Redactor, UNREACHABLE, judge_connection};
use crate::cloud::timeouts::no_answer;
use crate::{Failure, FailureKind, failure};

const ANSWER_SIZE_MAX: usize = 1 << 20;

pub(in crate::cloud) enum Secret {
    Text(String),
    /// The file is read for each fetch, since Kubernetes replaces it.
    File(String),
}

/// How a service is asked. A pair with a secret is a field of the form, or a header.
pub(in crate::cloud) enum Flow {
    /// A form for AWS's token service.
    Sts { form: Vec<(&'static str, String)>, token: Secret },
    /// The agent of ECS or EKS.
    Container { authorization: Option<Secret> },
    /// The metadata service of EC2, in version 2.
    Ec2,
    /// A form for Google's or Entra ID's token service.
    OAuth { form: Vec<(&'static str, String)>, proof: (&'static str, Secret) },
    /// The metadata service of Google Cloud.
    Gce,
    /// Azure's metadata service, or that of an app, which wants a secret.
    ManagedIdentity { header: Option<Secret> },
}

pub(in crate::cloud) struct Source {
    flow: Flow,
    url: Url,
    dialer: Dialer,
    redactor: Redactor,
}

pub(super) struct FetchError {
    pub failure: Failure,
    /// It looks final, but is known to pass at times, so the SDKs try a few times more.
    pub is_worth_retrying: bool,
}

enum Problem {
    Refused(ErrorResponse),
    Unreached(reqwest::Error),
    TimedOut(Duration),
    Garbled,
    Local(Failure),
}

impl Source {
    pub fn new(flow: Flow, url: &str, dialer: Dialer, redactor: Redactor) -> Result<Source, Failure> {
        let malformed =
            |_| failure(FailureKind::Invalid, "the credential service's URL is malformed; check the variables");
        Ok(Source { flow, url: Url::parse(url).map_err(malformed)?, dialer, redactor })
    }

    pub(super) async fn fetch(&self, limit: Duration) -> Result<Grant, FetchError> {
        let mut redactor = self.redactor.clone();
        let outcome = tokio::time::timeout(limit, self.ask(&mut redactor)).await;
        outcome.unwrap_or(Err(Problem::TimedOut(limit))).map_err(|problem| self.explain(problem, &redactor))
    }

    async fn ask(&self, redactor: &mut Redactor) -> Result<Grant, Problem> {
        // Fetches are far apart, and a connection that was kept would be dead by the next.
        let client = self.dialer.client().map_err(Problem::Local)?;
        let get = || client.get(self.url.clone());
        let post = |form: &[(&str, String)], name, secret: String| {
            let mut body = url::form_urlencoded::Serializer::new(String::new());
            let body = body.extend_pairs(form).append_pair(name, &secret).finish();
            client.post(self.url.clone()).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body)
        };
        let grant = match &self.flow {
            Flow::Sts { form, token } => {
                Grant::of_aws(&send(post(form, "WebIdentityToken", token.read(redactor)?)).await?)
            }
            Flow::Container { authorization } => {
                Grant::of_aws(&send(with_secret(get(), "authorization", authorization.as_ref(), redactor)?).await?)
            }
            Flow::Ec2 => Grant::of_aws(&self.ask_ec2(&client).await?),
            Flow::OAuth { form, proof: (name, secret) } => Grant::of_oauth(
                &send(post(form, name, secret.read(redactor)?).header(ACCEPT, "application/json")).await?,
            ),
            Flow::Gce => Grant::of_oauth(&send(get().header("metadata-flavor", "Google")).await?),
            Flow::ManagedIdentity { header } => {
                let request =
                    with_secret(get().header("metadata", "true"), "x-identity-header", header.as_ref(), redactor);
                Grant::of_oauth(&send(request?).await?)
            }
        };
        grant.ok_or(Problem::Garbled)
    }

    async fn ask_ec2(&self, client: &Client) -> Result<String, Problem> {
        let base = self.url.as_str().trim_end_matches('/');
        let request = client.put(format!("{base}/latest/api/token")).header("content-length", "0");
        let token = send(request.header("x-aws-ec2-metadata-token-ttl-seconds", "600")).await?;
        let token = HeaderValue::from_str(token.trim()).map_err(|_| Problem::Garbled)?;
        let get = |role: &str| {
            let url = format!("{base}/latest/meta-data/iam/security-credentials/{role}");
            send(client.get(url).header("x-aws-ec2-metadata-token", token.clone()))
        };
        let roles = get("").await?;
        get(roles.lines().next().ok_or(Problem::Garbled)?.trim()).await
    }

    fn explain(&self, problem: Problem, redactor: &Redactor) -> FetchError {
        let (cause, (kind, advice), is_worth_retrying) = match problem {
            Problem::Local(failure) => return FetchError { failure, is_worth_retrying: true },
            Problem::TimedOut(limit) => (no_answer(limit), UNREACHABLE, false),
            Problem::Unreached(error) => {
                let verdict = judge_connection(&error);
                (redactor.root_cause(&error.without_url()), verdict, false)
            }
            Problem::Garbled => ("its answer holds none".into(), (FailureKind::Denied, "check its address"), true),
            Problem::Refused(response) => {
                // Azure says so while it sets up an identity or updates the service.
                let is_starting = matches!((&self.flow, response.status), (Flow::ManagedIdentity { .. }, 404 | 410));
                let verdict = match is_starting || response.is_transient() {
                    true => (FailureKind::Transient, "try again"),
                    false => (FailureKind::Denied, "check the identity, and that the service trusts it"),
                };
                // STS may not have the issuer's newest key yet, and a token may run out just as it is used.
                let is_worth_retrying = matches!(&*response.code, "InvalidIdentityToken" | "ExpiredTokenException")
                    || matches!((&self.flow, response.status), (Flow::Ec2, 401));
                (redactor.root_cause(&response), verdict, is_worth_retrying)
            }
        };
        let origin = self.url.origin().ascii_serialization();
        FetchError {
            failure: failure(kind, format!("cannot get credentials from {origin}: {cause}; {advice}")),
            is_worth_retrying,
        }
    }
}

impl Secret {
    fn read(&self, redactor: &mut Redactor) -> Result<String, Problem> {
        let text = match self {
            Secret::Text(text) => text.clone(),
            Secret::File(path) => {
                btrlog_io::read_text(path.as_ref()).map(|text| text.trim().into()).map_err(|error| {
                    let message = format!("cannot read the token in {path}: {error} (a variable names it)");
                    Problem::Local(failure(FailureKind::Denied, message))
                })?
            }
        };
        redactor.hide(&text);
        Ok(text)
    }
}

fn with_secret(
    request: RequestBuilder,
    header: &'static str,
    secret: Option<&Secret>,
    redactor: &mut Redactor,
) -> Result<RequestBuilder, Problem> {
    let Some(secret) = secret else { return Ok(request) };
    let unfit = |_| failure(FailureKind::Denied, "the credential service's token has a control character; correct it");
    Ok(request.header(header, HeaderValue::from_str(&secret.read(redactor)?).map_err(unfit).map_err(Problem::Local)?))
}

async fn send(request: RequestBuilder) -> Result<String, Problem> {
    let mut response = request.send().await.map_err(Problem::Unreached)?;
    let mut body = Vec::new();
    while let Some(part) = response.chunk().await.map_err(Problem::Unreached)? {
        if body.len() + part.len() > ANSWER_SIZE_MAX {
            return Err(Problem::Garbled);
        }
        body.extend_from_slice(&part);
    }
    if !response.status().is_success() {
        return Err(Problem::Refused(ErrorResponse::read(response.status().as_u16(), response.headers(), &body)));
    }
    String::from_utf8(body).map_err(|_| Problem::Garbled)
}
