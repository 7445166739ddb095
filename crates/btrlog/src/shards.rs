//! Sharded logs, and what is done to all shards of one.

use btrlog_proto::admin::{Configure, CreateLog, DeleteLog, FindShard, FinishLog};
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::runtime::Machine;
use btrlog_proto::{self as proto, ErrorKind};

use crate::{Error, Log, LogOptions, Result};

impl Log {
    /// How many independent logs this one consists of. With more than one, records are appended to and read from a
    /// [`shard`](Self::shard), and are ordered only within it.
    pub fn shards(&self) -> usize {
        self.settings.shards
    }

    /// The number of the shard for `key`: its CRC-32C, modulo the number of shards. That never changes.
    pub fn shard_for(&self, key: &[u8]) -> usize {
        proto::format::name::hash_key(key) as usize % self.shards()
    }

    /// One shard, numbered from 0. It is a log like any other, named `NAME/@INDEX`. A log without shards is its own
    /// shard 0.
    pub async fn shard(&self, index: usize) -> Result<Log> {
        if index >= self.shards() {
            let message = format!("it has no shard {index}: choose 0 to {}", self.shards() - 1);
            return Err(self.error(ErrorKind::Invalid.because(message)));
        }
        if self.shards() == 1 {
            return Ok(self.clone());
        }
        let shard = self.log.shard(index).map_err(|error| self.error(error))?;
        let settings =
            self.connection.run(FindShard::new(shard.clone())).await.map_err(Error::about(shard.name.as_str()))?;
        Ok(Log::new(self.connection.clone(), shard, settings))
    }

    /// The log's shards. A log that is not split has none.
    fn shard_refs(&self) -> Result<Vec<LogRef>> {
        let indexes = (0..self.shards()).filter(|_| self.shards() > 1);
        indexes.map(|index| self.log.shard(index).map_err(|error| self.error(error))).collect()
    }

    /// The last step of creating a log, which any number of callers may take at once.
    pub(crate) async fn create_shards(&self) -> Result<()> {
        self.run_on_shards(|shard| CreateLog::shard(shard, self.settings)).await?;
        self.run(FinishLog::new(self.log.clone())).await
    }

    /// Passes over shards that have been deleted, since the whole log is then on its way out.
    async fn run_on_shards<M: Machine>(&self, machine: impl Fn(LogRef) -> M) -> Result<()> {
        let shards = self.shard_refs()?;
        let outcomes = self.connection.run_all(shards.iter().cloned().map(machine).collect()).await;
        shards.iter().zip(outcomes).try_for_each(|(shard, outcome)| match outcome {
            Err(error) if error.kind != ErrorKind::NotFound => {
                // `Invalid` promises that nothing has happened, but other shards may have been changed.
                let kind = if error.kind == ErrorKind::Invalid { ErrorKind::Other } else { error.kind };
                Err(Error::about(shard.name.as_str())(proto::Error { kind, ..error }))
            }
            _ => Ok(()),
        })
    }

    /// Changes the settings that `options` names, and those of all shards. The mode can change between
    /// [`Quorum`](crate::Mode::Quorum) and [`Bucket`](crate::Mode::Bucket), and the number of shards cannot.
    ///
    /// The log may be in use. Its writer pauses for a change of epoch, and goes on with no error and no gap.
    pub async fn configure(&self, options: LogOptions) -> Result<()> {
        let choices = options.into_choices().map_err(|error| self.error(error))?;
        self.change(Configure::new(self.log.clone(), choices)).await?;
        let choices = proto::format::settings::Choices { shards: None, ..choices };
        self.run_on_shards(|shard| Configure::new(shard, choices)).await
    }

    /// Fences the writer, and removes the log with all its shards and records, holds or not.
    pub async fn delete(&self) -> Result<()> {
        if self.log.name.is_shard() {
            return Err(self.error(ErrorKind::Invalid.because("it is a shard: trim it, or delete the whole log")));
        }
        self.check_writable()?;
        // The shards go first, so that a delete that is cut short can be repeated.
        self.run_on_shards(DeleteLog::new).await?;
        self.run(DeleteLog::new(self.log.clone())).await
    }
}
