//! What a database's URI and the environment ask for.

use std::path::PathBuf;
use std::time::Duration;

use btrlog::{ClientOptions, WriterOptions};

use crate::error::{Error, Result};

/// That of the command line, and so of `btrlog dev`.
const STORE_DEFAULT: &str = "./btrlog-data";
const OURS: [&str; 9] = ["log", "store", "key", "zone", "role", "lease", "retain", "timeout", "stale_reads"];
const SQLITES: [&str; 6] = ["vfs", "mode", "modeof", "cache", "psow", "readonly_shm"];
const DURATION_MAX: Duration = Duration::from_secs(3650 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Replica,
    Standby,
}

/// Databases for which this is the same share a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub store: String,
    key: Option<PathBuf>,
    zone: Option<String>,
    pub timeout: Duration,
}

impl Access {
    pub fn client_options(&self) -> ClientOptions {
        let options = self.key.iter().fold(ClientOptions::default().timeout(self.timeout), ClientOptions::key_file);
        self.zone.iter().fold(options, ClientOptions::zone)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// A file that has a log already need not name it.
    pub log: Option<String>,
    pub access: Access,
    pub role: Role,
    pub lease: Duration,
    /// Without it, the log keeps what it has been told before.
    pub retain: Option<Duration>,
    pub allows_stale_reads: bool,
}

/// Whether the URI asks for this extension itself, where an attached file merely inherits it.
pub fn is_addressed(parameters: &[(String, String)]) -> bool {
    parameters.iter().any(|(key, _)| key == "vfs" || OURS.contains(&key.as_str()))
}

fn check_keys(parameters: &[(String, String)]) -> Result<()> {
    for (index, (key, value)) in parameters.iter().enumerate() {
        let problem = match key.as_str() {
            _ if parameters[..index].iter().any(|(earlier, other)| earlier == key && other != value) => {
                "is given twice: keep one".into()
            }
            // A slip of this kind would make a new log, and a primary in place of a replica.
            "log" if value.contains(['=', '?', '"', '\'']) || value.trim() != value => {
                format!("is {value:?}: part parameters with &, and leave out quotes and blanks")
            }
            "nolock" | "immutable" => "would hide transactions from the extension: leave it out".into(),
            // Drivers such as Go's put their own options there.
            key if key.starts_with('_') || OURS.contains(&key) || SQLITES.contains(&key) => continue,
            _ => format!("is unknown: the extension takes {}", OURS.join(", ")),
        };
        return Err(Error::invalid(format!("the URI's parameter {key:?} {problem}")));
    }
    Ok(())
}

fn parse_duration(key: &str, text: &str) -> Result<Duration> {
    // That would mean months.
    let duration = humantime::parse_duration(text).ok().filter(|it| *it <= DURATION_MAX && !text.contains('M'));
    duration
        .ok_or_else(|| Error::invalid(format!("{key}={text:?} is no duration: write it as 500ms, 30s, 10min or 7d")))
}

impl Settings {
    pub fn parse(parameters: &[(String, String)]) -> Result<Settings> {
        check_keys(parameters)?;
        let given = |key: &str| parameters.iter().find(|it| it.0 == key).map(|it| it.1.as_str());
        // An empty variable counts as unset.
        let or_variable = |key, name| {
            given(key).map(String::from).or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
        };
        let duration = |key| given(key).map(|text| parse_duration(key, text)).transpose();
        // Making the default would put a forgetful service's log on the very disk that it should outlive.
        let default_store = || std::path::Path::new(STORE_DEFAULT).is_dir().then(|| STORE_DEFAULT.into());
        let store = or_variable("store", "BTRLOG_STORE").or_else(default_store).ok_or_else(|| {
            Error::invalid("no store is named: set BTRLOG_STORE, add store=URL to the URI, or run `btrlog dev` here")
        })?;
        let role = match given("role") {
            None | Some("primary") => Role::Primary,
            Some("replica") => Role::Replica,
            Some("standby") => Role::Standby,
            Some(other) => {
                return Err(Error::invalid(format!("role={other:?} is unknown: choose primary, replica or standby")));
            }
        };
        let allows_stale_reads = match given("stale_reads") {
            None | Some("0" | "off" | "false" | "no") => false,
            Some("1" | "on" | "true" | "yes") => true,
            Some(other) => return Err(Error::invalid(format!("stale_reads={other:?} is unknown: choose on or off"))),
        };
        if given("cache") == Some("shared") && !allows_stale_reads {
            let problem = "a shared cache is read unasked, even after another machine has taken over";
            return Err(Error::invalid(format!("{problem}: leave out cache=shared, or add stale_reads=on")));
        }
        let lease = duration("lease")?.unwrap_or(Duration::from_secs(3));
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&lease) {
            return Err(Error::invalid(format!("a lease of {lease:?} is not possible: choose 100ms to 1h")));
        }
        let access = Access {
            store,
            key: or_variable("key", "BTRLOG_KEY_FILE").map(PathBuf::from),
            zone: or_variable("zone", "BTRLOG_ZONE"),
            timeout: duration("timeout")?.unwrap_or(Duration::from_secs(30)),
        };
        let log = given("log").map(String::from);
        Ok(Settings { log, access, role, lease, retain: duration("retain")?, allows_stale_reads })
    }

    pub fn writer_options(&self) -> WriterOptions {
        WriterOptions::default().lease(Some(self.lease))
    }
}
