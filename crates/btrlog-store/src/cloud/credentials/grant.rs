//! What a credential service hands out.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::cloud::xml;

/// Credentials that seem dead on arrival are tried all the same: our clock may be wrong, and during an outage AWS
/// accepts an instance's expired ones.
const LIFETIME_MIN: Duration = Duration::from_secs(1);
const LIFETIME_MAX: Duration = Duration::from_secs(24 * 3600);

/// Has no `Debug`, because it holds secrets. The key is empty but on AWS.
pub(in crate::cloud) struct Grant {
    pub key_id: String,
    pub secret_key: String,
    pub token: String,
    pub lifetime: Duration,
}

impl Grant {
    /// Reads the XML of STS, or the JSON of an agent or an instance.
    pub(super) fn of_aws(body: &str) -> Option<Grant> {
        let json = serde_json::from_str(body).unwrap_or(Value::Null);
        let field = |name: &str| json[name].as_str().map(String::from).or_else(|| xml::text(body, name));
        let end = chrono::DateTime::parse_from_rfc3339(&field("Expiration")?).ok()?;
        let token = field("SessionToken").or_else(|| field("Token"))?;
        Grant::new(field("AccessKeyId")?, field("SecretAccessKey")?, token, time_until(end.timestamp().max(0) as u64))
    }

    pub(super) fn of_oauth(body: &str) -> Option<Grant> {
        let json: Value = serde_json::from_str(body).ok()?;
        // Azure's managed identities put numbers in quotes.
        let number = |name: &str| json[name].as_u64().or_else(|| json[name].as_str()?.parse().ok());
        // Azure repeats the `expires_in` of a token that it has cached, so the date goes first.
        let lifetime = number("expires_on").map(time_until).or(number("expires_in").map(Duration::from_secs))?;
        Grant::new(String::new(), String::new(), json["access_token"].as_str()?.into(), lifetime)
    }

    fn new(key_id: String, secret_key: String, token: String, lifetime: Duration) -> Option<Grant> {
        let fit_a_header = key_id.bytes().chain(token.bytes()).all(|byte| byte.is_ascii_graphic());
        fit_a_header.then(|| Grant { key_id, secret_key, token, lifetime: lifetime.clamp(LIFETIME_MIN, LIFETIME_MAX) })
    }
}

fn time_until(unix_time: u64) -> Duration {
    Duration::from_secs(unix_time).saturating_sub(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}
