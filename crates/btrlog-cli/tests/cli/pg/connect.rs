//! Logging in to PostgreSQL: passwords, and libpq's options however they are set.

mod certificates;
mod scene;
mod tls;

use rustix::process::Signal;

use self::scene::{PLAIN, Scene};
use crate::harness::postgres::{PASSWORD, program};
use crate::harness::process::Process;

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn each_kind_of_password_works_unless_it_is_forbidden() {
    let scene = Scene::new();
    scene.both_refuse("PGPASSWORD=", 9, "asks for a password");
    scene.both_refuse("password=wrong", 9, "authentication failed");
    scene.both_refuse("user=postgres", 9, "pg_hba.conf");
    scene.write(".pgpass", &format!("*:*:replication:bridge:{}\r\n", PASSWORD.replace(':', "\\:")));
    scene.set_mode(".pgpass", 0o644);
    scene.both_refuse("PGPASSWORD=", 2, "chmod 600");
    scene.set_mode(".pgpass", 0o600);
    scene.both_connect("PGPASSWORD=", PLAIN);
    scene.write(".pgpass", "*:*:*:*:outdated\n");
    scene.both_refuse("PGPASSWORD=", 9, "check its line in");
    scene.both_refuse("PGCHANNELBINDING=require", 9, "needs TLS");
    scene.connects("require_auth=scram-sha-256", PLAIN);

    scene.server.alone(&format!("SET password_encryption = md5; ALTER ROLE bridge PASSWORD '{PASSWORD}'"));
    for method in ["md5", "password", "trust"] {
        scene.allow(&format!("host replication bridge all {method}"));
        scene.both_connect("", PLAIN);
        scene.refuses("PGREQUIREAUTH=scram-sha-256", 9, "require_auth forbids");
    }
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_password_may_be_hashed_many_times() {
    // Of "slow". Version 15 has no setting with which to make it.
    let secret = "SCRAM-SHA-256$600000:c2l4dGVlbiBieXRlcyBvaw==$m7pLzMhcCp3WIdsCi9yyMBh7zGMdIOr3qwmb6eoh+4E=:\
                  xG5KXzjOOfPMJSehPRuKSYIJXzFQoK/+IBjyuRqGUyY=";
    let scene = Scene::new();
    scene.server.alone(&format!("ALTER ROLE bridge PASSWORD '{secret}'"));
    scene.connects("password=slow", PLAIN);
    scene.server.alone(&format!("ALTER ROLE bridge PASSWORD '{}'", secret.replace("600000", "10000001")));
    scene.refuses("password=slow", 9, "scram_iterations");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_protection_holds_however_it_is_set() {
    let scene = Scene::new();
    let socket = format!("host={}", scene.server.data.display());
    for (host, key, variable, value, code, message) in [
        ("", "sslmode", "PGSSLMODE", "require", 9, "does not offer TLS"),
        ("", "gssencmode", "PGGSSENCMODE", "require", 2, "GSSAPI"),
        (&*socket, "requirepeer", "PGREQUIREPEER", "another", 9, "requirepeer does not name"),
    ] {
        scene.both_refuse(&format!("{host} {key}={value}"), code, message);
        scene.both_refuse(&format!("{host} {variable}={value}"), code, message);
        scene.write(".pg_service.conf", &format!("[strict]\n{key}={value}\n"));
        scene.both_refuse(&format!("{host} PGSERVICE=strict {variable}=disable"), code, message);
    }
    scene.both_refuse("PGREQUIRESSL=1", 9, "does not offer TLS");
    scene.both_refuse("PGSERVICE=misspelt", 2, "is in none of");
    let owner = Process::spawn(std::process::Command::new("stat").args(["-c", "%U"]).arg(&scene.server.data)).wait();
    scene.both_connect(&format!("{socket} service=strict requirepeer={}", owner.ok().trim()), PLAIN);

    scene.both_connect("target_session_attrs=read-write", PLAIN);
    let read_only = "PGOPTIONS=--default_transaction_read_only=on";
    scene.both_refuse(&format!("{read_only} PGTARGETSESSIONATTRS=read-write"), 6, "target_session_attrs");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn what_pg_basebackup_writes_for_a_standby_is_a_source() {
    let scene = Scene::new();
    let site = &scene.site;
    // Without a password it writes the name of a password file, which here does not exist.
    for (method, password, expected) in [("trust", "", ".pgpass"), ("scram-sha-256", PASSWORD, "password=")] {
        scene.allow(&format!("host replication bridge all {method}"));
        let (copy, mut backup) = (site.path(method), program("pg_basebackup"));
        backup.env("HOME", site.directory.path()).env("PGPASSWORD", password).env("PGAPPNAME", "standby");
        backup.args(["-R", "--no-sync", "--checkpoint=fast", "--wal-method=none", "-d", &scene.server.source(), "-D"]);
        Process::spawn(backup.arg(&copy)).wait().ok();
        let written = Process::spawn(program("postgres").args(["-C", "primary_conninfo", "-D"]).arg(&copy)).wait().ok();
        assert!(written.contains(expected) && written.contains("application_name=standby"), "{written}");

        let bridge = Process::spawn(site.command("pg stream db --json", &written).env_remove("PGPASSWORD"));
        assert_eq!(bridge.json_line()["event"], "streaming");
        // The commit returns only if the bridge has kept its own name.
        assert_eq!(scene.server.insert(1).len(), 1);
        bridge.stop(Signal::TERM).ok();
    }
}
