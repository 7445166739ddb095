use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use btrlog::blocking::{Client, Log};
pub use btrlog::testing::Cluster;
use btrlog::{ClientOptions, LogOptions};

/// Most tests have one log, named `log`.
pub trait OneLog {
    fn client_with(&self, options: ClientOptions) -> Client;

    /// The log's files of one kind, in order.
    fn objects(&self, kind: &str) -> Vec<PathBuf>;

    fn client(&self) -> Client {
        self.client_with(ClientOptions::default())
    }

    fn create(&self, options: LogOptions) -> Log {
        self.client().create("log", options).unwrap()
    }

    /// The same log, as another process would see it.
    fn log(&self) -> Log {
        self.client().log("log").unwrap()
    }

    fn segments(&self) -> Vec<PathBuf> {
        self.objects("seg")
    }
}

impl OneLog for Cluster {
    fn client_with(&self, options: ClientOptions) -> Client {
        Client::connect_with(self.store(), options).unwrap()
    }

    fn objects(&self, kind: &str) -> Vec<PathBuf> {
        let ids = children(Path::new(self.store()).join("logs/log@log"));
        let files = |path: PathBuf| if path.is_dir() { children(path) } else { vec![path] };
        ids.into_iter().flat_map(|id| children(id.join(kind))).flat_map(files).collect()
    }
}

fn children(folder: PathBuf) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| !it.file_name().unwrap().to_str().unwrap().starts_with('.')).collect();
    paths.sort();
    paths
}

/// Bytes that differ between records and along each one.
pub fn payload(lsn: u64, size: usize) -> Vec<u8> {
    (0..size as u64).map(|at| (lsn.wrapping_mul(131) ^ at ^ (at >> 8) ^ (at >> 16)) as u8).collect()
}

pub fn contents(log: &Log) -> Vec<Vec<u8>> {
    log.scan(..).map(|record| record.unwrap().data().to_vec()).collect()
}

pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
