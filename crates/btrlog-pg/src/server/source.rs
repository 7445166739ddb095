//! Where a server is and how to log in: a connection string, completed as libpq would.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::conninfo::{self, Options};
use crate::{Error, Result};

/// Each option that counts, and the variable that stands in for it.
const OPTIONS: [(&str, &str); 13] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
];
/// These change nothing here. One that asks for protection, such as `sslcrl`, must not be among them.
const IGNORED: [&str; 6] = [
    "dbname",
    "replication",
    "target_session_attrs",
    "client_encoding",
    "fallback_application_name",
    "tcp_user_timeout",
];
const FILE_SIZE_MAX: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Debug)]
pub struct Host {
    /// A name, an address, or the directory of a Unix socket.
    pub name: String,
    /// What to connect to.
    pub address: String,
    pub port: u16,
}

#[derive(Clone)]
pub struct Source {
    pub(super) hosts: Vec<Host>,
    pub(super) user: String,
    pub(super) ssl_mode: SslMode,
    pub(super) binding: Binding,
    pub(super) connect_timeout: Duration,
    options: Options,
    home: Option<PathBuf>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL at {} port {}", self.name, self.port)
    }
}

fn choose<T: Copy>(options: &Options, key: &str, default: T, choices: &[(&str, T)]) -> Result<T> {
    let Some(value) = options.get(key) else { return Ok(default) };
    choices.iter().find(|choice| choice.0 == value).map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        Error::invalid(format!("{key} must be one of {}", names.join(", ")))
    })
}

fn hosts(options: &Options) -> Result<Vec<Host>> {
    let lists = ["host", "hostaddr", "port"].map(|key| options.get(key).map_or(vec![""], |it| it.split(',').collect()));
    let count = lists[0].len().max(lists[1].len());
    if lists.iter().any(|list| list.len() != 1 && list.len() != count) {
        return Err(Error::invalid("give one port, or one for each host"));
    }
    let socket = if Path::new("/var/run/postgresql").exists() { "/var/run/postgresql" } else { "/tmp" };
    let host = |index: usize| {
        let [name, address, port] = [0, 1, 2].map(|list| lists[list][index % lists[list].len()].trim());
        let first = |one, other| [one, other].into_iter().find(|it: &&str| !it.is_empty()).unwrap_or(socket).to_owned();
        let port = if port.is_empty() { Some(5432) } else { port.parse().ok().filter(|port| *port > 0) };
        let port = port.ok_or_else(|| Error::invalid("the port must be a number from 1 to 65535"))?;
        Ok(Host { name: first(name, address), address: first(address, name), port })
    };
    (0..count).map(host).collect()
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    btrlog_io::read_small(path, FILE_SIZE_MAX).map_err(|error| Error::invalid(Error::file("read", path)(error)))
}

impl Source {
    /// Takes what the string leaves out from the `PG` variables.
    pub fn parse(text: &str) -> Result<Source> {
        Source::complete(conninfo::parse(text)?, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn complete(mut options: Options, variable: impl Fn(&str) -> Option<String>) -> Result<Source> {
        options.retain(|key, value| !value.is_empty() && !IGNORED.contains(&&**key) && !key.starts_with("keepalives"));
        choose(&options, "gssencmode", (), &[("disable", ()), ("prefer", ())])?;
        options.remove("gssencmode");
        if let Some(key) = options.keys().find(|key| !OPTIONS.iter().any(|known| known.0 == *key)) {
            let advice = if key == "application_name" { "use --application-name" } else { "leave it out" };
            return Err(Error::invalid(format!("btrlog does not support the connection option {key}: {advice}")));
        }
        for (key, name) in OPTIONS {
            if let Some(value) = variable(name) {
                options.entry(key.into()).or_insert(value);
            }
        }
        let user = options.get("user").cloned().or_else(btrlog_io::user_name);
        let seconds = options.get("connect_timeout").map_or(Ok(10), |seconds| seconds.parse::<u16>());
        let seconds = seconds.map_err(|_| Error::invalid("connect_timeout must be a number of seconds"))?;
        let modes = [
            ("disable", SslMode::Disable),
            ("allow", SslMode::Allow),
            ("prefer", SslMode::Prefer),
            ("require", SslMode::Require),
            ("verify-ca", SslMode::VerifyCa),
            ("verify-full", SslMode::VerifyFull),
        ];
        // Anybody can get a certificate that the system trusts, so its name must be checked.
        let ssl_mode = match options.get("sslrootcert").is_some_and(|root| root == "system") {
            true => choose(&options, "sslmode", SslMode::VerifyFull, &modes[5..])?,
            false => choose(&options, "sslmode", SslMode::Prefer, &modes)?,
        };
        let bindings = [("disable", Binding::Disable), ("prefer", Binding::Prefer), ("require", Binding::Require)];
        Ok(Source {
            hosts: hosts(&options)?,
            user: user.ok_or_else(|| Error::invalid("the connection string names no user: add user=NAME"))?,
            ssl_mode,
            binding: choose(&options, "channel_binding", Binding::Prefer, &bindings)?,
            connect_timeout: Duration::from_secs(if seconds == 0 { u16::MAX } else { seconds }.into()),
            options,
            home: variable("HOME").map(PathBuf::from),
        })
    }

    pub(super) fn option(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str)
    }

    /// The file that `key` names, or else `usual` in the home directory, if that exists.
    pub(super) fn file(&self, key: &str, usual: &str) -> Option<PathBuf> {
        let in_home = |path| self.home.as_ref().map(|home| home.join(path));
        match self.option(key) {
            Some(path) => Some(path.strip_prefix("~/").and_then(in_home).unwrap_or_else(|| path.into())),
            None => in_home(usual).filter(|path| path.exists()),
        }
    }

    /// The file is read at each login, so that a password can be changed under a running bridge.
    pub(super) fn password(&self, host: &Host) -> Result<Option<String>> {
        let (None, Some(path)) = (self.option("password"), self.file("passfile", ".pgpass")) else {
            return Ok(self.option("password").map(Into::into));
        };
        if path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o077 != 0) {
            return Err(Error::invalid(format!("others can read {}: run chmod 600 on it", path.display())));
        }
        let (file, port) = (read_file(&path)?, host.port.to_string());
        let names = [Some(&*host.name), host.name.starts_with('/').then_some("localhost")];
        let find =
            |name| conninfo::find_password(&String::from_utf8_lossy(&file), [name, &port, "replication", &self.user]);
        Ok(names.into_iter().flatten().find_map(find))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(text: &str) -> Result<Source> {
        let variables = [("PGPORT", "7"), ("PGUSER", "me"), ("PGSSLMODE", "require")];
        Source::complete(conninfo::parse(text)?, |name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn the_string_wins_over_variables() {
        let it = source("host=a,b hostaddr=,127.0.0.2 sslmode=verify-ca dbname=x password=hunter2").unwrap();
        let hosts: Vec<_> = it.hosts.iter().map(|host| (&*host.name, &*host.address, host.port)).collect();
        assert_eq!(hosts, [("a", "a", 7), ("b", "127.0.0.2", 7)]);
        assert_eq!((&*it.user, it.ssl_mode), ("me", SslMode::VerifyCa));
        assert!(!format!("{it:?}").contains("hunter2"));
    }

    /// As in libpq. A container often has no `USER`, and `su` may leave a wrong one.
    #[test]
    fn the_default_user_is_the_one_who_runs_it() {
        let id = std::process::Command::new("id").arg("-un").output().unwrap();
        let source = Source::complete(Options::new(), |name| (name == "USER").then(|| "another".into()));
        let expected = id.status.success().then(|| String::from_utf8(id.stdout).unwrap().trim_end().to_owned());
        assert_eq!(source.ok().map(|source| source.user), expected);
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        for (text, message) in [
            ("sslcrl=x", "option sslcrl"),
            ("gssencmode=require", "disable, prefer"),
            ("sslmode=on", "verify-full"),
            ("sslrootcert=system", "one of verify-full"),
            ("application_name=x", "--application-name"),
            ("port=65536", "1 to 65535"),
            ("host=a,b port=1,2,3", "one for each host"),
        ] {
            assert!(source(text).unwrap_err().message.contains(message), "{text}");
        }
    }
}
