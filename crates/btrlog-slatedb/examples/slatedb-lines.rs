//! Puts each line of its input, `KEY<TAB>VALUE`, and prints the line's number once that is durable. With `scan`, it
//! prints every entry at the end. It flushes and collects often, so that a soak sees the log being trimmed.
//!
//! Usage: `slatedb-lines BTRLOG_STORE KEY_FILE NAME DIRECTORY [scan]`

use std::sync::Arc;
use std::time::Duration;

use btrlog::{Client, ClientOptions};
use btrlog_slatedb::Wal;
use slatedb::Settings;
use slatedb::config::{GarbageCollectorDirectoryOptions, GarbageCollectorOptions};
use slatedb::object_store::local::LocalFileSystem;

fn settings() -> Settings {
    let period = Duration::from_secs(5);
    let wal = GarbageCollectorDirectoryOptions { interval: Some(period), min_age: period, ..Default::default() };
    let collector = GarbageCollectorOptions { wal_options: Some(wal), ..Default::default() };
    Settings { l0_sst_size_bytes: 256 << 10, garbage_collector_options: Some(collector), ..Default::default() }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, logs, key_file, name, directory, rest @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: slatedb-lines BTRLOG_STORE KEY_FILE NAME DIRECTORY [scan]".into());
    };
    std::fs::create_dir_all(directory)?;
    let store = Arc::new(LocalFileSystem::new_with_prefix(directory)?);
    let client = Client::connect_with(logs, ClientOptions::default().key_file(key_file)).await?;
    let db = Wal::new(client, name.as_str(), store).db_builder(settings()).build().await?;

    // The database's tasks run on other threads, so this one may block.
    for (number, line) in (1_u64..).zip(std::io::stdin().lines()) {
        let line = line?;
        let (key, value) = line.split_once('\t').ok_or_else(|| format!("line {number} has no tab"))?;
        db.put(key, value).await?.await_durable().await?;
        println!("{number}");
    }
    if rest == ["scan"] {
        let mut entries = db.scan(..).await?;
        while let Some(entry) = entries.next().await? {
            println!("{}\t{}", str::from_utf8(&entry.key)?, str::from_utf8(&entry.value)?);
        }
    }
    Ok(db.close().await?)
}
