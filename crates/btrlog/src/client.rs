//! The entry point.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use btrlog_proto::ErrorKind;
use btrlog_proto::admin::{CheckStore, CreateLog, Created, FindLog, ListLogs};
use btrlog_proto::format::keys;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::secure::Rights;

use crate::driver::Connection;
use crate::{ClientOptions, Error, Log, LogOptions, Result};

/// A connection to one store and its nodes.
///
/// All logs of a client share one socket and one helper thread, and their records share datagrams. Clones are cheap
/// and share them too.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) connection: Connection,
    trusts_store: Arc<AtomicBool>,
}

impl Client {
    /// `store` is a directory, or a `file://`, `s3://bucket/prefix`, `gs://` or `az://` URL. Credentials come from the
    /// usual environment variables. Nothing is sent yet, so a store that is down shows in the first operation.
    pub async fn connect(store: &str) -> Result<Client> {
        Client::connect_with(store, ClientOptions::default()).await
    }

    /// Like [`connect`](Self::connect), with settings.
    pub async fn connect_with(store: &str, options: ClientOptions) -> Result<Client> {
        Client::open(store, options)
    }

    pub(crate) fn open(store: &str, options: ClientOptions) -> Result<Client> {
        let key_file = options.key_file.clone();
        let connection = options.into_settings().and_then(|it| Connection::open(store, it, key_file));
        let connection = connection.map_err(Error)?;
        Ok(Client { trusts_store: Arc::new(connection.store().is_directory().into()), connection })
    }

    /// Creates a log, or fails with [`Conflict`](crate::ErrorKind::Conflict) if it exists. Before a client's first
    /// log, it checks that the store honours conditional writes, and fails with [`Invalid`](crate::ErrorKind::Invalid)
    /// if not. It fails with [`OverLimit`](crate::ErrorKind::OverLimit) if its tenant has as many logs as it may.
    ///
    /// A name has up to 255 bytes and no control characters. It may contain `/`, but no part between slashes may be
    /// empty, `.` or `..`. Names that end in `/@` and a number are those of shards.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// use btrlog::{LogOptions, Mode};
    ///
    /// let log = client.create("events", LogOptions::default().mode(Mode::Chain)).await?;
    /// assert_eq!(log.append(&["first", "second"]).await?, 1..3);
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub async fn create(&self, name: &str, options: LogOptions) -> Result<Log> {
        let (log, is_new) = self.try_create(name, options).await?;
        if !is_new {
            return Err(log.error(ErrorKind::Conflict.because("it exists already; use it, or delete it first")));
        }
        Ok(log)
    }

    /// Creates a log, or returns the one that exists, whatever its settings.
    pub async fn create_if_missing(&self, name: &str, options: LogOptions) -> Result<Log> {
        Ok(self.try_create(name, options).await?.0)
    }

    async fn try_create(&self, name: &str, options: LogOptions) -> Result<(Log, bool)> {
        let about = Error::about(name);
        let checked = LogName::new(name).map_err(&about)?;
        let choices = options.into_choices().map_err(&about)?;
        let create = CreateLog::new(checked.clone(), choices.over(LogSettings::DEFAULT));
        let create = if choices.mode.is_none() { create.choosing_mode() } else { create };
        create.check().map_err(&about)?;
        self.connection.authorize(Rights::Write, Some(&checked)).await.map_err(&about)?;
        if !self.trusts_store.load(Ordering::Relaxed) {
            match self.connection.run(FindLog::new(checked.clone())).await {
                Ok((log, settings)) => return Ok((Log::new(self.connection.clone(), log, settings), false)),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(error) => return Err(about(error)),
            }
            self.connection.run(CheckStore::new(keys::checks_for(&checked))).await.map_err(&about)?;
            self.trusts_store.store(true, Ordering::Relaxed);
        }
        let Created { log, settings, is_new, is_unfinished } = self.connection.run(create).await.map_err(&about)?;
        let log = Log::new(self.connection.clone(), log, settings);
        if is_unfinished {
            log.create_shards().await?;
        }
        Ok((log, is_new))
    }

    /// Finds a log that exists. That does not disturb its writer.
    pub async fn log(&self, name: &str) -> Result<Log> {
        let about = Error::about(name);
        let checked = LogName::new(name).map_err(&about)?;
        self.connection.check_rights(Rights::Read, Some(&checked)).map_err(&about)?;
        let admission = self.connection.admission();
        let found = self.connection.run(FindLog::new(checked)).await;
        let (log, settings) = admission.await.and(found).map_err(&about)?;
        Ok(Log::new(self.connection.clone(), log, settings))
    }

    /// The names of the logs that start with `prefix`, sorted. Shards are left out, and so are the logs that the key
    /// is not for.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.list_manifests(prefix).await?.into_iter().map(|(name, _)| name.to_string()).collect())
    }

    pub(crate) async fn list_manifests(&self, prefix: &str) -> Result<Vec<(LogName, Option<Manifest>)>> {
        let scope = self.connection.authorize(Rights::Read, None).await.map_err(Error)?;
        let prefix = scope.as_ref().map_or(Ok(prefix), |scope| scope.narrow(prefix)).map_err(Error)?;
        let list = ListLogs::new(prefix).without_shards().within(scope.as_ref().map(|scope| scope.prefix.clone()));
        self.connection.run(list).await.map_err(Error)
    }
}
