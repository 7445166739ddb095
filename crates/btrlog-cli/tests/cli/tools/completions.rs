//! `completions`.

use std::process::Command;

use crate::harness::process::{Process, btrlog, scratch};

#[test]
fn every_shell_gets_a_script_and_no_store_is_made() {
    let directory = scratch();
    let run = |shell| Process::spawn(btrlog(directory.path()).args(["completions", shell])).wait();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = run(shell).quiet();
        assert!(script.contains("force-close") && script.contains("take-over"), "{shell}");
    }
    run("tcsh").exits(2, "bash");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn bash_completes_subcommands_flags_and_values() {
    let directory = scratch();
    let script = Process::spawn(btrlog(directory.path()).args(["completions", "bash"])).wait().quiet();
    std::fs::write(directory.path().join("script"), script).unwrap();
    // Calls the function that the script has registered, as bash does at a tab.
    let tab = r#"source ./script
        [[ $(complete -p btrlog) =~ -F\ ([^ ]+) ]] || exit 1
        COMP_WORDS=(btrlog "$@") COMP_CWORD=$#
        "${BASH_REMATCH[1]}" btrlog "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("doc", "doctor"),
        ("store ch", "check"),
        ("status --wa", "--watch"),
        ("force-close a --y", "--yes"),
        ("hold set a b --a", "--at"),
        ("read a --format js", "jsonl"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["--norc", "-c", tab, "bash"]).args(typed.split(' ')).current_dir(directory.path());
        assert_eq!(Process::spawn(&mut bash).wait().ok().trim_end(), offered, "{typed}");
    }
}
