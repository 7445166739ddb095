//! A store, a directory, and processes that use them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use btrlog::blocking::{Client, Log};
use btrlog::testing::Cluster;
use btrlog_sqlite::internal::{self, Point};
use tempfile::{NamedTempFile, TempDir};

pub const MODES: [&str; 2] = ["wal", "delete"];
pub const TABLE: &str = "CREATE TABLE t (k INTEGER PRIMARY KEY, v)";
/// It gives the same for databases with the same rows, and `ok` first if they are sound.
pub const DIGEST: &str = "PRAGMA integrity_check; SELECT count(*), total(k), total(length(v)), \
                          group_concat(hex(substr(v, -2)), '') FROM t";

pub fn insert_blobs(count: u64, size: u64) -> String {
    let numbers = format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})");
    format!("{numbers} INSERT INTO t (v) SELECT randomblob({size}) FROM n")
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(90), "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct World {
    pub cluster: Cluster,
    pub client: Client,
    home: TempDir,
}

impl World {
    /// With no nodes, logs commit to the store.
    pub fn new(nodes: usize) -> World {
        let cluster = Cluster::with_nodes(nodes).unwrap();
        World { client: Client::connect(cluster.store()).unwrap(), cluster, home: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn log(&self, name: &str) -> Log {
        self.client.log(name).unwrap()
    }

    pub fn shell(&self) -> Shell {
        let stderr = NamedTempFile::new().unwrap();
        let mut child = Command::new(env!("CARGO_BIN_EXE_sqlite-shell"))
            .current_dir(&self.home)
            .env("BTRLOG_STORE", self.cluster.store())
            .env_remove("BTRLOG_KEY_FILE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Shell { answers: BufReader::new(child.stdout.take().unwrap()), child, stderr }
    }

    /// `file` may have more parameters after an `&`. The lease is short, since each crash waits for it.
    pub fn uri(file: &str, log: &str) -> String {
        let (name, more) = file.split_once('&').unwrap_or((file, ""));
        let lease = if more.contains("lease=") { "" } else { "&lease=200ms" };
        format!("file:{name}?vfs=btrlog&log={log}{lease}&{more}")
    }

    #[track_caller]
    pub fn open(&self, file: &str, log: &str) -> Shell {
        let mut shell = self.shell();
        shell.open(file, log);
        shell
    }

    /// The file `NAME.db` with the log `NAME`, which is its journal mode too, and an empty table.
    #[track_caller]
    pub fn create(&self, mode: &str, more: &str) -> Shell {
        let mut shell = self.open(&format!("{mode}.db&{more}"), mode);
        assert_eq!(shell.run(&format!("PRAGMA journal_mode = {mode}; {TABLE}")), mode);
        shell
    }

    #[track_caller]
    pub fn refusal(&self, file: &str, log: &str) -> String {
        self.shell().fail(&format!(".open {}", World::uri(file, log)))
    }

    /// A connection without the extension.
    #[track_caller]
    pub fn plain(&self, file: &str) -> Shell {
        let mut shell = self.shell();
        shell.run(&format!(".open {file}"));
        shell
    }

    /// What `sql` gives on a copy from the log.
    #[track_caller]
    pub fn in_copy(&self, log: &str, point: Point, sql: &str) -> String {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("copy.db");
        internal::copy(&self.log(log), &path, point).unwrap();
        self.plain(path.to_str().unwrap()).run(sql)
    }

    /// Returns the digest.
    #[track_caller]
    pub fn assert_logged(&self, shell: &mut Shell, log: &str) -> String {
        let digest = shell.run(DIGEST);
        assert!(digest.starts_with("ok "), "{digest}");
        assert_eq!(self.in_copy(log, Point::Latest, DIGEST), digest);
        digest
    }

    pub fn remove(&self, file: &str) {
        for suffix in ["", "-wal", "-shm", "-journal"] {
            let _ = fs::remove_file(self.path(&format!("{file}{suffix}")));
        }
        let _ = fs::remove_dir_all(self.path(&format!("{file}-btrlog")));
    }

    /// As a reboot does, it makes the shared memory that of another boot.
    pub fn forget_boot(&self, file: &str) {
        let users = File::options().write(true).open(self.path(&format!("{file}-btrlog/users"))).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&users, &[0; 8], 8).unwrap();
    }
}

pub fn copy_tree(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

/// Dropping it kills it.
pub struct Shell {
    child: Child,
    answers: BufReader<ChildStdout>,
    stderr: NamedTempFile,
}

impl Shell {
    /// Replaces its connection. The new one waits for locks, which a replica's own threads take too.
    #[track_caller]
    pub fn open(&mut self, file: &str, log: &str) {
        self.run(&format!(".open {}", World::uri(file, log)));
        self.run("PRAGMA busy_timeout = 60000");
    }

    /// `None` if it has died. An error includes all that the extension has printed.
    pub fn ask(&mut self, line: &str) -> Option<Result<String, String>> {
        let mut answer = String::new();
        self.child.stdin.as_mut()?.write_all(format!("{line}\n").as_bytes()).ok()?;
        self.answers.read_line(&mut answer).unwrap();
        match answer.strip_suffix('\n')?.split_once(' ').unwrap() {
            ("ok", rows) => Some(Ok(rows.into())),
            (_, message) => Some(Err(format!("{message}\n{}", self.printed()))),
        }
    }

    pub fn printed(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        match self.ask(line) {
            Some(Ok(rows)) => rows,
            Some(Err(message)) => panic!("{line}: {message}"),
            None => panic!("{line}: it has died: {}", self.printed()),
        }
    }

    #[track_caller]
    pub fn fail(&mut self, line: &str) -> String {
        self.ask(line).expect("it has died").expect_err(line)
    }

    pub fn signal(&self, name: &str) {
        assert!(Command::new("kill").args(["-s", name, &self.child.id().to_string()]).status().unwrap().success());
    }

    /// It exits with its connection open, as many programs do.
    #[track_caller]
    pub fn exit(mut self) {
        drop(self.child.stdin.take());
        assert!(self.child.wait().unwrap().success(), "{}", self.printed());
    }

    #[track_caller]
    pub fn close(mut self) {
        self.run(".close");
        self.exit();
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn assert_says(message: &str, part: &str) {
    assert!(message.contains(part), "{part:?} is not in: {message}");
}
