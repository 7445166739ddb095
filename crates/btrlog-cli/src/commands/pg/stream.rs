//! `pg stream`.

use std::net::SocketAddr;

use btrlog::ErrorKind;
use btrlog::blocking::Client;
use btrlog_node::MetricsServer;
use btrlog_pg::{Archive, Bridge, Source};
use clap::Args;
use serde_json::json;

use super::Server;
use super::monitor::BridgeRoutes;
use crate::commands::create::Create;
use crate::commands::node::resolve;
use crate::failure::{Failure, Result};
use crate::options::{Global, STORE_DEFAULT, Zone};
use crate::{output, signals};

#[derive(Debug, Args)]
pub struct Stream {
    #[command(flatten)]
    server: Server,
    /// Its name in synchronous_standby_names
    #[arg(long, value_name = "NAME", default_value = "btrlog")]
    application_name: String,
    /// The replication slot, which it creates if need be [default: the application name]
    #[arg(long, value_name = "NAME")]
    slot: Option<String>,
    /// Go on even if the server has been committing to another log, which then gets no more
    #[arg(long)]
    take_slot: bool,
    /// Go on even if commits do not wait for the bridge, so that a restore may lack the last ones
    #[arg(long)]
    asynchronous: bool,
    /// Serve /metrics, /healthz and /readyz over HTTP at this address; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = resolve)]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    zone: Zone,
}

impl Stream {
    pub fn run(self, global: &Global) -> Result<()> {
        output::guard_service();
        let source = Source::parse(&self.server.source)?;
        let mut bridge = Bridge::new(source, &self.application_name, self.slot.as_deref(), global.timeout)?;
        bridge.takes_slot = self.take_slot;
        bridge.is_asynchronous = self.asynchronous;
        let client = Client::connect_with(&global.store, self.zone.apply(global.client_options()))?;
        let name = &self.server.name;
        let stop = signals::stop_flag()?;
        let routes = || BridgeRoutes { log: name.clone(), status: bridge.status.clone() };
        let metrics = self.metrics.map(|address| MetricsServer::start(address, routes)).transpose()?;
        if let Some(MetricsServer { address, .. }) = &metrics {
            let json = json!({"event": "metrics", "address": address});
            global.report(json, format_args!("metrics at http://{address}/metrics"))?;
        }
        let observe = |event| super::observe(global, event);
        if client.log(name).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let create = Create::with_defaults(name);
            if global.store == STORE_DEFAULT && create.await_nodes(global, &client)? == 0 {
                let message = format!(
                    "no store is named, and a new log in {STORE_DEFAULT} would be lost with this machine: give --store \
                     or BTRLOG_STORE. To use that directory, first run `btrlog create`"
                );
                return Err(Failure::new(ErrorKind::Invalid, message).about_log(name));
            }
            if !bridge.await_unclaimed(&stop, &observe)? {
                return Ok(());
            }
            match create.create(global, &client) {
                Ok((_, text)) => output::note(text),
                Err(failure) if failure.is(ErrorKind::Conflict) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(bridge.run(&Archive::new(client.log(name)?)?, &stop, &observe)?)
    }
}
