//! Options, as `name=value` strings, so that new ones change no type.

use std::ffi::c_char;
use std::str::FromStr;
use std::time::Duration;

use btrlog::{ClientOptions, Compression, LogOptions, Mode, WriterOptions};

use crate::arguments::text;
use crate::status::{Result, invalid};

/// Ends the walk of most arrays that lack their NULL.
const OPTIONS_MAX: usize = 64;

/// Sets an option, or says what its value should be.
type Setter<T> = fn(T, &str) -> std::result::Result<T, &'static str>;

const CLIENT: &[(&str, Setter<ClientOptions>)] = &[
    ("key_file", |options, value| Ok(options.key_file(value))),
    ("zone", |options, value| Ok(options.zone(value))),
    ("timeout_ms", |options, value| Ok(options.timeout(Duration::from_millis(number(value)?)))),
    ("window_size", |options, value| Ok(options.window_size(number(value)?))),
    ("tail_size", |options, value| Ok(options.tail_size(number(value)?))),
    ("datagram_size_max", |options, value| Ok(options.datagram_size_max(number(value)?))),
];

const LOG: &[(&str, Setter<LogOptions>)] = &[
    ("mode", |options, value| match value {
        "quorum" => Ok(options.mode(Mode::Quorum)),
        "bucket" => Ok(options.mode(Mode::Bucket)),
        "chain" => Ok(options.mode(Mode::Chain)),
        _ => Err("quorum, bucket or chain"),
    }),
    ("fallback", |options, value| match value {
        "bucket" => Ok(options.fallback(Some(Mode::Bucket))),
        "none" => Ok(options.fallback(None)),
        _ => Err("bucket or none"),
    }),
    ("replicas", |options, value| Ok(options.replicas(number(value)?))),
    ("write_quorum", |options, value| Ok(options.write_quorum(number(value)?))),
    ("segment_size", |options, value| Ok(options.segment_size(number(value)?))),
    ("puts_in_flight", |options, value| Ok(options.puts_in_flight(number(value)?))),
    ("puts_per_second", |options, value| Ok(options.puts_per_second(number(value)?))),
    ("compression", |options, value| match value {
        "zstd" => Ok(options.compression(Compression::Zstd)),
        "none" => Ok(options.compression(Compression::None)),
        _ => Err("zstd or none"),
    }),
    ("retain_age_s", |options, value| Ok(options.retain_age(limit(value)?.map(Duration::from_secs)))),
    ("retain_size", |options, value| Ok(options.retain_size(limit(value)?))),
];

const WRITER: &[(&str, Setter<WriterOptions>)] = &[
    ("lease_ms", |options, value| Ok(options.lease(limit(value)?.map(Duration::from_millis)))),
    ("name", |options, value| Ok(options.name(value))),
    ("address", |options, value| Ok(options.address(value))),
    ("term", |options, value| Ok(options.term(number(value)?))),
    ("if_epoch", |options, value| Ok(options.if_epoch(number(value)?))),
];

fn limit(value: &str) -> std::result::Result<Option<u64>, &'static str> {
    (value != "none").then(|| value.parse()).transpose().map_err(|_| "a whole number with no unit, or none")
}

fn number<T: FromStr>(value: &str) -> std::result::Result<T, &'static str> {
    value.parse().map_err(|_| "a whole number within its range, with no unit")
}

pub(crate) unsafe fn client(list: *const *const c_char) -> Result<ClientOptions> {
    // SAFETY: as for `parse`.
    unsafe { parse(list, "client", CLIENT) }
}

pub(crate) unsafe fn log(list: *const *const c_char) -> Result<LogOptions> {
    // SAFETY: as for `parse`.
    unsafe { parse(list, "log", LOG) }
}

pub(crate) unsafe fn writer(list: *const *const c_char) -> Result<WriterOptions> {
    // SAFETY: as for `parse`.
    unsafe { parse(list, "writer", WRITER) }
}

/// `list` is null, or an array of C strings that ends with a null.
unsafe fn parse<T: Default>(list: *const *const c_char, of: &str, setters: &[(&str, Setter<T>)]) -> Result<T> {
    let mut options = T::default();
    for index in 0..=OPTIONS_MAX {
        // SAFETY: no earlier entry was the last.
        let option = unsafe {
            if list.is_null() || (*list.add(index)).is_null() {
                return Ok(options);
            }
            text("options", *list.add(index))?
        };
        let refuse = |advice: &str| invalid(format!("the {of} option \"{option:.100}\" is not possible: {advice}"));
        let (name, value) = option.split_once('=').ok_or_else(|| refuse("write it as name=value"))?;
        let (_, set) = setters.iter().find(|(known, _)| *known == name).ok_or_else(|| {
            refuse(&format!("choose from {}", setters.iter().map(|it| it.0).collect::<Vec<_>>().join(", ")))
        })?;
        options = set(options, value).map_err(|expected| refuse(&format!("give {expected}")))?;
    }
    Err(invalid(format!("there are more than {OPTIONS_MAX} options: end the array with NULL")))
}
