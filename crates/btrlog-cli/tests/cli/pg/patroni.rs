//! The real Patroni and etcd, with the files that are shipped for them.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::cluster::private_address;
use crate::harness::postgres::{Keys, Site, hand_over, program, unprivileged};
use crate::harness::process::{Outcome, Process, eventually};

const SCRIPT: &str = "\\set key random(1, 1000000000000000)
INSERT INTO keys VALUES (:key);
\\shell echo :key
";

struct Member {
    patroni: Process,
    address: SocketAddr,
    name: String,
}

fn installed(variable: &str) -> Command {
    Command::new(std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: use .ci/with-patroni")))
}

fn start_etcd(site: &Site) -> (Process, SocketAddr) {
    let [clients, peers] = [(); 2].map(|()| private_address(0));
    let mut command = installed("BTRLOG_TEST_ETCD");
    command
        .env_clear()
        .arg("--data-dir")
        .arg(site.path("etcd"))
        .arg(format!("--initial-cluster=default=http://{peers}"));
    for (option, address) in [
        ("listen-client", clients),
        ("advertise-client", clients),
        ("listen-peer", peers),
        ("initial-advertise-peer", peers),
    ] {
        command.arg(format!("--{option}-urls=http://{address}"));
    }
    let etcd = Process::spawn(&mut command);
    eventually("etcd serves", || etcd.stderr().contains("ready to serve client requests"));
    (etcd, clients)
}

impl Member {
    fn start(site: &Site, etcd: SocketAddr, name: &str) -> Member {
        let [address, api] = [(); 2].map(|()| private_address(0));
        let (home, programs) = (site.path(name), std::env::var("BTRLOG_TEST_PG").unwrap());
        fs::create_dir_all(home.join("config")).unwrap();
        hand_over(&home);
        let shipped = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/patroni");
        fs::copy(shipped.join("btrlog.yml"), home.join("config/btrlog.yml")).unwrap();
        fs::copy(shipped.join("btrlog-patroni"), home.join("btrlog-patroni")).unwrap();
        // JSON is YAML too.
        let own = serde_json::json!({
            "scope": "test",
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"host": etcd},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 9},
                "initdb": ["no-sync", {"wal-segsize": "1"}, {"auth": "trust"}, {"locale": "C"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "bin_dir": programs,
                "data_dir": home.join("data"),
                "pgpass": home.join("pgpass"),
                "pg_hba": ["host all all 127.0.0.0/8 trust", "host replication all 127.0.0.0/8 trust"],
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator", "password": "x"}},
                "parameters": {"unix_socket_directories": "", "shared_buffers": "16MB", "dynamic_shared_memory_type": "mmap"},
                "basebackup": [{"checkpoint": "fast"}],
            },
        });
        fs::write(home.join("config/own.yml"), own.to_string()).unwrap();
        let mut command = installed("BTRLOG_TEST_PATRONI");
        unprivileged(&mut command).arg(home.join("config")).process_group(0);
        command.env("PATH", format!("{}:{}:/usr/bin:/bin", home.display(), site.directory.path().display()));
        command.env("BTRLOG_STORE", &site.cluster.store).env("BTRLOG_PG_LOG", "db");
        command.env("BTRLOG_PG_SOURCE", format!("postgresql://postgres@{address}"));
        Member { patroni: Process::spawn(&mut command), address, name: name.into() }
    }

    fn source(&self) -> String {
        format!("postgresql://postgres@{}/postgres", self.address)
    }

    fn try_query(&self, statement: &str) -> Outcome {
        Process::spawn(program("psql").args(["-XAtq", &self.source(), "-c", statement])).wait()
    }

    fn says(&self, statement: &str, answer: &str) -> bool {
        std::thread::sleep(std::time::Duration::from_millis(100));
        self.try_query(statement).stdout.trim_ascii() == answer.as_bytes()
    }

    fn keys(&self) -> Keys {
        self.try_query("TABLE keys").ok().lines().map(Into::into).collect()
    }
}

/// The server is no child of Patroni, so its processes are found from its own file.
fn kill_tree(pid: i32) {
    _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP);
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    children.split_whitespace().for_each(|child| kill_tree(child.parse().unwrap()));
    _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
}

/// Dropping it is the loss of the member's machine, with its disk.
struct Machine<'a>(&'a Site, Member);

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        let data = self.0.path(&self.1.name).join("data");
        kill_tree(self.1.patroni.pid() as i32);
        let lock = fs::read_to_string(data.join("postmaster.pid")).unwrap_or_default();
        lock.lines().next().and_then(|pid| pid.parse().ok()).into_iter().for_each(kill_tree);
        _ = fs::remove_dir_all(data);
    }
}

#[test]
#[ignore = "needs PostgreSQL, Patroni and etcd: run it under .ci/with-postgres and .ci/with-patroni"]
fn patroni_fails_over_with_no_loss_and_no_person() {
    let site = Site::new();
    let (_etcd, etcd) = start_etcd(&site);
    let start = |name| Machine(&site, Member::start(&site, etcd, name));
    let first = start("first");
    let is_protected = "SELECT sync_state FROM pg_stat_replication WHERE application_name = 'btrlog'";
    eventually("the first leads", || first.1.says(is_protected, "sync"));
    first.1.try_query("CREATE TABLE keys (key bigint)").ok();
    Process::spawn(&mut site.command("pg backup db", &first.1.source())).wait().ok();
    let second = start("second");
    eventually("the second follows", || second.1.says("SELECT status FROM pg_stat_wal_receiver", "streaming"));
    assert!(second.1.patroni.stderr().contains("replica has been created using btrlog"));

    let script = site.path("script.sql");
    fs::write(&script, SCRIPT).unwrap();
    let load = Process::spawn(program("pgbench").args(["-n", "-c4", "-T600", "-f"]).arg(script).arg(first.1.source()));
    let mut acknowledged: Keys = (0..200).map(|_| load.line()).collect();
    // From here on only the log gets the commits.
    let sender = first.1.try_query("SELECT pid FROM pg_stat_replication WHERE application_name = 'second'").ok();
    kill_process(Pid::from_raw(sender.trim().parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    acknowledged.extend((0..500).map(|_| load.line()));
    drop(first);
    let rest = String::from_utf8(load.wait().stdout).unwrap();
    acknowledged.extend(rest.lines().filter(|line| line.parse::<u64>().is_ok()).map(Into::into));
    acknowledged.retain(|line| line.parse::<u64>().is_ok());
    assert!(acknowledged.len() > 600 && !acknowledged.is_subset(&second.1.keys()), "the replica does not lag");

    eventually("the second leads", || second.1.says(is_protected, "sync"));
    second.1.try_query("INSERT INTO keys VALUES (0)").ok();
    assert_eq!(acknowledged.difference(&second.1.keys()).count(), 0, "keys are lost, of {}", acknowledged.len());
    Process::spawn(&mut site.command("pg check db", &second.1.source())).wait().ok();

    // The machine comes back empty.
    let first = start("first");
    eventually("the first follows", || first.1.says("SELECT count(*) FROM keys WHERE key = 0", "1"));
}
