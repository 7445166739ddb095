//! The variables of Azure Blob Storage.

use object_store::azure::{AzureConfigKey as Key, AzureCredential, MicrosoftAzureBuilder};

use super::{Connection, configure, incomplete, no_retries, require_instance_role};
use crate::cloud::credentials::{CredentialCache, Flow, Secret, Source};
use crate::cloud::dialer::{Dialer, Route};
use crate::cloud::errors::Redactor;
use crate::cloud::transport::Transport;
use crate::variables::{Variables, is_true};
use crate::{Failure, FailureKind, failure};

const ALLOW_HTTP: &str = "AZURE_ALLOW_HTTP";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";

enum Identity {
    /// `object_store` has all that it needs, and calls it this.
    Given(&'static str),
    Fetched(Flow, String, Route),
}

pub(super) fn connect(container: &str, variables: &Variables) -> Result<Connection, Failure> {
    let builder = configure(MicrosoftAzureBuilder::new(), variables, "AZURE_", MicrosoftAzureBuilder::with_config);
    let mut redactor = Redactor::new(variables, "AZURE_");
    let mut cache = None;
    let mut builder = with_cli_variables(builder, variables, &mut redactor)?;
    let endpoint = if is_on(&builder, Key::UseEmulator) {
        Some(variables.get("AZURITE_BLOB_STORAGE_URL").unwrap_or("http://127.0.0.1:10000").into())
    } else {
        match identity(&builder, variables)? {
            Identity::Given(kind) => builder = builder.with_credential_type(kind),
            Identity::Fetched(flow, url, route) => {
                let source = Source::new(flow, &url, Dialer::new(route, variables, None)?, redactor.clone())?;
                let cache = cache.insert(CredentialCache::new(source));
                builder = builder.with_credentials(cache.provider(|it| AzureCredential::BearerToken(it.token.clone())));
            }
        }
        builder.get_config_value(&Key::Endpoint)
    };
    let route = Route::to(endpoint.as_deref(), variables, ALLOW_HTTP)?;
    let transport = Transport::new(Dialer::new(route, variables, None)?)?;
    let builder = builder.with_container_name(container).with_retry(no_retries());
    Connection::new(builder.with_http_connector(transport.clone()).build(), transport, cache, redactor)
}

/// Those of `az` count only without `AZURE_STORAGE_ACCOUNT_NAME`, beside which they may be meant for another account.
fn with_cli_variables(
    builder: MicrosoftAzureBuilder,
    variables: &Variables,
    redactor: &mut Redactor,
) -> Result<MicrosoftAzureBuilder, Failure> {
    if builder.get_config_value(&Key::AccountName).is_some() {
        return Ok(builder);
    }
    let owned = |value: Option<&str>| value.map(String::from);
    let settings = match variables.get(CONNECTION_STRING) {
        None => vec![
            (Key::AccountName, owned(variables.get("AZURE_STORAGE_ACCOUNT"))),
            (Key::AccessKey, owned(variables.get("AZURE_STORAGE_KEY"))),
        ],
        Some(text) => {
            let pairs = || text.split(';').filter_map(|pair| pair.trim().split_once('='));
            let field = |name: &str| pairs().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
            let key = field("AccountKey");
            let signature = field("SharedAccessSignature");
            let endpoint = field("BlobEndpoint");
            key.into_iter().chain(signature).for_each(|secret| redactor.hide(secret));
            let emulator = field("UseDevelopmentStorage");
            // A signature needs no account's name, but `object_store` does.
            let account = field("AccountName").or(endpoint.and(signature).map(|_| "unnamed"));
            if account.or(emulator).is_none() {
                let message = format!("{CONNECTION_STRING} has no AccountName; copy it again, whole");
                return Err(failure(FailureKind::Invalid, message));
            }
            let scheme = field("DefaultEndpointsProtocol").unwrap_or("https");
            let usual = account.zip(field("EndpointSuffix")).map(|(name, end)| format!("{scheme}://{name}.blob.{end}"));
            vec![
                (Key::AccountName, owned(account)),
                (Key::AccessKey, owned(key)),
                (Key::SasKey, owned(signature)),
                (Key::Endpoint, owned(endpoint).or(usual)),
                (Key::UseEmulator, owned(emulator)),
            ]
        }
    };
    Ok(settings.into_iter().fold(builder, |builder, (key, value)| {
        let is_set = key != Key::UseEmulator && builder.get_config_value(&key).is_some();
        value.filter(|_| !is_set).into_iter().fold(builder, |builder, value| builder.with_config(key, value))
    }))
}

fn is_on(builder: &MicrosoftAzureBuilder, key: Key) -> bool {
    builder.get_config_value(&key).is_some_and(|switch| is_true(&switch))
}

fn identity(builder: &MicrosoftAzureBuilder, variables: &Variables) -> Result<Identity, Failure> {
    let value = |key| builder.get_config_value(&key);
    let chosen = value(Key::CredentialType).filter(|kind| kind != "auto");
    let allows = |kind| chosen.as_deref().is_none_or(|chosen| chosen == kind);
    let given = |kind, key| (allows(kind) && value(key).is_some()).then_some(Identity::Given(kind));
    if let Some(identity) = given("bearer_token", Key::Token).or_else(|| given("access_key", Key::AccessKey)) {
        return Ok(identity);
    }
    let file = value(Key::FederatedTokenFile).filter(|_| allows("workload_identity")).map(Secret::File);
    let proof = file.or(value(Key::ClientSecret).filter(|_| allows("client_secret")).map(Secret::Text));
    let mut half = None;
    match (proof, value(Key::ClientId), value(Key::AuthorityId)) {
        (Some(proof), Some(client), Some(tenant)) => {
            let host = value(Key::AuthorityHost).unwrap_or("https://login.microsoftonline.com".into());
            let url = format!("{}/{tenant}/oauth2/v2.0/token", host.trim_end_matches('/'));
            return Ok(Identity::Fetched(
                application(client, proof),
                url,
                Route::to(Some(&host), variables, ALLOW_HTTP)?,
            ));
        }
        (Some(proof), client, _) => {
            let present =
                if matches!(proof, Secret::File(_)) { "AZURE_FEDERATED_TOKEN_FILE" } else { "AZURE_CLIENT_SECRET" };
            half = Some(incomplete(present, if client.is_some() { "AZURE_TENANT_ID" } else { "AZURE_CLIENT_ID" }));
        }
        (None, ..) => {}
    }
    if let Some(identity) = given("sas_token", Key::SasKey) {
        return Ok(identity);
    }
    if allows("azure_cli") && (chosen.is_some() || is_on(builder, Key::UseAzureCli)) {
        return Ok(Identity::Given("azure_cli"));
    }
    if let Some(half) = half {
        return Err(half);
    }
    let unused = ["AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_USERNAME", "AZURE_STORAGE_KEY", CONNECTION_STRING];
    let unused = unused.into_iter().find(|name| chosen.is_none() && variables.get(name).is_some());
    if let Some(name) = unused.or((!allows("managed_identity")).then_some("AZURE_CREDENTIAL_TYPE")) {
        let advice = "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_CLIENT_SECRET, or unset it";
        return Err(failure(FailureKind::Denied, format!("{name} gives no credentials that can be used; {advice}")));
    }
    managed_identity(builder, variables)
}

fn application(client: String, proof: Secret) -> Flow {
    let mut form = vec![
        ("grant_type", "client_credentials".into()),
        ("client_id", client),
        ("scope", "https://storage.azure.com/.default".into()),
    ];
    if matches!(proof, Secret::Text(_)) {
        return Flow::OAuth { form, proof: ("client_secret", proof) };
    }
    form.push(("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into()));
    Flow::OAuth { form, proof: ("client_assertion", proof) }
}

fn managed_identity(builder: &MicrosoftAzureBuilder, variables: &Variables) -> Result<Identity, Failure> {
    let value = |key| builder.get_config_value(&key);
    let endpoint = variables.get("IDENTITY_ENDPOINT");
    // With both, the identity is the app's own and not the machine's.
    let header = endpoint.and(variables.get("IDENTITY_HEADER")).map(|header| Secret::Text(header.into()));
    if header.is_none() {
        require_instance_role(variables, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY")?;
    }
    let endpoint = endpoint.map(String::from).or_else(|| value(Key::MsiEndpoint)).unwrap_or_else(|| {
        let host = variables.get("AZURE_POD_IDENTITY_AUTHORITY_HOST").unwrap_or("http://169.254.169.254");
        format!("{}/metadata/identity/oauth2/token", host.trim_end_matches('/'))
    });
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    query.append_pair("api-version", "2019-08-01").append_pair("resource", "https://storage.azure.com");
    // An app's service has other names for two of them, and would answer with the default identity.
    let names = if header.is_some() { ["mi_res_id", "principal_id"] } else { ["msi_res_id", "object_id"] };
    let choices = [(names[0], Key::MsiResourceId), (names[1], Key::ObjectId), ("client_id", Key::ClientId)];
    query.extend_pairs(choices.into_iter().find_map(|(name, key)| Some((name, value(key)?))));
    let url = format!("{endpoint}{}{}", if endpoint.contains('?') { '&' } else { '?' }, query.finish());
    Ok(Identity::Fetched(Flow::ManagedIdentity { header }, url, Route::to_metadata(&endpoint)?))
}
