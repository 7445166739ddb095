//! What S2 knows of a basin or a stream, and a log does not.

use std::time::{Duration, SystemTime};

use btrlog::{Document, Log, Lsn};
use s2_api::v1::config as api;
use s2_common::config::{BasinConfig, OptionalStreamConfig, RetentionPolicy, StreamConfig};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;

use crate::error::{Code, Error, Result};
use crate::names::APPLICATION;

const NAME: &str = "settings";

pub fn now_ms() -> u64 {
    to_ms(SystemTime::now())
}

pub fn to_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// Later times count as the year 2500.
pub fn from_ms(ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(16_725_225_600_000))
}

/// A log that the library has made has none, and counts as having the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    revision: u64,
    pub created_at_ms: u64,
    /// With it, a client may repeat the request that created this.
    pub request_token: Option<String>,
    /// In the JSON of S2's API. A stream's retention is its log's own, whatever this says.
    pub config: Option<Value>,
    /// The log's end when it was first seen to have no records, and the time.
    pub empty_since: Option<(Lsn, u64)>,
}

impl Document for Settings {
    const KIND: &'static str = "s2-settings";
    const VERSION: u8 = 2;

    fn revise(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::new(Code::Storage, format!("its stored configuration is not understood: {error}; set it again"))
}

pub fn stream_json(config: &StreamConfig) -> Value {
    serde_json::to_value(api::StreamConfig::from(config.clone())).expect("it is plain data")
}

pub fn basin_json(config: &BasinConfig) -> Value {
    serde_json::to_value(api::BasinConfig::from(config.clone())).expect("it is plain data")
}

/// S2 keeps records for a week by default, and a log for ever.
pub fn merge(own: OptionalStreamConfig, basin: &BasinConfig) -> StreamConfig {
    let mut defaults = basin.default_stream_config.clone();
    defaults.retention_policy.get_or_insert(RetentionPolicy::Infinite());
    own.merge(defaults)
}

impl Settings {
    pub fn new(config: Value, request_token: Option<String>) -> Settings {
        Settings { created_at_ms: now_ms(), request_token, config: Some(config), ..Settings::default() }
    }

    pub async fn load(log: &Log) -> Result<Settings> {
        Ok(log.attachments(APPLICATION).load(NAME).await?.unwrap_or_default())
    }

    pub async fn update(log: &Log, change: impl FnMut(Option<Settings>) -> Result<Settings>) -> Result<Settings> {
        log.attachments(APPLICATION).update(NAME, change).await
    }

    pub fn with_config(self, config: Value) -> Settings {
        Settings { config: Some(config), ..self }
    }

    pub fn with_empty_since(self, empty_since: Option<(Lsn, u64)>) -> Settings {
        Settings { empty_since, ..self }
    }

    pub fn created_at(&self) -> OffsetDateTime {
        from_ms(self.created_at_ms).into()
    }

    pub fn basin(&self) -> Result<BasinConfig> {
        let parse = |json| api::BasinConfig::deserialize(json).map_err(unreadable)?.try_into().map_err(unreadable);
        self.config.as_ref().map_or(Ok(BasinConfig::default()), parse)
    }

    pub fn stream(&self, retain_age: Option<Duration>) -> Result<StreamConfig> {
        let parse = |json| api::StreamConfig::deserialize(json).map_err(unreadable)?.try_into().map_err(unreadable);
        let own: OptionalStreamConfig = self.config.as_ref().map_or(Ok(OptionalStreamConfig::default()), parse)?;
        Ok(StreamConfig {
            retention_policy: retain_age.map_or(RetentionPolicy::Infinite(), RetentionPolicy::Age),
            ..own.into()
        })
    }
}
