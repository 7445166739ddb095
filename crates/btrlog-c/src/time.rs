//! Times as C has them: microseconds since 1970.

use std::time::{Duration, SystemTime};

pub(crate) fn from_micros(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
}

/// No record has a time of 0, which leaves that for none.
pub(crate) fn to_micros(time: Option<SystemTime>) -> u64 {
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(u64::MAX)
}
