//! Builds each provider's client from variables.
//!
//! Given no credentials, `object_store` asks the cloud's metadata address for some. Off that cloud this hangs, and on
//! it the log would be written under a role that nobody chose. So the identity is always chosen here, and variables
//! that name half of one are an error and no reason to try the next.

#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "gcs")]
mod google;
#[cfg(feature = "s3")]
mod s3;

use std::str::FromStr;
use std::sync::Arc;

use object_store::list::PaginatedListStore;
use object_store::{ObjectStore, RetryConfig};

use super::credentials::CredentialCache;
use super::errors::Redactor;
use super::transport::Transport;
use crate::location::{Bucket, Provider};
use crate::variables::Variables;
use crate::{Failure, FailureKind, failure};

pub(super) trait Service: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> Service for T {}

pub(super) struct Connection {
    pub service: Box<dyn Service>,
    /// On S3, the same but that its writes carry no checksum.
    pub without_checksums: Option<Box<dyn Service>>,
    pub transport: Transport,
    /// `None` if the credentials come from no service.
    pub cache: Option<Arc<CredentialCache>>,
    pub redactor: Redactor,
    /// False for S3 Express, which lists in any order and only from the start.
    pub lists_in_order: bool,
}

impl Connection {
    fn new(
        built: object_store::Result<impl Service>,
        transport: Transport,
        cache: Option<Arc<CredentialCache>>,
        redactor: Redactor,
    ) -> Result<Connection, Failure> {
        let service = boxed(built, &redactor)?;
        Ok(Connection { service, without_checksums: None, transport, cache, redactor, lists_in_order: true })
    }
}

pub(super) fn connect(bucket: &Bucket, variables: &Variables) -> Result<Connection, Failure> {
    let prefix = match bucket.provider {
        Provider::S3 => "AWS_",
        Provider::Google => "GOOGLE_",
        Provider::Azure => "AZURE_",
    };
    // Most of these go into headers, where `object_store` panics at such a character. A key in JSON has lines.
    let is_broken = |value: &str| value.contains(char::is_control) && !value.starts_with('{');
    if let Some((name, _)) = variables.starting_with(prefix).find(|(_, value)| is_broken(value)) {
        return Err(failure(
            FailureKind::Invalid,
            format!("{name} has a line break or a control character: remove it"),
        ));
    }
    match bucket.provider {
        #[cfg(feature = "s3")]
        Provider::S3 => s3::connect(&bucket.name, variables),
        #[cfg(feature = "gcs")]
        Provider::Google => google::connect(&bucket.name, variables),
        #[cfg(feature = "azure")]
        Provider::Azure => azure::connect(&bucket.name, variables),
        #[allow(unreachable_patterns, reason = "a build may have every cloud")]
        other => Err(other.not_built_in()),
    }
}

fn boxed(built: object_store::Result<impl Service>, redactor: &Redactor) -> Result<Box<dyn Service>, Failure> {
    built.map(|service| Box::new(service) as _).map_err(|error| {
        let cause = redactor.root_cause(&error);
        failure(FailureKind::Invalid, format!("{cause}; check the store's variables and the files they name"))
    })
}

fn configure<B, K: FromStr>(builder: B, variables: &Variables, prefix: &str, set: fn(B, K, String) -> B) -> B {
    variables.starting_with(prefix).fold(builder, |builder, (name, value)| match name.to_ascii_lowercase().parse() {
        Ok(key) => set(builder, key, value.into()),
        Err(_) => builder,
    })
}

/// A resent conditional write that had landed would be reported as a lost race.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// `names` are the variables to suggest.
fn require_instance_role(variables: &Variables, names: &str) -> Result<(), Failure> {
    if variables.is_true("BTRLOG_INSTANCE_ROLE") {
        return Ok(());
    }
    let message = format!("no credentials; set {names}, or BTRLOG_INSTANCE_ROLE=1 to use this machine's cloud role");
    Err(failure(FailureKind::Denied, message))
}

fn incomplete(present: &str, missing: &str) -> Failure {
    failure(FailureKind::Denied, format!("{present} is set without {missing}; set that too, or unset {present}"))
}
