//! Threads share one writer. Their records share round trips and disk writes, so they need no group commit of their own.

use btrlog::blocking::{Client, Writer};
use btrlog::testing::Cluster;

fn main() -> btrlog::Result<()> {
    let cluster = Cluster::start()?;
    let log = Client::connect(cluster.store())?.create("orders", Default::default())?;
    let writer = &log.open()?;

    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|customer| scope.spawn(move || place_orders(writer, customer))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread has panicked"))
    })?;

    println!("committed {} records", writer.committed_lsn());
    writer.close()
}

fn place_orders(writer: &Writer, customer: u32) -> btrlog::Result<()> {
    for order in 0..25 {
        // `append` only gives the record its LSN. It is durable once `sync` has returned.
        let lsn = writer.append(format!("customer {customer}, order {order}").as_bytes())?;
        writer.sync(lsn)?;
    }
    Ok(())
}
