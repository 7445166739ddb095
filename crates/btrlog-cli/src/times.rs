//! Points in time, as people type them and as they are printed.

use std::time::{Duration, SystemTime};

use btrlog_proto::Time;
use chrono::{DateTime, FixedOffset, NaiveDate, SecondsFormat};

use crate::units;

/// RFC 3339 has no year after 9999. Only a damaged index has such a time.
const SINCE_1970_MAX: Duration = Duration::new(253_402_300_799, 999_999_999);

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// It also takes an offset without a colon, as `strftime` writes it.
pub fn parse_rfc_3339(text: &str) -> Option<Time> {
    text.parse::<DateTime<FixedOffset>>().ok().map(|time| btrlog_store::from_system_time(time.into()))
}

/// A time with its zone, or an age. It is cut to a microsecond, as a record's time is.
pub fn parse(text: &str) -> Result<SystemTime, String> {
    let time = since_1970(parse_exactly(text.trim())?);
    Ok(SystemTime::UNIX_EPOCH + Duration::new(time.as_secs(), time.subsec_micros() * 1000))
}

fn parse_exactly(text: &str) -> Result<SystemTime, String> {
    const EXPECTED: &str = "expected a time such as 2026-03-01T14:30:00Z or \"2026-03-01 14:30:00+02:00\", or an age \
                            such as 10m";
    let spaced = text.to_uppercase().replace("UTC", "Z").replace('T', " ");
    let zoned =
        |text: &str| ["%F %T%.f %#z", "%F %R %#z"].iter().find_map(|it| DateTime::parse_from_str(text, it).ok());
    if let Some(time) = zoned(&spaced) {
        Ok(time.into())
    } else if zoned(&format!("{spaced}Z")).is_some() {
        Err("a time without a zone is ambiguous: add Z for UTC, or an offset such as +02:00".into())
    } else if let Ok(date) = NaiveDate::parse_from_str(text, "%F") {
        Err(format!("a date without a time and a zone is ambiguous: for its start in UTC, write {date}T00:00:00Z"))
    } else if text.eq_ignore_ascii_case("now") {
        Ok(SystemTime::now())
    } else {
        let explain = |problem: String| if problem.starts_with("expected") { EXPECTED.into() } else { problem };
        Ok(SystemTime::now() - units::parse_age(text.trim_end_matches(" ago")).map_err(explain)?)
    }
}

/// RFC 3339, in UTC and with microseconds.
pub fn show(time: SystemTime) -> String {
    (DateTime::UNIX_EPOCH + since_1970(time).min(SINCE_1970_MAX)).to_rfc3339_opts(SecondsFormat::Micros, true)
}

/// Like [`show`], for many times in a row. It works out the calendar only when the second changes.
#[derive(Debug, Default)]
pub struct Printer {
    second: Option<u64>,
    text: Vec<u8>,
}

impl Printer {
    pub fn show(&mut self, time: SystemTime) -> &[u8] {
        let elapsed = since_1970(time);
        if self.second.replace(elapsed.as_secs()) != Some(elapsed.as_secs()) {
            self.text = show(time).into();
        }
        let (mut micros, end) = (elapsed.subsec_micros(), self.text.len() - "Z".len());
        for digit in self.text[end - 6..end].iter_mut().rev() {
            *digit = b'0' + (micros % 10) as u8;
            micros /= 10;
        }
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in [
            "2026-03-01T13:30:00Z",
            "2026-03-01t13:30:00z",
            "2026-03-01 15:30:00+02:00",
            "2026-03-01T14:30:00.000+0100",
            " 2026-03-01 08:00 -05:30\n",
            "2026-03-01 13:30:00 UTC",
            "2026-03-01T13:30:00.0000009Z",
        ] {
            assert_eq!(parse(text).map(show).as_deref(), Ok("2026-03-01T13:30:00.000000Z"), "{text}");
        }
        assert_eq!(parse("1900-01-01T00:00:00Z"), Ok(SystemTime::UNIX_EPOCH));
        for text in ["90m", "1h30m", "1.5 hours ago"] {
            let (before, time) = (parse("now").unwrap(), parse(text).unwrap() + Duration::from_secs(5400));
            assert!((before..=parse("now").unwrap()).contains(&time), "{text}");
        }
    }

    #[test]
    fn bad_times_name_their_cause() {
        for (text, cause) in [
            ("2026-03-01T13:30:00", "without a zone is ambiguous"),
            ("2026-03-01 13:30", "without a zone is ambiguous"),
            ("2026-03-01", "write 2026-03-01T00:00:00Z"),
            ("2026-02-30T00:00:00Z", "expected a time"),
            ("2026-03-01 13:30:00 CET", "expected a time"),
            ("yesterday", "expected a time"),
            ("", "expected a time"),
            ("1772371800", "unit"),
            ("-10m", "negative"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}: {:?}", parse(text));
        }
    }

    #[test]
    fn the_printer_agrees_with_the_calendar() {
        let mut printer = Printer::default();
        for micros in [1, 999_999, 1_000_000, 1_000_010, 1_772_371_800_123_456, 1_772_371_800_000_007, 5] {
            let time = btrlog_store::to_system_time(Time(micros)).unwrap();
            assert_eq!(printer.show(time), show(time).as_bytes());
            assert_eq!(parse_rfc_3339(&show(time)), Some(Time(micros)));
        }
        assert_eq!(parse_rfc_3339("1970-01-01T01:00:01+0100"), Some(Time(1_000_000)));
        assert_eq!(btrlog_store::to_system_time(Time(u64::MAX)).map(show).unwrap(), "9999-12-31T23:59:59.999999Z");
    }
}
