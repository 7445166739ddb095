//! Where a server is and how to log in: a connection string, completed as libpq would, and checked.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use super::options::Options;
use super::{authentication, conninfo, socket, tls};
use crate::{Error, Result};

/// For a connection that takes SQL.
pub const DATABASE_DEFAULT: &str = "postgres";
const CONNECT_SECONDS_DEFAULT: u32 = 10;
const SECONDS_MAX: u32 = i32::MAX as u32;

#[derive(Clone, Debug)]
pub struct Host {
    /// A name, an address, or the directory of a Unix socket.
    pub name: String,
    /// What to connect to.
    pub address: String,
    pub port: u16,
}

/// Which servers will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    Standby,
    PreferPrimary,
    PreferStandby,
}

#[derive(Clone)]
pub struct Source {
    pub(super) role: Role,
    pub(super) hosts: Vec<Host>,
    pub(super) user: String,
    pub(super) connect_timeout: Duration,
    pub(super) tcp: socket::TcpSettings,
    pub(super) tls: tls::Settings,
    pub(super) authentication: authentication::Demands,
    /// What `target_session_attrs` demands of the server's `default_transaction_read_only`.
    pub(super) read_only: Option<bool>,
    pub(super) options: Options,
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

impl Host {
    /// Whether it is a Unix socket: one in a directory, or an abstract one.
    pub(super) fn is_local(&self) -> bool {
        self.address.starts_with(['/', '@'])
    }
}

fn hosts(options: &Options) -> Result<Vec<Host>> {
    let lists = ["host", "hostaddr", "port"].map(|key| options.get(key).map_or(vec![""], |it| it.split(',').collect()));
    let count = lists[0].len().max(lists[1].len());
    if lists.iter().any(|list| list.len() != 1 && list.len() != count) {
        return Err(Error::invalid("give one port and hostaddr, or one for each host"));
    }
    let socket = if Path::new("/var/run/postgresql").exists() { "/var/run/postgresql" } else { "/tmp" };
    let host = |index: usize| {
        let [name, address, port] = [0, 1, 2].map(|list| lists[list][index % lists[list].len()].trim());
        // An IPv6 address may end in a zone.
        let bare = address.split_once('%').map_or(address, |(bare, _)| bare);
        if !address.is_empty() && bare.parse::<IpAddr>().is_err() {
            return Err(options.invalid("hostaddr", "must be an IP address: give a name as host"));
        }
        let first = |one, other| [one, other].into_iter().find(|it: &&str| !it.is_empty()).unwrap_or(socket).to_owned();
        let port = if port.is_empty() { Some(5432) } else { port.parse().ok().filter(|port| *port > 0) };
        let port = port.ok_or_else(|| options.invalid("port", "must be a number from 1 to 65535"))?;
        Ok(Host { name: first(name, address), address: first(address, name), port })
    };
    (0..count).map(host).collect()
}

/// Refuses the values that ask for something which btrlog lacks.
fn check_support(options: &Options) -> Result<()> {
    let is_supported = |key, choices: &[(&str, bool)]| options.choose(key, true, choices);
    if !is_supported("gssencmode", &[("disable", true), ("prefer", true), ("require", false)])? {
        let complaint = "demands GSSAPI encryption, which btrlog lacks: use gssencmode=disable sslmode=verify-full";
        return Err(options.invalid("gssencmode", complaint));
    }
    let versions = [("", true), ("3.0", true), ("3.2", false), ("latest", false)];
    if !is_supported("min_protocol_version", &versions)? {
        return Err(options.invalid("min_protocol_version", "is above what btrlog speaks: set it to 3.0"));
    }
    // Any valid value of these two is met: 3.0 is the lowest version, and the listed order is one of the random ones.
    is_supported("max_protocol_version", &versions)?;
    is_supported("load_balance_hosts", &[("disable", true), ("random", true)])?;
    match ["scram_client_key", "scram_server_key"].into_iter().find(|key| options.get(key).is_some()) {
        Some(key) => Err(options.invalid(key, "is not supported: give the password instead")),
        None => Ok(()),
    }
}

impl Source {
    /// Takes what the string leaves out from its service, and then from the `PG` variables.
    pub fn parse(text: &str) -> Result<Source> {
        Source::check(Options::gather(conninfo::parse(text)?, &|name| std::env::var_os(name))?)
    }

    /// Like `parse`, for work that a standby can do too. `target_session_attrs` chooses among the hosts.
    pub fn parse_with_standbys(text: &str) -> Result<Source> {
        Source::check_with_standbys(Options::gather(conninfo::parse(text)?, &|name| std::env::var_os(name))?)
    }

    fn check(options: Options) -> Result<Source> {
        let source = Source::check_with_standbys(options)?;
        let complaint = "demands a standby, but this command needs the primary: leave it out";
        match source.role {
            Role::Standby => Err(source.options.invalid("target_session_attrs", complaint)),
            _ => Ok(Source { role: Role::Primary, ..source }),
        }
    }

    fn check_with_standbys(options: Options) -> Result<Source> {
        check_support(&options)?;
        let user = options.get("user").map(String::from).or_else(btrlog_io::user_name);
        let seconds = options.number("connect_timeout", SECONDS_MAX)?.unwrap_or(CONNECT_SECONDS_DEFAULT);
        let sessions = [
            ("any", (Role::PreferPrimary, None)),
            ("primary", (Role::Primary, None)),
            ("standby", (Role::Standby, None)),
            ("prefer-standby", (Role::PreferStandby, None)),
            ("read-write", (Role::Primary, Some(false))),
            ("read-only", (Role::PreferStandby, Some(true))),
        ];
        let (role, read_only) = options.choose("target_session_attrs", sessions[0].1, &sessions)?;
        Ok(Source {
            role,
            hosts: hosts(&options)?,
            user: user.ok_or_else(|| Error::invalid("the connection string names no user: add user=NAME"))?,
            connect_timeout: Duration::from_secs(if seconds == 0 { SECONDS_MAX } else { seconds }.into()),
            tcp: socket::TcpSettings::read(&options)?,
            tls: tls::Settings::read(&options)?,
            authentication: authentication::Demands::read(&options)?,
            read_only,
            options,
        })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::server::options::tests::{gather, message};

    pub fn source(text: &str) -> Result<Source> {
        Source::check(gather(text, &[("PGPORT", "7"), ("PGUSER", "me")])?)
    }

    #[test]
    fn each_host_gets_its_address_and_port() {
        let it = source("host=a,b hostaddr=,127.0.0.2 password=hunter2").unwrap();
        let hosts: Vec<_> = it.hosts.iter().map(|host| (&*host.name, &*host.address, host.port)).collect();
        assert_eq!(hosts, [("a", "a", 7), ("b", "127.0.0.2", 7)]);
        assert!(!format!("{it:?}").contains("hunter2"));
    }

    /// As in libpq. A container often has no `USER`, and `su` may leave a wrong one.
    #[test]
    fn the_default_user_is_the_one_who_runs_it() {
        let id = std::process::Command::new("id").arg("-un").output().unwrap();
        let source = Source::check(gather("", &[("USER", "another")]).unwrap());
        let expected = id.status.success().then(|| String::from_utf8(id.stdout).unwrap().trim_end().to_owned());
        assert_eq!(source.ok().map(|source| source.user), expected);
    }

    #[test]
    fn what_the_newest_pg_basebackup_writes_is_accepted() {
        let written = "user=me passfile='/home/me/.pgpass' channel_binding=prefer host=db port=5432 \
            application_name=standby sslmode=prefer sslnegotiation=postgres sslcompression=0 sslcertmode=allow \
            sslsni=1 ssl_min_protocol_version=TLSv1.2 gssencmode=prefer krbsrvname=postgres gssdelegation=0 \
            target_session_attrs=any load_balance_hosts=disable dbname=app";
        assert_eq!(source(written).unwrap().hosts[0].name, "db");
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_however_it_is_set() {
        for (key, variable, value, expected) in [
            ("gssencmode", "PGGSSENCMODE", "require", "GSSAPI"),
            ("min_protocol_version", "PGMINPROTOCOLVERSION", "3.2", "set it to 3.0"),
            ("target_session_attrs", "PGTARGETSESSIONATTRS", "standby", "needs the primary"),
            ("sslmode", "PGSSLMODE", "on", "verify-full"),
            ("sslmode", "PGSSLMODE", "", "verify-full"),
            ("channel_binding", "PGCHANNELBINDING", "yes", "disable, prefer, require"),
            ("sslcertmode", "PGSSLCERTMODE", "yes", "disable, allow, require"),
            ("sslnegotiation", "PGSSLNEGOTIATION", "direct", "sslmode=require"),
            ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", "TLSv1.4", "TLSv1.3"),
            ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", "TLSv1.1", "leaves no version"),
            ("require_auth", "PGREQUIREAUTH", "scram", "scram-sha-256"),
            ("require_auth", "PGREQUIREAUTH", "md5,!none", "either"),
            ("port", "PGPORT", "\"5432\"", "remove the quotes"),
            ("hostaddr", "PGHOSTADDR", "/tmp", "IP address"),
            ("port", "PGPORT", "65536", "1 to 65535"),
            ("connect_timeout", "PGCONNECT_TIMEOUT", "5s", "no unit"),
        ] {
            let by_string = message(source(&format!("{key}='{value}'")));
            assert!(by_string.starts_with(key) && by_string.contains(expected), "{by_string}");
            let by_variable = message(Source::check(gather("user=me", &[(variable, value)]).unwrap()));
            assert_eq!(by_variable, by_string.replace("the connection string", variable));
        }
        for (text, expected) in [
            ("sslrootcert=system sslmode=require", "one of verify-full"),
            ("requiressl=yes", "verify-full"),
            ("ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2", "leaves no version"),
            ("scram_client_key=x", "give the password"),
            ("keepalives_count=128", "up to 127"),
            ("host=a,b port=1,2,3", "one for each host"),
        ] {
            assert!(message(source(text)).contains(expected), "{text}");
        }
    }
}
