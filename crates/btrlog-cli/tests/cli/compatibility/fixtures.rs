//! What each release has stored opens whole. `compatibility/make-fixtures` says how it was written.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::files;
use crate::harness::process::{Outcome, Process, btrlog, scratch};

const BUCKET: &str = "café 1/.bucket";

pub struct Fixture {
    directory: TempDir,
    is_of_first_release: bool,
}

/// The archive of this name, from each release.
pub fn fixtures(name: &str) -> Vec<Fixture> {
    let archives = files::find(super::folder().join("fixtures"), &format!("/{name}.tar.gz"));
    assert!(!archives.is_empty(), "there is no fixture {name}");
    let unpack = |archive: PathBuf| {
        let directory = scratch();
        tar::Archive::new(flate2::read::GzDecoder::new(File::open(&archive).unwrap())).unpack(&directory).unwrap();
        Fixture { directory, is_of_first_release: archive.parent().unwrap().ends_with("0.1.0") }
    };
    archives.into_iter().map(unpack).collect()
}

impl Fixture {
    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(path)
    }

    fn expected(&self, name: &str) -> Vec<u8> {
        fs::read(self.path("expected").join(name)).unwrap()
    }

    /// `LOG` stands for a name with a space.
    pub fn spawn(&self, arguments: &str) -> Process {
        let words = arguments.split(' ').map(|word| if word == "LOG" { BUCKET } else { word });
        Process::spawn(btrlog(self.directory.path()).env("BTRLOG_STORE", "store").args(words))
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> Outcome {
        self.spawn(arguments).finish("")
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        self.run(&format!("--json {arguments}")).json()
    }

    #[track_caller]
    fn assert_prints(&self, arguments: &str, expected: &[u8]) {
        let outcome = self.run(arguments);
        outcome.quiet();
        assert!(!expected.is_empty() && outcome.stdout == expected, "`{arguments}` prints something else");
    }

    /// It has these records and no others, and takes more.
    #[track_caller]
    fn assert_log(&self, log: &str, records: &[u8]) {
        self.assert_prints(&format!("read {log}"), records);
        assert_eq!(self.json(&format!("verify {log}"))["ok"], true);
        self.spawn(&format!("append {log} --take-over")).finish("new\n").ok();
        self.run(&format!("tidy {log}")).ok();
        self.assert_prints(&format!("read {log}"), &[records, b"new\n"].concat());
    }

    /// So that a fixture cannot come to lack what it is there for.
    #[track_caller]
    fn assert_has(&self, folder: &str, parts: &[&str]) {
        parts.iter().for_each(|part| assert!(!files::find(self.path(folder), part).is_empty(), "no {part}"));
    }
}

#[test]
fn a_node_directory_with_its_keys_and_config_file() {
    for fixture in fixtures("node") {
        let (before, records) = (fixture.expected("ready.json"), fixture.expected("orders"));
        let before: Value = serde_json::from_slice(&before).unwrap();
        let node = fixture.spawn("node --config node.toml --json --exit-with-stdin");
        let ready = node.json_line();
        assert_eq!((&ready["node_id"], ready["ports"].as_array().unwrap().len()), (&before["node_id"], 2));

        let info = fixture.json("info shop/orders --key reader.key");
        assert!(info["archived_lsn"].as_u64().unwrap() < 11, "only the journal has the rest: {info}");
        assert_eq!(info["members"][0]["zone"], "east");
        assert_eq!(fixture.json("fence shop/orders --key old.key")["end_lsn"], 30);
        fixture.assert_prints("read shop/orders --key reader.key", &records);
        fixture.assert_log("shop/orders --key old.key", &records);

        fixture.run("fence shop/orders --key reader.key").exits(9, "only `read` rights");
        fixture.run("read shop/orders --key revoked.key").exits(9, "revoked");
        assert_eq!(fixture.json("key show secret")["fingerprints"].as_array().unwrap().len(), 2);
        let limit = fixture.json("limit list --key secret");
        assert_eq!(
            [&limit["prefix"], &limit["logs"], &limit["bytes_per_second"]],
            [&json!("shop/"), &json!(9), &json!(1 << 30)]
        );
        assert!(fixture.run("cost --prices prices.toml").ok().contains("quorum"));
    }
}

#[test]
fn a_node_directory_is_resized_at_its_first_start() {
    for fixture in fixtures("node") {
        let before: Value = serde_json::from_slice(&fixture.expected("ready.json")).unwrap();
        let node = fixture.spawn("node --config node.toml --json --exit-with-stdin --threads 1");
        let ready = node.json_line();
        assert_eq!((&ready["node_id"], ready["ports"].as_array().unwrap().len()), (&before["node_id"], 1));
        assert_eq!(fixture.json("fence shop/orders --key old.key")["end_lsn"], 30);
        fixture.assert_log("shop/orders --key old.key", &fixture.expected("orders"));
    }
}

#[test]
fn a_store_with_a_log_in_each_mode() {
    for fixture in fixtures("store") {
        fixture.assert_has("store/logs/quorum@log", &["/seg/", "/tail/"]);
        fixture.assert_has("store/logs/café=201", &["/seg/", "/slot/"]);
        fixture.assert_has("store/logs/chain@log", &["/seg/", "/blob/"]);
        fixture.assert_prints("list", format!("{BUCKET}\nchain\nquorum\nsharded\n").as_bytes());
        fixture.run("read deleted").exits(3, "");

        let info = fixture.json("info quorum");
        assert_eq!(
            [&info["mode"], &info["fallback"], &info["segment_size"]],
            [&json!("quorum"), &json!("bucket"), &json!(1024)]
        );
        // Its nodes are gone.
        fixture.assert_prints("read quorum", &fixture.expected("quorum"));
        fixture.run("set quorum --mode bucket").ok();
        fixture.assert_log("quorum", &fixture.expected("quorum"));

        let (info, records) = (fixture.json("info LOG"), fixture.expected("bucket"));
        assert_eq!(
            [&info["holds"], &info["first_lsn"], &info["open"]],
            [&json!({ "backup": 4 }), &json!(4), &json!(true)]
        );
        fixture.assert_log("LOG", &records.split_inclusive(|&byte| byte == b'\n').skip(3).collect::<Vec<_>>().concat());

        fixture.assert_log("chain", &fixture.expected("chain"));

        // Each key still leads to the shard that has its record.
        let mut shards = [0, 1].map(|index| fixture.expected(&format!("shard-{index}")));
        for key in 'a'..='h' {
            let name = fixture.json(&format!("info sharded --shard-key {key}"))["name"].take();
            shards[usize::from(name == "sharded/@1")].extend(fixture.expected(&format!("key-{key}")));
        }
        (0..2).for_each(|index| fixture.assert_log(&format!("sharded/@{index}"), &shards[index]));
    }
}

#[test]
fn a_log_without_times_goes_on_with_them() {
    let fixture = fixtures("store").into_iter().find(|it| it.is_of_first_release).unwrap();
    fixture.run("set quorum --mode bucket").ok();
    for (log, folder) in [("quorum", "quorum@log"), ("LOG", "café=201"), ("chain", "chain@log")] {
        let old = fixture.run(&format!("read {log}")).quiet();
        let new = "a record that is worth compressing\n".repeat(50);
        fixture.spawn(&format!("append {log} --take-over --atomic")).finish(&new).ok();
        let printed = fixture.run(&format!("read {log} --json")).quiet();
        let is_untimed = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["time"].is_null());
        assert!(is_untimed.eq(old.lines().map(|_| true).chain([false; 50])), "{log}");
        for (option, expected) in [("--since 1970-01-01T00:00:00Z", &new), ("--until 1h", &old)] {
            assert!(fixture.run(&format!("read {log} {option}")).exits(0, "before btrlog kept times") == *expected);
        }
        assert_eq!(fixture.json(&format!("verify {log}"))["ok"], true);

        let inspect =
            |path| Process::spawn(btrlog(fixture.directory.path()).args(["inspect", "--json"]).arg(path)).wait().json();
        let segments: Vec<_> =
            files::find(fixture.path("store/logs").join(folder), "/seg/").into_iter().map(inspect).collect();
        let first = segments.iter().find(|it| it["version"] == 1).unwrap();
        assert!(first["last_time"].is_null() && first["sections"][0]["size"] == first["blocks"][0]["size"], "{first}");
        // A chain keeps its newest records in its manifest.
        assert!(log == "chain" || segments.iter().any(|it| it["version"] == 2 && it["last_time"].is_string()), "{log}");
    }
}

#[test]
fn a_database_and_its_snapshot() {
    for fixture in fixtures("kv") {
        fixture.assert_has("store", &["/app/kv/snapshot/"]);
        let entries = fixture.expected("entries");
        assert_eq!(fixture.json("verify shop")["kv"]["problems"], json!([]));
        for database in ["--db local", "--db primary --log shop"] {
            // Once as it was stored, and once after an opening has written to it.
            fixture.assert_prints(&format!("kv {database} scan"), &entries);
            // A primary that knows its directory takes an unpacked one for a copy.
            let is_copy = database.contains("--log") && !fixture.is_of_first_release;
            fixture.run(&format!("kv {database} shrink{}", if is_copy { " --take-over" } else { "" })).ok();
            fixture.assert_prints(&format!("kv {database} scan"), &entries);
            assert_eq!(fixture.json(&format!("kv {database} check"))["depth"], 2);
            assert_eq!(fixture.json(&format!("kv {database} convert"))["layout"], "packed");
            fixture.assert_prints(&format!("kv {database} scan"), &entries);
            assert_eq!(fixture.json(&format!("kv {database} check"))["depth"], 2);
        }
    }
    // Again, since opening the primary has changed the store.
    for fixture in fixtures("kv") {
        fixture.run("kv --db new --log shop restore").ok();
        fixture.assert_prints("kv --db new --log shop scan", &fixture.expected("entries"));
    }
}

#[test]
fn records_with_times_headers_and_batches_and_their_consumer() {
    let lines = |text: &[u8]| -> Vec<_> {
        let parsed = serde_json::Deserializer::from_slice(text).into_iter::<Value>().map(Result::unwrap);
        parsed.map(|it| ["time", "headers", "ends_batch", "data"].map(|field| it[field].clone())).collect()
    };
    for fixture in fixtures("batches") {
        fixture.assert_has("store/logs/bucket@log", &["/seg/", "/slot/"]);
        assert_eq!(fixture.json("info bucket")["holder"]["name"], "first");
        let expected = lines(&fixture.expected("records"));
        for log in ["bucket", "chain"] {
            let info = fixture.json(&format!("info {log}"));
            assert_eq!([&info["retain_age_s"], &info["retain_size"]], [&json!(7 * 86_400), &json!(1 << 30)]);
            for (option, skipped) in [("--from 1", 0), ("--since 2026-01-01T00:01:00Z", 59), ("--consumer billing", 6)]
            {
                let read = fixture.run(&format!("read {log} --format jsonl {option}")).quiet();
                assert!(lines(read.as_bytes()) == expected[skipped..], "{log} {option}");
            }
            fixture.assert_log(log, &fixture.run(&format!("read {log}")).stdout);
        }
    }
}

#[test]
fn named_tables_in_each_layout() {
    for fixture in fixtures("tables") {
        fixture.run("kv --db restored --log shop restore").ok();
        for database in ["--db packed", "--db sparse", "--db primary --log shop", "--db restored --log shop"] {
            fixture.assert_prints(&format!("kv {database} tables"), b"fruit\n");
            fixture.assert_prints(&format!("kv {database} --table fruit scan"), &fixture.expected("fruit"));
            fixture.run(&format!("kv {database} check")).ok();
        }
    }
}

#[test]
fn the_logs_of_sqlite_databases() {
    for fixture in fixtures("sqlite") {
        for mode in ["wal", "delete"] {
            fixture.assert_has(&format!("store/logs/{mode}@log"), &["/app/sqlite/snapshots/"]);
            assert_eq!(fixture.json(&format!("verify {mode}"))["ok"], true);
            fixture.run(&format!("sqlite restore {mode} --db new-{mode}.db")).ok();
            let restored = rusqlite::Connection::open(fixture.path(format!("new-{mode}.db"))).unwrap();
            let query = "SELECT group_concat(k || '|' || v || char(10), '') FROM t";
            let rows: String = restored.query_row(query, [], |row| row.get(0)).unwrap();
            assert!(rows.as_bytes() == fixture.expected("rows"), "{mode}");
        }
    }
}

#[test]
fn a_postgresql_log_and_its_backup() {
    for fixture in fixtures("postgres") {
        let end = String::from_utf8(fixture.expected("wal-end")).unwrap();
        let info = fixture.json("pg info main");
        assert_eq!((&info["timelines"][0]["end"], info["backups"].as_array().unwrap().len()), (&json!(end.trim()), 1));

        assert_eq!(fixture.json("pg restore main --pgdata data")["wal_end"], end.trim());
        let originals = files::find(fixture.path("expected/data"), "");
        assert!(originals.len() > 40);
        for original in originals {
            let name = original.strip_prefix(fixture.path("expected/data")).unwrap();
            assert!(fs::read(fixture.path("data").join(name)).unwrap() == fs::read(&original).unwrap(), "{name:?}");
        }

        let segments = files::find(fixture.path("expected/wal"), "");
        assert!(segments.len() > 2);
        for segment in segments {
            let name = segment.file_name().unwrap().to_str().unwrap();
            fixture.run(&format!("pg fetch-wal main {name} fetched")).ok();
            let mut original = fs::read(&segment).unwrap();
            original.resize(1 << 20, 0);
            assert!(fs::read(fixture.path("fetched")).unwrap() == original, "{name}");
        }
    }
}
