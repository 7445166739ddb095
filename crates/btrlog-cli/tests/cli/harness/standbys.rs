//! Standbys of a site's server: those that the log feeds, and ordinary replicas.

use std::net::SocketAddr;

use crate::harness::cluster::private_address;
use crate::harness::postgres::{Keys, PASSWORD, Postgres, Site, program};
use crate::harness::process::{Process, eventually};

pub struct Sender {
    pub process: Process,
    pub address: SocketAddr,
}

impl Site {
    pub fn sender(&self, options: &str) -> Sender {
        self.sender_at(private_address(0), options)
    }

    #[track_caller]
    pub fn sender_at(&self, address: SocketAddr, options: &str) -> Sender {
        let process = self.cluster.spawn(format!("pg send db --json --listen {address} {options}").trim());
        assert_eq!(process.json_line()["event"], "listening");
        Sender { process, address }
    }

    #[track_caller]
    pub fn standby(&self, name: &str, sender: &Sender) -> Postgres {
        self.restored(name, &["--standby", "--sender", &sender.address.to_string()])
    }

    /// An ordinary one, which streams from `primary`.
    #[track_caller]
    pub fn replica(&self, name: &str, primary: &Postgres) -> Postgres {
        let mut command = program("pg_basebackup");
        command.env("PGPASSWORD", PASSWORD).args(["-RN", "-cfast", "-d", &primary.source(), "-D"]);
        Process::spawn(command.arg(self.path(name))).wait().ok();
        self.start(name)
    }

    pub fn promote(&self, standby: &Postgres, options: &str) -> Process {
        Process::spawn(&mut self.command(format!("pg promote db --json {options}").trim(), &standby.as_superuser()))
    }
}

impl Postgres {
    pub fn as_superuser(&self) -> String {
        format!("postgresql://postgres@{}", self.address)
    }

    #[track_caller]
    pub fn await_keys(&self, keys: &Keys) {
        eventually("the standby has the keys", || keys.is_subset(&self.keys()));
    }

    /// Points a standby elsewhere, or with an empty string, nowhere.
    #[track_caller]
    pub fn follow(&self, conninfo: &str) {
        self.set("primary_conninfo", &conninfo.replace('\'', "''"));
        let receivers = if conninfo.is_empty() { "0" } else { "1" };
        eventually("it follows that", || self.query("SELECT count(*) FROM pg_stat_wal_receiver") == receivers);
    }
}
