//! Builds each provider's client from variables.
//!
//! Given no credentials, `object_store` asks the cloud's metadata address for some. Off that cloud this hangs, and on
//! it the log would be written under a role that nobody chose. So each builder first makes sure that it will not.

use std::path::Path;
use std::str::FromStr;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, S3ConditionalPut};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::list::PaginatedListStore;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};
use url::{Host, Url};

use super::errors::Explainer;
use super::transport::Connector;
use crate::location::{Bucket, Provider};
use crate::variables::{Variables, is_true};
use crate::{Failure, FailureKind, failure};

pub(super) trait Service: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Service for T {}

pub(super) struct Connection {
    pub service: Box<dyn Service>,
    pub explainer: Explainer,
    /// False for S3 Express, which lists in any order and only from the start.
    pub lists_in_order: bool,
}

pub(super) fn connect(bucket: &Bucket, variables: &Variables) -> Result<Connection, Failure> {
    match bucket.provider {
        Provider::S3 => s3(&bucket.name, variables),
        Provider::Google => google(&bucket.name, variables),
        Provider::Azure => azure(&bucket.name, variables),
    }
}

fn s3(bucket: &str, variables: &Variables) -> Result<Connection, Failure> {
    use AmazonS3ConfigKey as Key;
    let builder = AmazonS3Builder::new().with_client_options(client_options());
    let builder = configure(builder, variables, "AWS_", AmazonS3Builder::with_config);
    let value = |key| builder.get_config_value(&key);
    let has = |key| value(key).is_some();
    // Half a key pair takes precedence over a web identity, and is of no use.
    let found = match (has(Key::AccessKeyId), has(Key::SecretAccessKey)) {
        (false, false) => has(Key::WebIdentityTokenFile) && has(Key::RoleArn),
        (id, secret) => id && secret,
    };
    require_credentials(found, variables, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
    let endpoint = value(Key::S3Endpoint).or_else(|| value(Key::Endpoint));
    let plain = is_plain(endpoint.as_deref(), variables, "AWS_ALLOW_HTTP")?;
    let express = is_express(bucket, endpoint.is_some(), value(Key::S3Express).as_deref());
    let built = builder
        .with_bucket_name(bucket)
        .with_s3_express(express)
        .with_allow_http(plain)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        .with_config(Key::DisableBulkDelete, "true")
        .with_retry(no_retries())
        .with_http_connector(Connector { plain_only: plain })
        .build();
    finish(built, Explainer::new(variables, "AWS_", endpoint.as_deref()), !express)
}

/// A directory bucket's name gives it away. With an endpoint that is not enough, because `object_store` would ask AWS
/// for a session whatever the endpoint.
fn is_express(bucket: &str, has_endpoint: bool, switch: Option<&str>) -> bool {
    switch.map_or(bucket.ends_with("--x-s3") && !has_endpoint, is_true)
}

fn google(bucket: &str, variables: &Variables) -> Result<Connection, Failure> {
    use GoogleConfigKey as Key;
    let builder = GoogleCloudStorageBuilder::new().with_client_options(client_options());
    let mut builder = configure(builder, variables, "GOOGLE_", GoogleCloudStorageBuilder::with_config);
    let keys = [Key::ServiceAccount, Key::ServiceAccountKey, Key::ApplicationCredentials, Key::BearerToken];
    if !keys.iter().any(|key| builder.get_config_value(key).is_some()) {
        let login =
            variables.get("HOME").map(|home| format!("{home}/.config/gcloud/application_default_credentials.json"));
        match login.filter(|path| Path::new(path).exists()) {
            Some(path) => builder = builder.with_application_credentials(path),
            None => {
                require_credentials(false, variables, "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT_KEY")?
            }
        }
    }
    let endpoint = builder.get_config_value(&Key::BaseUrl);
    let plain = is_plain(endpoint.as_deref(), variables, "GOOGLE_ALLOW_HTTP")?;
    let built = builder
        .with_bucket_name(bucket)
        .with_config(Key::Client(ClientConfigKey::AllowHttp), plain.to_string())
        .with_retry(no_retries())
        .with_http_connector(Connector { plain_only: false })
        .build();
    finish(built, Explainer::new(variables, "GOOGLE_", endpoint.as_deref()), true)
}

fn azure(container: &str, variables: &Variables) -> Result<Connection, Failure> {
    use AzureConfigKey as Key;
    let builder = MicrosoftAzureBuilder::new().with_client_options(client_options());
    let mut builder = configure(builder, variables, "AZURE_", MicrosoftAzureBuilder::with_config);
    if let Some(endpoint) = variables.get("IDENTITY_ENDPOINT") {
        builder = builder.with_msi_endpoint(endpoint);
    }
    let value = |key| builder.get_config_value(&key);
    let has = |key| value(key).is_some();
    let application = has(Key::ClientId) && has(Key::AuthorityId);
    let found = value(Key::CredentialType).as_deref() != Some("managed_identity")
        && ([Key::AccessKey, Key::SasKey, Key::Token].into_iter().any(has)
            || (application && (has(Key::ClientSecret) || has(Key::FederatedTokenFile)))
            || [Key::UseAzureCli, Key::UseEmulator].into_iter().filter_map(value).any(|on| is_true(&on)));
    require_credentials(found, variables, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY")?;
    let endpoint = value(Key::Endpoint);
    let plain = is_plain(endpoint.as_deref(), variables, "AZURE_ALLOW_HTTP")?;
    let built = builder
        .with_container_name(container)
        .with_allow_http(plain)
        .with_retry(no_retries())
        .with_http_connector(Connector { plain_only: false })
        .build();
    finish(built, Explainer::new(variables, "AZURE_", endpoint.as_deref()), true)
}

fn configure<B, K: FromStr>(builder: B, variables: &Variables, prefix: &str, set: fn(B, K, String) -> B) -> B {
    variables.starting_with(prefix).fold(builder, |builder, (name, value)| match name.to_ascii_lowercase().parse() {
        Ok(key) => set(builder, key, value.into()),
        Err(_) => builder,
    })
}

/// Each request gets a timeout that suits its size, in place of this fixed one.
fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled()
}

/// A resent conditional write that had landed would be reported as a lost race.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn require_credentials(found: bool, variables: &Variables, names: &str) -> Result<(), Failure> {
    if found || variables.is_true("BTRLOG_INSTANCE_ROLE") {
        return Ok(());
    }
    let message = format!("no credentials; set {names}, or BTRLOG_INSTANCE_ROLE=1 to use this machine's cloud role");
    Err(failure(FailureKind::Denied, message))
}

/// Whether the endpoint is plain HTTP. Fails if it is and may not be.
fn is_plain(endpoint: Option<&str>, variables: &Variables, switch: &str) -> Result<bool, Failure> {
    let Some(endpoint) = endpoint else { return Ok(false) };
    let is_bare = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = Url::parse(endpoint)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && is_bare(url))
        .filter(|_| endpoint.bytes().all(|byte| byte.is_ascii_graphic()))
        .ok_or_else(|| {
            failure(FailureKind::Invalid, "the endpoint must look like https://host:port, with no password or query")
        })?;
    let loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    let plain = url.scheme() == "http";
    if plain && !loopback && !variables.is_true(switch) {
        let message = format!("{endpoint} is not encrypted and not on loopback; use https, or set {switch}=true");
        return Err(failure(FailureKind::Invalid, message));
    }
    Ok(plain)
}

fn finish(
    built: object_store::Result<impl Service>,
    explainer: Explainer,
    lists_in_order: bool,
) -> Result<Connection, Failure> {
    match built {
        Ok(service) => Ok(Connection { service: Box::new(service), explainer, lists_in_order }),
        Err(error) => {
            let cause = explainer.root_cause(&error);
            Err(failure(FailureKind::Invalid, format!("{cause}; check the store's variables and the files they name")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_bucket_is_known_by_its_name() {
        let name = "wal--usw2-az1--x-s3";
        assert!(is_express(name, false, None) && is_express(name, true, Some("true")));
        assert!(!is_express(name, true, None) && !is_express(name, false, Some("false")));
        assert!(!is_express("wal", false, None));
    }

    /// Judges text only: no client is built.
    #[test]
    fn plain_http_needs_loopback_or_consent() {
        let judge = |endpoint, switch: &str| {
            let variables = Variables::new([("ALLOW".to_owned(), switch.to_owned())]);
            is_plain(Some(endpoint), &variables, "ALLOW").map_err(|error| error.kind)
        };
        for endpoint in ["http://127.0.0.1:9000", "http://localhost:9000/", "http://[::1]:9000"] {
            assert_eq!(judge(endpoint, ""), Ok(true));
        }
        for endpoint in ["http://store.invalid", "http://localhost.invalid", "http://127.0.0.1.invalid"] {
            assert_eq!(judge(endpoint, "false"), Err(FailureKind::Invalid));
            assert_eq!(judge(endpoint, "true"), Ok(true));
        }
        assert_eq!(judge("https://store.invalid", ""), Ok(false));
        for endpoint in ["localhost:9000", "http://me:secret@localhost", "http://localhost "] {
            assert_eq!(judge(endpoint, "true"), Err(FailureKind::Invalid));
        }
    }
}
