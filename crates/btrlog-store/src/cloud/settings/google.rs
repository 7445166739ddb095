//! The variables of Google Cloud Storage.

use std::path::Path;

use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use serde_json::Value;

use super::{Connection, configure, no_retries, require_instance_role};
use crate::cloud::credentials::{CredentialCache, Flow, Secret, Source};
use crate::cloud::dialer::{Dialer, Route};
use crate::cloud::errors::Redactor;
use crate::cloud::transport::Transport;
use crate::variables::Variables;
use crate::{Failure, FailureKind, failure};

const ALLOW_HTTP: &str = "GOOGLE_ALLOW_HTTP";

enum Identity {
    /// `object_store` has found a token or a key in the variables.
    Given,
    /// This holds the JSON of its key, which signs tokens without any service.
    ServiceAccount(String),
    Fetched(Flow, String, Route),
}

pub(super) fn connect(bucket: &str, variables: &Variables) -> Result<Connection, Failure> {
    let builder = GoogleCloudStorageBuilder::new();
    let mut builder = configure(builder, variables, "GOOGLE_", GoogleCloudStorageBuilder::with_config);
    let redactor = Redactor::new(variables, "GOOGLE_");
    let mut cache = None;
    match identity(&builder, variables)? {
        Identity::Given => {}
        Identity::ServiceAccount(key) => builder = builder.with_service_account_key(key),
        Identity::Fetched(flow, url, route) => {
            let source = Source::new(flow, &url, Dialer::new(route, variables, None)?, redactor.clone())?;
            let provider =
                cache.insert(CredentialCache::new(source)).provider(|it| GcpCredential { bearer: it.token.clone() });
            builder = builder.with_credentials(provider);
        }
    }
    let endpoint = builder.get_config_value(&Key::BaseUrl).or(variables.get("STORAGE_EMULATOR_HOST").map(with_scheme));
    let route = Route::to(endpoint.as_deref(), variables, ALLOW_HTTP)?;
    let transport = Transport::new(Dialer::new(route, variables, None)?)?;
    if let Some(endpoint) = endpoint {
        builder = builder.with_config(Key::BaseUrl, endpoint.trim_end_matches('/'));
    }
    let built =
        builder.with_bucket_name(bucket).with_retry(no_retries()).with_http_connector(transport.clone()).build();
    Connection::new(built, transport, cache, redactor)
}

fn identity(builder: &GoogleCloudStorageBuilder, variables: &Variables) -> Result<Identity, Failure> {
    let value = |key| builder.get_config_value(&key);
    if [Key::BearerToken, Key::ServiceAccount, Key::ServiceAccountKey].into_iter().any(|key| value(key).is_some()) {
        return Ok(Identity::Given);
    }
    let gcloud = (variables.get("CLOUDSDK_CONFIG").map(String::from))
        .or_else(|| variables.get("HOME").map(|home| format!("{home}/.config/gcloud")));
    let login = gcloud.map(|folder| format!("{folder}/application_default_credentials.json"));
    if let Some(path) = value(Key::ApplicationCredentials).or(login.filter(|path| Path::new(path).exists())) {
        return identity_in_file(&path, variables);
    }
    require_instance_role(variables, "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT_KEY")?;
    let host =
        ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"].iter().find_map(|name| variables.get(name));
    let base = with_scheme(host.unwrap_or("169.254.169.254"));
    let url = format!("{base}/computeMetadata/v1/instance/service-accounts/default/token");
    Ok(Identity::Fetched(Flow::Gce, url, Route::to_metadata(&base)?))
}

fn identity_in_file(path: &str, variables: &Variables) -> Result<Identity, Failure> {
    let unusable = |cause: &str| {
        let advice = "set GOOGLE_APPLICATION_CREDENTIALS to a service account's key or a user's login";
        failure(FailureKind::Invalid, format!("cannot use {path}: {cause}; {advice}"))
    };
    let text = btrlog_io::read_text(Path::new(path)).map_err(|error| unusable(&error.to_string()))?;
    let json: Value = serde_json::from_str(&text).map_err(|_| unusable("it is not JSON"))?;
    let field =
        |name: &str| json[name].as_str().map(String::from).ok_or_else(|| unusable(&format!("it has no {name}")));
    match &*field("type")? {
        "service_account" => Ok(Identity::ServiceAccount(text)),
        "authorized_user" => {
            let url = field("token_uri").unwrap_or("https://oauth2.googleapis.com/token".into());
            let route = Route::to(Some(&url), variables, ALLOW_HTTP)?;
            let form = vec![
                ("grant_type", "refresh_token".into()),
                ("client_id", field("client_id")?),
                ("client_secret", field("client_secret")?),
            ];
            let proof = ("refresh_token", Secret::Text(field("refresh_token")?));
            Ok(Identity::Fetched(Flow::OAuth { form, proof }, url, route))
        }
        other => Err(unusable(&format!("its type {other:?} is not supported"))),
    }
}

/// Google's variables for a host may leave it out.
fn with_scheme(host: &str) -> String {
    if host.contains("://") { host.into() } else { format!("http://{host}") }
}
