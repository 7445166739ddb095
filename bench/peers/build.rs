//! `ROCKSDB_LIB_DIR` names a directory with another `librocksdb.so` than the system's.

fn main() {
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    if let Some(directory) = std::env::var("ROCKSDB_LIB_DIR").ok().filter(|directory| !directory.is_empty()) {
        let is_valid = directory.starts_with('/') && std::path::Path::new(&directory).join("librocksdb.so").exists();
        assert!(is_valid, "ROCKSDB_LIB_DIR must be the absolute path of a directory with librocksdb.so");
        println!("cargo::rustc-link-search=native={directory}");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }
}
