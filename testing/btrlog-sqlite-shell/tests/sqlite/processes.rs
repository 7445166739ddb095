//! Several processes on one file, and several files in one process.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use btrlog_sqlite::internal::Point;

use crate::world::{MODES, TABLE, World, insert_blobs};

#[test]
fn commits_go_on_while_owners_exit_and_are_killed() {
    let world = World::new(3);
    for mode in MODES {
        let mut owner = world.create(mode, "");
        let file = format!("{mode}.db");
        for (round, is_killed) in [false, true, false, true].into_iter().enumerate() {
            let (guests, is_done) = ([0, 1].map(|_| world.open(&file, mode)), AtomicBool::new(false));
            let before: u64 = owner.run("SELECT count(*) FROM t").parse().unwrap();
            let [(first, by_first), (second, by_second)] = std::thread::scope(|scope| {
                let writers = guests.map(|mut guest| {
                    let is_done = &is_done;
                    scope.spawn(move || {
                        // Later rounds have commits of several records.
                        let sql = insert_blobs(1, if round < 2 { 10 } else { 2_200_000 });
                        let mut count = 0;
                        while !is_done.load(Relaxed) || count < 2 {
                            guest.run(&sql);
                            count += 1;
                        }
                        (guest, count)
                    })
                });
                std::thread::sleep(std::time::Duration::from_millis(100));
                if is_killed {
                    drop(owner)
                } else {
                    owner.close()
                }
                is_done.store(true, Relaxed);
                writers.map(|writer| writer.join().unwrap())
            });
            second.close();
            owner = first;
            assert_eq!(owner.run("SELECT count(*) FROM t"), (before + by_first + by_second).to_string());
            world.assert_logged(&mut owner, mode);
            owner.run("DELETE FROM t");
        }
    }
}

#[test]
fn an_exit_gives_up_the_lease_and_a_reopening_keeps_it() {
    let world = World::new(0);
    let mut db = world.create("wal", "lease=1h");
    let epoch = world.log("wal").info().unwrap().epoch;
    let mut other = world.open("wal.db&lease=1h", "wal");
    other.run("INSERT INTO t (v) VALUES (1)");
    assert_eq!(world.log("wal").info().unwrap().epoch, epoch);
    other.exit();
    for _ in 0..20 {
        db.open("wal.db&lease=1h", "wal");
        db.run("INSERT INTO t (v) VALUES (2)");
    }
    // On a busy machine, a second may pass between a close and an open.
    assert!(world.log("wal").info().unwrap().epoch < epoch + 10);
    db.exit();
    assert!(!world.log("wal").info().unwrap().open);
    assert_eq!(world.open("wal.db", "wal").run("SELECT count(*) FROM t"), "21");
}

#[test]
fn many_processes_may_be_the_first_at_once() {
    let world = World::new(0);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let mut db = world.open("app.db", "app");
                db.run("CREATE TABLE IF NOT EXISTS t (k INTEGER PRIMARY KEY, v); INSERT INTO t (v) VALUES (1)");
                db.close();
            });
        }
    });
    assert_eq!(world.in_copy("app", Point::Latest, "SELECT count(*) FROM t"), "6");
}

#[test]
fn one_process_has_many_databases_with_any_names() {
    let world = World::new(0);
    btrlog_sqlite::register().unwrap();
    let directory = world.path(&"a long directory's name ".repeat(9));
    std::fs::create_dir(&directory).unwrap();
    let open = |number| {
        let (directory, store) = (directory.display(), world.cluster.store());
        let db = rusqlite::Connection::open(format!(
            "file:{directory}/{number}.db?vfs=btrlog&log=shop/{number}&store={store}"
        ));
        let db = db.unwrap();
        db.execute_batch(&format!("PRAGMA journal_mode = wal; {TABLE}; INSERT INTO t VALUES ({number}, 0)")).unwrap();
        db
    };
    let _all: Vec<_> = (0..30).map(open).collect();
    for number in [0, 17, 29] {
        assert_eq!(world.in_copy(&format!("shop/{number}"), Point::Latest, "SELECT k FROM t"), number.to_string());
    }
}
