//! Logging in to PostgreSQL: passwords, TLS and certificates.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::postgres::{PASSWORD, Postgres, Site, hand_over};
use crate::harness::process::Process;

/// Makes `NAME.crt` and `NAME.key`.
fn certify(site: &Site, name: &str, arguments: &str) {
    let mut openssl = Command::new("openssl");
    let common = format!("req -x509 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.crt {arguments}");
    Process::spawn(openssl.current_dir(site.directory.path()).args(common.split_whitespace())).wait().ok();
    hand_over(&site.path(&format!("{name}.key")));
}

/// `Err` has the exit code and stderr.
fn log_in(site: &Site, server: &Postgres, options: &str) -> Result<(), (Option<i32>, String)> {
    let options = options.replace("=~", &format!("={}", site.directory.path().display()));
    let mut command = site.command("pg stream db --timeout 5s", &format!("{} {options}", server.source()));
    let bridge = Process::spawn(command.env_remove("PGPASSWORD").env("HOME", site.directory.path()));
    if bridge.next_line().is_none() {
        let outcome = bridge.wait();
        return Err((outcome.code, outcome.stderr));
    }
    // Enough to fill many TLS records.
    server.churn(1);
    bridge.stop(rustix::process::Signal::TERM).ok();
    Ok(())
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn each_way_to_log_in_works_and_each_check_refuses() {
    let site = Site::new();
    let server = site.create("data");
    let works = |options: &str| log_in(&site, &server, options).unwrap_or_else(|error| panic!("{options}: {error:?}"));
    let fails = |options: &str, code, message| {
        let (actual, stderr) = log_in(&site, &server, options).expect_err(options);
        assert!(actual == Some(code) && stderr.contains(message), "{options}: {actual:?} {stderr}");
    };
    let allow = |line: &str| {
        fs::write(server.data.join("pg_hba.conf"), format!("host all postgres all trust\n{line}\n")).unwrap();
        server.reload();
    };
    let present = |name: &str| {
        for (setting, suffix) in [("ssl_cert_file", "crt"), ("ssl_key_file", "key")] {
            server.query(&format!("ALTER SYSTEM SET {setting} = '../{name}.{suffix}'"));
        }
        server.set("ssl", "on");
    };

    fails("", 9, "asks for a password");
    fails("password=wrong", 9, "authentication failed");
    fails("user=postgres", 9, "pg_hba.conf");
    works(&format!("host={}", server.data.display()));
    fs::write(site.path(".pgpass"), format!("*:*:replication:bridge:{}\r\n", PASSWORD.replace(':', "\\:"))).unwrap();
    fs::set_permissions(site.path(".pgpass"), fs::Permissions::from_mode(0o644)).unwrap();
    fails("", 2, "chmod 600");
    fs::set_permissions(site.path(".pgpass"), fs::Permissions::from_mode(0o600)).unwrap();
    works("");
    fails("sslmode=require", 9, "does not offer TLS");
    fails("channel_binding=require", 9, "needs TLS");

    let (ip, curve) = (server.address.ip(), "-newkey ec -pkeyopt ec_paramgen_curve:P-256");
    let (names, signed) =
        (format!("-addext subjectAltName=IP:{ip}"), "-CA root.crt -CAkey root.key -addext basicConstraints=CA:FALSE");
    certify(&site, "root", &format!("{curve} -sha384"));
    certify(&site, "self", &format!("-newkey rsa:2048 {names}"));
    certify(&site, "server", &format!("{curve} -sha384 {names} {signed}"));
    certify(&site, "bridge", &format!("{curve} {signed}"));
    present("self");
    allow("hostssl replication bridge all scram-sha-256");
    fails("sslmode=disable", 9, "pg_hba.conf");
    works("sslmode=allow");
    works("sslmode=verify-full sslrootcert=~/self.crt channel_binding=require");
    fails("sslmode=verify-ca", 2, "needs a root certificate");
    fails("sslmode=require sslrootcert=~/root.crt", 9, "invalid peer certificate");
    fails("sslrootcert=system", 9, "invalid peer certificate");
    fails("sslrootcert=~/root.key", 2, "holds no certificate");

    present("server");
    works("sslmode=verify-full sslrootcert=~/root.crt channel_binding=require");
    works(&format!("host=other hostaddr={ip} sslmode=verify-ca sslrootcert=~/root.crt"));
    fails(&format!("host=other hostaddr={ip} sslmode=verify-full sslrootcert=~/root.crt"), 9, "not valid for name");

    server.set("ssl_ca_file", "../root.crt");
    allow("hostssl replication bridge all cert");
    works("sslcert=~/bridge.crt sslkey=~/bridge.key");
    fails("sslmode=require", 9, "client certificate");
    fails("sslcert=~/bridge.crt sslkey=~/bridge.key channel_binding=require", 9, "scram-sha-256");

    server.alone(&format!("SET password_encryption = md5; ALTER ROLE bridge PASSWORD '{PASSWORD}'"));
    for method in ["md5", "password"] {
        allow(&format!("hostnossl replication bridge all {method}"));
        works("");
    }
}
