//! No acknowledged record is lost.

use std::io::Write;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, JOURNAL_SIZE, Setup};
use crate::harness::process::numbered;

crate::end_to_end!(
    ten_journals_then_a_total_crash,
    a_closed_log_needs_no_node,
    a_writer_outlasts_a_paused_and_a_wiped_node,
    a_fenced_writer_exits_5,
    a_lost_quorum_exits_6,
);

const LINE_SIZE: u64 = 64 << 10;

fn large_line(lsn: u64) -> String {
    format!("{lsn:015} ").repeat(LINE_SIZE as usize / 16) + "\n"
}

fn ten_journals_then_a_total_crash(setup: Setup) {
    const LAP: u64 = JOURNAL_SIZE / LINE_SIZE;
    let mut cluster = Cluster::start(setup);
    cluster.run("create big").ok();
    let mut writer = cluster.spawn("append big --acks");
    let mut stdin = writer.take_stdin();
    // It hands stdin back, so that the writer never sees the end and closes.
    let feeder = std::thread::spawn(move || {
        let _ = (1..=12 * LAP).try_for_each(|lsn| stdin.write_all(large_line(lsn).as_bytes()));
        stdin
    });

    let mut peaks = [0; 10];
    for lsn in 1..=10 * LAP {
        assert_eq!(writer.line(), lsn.to_string());
        if lsn % 32 == 0 {
            let peak = &mut peaks[((lsn - 1) / LAP) as usize];
            *peak = cluster.nodes.iter().map(|node| node.process().resident_size()).fold(*peak, u64::max);
        }
    }
    // A node that kept its records would grow by five journals from one half to the next.
    let (early, late) = (peaks[..5].iter().max().unwrap(), peaks[5..].iter().max().unwrap());
    assert!(*late < early + JOURNAL_SIZE && *late < 4 * JOURNAL_SIZE, "MiB by lap: {:?}", peaks.map(|it| it >> 20));

    writer.signal(Signal::KILL);
    cluster.kill(0..3);
    let acked = 10 * LAP + writer.wait().stdout.iter().filter(|byte| **byte == b'\n').count() as u64;
    drop(feeder.join().unwrap());
    cluster.restart(0..3);
    let end = cluster.json("fence big")["end_lsn"].as_u64().unwrap();
    assert!(end >= acked, "it ends at {end}, but {acked} was acknowledged");
    let reader = cluster.spawn("read big");
    for lsn in 1..=end {
        assert!(reader.next_line() == Some(large_line(lsn).into_bytes()), "record {lsn} differs");
    }
    assert_eq!(reader.wait().quiet(), "");
}

fn a_closed_log_needs_no_node(setup: Setup) {
    let mut cluster = Cluster::in_memory(setup);
    cluster.run("create a --segment-size 16K").ok();
    assert_eq!(cluster.pipe("append a", numbered(1..=20_000)).quiet(), "committed 1..20000\n");
    cluster.kill(0..3);
    assert!(cluster.run("read a").quiet() == numbered(1..=20_000));
    assert_eq!(cluster.json("verify a")["last_lsn"], 20_000);
}

fn a_writer_outlasts_a_paused_and_a_wiped_node(setup: Setup) {
    let mut cluster = Cluster::start(setup);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    let mut commit = |lsn: u64| assert_eq!(writer.commit(&lsn.to_string()), lsn);
    commit(1);
    cluster.pause(0);
    commit(2);
    cluster.resume(0);
    cluster.wipe(1);
    commit(3);
    cluster.restart([1]);
    cluster.kill([2]);
    commit(4);
    writer.finish("").ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=4));
}

fn a_fenced_writer_exits_5(setup: Setup) {
    let cluster = Cluster::in_memory(setup);
    cluster.run("create a").ok();
    let mut first = cluster.spawn("append a --acks");
    assert_eq!(first.commit("1"), 1);
    cluster.pipe("append a", "refused\n").exits(4, "log \"a\"");
    let mut second = cluster.spawn("append a --acks --take-over");
    assert_eq!(second.commit("2"), 2);
    first.send("too late\n");
    assert_eq!(first.wait().exits(5, "fenced"), "");

    assert_eq!(cluster.json("fence a")["end_lsn"], 2);
    assert_eq!(second.finish("").exits(5, "fenced"), "");
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=2));
}

fn a_lost_quorum_exits_6(setup: Setup) {
    let mut cluster = Cluster::start(setup);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks --timeout 3s");
    assert_eq!(writer.commit("1"), 1);
    cluster.kill(0..2);
    writer.send("unknown\n");
    assert_eq!(writer.wait().exits(6, "log \"a\""), "");
    assert_eq!(cluster.json("status")["has_quorum"], false);

    cluster.restart(0..2);
    assert_eq!(cluster.pipe("append a", "2\n").ok(), "committed 2..2\n");
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=2));
}
