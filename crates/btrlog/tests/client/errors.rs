//! An error tells the truth about what has happened.

use std::error::Error;
use std::time::Duration;

use btrlog::{ClientOptions, ErrorKind, LogOptions, Mode};

use crate::cluster::{Cluster, OneLog, contents};

#[test]
fn a_writer_whose_close_gave_up_says_so_for_good() {
    let mut cluster = Cluster::start().unwrap();
    cluster.create(LogOptions::default());
    let client = cluster.client_with(ClientOptions::default().timeout(Duration::from_secs(2)));
    let writer = client.log("log").unwrap().open().unwrap();
    writer.sync(writer.append(b"kept").unwrap()).unwrap();
    (0..3).for_each(|index| cluster.stop_node(index));
    let lsn = writer.append(b"lost").unwrap();
    assert_eq!(writer.sync(lsn).unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(writer.close().is_err());
    assert_eq!(writer.sync(lsn).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(contents(&cluster.log()), [b"kept"]);
}

#[test]
fn a_store_that_is_out_of_order_gives_a_final_error_with_its_source() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default().mode(Mode::Chain));
    let logs = std::path::Path::new(cluster.store()).join("logs");
    std::fs::remove_dir_all(&logs).unwrap();
    std::fs::write(&logs, "in the way").unwrap();
    let error = log.info().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Other, "{error}");
    assert!(error.source().unwrap().to_string().contains("in the way"));
}

#[test]
fn a_message_names_calls_and_no_flags() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(LogOptions::default());
    let _writer = log.open().unwrap();
    let message = cluster.log().open().unwrap_err().to_string();
    assert!(message.contains("`Log::take_over`") && !message.contains("--"), "{message}");
}
