//! Counts its own runs in a database, and exits without closing it, as if it had crashed.
//!
//! Usage: `counter BTRLOG_STORE DIRECTORY`

use std::sync::Arc;

use btrlog_slatedb::Wal;
use slatedb::object_store::local::LocalFileSystem;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, logs, directory] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: counter BTRLOG_STORE DIRECTORY".into());
    };
    std::fs::create_dir_all(directory)?;
    let store = Arc::new(LocalFileSystem::new_with_prefix(directory)?);

    let wal = Wal::new(btrlog::Client::connect(logs).await?, "counter", store);
    let db = wal.db_builder(Default::default()).build().await?;
    let runs = match db.get("runs").await? {
        Some(runs) => str::from_utf8(&runs)?.parse::<u64>()? + 1,
        None => 1,
    };
    db.put("runs", runs.to_string()).await?.await_durable().await?;
    println!("run {runs}");
    std::process::exit(0)
}
