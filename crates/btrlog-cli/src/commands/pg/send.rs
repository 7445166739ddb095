//! `pg send`, and how a standby reaches it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::{ErrorKind, Nonce};
use btrlog_pg::{Archive, Route, STANDBY_EXPIRY, Sender};
use clap::Args;
use serde_json::json;

use crate::commands::node::resolve;
use crate::failure::{Failure, Result};
use crate::options::{Global, Zone};
use crate::{output, signals, units};

pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 5445);

const EXPIRY_MIN: Duration = Duration::from_secs(60);
/// PostgreSQL cuts `primary_conninfo` short after 1,023 bytes.
const PASSWORD_SIZE_MAX: usize = 256;

#[derive(Debug, Args)]
pub struct Send {
    /// The log's name
    name: String,
    /// The address that standbys connect to; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = resolve, default_value_t = ADDRESS)]
    listen: SocketAddr,
    /// A file with the standbys' password [default: a random one, which is kept in the store]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Its certificate, in PEM [default: a self-signed one, for which the password vouches]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// For how long retention keeps the WAL of a standby that has gone [default: 7d]
    #[arg(long, value_name = "AGE", value_parser = parse_expiry)]
    forget_after: Option<Duration>,
    /// Print a primary_conninfo for a further standby, and exit
    #[arg(long)]
    print_conninfo: bool,
    #[command(flatten)]
    zone: Zone,
}

fn parse_expiry(text: &str) -> Result<Duration, String> {
    Some(units::parse_age(text)?).filter(|age| *age >= EXPIRY_MIN).ok_or("it must be a minute or more".into())
}

/// The host stays a name, for the standby to look up.
pub fn parse_address(text: &str) -> Result<(String, u16), &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let is_host = (1..=253).contains(&host.len()) && !host.contains(['/', ',', '=', ' ']);
    let port = port.parse().ok().filter(|port| *port > 0 && is_host);
    port.map(|port| (host.into(), port)).ok_or("give a host and a port, like db2:5445")
}

pub fn password(archive: &Archive, file: Option<&Path>) -> Result<String> {
    // A mistake in the name is found here, and leaves nothing in a log that is no server's.
    archive.catalog()?;
    let Some(path) = file else { return Ok(archive.standby_password()?) };
    let invalid = |problem: String| Failure::new(ErrorKind::Invalid, problem).about(path.display());
    let bytes = btrlog_io::read_private(path, 4096).map_err(|error| invalid(error.to_string()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.trim();
    match !is_malformed && (1..=PASSWORD_SIZE_MAX).contains(&text.len()) && !text.contains(char::is_control) {
        true => Ok(text.into()),
        false => {
            Err(invalid(format!("write only the password in it: one line of up to {PASSWORD_SIZE_MAX} bytes in UTF-8")))
        }
    }
}

/// Retention tells standbys apart by their names, so each gets its own.
pub fn new_standby(host: &str, port: u16, password: &str) -> Result<Route> {
    let name = format!("standby-{:.8}", Nonce::random()?.to_string());
    Ok(Route { host: host.into(), port, name, password: password.into() })
}

impl Send {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = Client::connect_with(&global.store, self.zone.apply(global.client_options()))?;
        let archive = Archive::new(client.log(&self.name)?)?;
        let password = password(&archive, self.password_file.as_deref())?;
        if self.print_conninfo {
            let ip = self.listen.ip();
            let host = if ip.is_unspecified() { btrlog_io::host_name() } else { ip.to_string() };
            let conninfo = new_standby(&host, self.listen.port(), &password)?.conninfo();
            return global.report(json!({"conninfo": conninfo}), &conninfo);
        }
        output::guard_service();
        let stop = signals::stop_flag()?;
        let mut sender = Sender::listen(self.listen, &password, self.tls_cert.zip(self.tls_key))?;
        sender.expiry = Some(self.forget_after.unwrap_or(STANDBY_EXPIRY));
        let address = sender.address();
        global.report(json!({"event": "listening", "address": address}), format_args!("listening on {address}"))?;
        Ok(sender.run(&archive, &stop, &|event| super::observe(global, event))?)
    }
}
