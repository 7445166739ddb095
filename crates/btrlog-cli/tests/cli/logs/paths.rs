//! Paths and names as people type them.

use std::fs;

use crate::harness::process::{Outcome, Process, btrlog, scratch};

#[test]
fn a_tilde_that_no_shell_has_seen_means_home() {
    let (here, home) = (scratch(), scratch());
    let run = |arguments: &str| -> Outcome {
        let mut command = btrlog(here.path());
        Process::spawn(command.env("HOME", home.path()).env("BTRLOG_KEY_FILE", "~/secret").args(arguments.split(' ')))
            .finish("")
    };
    run("key init --out=~/secret").ok();
    run("create a --store=~/store/").ok();
    run("kv --db=~/db put k v").ok();
    fs::write(home.path().join("prices"), run("cost --print-prices").ok()).unwrap();
    assert_eq!(run("cost --prices=~/prices").ok(), run("cost").ok());
    fs::write(home.path().join("node.toml"), "threads = 'many'").unwrap();
    run("node --config=~/node.toml").exits(2, "line 1");
    for made in ["secret", "store", "db"] {
        assert!(home.path().join(made).exists(), "{made}");
    }
    assert_eq!(here.path().read_dir().unwrap().count(), 0);
    let mut homeless = btrlog(here.path());
    Process::spawn(homeless.env_remove("HOME").args(["kv", "--db=~/db", "get", "k"]))
        .wait()
        .exits(2, "HOME is not set");
}

#[test]
fn spaces_accents_and_trailing_slashes_change_nothing() {
    let here = scratch();
    let run = |store: &str, arguments: &[&str], input: &str| {
        Process::spawn(btrlog(here.path()).args(["--store", store]).args(arguments)).finish(input).ok()
    };
    run("mes données", &["create", "café crème/été"], "");
    run("./mes données//", &["append", "café crème/été"], "a\n");
    let url = format!("file://{}/mes%20donn%C3%A9es/", here.path().display());
    assert_eq!(run(&url, &["read", "café crème/été"], ""), "a\n");
    run("mes données", &["kv", "--db", "ma base/", "--log", "été", "import"], "clé\tà\n");
    assert_eq!(run(&url, &["kv", "--db", "ma base", "--log", "été", "get", "clé"], ""), "à\n");
}
