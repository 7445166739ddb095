//! Which variables count, and which identity they choose.

use btrlog_mock::Latency;
use btrlog_store::FailureKind::{Denied, Invalid};

use crate::mock::{KEYS, Mock, SECRET, assert_fails, ok, try_open_at};
use crate::*;

#[test]
fn opening_sends_nothing_and_needs_credentials() {
    let server = Mock::script([]);
    for (scheme, advice) in
        [("s3", "AWS_ACCESS_KEY_ID"), ("gs", "GOOGLE_APPLICATION_CREDENTIALS"), ("az", "AZURE_STORAGE_ACCOUNT_KEY")]
    {
        let opened = server.try_open(scheme, &[("AWS_SECRET_ACCESS_KEY", "")]);
        assert_fails(opened.map(|_| Response::Missing), Denied, advice);
        assert_eq!(format!("{:?}", server.open(scheme)), format!("Store(\"{scheme}://bucket/wal\")"));
        server.try_open(scheme, &[("BTRLOG_INSTANCE_ROLE", "1")]).unwrap();
    }
    assert!(server.calls().is_empty());
}

#[test]
fn a_line_end_after_a_variable_is_dropped_and_one_within_is_refused() {
    let server = Mock::script([]);
    let open = |id| {
        let variables = [("AWS_ACCESS_KEY_ID", id), ("AWS_SECRET_ACCESS_KEY", "x\r"), ("AWS_REGION", "eu-west-1\r\n")];
        server.try_open("s3", &variables).map(|_| Response::Missing)
    };
    assert_eq!(open("id\r"), Ok(Response::Missing));
    assert_fails(open("i\nd"), Invalid, "AWS_ACCESS_KEY_ID has a line break");
}

#[test]
fn half_an_identity_never_falls_through_to_the_machines() {
    let server = Mock::script([]);
    for (scheme, name, kind, advice) in [
        ("s3", "AWS_ACCESS_KEY_ID", Denied, "without AWS_SECRET_ACCESS_KEY"),
        ("s3", "AWS_SECRET_ACCESS_KEY", Denied, "without AWS_ACCESS_KEY_ID"),
        ("s3", "AWS_SESSION_TOKEN", Denied, "without AWS_ACCESS_KEY_ID"),
        ("s3", "AWS_ROLE_ARN", Denied, "without AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE", Denied, "without AWS_ROLE_ARN"),
        ("s3", "AWS_CONTAINER_AUTHORIZATION_TOKEN", Denied, "without AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        ("s3", "AWS_PROFILE", Denied, "unset AWS_PROFILE"),
        ("s3", "AWS_EC2_METADATA_DISABLED", Denied, "forbids this machine's role"),
        ("gs", "GOOGLE_APPLICATION_CREDENTIALS", Invalid, "cannot use true"),
        ("az", "AZURE_CLIENT_SECRET", Denied, "without AZURE_CLIENT_ID"),
        ("az", "AZURE_FEDERATED_TOKEN_FILE", Denied, "without AZURE_CLIENT_ID"),
        ("az", "AZURE_CLIENT_CERTIFICATE_PATH", Denied, "AZURE_CLIENT_CERTIFICATE_PATH gives no credentials"),
        ("az", "AZURE_STORAGE_CONNECTION_STRING", Denied, "AZURE_STORAGE_CONNECTION_STRING gives no credentials"),
        ("az", "AZURE_CREDENTIAL_TYPE", Denied, "AZURE_CREDENTIAL_TYPE gives no credentials"),
    ] {
        let opened = server.try_open(scheme, &[("BTRLOG_INSTANCE_ROLE", "1"), (name, "true")]);
        assert_fails(opened.map(|_| Response::Missing), kind, advice);
    }
    assert!(server.calls().is_empty());
}

#[test]
fn the_variables_of_the_providers_own_tools_count() {
    let (server, wrong) = (Mock::start(|_| ok(1, "")), Mock::script([]));
    let endpoint = server.endpoint();
    let with_key = format!("AccountName=shop;AccountKey={SECRET};BlobEndpoint={endpoint}/shop;");
    let with_signature = format!("BlobEndpoint={endpoint};SharedAccessSignature=sv=1&sig=abc");
    let (no_name, no_endpoint) = (("AZURE_STORAGE_ACCOUNT_NAME", ""), ("AZURE_STORAGE_ENDPOINT", ""));
    let account = [("AZURE_STORAGE_ACCOUNT", "shop"), ("AZURE_STORAGE_KEY", SECRET)];
    let cases: [(_, &[_], _); 5] = [
        ("s3", &[KEYS[0], KEYS[1], ("AWS_ENDPOINT_URL_S3", &endpoint), ("AWS_DEFAULT_REGION", "mars")], "/mars/s3/"),
        ("gs", &[KEYS[2], ("GOOGLE_BASE_URL", ""), ("STORAGE_EMULATOR_HOST", &endpoint["http://".len()..])], "Bearer"),
        ("az", &[no_name, ("AZURE_STORAGE_ENDPOINT", &endpoint), account[0], account[1]], "SharedKey shop:"),
        ("az", &[no_name, no_endpoint, ("AZURE_STORAGE_CONNECTION_STRING", &with_key)], "/shop/bucket/wal/k SharedKey"),
        ("az", &[no_name, no_endpoint, ("AZURE_STORAGE_CONNECTION_STRING", &with_signature)], "sig=abc"),
    ];
    for (scheme, variables, sign) in cases {
        assert_eq!(wrong.try_open(scheme, variables).unwrap().execute(create("k", "x")), Ok(Response::Created));
        let call = server.calls().pop().unwrap();
        assert!(format!("{} {}", call.target, call.header("authorization").unwrap_or("")).contains(sign), "{call:?}");
    }
    assert!(wrong.calls().is_empty());
}

#[test]
fn a_directory_bucket_at_a_custom_endpoint_needs_no_session_and_no_starting_key() {
    let server = Mock::start(|_| ok(1, "<ListBucketResult></ListBucketResult>"));
    // The switch comes with a name that has no zone, for which no session could be asked of AWS.
    let switched = server.try_open("s3", &[KEYS[0], KEYS[1], ("AWS_S3_EXPRESS", "true")]).unwrap();
    assert_eq!(listed(&switched, list("p/", Some("p/a"), 9)), [""; 0]);
    let calls = server.calls();
    assert!(calls.len() == 1 && !calls[0].target.contains("start-after"), "{calls:?}");

    let mock = MockStore::start(Latency::None);
    let is_ordered = |switch| {
        let variables = [KEYS[0], KEYS[1], ("AWS_S3_EXPRESS", switch)];
        try_open_at("s3://bucket--usw2-az1--x-s3", &mock.endpoint(), &variables).unwrap().lists_in_order()
    };
    assert_eq!(["", "true", "false"].map(is_ordered), [false, false, true]);
}

#[test]
fn googles_file_must_be_of_a_known_type() {
    let (server, file) = (Mock::script([ok(1, "")]), tempfile::NamedTempFile::new().unwrap());
    let write_with = |json: &str| {
        std::fs::write(&file, json).unwrap();
        let path = ("GOOGLE_APPLICATION_CREDENTIALS", file.path().to_str().unwrap());
        server.try_open("gs", &[path, ("BTRLOG_INSTANCE_ROLE", "1")])?.execute(create("k", "x"))
    };
    assert_fails(write_with(r#"{"type":"external_account"}"#), Invalid, "\"external_account\" is not supported");
    assert_fails(write_with(SECRET), Invalid, "it is not JSON");
    // The last field spares it a real key.
    let key =
        r#"{"type":"service_account","private_key":"","private_key_id":"","client_email":"","disable_oauth":true}"#;
    assert_eq!(write_with(key), Ok(Response::Created));
    assert_eq!(server.methods(), ["PUT"]);
}
