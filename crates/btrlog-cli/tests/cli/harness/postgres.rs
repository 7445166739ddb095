//! Real PostgreSQL servers beside a cluster, and a list of the keys that they have acknowledged.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::cluster::{Cluster, Setup, private_address};
use crate::harness::process::{BINARY, Outcome, PATIENCE, Process, eventually, is_running};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;
pub const PASSWORD: &str = "s3cr:t é";
const SETTINGS: &str = "
unix_socket_directories = '.'
shared_buffers = 16MB
dynamic_shared_memory_type = mmap
synchronous_standby_names = 'btrlog'
max_slot_wal_keep_size = 1GB
max_wal_size = 64MB
min_wal_size = 2MB
";
const ACCESS: &str = "
local all all trust
local replication all trust
host all postgres 127.0.0.0/8 trust
host replication bridge 127.0.0.0/8 scram-sha-256
";
const INSERT: &str = "INSERT INTO keys (filler) VALUES (repeat('x', (1900 * random())::int)) RETURNING key;\n";

pub type Keys = BTreeSet<String>;

/// A cluster whose store the servers' user can read.
pub struct Site {
    pub cluster: Cluster,
    pub directory: TempDir,
    has_server: AtomicBool,
}

pub struct Postgres {
    process: Option<Process>,
    pub address: SocketAddr,
    pub data: PathBuf,
}

/// Sessions that insert keys until their server goes away.
pub struct Load(Vec<Process>);

pub fn hand_over(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

pub fn program(name: &str) -> Command {
    let programs = std::env::var("BTRLOG_TEST_PG").expect("BTRLOG_TEST_PG is not set: use .ci/with-postgres");
    let mut command = Command::new(Path::new(&programs).join(name));
    unprivileged(&mut command);
    command
}

/// As the servers' user, and with none of the developer's variables.
pub fn unprivileged(command: &mut Command) -> &mut Command {
    command.env_clear().env("PATH", "/usr/bin:/bin").current_dir("/");
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn initialize(data: &Path) {
    let arguments = ["--no-sync", "--username=postgres", "--wal-segsize=1", "--encoding=UTF8", "--locale=C"];
    Process::spawn(program("initdb").args(arguments).arg(data)).wait().ok();
}

/// Like [`initialize`], in a tenth of the time. The template is kept in memory, so that no run leaves it behind.
fn copy_template(data: &Path) {
    static TEMPLATE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let directory = tempfile::tempdir().unwrap();
        hand_over(directory.path());
        let data = directory.path().join("data");
        initialize(&data);
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir_all(".", data).unwrap();
        archive.into_inner().unwrap()
    });
    fs::create_dir(data).unwrap();
    Process::spawn(Command::new("tar").args(["-xpmf", "-", "-C"]).arg(data)).finish(&*TEMPLATE).ok();
}

impl Site {
    pub fn new() -> Site {
        Site::with(Setup::AUTO, "--memory-only")
    }

    pub fn with(setup: Setup, node_arguments: &str) -> Site {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
        hand_over(directory.path());
        // The build's directory may be closed to that user.
        let binary = directory.path().join("btrlog");
        fs::hard_link(BINARY, &binary).or_else(|_| fs::copy(BINARY, &binary).map(drop)).unwrap();
        let mut cluster = Cluster::start_with(setup, 0, node_arguments);
        if !cluster.store.contains("://") {
            // All of these mean something to the shell or in a setting.
            cluster.store = directory.path().join("it's a %f $(store) \\é").display().to_string();
        }
        (0..3).for_each(|_| _ = cluster.add(None, ""));
        Site { cluster, directory, has_server: AtomicBool::new(false) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A new server, with the role `bridge` and the table `keys`.
    pub fn create(&self, name: &str) -> Postgres {
        let data = self.path(name);
        // The copies share a system identifier, so a site gets only one.
        if self.has_server.swap(true, Relaxed) {
            initialize(&data)
        } else {
            copy_template(&data)
        }
        append(&data.join("postgresql.conf"), SETTINGS);
        fs::write(data.join("pg_hba.conf"), ACCESS).unwrap();
        let server = self.start(name);
        server.alone(&format!("CREATE ROLE bridge LOGIN REPLICATION PASSWORD '{PASSWORD}'"));
        server.alone("CREATE TABLE keys (key uuid DEFAULT gen_random_uuid(), filler text)");
        server
    }

    /// A new server with a bridge to the log `db`, and a backup.
    pub fn protected(&self, name: &str) -> (Postgres, Process) {
        let server = self.create(name);
        let bridge = self.bridge(&server);
        self.back_up(&server, "");
        (server, bridge)
    }

    /// Does not wait for it. It gets the store's credentials, which its `restore_command` needs.
    pub fn launch(&self, name: &str) -> Postgres {
        self.launch_at(name, private_address(0))
    }

    pub fn launch_at(&self, name: &str, address: SocketAddr) -> Postgres {
        let data = self.path(name);
        let mut command = program("postgres");
        command.arg("-D").arg(&data).args(["-h", &address.ip().to_string(), "-p", &address.port().to_string()]);
        let own = self.cluster.command("");
        let credentials = own.get_envs().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_"));
        command.envs(credentials.map(|(name, value)| (name, value.unwrap())));
        Postgres { process: Some(Process::spawn(&mut command)), address, data }
    }

    #[track_caller]
    pub fn start(&self, name: &str) -> Postgres {
        self.launch(name).ready()
    }

    pub fn command(&self, arguments: &str, source: &str) -> Command {
        let mut command = self.cluster.command(arguments);
        command.env("PGPASSWORD", PASSWORD).args(["--source", source]);
        command
    }

    pub fn spawn(&self, arguments: &str, server: &Postgres) -> Process {
        Process::spawn(&mut self.command(arguments, &server.source()))
    }

    /// Returns once it is streaming.
    #[track_caller]
    pub fn bridge(&self, server: &Postgres) -> Process {
        let bridge = self.spawn("pg stream db --json", server);
        assert_eq!(bridge.json_line()["event"], "streaming");
        bridge
    }

    #[track_caller]
    pub fn back_up(&self, server: &Postgres, options: &str) -> Value {
        let output = self.spawn(&format!("pg backup db --json {options}"), server).wait().ok();
        serde_json::from_str(output.lines().next().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn restore(&self, name: &str, options: &[&str]) -> Outcome {
        let (model, mut command) = (self.cluster.command("pg restore db --json"), Command::new(self.path("btrlog")));
        command.env_clear().envs(model.get_envs().map(|(name, value)| (name, value.unwrap())));
        command.current_dir(self.directory.path()).args(model.get_args()).args(["--pgdata", name]).args(options);
        Process::spawn(&mut command).wait()
    }

    #[track_caller]
    pub fn restored(&self, name: &str, options: &[&str]) -> Postgres {
        self.restore(name, options).ok();
        self.start(name)
    }

    /// Copies the directory of a server that is not running.
    pub fn copy(&self, from: &str, to: &str) {
        assert!(Command::new("cp").arg("-a").args([self.path(from), self.path(to)]).status().unwrap().success());
    }
}

pub fn append(path: &Path, text: &str) {
    fs::File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

impl Postgres {
    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    #[track_caller]
    pub fn ready(self) -> Postgres {
        eventually("PostgreSQL is ready", || {
            assert!(is_running(self.process().pid()), "PostgreSQL has stopped");
            self.process().stderr().contains("ready to accept")
        });
        self
    }

    pub fn source(&self) -> String {
        format!("host={} port={} user=bridge", self.address.ip(), self.address.port())
    }

    pub fn psql(&self) -> Command {
        let mut command = program("psql");
        command.args(["-XAtq", "-v", "ON_ERROR_STOP=1", &format!("postgresql://postgres@{}", self.address)]);
        command
    }

    #[track_caller]
    pub fn query(&self, statement: &str) -> String {
        Process::spawn(self.psql().args(["-c", statement])).wait().ok().trim().into()
    }

    /// Without waiting for a bridge.
    #[track_caller]
    pub fn alone(&self, statement: &str) -> String {
        let mut psql = self.psql();
        Process::spawn(psql.env("PGOPTIONS", "-c synchronous_commit=local").args(["-c", statement])).wait().ok()
    }

    #[track_caller]
    pub fn set(&self, setting: &str, value: &str) {
        self.query(&format!("ALTER SYSTEM SET {setting} = '{value}'"));
        self.reload();
    }

    #[track_caller]
    pub fn reload(&self) {
        let before = self.query("SELECT pg_conf_load_time()");
        self.query("SELECT pg_reload_conf()");
        eventually("it has reloaded", || self.query("SELECT pg_conf_load_time()") != before);
    }

    /// Commits that many keys, one at a time.
    #[track_caller]
    pub fn insert(&self, count: usize) -> Keys {
        Process::spawn(&mut self.psql()).finish(INSERT.repeat(count)).ok().lines().map(Into::into).collect()
    }

    /// Begins to commit a key, and returns once the commit waits for the bridge.
    #[track_caller]
    pub fn hanging_insert(&self) -> Process {
        let session = Process::spawn(self.psql().args(["-c", INSERT]));
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        eventually("the commit waits", || self.query(waiting) != "0");
        session
    }

    /// Writes about that many WAL segments.
    pub fn churn(&self, segments: usize) {
        self.query(&format!("SELECT pg_logical_emit_message(true, '', repeat('y', {}))", segments << 20));
    }

    #[track_caller]
    pub fn keys(&self) -> Keys {
        self.query("SELECT key FROM keys").lines().map(Into::into).collect()
    }

    pub fn load(&self) -> Load {
        let session = |_| {
            let mut session = Process::spawn(&mut self.psql());
            let mut stdin = session.take_stdin();
            std::thread::spawn(move || (0..1_000_000).try_for_each(|_| stdin.write_all(INSERT.as_bytes())));
            session
        };
        Load((0..3).map(session).collect())
    }

    /// `kill -9` to the server and to each of its processes.
    pub fn kill(&mut self) {
        let process = self.process.take().unwrap();
        process.signal(Signal::STOP);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.pid())).unwrap();
        let children: Vec<i32> = children.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        children.iter().for_each(|pid| _ = kill_process(Pid::from_raw(*pid).unwrap(), Signal::KILL));
        eventually("its processes have ended", || !children.iter().any(|pid| is_running(*pid as u64)));
    }

    pub fn shut_down(mut self) {
        self.process.take().unwrap().stop(Signal::INT).ok();
    }

    /// For a server that stops by itself. Returns its log.
    #[track_caller]
    pub fn never_opens(mut self) -> String {
        let log = self.process.take().unwrap().wait().stderr;
        assert!(!log.contains("ready to accept"), "{log}");
        log
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            process.signal(Signal::QUIT);
            let began = Instant::now();
            while is_running(process.pid()) && began.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

impl Load {
    /// The next keys of each session.
    #[track_caller]
    pub fn take(&self, count: usize) -> Keys {
        (0..count).flat_map(|_| self.0.iter().map(Process::line)).collect()
    }

    /// The remaining keys, once the server has gone.
    pub fn finish(self) -> Keys {
        let output: Vec<u8> = self.0.into_iter().flat_map(|session| session.wait().stdout).collect();
        String::from_utf8(output).unwrap().lines().map(Into::into).collect()
    }
}

#[track_caller]
pub fn assert_has(server: &Postgres, acknowledged: &Keys) {
    assert_eq!(acknowledged.difference(&server.keys()).count(), 0, "keys are lost, of {}", acknowledged.len());
}
