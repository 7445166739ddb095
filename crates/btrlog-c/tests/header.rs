//! The committed header against the source. `.ci/check-c` runs the tests that are written in C.

use std::path::Path;

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate().unwrap();
    bindings.write(&mut generated);

    let (committed, fresh) = (root.join("include/btrlog.h"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("btrlog.h"));
    std::fs::write(&fresh, &generated).unwrap();
    assert!(
        std::fs::read(&committed).is_ok_and(|committed| committed == generated),
        "the header differs from the source. If old programs still work with the change, run\n  cp {} {}",
        fresh.display(),
        committed.display()
    );
}
