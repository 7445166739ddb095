//! The behaviour that providers document, and some that they should not have, from a mock that keeps objects.

use std::sync::Barrier;
use std::time::Duration;

use btrlog_mock::{Burst, Mishap, Reply, Server};
use btrlog_proto::ErrorKind;
use btrlog_proto::admin::CheckStore;
use btrlog_store::FailureKind;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::*;

fn check(store: &Store) -> btrlog_proto::Result<()> {
    store.run(CheckStore::new("logs/a@log/"), PATIENCE)
}

#[test]
fn the_first_use_check_passes_and_leaves_nothing() {
    let (mock, store) = mocked(Quirks::default());
    assert_eq!(check(&store), Ok(()));
    let sent = mock.statistics();
    assert_eq!((sent.puts, sent.gets, sent.deletes, mock.keys().len()), (5, 3, 2, 0));
}

#[test]
fn the_first_use_check_names_what_is_missing() {
    for (quirks, feature) in [
        (Quirks { ignores_if_none_match: true, ..Quirks::default() }, "lacks create-only writes (If-None-Match)"),
        (Quirks { ignores_if_match: true, ..Quirks::default() }, "lacks compare-and-swap (If-Match)"),
        (Quirks { reads_stale: true, ..Quirks::default() }, "lacks read-after-write"),
    ] {
        // No unanswered write may hide the flaw. Stale reads cannot settle one, and get another feature blamed.
        let kinds = [Mishap::AnswerLost, Mishap::LandsLate(Duration::from_secs(60))];
        let mishaps = (2..=5).flat_map(|period| kinds.map(|kind| Some((period, kind))));
        for mishap in mishaps.filter(|_| !quirks.reads_stale).chain([None]) {
            let (mock, store) = mocked(Quirks { mishap, ..quirks });
            let error = check(&store).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Invalid, "{error}");
            assert!(error.message.contains(feature) && error.message.contains("btrlog store check"), "{error}");
            assert_eq!(mock.keys(), [""; 0]);
        }
    }
}

#[test]
fn the_first_use_check_settles_each_ambiguous_write() {
    let delay = Duration::from_millis(5);
    for mishap in [Mishap::AnswerLost, Mishap::AnswerLate(delay), Mishap::LandsLate(delay)] {
        for period in 1..=5 {
            let (mock, store) = mocked(Quirks { mishap: Some((period, mishap)), ..Quirks::default() });
            assert_eq!(check(&store), Ok(()), "{mishap:?} every {period}");
            assert!(mock.statistics().mishaps > 0);
        }
    }
}

#[test]
fn the_first_use_check_outlasts_throttling() {
    for quirks in [
        Quirks { write_interval: Some(Duration::from_secs(1)), ..Quirks::default() },
        Quirks { burst: Some(Burst { period: 5, length: 3 }), ..Quirks::default() },
    ] {
        let (mock, store) = mocked(quirks);
        assert_eq!(check(&store), Ok(()));
        assert!(mock.statistics().put_off > 0);
    }
}

#[test]
fn the_first_use_check_needs_no_right_to_delete() {
    let (mock, store) = mocked(Quirks { denies_deletes: true, ..Quirks::default() });
    assert_eq!(check(&store), Ok(()));
    assert!(mock.keys().iter().all(|key| key.starts_with("bucket/wal/logs/a@log/check-")));
    mock.set(Quirks { denies_access: true, ..Quirks::default() });
    assert_eq!(check(&store).unwrap_err().kind, ErrorKind::Unauthorized);
}

#[test]
fn a_409_never_makes_a_second_winner() {
    let (mock, store) = mocked(Quirks { conflicts: true, ..Quirks::default() });
    for round in 0..1000 {
        let key = round.to_string();
        let outcomes = together(&store, (0..16).map(|writer| create(&key, format!("{writer}"))));
        let winners: Vec<_> = (0..16).filter(|&writer| outcomes[writer] == Ok(Response::Created)).collect();
        assert_eq!(winners.len(), 1);
        assert_eq!(store.execute(get(&key)), Ok(Response::Object(winners[0].to_string().into())));
        assert!(outcomes.iter().filter_map(|it| it.as_ref().err()).all(|error| error.kind == FailureKind::Transient));
        if mock.statistics().put_off >= 30 {
            return;
        }
    }
    panic!("the writes hardly ever overlapped");
}

#[test]
fn listings_survive_short_empty_and_unordered_pages() {
    let keys: Vec<_> = (0..60).map(|number| format!("p/{number:02}/x")).collect();
    for (lists_unordered, page_size_max) in [(false, Some(1)), (false, Some(7)), (true, None), (true, Some(1))] {
        let (_mock, store) = mocked(Quirks { lists_unordered, page_size_max, ..Quirks::default() });
        assert!(together(&store, keys.iter().map(|key| create(key, ""))).iter().all(Result::is_ok));
        // The smallest limit first, before the store has shown what it is like.
        assert_eq!(listed(&store, list("p/", None, 1)), keys[..1]);
        assert_eq!(listed(&store, list("p/", Some(&keys[20]), 30)), keys[21..51]);
        assert_eq!(listed(&store, list("p/", Some(&keys[57]), 30)), keys[58..]);
        assert_eq!(listed(&store, folders("p/")).len(), keys.len());
        assert_eq!(store.lists_in_order(), !lists_unordered);
    }
}

#[test]
fn a_purge_outlasts_throttling_but_not_a_store_that_keeps_its_keys() {
    let (mock, store) = mocked(Quirks::default());
    assert!(together(&store, (0..1100).map(|number| create(&format!("p/{number}"), ""))).iter().all(Result::is_ok));
    mock.set(Quirks { burst: Some(Burst { period: 10, length: 3 }), ..Quirks::default() });
    assert_eq!((store.purge("p/", PATIENCE), mock.keys().len()), (Ok(()), 0));

    mock.set(Quirks { ignores_deletes: true, ..Quirks::default() });
    store.execute(create("p/x", "")).unwrap();
    assert!(store.purge("p/", Duration::from_millis(300)).unwrap_err().message.contains("is not empty"));
}

/// The server answers only once all of them have arrived.
#[test]
fn the_commits_of_64_shards_are_in_flight_at_once_and_keep_their_connections() {
    const SHARDS: usize = 64;
    const PUTS_IN_FLIGHT: usize = 16;
    const WAVES: usize = 4;
    let large = Bytes::from(vec![0; 1 << 20]);
    let others = [swap("k", None, "x"), get("k"), create("k", large)];
    let of_a_shard: Vec<_> = std::iter::repeat_n(create("k", "x"), PUTS_IN_FLIGHT).chain(others).collect();
    let count = SHARDS * of_a_shard.len();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    assert!(maximum.is_none_or(|files| files >= 2 * Store::FILES_WANTED), "raise the hard limit on open files");
    let all = Barrier::new(count);
    let server = Server::start(([127, 0, 0, 1], 0).into(), move |_| {
        all.wait();
        mock::ok(1, "")
    });
    let server = server.unwrap();
    let store = mock::open_at("gs", &server.endpoint());
    for _ in 0..WAVES {
        let outcomes = together(&store, of_a_shard.iter().cloned().cycle().take(count));
        assert!(outcomes.iter().all(Result::is_ok), "{:?}", outcomes.iter().find(|it| it.is_err()));
    }
    assert!(server.connections() < 2 * count as u64, "{} connections", server.connections());
}

#[test]
fn stuck_reads_deletes_and_listings_delay_no_commit() {
    let server = mock::Mock::start(|call| if call.method == "PUT" { mock::ok(1, "") } else { Reply::Silence });
    let (store, (report, others)) = (server.open("s3"), channel());
    for request in (0..1000).flat_map(|_| [get("k"), delete("k"), list("k/", None, 1)]) {
        let report = report.clone();
        store.submit(request, move |outcome| _ = report.send(outcome));
    }
    assert!(together(&store, [create("k", "x"), swap("k", None, "x")].into_iter()).iter().all(Result::is_ok));
    assert!(others.try_iter().count() < 500, "the commits waited for the others to time out");
}

#[test]
fn an_oversized_document_or_object_is_refused_without_being_read() {
    let ((_directory, local), (_mock, remote)) = (temporary(), mocked(Quirks::default()));
    for store in [local, remote] {
        store.execute(swap("document", None, vec![0; (8 << 20) + 1])).unwrap();
        store.execute(create("object", vec![0; 1001])).unwrap();
        assert!(matches!(store.execute(get("object")), Ok(Response::Object(_))));
        for request in [load("document"), Request::Get { key: "object".into(), size_max: 1000 }] {
            let failure = store.execute(request).unwrap_err();
            assert!(
                failure.kind == btrlog_store::FailureKind::Broken && failure.message.contains("larger"),
                "{failure}"
            );
        }
    }
}

#[test]
fn a_full_lane_refuses_and_holds_up_no_other() {
    const REQUESTS: usize = 4500;
    let ((_directory, local), (_mock, remote)) = (temporary(), mocked(Quirks::default()));
    for store in [local, remote] {
        let (gate, (report, outcomes)) = (std::sync::Arc::new(std::sync::RwLock::new(())), channel());
        let closed = gate.write().unwrap();
        for _ in 0..REQUESTS {
            let (gate, report) = (gate.clone(), report.clone());
            store.submit(get("log/seg/1"), move |outcome| {
                if outcome.is_ok() {
                    drop(gate.read());
                }
                report.send(outcome).unwrap();
            });
        }
        let refusal = outcomes.recv_timeout(PATIENCE).unwrap().unwrap_err();
        assert!(refusal.kind == btrlog_store::FailureKind::Transient && refusal.message.contains("waiting"));
        let small = [get("log/slot/1"), create("k", "x"), swap("m", None, "x")];
        assert!(together(&store, small.into_iter()).iter().all(Result::is_ok));
        assert!(!store.is_idle());
        drop((closed, report));
        assert!((4096..REQUESTS).contains(&outcomes.iter().filter(Result::is_ok).count()));
    }
}
