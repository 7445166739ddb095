//! A takeover of a log whose tail is in no segment yet, beside a plain write of that tail.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use btrlog::internal::{ClientExt, LogExt};
use btrlog::{ErrorKind, Mode};
use btrlog_proto::format::record::OVERHEAD;
use btrlog_proto::limits::SEGMENT_SIZES;
use btrlog_proto::reader::{Demand, Survey};

use crate::append::check_record_size;
use crate::scratch::Scratch;
use crate::{Error, Payload, Payloads, Result, Setup, require};

#[derive(Clone, Debug)]
pub struct TakeoverWorkload {
    /// The size of the log's segments. The tail is as long as it can be without filling a segment.
    pub segment_size: u64,
    pub record_size: usize,
    /// Where the plain file is written.
    pub directory: PathBuf,
}

#[derive(Debug)]
pub struct TakeoverReport {
    pub mode: Mode,
    /// The size of the tail's records with their headers.
    pub tail_size: u64,
    pub takeover_time: Duration,
    pub file_time: Duration,
    pub acked: u64,
    pub verified: u64,
}

impl TakeoverWorkload {
    pub fn run(&self, setup: &Setup) -> Result<TakeoverReport> {
        check_record_size(self.record_size)?;
        let encoded_size = (self.record_size + OVERHEAD) as u64;
        require(encoded_size < self.segment_size, "a record must be smaller than a segment: lower --size")?;
        require(SEGMENT_SIZES.contains(&self.segment_size), "--segment-size must be from 1 KiB to 256 MiB")?;
        let records = (self.segment_size - 1) / encoded_size;
        let payload = Payload::Random(self.record_size);
        let client = setup.connect()?;
        let mut tail_size = records * encoded_size;
        let mut file_time = self.time_file(tail_size)?;

        Scratch::with(setup, &client, 1, |scratch| {
            scratch.fill(records, payload, &setup.stop)?;
            // The new writer has a client of its own, as it would in another process.
            let log = setup.connect()?.log(scratch.logs[0].name())?;
            let info = scratch.logs[0].info()?;
            if info.mode == Mode::Quorum && info.archived_lsn > 0 {
                return Err(Error::other(
                    "the nodes archived part of the tail early: see that all are up, with a journal that has room",
                ));
            }
            scratch.writers.clear();
            if info.mode != Mode::Quorum {
                // Its writer also folds after a number of commits, which leaves a shorter tail.
                let folded = client.run(Survey::new(log.to_ref(), None, Demand::Prompt))?.manifest.archived().0;
                tail_size -= folded * encoded_size;
                file_time = self.time_file(tail_size)?;
            }
            let start = Instant::now();
            scratch.writers.push(log.take_over()?);
            let takeover_time = start.elapsed();

            let (_, verified) = scratch.close_and_verify(payload, &setup.stop)?;
            if verified != records {
                return Err(Error::other(format!("the takeover kept {verified} records of {records}; report this")));
            }
            // The better of two, since the nodes' work on this disk may slow either.
            let file_time = file_time.min(self.time_file(tail_size)?);
            Ok(TakeoverReport { mode: info.mode, tail_size, takeover_time, file_time, acked: records, verified })
        })
    }

    fn time_file(&self, size: u64) -> Result<Duration> {
        let unusable = |error| {
            let message =
                format!("no file can be written in {}: {error}; give another --dir", self.directory.display());
            Error::new(ErrorKind::Invalid, message)
        };
        let mut file = tempfile::NamedTempFile::new_in(&self.directory).map_err(unusable)?;
        let mut payloads = Payloads::new("", size as usize);
        let bytes = payloads.get(1);
        let start = Instant::now();
        file.write_all(bytes).and_then(|()| file.as_file().sync_all()).map_err(unusable)?;
        Ok(start.elapsed())
    }
}
