//! A new primary takes the log over, and replays all that the old one committed, although a node is down.

use btrlog::blocking::Client;
use btrlog::testing::Cluster;

fn main() -> btrlog::Result<()> {
    let mut cluster = Cluster::start()?;
    let old = Client::connect(cluster.store())?.create("accounts", Default::default())?.open()?;
    // As a batch, the two are both in the log or neither is, wherever a crash falls.
    let transfer = old.append_batch(&["debit a 10", "credit b 10"])?;
    old.sync(transfer.end - 1)?;
    cluster.stop_node(0);

    // Another machine needs only the store's URL and the log's name.
    let log = Client::connect(cluster.store())?.log("accounts")?;
    let new = log.take_over()?;
    for record in log.scan(..new.next_lsn()) {
        let record = record?;
        println!("replayed {}: {}", record.lsn(), String::from_utf8_lossy(record.data()));
    }

    // The old primary may still be running, but it can commit nothing more.
    let refusal = old.append(b"debit a 99").and_then(|lsn| old.sync(lsn)).expect_err("it has been fenced");
    println!("the old writer is {:?}", refusal.kind());
    new.close()
}
