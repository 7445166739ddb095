//! A SlateDB writer for the upgrade drill, which builds it against both versions.
//!
//! Usage: `slate put|scan BTRLOG_STORE DIRECTORY`. `put` takes lines of a key, a tab and a value, and prints each line's
//! number once it is durable. `scan` prints such lines. Neither closes the database, so the next has to replay.

use std::sync::Arc;

use slatedb::object_store::local::LocalFileSystem;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, action, logs, directory] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: slate put|scan BTRLOG_STORE DIRECTORY".into());
    };
    std::fs::create_dir_all(directory)?;
    let store = Arc::new(LocalFileSystem::new_with_prefix(directory)?);
    let mut options = btrlog::ClientOptions::default();
    if let Ok(file) = std::env::var("BTRLOG_KEY_FILE") {
        options = options.key_file(file);
    }
    let wal = btrlog_slatedb::Wal::new(btrlog::Client::connect_with(logs, options).await?, "shop", store);
    // Small tables, so that some writes are in them and some only in the log.
    let settings = slatedb::Settings { l0_sst_size_bytes: 64 << 10, ..Default::default() };
    let db = wal.db_builder(settings).build().await?;
    if action == "put" {
        for (index, line) in std::io::stdin().lines().enumerate() {
            let line = line?;
            let (key, value) = line.split_once('\t').ok_or("a line has no tab")?;
            db.put(key, value).await?.await_durable().await?;
            println!("{}", index + 1);
        }
    } else {
        let mut entries = db.scan(..).await?;
        while let Some(entry) = entries.next().await? {
            println!("{}\t{}", str::from_utf8(&entry.key)?, str::from_utf8(&entry.value)?);
        }
    }
    std::process::exit(0)
}
