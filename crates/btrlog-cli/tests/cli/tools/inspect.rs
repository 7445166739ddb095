//! `inspect`, on the objects and documents of a store, and on files that are neither.

use std::fs;
use std::path::{Path, PathBuf};

use btrlog_proto::Rng;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{Outcome, Process, numbered};

#[track_caller]
pub fn inspect(cluster: &Cluster, path: impl AsRef<Path>, options: &str) -> Outcome {
    Process::spawn(cluster.command(&format!("inspect {options}")).arg(path.as_ref())).wait()
}

#[track_caller]
pub fn described(cluster: &Cluster, path: impl AsRef<Path>, code: i32, message: &str) -> Value {
    let description: Value = serde_json::from_str(&inspect(cluster, path, "--json").exits(code, message)).unwrap();
    assert_eq!(description["ok"], code == 0);
    description
}

/// The log `a` with the records 1 to 300 in one segment, and a copy of that under another name.
fn one_segment(settings: &str) -> (Cluster, PathBuf) {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run(&format!("create a {settings}")).ok();
    cluster.pipe("append a", numbered(1..=300)).ok();
    let copy = cluster.directory.path().join("download (1)");
    fs::copy(&files::find(&cluster.store, "/seg/")[0], &copy).unwrap();
    (cluster, copy)
}

#[test]
fn a_segment_is_described_and_printed_as_read_does() {
    let (cluster, copy) = one_segment("");
    let segment = described(&cluster, &copy, 0, "");
    let manifest = described(&cluster, "store/logs/a@log/manifest", 0, "");
    assert_eq!((&segment["kind"], &manifest["kind"]), (&json!("segment"), &json!("manifest")));
    assert_eq!(segment["log_id"], manifest["document"]["log_id"]);
    assert_eq!([&segment["first_lsn"], &segment["last_lsn"], &segment["intact_records"]], [1, 300, 300]);
    let size = 300 * 16 + numbered(1..=300).len() - 300;
    assert_eq!(segment["sections"], json!([{ "epoch": 1, "first_lsn": 1, "last_lsn": 300, "size": size }]));
    assert_eq!([&segment["version"], &segment["block_count"], &segment["records_size"]], [2, 1, size]);
    assert!(segment["blocks"][0]["compressed"] == true && segment["size"].as_u64().unwrap() < size as u64 / 2);
    let time = |options| cluster.json(&format!("read a {options}"))["time"].take();
    assert_eq!([&segment["first_time"], &segment["last_time"]], [&time("--to 1"), &time("--last 1")]);
    assert!(inspect(&cluster, &copy, "").quiet().contains("epoch 1, records 1..300, 5.5 KiB"));
    assert!(inspect(&cluster, &copy, "").quiet().contains("1..300: 300 of 300 pass"));
    for format in ["--format lines", "--format raw", "--format jsonl", "--json"] {
        let expected = cluster.run(&format!("read a {format}")).quiet();
        assert_eq!(inspect(&cluster, &copy, &format!("--records {format}")).quiet(), expected);
    }
    inspect(&cluster, &copy, "--records --log a").exits(2, "drop --log");
    inspect(&cluster, &copy, "--records --json --format raw").exits(2, "--json");

    let original = &files::find(&cluster.store, "/seg/")[0];
    described(&cluster, original, 0, "");
    let misplaced = original.with_file_name(format!("{:020}-{:020}-1", 301, 2));
    fs::copy(original, &misplaced).unwrap();
    described(&cluster, misplaced, 8, "promises records 2..301");
}

#[test]
fn damage_to_a_segment_is_named_and_the_rest_is_saved() {
    let (cluster, copy) = one_segment("--compression none");
    let intact = fs::read(&copy).unwrap();
    // Counted from the end, since a search for "150" can also match a checksum, which depends on the log's random id.
    let record = intact.len() as u64 - 150 * (16 + 3) - 3;
    assert_eq!(&intact[record as usize..][..3], b"150");
    let salvage = |message| {
        let records = inspect(&cluster, &copy, "--records").exits(8, message);
        fs::write(&copy, &intact).unwrap();
        records
    };
    files::flip(&copy, record, 1);
    assert_eq!(described(&cluster, &copy, 8, "records 150..150 ")["intact_records"], 299);
    assert_eq!(salvage("records 150..150 "), numbered(1..=149) + &numbered(151..=300));
    files::flip(&copy, record - 16, 4);
    assert_eq!(salvage("records 150..300 "), numbered(1..=149));
    files::truncate(&copy, record);
    assert_eq!(salvage("cut short"), numbered(1..=149));
    for tag_byte in [0, 3, 4] {
        files::flip(&copy, tag_byte, 2);
        assert_eq!(salvage("the header is damaged"), numbered(1..=300));
    }
    files::truncate(&copy, 1 << 36);
    assert_eq!(salvage("too long"), numbered(1..=300));
}

#[test]
fn a_damaged_compressed_block_is_explained_and_the_others_are_saved() {
    let (cluster, copy) = one_segment("--segment-size 8K");
    let (intact, blocks) = (fs::read(&copy).unwrap(), described(&cluster, &copy, 0, "")["blocks"].take());
    let number = |block: usize, field: &str| blocks[block][field].as_u64().unwrap();
    assert!(blocks.as_array().unwrap().len() == 3 && blocks[1]["compressed"] == true, "{blocks}");
    let (second, third) = (number(1, "first_lsn"), number(2, "first_lsn"));
    let in_second = intact.len() as u64 - number(2, "size") - 5;
    let salvage = |message| {
        let records = inspect(&cluster, &copy, "--records").exits(8, message);
        fs::write(&copy, &intact).unwrap();
        records
    };
    files::flip(&copy, in_second, 1);
    assert_eq!(salvage("checksum is wrong"), numbered(1..=second - 1) + &numbered(third..=300));
    files::truncate(&copy, in_second);
    assert_eq!(salvage("are missing, because the block at byte"), numbered(1..=second - 1));
    // The size that the first block's row states, behind the fixed part, the two counts, one section and its own count.
    files::alter(&copy, 0, |header| {
        header[28 + 8 + 12 + 5] -= 4;
        files::repair(header);
    });
    assert_eq!(salvage("does not inflate to its stated size"), numbered(second..=300));
}

#[test]
fn a_block_of_several_epochs_gives_each_its_size_and_its_headers() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("create a").ok();
    let line = "{\"data\":\"YQ==\",\"headers\":[{\"name\":\"n\",\"value\":\"v\"}]}\n";
    (1..=8).for_each(|count| _ = cluster.pipe("append a --format jsonl --atomic", line.repeat(count)).ok());
    cluster.run("tidy a").ok();
    let merged = &files::find(&cluster.store, "/seg/")[0];
    let segment = described(&cluster, merged, 0, "");
    let sizes = segment["sections"].as_array().unwrap().iter().map(|it| it["size"].as_u64().unwrap());
    assert!(segment["block_count"] == 1 && sizes.eq((1..=8).map(|count| count * (16 + 4 + 10 + 1))), "{segment}");
    let printed = inspect(&cluster, merged, "--records --json").quiet();
    assert!(printed.contains("\"headers\"") && printed == cluster.run("read a --json").quiet());
}

#[test]
fn slots_seals_and_documents_are_recognised() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    cluster.run("create a --mode bucket").ok();
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("first");
    let slot = &files::find(&cluster.store, "/slot/")[0];
    assert_eq!(described(&cluster, slot, 0, "")["kind"], "slot");
    assert_eq!(inspect(&cluster, slot, "--records").exits(0, "committed only if"), "first\n");

    writer.finish("").ok();
    let path = &files::find(&cluster.store, "/slot/")[0];
    let seal = described(&cluster, path, 0, "");
    assert!(seal["kind"] == "seal" && seal["epoch"] == 1 && seal["slot"] == 1, "{seal}");
    inspect(&cluster, path, "--records").exits(2, "holds no records");
    files::flip(path, 20, 1);
    described(&cluster, path, 8, "the seal is damaged");

    let body = &files::find(&cluster.store, ".registry.doc/body")[0];
    for path in [Path::new("store/registry"), body.parent().unwrap(), body] {
        assert_eq!(described(&cluster, path, 0, "")["document"]["nodes"][0]["id"], cluster.nodes[0].id());
    }
    assert!(inspect(&cluster, "node-0", "").quiet().contains("memory-only"));
    assert_eq!(described(&cluster, "node-0/identity", 0, "")["kind"], "identity");

    cluster.run("create chain --mode chain").ok();
    let mut appender = cluster.spawn("append chain --acks");
    appender.commit("inline");
    assert_eq!(inspect(&cluster, "store/logs/chain@log/manifest", "--records").quiet(), "inline\n");
    files::flip(body, 40, 1);
    described(&cluster, body, 8, "checksum");
}

#[test]
fn what_is_not_ours_is_refused_and_no_store_is_made() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let path = cluster.directory.path().join("file");
    inspect(&cluster, &path, "").exits(3, "no such file");
    inspect(&cluster, ".", "").exits(2, "not a node's");
    inspect(&cluster, "/dev/zero", "").exits(2, "neither a file nor");
    fs::write(&path, "").unwrap();
    inspect(&cluster, &path, "").exits(2, "it is empty");
    files::truncate(&path, 1 << 36);
    inspect(&cluster, &path, "--records").exits(2, "not a file that btrlog");
    for (start, code) in
        [("btrlog-data\n", 2), ("btrlog-manifest 1 ", 8), ("bLS\x01\0\0\0\0\x7f\x7f\x7f\x7f", 8), ("bLM", 8)]
    {
        fs::write(&path, start).unwrap();
        inspect(&cluster, &path, "").exits(code, "");
        files::truncate(&path, 1 << 36);
        inspect(&cluster, &path, "").exits(code, "");
    }
    assert!(!Path::new(&cluster.store).exists());
}

#[test]
fn mangled_files_never_pass_or_panic() {
    let (cluster, copy) = one_segment("");
    let samples = ["/seg/", "/slot/", "/body-"].map(|part| fs::read(&files::find(&cluster.store, part)[0]).unwrap());
    let seed = std::env::var("BTRLOG_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("BTRLOG_SEED={seed}");
    let mut rng = Rng::from_seed(seed);
    for round in 0..60 {
        let sample = &samples[round % samples.len()];
        let mut bytes = sample.clone();
        // Mostly in the header, where the lengths are.
        let at = rng.below(bytes.len().min(if round % 2 == 0 { 60 } else { usize::MAX }) as u64) as usize;
        match rng.below(3) {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << rng.below(8),
            _ => bytes[at..].fill_with(|| rng.word() as u8),
        }
        fs::write(&copy, &bytes).unwrap();
        let outcome = inspect(&cluster, &copy, if round % 4 == 0 { "--records" } else { "" });
        // A document's checksum leaves out its version.
        let is_refused = matches!(outcome.code, Some(2 | 8)) || sample[1] == b't' && outcome.code == Some(1);
        assert!(is_refused || bytes == *sample, "round {round}: exit {:?}: {}", outcome.code, outcome.stderr);
    }
}
