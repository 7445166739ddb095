//! Each example runs, and prints what it should.

use std::process::Command;

#[test]
fn each_example_prints_what_it_should() {
    let examples = [
        (env!("CARGO_BIN_EXE_append"), "committed 100 records\n"),
        (env!("CARGO_BIN_EXE_recover"), "replayed 1: debit a 10\nreplayed 2: credit b 10\nthe old writer is Fenced\n"),
        (
            env!("CARGO_BIN_EXE_follow"),
            "the replica has: from the first writer\nthe replica has: from the second writer\n",
        ),
        (env!("CARGO_BIN_EXE_snapshot"), "the log starts at 3\nrecovered: one two three\nthe old writer is Fenced\n"),
        (env!("CARGO_BIN_EXE_key-value"), "sold/apples = 3\nstock/apples = 4\n"),
    ];
    for (program, expected) in examples {
        let output = Command::new(program).output().unwrap();
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{program}");
    }
}
