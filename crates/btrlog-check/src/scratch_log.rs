//! A scratch log in each mode that needs no nodes, with a note of every record that it has acknowledged.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use btrlog::blocking::{Client, Log, Writer};
use btrlog::{LogOptions, Lsn, Mode, Record};

use crate::probe::{Probe, in_parallel};
use crate::{GateError, GateResult, require};

const APPENDERS: usize = 4;
const APPENDS_MAX: usize = 8;
/// A store that takes one write a second to a key would need a minute for all of them.
const APPEND_TIME_MAX: Duration = Duration::from_secs(2);
const WRITER_RECORDS: usize = 64;
const WRITER_PAUSE: Duration = Duration::from_millis(2);
/// A chain stores a record of this size out of line.
const LARGE_SIZE: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct ScratchLog<'a> {
    probe: &'a Probe,
    client: Client,
    pub log: Log,
    pub mode: Mode,
    /// It stays open, so that readers meet an open epoch.
    writer: Option<Writer>,
    /// The acknowledged records that have not been trimmed.
    pub acknowledged: BTreeMap<Lsn, Vec<u8>>,
    payloads: AtomicUsize,
}

pub(crate) fn payloads<'a>(probe: &'a Probe, logs: &mut Vec<ScratchLog<'a>>) -> GateResult {
    let client = probe.connect()?;
    for mode in [Mode::Chain, Mode::Bucket] {
        let log = client.create(&mode.to_string(), LogOptions::default().mode(mode))?;
        let mut scratch = ScratchLog {
            probe,
            client: client.clone(),
            log,
            mode,
            writer: None,
            acknowledged: BTreeMap::new(),
            payloads: AtomicUsize::new(0),
        };
        scratch.write()?;
        scratch.read_back()?;
        logs.push(scratch);
    }
    let count: usize = logs.iter().map(|scratch| scratch.acknowledged.len()).sum();
    Ok(format!("{count} records from {APPENDERS} racing chain appenders and a bucket writer were read back"))
}

impl ScratchLog<'_> {
    pub fn violation(&self, text: impl AsRef<str>) -> String {
        format!("in mode {}, {}", self.mode, text.as_ref())
    }

    /// Makes a record that is unlike any other.
    pub fn payload(&self, is_large: bool) -> Vec<u8> {
        let number = self.payloads.fetch_add(1, Ordering::Relaxed);
        let size = if is_large { LARGE_SIZE } else { 16 + number * 397 % 2000 };
        format!("{number} ").bytes().cycle().take(size).collect()
    }

    pub fn next_lsn(&self) -> Lsn {
        self.acknowledged.last_key_value().map_or(1, |(lsn, _)| lsn + 1)
    }

    pub fn acknowledge(&mut self, lsn: Lsn, payload: Vec<u8>) -> GateResult<()> {
        let is_new = self.acknowledged.insert(lsn, payload).is_none();
        require(is_new, self.violation(format!("two records were acknowledged at LSN {lsn}")))
    }

    /// Leaves the log as a crash would.
    pub fn abandon_writer(&mut self) {
        self.writer = None;
    }

    pub fn write(&mut self) -> GateResult<()> {
        let written = if self.mode == Mode::Chain { self.race_appenders()? } else { self.write_epoch()? };
        written.into_iter().try_for_each(|(lsn, payload)| self.acknowledge(lsn, payload))
    }

    /// Each handle on a log has an appender of its own.
    fn race_appenders(&self) -> GateResult<Vec<(Lsn, Vec<u8>)>> {
        let began = Instant::now();
        let written = in_parallel(APPENDERS, |_| {
            let log = self.client.log(self.log.name())?;
            let mut written = Vec::new();
            for round in (0..APPENDS_MAX).take_while(|&round| round == 0 || began.elapsed() < APPEND_TIME_MAX) {
                self.probe.check_stop()?;
                let payloads = [self.payload(round == 0), self.payload(false)];
                written.extend(log.append(&payloads)?.zip(payloads));
            }
            Ok(written)
        })?;
        Ok(written.concat())
    }

    fn write_epoch(&mut self) -> GateResult<Vec<(Lsn, Vec<u8>)>> {
        self.writer.take().map_or(Ok(()), |writer| writer.close())?;
        let writer = self.log.open()?;
        let mut written = Vec::new();
        for index in 0..WRITER_RECORDS {
            self.probe.check_stop()?;
            let payload = self.payload(index % 16 == 0);
            let lsn = writer.append(&payload)?;
            // Spreads the records over several commits in flight.
            writer.sync_timeout(lsn, WRITER_PAUSE)?;
            written.push((lsn, payload));
        }
        writer.sync(writer.next_lsn() - 1)?;
        self.writer = Some(writer);
        Ok(written)
    }

    /// `record` is what a reader showed where it should have shown `lsn`.
    pub fn compare(&self, lsn: Lsn, record: &Record) -> GateResult<()> {
        let is_right = record.lsn() == lsn && self.acknowledged.get(&lsn).is_some_and(|it| it == record.data());
        require(is_right, self.violation(format!("LSN {lsn} was read as a record that was not acknowledged there")))
    }

    /// The log must hold what it has acknowledged, and nothing else.
    pub fn read_back(&self) -> GateResult<()> {
        let mut scan = self.probe.connect()?.log(self.log.name())?.scan(..);
        for &lsn in self.acknowledged.keys() {
            let lost =
                || GateError::Violation(self.violation(format!("LSN {lsn} was acknowledged, and is not in the log")));
            self.compare(lsn, &scan.next().ok_or_else(lost)??)?;
        }
        scan.next().map_or(Ok(()), |extra| self.compare(self.next_lsn(), &extra?))
    }
}
