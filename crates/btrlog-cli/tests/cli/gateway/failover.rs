//! Several gateways on one stream.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use btrlog_s2::{AppendAck, Connection, batch};
use rustix::process::Signal;

use super::{APPEND, Gateway, command, trim};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::eventually;

/// Sends numbered records through sessions, several at once, and notes where each was acknowledged. After a failure it
/// goes on with new numbers, in a new session.
async fn write(address: &str, name: usize, progress: &AtomicUsize, is_done: &AtomicBool) -> Vec<(u64, String)> {
    let (mut acknowledged, mut number) = (Vec::new(), 0);
    while !is_done.load(Relaxed) {
        let Ok((inputs, mut acks)) = Connection::open(address).await.unwrap().append_session("orders").await else {
            continue;
        };
        'session: while !is_done.load(Relaxed) {
            let bodies: Vec<_> = (number..number + 4).map(|number| format!("{name} {number:06}")).collect();
            number += 4;
            for body in &bodies {
                inputs.send(&batch([body.clone()])).await;
            }
            for body in bodies {
                let ack = match acks.next::<AppendAck>().await {
                    // An SDK would give up at a broken response, where it repeats these.
                    Err((502 | 503, _)) => break 'session,
                    ack => ack.unwrap().unwrap(),
                };
                acknowledged.push((ack.start.unwrap().seq_num, body));
                progress.fetch_add(1, Relaxed);
            }
        }
    }
    acknowledged
}

#[test]
fn nothing_acknowledged_is_lost_doubled_or_reordered_when_the_owner_goes() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for signal in [Signal::KILL, Signal::STOP, Signal::TERM] {
        let owner = Gateway::with_stream(&cluster, "--lease 1s");
        owner.append("first", "").unwrap();
        let others = [0, 1].map(|_| Gateway::start(&cluster, "--lease 1s"));
        let (progress, is_done) = (&[0, 1].map(AtomicUsize::new), &AtomicBool::new(false));
        let acknowledged = std::thread::scope(|scope| {
            let writers = [0, 1].map(|index| {
                let address = &others[index].address;
                scope.spawn(move || btrlog_s2::run(write(address, index, &progress[index], is_done)))
            });
            let await_progress = || {
                let before = progress.each_ref().map(|count| count.load(Relaxed));
                eventually("commits through both", || {
                    (0..2).all(|index| progress[index].load(Relaxed) > before[index] + 100)
                });
            };
            await_progress();
            owner.process.signal(signal);
            await_progress();
            await_progress();
            is_done.store(true, Relaxed);
            writers.map(|writer| writer.join().unwrap())
        });
        if signal == Signal::STOP {
            owner.process.signal(Signal::CONT);
            let last = others[0].append("last", "").unwrap();
            assert_eq!(owner.ok("GET streams/orders/records/tail", "")["tail"]["seq_num"], last + 1);
            assert_eq!(owner.append("passed on", "").unwrap(), last + 1);
        }
        let log = cluster.run("read shop-prod/orders").ok();
        let records: Vec<_> = log.lines().collect();
        for (name, acknowledged) in acknowledged.iter().enumerate() {
            acknowledged.iter().for_each(|(seq_num, body)| assert_eq!(records[*seq_num as usize], body));
            assert!(records.iter().filter(|record| record.starts_with(&format!("{name} "))).is_sorted_by(|a, b| a < b));
        }
        others[1].ok("DELETE streams/orders", "");
    }
}

#[test]
fn the_token_outlives_its_record_and_its_gateway() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let (first, second) = (Gateway::with_stream(&cluster, "--lease 1s"), Gateway::start(&cluster, "--lease 1s"));
    first.ok(APPEND, &command("fence", "old"));
    second.ok(APPEND, &command("fence", "new"));
    assert_eq!(
        second.append("a", r#", "fencing_token": "old""#),
        Err((412, r#"{"fencing_token_mismatch":"new"}"#.into()))
    );
    second.append("b", r#", "fencing_token": "new", "match_seq_num": 2"#).unwrap();
    second.ok(APPEND, &trim(3));
    assert_eq!(cluster.json("info shop-prod/orders")["first_lsn"], 4);
    first.process.stop(Signal::KILL).ends_by(Signal::KILL);
    eventually("a refusal", || second.append("c", r#", "fencing_token": "old""#).unwrap_err().0 == 412);
    assert_eq!(second.append("c", r#", "match_seq_num": 9"#), Err((412, r#"{"seq_num_mismatch":4}"#.into())));
    assert_eq!(second.append("d", r#", "fencing_token": "new""#), Ok(4));
    assert!(second.raw("GET /metrics HTTP/1.1\nHost: localhost", b"").contains("btrlog_gateway_takeovers_total 1"));
}

#[test]
fn the_next_writer_finishes_a_trim() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let first = Gateway::with_stream(&cluster, "");
    ["a", "b"].iter().for_each(|body| _ = first.append(body, "").unwrap());
    // A hold keeps it from taking effect, as a crash would.
    cluster.run("hold set shop-prod/orders slow --at 1").ok();
    first.ok(APPEND, &trim(2));
    first.process.stop(Signal::TERM).ok();
    cluster.run("hold release shop-prod/orders slow").ok();
    let second = Gateway::start(&cluster, "");
    second.append("c", "").unwrap();
    eventually("the trim", || cluster.json("info shop-prod/orders")["first_lsn"] == 3);
}

#[test]
fn a_token_whose_record_never_committed_does_not_count() {
    let mut cluster = Cluster::start(Setup::AUTO);
    let first = Gateway::with_stream(&cluster, "--lease 10s --timeout 1s");
    first.ok(APPEND, &command("fence", "old"));
    cluster.kill(0..3);
    first.call(APPEND, &command("fence", "never")).unwrap_err();
    first.process.stop(Signal::KILL).ends_by(Signal::KILL);
    cluster.restart(0..3);
    cluster.run("fence shop-prod/orders").ok();
    cluster.pipe("append shop-prod/orders", "in its place\n").ok();
    assert_eq!(Gateway::start(&cluster, "").append("a", r#", "fencing_token": "old""#), Ok(2));
}

#[test]
fn a_stream_that_is_deleted_and_made_again_starts_afresh_everywhere() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let (first, second) = (Gateway::with_stream(&cluster, "--lease 1s"), Gateway::start(&cluster, ""));
    assert_eq!([&first, &second].map(|gateway| gateway.append("old", "")), [Ok(0), Ok(1)]);
    second.ok("DELETE streams/orders", "");
    first.refuses("GET streams/orders/records/tail", "", 404, "stream_not_found");
    second.ok("PUT streams/orders", "");
    assert_eq!([&first, &second].map(|gateway| gateway.append("new", "")), [Ok(0), Ok(1)]);
    assert_eq!(first.bodies("seq_num=0"), ["new", "new"]);
}
