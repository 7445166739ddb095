//! A node's options from a file and from variables.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::process::{Outcome, Process, btrlog, scratch};
use crate::harness::scrape::Endpoint;

fn spawn(directory: &Path, variables: &[(&str, &str)], arguments: &str) -> Process {
    let mut command = btrlog(directory);
    command.args(arguments.split_whitespace()).arg("--exit-with-stdin").envs(variables.iter().copied());
    Process::spawn(&mut command)
}

fn with_file(content: impl AsRef<[u8]>) -> Outcome {
    let directory = scratch();
    fs::write(directory.path().join("node.toml"), content).unwrap();
    spawn(directory.path(), &[], "node --config node.toml").wait()
}

#[test]
fn a_file_from_windows_runs_a_node_with_paths_beside_it() {
    let root = scratch();
    let etc = root.path().join("etc");
    fs::create_dir(&etc).unwrap();
    let content = "\u{feff}# A node\ndir = 'data'\nstore = \"store\"\njournal = '~/disk'\njournal_size = \"64 mb\"\n\
        threads = 1\ntimeout = 90\nflush-age = 1.5\nmetrics = 'localhost:0'\nio = 'portable'\njson = true\npin = false\n";
    fs::write(etc.join("node.toml"), content.replace('\n', "\r\n")).unwrap();
    let variables = [("BTRLOG_CONFIG", "etc/node.toml"), ("HOME", root.path().to_str().unwrap())];
    let node = spawn(root.path(), &variables, "node");
    let ready = node.json_line();
    assert_eq!(ready["io"], "portable");
    assert!(etc.join("data/identity").exists() && etc.join("store").is_dir());
    assert_eq!(fs::metadata(root.path().join("disk")).unwrap().len() >> 20, 64);
    assert_eq!(Endpoint(ready["metrics"].as_str().unwrap().into()).scrape().sum("btrlog_flush_age_seconds"), 1.5);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let root = scratch();
    let content = "dir = 'file'\nzone = 'file'\nstore = 'file-store'\nmemory-only = true\nlog-format = 'json'";
    fs::write(root.path().join("node.toml"), content).unwrap();
    for (variable, has_flags, winner) in [("", false, "file"), ("variable", false, "variable"), ("other", true, "flag")]
    {
        let store = if variable.is_empty() { String::new() } else { format!("{variable}-store") };
        let variables = [
            ("BTRLOG_DIR", variable),
            ("BTRLOG_ZONE", variable),
            ("BTRLOG_STORE", &store),
            ("BTRLOG_THREADS", ""),
            ("BTRLOG_PORT", "udp://127.0.0.1:7400"),
            ("BTRLOG_METRICS_PORT", "tcp://127.0.0.1:7401"),
        ];
        let (before, after) = if has_flags { ("--store flag-store", "--dir flag --zone flag") } else { ("", "") };
        let node = spawn(root.path(), &variables, &format!("{before} node --config node.toml {after}"));
        node.line();
        let stderr = node.stop(Signal::TERM).stderr;
        let lines: Vec<Value> = stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!([&lines[0]["dir"], &lines[1]["zone"]], [winner, winner]);
        assert!(root.path().join(format!("{winner}-store")).is_dir());
    }
    let variables = [("BTRLOG_MEMORY_ONLY", "0"), ("BTRLOG_JOURNAL_SIZE", "64M"), ("BTRLOG_DIR", "disk")];
    spawn(root.path(), &variables, "node --config node.toml").line();
    assert!(root.path().join("disk/journal").exists() && !root.path().join("file/journal").exists());
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    for (line, message) in [
        ("jurnal_size = 1", "line 3: unknown key `jurnal_size`; did you mean `journal-size`?"),
        ("BTRLOG_ZONE = 'a'", "did you mean `zone`?"),
        ("data-dir = 'a'", "did you mean `dir`?"),
        ("xyzzy = 1", "line 3: unknown key `xyzzy`; the keys are"),
        ("restless = true", "line 3: unknown key `restless`"),
        ("[node]\nzone = 'a'", "line 3: unknown key `node`: the file has no tables"),
        ("config = 'a'", "line 3: `config` cannot be set here"),
        ("pin = 'yes'", "line 3: `pin`: its type is string; expected true or false"),
        ("zone = 1", "line 3: `zone`: its type is integer"),
        ("threads = [1]", "line 3: `threads`: its type is array"),
        ("threads = -1", "line 3: `threads`: \"-1\" is invalid"),
        ("timeout = 'soon'", "line 3: `timeout`: \"soon\" is invalid: expected a duration"),
        ("listen = 7400", "line 3: `listen`: \"7400\" is invalid"),
        ("log-level = 'loud'", "line 3: `log-level`: \"loud\" is invalid: choose one of error, warn"),
        ("journal = ''", "line 3: `journal`: it is empty"),
        ("journal-size = 1GiB", "line 3: "),
        ("dir = 'again'", "line 3: duplicate key"),
        ("flush-age = 1\nflush_age = 2", "line 4: `flush_age` is set twice"),
        ("threads = 0", "(--threads is set by config file node.toml, line 3)"),
        ("journal-size = 1", "(--journal-size is set by config file node.toml, line 3)"),
        ("store = 's3:/bucket'", "must be followed by"),
    ] {
        assert_eq!(with_file(format!("dir = 'a'\n\n{line}\n")).exits(2, message), "");
    }
    with_file("zone = 'a'").exits(2, "--dir");
}

#[test]
fn a_file_that_is_no_config_and_a_wrong_variable_are_named() {
    with_file(b"zone = 'z\xfcrich'").exits(2, "config file node.toml: it is not UTF-8");
    with_file(b"d\0i\0r\0").exits(2, "config file node.toml: it is not UTF-8");
    let utf16: Vec<u8> = "\u{feff}\nxyzzy = 1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    with_file(utf16).exits(2, "line 2: unknown key `xyzzy`");
    let root = scratch();
    for (variable, value, message) in [
        ("BTRLOG_CONFIG", "missing", "config file missing: it cannot be read"),
        ("BTRLOG_CONFIG", ".", "config file .: it cannot be read"),
        ("BTRLOG_CONFIG", "/dev/zero", "larger than 1 MiB"),
        ("BTRLOG_JOURNAL_SIZE", "big", "variable BTRLOG_JOURNAL_SIZE: \"big\" is invalid: expected a size"),
        ("BTRLOG_PIN", "maybe", "variable BTRLOG_PIN: expected true or false"),
        ("BTRLOG_SPIN", "1h", "(--spin is set by BTRLOG_SPIN)"),
    ] {
        spawn(root.path(), &[(variable, value)], "node --dir a").wait().exits(2, message);
    }
}

#[test]
fn a_mistake_is_a_json_line_wherever_json_was_asked_for() {
    let root = scratch();
    for outcome in [
        with_file("nope = 1\nlog_format = 'json'"),
        with_file("log-format = 'json'\nnope"),
        spawn(root.path(), &[], "node --nope --log-format=json").wait(),
        spawn(root.path(), &[("BTRLOG_LOG_FORMAT", "json")], "node").wait(),
    ] {
        let line: Value = serde_json::from_str(&outcome.stderr).unwrap_or_else(|_| panic!("{}", outcome.stderr));
        assert!(outcome.code == Some(2) && line["level"] == "error" && line["exit_code"] == 2);
    }
}

#[test]
fn the_nodes_of_dev_ignore_these_variables() {
    let root = scratch();
    let mut command = btrlog(root.path());
    command.envs([("BTRLOG_CONFIG", "missing"), ("BTRLOG_LISTEN", "nonsense"), ("BTRLOG_LOG_LEVEL", "debug")]);
    let outcome = Process::spawn(command.args("dev --nodes 1 --memory-only -- true".split(' '))).wait();
    outcome.ok();
    assert!(!outcome.stderr.contains("INFO"), "{}", outcome.stderr);
}
