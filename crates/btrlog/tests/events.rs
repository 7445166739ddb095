//! What no call reports goes to `tracing`. A subscriber is global, so this is a binary of its own.

use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use btrlog::blocking::Client;
use btrlog::testing::Cluster;
use btrlog::{LogOptions, Mode};

static LINES: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Sink;

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LINES.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn await_line(words: [&str; 2], mut work: impl FnMut()) {
    let (began, text) = (Instant::now(), || String::from_utf8(LINES.lock().unwrap().clone()).unwrap());
    while !text().lines().any(|line| words.iter().all(|word| line.contains(word))) {
        assert!(began.elapsed() < Duration::from_secs(60), "no line has {words:?}: {}", text());
        work();
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_fallback_new_members_and_failed_housekeeping_are_reported() {
    tracing_subscriber::fmt().with_writer(|| Sink).init();
    let mut cluster = Cluster::start().unwrap();
    let client = Client::connect(cluster.store()).unwrap();
    let writer = client.create("a", LogOptions::default().fallback(Some(Mode::Bucket))).unwrap().open().unwrap();
    let commit = || writer.sync(writer.append(b"a").unwrap()).unwrap();
    commit();
    (0..3).for_each(|index| cluster.stop_node(index));
    await_line(["log=\"a\"", "commits go to the store"], commit);
    (0..3).for_each(|index| cluster.start_node(index).unwrap());
    await_line(["log=\"a\"", "has changed its nodes"], commit);

    // A file in the place of the segments' folder makes each fold fail.
    let log = client.create("b", LogOptions::default().mode(Mode::Chain)).unwrap();
    log.append(&[b"b"]).unwrap();
    let folder = format!("{}/logs/b@log/{:016x}", cluster.store(), log.id());
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(format!("{folder}/seg"), "").unwrap();
    await_line(["log=\"b\"", "housekeeping failed"], || _ = log.append(&[b"b"]).unwrap());
}
