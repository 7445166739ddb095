//! The two promises of `docs/operating/compatibility.md`.

pub mod fixtures;
pub mod interface;
pub mod newer;

fn folder() -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../compatibility")
}
