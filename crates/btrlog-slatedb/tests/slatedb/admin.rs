use std::ops::Bound;
use std::time::Duration;

use bytes::Bytes;
use slatedb::wal::WalAdmin;
use slatedb::{CloneSourceSpec, Db};

use crate::rig::*;

#[tokio::test]
async fn a_clone_gets_its_own_copy_of_the_log() {
    let rig = Rig::start();
    let db = rig.open().await;
    put(&db, 0..10).await;
    flush_memtable(&db).await;
    put(&db, 10..20).await;
    let checkpoint = checkpoint(&db).await;
    put(&db, 20..30).await;

    let parent = rig.wal().await;
    let admin = parent.admin_builder().await.unwrap().build();
    let builder = |path: &str| {
        let source = CloneSourceSpec::with_checkpoint("db", checkpoint.id);
        admin.create_clone_builder_from_source(source).with_clone_path(path.into())
    };
    // SlateDB cannot cut a WAL to a range of keys, and must learn that this one is not empty.
    let keys = (Bound::Included(Bytes::from("a")), Bound::Unbounded);
    assert_refused(builder("part").with_projection_range(Some(keys)).build().await, "WAL");

    // As if an earlier attempt had been cut short.
    let manifest = admin.read_manifest(Some(checkpoint.manifest_id)).await.unwrap().unwrap();
    assert_eq!(parent.clone_wal(&"db".into(), manifest, &"clone".into()).await.unwrap(), (0, 10));
    builder("clone").build().await.unwrap();
    let log = rig.client().await.log("slatedb/clone").await.unwrap();
    assert_eq!(log.fence().await.unwrap(), 10);
    assert_eq!(log.trim(11).await.unwrap(), 1, "it is held before the clone is first opened");

    flush_memtable(&db).await;
    rig.collect(Duration::ZERO, false).await;
    assert!(Db::open("clone", rig.store()).await.is_err());
    let open = async || wal(rig.root.path(), "clone").await.db_builder(settings()).build().await.unwrap();
    let clone = open().await;
    expect(&clone, 0..20).await;
    put(&clone, 20..25).await;
    expect(&open().await, 0..25).await;
    expect(&rig.open().await, 0..30).await;
}

#[tokio::test]
async fn deleting_a_database_deletes_its_log_and_no_other() {
    let rig = Rig::without_nodes();
    let db = rig.open().await;
    put(&db, 0..3).await;
    stop(db).await;

    let elsewhere = Rig::without_nodes();
    let namesake = btrlog_slatedb::Wal::new(rig.client().await, "db", elsewhere.store());
    assert_refused(namesake.db_builder(settings()).build().await, "written by something else");
    namesake.admin_builder().await.unwrap().build().delete_db(true).await.unwrap();

    let admin = rig.wal().await.admin_builder().await.unwrap().build();
    for confirm in [false, true] {
        assert_eq!(rig.client().await.list("").await.unwrap(), ["slatedb/db"]);
        assert!(admin.delete_db(confirm).await.unwrap().contains(&"log slatedb/db".into()));
    }
    assert!(rig.client().await.list("").await.unwrap().is_empty());
    expect(&rig.open().await, 0..0).await;
}
