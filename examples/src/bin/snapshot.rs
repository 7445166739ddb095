//! An application keeps a snapshot beside its log, trims the log, and recovers from both. Its state is one string, to
//! which each record adds.

use std::error::Error;

use btrlog::blocking::{Client, Log, Writer};
use btrlog::testing::Cluster;
use btrlog::{Lsn, Nonce};
use serde::{Deserialize, Serialize};

const APPLICATION: &str = "notes";

#[derive(Serialize, Deserialize)]
struct Catalog {
    /// The snapshot has this record and all before it.
    lsn: Lsn,
    object: String,
    size: u64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let cluster = Cluster::start()?;
    let log = Client::connect(cluster.store())?.create("notes", Default::default())?;

    let (old, mut state) = recover(&log)?;
    for word in ["one ", "two "] {
        old.sync(old.append(word.as_bytes())?)?;
        state.extend(word.as_bytes());
    }
    take_snapshot(&log, &old, &state)?;
    old.sync(old.append(b"three")?)?;
    state.extend(b"three");
    println!("the log starts at {}", log.info()?.first_lsn);

    let (new, recovered) = recover(&log)?;
    println!("recovered: {}", String::from_utf8(recovered)?);
    let refusal = take_snapshot(&log, &old, &state).expect_err("it has been fenced");
    println!("the old writer is {:?}", refusal.kind());
    Ok(new.close()?)
}

fn recover(log: &Log) -> Result<(Writer, Vec<u8>), Box<dyn Error>> {
    let attachments = log.attachments(APPLICATION);
    let writer = log.take_over()?;
    // After the claim no earlier writer can publish, so this snapshot and the records after it will stay.
    let (mut state, lsn) = match attachments.claim_catalog(&writer)? {
        Some(Catalog { lsn, object, size }) => (attachments.get(&object, size)?.ok_or("no snapshot")?, lsn),
        None => (Vec::new(), 0),
    };
    for record in log.scan(lsn + 1..writer.next_lsn()) {
        state.extend(record?.data());
    }
    Ok((writer, state))
}

fn take_snapshot(log: &Log, writer: &Writer, state: &[u8]) -> btrlog::Result<()> {
    let attachments = log.attachments(APPLICATION);
    let lsn = writer.committed_lsn();
    // Names sort by age, and the nonce keeps two attempts apart.
    let stem = format!("snapshot/{lsn:020}");
    let object = format!("{stem}-{}", Nonce::random()?);
    attachments.create(&object, state.to_vec())?;
    attachments.publish_catalog(writer, &Catalog { lsn, object, size: state.len() as u64 })?;

    // Only now does no recovery need the older records and snapshots.
    writer.trim(lsn + 1)?;
    attachments.delete_before("snapshot/", &stem, |_| false)
}
