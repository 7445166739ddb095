//! S2 counts a record's age from its arrival, and a log from its time, which a client may set far back.
//!
//! So a log's age is its stream's, plus an allowance for the most that any batch has been dated back.

use std::time::Duration;

use btrlog::{Log, LogOptions};

use crate::error::Result;
use crate::settings::Settings;

/// With a margin, a client whose timestamps fall ever further behind costs few requests to the store.
const MARGIN_MAX_S: u64 = 3600;

/// Gives the log a stream's age. Returns whether that has changed anything.
pub async fn set_age(log: &Log, age: Option<Duration>) -> Result<bool> {
    let mut is_changed = false;
    // The stream's writer may raise the allowance meanwhile, so it is read again after each change.
    for _ in 0..3 {
        let allowance = Settings::load(log).await?.allowance();
        let wanted = age.map(|age| age.saturating_add(allowance));
        if log.info().await?.retain_age == wanted {
            break;
        }
        log.configure(LogOptions::default().retain_age(wanted)).await?;
        is_changed = true;
    }
    Ok(is_changed)
}

/// Makes room for a batch that is dated back by so many seconds, and returns the new allowance.
pub async fn allow_for(log: &Log, lag_s: u64) -> Result<u64> {
    let old = Settings::load(log).await?;
    if lag_s <= old.allowance_s {
        return Ok(old.allowance_s);
    }
    let allowance_s = lag_s + (lag_s / 8).clamp(1, MARGIN_MAX_S);
    // The log comes first, so that a crash leaves it keeping too much rather than too little.
    if let Some(age) = old.stream(log.info().await?.retain_age)?.retention_policy.age() {
        let age = age.saturating_add(Duration::from_secs(allowance_s));
        log.configure(LogOptions::default().retain_age(Some(age))).await?;
    }
    let new = Settings::update(log, |it| Ok(it.unwrap_or_default().with_allowance(allowance_s))).await?;
    // Another gateway has changed the stream meanwhile, and either change of the log may have undone the other.
    if new.configured_age()? != old.configured_age()? {
        set_age(log, new.configured_age()?).await?;
    }
    Ok(new.allowance_s)
}
