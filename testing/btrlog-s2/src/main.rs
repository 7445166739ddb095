//! Load on a gateway, or the same on the library. It prints one line of JSON.
//!
//! ```text
//! gateway-load append ADDRESS STREAM CLIENTS RECORDS SECONDS    each client has one batch of RECORDS in flight
//! gateway-load library STORE LOG CLIENTS RECORDS SECONDS        the same from threads on one writer
//! gateway-load idle ADDRESS STREAMS READERS                     appends once to each, and tails some until it is killed
//! ```

use std::time::{Duration, Instant};

use btrlog_s2::{AppendAck, BASIN, Connection, ReadBatch, batch};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;

const RECORD_SIZE: usize = 128;
const WARM_UP: Duration = Duration::from_millis(300);

/// They do not compress.
fn bodies(count: usize) -> Vec<Bytes> {
    let words = std::iter::repeat_with(|| btrlog::Nonce::random().unwrap().0.to_le_bytes()).flatten();
    words.take(count * RECORD_SIZE).collect::<Vec<_>>().chunks(RECORD_SIZE).map(Bytes::copy_from_slice).collect()
}

fn report(latencies: Vec<Vec<Duration>>, records: usize, seconds: Duration) {
    let mut latencies = latencies.concat();
    latencies.sort();
    let at = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6;
    let rate = (latencies.len() * records) as f64 / seconds.as_secs_f64();
    println!("{}", serde_json::json!({ "ops_per_s": rate, "p50_us": at(50), "p99_us": at(99) }));
}

async fn prepare(address: &str) -> Connection {
    let connection = Connection::open(address).await.unwrap();
    connection
        .call("PUT", &format!("basins/{BASIN}"), r#"{"config": {"create_stream_on_append": true}}"#)
        .await
        .unwrap();
    connection
}

async fn append(address: &str, stream: &str, clients: usize, records: usize, seconds: Duration) {
    prepare(address).await.call("PUT", &format!("streams/{stream}"), "").await.unwrap();
    let open = |_| async { Connection::open(address).await.unwrap().append_session(stream).await.unwrap() };
    let (sessions, start) = (join_all((0..clients).map(open)).await, Instant::now() + WARM_UP);
    let client = |(inputs, mut acks): (btrlog_s2::Inputs, btrlog_s2::Frames)| {
        tokio::spawn(async move {
            let (input, mut latencies) = (batch(bodies(records)), Vec::new());
            while let Some(began) = Some(Instant::now()).filter(|now| *now < start + seconds) {
                inputs.send(&input).await;
                acks.next::<AppendAck>().await.unwrap().unwrap();
                latencies.extend((began >= start).then(|| began.elapsed()));
            }
            latencies
        })
    };
    report(
        join_all(sessions.into_iter().map(client)).await.into_iter().map(Result::unwrap).collect(),
        records,
        seconds,
    );
}

fn library(store: &str, log: &str, clients: usize, records: usize, seconds: Duration) {
    let log = btrlog::blocking::Client::connect(store).unwrap().create_if_missing(log, Default::default()).unwrap();
    let (writer, start) = (log.open().unwrap(), Instant::now() + WARM_UP);
    let client = || {
        let (bodies, mut latencies) = (bodies(records), Vec::new());
        while let Some(began) = Some(Instant::now()).filter(|now| *now < start + seconds) {
            writer.sync(writer.append_batch(&bodies).unwrap().end - 1).unwrap();
            latencies.extend((began >= start).then(|| began.elapsed()));
        }
        latencies
    };
    let latencies = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    writer.close().unwrap();
    report(latencies, records, seconds);
}

async fn idle(address: &str, streams: usize, readers: usize) {
    let connection = &prepare(address).await;
    let append = |number| async move {
        connection.call("POST", &format!("streams/{number}/records"), r#"{"records": [{"body": "x"}]}"#).await.unwrap();
    };
    futures_util::stream::iter(0..streams).for_each_concurrent(64, append).await;
    let tail = |number| async move {
        let mut frames = Connection::open(address).await.unwrap().read_session(&format!("{number}"), "").await.unwrap();
        frames.next::<ReadBatch>().await.unwrap().unwrap();
        tokio::spawn(async move { while frames.next::<ReadBatch>().await.unwrap().is_some() {} });
    };
    futures_util::stream::iter(0..readers).for_each_concurrent(64, tail).await;
    println!("{{}}");
    std::future::pending().await
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let (count, time) =
        (|text: &str| text.parse().unwrap(), |text: &str| Duration::from_secs_f64(text.parse().unwrap()));
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["append", address, stream, clients, records, seconds] => {
            btrlog_s2::run(append(address, stream, count(clients), count(records), time(seconds)));
        }
        ["library", store, log, clients, records, seconds] => {
            library(store, log, count(clients), count(records), time(seconds))
        }
        ["idle", address, streams, readers] => btrlog_s2::run(idle(address, count(streams), count(readers))),
        _ => panic!("see the top of its source for its arguments"),
    }
}
