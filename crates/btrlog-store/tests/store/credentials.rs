//! The credential services of all three clouds, acted out on loopback.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use btrlog_mock::{Call, Reply};
use btrlog_store::FailureKind::{self, Denied, Transient};

use crate::mock::{Mock, SECRET, answer, assert_fails, ok, refusal};
use crate::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    WebIdentity,
    PodIdentity,
    ContainerToken,
    Ec2,
    GoogleLogin,
    Gce,
    ClientSecret,
    FederatedToken,
    AzureMachine,
    AzureApp,
}
use Way::*;

const WAYS: [Way; 10] = [
    WebIdentity,
    PodIdentity,
    ContainerToken,
    Ec2,
    GoogleLogin,
    Gce,
    ClientSecret,
    FederatedToken,
    AzureMachine,
    AzureApp,
];
/// In seconds. It has a refresh come after one, while the credentials are good for five more minutes.
const DUE: u64 = 301;
const HOUR: u64 = 3600;

#[derive(Default)]
struct Plan {
    /// The next answers.
    faults: VecDeque<Reply>,
    is_down: bool,
    granted: usize,
}

/// The nth credentials have the token `token-n`.
struct Rig {
    store: Store,
    bucket: Mock,
    service: Mock,
    plan: Arc<Mutex<Plan>>,
    files: tempfile::TempDir,
}

impl Rig {
    fn start(way: Way, lifetime: u64) -> Rig {
        Rig::with_bucket(way, lifetime, |_| ok(1, ""))
    }

    fn with_bucket(way: Way, lifetime: u64, bucket: impl FnMut(&Call) -> Reply + Send + 'static) -> Rig {
        let (plan, files) = (Arc::<Mutex<Plan>>::default(), tempfile::tempdir().unwrap());
        let shared = Arc::clone(&plan);
        let service = Mock::start(move |call| {
            let mut plan = shared.lock().unwrap();
            match &*call.target {
                _ if plan.is_down => answer(503, "closed for repairs"),
                _ if !plan.faults.is_empty() => plan.faults.pop_front().unwrap(),
                "/latest/api/token" => answer(200, "session"),
                "/latest/meta-data/iam/security-credentials/" => answer(200, "role\n"),
                _ => {
                    plan.granted += 1;
                    answer(200, &grant(way, &format!("token-{}", plan.granted), lifetime))
                }
            }
        });
        let (url, folder) = (&*service.endpoint(), files.path().to_str().unwrap());
        let token = &*format!("{folder}/token");
        std::fs::write(token, format!("{SECRET}\n")).unwrap();
        let login = format!(
            r#"{{"type":"authorized_user","client_id":"c","client_secret":"s",
                "refresh_token":"{SECRET}","token_uri":"{url}"}}"#
        );
        std::fs::write(format!("{folder}/application_default_credentials.json"), login).unwrap();
        let (machine, agent) = (("BTRLOG_INSTANCE_ROLE", "1"), ("AWS_CONTAINER_CREDENTIALS_FULL_URI", url));
        let (client, tenant, entra) =
            (("AZURE_CLIENT_ID", "c"), ("AZURE_TENANT_ID", "t"), ("AZURE_AUTHORITY_HOST", url));
        let (scheme, variables): (_, &[_]) = match way {
            WebIdentity => {
                ("s3", &[("AWS_ENDPOINT_URL_STS", url), ("AWS_WEB_IDENTITY_TOKEN_FILE", token), ("AWS_ROLE_ARN", "r")])
            }
            PodIdentity => ("s3", &[agent, ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token)]),
            ContainerToken => ("s3", &[machine, agent, ("AWS_CONTAINER_AUTHORIZATION_TOKEN", SECRET)]),
            Ec2 => ("s3", &[machine, ("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)]),
            GoogleLogin => ("gs", &[machine, ("CLOUDSDK_CONFIG", folder)]),
            Gce => ("gs", &[machine, ("GCE_METADATA_HOST", &url["http://".len()..])]),
            ClientSecret => ("az", &[client, tenant, entra, ("AZURE_CLIENT_SECRET", SECRET)]),
            FederatedToken => ("az", &[client, tenant, entra, ("AZURE_FEDERATED_TOKEN_FILE", token)]),
            AzureMachine => ("az", &[machine, client, ("AZURE_POD_IDENTITY_AUTHORITY_HOST", url)]),
            AzureApp => ("az", &[("IDENTITY_ENDPOINT", url), ("IDENTITY_HEADER", SECRET)]),
        };
        let bucket = Mock::start(bucket);
        Rig { store: bucket.try_open(scheme, variables).unwrap(), bucket, service, plan, files }
    }

    fn write(&self) -> Outcome {
        self.store.execute(create("k", "x"))
    }

    /// The token with which a write succeeds.
    #[track_caller]
    fn token(&self) -> String {
        assert_eq!(self.write(), Ok(Response::Created));
        token_of(&self.bucket.calls().pop().unwrap()).into()
    }

    #[track_caller]
    fn assert_meets(&self, fault: Reply, kind: FailureKind, words: &str) {
        self.plan.lock().unwrap().faults.push_back(fault);
        let outcome = self.write();
        assert_fails(outcome.clone(), kind, &format!("cannot get credentials from {}: ", self.service.endpoint()));
        assert_fails(outcome, kind, words);
    }
}

fn token_of(call: &Call) -> &str {
    call.header("x-amz-security-token").or(call.header("authorization")).unwrap().trim_start_matches("Bearer ")
}

fn grant(way: Way, token: &str, lifetime: u64) -> String {
    // Rounded up, so that they last no less.
    let end = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + lifetime + 1;
    let date = chrono::DateTime::from_timestamp(end as i64, 0).unwrap().to_rfc3339();
    match way {
        WebIdentity => format!(
            "<Response><Credentials><SessionToken>{token}</SessionToken><AccessKeyId>id</AccessKeyId>\
             <SecretAccessKey>key</SecretAccessKey><Expiration>{date}</Expiration></Credentials></Response>"
        ),
        PodIdentity | ContainerToken | Ec2 => {
            format!(r#"{{"AccessKeyId":"id","SecretAccessKey":"key","Token":"{token}","Expiration":"{date}"}}"#)
        }
        AzureMachine | AzureApp => format!(r#"{{"access_token":"{token}","expires_in":"86400","expires_on":"{end}"}}"#),
        _ => format!(r#"{{"access_token":"{token}","expires_in":{lifetime}}}"#),
    }
}

#[track_caller]
fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn each_service_is_asked_in_its_own_way_and_once_for_all_requests() {
    for way in WAYS {
        let rig = Rig::start(way, HOUR);
        assert!(together(&rig.store, (0..16).map(|_| create("k", "x"))).iter().all(Result::is_ok), "{way:?}");
        assert!(rig.bucket.calls().iter().all(|call| token_of(call) == "token-1"), "{way:?}");
        let calls = rig.service.calls();
        assert_eq!(calls.len(), if way == Ec2 { 3 } else { 1 }, "{way:?}");
        let (line, header, body) = match way {
            WebIdentity => ("POST /", None, "RoleArn=r&RoleSessionName=WebIdentitySession&WebIdentityToken="),
            PodIdentity | ContainerToken => ("GET /", Some(("authorization", SECRET)), ""),
            Ec2 => (
                "GET /latest/meta-data/iam/security-credentials/role",
                Some(("x-aws-ec2-metadata-token", "session")),
                "",
            ),
            GoogleLogin => ("POST /", None, "grant_type=refresh_token&client_id=c&client_secret=s&refresh_token="),
            Gce => (
                "GET /computeMetadata/v1/instance/service-accounts/default/token",
                Some(("metadata-flavor", "Google")),
                "",
            ),
            ClientSecret => ("POST /t/oauth2/v2.0/token", None, "storage.azure.com%2F.default&client_secret="),
            FederatedToken => ("POST /t/oauth2/v2.0/token", None, "jwt-bearer&client_assertion="),
            AzureMachine => ("resource=https%3A%2F%2Fstorage.azure.com&client_id=c", Some(("metadata", "true")), ""),
            AzureApp => ("resource=https%3A%2F%2Fstorage.azure.com", Some(("x-identity-header", SECRET)), ""),
        };
        let call = calls.last().unwrap();
        assert!(format!("{} {}", call.method, call.target).ends_with(line), "{call:?}");
        assert!(header.is_none_or(|(name, value)| call.header(name) == Some(value)), "{call:?}");
        assert!(body.is_empty() || call.body.ends_with(format!("{body}{SECRET}").as_bytes()), "{call:?}");
    }
}

#[test]
fn what_the_sdks_retry_is_transient_and_names_the_service() {
    let oauth = |code| answer(400, &format!(r#"{{"error":"{code}"}}"#));
    let everywhere = [(answer(429, ""), "HTTP 429"), (answer(500, ""), "HTTP 500"), (Reply::HangUp, "closed")];
    let mut cases: Vec<_> =
        WAYS.iter().flat_map(|&way| everywhere.clone().map(|(it, words)| (way, it, words))).collect();
    cases.extend([
        (WebIdentity, refusal(400, "Throttling"), "Throttling"),
        (WebIdentity, refusal(400, "IDPCommunicationError"), "IDPCommunicationError"),
        (Ec2, answer(401, ""), "HTTP 401"),
        (PodIdentity, answer(200, "{"), "holds none"),
        (GoogleLogin, oauth("internal_failure"), "internal_failure"),
        (ClientSecret, oauth("temporarily_unavailable"), "temporarily_unavailable"),
        (AzureMachine, answer(404, ""), "HTTP 404"),
        (AzureMachine, answer(410, ""), "HTTP 410"),
    ]);
    for (way, fault, words) in cases {
        let rig = Rig::start(way, HOUR);
        rig.assert_meets(fault, Transient, words);
        assert_eq!(rig.token(), "token-1", "{way:?}");
    }
}

#[test]
fn a_refusal_is_a_denial_that_says_why_and_hides_the_secret() {
    let description = format!(r#"{{"error":"invalid_grant","error_description":"AADSTS7: no\r\ntrust in {SECRET}"}}"#);
    for (way, fault, words) in [
        (WebIdentity, refusal(403, "AccessDenied"), "AccessDenied (not with [hidden])"),
        (WebIdentity, refusal(400, "ValidationError"), "ValidationError"),
        (PodIdentity, answer(400, "Service account token cannot be empty\n"), "token cannot be empty"),
        (
            ContainerToken,
            answer(400, r#"{"code":"InvalidIdInRequest","message":"unknown"}"#),
            "InvalidIdInRequest (unknown)",
        ),
        (Ec2, Reply::refusal(404, "NoSuchKey", ""), "HTTP 404"),
        (GoogleLogin, answer(400, &description), "invalid_grant"),
        (FederatedToken, answer(400, &description), "AADSTS7: no trust in [hidden]"),
    ] {
        let rig = Rig::start(way, HOUR);
        rig.assert_meets(fault, Denied, words);
        assert!(rig.bucket.calls().is_empty(), "it fell through to another identity");
    }
}

#[test]
fn a_doubtful_refusal_is_believed_in_the_end() {
    let rig = Rig::start(WebIdentity, HOUR);
    for kind in [Transient, Transient, Transient, Denied] {
        rig.assert_meets(refusal(400, "InvalidIdentityToken"), kind, "InvalidIdentityToken");
    }
    std::fs::remove_file(rig.files.path().join("token")).unwrap();
    assert_fails(rig.write(), Denied, "cannot read the token in");
}

#[test]
fn a_silent_service_times_out_by_name() {
    let (bucket, service) = (Mock::script([]), Mock::script([Reply::Silence]));
    let variables = [("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*service.endpoint()), ("BTRLOG_REQUEST_TIMEOUT", "0.1")];
    let outcome = bucket.try_open("s3", &variables).unwrap().execute(get("k"));
    assert_fails(outcome, Transient, &format!("from {}: no answer in 0.2 s", service.endpoint()));
}

#[test]
fn credentials_are_replaced_in_the_background_and_outlast_an_outage() {
    std::thread::scope(|scope| {
        for way in WAYS {
            scope.spawn(move || {
                let rig = Rig::start(way, DUE);
                rig.token();
                let (held, asked) = {
                    let mut plan = rig.plan.lock().unwrap();
                    plan.is_down = true;
                    (plan.granted, rig.service.calls().len())
                };
                eventually("two refreshes have failed", || rig.service.calls().len() >= asked + 2);
                assert_eq!(rig.token(), format!("token-{held}"));

                std::fs::write(rig.files.path().join("token"), "rotated").unwrap();
                rig.plan.lock().unwrap().is_down = false;
                eventually("two refreshes have succeeded", || rig.plan.lock().unwrap().granted >= held + 2);
                assert_ne!(rig.token(), format!("token-{held}"));
                let is_rotated = format!("{:?}", rig.service.calls().last()).contains("rotated");
                assert_eq!(is_rotated, matches!(way, WebIdentity | PodIdentity | FederatedToken));
            });
        }
    });
}

#[test]
fn credentials_that_have_run_out_are_not_sent() {
    let rig = Rig::start(ClientSecret, 0);
    rig.token();
    rig.plan.lock().unwrap().is_down = true;
    eventually("they have run out", || rig.write().is_err());
    assert_fails(rig.write(), Transient, "HTTP 503 (closed for repairs)");
    rig.plan.lock().unwrap().is_down = false;
    assert_ne!(rig.token(), "token-1");
}

#[test]
fn credentials_that_the_store_rejects_are_replaced_once() {
    for (way, status, code) in
        [(Ec2, 400, "ExpiredToken"), (Gce, 401, ""), (AzureApp, 401, "InvalidAuthenticationInfo")]
    {
        let rejection = move |call: &Call| Reply::refusal(status, code, token_of(call));
        let picky = move |call: &Call| if token_of(call) == "token-1" { rejection(call) } else { ok(1, "") };
        let rig = Rig::with_bucket(way, HOUR, picky);
        assert_fails(rig.write(), Transient, "([hidden])");
        assert_eq!(rig.token(), "token-2");

        let rig = Rig::with_bucket(way, HOUR, rejection);
        [Transient, Denied, Denied].into_iter().for_each(|kind| assert_fails(rig.write(), kind, code));
        assert_eq!(rig.plan.lock().unwrap().granted, 2);
    }
}
