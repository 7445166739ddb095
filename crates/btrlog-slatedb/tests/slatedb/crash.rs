//! Writers in processes of their own, which are killed or deposed under load.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use slatedb::config::{GarbageCollectorDirectoryOptions, GarbageCollectorOptions};
use slatedb::{Db, Settings, WriteBatch};

use crate::rig::*;

const TEST: &str = "crash::no_acknowledged_write_is_lost";
const ROUNDS: u64 = 6;
const PARTS: [&str; 3] = ["a", "b", "c"];

/// Some batches take several records.
fn value(batch: &str) -> Vec<u8> {
    batch.repeat(if batch.ends_with("-0-7") || batch.ends_with("-0-20") { 150_000 } else { 20 }).into()
}

/// The child: writes batches from several tasks, flushing and trimming all the while, and prints what is durable.
async fn write_until_stopped(root: &str, round: &str) {
    let interval = Some(Duration::from_millis(50));
    let wal_options = Some(GarbageCollectorDirectoryOptions { interval, min_age: Duration::ZERO, dry_run: false });
    let garbage_collector_options = Some(GarbageCollectorOptions { wal_options, ..Default::default() });
    let settings = Settings { l0_sst_size_bytes: 64 << 10, garbage_collector_options, ..settings() };
    let db = Arc::new(wal(root.as_ref(), "db").await.db_builder(settings).build().await.unwrap());
    let write = async |task| {
        for index in 0..20_000 {
            let (name, mut batch) = (format!("{round}-{task}-{index}"), WriteBatch::new());
            PARTS.iter().for_each(|part| batch.put(format!("{name}/{part}"), value(&name)));
            db.write(batch).await?.await_durable().await?;
            println!("durable {name}");
        }
        Ok(())
    };
    assert_fenced(futures_util::future::try_join_all((0..8).map(write)).await);
    println!("fenced");
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// The batches that it has, each of which must be whole.
async fn batches(db: &Db) -> BTreeMap<String, usize> {
    let (mut rows, mut found) = (db.scan(..).await.unwrap(), BTreeMap::new());
    while let Some(row) = rows.next().await.unwrap() {
        let name = str::from_utf8(&row.key).unwrap().split_once('/').unwrap().0;
        assert!(row.value == value(name), "batch {name} has a wrong value");
        *found.entry(name.to_string()).or_default() += 1;
    }
    assert_eq!(found.iter().find(|&(_, &rows)| rows != PARTS.len()), None, "a batch is torn");
    found
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_acknowledged_write_is_lost() {
    if let (Ok(root), Ok(round)) = (std::env::var("CRASH_ROOT"), std::env::var("CRASH_ROUND")) {
        return write_until_stopped(&root, &round).await;
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let seed = std::env::var("SEED").map_or(now, |seed| seed.parse().unwrap());
    println!("SEED={seed}");

    let (rig, mut acknowledged, mut replays) = (Rig::start(), Vec::new(), 0);
    for round in 0..ROUNDS {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", TEST, "--nocapture", "--quiet"]).stdout(Stdio::piped());
        command.env("CRASH_ROOT", rig.root.path()).env("CRASH_ROUND", round.to_string());
        let mut child = Killed(command.spawn().unwrap());
        let mut lines = BufReader::new(child.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let name = |line: &String| line.strip_prefix("durable ").map(String::from);

        let mut hasher = DefaultHasher::new();
        (seed, round).hash(&mut hasher);
        let (count, before) = (50 + hasher.finish() as usize % 300, acknowledged.len());
        acknowledged.extend(lines.by_ref().filter_map(|line| name(&line)).take(count));
        assert_eq!(acknowledged.len(), before + count, "the writer stopped by itself");

        let is_killed = round % 3 != 2;
        if is_killed {
            child.0.kill().unwrap();
        }
        // A live writer's later acknowledgements count too: any that came after the takeover would be missing.
        let rest = std::thread::spawn(|| lines.collect::<Vec<_>>());
        let db = rig.open().await;
        let rest = rest.join().unwrap();
        assert_eq!(rest.iter().any(|line| line == "fenced"), !is_killed);
        acknowledged.extend(rest.iter().filter_map(name));

        let found = batches(&db).await;
        assert_eq!(acknowledged.iter().find(|name| !found.contains_key(*name)), None, "lost in round {round}");
        replays += u64::from(db.status().durable_seq > db.manifest().last_l0_seq());
        stop(db).await;
    }
    assert!(replays > 0, "no round needed the log");
    assert!(rig.log().await.info().await.unwrap().first_lsn > 1, "the log was never trimmed");
    println!("{} batches were acknowledged", acknowledged.len());
}
