//! The `kv` commands, on a database with a local log.

use std::ffi::OsStr;
use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;

use btrlog_kv::{KEY_SIZE_MAX, VALUE_SIZE_MAX};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, numbered};

/// A directory to run commands in.
pub fn without_nodes() -> Cluster {
    Cluster::start_with(Setup::AUTO, 0, "")
}

/// Lines for `import`, in the order in which `scan` prints them.
pub fn entries(numbers: RangeInclusive<u64>) -> String {
    numbers.map(|number| format!("key{number:08}\t{:0100}\n", number * number)).collect()
}

/// Incompressible, and the same for the same size.
pub fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for (index, chunk) in (0u64..).zip(bytes.chunks_mut(4)) {
        let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        chunk.copy_from_slice(&(mixed ^ mixed >> 29).wrapping_mul(mixed).to_be_bytes()[..chunk.len()]);
    }
    bytes
}

fn files(cluster: &Cluster) -> Vec<String> {
    cluster.directory.path().read_dir().unwrap().map(|it| it.unwrap().file_name().display().to_string()).collect()
}

#[test]
fn keys_are_put_read_and_deleted_with_no_store() {
    let cluster = without_nodes();
    assert_eq!(cluster.run("kv --db new/db put apples 7").quiet(), "");
    assert_eq!(cluster.run("kv get apples --db new/db --cache-size 1M").quiet(), "7\n");
    assert_eq!(cluster.json("kv --db new/db put apples 12"), json!({ "key": "YXBwbGVz", "size": 2 }));
    assert_eq!(cluster.json("kv --db new/db get apples"), json!({ "key": "YXBwbGVz", "value": "MTI=" }));
    assert_eq!(cluster.run("kv --db new/db get apples --raw").quiet(), "12");
    let checked = cluster.json("kv --db new/db check");
    assert!(checked["ok"] == true && checked["entries"] == 1 && checked["bytes"] == 8, "{checked}");
    assert_eq!(cluster.run("kv --db new/db delete apples").quiet(), "");
    assert_eq!(cluster.json("kv --db new/db delete apples")["deleted"], true);
    assert_eq!(cluster.run("kv --db new/db get apples").exits(3, "there is no key \"apples\""), "");
    assert_eq!(cluster.run("kv --db new/db scan").quiet(), "");
    assert_eq!(files(&cluster), ["new"]);
}

#[test]
fn a_sparse_database_is_converted() {
    let cluster = without_nodes();
    cluster.pipe("kv --db a --layout sparse import", entries(1..=20_000)).ok();
    cluster.run("kv --db a --layout packed get key00000001").exits(2, "change it with `kv convert`");
    cluster.run("kv --db a convert --policy paper").exits(2, "only the sparse layout");
    cluster.run("kv --db typo convert").exits(3, "no database");
    let sparse = cluster.json("kv --db a convert --layout sparse")["disk_bytes"].as_u64().unwrap();
    let packed = cluster.json("kv --db a convert");
    assert!(
        packed["layout"] == "packed" && packed["disk_bytes"].as_u64().unwrap() < sparse / 4,
        "{packed} of {sparse}"
    );
    assert_eq!(cluster.run("kv --db a --layout packed scan").quiet(), entries(1..=20_000));
    assert_eq!(files(&cluster), ["a"]);
}

#[test]
fn keys_and_values_are_any_bytes() {
    let cluster = without_nodes();
    cluster.run("kv --db a put -h -1 --json").json();
    assert!(cluster.run("kv put --help").quiet().starts_with("Set a key's value"));
    cluster.run("kv --db a put -- --json --help").quiet();
    Process::spawn(cluster.command("kv --db a put").args([&b"\xff"[..], b"\xfe\t"].map(OsStr::from_bytes))).wait().ok();
    assert_eq!(cluster.run("kv --db a get -h").quiet(), "-1\n");
    let lines = b"--json\t--help\n-h\t-1\n\xff\t\xfe\t\n";
    assert_eq!(cluster.run("kv --db a scan").stdout, lines);

    let binary = noise(100_000);
    cluster.pipe("kv --db a put binary --file -", &binary).quiet();
    Process::spawn(cluster.command("kv --db a put").args(["with\ttab", ""])).wait().quiet();
    let outcome = cluster.run("kv --db a scan");
    outcome.exits(2, "left out 2 keys, starting with \"binary\"");
    assert_eq!(outcome.stdout, lines);

    let jsonl = cluster.run("kv --db a scan --format jsonl").quiet();
    assert_eq!(cluster.pipe("kv --db b import --format jsonl", &jsonl).quiet(), "imported 5 lines\n");
    assert!(cluster.run("kv --db b scan --json").quiet() == jsonl);
    assert!(cluster.run("kv --db b get binary --raw").stdout == binary);
}

#[test]
fn the_limits_are_exact() {
    let (cluster, key) = (without_nodes(), "k".repeat(KEY_SIZE_MAX));
    let (path, mut value) = (cluster.directory.path().join("value"), vec![b'v'; VALUE_SIZE_MAX]);
    fs::write(&path, &value).unwrap();
    cluster.run(&format!("kv --db a put {key} --file value")).quiet();
    assert!(cluster.run(&format!("kv --db a get {key} --raw")).stdout == value);
    value.push(b'v');
    cluster.pipe("kv --db b put k --file -", &value).exits(2, "stdin is over the limit of 64 MiB");
    cluster.pipe("kv --db b import", [b"k\t", &value[..]].concat()).exits(2, "line 1 of the input is over the limit");
}

#[test]
fn mistakes_create_nothing() {
    let (cluster, long) = (without_nodes(), "k".repeat(KEY_SIZE_MAX + 1));
    for (arguments, message) in [
        ("get k", "--db DIR"),
        ("--db a put k", "<VALUE>"),
        ("--db a put k v --file f", "cannot be used with"),
        ("--db a put k --file absent", "\"absent\" cannot be read"),
        (&format!("--db a --log a put {long} v"), "a key of 1025 bytes, over the limit of 1024"),
        (&format!("--db a --log a --take-over get {long}"), "over the limit of 1024"),
        (&format!("--db a delete {long}"), "over the limit of 1024"),
        ("--db a get k --raw --json", "drop --json or --raw"),
        ("--db a scan --format lines --json", "drop --json or --format"),
        ("--db a scan --from b --to a", "swap them"),
        ("--db a snapshot", "add --log NAME"),
        ("--db a restore", "add --log NAME"),
        ("--db a --take-over check", "add --log NAME"),
        ("--db a put k v --without-log", "only for get, scan, tables and check"),
        ("--db a --log a check --without-log", "drop it or --log"),
        ("--db a check --threshold 1K", "--threshold is a setting of policy paper"),
        ("--db a check --policy full-page --delta-segment 64", "--delta-segment is a setting of policy paper"),
        ("--db a --log a check --policy paper --delta-segment 100", "power of two"),
        ("--db a --log a check --policy paper --threshold 5K", "at most 4 KiB"),
        ("--db a --log a check --page-size 4K", "8 KiB or 16 KiB"),
        ("--db a --log a check --cache-size 1K", "1 MiB to 1 TiB"),
        ("--db a --log a check --checkpoint-size 1K", "at least 16 KiB"),
        ("--db a check --sync-interval 0", "above zero"),
    ] {
        cluster.run(&format!("kv {arguments}")).exits(2, message);
        assert!(files(&cluster).iter().all(|name| name == "store"), "{arguments}");
    }
    fs::write(cluster.directory.path().join("notes"), "").unwrap();
    cluster.run("kv --db notes --log a check").exits(2, "is not a directory");
    cluster.run("kv --db . --log a check").exits(2, "and no database");
    cluster.run("kv --db . --log a put k v").exits(2, "choose an empty directory");
    cluster.run("kv --db a --log a restore").exits(3, "log \"a\"");
    assert!(!files(&cluster).contains(&"a".to_owned()));
    cluster.run("kv --db a --log a --take-over check").exits(3, "nothing to take over");
    assert_eq!(cluster.run("list").quiet(), "");
}

#[test]
fn a_scan_takes_what_all_its_bounds_allow() {
    let cluster = without_nodes();
    cluster.pipe("kv --db a import", b"a\t\nb\t\nb1\t\nb2\t\nb\xff\t\nb\xff\xff\t\nc\t\n\xff\t\n").ok();
    let cases: [(&[u8], &[u8]); 10] = [
        (b"--prefix b", b"b b1 b2 b\xff b\xff\xff "),
        (b"--prefix b\xff", b"b\xff b\xff\xff "),
        (b"--prefix \xff", b"\xff "),
        (b"--from b1 --to b2", b"b1 b2 "),
        (b"--to b --reverse", b"b a "),
        (b"--prefix b --from a --to b1", b"b b1 "),
        (b"--prefix b --from b2 --to d --reverse --limit 2", b"b\xff\xff b\xff "),
        (b"--prefix b --from d", b""),
        (b"--prefix c --to a --reverse", b""),
        (b"--limit 0", b""),
    ];
    for (options, keys) in cases {
        let arguments = options.split(|byte| *byte == b' ').map(OsStr::from_bytes);
        let outcome = Process::spawn(cluster.command("kv --db a scan").args(arguments)).wait();
        outcome.quiet();
        let printed = outcome.stdout.escape_ascii().to_string().replace("\\t\\n", " ");
        assert_eq!(printed, keys.escape_ascii().to_string(), "{}", options.escape_ascii());
    }
}

#[test]
fn any_settings_read_what_others_wrote() {
    let cluster = without_nodes();
    let settings = [
        "--page-size 16K --release zero --cache-size 1M --checkpoint-size 64K",
        "--policy paper --threshold 1K --delta-segment 64 --release trim",
        "--policy full-page --sync-interval 1h",
    ];
    for (round, options) in (0..).zip(settings) {
        cluster.pipe(&format!("kv --db a import {options}"), entries(round * 4000 + 1..=round * 4000 + 5000)).ok();
    }
    cluster.run("kv --db a check --page-size 8K").exits(2, "page");
    cluster.pipe("kv --db a put large --file -", noise(4 << 20)).quiet();
    let before = cluster.json("kv --db a shrink")["disk_bytes"].as_u64().unwrap();
    cluster.run("kv --db a delete large").quiet();
    let after = cluster.json("kv --db a shrink")["disk_bytes"].as_u64().unwrap();
    assert!(after + (3 << 20) < before, "{before} bytes became {after}");
    assert!(cluster.run("kv --db a scan").quiet() == entries(1..=13_000));
    assert_eq!(cluster.json("kv --db a check")["entries"], 13_000);
}

#[test]
fn import_takes_untidy_files() {
    let cluster = without_nodes();
    let input = "\u{feff}a\t1\t2\r\n\r\n \n\t\t\nb\t\nc\told\nc\t new ";
    assert_eq!(cluster.pipe("kv --db a import --acks --json", input).quiet(), "1\n5\n6\n7\n");
    assert_eq!(cluster.pipe("kv --db b import --json", input).json(), json!({ "count": 4, "last_line": 7 }));
    for name in ["a", "b"] {
        assert_eq!(cluster.run(&format!("kv --db {name} scan")).quiet(), "a\t1\t2\nb\t\nc\t new \n");
    }
    assert_eq!(cluster.run("kv --db a import").quiet(), "imported 0 lines\n");
    cluster.pipe("kv --db a import", b"\xff\xfea\0\t\0").exits(2, "line 1 of the input starts like UTF-16");
    cluster.pipe("kv --db a import", "a\t1\rb\t2\r").exits(2, "line 1 of the input has a carriage return");
    cluster.pipe("kv --db a import", r#"{"key":"","value":""}"#).exits(2, "add --format jsonl");
    cluster.pipe("kv --db a import --format jsonl", "\n{\"key\":\"YQ\"}").exits(2, "line 2 of the input is not an");
    cluster.pipe("kv --db a import --format jsonl", r#"{"key":"YQ","value":"?"}"#).exits(2, "value that is not base64");
}

#[test]
fn a_bad_line_is_named_and_those_before_it_stay() {
    let (cluster, long) = (without_nodes(), "k".repeat(KEY_SIZE_MAX + 1) + "\tv");
    for (name, count, bad, options) in
        [("a", 30_000, "no tab", ""), ("b", 3, &long, "--acks"), ("c", 3, "a,b", "--sync-interval 1h")]
    {
        let outcome =
            cluster.pipe(&format!("kv --db {name} import {options}"), format!("{}{bad}\nz\t1\n", entries(1..=count)));
        let printed = outcome.exits(1, &format!("line {} of the input has", count + 1));
        outcome.exits(1, &format!("everything up to line {count} is committed"));
        assert_eq!(printed, if options == "--acks" { numbered(1..=count) } else { String::new() });
        assert!(cluster.run(&format!("kv --db {name} scan")).quiet() == entries(1..=count));
    }
}

#[test]
fn an_import_keeps_others_out_until_ctrl_c() {
    let cluster = without_nodes();
    let mut importer = cluster.spawn("kv --db a import --acks");
    assert_eq!(importer.commit("a\t1"), 1);
    cluster.run("kv --db a put a 2").exits(4, "in use by another process");
    importer.send("b\thalf a li");
    assert_eq!(importer.stop(Signal::INT).ends_by(Signal::INT), "");
    assert_eq!(cluster.run("kv --db a scan").quiet(), "a\t1\n");
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    let cluster = without_nodes();
    cluster.pipe("kv --db a import", entries(1..=2000)).ok();
    for command in ["scan", "get key00000001", "check"] {
        let (_, writer) = std::io::pipe().unwrap();
        Process::spawn_into(&mut cluster.command(&format!("kv --db a {command}")), writer.into()).wait().quiet();
    }
}
