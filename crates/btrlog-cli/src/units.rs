//! Sizes, durations and rates as people type them.

use std::time::Duration;

const DAY: Duration = Duration::from_secs(86_400);
/// This keeps every deadline far from overflowing.
const DURATION_MAX: Duration = DAY.saturating_mul(3650);

fn normalise(text: &str) -> Result<String, String> {
    match text.trim() {
        text if text.starts_with('-') => Err("it cannot be negative".into()),
        text => Ok(text.to_lowercase()),
    }
}

/// Splits off the letters at the end.
fn split_unit(text: &str) -> (&str, &str) {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    (number.trim_end(), unit)
}

/// Every prefix is a power of 1024.
pub fn parse_size<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    const EXPECTED: &str = "expected a size such as 4096, 64KiB, 16M or 1.5G";
    const TOO_LARGE: &str = "it is too large";
    let text = normalise(text)?;
    let (number, unit) = split_unit(&text);
    let count: f64 = number.parse().map_err(|_| EXPECTED)?;
    let unit = match unit {
        // Whoever writes a fraction of a byte has forgotten the prefix.
        "" | "b" | "byte" | "bytes" if count.fract() > 0.0 => return Err(EXPECTED.into()),
        "byte" | "bytes" => "b",
        unit => unit,
    };
    // The zero lets a number begin with its point.
    match parse_size::Config::new().with_binary().parse_size(format!("0{number}{unit}")) {
        Ok(bytes) => T::try_from(bytes).map_err(|_| TOO_LARGE.into()),
        Err(parse_size::Error::PosOverflow) => Err(TOO_LARGE.into()),
        Err(_) => Err(EXPECTED.into()),
    }
}

/// A number on its own counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const EXPECTED: &str = "expected a duration such as 500ms, 30s, 2min or 1m30s";
    let text = normalise(text)?;
    let (number, unit) = split_unit(&text);
    let seconds = match number.parse::<f64>() {
        // `humantime` refuses long fractions, such as scripts compute.
        Ok(count) => count * length_of(unit).ok_or(EXPECTED)?.as_secs_f64(),
        // It would also read `1 2s` as 12 seconds.
        Err(_) if !number.contains(char::is_alphabetic) => return Err(EXPECTED.into()),
        Err(_) => humantime::parse_duration(&text).map_err(|_| EXPECTED)?.as_secs_f64(),
    };
    let duration = Duration::try_from_secs_f64(seconds).ok().filter(|duration| *duration <= DURATION_MAX);
    duration.ok_or("it is too long: the limit is 3650 days".into())
}

/// A month and a year have whole days, as on a bill, where `humantime` takes their averages.
fn length_of(unit: &str) -> Option<Duration> {
    match unit {
        "" => Some(Duration::from_secs(1)),
        "μs" => Some(Duration::from_micros(1)),
        "millisecond" | "milliseconds" => Some(Duration::from_millis(1)),
        "mo" | "month" | "months" => Some(30 * DAY),
        "y" | "yr" | "year" | "years" => Some(365 * DAY),
        unit => humantime::parse_duration(&format!("1{unit}")).ok(),
    }
}

pub fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|duration| !duration.is_zero()).ok_or("it must be above zero".into())
}

/// A duration whose unit must leave no doubt, because a wrong guess would silently lose records or leave them out.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    if text.trim().parse::<f64>().is_ok() {
        return Err("it needs a unit, as in 30s, 10m, 12h or 7d".into());
    }
    let age = parse_duration(text)?;
    match text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M") {
        true => Err("M may mean minutes or months: write min or months".into()),
        false => Ok(age),
    }
}

/// A bound that `none` lifts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound<T>(pub Option<T>);

pub fn parse_bound<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Bound<T>, String> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(Bound(None)) } else { parse(text).map(Some).map(Bound) }
}

/// Returns events a second. Every prefix is a power of 1000.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    const EXPECTED: &str = "expected a rate such as 5000, 20k, 1.5M/s, 30/min or 100M/month";
    let text = normalise(text)?;
    let (count, period) = text.split_once('/').or(text.split_once(" per ")).unwrap_or((&text, "s"));
    let (number, prefix) = split_unit(count.trim_end());
    let scale = match prefix {
        "" => 1.0,
        "k" | "thousand" => 1e3,
        "m" | "million" => 1e6,
        "g" | "b" | "billion" => 1e9,
        _ => return Err(EXPECTED.into()),
    };
    if number.contains(',') {
        return Err("a comma may mark thousands or a fraction: write 1500 or 1.5".into());
    }
    let number = number.replace('_', "").parse::<f64>().ok().filter(|number| number.is_finite()).ok_or(EXPECTED)?;
    let period = period.trim();
    let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
    Ok(number * scale / parse_positive_duration(&format!("{one}{period}")).map_err(|_| EXPECTED)?.as_secs_f64())
}

pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// In days at most, since a month has no one length.
pub fn show_age(age: Duration) -> String {
    let (days, rest) = (age.as_secs() / DAY.as_secs(), Duration::from_secs(age.as_secs() % DAY.as_secs()));
    match days {
        0 => humantime::format_duration(rest).to_string(),
        _ if rest.is_zero() => format!("{days}d"),
        _ => format!("{days}d {}", humantime::format_duration(rest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["16MiB", "16 mb", "16M", " 16m ", "16Mi", "16384K", "16777216", "16777216 bytes", "16.0M"] {
            assert_eq!(parse_size(text), Ok(16u64 << 20), "{text}");
        }
        for (text, bytes) in [("0", 0u64), ("1.5G", 3 << 29), (".5kb", 512), ("0.1K", 102), ("2TB", 2 << 40)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn bad_sizes_name_their_cause() {
        for text in ["", "M", ".", "1.5", "1,5G", "1.2.3M", "16X", "1 2", "1M1", "١٢"] {
            assert!(parse_size::<u64>(text).unwrap_err().contains("such as"), "{text}");
        }
        for text in ["18446744073709551616", "16777216T", &"9".repeat(60)] {
            assert!(parse_size::<u64>(text).unwrap_err().contains("too large"), "{text}");
        }
        assert!(parse_size::<u64>("-1M").unwrap_err().contains("negative"));
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for text in ["90s", "90", "1m30s", "1 min 30 sec", "1.5 Minutes", "90000ms", "0.025h", "90000000µs"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["300ms", ".3s", "0.30000000000000004", "300 milliseconds"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(300)), "{text}");
        }
        assert_eq!(parse_duration("10 years"), Ok(DURATION_MAX));
    }

    #[test]
    fn bad_durations_name_their_cause() {
        for text in ["", "s", "1m30", "1 2s", "1s-1s", "5 parsecs", "1:30"] {
            assert!(parse_duration(text).unwrap_err().contains("such as"), "{text}");
        }
        for text in ["3651d", "3650d1s", &"9".repeat(60)] {
            assert!(parse_duration(text).unwrap_err().contains("too long"), "{text}");
        }
        assert!(parse_duration("-5s").unwrap_err().contains("negative"));
        assert!(parse_positive_duration("0ms").unwrap_err().contains("above zero"));
    }

    #[test]
    fn an_age_has_a_clear_unit_and_reads_back() {
        for text in ["45s", "1h 30m", "90d", "400d 1s"] {
            assert_eq!(parse_age(text).map(show_age).as_deref(), Ok(text));
        }
        assert!(parse_age("7").unwrap_err().contains("unit") && parse_age("6M").unwrap_err().contains("months"));
    }

    #[test]
    fn rates_are_read_as_people_type_them() {
        for text in ["20000", "20k", "20 K/s", "20_000", "2e4", "0.02M", "1.2 million per minute", "200k / 10s"] {
            assert_eq!(parse_rate(text), Ok(20_000.0), "{text}");
        }
        for text in ["2592k/month", "604800/week", "31.536M/year"] {
            assert!((parse_rate(text).unwrap() - 1.0).abs() < 1e-9, "{text}");
        }
        for text in ["", "k", "nan", "inf", "1e999", "5/", "5/0s", "5/parsec", "5 MB/s", "1/s/s"] {
            assert!(parse_rate(text).unwrap_err().contains("such as"), "{text}");
        }
        assert!(parse_rate("1,500").unwrap_err().contains("comma"));
    }

    #[test]
    fn sizes_are_shown_in_the_largest_unit() {
        assert_eq!([0, 1000, 1536, 10 << 20].map(show_size), ["0 B", "1000 B", "1.5 KiB", "10 MiB"]);
    }
}
