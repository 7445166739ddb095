//! The variables of S3, which take precedence as in AWS's SDKs.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential, Checksum, S3ConditionalPut};
use url::Url;

use super::{Connection, boxed, configure, incomplete, no_retries, require_instance_role};
use crate::cloud::credentials::{CredentialCache, Flow, Secret, Source};
use crate::cloud::dialer::{Dialer, Route};
use crate::cloud::errors::Redactor;
use crate::cloud::transport::Transport;
use crate::variables::{Variables, is_true};
use crate::{Failure, FailureKind, failure};

const ALLOW_HTTP: &str = "AWS_ALLOW_HTTP";
const BUNDLE: Option<&str> = Some("AWS_CA_BUNDLE");

pub(super) fn connect(bucket: &str, variables: &Variables) -> Result<Connection, Failure> {
    let mut builder = configure(AmazonS3Builder::new(), variables, "AWS_", AmazonS3Builder::with_config);
    let redactor = Redactor::new(variables, "AWS_");
    let value = |key| builder.get_config_value(&key);
    let cache = match identity(&builder, variables)? {
        Some((flow, url, route)) => Some(CredentialCache::new(Source::new(
            flow,
            &url,
            Dialer::new(route, variables, BUNDLE)?,
            redactor.clone(),
        )?)),
        None => None,
    };
    let endpoint = value(Key::S3Endpoint).or_else(|| value(Key::Endpoint));
    let route = Route::to(endpoint.as_deref(), variables, ALLOW_HTTP)?;
    let transport = Transport::new(Dialer::new(route, variables, BUNDLE)?)?;
    let is_express = variables.get("AWS_S3_EXPRESS").map_or(bucket.ends_with("--x-s3"), is_true);
    let checksum = value(Key::Checksum);
    if let Some(cache) = &cache {
        builder = builder.with_credentials(cache.provider(|grant| AwsCredential {
            key_id: grant.key_id.clone(),
            secret_key: grant.secret_key.clone(),
            token: Some(grant.token.clone()),
        }));
    }
    let builder = builder
        .with_bucket_name(bucket)
        // `object_store` asks AWS for the session whatever the endpoint, and would show it another store's key.
        .with_s3_express(is_express && endpoint.as_deref().is_none_or(is_aws))
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        .with_config(Key::DisableBulkDelete, "true")
        .with_retry(no_retries())
        .with_http_connector(transport.clone());
    // Object Lock demands a checksum. This one is free, since the signature needs the same hash.
    let (checked, without_checksums) = match checksum {
        Some(_) => (builder, None),
        None => (builder.clone().with_checksum_algorithm(Checksum::SHA256), Some(boxed(builder.build(), &redactor)?)),
    };
    let connection = Connection::new(checked.build(), transport, cache, redactor)?;
    Ok(Connection { without_checksums, lists_in_order: !is_express, ..connection })
}

/// The service to ask for credentials, or `None` for a key in the variables.
fn identity(builder: &AmazonS3Builder, variables: &Variables) -> Result<Option<(Flow, String, Route)>, Failure> {
    const ID: &str = "AWS_ACCESS_KEY_ID";
    const SECRET: &str = "AWS_SECRET_ACCESS_KEY";
    let value = |key| builder.get_config_value(&key);
    match (value(Key::AccessKeyId), value(Key::SecretAccessKey)) {
        (Some(_), Some(_)) => return Ok(None),
        (Some(_), None) => return Err(incomplete(ID, SECRET)),
        (None, Some(_)) => return Err(incomplete(SECRET, ID)),
        (None, None) => {}
    }
    match (value(Key::WebIdentityTokenFile), value(Key::RoleArn)) {
        (Some(file), Some(role)) => {
            let url = sts_endpoint(builder);
            let route = Route::to(Some(&url), variables, ALLOW_HTTP)?;
            let form = vec![
                ("Action", "AssumeRoleWithWebIdentity".into()),
                ("Version", "2011-06-15".into()),
                ("RoleArn", role),
                ("RoleSessionName", value(Key::RoleSessionName).unwrap_or("WebIdentitySession".into())),
            ];
            return Ok(Some((Flow::Sts { form, token: Secret::File(file) }, url, route)));
        }
        (Some(_), None) => return Err(incomplete("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")),
        (None, Some(_)) => return Err(incomplete("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE")),
        (None, None) => {}
    }
    if variables.get("AWS_SESSION_TOKEN").is_some() {
        return Err(incomplete("AWS_SESSION_TOKEN", ID));
    }
    if let Some(name) = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"].into_iter().find(|name| variables.get(name).is_some()) {
        let advice = "export its keys with `aws configure export-credentials`";
        return Err(failure(FailureKind::Denied, format!("profiles are not read; {advice}, or unset {name}")));
    }
    let relative = value(Key::ContainerCredentialsRelativeUri).map(|path| format!("http://169.254.170.2{path}"));
    let authorization = (value(Key::ContainerAuthorizationTokenFile).map(Secret::File))
        .or_else(|| variables.get("AWS_CONTAINER_AUTHORIZATION_TOKEN").map(|token| Secret::Text(token.into())));
    if let Some(url) = relative.or_else(|| value(Key::ContainerCredentialsFullUri)) {
        let route = Route::to_agent(&url, variables, ALLOW_HTTP)?;
        return Ok(Some((Flow::Container { authorization }, url, route)));
    }
    if let Some(secret) = authorization {
        let suffix = if matches!(secret, Secret::File(_)) { "_FILE" } else { "" };
        let present = format!("AWS_CONTAINER_AUTHORIZATION_TOKEN{suffix}");
        return Err(incomplete(&present, "AWS_CONTAINER_CREDENTIALS_FULL_URI"));
    }
    require_instance_role(variables, &format!("{ID} and {SECRET}"))?;
    if variables.is_true("AWS_EC2_METADATA_DISABLED") {
        let message =
            format!("AWS_EC2_METADATA_DISABLED forbids this machine's role; unset it, or set {ID} and {SECRET}");
        return Err(failure(FailureKind::Denied, message));
    }
    let is_v6 =
        variables.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE").is_some_and(|it| it.eq_ignore_ascii_case("ipv6"));
    let url = (variables.get("AWS_EC2_METADATA_SERVICE_ENDPOINT").map(String::from))
        .or_else(|| value(Key::MetadataEndpoint))
        .unwrap_or(if is_v6 { "http://[fd00:ec2::254]" } else { "http://169.254.169.254" }.into());
    let route = Route::to_metadata(&url)?;
    Ok(Some((Flow::Ec2, url, route)))
}

/// The endpoint for all services serves here too, unless it is at AWS, where each service has its own.
fn sts_endpoint(builder: &AmazonS3Builder) -> String {
    let value = |key| builder.get_config_value(&key);
    value(Key::StsEndpoint).or(value(Key::Endpoint).filter(|endpoint| !is_aws(endpoint))).unwrap_or_else(|| {
        let region = value(Key::Region).unwrap_or("us-east-1".into());
        format!("https://sts.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" })
    })
}

fn is_aws(endpoint: &str) -> bool {
    let is_its = |host: &str| [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(|end| host.ends_with(end));
    Url::parse(endpoint).is_ok_and(|url| url.host_str().is_some_and(is_its))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Judges text only: no client is built.
    #[test]
    fn a_web_identity_goes_to_aws_only_if_the_store_is_there() {
        let in_region = |region| AmazonS3Builder::new().with_region(region);
        let with = |key, endpoint| sts_endpoint(&in_region("eu-west-1").with_config(key, endpoint));
        let regional = "https://sts.eu-west-1.amazonaws.com";
        assert_eq!(with(Key::Endpoint, "https://s3.eu-west-1.amazonaws.com"), regional);
        assert_eq!(with(Key::S3Endpoint, "https://store.invalid"), regional);
        assert_eq!(with(Key::Endpoint, "https://amazonaws.com.invalid"), "https://amazonaws.com.invalid");
        assert_eq!(sts_endpoint(&in_region("cn-north-1")), "https://sts.cn-north-1.amazonaws.com.cn");
    }
}
