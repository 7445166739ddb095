//! The real binary, with real node processes.

mod access;
mod compatibility;
mod faults;
mod gateway;
mod harness;
mod history;
mod kv;
mod logs;
mod nodes;
mod pg;
mod stores;
mod tools;

/// Runs each scenario on both drivers with a directory store, and on MinIO.
macro_rules! end_to_end {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use crate::harness::cluster::Setup;

            #[test]
            fn portable() {
                super::$scenario(Setup::PORTABLE);
            }

            #[test]
            #[ignore = "needs io_uring"]
            fn uring() {
                super::$scenario(Setup::URING);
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
