//! `--target-time` gives the server as it was then.

use crate::harness::postgres::Site;

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn what_was_destroyed_later_is_there() {
    let site = Site::new();
    let server = site.create("one");
    server.set("max_prepared_transactions", "2");
    server.shut_down();
    let server = site.start("one");
    let _bridge = site.bridge(&server);
    server.query("CREATE DATABASE app");
    let before_backup = site.back_up(&server, "")["finished_at"].as_str().unwrap().to_owned();
    server.query("BEGIN; CREATE TABLE t (); PREPARE TRANSACTION 'pending'");
    let time = server.query("SELECT now()");
    server.query("DROP DATABASE app");

    for (name, time, prepared) in [("early", &before_backup, "0"), ("late", &time, "1")] {
        let copy = site.restored(name, &["--copy", "--target-time", time]);
        // It needs the files, and a database that is not marked as being dropped.
        copy.query("CREATE DATABASE proof TEMPLATE app");
        assert_eq!(copy.query("SELECT count(*) FROM pg_prepared_xacts"), prepared);
    }
    let future = server.query("SELECT now() + '1 hour'");
    site.restore("x", &["--take-over", "--target-time", &future]).exits(2, "future");
    assert_eq!(server.insert(1).len(), 1);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_timeline_begins_when_its_server_opens_and_not_when_its_bridge_comes() {
    let site = Site::new();
    let (one, _bridge) = site.protected("one");
    let (kept, rewound_to) = (one.insert(2), one.query("SELECT now()"));
    let (all, on_one) = (&kept | &one.insert(2), one.query("SELECT now()"));
    let two = site.restored("two", &["--take-over", "--target-time", &rewound_to]);
    let just_open = two.query("SELECT now()");
    two.alone("INSERT INTO keys DEFAULT VALUES");
    let (unbridged, before_bridge) = (two.keys(), two.query("SELECT now()"));
    site.restore("x", &["--copy", "--target-time", &before_bridge]).exits(0, "this is the old one");
    let _bridge = site.bridge(&two);
    two.insert(2);

    for (name, time, keys) in [("a", on_one, all), ("b", just_open, kept), ("c", before_bridge, unbridged)] {
        assert_eq!(site.restored(name, &["--copy", "--target-time", &time]).keys(), keys, "{name}");
    }
}
