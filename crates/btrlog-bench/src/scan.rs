//! A cold scan of a closed log, beside plain downloads of its objects.

use std::hint::black_box;
use std::time::{Duration, Instant};

use btrlog::blocking::Log;
use btrlog::internal::LogExt;
use btrlog::{Compression, Mode};
use btrlog_proto::format::keys;
use btrlog_proto::format::record::OVERHEAD;
use btrlog_store::{Entry, Request, Response, Store};

use crate::append::check_record_size;
use crate::scratch::Scratch;
use crate::{ColdCosts, Error, Payload, Result, Setup, check_stop, cold, parallel, require};

const TOTAL_SIZE_MAX: u64 = 1 << 40;
const WIDTH_MAX: usize = 64;
const OBJECTS_MAX: usize = 100_000;
/// The nodes may merge or remove objects soon after a close, which spoils a round of downloads.
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug)]
pub struct ScanWorkload {
    /// The size of all records with their headers.
    pub total_size: u64,
    pub payload: Payload,
    /// The numbers of parallel downloads to try. The fastest is the baseline.
    pub widths: Vec<usize>,
}

#[derive(Debug)]
pub struct ScanReport {
    pub mode: Mode,
    pub compression: Compression,
    pub verified: u64,
    /// The size of all records with their headers, before compression.
    pub scan_size: u64,
    /// The time of the scan, with finding the log and listing its objects.
    pub scan_time: Duration,
    pub objects: usize,
    /// What the log takes in the store.
    pub get_size: u64,
    pub get_time: Duration,
    pub get_width: usize,
    /// What `zstd -3` makes of the records as one text, if they are text.
    pub zstd_size: Option<u64>,
    pub cold: ColdCosts,
}

impl ScanWorkload {
    pub fn run(&self, setup: &Setup) -> Result<ScanReport> {
        check_record_size(self.payload.size())?;
        let encoded_size = (self.payload.size() + OVERHEAD) as u64;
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
            scratch.fill(records, self.payload, &setup.stop)?;
            // Comparing comes first: it is not timed, and leaves the store's own caches alike for both sides.
            let (_, verified) = scratch.close_and_verify(self.payload, &setup.stop)?;
            let log = &scratch.logs[0];
            let info = log.info()?;
            let mut payloads = self.payload.for_log(log.name());
            let data_size = match self.payload {
                Payload::Random(size) => records * size as u64,
                Payload::Json => (1..=records).map(|lsn| payloads.get(lsn).len() as u64).sum(),
            };
            let scan_time = time_scan(setup, log.name(), records, data_size)?;
            let mut rounds = Vec::new();
            for &width in &self.widths {
                let mut round = time_gets(setup, log, width);
                for _ in 1..ATTEMPTS {
                    round = round.or_else(|_| time_gets(setup, log, width));
                }
                rounds.push(round?);
            }
            let fastest = rounds.into_iter().max_by(|a, b| a.bytes_per_s().total_cmp(&b.bytes_per_s()));
            let gets = fastest.expect("there is at least one width");
            let is_text = self.payload == Payload::Json;
            Ok(ScanReport {
                mode: info.mode,
                compression: info.compression,
                verified,
                scan_size: data_size + records * OVERHEAD as u64,
                scan_time,
                objects: gets.objects.len(),
                get_size: gets.size(),
                get_time: gets.time,
                get_width: gets.width,
                zstd_size: is_text.then(|| payloads.zstd_size(records, &setup.stop)).transpose()?,
                cold: cold::measure(setup, log, &gets.objects)?,
            })
        })
    }
}

/// Times a scan by a new client, which has no connection and no record yet.
fn time_scan(setup: &Setup, name: &str, records: u64, data_size: u64) -> Result<Duration> {
    let client = setup.connect()?;
    let start = Instant::now();
    let (mut count, mut size) = (0, 0);
    for record in client.log(name)?.scan(..) {
        check_stop(&setup.stop)?;
        (count, size) = (count + 1, size + black_box(record?.data()).len() as u64);
    }
    let elapsed = start.elapsed();
    if (count, size) != (records, data_size) {
        return Err(Error::other(format!("a scan gave {count} records of {records}, in {size} bytes; report this")));
    }
    Ok(elapsed)
}

impl ScanReport {
    pub fn scan_bytes_per_s(&self) -> f64 {
        self.scan_size as f64 / self.scan_time.as_secs_f64()
    }

    pub fn scan_records_per_s(&self) -> f64 {
        self.verified as f64 / self.scan_time.as_secs_f64()
    }

    pub fn get_bytes_per_s(&self) -> f64 {
        self.get_size as f64 / self.get_time.as_secs_f64()
    }
}

/// One round of downloads.
struct Gets {
    objects: Vec<Entry>,
    width: usize,
    time: Duration,
}

impl Gets {
    fn size(&self) -> u64 {
        self.objects.iter().map(|object| object.size).sum()
    }

    fn bytes_per_s(&self) -> f64 {
        self.size() as f64 / self.time.as_secs_f64()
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
fn time_gets(setup: &Setup, log: &Log, width: usize) -> Result<Gets> {
    let objects = list_objects(&Store::open(&setup.store)?, log)?;
    let store = Store::open(&setup.store)?;
    let start = Instant::now();
    parallel::for_each(objects.len(), width, |index| {
        check_stop(&setup.stop)?;
        let Entry { key, size, .. } = &objects[index];
        match store.execute(Request::get(key.clone()))? {
            Response::Object(bytes) if bytes.len() as u64 == *size => Ok(()),
            _ => Err(Error::other(format!("object {key} changed while it was measured: run this again"))),
        }
    })?;
    Ok(Gets { time: start.elapsed(), objects, width })
}
