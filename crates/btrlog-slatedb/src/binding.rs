//! The object that ties a database to one log. SlateDB's manifest has no room for that.

use btrlog::{ErrorKind, Log, Lsn, Mode};
use slatedb::object_store::path::Path;
use slatedb::object_store::{self, ObjectStore, ObjectStoreExt, PutMode};
use slatedb::wal::WalError;

use crate::error::{message, of_log, unavailable};
use crate::folder::{Folder, Kind};
use crate::{Result, Wal};

const FIRST_LINE: &str = "btrlog-slatedb 1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    log_name: String,
    log_id: u64,
    /// Each of the database's records carries this, which tells them from any others.
    pub(crate) tag: u64,
    /// A record's WAL ID is this plus its LSN. IDs up to here are files of SlateDB's own WAL.
    pub(crate) base: u64,
}

impl Binding {
    /// 0 for an ID before the log.
    pub(crate) fn lsn(&self, id: u64) -> Lsn {
        id.saturating_sub(self.base)
    }

    pub(crate) fn id(&self, lsn: Lsn) -> u64 {
        self.base + lsn
    }

    fn encode(&self) -> String {
        let Binding { log_name, log_id, tag, base } = self;
        let text = format!("{FIRST_LINE}\nlog {log_name}\nid {log_id:016x}\ntag {tag:016x}\nbase {base}\n");
        format!("{text}crc {:08x}\n", crc_fast::crc32_iscsi(text.as_bytes()))
    }

    fn decode(bytes: &[u8]) -> Option<Binding> {
        let text = str::from_utf8(bytes).ok()?;
        let mut values = text.lines().skip(1).filter_map(|line| Some(line.split_once(' ')?.1));
        let log_name = values.next()?.into();
        let mut number = |radix| u64::from_str_radix(values.next()?, radix).ok();
        let binding = Binding { log_name, log_id: number(16)?, tag: number(16)?, base: number(10)? };
        (binding.encode() == text).then_some(binding)
    }
}

impl Wal {
    pub(crate) fn binding_path(&self) -> Path {
        self.path.clone().join("btrlog")
    }

    pub(crate) async fn binding(&self) -> Result<Option<Binding>> {
        let path = self.binding_path();
        let bytes = match self.objects.get(&path).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(unavailable)?.bytes().await.map_err(unavailable)?,
        };
        let binding = Binding::decode(&bytes).ok_or_else(|| {
            self.refuse(format!("{path} is damaged or has a newer format; restore it, or upgrade btrlog-slatedb"))
        })?;
        *self.last_binding.lock().unwrap() = Some(binding.clone());
        Ok(Some(binding))
    }

    /// The binding, if the folder agrees with it. The folder must have been listed first: guards follow a binding.
    pub(crate) async fn checked_binding(&self, folder: &Folder) -> Result<Option<Binding>> {
        let binding = self.binding().await?;
        match &binding {
            None if folder.has(Kind::Guard, 0) => Err(self.refuse(format!(
                "it has used a log, but {} is missing; restore that. If this is a clone, make it again with \
                 `Wal::admin_builder`",
                self.binding_path()
            ))),
            Some(binding) if folder.has(Kind::Rows, binding.base + 1) => Err(self.refuse(
                "it has been written with SlateDB's own WAL since it used this log; close it, call `Wal::detach`, and \
                 open it again",
            )),
            _ => Ok(binding),
        }
    }

    /// `None` if there is no log of the name, or it is not the one that was bound.
    pub(crate) async fn find_log(&self, binding: &Binding) -> Result<Option<Log>> {
        if binding.log_name != self.log_name() {
            let name = &binding.log_name;
            return Err(self.refuse(format!("its writes are in log {name:?}; use the path and log prefix that it had")));
        }
        match self.client.log(&binding.log_name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => Ok(Some(found.map_err(of_log)?).filter(|log| log.id() == binding.log_id)),
        }
    }

    pub(crate) async fn bound_log(&self, binding: &Binding) -> Result<Log> {
        self.find_log(binding).await?.ok_or_else(|| {
            self.refuse(
                "the log that it wrote to is not in this btrlog store, and a new one of that name is no substitute; \
                 check the store's URL. If the log is gone for good, `Wal::abandon` gives up the writes in it",
            )
        })
    }

    /// For a database that had no binding: a log that has never had a writer, or one that another opener has just bound.
    pub(crate) async fn unused_log(&self) -> Result<Log> {
        let log = self.client.create_if_missing(&self.log_name(), self.log_options.clone()).await.map_err(of_log)?;
        let info = log.info().await.map_err(of_log)?;
        if info.mode == Mode::Chain || info.shards > 1 {
            return Err(self.refuse("the log is a chain or has shards; delete it, and choose mode quorum or bucket"));
        }
        if info.epoch > 0 && self.binding().await?.is_none() {
            return Err(self.refuse(
                "the log has been written by something else; choose another log prefix, or delete the log if its \
                 database is gone",
            ));
        }
        Ok(log)
    }

    /// Returns the binding that holds, which may be another opener's.
    pub(crate) async fn bind(&self, log: &Log, base: u64) -> Result<Binding> {
        let tag = getrandom::u64().map_err(|error| WalError::InternalError(message(error.to_string())))?;
        let binding = Binding { log_name: log.name().into(), log_id: log.id(), tag, base };
        match self.objects.put_opts(&self.binding_path(), binding.encode().into(), PutMode::Create.into()).await {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {}
            Err(error) => return Err(unavailable(error)),
        }
        self.binding().await?.ok_or_else(|| self.refuse("it was detached or deleted while it was being opened"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str =
        "btrlog-slatedb 1\nlog slatedb/my shop\nid 00000000000000ab\ntag 00000000000000cd\nbase 12\ncrc 267ff2f6\n";

    #[test]
    fn golden_bytes() {
        let binding = Binding { log_name: "slatedb/my shop".into(), log_id: 0xab, tag: 0xcd, base: 12 };
        assert_eq!(binding.encode(), GOLDEN);
        assert_eq!(Binding::decode(GOLDEN.as_bytes()), Some(binding));
    }

    #[test]
    fn any_flipped_bit_is_refused() {
        for bit in 0..GOLDEN.len() * 8 {
            let mut bytes = GOLDEN.as_bytes().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Binding::decode(&bytes), None, "bit {bit}");
        }
    }
}
