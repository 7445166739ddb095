//! The key-value engine commits to a log, so a machine with an empty disk can take its database over.

use btrlog::blocking::Client;
use btrlog::testing::Cluster;
use btrlog_kv::Options;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let cluster = Cluster::start()?;
    let log = Client::connect(cluster.store())?.create("shop", Default::default())?;
    let options = Options::default().log(log);

    let first_disk = tempfile::tempdir()?;
    let db = options.open(first_disk.path())?;
    db.put("stock/apples", "7")?;
    // Both changes commit, or neither does.
    db.transact(|transaction| {
        transaction.put("stock/apples", "4")?;
        transaction.put("sold/apples", "3")
    })?;
    db.close()?;
    drop(first_disk);

    let second_disk = tempfile::tempdir()?;
    let db = options.restore(second_disk.path())?;
    for entry in db.prefix("s") {
        let entry = entry?;
        println!("{} = {}", str::from_utf8(entry.key())?, str::from_utf8(entry.value())?);
    }
    Ok(db.close()?)
}
