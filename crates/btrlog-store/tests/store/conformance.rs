//! What every store must do, run on a directory, on mocks and on an S3 server.

use btrlog_store::{FailureKind, Requests};

use crate::*;

macro_rules! suite {
    (anywhere: [$($name:ident),* $(,)?], reopening: [$($reopening:ident),* $(,)?]) => {
        mod directory {
            suite!(@each [$($name,)* $($reopening,)*] crate::temporary());
        }
        mod mock {
            suite!(@each [$($name,)*] crate::mocked(Default::default()));
        }
        mod unordered_mock {
            suite!(@each [$($name,)*] crate::mocked(crate::Quirks { lists_unordered: true, ..Default::default() }));
        }
        mod google_mock {
            suite!(@each [$($name,)*] crate::mocked_as(crate::Dialect::Google, Default::default()));
        }
        mod azure_mock {
            suite!(@each [$($name,)*] crate::mocked_as(crate::Dialect::Azure, Default::default()));
        }
        mod s3 {
            suite!(@ignored [$($name,)* $($reopening,)*]);
        }
    };
    (@each [$($name:ident,)*] $open:expr) => {
        $(#[test]
        fn $name() {
            let (_guard, store) = $open;
            super::$name(store);
        })*
    };
    (@ignored [$($name:ident,)*]) => {
        $(#[test]
        #[ignore = "needs an S3 server; run under .ci/with-minio"]
        fn $name() {
            super::$name(super::open_s3(""));
        })*
    };
}

suite! {
    anywhere: [
        objects_are_created_once,
        large_bodies_arrive_whole,
        a_part_is_read_alone,
        documents_change_only_from_the_current_version,
        a_reload_shows_only_a_change,
        keys_are_kept_verbatim,
        bad_keys_are_refused,
        listing_is_in_byte_order_from_any_point,
        listing_goes_past_one_page,
        racing_writers_have_one_winner,
        requests_are_counted,
        a_purge_takes_documents_too_and_nothing_else,
    ],
    // These take the endpoint from the environment, or need a clock, which the mocks lack.
    reopening: [a_listing_says_when_each_object_was_written, works_inside_a_runtime, works_inside_its_own_callbacks]
}

fn open_s3(bucket_suffix: &str) -> Store {
    let require = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run under .ci/with-minio"));
    let url = require("BTRLOG_TEST_S3");
    require("AWS_ENDPOINT_URL");
    let store = Store::open(&format!("{url}{bucket_suffix}/{:016x}", getrandom::u64().unwrap())).unwrap();
    println!("{store:?}");
    store
}

/// A server may refuse a large write by hanging up, but not twice.
fn at_most_twice(store: &Store, request: Request) -> Outcome {
    store.execute(request.clone()).or_else(|error| {
        assert_eq!(error.kind, FailureKind::Transient, "{error}");
        store.execute(request)
    })
}

fn objects_are_created_once(store: Store) {
    for key in ["top", "a/b/c"] {
        assert_eq!(store.execute(get(key)), Ok(Response::Missing));
        assert_eq!(store.execute(delete(key)), Ok(Response::Deleted));
        assert_eq!(store.execute(create(key, "first")), Ok(Response::Created));
        assert_eq!(store.execute(create(key, "second")), Ok(Response::Exists));
        assert_eq!(store.execute(get(key)), Ok(Response::Object("first".into())));
        assert_eq!(store.execute(get("a/b")), Ok(Response::Missing));
        assert_eq!(store.execute(delete(key)), Ok(Response::Deleted));
        assert_eq!(store.execute(get(key)), Ok(Response::Missing));
    }
    assert_eq!(store.execute(Request::Create { key: "a/empty".into(), body: vec![] }), Ok(Response::Created));
    assert_eq!(store.execute(get("a/empty")), Ok(Response::Object(Bytes::new())));
}

fn a_part_is_read_alone(store: Store) {
    let part = |range| store.execute(Request::GetPart { key: "a/digits".into(), range });
    assert_eq!(part(0..4), Ok(Response::Missing));
    assert_eq!(store.execute(create("a/digits", "0123456789")), Ok(Response::Created));
    for (range, bytes) in [(0..1, "0"), (3..7, "3456"), (0..10, "0123456789"), (8..4096, "89")] {
        assert_eq!(part(range), Ok(Response::Object(bytes.into())));
    }
}

fn large_bodies_arrive_whole(store: Store) {
    // More parts than one vectored write takes, some of them empty.
    let body: Vec<Bytes> = (0..4200).map(|part| vec![part as u8; part % 5 * 2001].into()).collect();
    let whole = Bytes::from(body.concat());
    let request = Request::Create { key: "big".into(), body };
    assert_eq!(store.execute(request.clone()), Ok(Response::Created));
    assert!(store.execute(get("big")) == Ok(Response::Object(whole.clone())));
    assert_eq!(at_most_twice(&store, request), Ok(Response::Exists));

    let first = swapped(&store, swap("m", None, "1"));
    swapped(&store, swap("m", Some(&first), "2"));
    assert_eq!(at_most_twice(&store, swap("m", Some(&first), whole)), Ok(Response::Conflict));
}

fn documents_change_only_from_the_current_version(store: Store) {
    assert_eq!(store.execute(load("log/m")), Ok(Response::Missing));
    let mut versions = vec![swapped(&store, swap("log/m", None, "0"))];
    for round in 1..8 {
        let next = swapped(&store, swap("log/m", versions.last(), round.to_string()));
        for stale in versions.iter().map(Some).chain([None]) {
            assert_eq!(store.execute(swap("log/m", stale, "stale")), Ok(Response::Conflict));
        }
        assert_eq!(loaded(&store, "log/m"), (round.to_string().into(), next.clone()));
        versions.push(next);
    }
    let foreign = store.execute(swap("log/m", Some(&Version("../x".into())), "x"));
    assert_eq!(foreign.unwrap_err().kind, FailureKind::Invalid);
}

fn keys_are_kept_verbatim(store: Store) {
    let long = "é".repeat(125);
    let mut parts = ["a@b=c", "日誌", "a b", " a ", "a+b", "100%", "%2F", "a&<b>", "q?#", "x*[y]~", &long];
    parts.sort_unstable();
    for part in parts {
        let key = format!("k/{part}/{part}");
        assert_eq!(store.execute(create(&key, key.clone())), Ok(Response::Created));
        assert_eq!(store.execute(get(&key)), Ok(Response::Object(key.clone().into())));
        let Ok(Response::Listed(entries)) = store.execute(list(&format!("k/{part}/"), None, 9)) else {
            panic!("{key}")
        };
        assert!(matches!(&entries[..], [it] if it.key == key && it.size == key.len() as u64), "{entries:?}");
        assert!(listed(&store, list(&format!("k/{part}/"), Some(&key), 9)).is_empty());
        let version = swapped(&store, swap(&format!("d/{part}"), None, "x"));
        assert_eq!(loaded(&store, &format!("d/{part}")).1, version);
    }
    assert_eq!(listed(&store, folders("k/")), parts);
}

fn bad_keys_are_refused(store: Store) {
    for key in ["", "/a", "a/", "a//b", "../a", "a/../b", ".tmp/a", "a/.b", "a\0b", "a\nb", &"x".repeat(251)] {
        let prefix = format!("{key}/");
        let writes = [create(key, "x"), delete(key), swap(key, None, "x")];
        for request in writes.into_iter().chain([get(key), load(key), list(&prefix, None, 1), folders(&prefix)]) {
            assert_eq!(store.execute(request).unwrap_err().kind, FailureKind::Invalid, "{key:?}");
        }
    }
    assert_eq!(store.execute(list("a", None, 1)).unwrap_err().kind, FailureKind::Invalid);
}

fn listing_is_in_byte_order_from_any_point(store: Store) {
    let keys = ["p/B", "p/a-1", "p/a.b/x", "p/a/1", "p/a/2/deep", "p/a/3", "p/a0", "p/é"];
    for key in keys.iter().rev().chain(&["o/before", "p0/after"]) {
        assert_eq!(store.execute(create(key, "x")), Ok(Response::Created));
    }
    let between = ["", "a", "p", "p/", "p/a/", "p/a/2/z", "p/c", "p0", "q"];
    for after in keys.iter().chain(&between).map(|after| Some(*after)).chain([None]) {
        for limit in [0, 1, 3, usize::MAX] {
            let expected: Vec<_> = keys.into_iter().filter(|key| Some(*key) > after).take(limit).collect();
            assert_eq!(listed(&store, list("p/", after, limit)), expected, "{limit} after {after:?}");
        }
    }
    swapped(&store, swap("p/only-a-document/m", None, "x"));
    swapped(&store, swap("p/m", None, "x"));
    assert_eq!(listed(&store, folders("p/")), ["a", "a.b", "only-a-document"]);
    assert_eq!(listed(&store, folders("p/a")), ["a", "a.b"]);
    assert!(listed(&store, folders("none/")).is_empty() && listed(&store, list("none/", None, 9)).is_empty());
}

fn listing_goes_past_one_page(store: Store) {
    let keys: Vec<_> = (0..1010).map(|number| format!("p/{number:04}/x")).collect();
    for outcome in together(&store, keys.iter().map(|key| create(key, ""))) {
        assert_eq!(outcome, Ok(Response::Created));
    }
    assert_eq!(listed(&store, list("p/", Some(&keys[1]), 1005)), keys[2..1007]);
    assert_eq!(listed(&store, folders("p/")).len(), keys.len());
}

fn racing_writers_have_one_winner(store: Store) {
    // A transport error leaves the outcome unknown, so the read decides who won.
    let judge = |outcomes: Vec<Outcome>, body: &[u8], round: usize| {
        for (writer, outcome) in outcomes.into_iter().enumerate() {
            match outcome {
                Ok(response) => {
                    let won = !matches!(response, Response::Conflict | Response::Exists);
                    assert_eq!(won, body == format!("{round} {writer}").as_bytes(), "round {round}, writer {writer}");
                }
                Err(error) => {
                    assert!(error.kind == FailureKind::Transient && store.url().starts_with("s3:"), "{error}")
                }
            }
        }
        assert!(body.starts_with(format!("{round} ").as_bytes()), "nobody won round {round}");
    };
    let mut current = None;
    for round in 0..100 {
        let bodies = || (0..16).map(|writer| format!("{round} {writer}"));
        let key = format!("documents/{}", round / 4);
        let expected = current.filter(|_| round % 4 != 0);
        let outcomes = together(&store, bodies().map(|body| swap(&key, expected.as_ref(), body)));
        let (body, version) = loaded(&store, &key);
        judge(outcomes, &body, round);
        current = Some(version);

        let key = format!("objects/{round}/x");
        let outcomes = together(&store, bodies().map(|body| create(&key, body)));
        let Ok(Response::Object(body)) = store.execute(get(&key)) else { panic!("{key} is not there") };
        judge(outcomes, &body, round);
    }
}

fn a_reload_shows_only_a_change(store: Store) {
    let first = swapped(&store, swap("m", None, "1"));
    assert_eq!(store.execute(reload("m", &first)), Ok(Response::Unchanged));
    assert_eq!(store.requests().bytes_down, 0);
    let second = swapped(&store, swap("m", Some(&first), "2"));
    let changed = Ok(Response::Document { body: "2".into(), version: second.clone() });
    assert_eq!(store.execute(reload("m", &first)), changed);
    assert_eq!(store.execute(reload("m", &Version("../x".into()))), changed);
    assert_eq!(store.execute(reload("m", &second)), Ok(Response::Unchanged));
    assert_eq!(store.execute(reload("other", &second)), Ok(Response::Missing));
}

fn requests_are_counted(store: Store) {
    store.execute(create("earlier", "x")).unwrap();
    let before = store.requests();
    let writes = [create("a/x", "12345"), create("a/x", "12"), swap("m", None, "123")];
    let reads = [get("a/x"), get("a/none"), load("m"), load("m"), list("a/", None, 9), folders("a/")];
    for request in writes.into_iter().chain(reads).chain([delete("a/x")]) {
        store.clone().execute(request).unwrap();
    }
    // Azure refuses a create with 409, which takes a read to settle.
    let gets = 4 + u64::from(store.url().starts_with("az:"));
    let expected = Requests { puts: 3, gets, lists: 2, deletes: 1, bytes_up: 10, bytes_down: 11 };
    assert_eq!(store.requests() - before, expected);
}

fn a_purge_takes_documents_too_and_nothing_else(store: Store) {
    for request in [create("p/a/b", "x"), swap("p/m", None, "x"), create("p0", "x"), create("q/a", "x")] {
        store.execute(request).unwrap();
    }
    for prefix in ["", "/", "p", "../", "p/../"] {
        assert_eq!(store.purge(prefix, PATIENCE).unwrap_err().kind, FailureKind::Invalid, "{prefix:?}");
    }
    assert_eq!([store.purge("p/", PATIENCE), store.purge("none/", PATIENCE)], [Ok(()), Ok(())]);
    let is_there =
        [get("p/a/b"), load("p/m"), get("p0"), get("q/a")].map(|it| store.execute(it) != Ok(Response::Missing));
    assert_eq!(is_there, [false, false, true, true]);
}

fn works_inside_a_runtime(store: Store) {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let inner = Store::open(store.url()).unwrap();
        assert_eq!(inner.execute(create("x", "1")), Ok(Response::Created));
        drop(inner);
        let (done, outcome) = tokio::sync::oneshot::channel();
        store.submit(get("x"), |outcome| done.send(outcome).unwrap());
        drop(store);
        assert_eq!(outcome.await, Ok(Ok(Response::Object("1".into()))));
    });
}

fn works_inside_its_own_callbacks(store: Store) {
    let caller = std::thread::current().id();
    let (done, outcomes) = channel();
    // More callbacks than threads, and the last one drops the store.
    for number in 0..100 {
        let (inner, done) = (store.clone(), done.clone());
        store.submit(create(&format!("x{number}"), "1"), move |_| {
            assert_ne!(std::thread::current().id(), caller);
            let outcome = inner.execute(get(&format!("x{number}")));
            drop((Store::open(inner.url()).unwrap(), inner));
            done.send(outcome).unwrap();
        });
    }
    drop((store, done));
    for _ in 0..100 {
        assert_eq!(outcomes.recv_timeout(PATIENCE), Ok(Ok(Response::Object("1".into()))));
    }
    assert!(outcomes.recv().is_err());
}

#[test]
#[ignore = "needs an S3 server; run under .ci/with-minio"]
fn a_missing_bucket_is_broken() {
    let store = open_s3("-absent");
    for request in [get("x"), load("x"), create("x", "1"), delete("x"), list("x/", None, 1), folders("x/")] {
        let error = store.execute(request).unwrap_err();
        assert!(error.kind == FailureKind::Broken && error.message.contains("create the bucket"), "{error}");
    }
}

fn a_listing_says_when_each_object_was_written(store: Store) {
    let before = btrlog_store::clock();
    assert_eq!(store.execute(create("k/a", "x")), Ok(Response::Created));
    let Ok(Response::Listed(entries)) = store.execute(list("k/", None, 9)) else { panic!("no listing") };
    let (written_at, after) = (entries[0].written_at, btrlog_store::clock());
    // A store may count in seconds.
    assert!(before.since(written_at).as_secs() < 2 && written_at <= after, "{before:?}, {written_at:?}, {after:?}");
}
