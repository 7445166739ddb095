//! Reading records in order.

use btrlog_proto::format::segment::Batch;
use btrlog_proto::reader::{Reader, Selection, Watermark};
use bytes::Bytes;

use crate::driver::{Owned, Wait};
use crate::{Log, Lsn, Result};

/// One record of a log. It shares memory with those that were fetched with it, so copy the data to keep it for long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    lsn: Lsn,
    data: Bytes,
}

impl Record {
    pub(crate) fn new(lsn: Lsn, data: Bytes) -> Record {
        Record { lsn, data }
    }

    /// Its position in the log.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The bytes that were appended.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}

/// Committed records in LSN order, from [`Log::scan`] or [`Log::follow`]. It reads ahead by up to about 100 MiB.
#[derive(Debug)]
pub struct Scan {
    log: Log,
    reader: Owned<Reader>,
    batch: Option<Batch>,
}

impl Scan {
    pub(crate) fn new(log: Log, selection: Selection, known: Option<Watermark>) -> Scan {
        let reader = log.connection.start(|_| Reader::new(log.log.clone(), selection, known));
        Scan { log, reader, batch: None }
    }

    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    /// The next record, or `None` at the end. It never skips one: a record that is trimmed or damaged is an error.
    ///
    /// It is cancel-safe, and after an error the next call tries the same record again.
    pub async fn next(&mut self) -> Result<Option<Record>> {
        loop {
            if let Some(record) = self.next_fetched() {
                return Ok(Some(record));
            }
            let batch = self.reader.wait(Wait::NEWS, |reader, cx| reader.next_batch(cx)).await;
            self.batch = batch.map_err(|error| self.log.error(error))?;
            if self.batch.is_none() {
                return Ok(None);
            }
        }
    }

    #[inline]
    pub(crate) fn next_fetched(&mut self) -> Option<Record> {
        match self.batch.as_mut()?.next_record()? {
            Ok((lsn, data)) => Some(Record::new(lsn.0, data)),
            Err(error) => {
                self.pass_over_damage(error);
                None
            }
        }
    }

    /// The reader fails in its turn if no other object has the record.
    #[cold]
    fn pass_over_damage(&mut self, error: btrlog_proto::Error) {
        let (mut core, batch) = (self.log.connection.lock(), self.batch.take().expect("its record has failed"));
        let now = core.now;
        core.client.with(now, self.reader.handle(), |reader, cx| reader.handle_damage(cx, &batch, error));
    }

    /// Whether the next record has been fetched already. If not, it is a good moment to flush any output.
    pub fn is_ready(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| !batch.wanted().is_empty())
    }

    /// For [`Log::scan_partial`], once [`next`](Self::next) has returned `None`. False if it may have ended before the log does:
    /// a writer has the log open, and the nodes are down or hold records that it has not confirmed. Any other
    /// scan is complete.
    pub fn is_complete(&self) -> bool {
        self.reader.get(Reader::is_complete)
    }
}
