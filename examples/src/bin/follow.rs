//! A replica reads records as they commit. It goes on when the log changes writers.

use btrlog::blocking::Client;
use btrlog::testing::Cluster;

fn main() -> btrlog::Result<()> {
    let cluster = Cluster::start()?;
    let log = Client::connect(cluster.store())?.create("news", Default::default())?;

    // With an open range, such as `1..`, it would follow for ever.
    let follower = Client::connect(cluster.store())?.log("news")?.follow(1..=2);
    let replica = std::thread::spawn(move || {
        for record in follower {
            println!("the replica has: {}", String::from_utf8_lossy(record?.data()));
        }
        Ok(())
    });

    for news in ["from the first writer", "from the second writer"] {
        let writer = log.open()?;
        writer.sync(writer.append(news.as_bytes())?)?;
        writer.close()?;
    }
    replica.join().expect("the replica has panicked")
}
