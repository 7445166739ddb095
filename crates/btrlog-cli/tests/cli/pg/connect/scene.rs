//! A server, a home directory, and attempts to log in by the bridge and by libpq.
//!
//! An attempt is written as words: `KEY=value` is a variable, `key=value` is an option, and `=~` begins a path at home.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::postgres::{PASSWORD, Postgres, Site, hand_over, program};
use crate::harness::process::Process;

/// What a connection is encrypted with, in the words of `pg_stat_ssl`.
pub const PLAIN: &str = "";
pub const TLS12: &str = "TLSv1.2";
pub const TLS13: &str = "TLSv1.3";

pub const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
pub const P384: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-384";
pub const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-521";
pub const LEAF: &str = "-addext basicConstraints=CA:FALSE";

pub struct Scene {
    pub server: Postgres,
    pub site: Site,
}

impl Scene {
    pub fn new() -> Scene {
        let site = Site::new();
        fs::create_dir(site.path(".postgresql")).unwrap();
        Scene { server: site.create("data"), site }
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.site.path(name), text).unwrap();
        hand_over(&self.site.path(name));
    }

    pub fn join(&self, name: &str, parts: &[&str]) {
        self.write(
            name,
            &parts.iter().map(|part| fs::read_to_string(self.site.path(part)).unwrap()).collect::<String>(),
        );
    }

    pub fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.site.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    #[track_caller]
    pub fn openssl(&self, arguments: &str) {
        let mut openssl = Command::new("openssl");
        Process::spawn(openssl.current_dir(self.site.directory.path()).args(arguments.split_whitespace())).wait().ok();
    }

    /// Makes `NAME.crt` and `NAME.key`. It is an authority's unless `arguments` has `LEAF`.
    #[track_caller]
    pub fn certify(&self, name: &str, issuer: Option<&str>, arguments: &str) {
        let issuer = issuer.map(|issuer| format!("-CA {issuer}.crt -CAkey {issuer}.key")).unwrap_or_default();
        let files = format!("-keyout {name}.key -out {name}.crt");
        self.openssl(&format!("req -x509 -nodes -days 2 -subj /CN={name} {files} {issuer} {arguments}"));
        hand_over(&self.site.path(&format!("{name}.key")));
    }

    /// Replaces the lines of `pg_hba.conf` that are for the bridge.
    pub fn allow(&self, lines: &str) {
        fs::write(self.server.data.join("pg_hba.conf"), format!("host all postgres all trust\n{lines}\n")).unwrap();
        self.server.reload();
    }

    pub fn present(&self, name: &str) {
        for (setting, suffix) in [("ssl_cert_file", "crt"), ("ssl_key_file", "key")] {
            self.server.query(&format!("ALTER SYSTEM SET {setting} = '../{name}.{suffix}'"));
        }
        self.server.set("ssl", "on");
    }

    /// The connection string, and the variables.
    fn expand(&self, attempt: &str) -> (String, Vec<(String, String)>) {
        let home = self.site.directory.path().display().to_string();
        let mut variables = vec![("HOME".into(), home.clone()), ("PGPASSWORD".into(), PASSWORD.into())];
        let mut source = self.server.source();
        for word in attempt.replace("=~", &format!("={home}")).split_whitespace() {
            match word.split_once('=').filter(|_| word.starts_with("PG")) {
                Some((name, value)) => variables.push((name.into(), value.into())),
                None => source += &format!(" {word}"),
            }
        }
        (source, variables)
    }

    fn bridge(&self, attempt: &str, timeout: &str) -> Process {
        let (source, variables) = self.expand(attempt);
        Process::spawn(self.site.command(&format!("pg stream db --timeout {timeout}"), &source).envs(variables))
    }

    #[track_caller]
    fn assert_libpq(&self, attempt: &str, connects: bool) {
        let (source, variables) = self.expand(attempt);
        let mut psql = program("psql");
        psql.envs(variables).args([
            "-Xw",
            "-c",
            "IDENTIFY_SYSTEM",
            &format!("{source} replication=true dbname=replication"),
        ]);
        let outcome = Process::spawn(&mut psql).wait();
        assert_eq!(outcome.code == Some(0), connects, "libpq with {attempt}: {}", outcome.stderr);
    }

    #[track_caller]
    pub fn connects(&self, attempt: &str, encryption: &str) {
        let bridge = self.bridge(attempt, "60s");
        assert!(bridge.next_line().is_some(), "{attempt}: {}", bridge.wait().stderr);
        let newest = "SELECT version FROM pg_stat_ssl JOIN pg_stat_replication USING (pid) ORDER BY backend_start DESC";
        assert_eq!(self.server.query(&format!("{newest} LIMIT 1")), encryption, "{attempt}");
        // Enough to fill several TLS records.
        self.server.query("SELECT pg_logical_emit_message(true, '', repeat('y', 100000))");
        bridge.stop(Signal::TERM).ok();
    }

    #[track_caller]
    pub fn refuses(&self, attempt: &str, code: i32, message: &str) {
        let bridge = self.bridge(attempt, "1s");
        assert!(bridge.next_line().is_none(), "{attempt}: it streams");
        let outcome = bridge.wait();
        let said = outcome.stderr;
        assert!(outcome.code == Some(code) && said.contains(message), "{attempt}: {:?} {said}", outcome.code);
        assert!(!said.contains(PASSWORD), "{said}");
    }

    #[track_caller]
    pub fn both_connect(&self, attempt: &str, encryption: &str) {
        self.assert_libpq(attempt, true);
        self.connects(attempt, encryption);
    }

    #[track_caller]
    pub fn both_refuse(&self, attempt: &str, code: i32, message: &str) {
        self.assert_libpq(attempt, false);
        self.refuses(attempt, code, message);
    }
}
