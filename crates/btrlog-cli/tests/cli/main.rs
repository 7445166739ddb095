//! The real binary, with real node processes.

mod cluster;
mod files;
mod ledger;
mod load;
mod network;
mod postgres;
mod process;
mod scrape;

mod addresses;
mod bench;
mod bench_kv;
mod chaos;
mod commands;
mod completions;
mod cost;
mod dashboards;
mod doctor;
mod durability;
mod errors;
mod inspect;
mod inspect_journal;
mod keys;
mod kv;
mod kv_faults;
mod kv_log;
mod kv_snapshots;
mod local;
mod membership;
mod modes;
mod monitoring;
mod newer;
mod node_log;
mod node_options;
mod nodes;
mod pg_connect;
mod pg_drill;
mod pg_restore;
mod pg_stream;
mod providers;
mod relocation;
mod rolling;
mod security;
mod store_bench;
mod store_check;
mod stores;
mod streams;
mod tenants;
mod threads;
mod watch;
mod zones;

/// Runs each scenario on both drivers with a directory store, and on MinIO.
macro_rules! end_to_end {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use crate::cluster::Setup;

            #[test]
            fn portable() {
                super::$scenario(Setup::PORTABLE);
            }

            #[test]
            fn uring() {
                Setup::with_uring(super::$scenario);
            }

            #[test]
            #[ignore = "needs MinIO: run it under .ci/with-minio"]
            fn minio() {
                super::$scenario(Setup::MINIO);
            }
        }
    )*};
}
pub(crate) use end_to_end;
