//! Counts the process's threads, so it has a process to itself and only one test.

use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use btrlog_store::{Outcome, Request, Store};
use bytes::Bytes;

const REQUESTS: usize = 210;
/// Only ends a test that hangs.
const PATIENCE: Duration = Duration::from_secs(120);

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// Of every queue alike. No callback returns while `gate` is locked for writing.
fn submit_all(store: &Store, gate: &Arc<RwLock<()>>) -> Receiver<Outcome> {
    let (report, outcomes) = channel();
    let large = Bytes::from(vec![0; 1 << 20]);
    for number in 0..REQUESTS {
        let key = format!("k{}", number % 7);
        let request = match number % 7 {
            0 => Request::Load { key },
            1 => Request::Create { key, body: vec!["x".into()] },
            2 => Request::Create { key, body: vec![large.clone()] },
            3 => Request::get(key),
            4 => Request::get(format!("seg/{key}")),
            5 => Request::List { prefix: format!("{key}/"), after: None, limit: 1 },
            _ => Request::Delete { key },
        };
        let (report, gate) = (report.clone(), Arc::clone(gate));
        store.submit(request, move |outcome| {
            drop(gate.read());
            report.send(outcome).unwrap();
        });
    }
    outcomes
}

/// The store comes back with the count, so that none of its threads ends during the next one.
fn threads_for_a_bucket() -> (Store, usize) {
    let (before, listener) = (threads(), TcpListener::bind("127.0.0.1:0").unwrap());
    // By its name, so that each connection needs the resolver.
    let endpoint = format!("http://localhost:{}", listener.local_addr().unwrap().port());
    let variables = [
        ("AWS_ENDPOINT_URL", &*endpoint),
        ("AWS_ACCESS_KEY_ID", "dummy"),
        ("AWS_SECRET_ACCESS_KEY", "dummy"),
        ("BTRLOG_REQUEST_TIMEOUT", "120"),
    ];
    let store = Store::open_with("s3://bucket", variables.map(|(name, value)| (name.into(), value.into()))).unwrap();
    let outcomes = submit_all(&store, &Arc::default());
    // Nothing is answered, so each connection stands for one request in flight.
    let connections: Vec<_> = listener.incoming().take(REQUESTS).map(Result::unwrap).collect();
    let in_flight = threads();
    drop((connections, listener));
    assert!((0..REQUESTS).all(|_| outcomes.recv_timeout(PATIENCE).unwrap().is_err()));
    (store, in_flight.max(threads()) - before)
}

fn threads_for_a_directory() -> usize {
    let (before, directory, gate) = (threads(), tempfile::tempdir().unwrap(), Arc::<RwLock<()>>::default());
    let (store, closed) = (Store::open(directory.path().to_str().unwrap()).unwrap(), gate.write().unwrap());
    let outcomes = submit_all(&store, &gate);
    let count = threads() - before;
    drop(closed);
    assert!((0..REQUESTS).all(|_| outcomes.recv_timeout(PATIENCE).unwrap().is_ok()));
    count
}

#[test]
fn many_requests_at_once_take_few_threads() {
    let (_store, bucket) = threads_for_a_bucket();
    let directory = threads_for_a_directory();
    println!("{REQUESTS} requests take {bucket} threads with a bucket, and {directory} with a directory");
    // At most 8 for the requests, 4 for lookups and 7 for callbacks.
    assert!(bucket <= 19, "{bucket} threads for a bucket");
    // This is the sum of what its queues may have in flight.
    assert!(directory <= 66, "{directory} threads for a directory");
}
