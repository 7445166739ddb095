//! A cold scan of a closed log, beside plain downloads of its objects.

use std::hint::black_box;
use std::time::{Duration, Instant};

use btrlog::Mode;
use btrlog::blocking::Log;
use btrlog::internal::LogExt;
use btrlog_proto::format::keys;
use btrlog_proto::format::record::HEADER_SIZE;
use btrlog_store::{Entry, Request, Response, Store};

use crate::append::check_record_size;
use crate::scratch::Scratch;
use crate::{Error, Result, Setup, check_stop, parallel, require};

const TOTAL_SIZE_MAX: u64 = 1 << 40;
const WIDTH_MAX: usize = 64;
const OBJECTS_MAX: usize = 100_000;
/// The nodes may merge or remove objects soon after a close, which spoils a round of downloads.
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug)]
pub struct ScanWorkload {
    /// The size of all records with their headers.
    pub total_size: u64,
    pub record_size: usize,
    /// The numbers of parallel downloads to try. The fastest is the baseline.
    pub widths: Vec<usize>,
}

#[derive(Debug)]
pub struct ScanReport {
    pub mode: Mode,
    pub verified: u64,
    /// The size of all records with their headers, as the objects hold them.
    pub scan_size: u64,
    /// The time of the scan, with finding the log and listing its objects.
    pub scan_time: Duration,
    pub objects: usize,
    pub get_size: u64,
    pub get_time: Duration,
    pub get_width: usize,
}

impl ScanWorkload {
    pub fn run(&self, setup: &Setup) -> Result<ScanReport> {
        check_record_size(self.record_size)?;
        let encoded_size = (self.record_size + HEADER_SIZE) as u64;
        require(
            (encoded_size..=TOTAL_SIZE_MAX).contains(&self.total_size),
            "--total must have room for one record, and be at most 1 TiB",
        )?;
        require(
            !self.widths.is_empty() && self.widths.iter().all(|width| (1..=WIDTH_MAX).contains(width)),
            format!("--parallel must be from 1 to {WIDTH_MAX}"),
        )?;
        let records = self.total_size / encoded_size;
        Scratch::with(setup, &setup.connect()?, 1, |scratch| {
            scratch.fill(records, self.record_size, &setup.stop)?;
            // Comparing comes first: it is not timed, and leaves the store's own caches alike for both sides.
            let (_, verified) = scratch.close_and_verify(self.record_size, &setup.stop)?;
            let log = &scratch.logs[0];
            let mode = scratch.mode()?;
            let scan_time = self.time_scan(setup, log.name(), records)?;
            let mut rounds = Vec::new();
            for &width in &self.widths {
                let mut round = time_gets(setup, log, width);
                for _ in 1..ATTEMPTS {
                    round = round.or_else(|_| time_gets(setup, log, width));
                }
                let (get_time, objects) = round?;
                rounds.push(ScanReport {
                    mode,
                    verified,
                    scan_size: records * encoded_size,
                    scan_time,
                    objects: objects.len(),
                    get_size: objects.iter().map(|object| object.size).sum(),
                    get_time,
                    get_width: width,
                });
            }
            let fastest = rounds.into_iter().max_by(|a, b| a.get_bytes_per_s().total_cmp(&b.get_bytes_per_s()));
            Ok(fastest.expect("there is at least one width"))
        })
    }

    /// Times a scan by a new client, which has no connection and no record yet.
    fn time_scan(&self, setup: &Setup, name: &str, records: u64) -> Result<Duration> {
        let client = setup.connect()?;
        let start = Instant::now();
        let (mut count, mut size) = (0, 0);
        for record in client.log(name)?.scan(..) {
            check_stop(&setup.stop)?;
            (count, size) = (count + 1, size + black_box(record?.data()).len() as u64);
        }
        let elapsed = start.elapsed();
        if (count, size) != (records, records * self.record_size as u64) {
            return Err(Error::other(format!(
                "a scan gave {count} records of {records}, in {size} bytes; report this"
            )));
        }
        Ok(elapsed)
    }
}

impl ScanReport {
    pub fn scan_bytes_per_s(&self) -> f64 {
        self.scan_size as f64 / self.scan_time.as_secs_f64()
    }

    pub fn get_bytes_per_s(&self) -> f64 {
        self.get_size as f64 / self.get_time.as_secs_f64()
    }
}

fn list_objects(store: &Store, log: &Log) -> Result<Vec<Entry>> {
    let log = log.to_ref();
    let prefix = format!("{}{}/", keys::folder(&log.name), log.id);
    match store.execute(Request::List { prefix, after: None, limit: OBJECTS_MAX })? {
        Response::Listed(objects) if (1..OBJECTS_MAX).contains(&objects.len()) => Ok(objects),
        _ => {
            Err(Error::other(format!("the log must have 1 to {OBJECTS_MAX} objects: change --total or --segment-size")))
        }
    }
}

/// Times the downloads on new connections, as the scan has. The listing is not timed.
fn time_gets(setup: &Setup, log: &Log, width: usize) -> Result<(Duration, Vec<Entry>)> {
    let objects = list_objects(&Store::open(&setup.store)?, log)?;
    let store = Store::open(&setup.store)?;
    let start = Instant::now();
    parallel::for_each(objects.len(), width, |index| {
        check_stop(&setup.stop)?;
        let Entry { key, size } = &objects[index];
        match store.execute(Request::get(key.clone()))? {
            Response::Object(bytes) if bytes.len() as u64 == *size => Ok(()),
            _ => Err(Error::other(format!("object {key} changed while it was measured: run this again"))),
        }
    })?;
    Ok((start.elapsed(), objects))
}
