//! Answers that a healthy server does not give, from loopback mocks.

use btrlog_mock::Reply;
use btrlog_store::FailureKind::{Broken, Denied, Transient};

use crate::mock::{self, Mock, assert_fails, ok, refusal};
use crate::*;

const SCHEMES: [&str; 3] = ["s3", "gs", "az"];

#[test]
fn every_refusal_is_explained_after_one_attempt() {
    for scheme in SCHEMES {
        let refusals = [
            (503, "SlowDown", Transient),
            (500, "InternalError", Transient),
            (429, "TooManyRequests", Transient),
            (400, "RequestTimeout", Transient),
            (400, "ClientDisconnect", Transient),
            (503, "ServerBusy", Transient),
            (500, "OperationTimedOut", Transient),
            (408, "", Transient),
            (400, "Throttling", Transient),
            (400, "KMS.ThrottlingException", Transient),
            (400, "XAmzContentSHA256Mismatch", Transient),
            (403, "AccessDenied", Denied),
            (401, "Unauthorized", Denied),
            (400, "ExpiredRequest", Denied),
            (400, "ExpiredToken", Denied),
            (404, "NoSuchBucket", Broken),
            (404, "ContainerNotFound", Broken),
            (404, "", Broken),
            (301, "PermanentRedirect", Broken),
            (501, "NotImplemented", Broken),
            (400, "InvalidArgument", Broken),
            (403, "InvalidObjectState", Broken),
            (407, "", Denied),
        ];
        let requests = |version: &Version| {
            let writes = [create("k", "x"), swap("k", None, "x"), swap("k", Some(version), "x"), delete("k")];
            writes.into_iter().chain([get("k"), load("k"), list("k/", None, 1), folders("k/")])
        };
        let version = loaded(&Mock::script([ok(1, "x")]).open(scheme), "k").1;
        for (status, code, kind) in refusals {
            let server = Mock::start(move |_| refusal(status, code));
            let store = server.open(scheme);
            for (earlier, request) in requests(&version).enumerate() {
                assert_fails(store.execute(request), kind, &format!("HTTP {status} {code}"));
                assert_eq!(server.calls().len(), earlier + 1);
            }
        }
    }
}

#[test]
fn a_409_means_exists_only_once_the_key_is_seen() {
    for scheme in SCHEMES {
        for (request, lost) in [(create("k", "x"), Response::Exists), (swap("k", None, "x"), Response::Conflict)] {
            let busy = refusal(409, "ConditionalRequestConflict");
            let server = Mock::script([busy.clone(), refusal(404, ""), busy, ok(1, "")]);
            let store = server.open(scheme);
            assert_fails(store.execute(request.clone()), Transient, "HTTP 409");
            assert_eq!(store.execute(request), Ok(lost));
            assert_eq!(server.methods(), ["PUT", "HEAD", "PUT", "HEAD"]);
        }
    }
}

#[test]
fn a_409_that_will_not_pass_is_not_retried() {
    for (scheme, code, kind) in [
        ("s3", "ObjectLockedByBucketPolicy", Denied),
        ("az", "BlobImmutableDueToPolicy", Denied),
        ("az", "BlobImmutableDueToLegalHold", Denied),
        ("az", "ContainerBeingDeleted", Broken),
        ("az", "ContainerDisabled", Broken),
    ] {
        let server = Mock::script([ok(1, "x"), refusal(409, code), refusal(409, code)]);
        let store = server.open(scheme);
        assert_fails(store.execute(swap("k", Some(&loaded(&store, "k").1), "y")), kind, code);
        assert_fails(store.execute(delete("k")), kind, code);
    }
}

#[test]
fn a_delete_in_an_azure_batch_is_judged_by_its_own_status() {
    let batch = |status: u16, code: &str| Reply::Http {
        status: 202,
        headers: "Content-Type: multipart/mixed; boundary=b\r\n".into(),
        body: format!("--b\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status} -\r\nx-ms-error-code: {code}\r\n\r\n--b--").into(),
    };
    let server =
        Mock::script([batch(202, ""), batch(404, "BlobNotFound"), batch(503, "ServerBusy"), batch(403, "Denied")]);
    let store = server.open("az");
    assert_eq!([(); 2].map(|()| store.execute(delete("k"))), [Ok(Response::Deleted), Ok(Response::Deleted)]);
    assert_fails(store.execute(delete("k")), Transient, "HTTP 503 ServerBusy");
    assert_fails(store.execute(delete("k")), Denied, "HTTP 403");
}

#[test]
fn a_listing_follows_its_providers_marker_past_empty_and_short_pages() {
    let s3_page: fn(&str, &str) -> String = |keys, token| {
        let rest = "<Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>";
        let keys: String = keys.chars().map(|it| format!("<Contents><Key>wal/p/{it}</Key>{rest}</Contents>")).collect();
        format!("<ListBucketResult>{keys}<NextContinuationToken>{token}</NextContinuationToken></ListBucketResult>")
    };
    let azure_page: fn(&str, &str) -> String = |keys, token| {
        let rest = "<Properties><Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified>\
                    <Content-Length>1</Content-Length><Content-Type>x</Content-Type></Properties>";
        let keys: String = keys.chars().map(|it| format!("<Blob><Name>wal/p/{it}</Name>{rest}</Blob>")).collect();
        format!("<EnumerationResults><Blobs>{keys}</Blobs><NextMarker>{token}</NextMarker></EnumerationResults>")
    };
    for (scheme, page, start, resume) in [
        ("s3", s3_page, "start-after=", "continuation-token="),
        ("gs", s3_page, "start-after=", "continuation-token="),
        ("az", azure_page, "startFrom=", "marker="),
    ] {
        // The starting key itself comes back, as it does from Azure.
        let server =
            Mock::script([("", "t1"), ("ab", "t2"), ("cd", "")].map(|(keys, token)| ok(1, &page(keys, token))));
        assert_eq!(listed(&server.open(scheme), list("p/", Some("p/a"), 9)), ["p/b", "p/c", "p/d"], "{scheme}");
        let calls = server.calls();
        assert!(calls[0].target.contains(start) && calls[2].target.contains(&format!("{resume}t2")), "{calls:?}");
    }
}

#[test]
fn a_swap_sends_its_providers_condition() {
    for (scheme, header, value, missing) in [
        ("s3", "if-match", "\"v7\"", "NoSuchKey"),
        ("gs", "x-goog-if-generation-match", "7", "NoSuchKey"),
        ("az", "if-match", "\"v7\"", "BlobNotFound"),
    ] {
        let server = Mock::script([
            refusal(404, missing),
            ok(7, "x"),
            refusal(409, "ConditionalRequestConflict"),
            refusal(412, "PreconditionFailed"),
            refusal(404, missing),
            ok(8, ""),
            ok(8, "y"),
        ]);
        let store = server.open(scheme);
        assert_eq!(store.execute(load("k")), Ok(Response::Missing));
        let request = swap("k", Some(&loaded(&store, "k").1), "y");
        assert_fails(store.execute(request.clone()), Transient, "HTTP 409");
        assert_eq!(store.execute(request.clone()), Ok(Response::Conflict));
        assert_eq!(store.execute(request.clone()), Ok(Response::Conflict));
        assert_eq!(swapped(&store, request), loaded(&store, "k").1);
        assert_eq!(server.calls()[5].header(header), Some(value));
    }
}

#[test]
fn a_write_that_was_cut_off_is_not_resent_and_the_next_one_looks_first() {
    let server = Mock::script([Reply::HangUp, refusal(404, ""), Reply::HangUp, ok(1, "")]);
    let store = server.open("s3");
    assert_fails(store.execute(create("k", "x")), Transient, "connection closed");
    assert_fails(store.execute(create("k", "x")), Transient, "connection closed");
    assert_eq!(store.execute(create("k", "x")), Ok(Response::Exists));
    assert_eq!(server.methods(), ["PUT", "HEAD", "PUT", "HEAD"]);
}

#[test]
fn a_refused_connection_is_named() {
    // Bound but not listening, so that nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = format!("http://{}", socket.local_addr().unwrap());
    let store = mock::open_at("s3", &endpoint);
    assert_fails(store.execute(get("k")), Transient, &format!(" at {endpoint}; "));
    assert_fails(
        store.execute(get("k")),
        Transient,
        if cfg!(target_os = "linux") { "Connection refused" } else { "reachable" },
    );
}

#[test]
fn keys_are_encoded_once() {
    let server = Mock::script([ok(1, "")]);
    server.open("s3").execute(create("é@=/%~", "x")).unwrap();
    assert_eq!(server.calls()[0].target, "/bucket/wal/%C3%A9%40%3D/%25~");
}

#[test]
fn a_reload_is_a_conditional_get() {
    for scheme in SCHEMES {
        let not_modified = Reply::Http { status: 304, headers: String::new(), body: Bytes::new() };
        let server = Mock::script([ok(7, "x"), not_modified, ok(7, "x"), ok(8, "y"), refusal(404, "NoSuchKey")]);
        let store = server.open(scheme);
        let request = reload("k", &loaded(&store, "k").1);
        assert_eq!(store.execute(request.clone()), Ok(Response::Unchanged));
        assert_eq!(store.execute(request.clone()), Ok(Response::Unchanged), "the server ignored the condition");
        assert!(matches!(store.execute(request.clone()), Ok(Response::Document { body, .. }) if body == "y"));
        assert_eq!(store.execute(request), Ok(Response::Missing));
        let sent: Vec<_> = server.calls().iter().map(|call| call.header("if-none-match") == Some("\"v7\"")).collect();
        assert_eq!(sent, [false, true, true, true, true]);
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let elsewhere = Mock::start(|_| ok(1, ""));
    for status in [302, 303, 307] {
        let headers = format!("Location: {}/\r\n", elsewhere.endpoint());
        let server = Mock::script([Reply::Http { status, headers, body: Bytes::new() }]);
        assert_fails(server.open("s3").execute(create("k", "x")), Broken, &format!("HTTP {status}"));
    }
    assert!(elsewhere.calls().is_empty());
}

#[test]
fn a_write_that_is_accepted_without_a_version_is_not_called_invalid() {
    let server = Mock::script([Reply::Http { status: 200, headers: "ETag: \"v\"\r\n".into(), body: Bytes::new() }]);
    assert_fails(server.open("gs").execute(swap("k", None, "x")), Broken, "names no version");
}

const CHECKSUM: &str = "x-amz-checksum-sha256";

#[test]
fn a_write_to_s3_has_a_checksum_unless_the_server_refuses_it() {
    let unknown = Reply::refusal(400, "InvalidArgument", "Unsupported header 'x-amz-checksum-sha256' received");
    let locked = Reply::refusal(400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required");
    let damaged = Reply::refusal(400, "BadDigest", "The checksum does not match");
    let server = Mock::script([ok(1, ""), unknown, ok(1, ""), ok(1, ""), locked, ok(1, ""), damaged]);
    let store = server.open("s3");
    for _ in 0..4 {
        assert_eq!(store.execute(create("k", "abc")), Ok(Response::Created));
    }
    assert_fails(store.execute(create("k", "abc")), Transient, "BadDigest");
    let (calls, sum) = (server.calls(), Some("ungWv48Bz+pBQUDeXa4iI7ADYaOWF3qctBD/YfIAFa0="));
    let sent: Vec<_> = calls.iter().map(|call| call.header(CHECKSUM)).collect();
    assert_eq!(sent, [sum, sum, None, None, None, sum, sum]);
}

#[test]
fn an_expiry_rule_fails_the_first_use_check_and_stops_no_log() {
    let headers = "ETag: \"v\"\r\nx-amz-expiration: expiry-date=\"Fri, 01 Jan 2100 00:00:00 GMT\", rule-id=\"r\"\r\n";
    let server = Mock::start(|_| Reply::Http { status: 200, headers: headers.into(), body: Bytes::new() });
    let store = server.open("s3");
    let error = store.run(btrlog_proto::admin::CheckStore::new("checks/"), PATIENCE).unwrap_err();
    assert!(error.message.contains("an expiry rule would delete"), "{error}");
    assert_eq!(store.execute(create("logs/check-a@log/1", "x")), Ok(Response::Created));
}

fn page_of(scheme: &str, keys: &[&str], folders: &[&str]) -> Reply {
    let wrap = |names: &[&str], start, end| names.iter().map(|it| format!("{start}{it}{end}")).collect::<String>();
    let page = if scheme == "az" {
        let end = "</Name><Properties><Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified>\
                   <Content-Length>1</Content-Length><Content-Type>x</Content-Type></Properties></Blob>";
        let items = wrap(keys, "<Blob><Name>", end) + &wrap(folders, "<BlobPrefix><Name>", "</Name></BlobPrefix>");
        format!("<EnumerationResults><Blobs>{items}</Blobs></EnumerationResults>")
    } else {
        let end = "</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>";
        let folders = wrap(folders, "<CommonPrefixes><Prefix>", "</Prefix></CommonPrefixes>");
        format!("<ListBucketResult>{}{folders}</ListBucketResult>", wrap(keys, "<Contents><Key>", end))
    };
    ok(1, &page)
}

#[test]
fn keys_that_no_request_could_name_are_left_out_of_listings() {
    let keys =
        ["wal/p/", "wal/p/../x", "wal/p//x", "wal/p/a&amp;b", "wal/p/c&#1;", "wal/p/d\te", "wal/p/f/", "wal/p/g"];
    for scheme in SCHEMES {
        let folders_page = page_of(scheme, &["wal/p/\u{7f}"], &["wal/p/./", "wal/p//", "wal/p/f/", "wal/p/&#x0;/"]);
        let server = Mock::script([page_of(scheme, &keys, &[]), folders_page]);
        let store = server.open(scheme);
        assert_eq!(listed(&store, list("p/", None, 9)), ["p/a&b", "p/g"], "{scheme}");
        assert_eq!(listed(&store, folders("p/")), ["f"], "{scheme}");
    }
}

#[test]
fn a_listing_has_the_spelling_that_was_asked_for() {
    let page = page_of("s3", &["wal/\u{e9}/1", "wal/e\u{301}/2", "wal/e/3"], &["wal/e\u{301}/f/"]);
    let server = Mock::start(move |_| page.clone());
    let store = server.open("s3");
    for prefix in ["\u{e9}/", "e\u{301}/"] {
        assert_eq!(listed(&store, list(prefix, None, 9)), [1, 2].map(|name| format!("{prefix}{name}")));
        assert_eq!(listed(&store, folders(prefix)), ["f"]);
    }
}

#[test]
fn an_answer_that_is_not_a_whole_listing_is_not_taken_for_one() {
    for (body, words) in [
        ("<html><body>Please sign in</body></html>", "is not a listing"),
        ("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", "cuts a listing short"),
    ] {
        let server = Mock::start(move |_| ok(1, body));
        for request in [list("p/", None, 9), folders("p/")] {
            assert_fails(server.open("s3").execute(request), Broken, words);
        }
    }
}
