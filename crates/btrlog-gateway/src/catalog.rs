//! Creating, listing, configuring and deleting basins and streams.

use std::sync::Arc;

use btrlog::{Client, ErrorKind, Log, LogOptions};
use futures_util::{StreamExt, TryStreamExt};
use s2_api::v1::basin::{BasinInfo, ListBasinsRequest, ListBasinsResponse};
use s2_api::v1::stream::{ListStreamsRequest, ListStreamsResponse, StreamInfo};
use s2_common::basin::BasinName;
use s2_common::config::{BasinConfig, BasinReconfiguration, OptionalStreamConfig, StreamConfig, StreamReconfiguration};
use s2_common::resources::{ListLimit, ProvisionMode, ProvisionResult};
use s2_common::stream::StreamName;
use serde_json::Value;

use crate::access::{Caller, Need};
use crate::error::{Code, Error, Result};
use crate::names::{log_of, marker_of, split};
use crate::settings::{Settings, basin_json, merge, now_ms, stream_json};
use crate::streams::{Streams, in_use, is_gateway};

const AT_ONCE_MAX: usize = 16;

#[derive(Debug)]
pub struct Catalog {
    pub client: Client,
    pub streams: Arc<Streams>,
}

fn basin_info(name: BasinName, settings: &Settings) -> BasinInfo {
    s2_common::basin::BasinInfo { name, location: None, created_at: settings.created_at(), deleted_at: None }.into()
}

fn stream_info(name: StreamName, settings: &Settings) -> StreamInfo {
    StreamInfo { name, created_at: settings.created_at(), deleted_at: None, cipher: None }
}

fn refuse_cipher(config: &BasinConfig) -> Result<()> {
    let problem = "btrlog does not encrypt with a client's key: encrypt the bodies, or the store and the disks";
    if config.stream_cipher.is_some() { Err(Error::new(Code::NotImplemented, problem)) } else { Ok(()) }
}

/// The first `limit` of `names` after `start_after`, and whether there are more.
fn page<N: AsRef<str>>(
    names: impl Iterator<Item = N>,
    start_after: Option<&str>,
    limit: Option<usize>,
) -> (Vec<N>, bool) {
    let mut names = names.filter(|name| name.as_ref() > start_after.unwrap_or(""));
    (names.by_ref().take(limit.map_or(ListLimit::MAX, ListLimit::from).as_usize()).collect(), names.next().is_some())
}

fn retention(config: &StreamConfig) -> LogOptions {
    LogOptions::default().retain_age(config.retention_policy.age())
}

impl Catalog {
    async fn find(&self, name: &str) -> Result<Option<Log>> {
        match self.client.log(name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            log => Ok(Some(log?)),
        }
    }

    async fn settings_of(&self, name: &str) -> Result<Option<Settings>> {
        let Some(log) = self.find(name).await? else { return Ok(None) };
        Settings::load(&log).await.map(Some)
    }

    /// A log that the library has made in a basin makes that exist too.
    pub async fn basin(&self, basin: &BasinName) -> Result<BasinConfig> {
        match self.settings_of(&marker_of(basin)).await? {
            Some(settings) => settings.basin(),
            None if !self.client.list(&format!("{basin}/")).await?.is_empty() => Ok(BasinConfig::default()),
            None => Err(Error::new(Code::BasinNotFound, format!("there is no basin {basin}: create it first"))),
        }
    }

    pub async fn stream(&self, basin: &BasinName, stream: &StreamName) -> Result<Log> {
        match self.find(&log_of(basin, stream)?).await? {
            Some(log) => Ok(log),
            None => self.basin(basin).await.and(Err(no_stream(basin, stream))),
        }
    }

    /// Makes the log and its settings, or finds them. Either step may be all that an earlier try has done.
    async fn provision(
        &self,
        name: &str,
        options: LogOptions,
        config: Value,
        mode: &ProvisionMode,
    ) -> Result<(Log, ProvisionResult<Settings>)> {
        let (log, is_new) = match self.client.create(name, options).await {
            Err(error) if error.kind() == ErrorKind::Conflict => (self.client.log(name).await?, false),
            log => (log?, true),
        };
        let token = match mode {
            ProvisionMode::CreateOnly { request_token } => request_token.as_ref().map(ToString::to_string),
            ProvisionMode::Ensure => None,
        };
        let is_unfinished = is_new || token.is_some() && log.info().await?.epoch == 0;
        let (fresh, mut is_created, mut is_changed) = (Settings::new(config.clone(), token.clone()), false, false);
        let change = |old: Option<Settings>| match (old, mode) {
            (old, _)
                if old.as_ref().map_or(is_unfinished, |old| {
                    is_created && old.created_at_ms == fresh.created_at_ms && old.config == fresh.config
                }) =>
            {
                is_created = true;
                Ok(old.unwrap_or(fresh.clone()))
            }
            (old, ProvisionMode::Ensure) => {
                let old = old.unwrap_or_default();
                (is_created, is_changed) = (false, is_changed || old.config != fresh.config);
                Ok(old.with_config(config.clone()))
            }
            (Some(old), _) if token.is_some() && (&old.request_token, &old.config) == (&token, &fresh.config) => {
                is_created = false;
                Ok(old)
            }
            _ => Err(Error::new(Code::ResourceAlreadyExists, "it exists already: use it, or delete it first")),
        };
        let settings = Settings::update(&log, change).await?;
        let outcome = match (is_created, is_changed) {
            (true, _) => ProvisionResult::Created,
            (_, true) => ProvisionResult::Updated,
            _ => ProvisionResult::Noop,
        };
        Ok((log, outcome(settings)))
    }

    pub async fn provision_basin(
        &self,
        basin: BasinName,
        config: BasinConfig,
        mode: ProvisionMode,
    ) -> Result<ProvisionResult<BasinInfo>> {
        refuse_cipher(&config)?;
        let (_, outcome) =
            self.provision(&marker_of(&basin), LogOptions::default(), basin_json(&config), &mode).await?;
        Ok(outcome.map(|settings| basin_info(basin, &settings)))
    }

    pub async fn reconfigure_basin(&self, basin: &BasinName, change: BasinReconfiguration) -> Result<BasinConfig> {
        self.basin(basin).await?;
        let log = self.client.create_if_missing(&marker_of(basin), LogOptions::default()).await?;
        let change = |old: Option<Settings>| {
            let old = old.unwrap_or_default();
            let config = old.basin()?.reconfigure(change.clone());
            refuse_cipher(&config).map(|()| old.with_config(basin_json(&config)))
        };
        Settings::update(&log, change).await?.basin()
    }

    pub async fn provision_stream(
        &self,
        basin: &BasinName,
        stream: StreamName,
        config: OptionalStreamConfig,
        mode: ProvisionMode,
    ) -> Result<ProvisionResult<StreamInfo>> {
        let config = merge(config, &self.basin(basin).await?);
        let (log, mut outcome) =
            self.provision(&log_of(basin, &stream)?, retention(&config), stream_json(&config), &mode).await?;
        if matches!((&mode, &outcome), (ProvisionMode::Ensure, ProvisionResult::Updated(_) | ProvisionResult::Noop(_)))
            && self.apply(&log, &config).await?
        {
            outcome = ProvisionResult::Updated(outcome.into_inner());
        }
        Ok(outcome.map(|settings| stream_info(stream, &settings)))
    }

    /// Gives the log its retention, and this gateway's writer its settings. Returns whether the retention has changed.
    async fn apply(&self, log: &Log, config: &StreamConfig) -> Result<bool> {
        let is_changed = log.info().await?.retain_age != config.retention_policy.age();
        if is_changed {
            log.configure(retention(config)).await?;
        }
        if let Some(stream) = self.streams.owned(log.name()) {
            stream.reconfigure().await?;
        }
        Ok(is_changed)
    }

    /// For an append or a read of a stream that is missing. `is_allowed` asks the basin's settings.
    pub async fn create_on_use(
        &self,
        caller: &Caller,
        basin: &BasinName,
        stream: &StreamName,
        config: OptionalStreamConfig,
        is_allowed: fn(&BasinConfig) -> bool,
    ) -> Result<()> {
        if !is_allowed(&self.basin(basin).await?) || caller.check(Need::Write, Some(&log_of(basin, stream)?)).is_err() {
            return Err(no_stream(basin, stream));
        }
        match self
            .provision_stream(basin, stream.clone(), config, ProvisionMode::CreateOnly { request_token: None })
            .await
        {
            Err(error) if !error.is(Code::ResourceAlreadyExists) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn stream_config(&self, log: &Log) -> Result<StreamConfig> {
        Settings::load(log).await?.stream(log.info().await?.retain_age)
    }

    pub async fn reconfigure_stream(
        &self,
        basin: &BasinName,
        log: &Log,
        change: StreamReconfiguration,
    ) -> Result<StreamConfig> {
        let (defaults, retain_age) = (self.basin(basin).await?, log.info().await?.retain_age);
        let changed = |old: &Settings| {
            Ok::<_, Error>(merge(
                OptionalStreamConfig::from(old.stream(retain_age)?).reconfigure(change.clone()),
                &defaults,
            ))
        };
        let store = |old: Option<Settings>| {
            let old = old.unwrap_or_default();
            changed(&old).map(|config| old.with_config(stream_json(&config)))
        };
        let config = changed(&Settings::update(log, store).await?)?;
        self.apply(log, &config).await.map(|_| config)
    }

    async fn list(&self, caller: &Caller, prefix: &str) -> Result<Vec<String>> {
        let Some(prefix) = caller.narrow(prefix) else { return Ok(Vec::new()) };
        Ok(self.client.list(&prefix).await?.into_iter().filter(|log| caller.may_read(log)).collect())
    }

    pub async fn list_basins(&self, caller: &Caller, request: ListBasinsRequest) -> Result<ListBasinsResponse> {
        let logs = self.list(caller, request.prefix.as_deref().unwrap_or("")).await?;
        let mut basins: Vec<_> = logs.iter().filter_map(|log| Some(split(log)?.0)).collect();
        basins.sort_by(|left, right| (**left).cmp(right));
        basins.dedup_by(|left, right| **left == **right);
        let (names, has_more) = page(basins.into_iter(), request.start_after.as_deref(), request.limit);
        let describe = |name: BasinName| async move {
            let settings = self.settings_of(&marker_of(&name)).await?;
            Ok::<_, Error>(basin_info(name, &settings.unwrap_or_default()))
        };
        let basins = futures_util::stream::iter(names).map(describe).buffered(AT_ONCE_MAX).try_collect().await?;
        Ok(ListBasinsResponse { basins, has_more })
    }

    pub async fn list_streams(
        &self,
        caller: &Caller,
        basin: &BasinName,
        request: ListStreamsRequest,
    ) -> Result<ListStreamsResponse> {
        let logs = self.list(caller, &format!("{basin}/{}", request.prefix.as_deref().unwrap_or(""))).await?;
        // A key for another basin learns nothing of this one, not even whether it exists.
        if logs.is_empty() && caller.may_read(&marker_of(basin)) {
            self.basin(basin).await?;
        }
        let streams = logs.iter().filter_map(|log| split(log)?.1);
        let (names, has_more) = page(streams, request.start_after.as_deref(), request.limit);
        let describe = |name: StreamName| async move {
            Ok::<_, Error>(self.settings_of(&log_of(basin, &name)?).await?.map(|settings| stream_info(name, &settings)))
        };
        let streams: Vec<_> =
            futures_util::stream::iter(names).map(describe).buffered(AT_ONCE_MAX).try_collect().await?;
        Ok(ListStreamsResponse { streams: streams.into_iter().flatten().collect(), has_more })
    }

    /// Deleting a log would evict its writer, and a hold may be that of a database.
    async fn check_deletable(&self, log: &Log) -> Result<()> {
        log.check_single_writer()?;
        let info = log.info().await?;
        if info.open && !info.holder.as_ref().is_some_and(is_gateway) {
            return Err(in_use(log, info.holder.as_ref()));
        }
        info.holds.keys().next().map_or(Ok(()), |hold| {
            Err(Error::invalid(format!(
                "log {:?} has the hold {hold:?}: release that, or run `btrlog delete`",
                log.name()
            )))
        })
    }

    pub async fn delete_stream(&self, log: &Log) -> Result<()> {
        self.check_deletable(log).await?;
        self.streams.delete(log, None).await
    }

    /// It refuses before it has deleted anything. The settings go last, so one that is cut short can be repeated.
    pub async fn delete_basin(&self, caller: &Caller, basin: &BasinName) -> Result<()> {
        self.basin(basin).await?;
        let (names, marker) = (self.client.list(&format!("{basin}/")).await?, marker_of(basin));
        let check = |name: String| async move {
            caller.check(Need::Write, Some(&name))?;
            let Some(log) = self.find(&name).await? else { return Ok(None) };
            self.check_deletable(&log).await.map(|()| Some(log))
        };
        let logs: Vec<_> = futures_util::stream::iter(names).map(check).buffered(AT_ONCE_MAX).try_collect().await?;
        let (last, first): (Vec<_>, Vec<_>) = logs.into_iter().flatten().partition(|log| log.name() == marker);
        for logs in [first, last] {
            let delete = |log: Log| async move {
                self.delete_stream(&log).await.or_else(|it| if it.is(Code::StreamNotFound) { Ok(()) } else { Err(it) })
            };
            futures_util::stream::iter(logs).map(Ok).try_for_each_concurrent(AT_ONCE_MAX, delete).await?;
        }
        Ok(())
    }

    /// Deletes the streams that have asked for it, and have been empty for long enough.
    pub async fn delete_empty(&self) -> Result<()> {
        for name in self.client.list("").await? {
            if let Some((_, Some(_))) = split(&name)
                && let Err(error) = self.delete_if_empty(&name).await
            {
                tracing::debug!("{name} was not checked for deletion: {error}");
            }
        }
        Ok(())
    }

    async fn delete_if_empty(&self, name: &str) -> Result<()> {
        let log = self.client.log(name).await?;
        let settings = Settings::load(&log).await?;
        let Some(age) = settings.stream(None)?.delete_on_empty.min_age() else { return Ok(()) };
        let info = log.info().await?;
        if info.open || !info.holds.is_empty() || info.first_lsn <= info.committed_lsn {
            return Ok(());
        }
        // The time of the last append has gone with its record.
        let since = settings.empty_since.filter(|it| it.0 == info.committed_lsn).map(|it| it.1);
        match since.or((info.committed_lsn == 0).then_some(settings.created_at_ms)) {
            Some(since) if u128::from(now_ms().saturating_sub(since)) >= age.as_millis() => {
                self.streams.delete(&log, Some(info.committed_lsn)).await
            }
            Some(_) => Ok(()),
            None => {
                let empty_since = Some((info.committed_lsn, now_ms()));
                Settings::update(&log, |old| Ok(old.unwrap_or_default().with_empty_since(empty_since))).await.map(drop)
            }
        }
    }
}

pub fn no_stream(basin: &BasinName, stream: &StreamName) -> Error {
    Error::new(Code::StreamNotFound, format!("basin {basin} has no stream {stream:?}: create it first"))
}
