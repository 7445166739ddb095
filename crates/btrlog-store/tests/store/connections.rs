//! Connections that die, and stores that are slow.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use btrlog_mock::{Reply, Server};
use btrlog_store::FailureKind::{Invalid, Transient};

use crate::mock::{KEYS, Mock, assert_fails, ok, try_open_at};
use crate::*;

fn open(endpoint: &str, timeout: &str) -> Result<Store, btrlog_store::Failure> {
    try_open_at("s3://bucket/wal", endpoint, &[&KEYS[..], &[("BTRLOG_REQUEST_TIMEOUT", timeout)]].concat())
}

#[test]
fn a_small_request_gets_two_seconds_at_first() {
    let server = Mock::script([Reply::Silence]);
    let outcome = open(&server.endpoint(), "").unwrap().execute(load("k"));
    assert_fails(outcome, Transient, &format!("no answer in 2 s at {}", server.endpoint()));
    for timeout in ["2s", "0", "-1", "NaN", "1e99"] {
        assert_fails(open(&server.endpoint(), timeout).map(|_| Response::Missing), Invalid, "number of seconds");
    }
}

#[test]
fn the_limit_grows_until_a_slow_store_can_answer() {
    let is_up = Arc::new(AtomicBool::new(false));
    let answers = Arc::clone(&is_up);
    let server = Server::start(([127, 0, 0, 1], 0).into(), move |_| {
        if !answers.load(Ordering::SeqCst) {
            return Reply::Silence;
        }
        thread::sleep(Duration::from_millis(200));
        ok(1, "")
    });
    let server = server.unwrap();
    let store = open(&server.endpoint(), "0.01").unwrap();
    for limit in ["0.01", "0.03", "0.09"] {
        assert_fails(store.execute(create("k", "x")), Transient, &format!("no answer in {limit} s"));
    }
    is_up.store(true, Ordering::SeqCst);
    assert!((0..5).any(|_| store.execute(create("k", "x")).is_ok()));
}

/// Fills the pool, has every connection in it answer with `death` from then on, and counts the attempts that meet one.
fn attempts_on_dead_connections(death: Reply, timeout: &str) -> usize {
    const POOLED: usize = 8;
    let (all, (met, meetings)) = (Barrier::new(POOLED), channel());
    let pooled = Arc::new(std::sync::Mutex::new(Vec::new()));
    let server = Server::start(([127, 0, 0, 1], 0).into(), move |call| {
        if call.method == "PUT" {
            pooled.lock().unwrap().push(call.connection);
            all.wait();
        } else if pooled.lock().unwrap().contains(&call.connection) {
            met.send(()).unwrap();
            return death.clone();
        }
        ok(1, "")
    });
    let server = server.unwrap();
    let store = open(&server.endpoint(), timeout).unwrap();
    // Their size gives them the time to wait for each other.
    let large = Bytes::from(vec![0; 2 << 20]);
    assert!(together(&store, (0..POOLED).map(|_| create("k", large.clone()))).iter().all(Result::is_ok));
    assert!((0..2 * POOLED).any(|attempt| store.execute(get(&attempt.to_string())).is_ok()));
    meetings.try_iter().count()
}

#[test]
fn after_a_timeout_no_pooled_connection_is_used() {
    assert_eq!(attempts_on_dead_connections(Reply::Silence, "2"), 1);
}

#[test]
fn after_two_resets_no_pooled_connection_is_used() {
    assert_eq!(attempts_on_dead_connections(Reply::HangUp, "60"), 2);
}

#[test]
fn a_download_that_stalls_does_not_use_up_the_time_for_its_size() {
    use std::io::{Read, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let store = open(&format!("http://{}", listener.local_addr().unwrap()), "1").unwrap();
    thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
        let Reply::Http { headers, .. } = ok(1, "") else { unreachable!() };
        write!(stream, "HTTP/1.1 200 \r\nContent-Length: {}\r\n{headers}\r\nx", 8 << 20).unwrap();
        std::io::copy(&mut stream, &mut std::io::sink())
    });
    assert_fails(store.execute(get("k")), Transient, "no answer in 1 s");
}
