//! The rules of CONTRIBUTING.md about which code may use which.

use std::fs;
use std::path::{Path, PathBuf};

use btrlog_shape::Source;

const INTEGRATIONS: [&str; 6] =
    ["btrlog-c", "btrlog-gateway", "btrlog-kv", "btrlog-pg", "btrlog-slatedb", "btrlog-sqlite"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn crates_in(folder: &str) -> Vec<PathBuf> {
    let crates: Vec<_> = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!crates.is_empty());
    crates
}

fn sources() -> impl Iterator<Item = (PathBuf, Source)> {
    let sources = [crates_in("crates"), crates_in("testing")].concat().into_iter().map(|path| path.join("src"));
    sources.filter(|src| src.exists()).map(|src| (src.clone(), Source::read(&src)))
}

/// The workspace's own crates that `path` needs to be built.
fn own_dependencies(path: &Path) -> Vec<String> {
    let manifest: toml::Table = toml::from_str(&fs::read_to_string(path.join("Cargo.toml")).unwrap()).unwrap();
    let names = manifest.get("dependencies").into_iter().flat_map(|table| table.as_table().unwrap().keys());
    names.filter(|name| name.starts_with("btrlog")).cloned().collect()
}

#[test]
fn no_crate_has_a_cycle_of_modules_or_a_question_with_an_effect() {
    for (path, source) in sources() {
        assert_eq!(source.cyclic_modules(), [""; 0], "in {}: {:#?}", path.display(), source.uses);
        assert_eq!(source.impure_questions, [""; 0], "in {}: name these for what they do", path.display());
    }
}

#[test]
fn the_protocol_has_the_layers_that_its_first_page_shows() {
    let src = root().join("crates/btrlog-proto/src");
    let page = fs::read_to_string(src.join("lib.rs")).unwrap();
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with("//! |")).collect();
    let layer = |module: &str| {
        let row = rows.iter().position(|row| row.contains(&format!("`{module}`")));
        row.unwrap_or_else(|| panic!("the table in lib.rs lacks `{module}`"))
    };
    for (module, uses) in &Source::read(&src).uses {
        for used in uses {
            assert!(layer(used) <= layer(module), "`{module}` uses `{used}`, which lies above it");
            assert!(layer(module) != layer("quorum") || layer(used) < layer(module), "`{module}` uses another mode");
        }
    }
}

#[test]
fn integrations_use_only_the_public_client() {
    for name in INTEGRATIONS {
        let path = root().join("crates").join(name);
        // Files and direct I/O are no privilege: any program can do the same.
        let mut dependencies = own_dependencies(&path);
        dependencies.retain(|dependency| dependency != "btrlog-io");
        assert_eq!(dependencies, ["btrlog"], "{name}");
        let paths = Source::read(&path.join("src")).paths;
        assert_eq!(paths.iter().find(|path| path.starts_with("btrlog::internal")), None, "{name}");
    }
}

#[test]
fn the_product_needs_nothing_that_only_tests_it() {
    for path in crates_in("crates") {
        for dependency in own_dependencies(&path) {
            assert!(root().join("crates").join(&dependency).exists(), "{} needs {dependency}", path.display());
        }
    }
}

#[test]
fn a_cycle_is_found_through_any_spelling_but_not_through_tests() {
    let src = tempfile::tempdir().unwrap();
    fs::create_dir(src.path().join("b")).unwrap();
    for (name, text) in [
        ("lib.rs", "mod a; mod b; mod c; mod d; pub use c::C; pub use other::a::Foreign;"),
        ("a.rs", "use crate::{b::B, d::D}; fn is_due(at: &mut u64) {} fn is_late(at: &u64) {}"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", "fn f() { super::super::C::new(); }"),
        ("c.rs", "struct C(crate::a::A);"),
        ("d.rs", "use crate::Foreign; #[cfg(test)] mod tests { use crate::a::A; }"),
    ] {
        fs::write(src.path().join(name), text).unwrap();
    }
    let source = Source::read(src.path());
    assert_eq!(source.cyclic_modules(), ["a", "b", "c"]);
    assert_eq!(source.impure_questions, ["a::is_due"]);
}
