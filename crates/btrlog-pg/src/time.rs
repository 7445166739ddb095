//! Points in time.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use chrono::{DateTime, FixedOffset, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

/// PostgreSQL counts from the year 2000.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub(crate) i64);

impl Time {
    pub(crate) fn now() -> Time {
        Time(Utc::now().timestamp_micros())
    }

    pub(crate) fn of_postgres(micros: i64) -> Time {
        Time(micros.saturating_add(POSTGRES_EPOCH_MICROS))
    }

    pub(crate) fn for_postgres(self) -> i64 {
        self.0 - POSTGRES_EPOCH_MICROS
    }

    fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or_default()
    }
}

impl Add<Duration> for Time {
    type Output = Time;
    fn add(self, time: Duration) -> Time {
        Time(self.0.saturating_add(time.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;
    fn sub(self, time: Duration) -> Time {
        Time(self.0.saturating_sub(time.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::Micros, true))
    }
}

impl FromStr for Time {
    type Err = &'static str;

    /// A time with no offset is refused: this machine, the server and the user may each be in another zone.
    fn from_str(text: &str) -> Result<Time, Self::Err> {
        let text = text.trim().replace("UTC", "Z").replace(['T', 't'], " ");
        let parse = |format| DateTime::<FixedOffset>::parse_from_str(&text, format).ok();
        let time = ["%F %T%.f %#z", "%F %R %#z"].into_iter().find_map(parse);
        time.map(|time| Time(time.timestamp_micros())).ok_or(
            "give a date, a time and its offset from UTC, like \"2026-03-01 14:30:00+01\" or 2026-03-01T13:30:00Z",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_agree() {
        let spellings = [
            "2026-03-01T13:30:00Z",
            "2026-03-01 14:30:00+01",
            "2026-03-01 13:30:00.000 UTC",
            " 2026-03-01 08:00 -05:30\n",
            "2026-03-01t14:30:00+0100",
        ];
        for text in spellings {
            assert_eq!(text.parse::<Time>().unwrap().to_string(), "2026-03-01T13:30:00.000000Z", "{text}");
        }
        assert_eq!(Time::of_postgres(1).to_string().parse(), Ok(Time::of_postgres(1)));
        for text in ["2026-03-01 13:30:00", "2026-03-01", "2026-02-30 00:00Z", "now", "2026-03-01 13:30:00 CET"] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }
}
