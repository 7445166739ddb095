//! Objects, the catalog and documents beside a log.

use std::collections::BTreeMap;
use std::sync::Barrier;

use btrlog::{Document, Error, ErrorKind, LogOptions, Mode, Nonce};
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, OneLog};

#[test]
fn objects_are_created_once_listed_in_order_and_deleted() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(Default::default());
    let attachments = log.attachments("app");
    let name = |index: u8| format!("parts/{index:02}");
    (0..20).for_each(|index| attachments.create(&name(index), vec![index]).unwrap());
    attachments.create("parts/07", vec![7]).unwrap();
    attachments.create("parts/07", vec![8]).unwrap_err();
    assert_eq!(attachments.get("parts/07", 1).unwrap(), Some(vec![7]));
    assert_eq!(log.attachments("other").get("parts/07", 1).unwrap(), None);
    assert_eq!(attachments.list("parts/", Some("parts/03"), 2).unwrap(), ["parts/04", "parts/05"]);
    assert_eq!(attachments.create("../escape", Vec::new()).unwrap_err().kind(), ErrorKind::Invalid);

    attachments.delete_before("parts/", "parts/19", |name| name == "parts/02").unwrap();
    assert_eq!(attachments.list("parts/", None, 100).unwrap(), ["parts/02", "parts/19"]);
}

#[test]
fn a_fenced_writer_cannot_change_the_catalog() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(Default::default());
    let attachments = log.attachments("app");
    let old = log.open().unwrap();
    assert_eq!(attachments.claim_catalog::<u32>(&old).unwrap(), None);
    attachments.publish_catalog(&old, &1).unwrap();

    let new = cluster.log().take_over().unwrap();
    assert_eq!(attachments.publish_catalog(&old, &2).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(attachments.claim_catalog(&new).unwrap(), Some(1));
    assert_eq!(attachments.claim_catalog::<u32>(&old).unwrap_err().kind(), ErrorKind::Fenced);
    attachments.publish_catalog(&new, &3).unwrap();
    new.close().unwrap();
    assert_eq!(attachments.publish_catalog(&new, &4).unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(attachments.catalog().unwrap(), Some(3));
}

#[test]
fn a_claim_is_final_though_the_old_writer_is_in_the_middle_of_publishing() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(Default::default());
    let attachments = log.attachments("app");
    for _ in 0..10 {
        let old = log.take_over().unwrap();
        let started = Barrier::new(2);
        let claimed = std::thread::scope(|scope| {
            scope.spawn(|| {
                started.wait();
                let error = (0u64..).find_map(|value| attachments.publish_catalog(&old, &value).err()).unwrap();
                assert_eq!(error.kind(), ErrorKind::Fenced);
            });
            started.wait();
            attachments.claim_catalog::<u64>(&log.take_over().unwrap()).unwrap()
        });
        assert_eq!(attachments.catalog().unwrap(), claimed);
    }
}

#[test]
fn the_catalog_takes_any_serde_value_and_refuses_misuse() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(Default::default());
    let attachments = log.attachments("app");
    let writer = log.open().unwrap();
    let value = BTreeMap::from([(u128::MAX, vec![0u8, 255])]);
    attachments.publish_catalog(&writer, &value).unwrap();

    let stranger = cluster.client().create("stranger", Default::default()).unwrap().open().unwrap();
    let chain = cluster.client().create("chain", LogOptions::default().mode(Mode::Chain)).unwrap();
    let refusals = [
        attachments.catalog::<String>().map(drop),
        attachments.publish_catalog(&writer, &BTreeMap::from([((1, 2), "a key that JSON cannot have")])),
        attachments.publish_catalog(&writer, &"x".repeat(8 << 20)),
        attachments.publish_catalog(&stranger, &0),
        chain.attachments("app").publish_catalog(&chain.open().unwrap(), &0),
    ];
    assert_eq!(refusals.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Invalid; 5]);
    assert_eq!(attachments.claim_catalog(&writer).unwrap(), Some(value));
}

/// The catalog as `docs/using/library.md` describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    revision: u64,
    value: Option<String>,
}

impl Document for Stored {
    const KIND: &'static str = "catalog";
    const VERSION: u8 = 1;

    fn revise(&mut self) {
        self.revision += 1;
    }
}

#[test]
fn golden_bytes_of_the_catalog() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let log = cluster.create(Default::default());
    log.attachments("app").publish_catalog(&log.open().unwrap(), &Nonce(255)).unwrap();
    let stored: Stored = log.attachments("app").load("catalog").unwrap().unwrap();
    let golden = concat!("btrlog-catalog 1 a1d5eaf9\n", r#"{"revision":1,"value":"\"00000000000000ff\""}"#, "\n");
    assert_eq!(stored.encode(), golden.as_bytes());
    let damaged = golden.replace("ff\\", "fe\\");
    assert_eq!(Stored::decode("here", damaged.as_bytes()).unwrap_err().kind(), ErrorKind::Corrupt);
}

#[test]
fn an_update_runs_again_if_another_came_between_and_writes_only_a_change() {
    let cluster = Cluster::with_nodes(0).unwrap();
    let attachments = cluster.create(Default::default()).attachments("app");
    let with = |old: Option<Stored>, value: &str| Stored { value: Some(value.into()), ..old.unwrap_or_default() };
    let updated = attachments.update("state", |old| {
        if old.is_none() {
            attachments.update("state", |old| Ok::<_, Error>(with(old, "between")))?;
        }
        Ok::<_, Error>(with(old, "last"))
    });
    assert_eq!(updated.unwrap(), Stored { revision: 2, value: Some("last".into()) });
    assert_eq!(attachments.update("state", |old| Ok::<_, Error>(with(old, "last"))).unwrap().revision, 2);
}
