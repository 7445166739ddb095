//! `serve`.

mod keys;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_gateway::{Options, Server, Tls};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::failure::{Failure, Result, failed};
use crate::logging::{self, Format, Level};
use crate::options::{Global, Zone};
use crate::{output, signals, units};

/// Each of its connections takes one.
const FILES_WANTED: u64 = 16_384;

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// Where to listen; beyond loopback it needs --secret and --tls-cert
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The URL at which the other gateways reach this one [default: from --listen, or the machine's name]
    #[arg(long, value_name = "URL")]
    advertise: Option<String>,
    /// The cluster's secret, from `btrlog key init`; callers then need a key as their bearer token
    #[arg(long, value_name = "FILE", env = "BTRLOG_SECRET", hide_env_values = true)]
    secret: Option<PathBuf>,
    /// Its certificate and those that sign it, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Who has signed the other gateways' certificates [default: the system's authorities, and --tls-cert]
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// Listen beyond loopback without a secret or without TLS
    #[arg(long)]
    insecure: bool,
    /// How long it may be silent before another gateway takes its streams
    #[arg(long, value_name = "DURATION", default_value = "3s", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    lease: Duration,
    #[command(flatten)]
    zone: Zone,
}

impl Serve {
    /// As `dev` runs it.
    pub fn local(listen: SocketAddr, secret: Option<PathBuf>) -> Serve {
        let (lease, zone) = (Duration::from_secs(3), Zone::default());
        Serve {
            listen,
            advertise: None,
            secret,
            tls_cert: None,
            tls_key: None,
            tls_ca: None,
            insecure: false,
            lease,
            zone,
        }
    }

    pub fn run(self, global: &Global) -> Result<()> {
        output::guard_service();
        let server = self.bind(global)?;
        signals::on_stop(server.stopper())?;
        let ready = json!({ "event": "listening", "address": server.address.to_string(), "url": server.url });
        global.report(ready, format_args!("listening on {}", server.url))?;
        server.run().map_err(failed("the gateway cannot run"))
    }

    pub fn bind(self, global: &Global) -> Result<Server> {
        let is_open = self.secret.is_none() || self.tls_cert.is_none();
        if is_open && !self.insecure && !self.listen.ip().to_canonical().is_loopback() {
            let problem = "beyond loopback it needs --secret, --tls-cert and --tls-key, or else --insecure on a network where \
                           everybody may read and write every log";
            return Err(Failure::new(ErrorKind::Invalid, problem));
        }
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.lease) {
            return Err(Failure::new(ErrorKind::Invalid, "that lease is not possible: choose 100ms to 1h"));
        }
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|files| files < FILES_WANTED) {
            let _ = setrlimit(
                Resource::Nofile,
                Rlimit { current: Some(FILES_WANTED.min(limit.maximum.unwrap_or(u64::MAX))), ..limit },
            );
        }
        logging::start(if global.json { Format::Json } else { Format::Text }, Level::Warn);
        // The secret is a key too, for all logs.
        let global = Global { key: self.secret.clone().map(Into::into).or(global.key.clone()), ..global.clone() };
        let client = global.connect()?;
        // A wrong store or key should end it now, and not fail each request.
        btrlog::internal::ClientExt::authorize(&client, btrlog_proto::secure::Rights::Read, None)?;
        let keys = self.secret.map(|path| keys::ClusterKeys::follow(client, path)).transpose()?;
        let tls =
            self.tls_cert.zip(self.tls_key).map(|(certificate, key)| Tls { certificate, key, authority: self.tls_ca });
        let (listen, advertise, lease, timeout) = (self.listen, self.advertise, self.lease, global.timeout);
        let client =
            pollster::block_on(btrlog::Client::connect_with(&global.store, self.zone.apply(global.client_options())))?;
        Server::bind(client, Options { listen, advertise, tls, keys, lease, timeout }).map_err(|error| {
            match error.kind() {
                io::ErrorKind::InvalidInput => Failure::new(ErrorKind::Invalid, error.to_string()),
                io::ErrorKind::AddrInUse => Failure::new(ErrorKind::Conflict, error.to_string()),
                _ => Failure::new(ErrorKind::Other, error.to_string()),
            }
        })
    }
}
