//! A replication connection to a database, which takes SQL too, and may be a standby's.

use std::net::IpAddr;
use std::str::FromStr;

use super::login::log_in;
use super::replication::{CHECKPOINT_PATIENCE, Row, cell};
use super::source::DATABASE_DEFAULT;
use super::wire::broken;
use super::{Server, Source};
use crate::error::state;
use crate::{Error, Result};

/// Nothing that a role or a database sets may change what a name means, or cut a session short.
const SETTINGS: &str = "-c search_path=pg_catalog -c statement_timeout=0 -c idle_session_timeout=0";

const ATTEMPTS_MAX: u32 = 1000;

impl Source {
    pub(crate) fn names_database(&self) -> bool {
        self.options.get("dbname").is_some_and(|name| name != "replication")
    }
}

impl Server {
    /// `source` must name one server.
    pub fn connect_to_database(source: &Source, application: &str) -> Result<Server> {
        let [host] = &source.hosts[..] else {
            return Err(Error::invalid("the connection string has several hosts: name just the one that is meant"));
        };
        let name = source.options.get("dbname").filter(|_| source.names_database()).unwrap_or(DATABASE_DEFAULT);
        let connected = log_in(source, host, application, SETTINGS, Some(name));
        connected.and_then(|wire| Server::with(wire, host)).map_err(|error| error.about(host))
    }

    /// Another connection to the same server.
    pub fn join_database(&self, source: &Source, application: &str) -> Result<Server> {
        Server::connect_to_database(&Source { hosts: vec![self.host.clone()], ..source.clone() }, application)
    }

    /// Plain replication connections to those of the hosts that answer, and are standbys.
    pub fn standbys_among(source: &Source, application: &str) -> impl Iterator<Item = Server> {
        source.hosts.iter().filter_map(move |host| {
            let mut server = Server::with(log_in(source, host, application, "", None).ok()?, host).ok()?;
            (server.show("in_hot_standby").ok()? == "on").then_some(server)
        })
    }

    /// The statement must bear repeating, since a standby's replay may cancel it.
    pub fn query(&mut self, statement: &str) -> Result<Vec<Row>> {
        let mut attempts = 0;
        loop {
            let outcome = self.command(statement, b'Z');
            attempts += 1;
            // The server says that it is ready after an error too, unless that ends the session.
            let goes_on = outcome.as_ref().is_err_and(Error::is_of_server) && self.rows(b'Z').is_ok();
            match outcome {
                Err(error) if goes_on && error.has_state(state::RECOVERY_CONFLICT) && attempts < ATTEMPTS_MAX => {}
                outcome => return outcome.map_err(|error| error.about(&self.host)),
            }
        }
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        let patience = std::mem::replace(&mut self.wire.patience, CHECKPOINT_PATIENCE);
        let outcome = self.query("CHECKPOINT");
        self.wire.patience = patience;
        outcome.map(drop)
    }

    pub fn value<T: FromStr>(&mut self, expression: &str) -> Result<T> {
        cell(&self.query(&format!("SELECT ({expression})::text"))?, 0)
    }

    /// The address under which the server sees this machine.
    pub fn own_address(&self) -> Result<IpAddr> {
        self.wire.link.socket.own_address().map_err(broken)
    }
}
