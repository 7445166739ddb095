//! Processes of the binary under test. Every wait has a deadline, and every process dies with its test.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_btrlog");
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The binary, cut off from the developer's own settings and credentials.
pub fn btrlog(directory: &Path) -> Command {
    btrlog_in(None, directory)
}

/// `ip` replaces itself with the binary, so signals reach that.
pub fn btrlog_in(namespace: Option<&str>, directory: &Path) -> Command {
    let mut command = Command::new(if namespace.is_some() { "ip" } else { BINARY });
    command.args(namespace.into_iter().flat_map(|namespace| ["netns", "exec", namespace, BINARY]));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("TMPDIR", directory);
    // Or the developer's own files for PostgreSQL would count.
    command.env("HOME", directory).current_dir(directory);
    command
}

/// On the build's disk, since `/tmp` may be in memory.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    let mut asked_at = began;
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        // Most waits are very short. In a long one, a condition that starts a process must not take a whole core.
        let longest = Duration::from_millis(5) + 3 * asked_at.elapsed();
        thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(300), longest));
        asked_at = Instant::now();
    }
}

/// An orphan may stay a zombie for long, and that counts as ended.
pub fn is_running(pid: u64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A number that an environment variable may replace.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

pub fn numbered(numbers: std::ops::RangeInclusive<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// It holds zeros, and takes no more until they are read.
pub fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while rustix::io::write(&writer, &[0; 4096]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

pub struct Process {
    child: Child,
    lines: Receiver<Vec<u8>>,
    stderr: File,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        Process::spawn_into(command, Stdio::piped())
    }

    pub fn spawn_into(command: &mut Command, stdout: Stdio) -> Process {
        Process::spawn_between(command, Stdio::piped(), stdout)
    }

    pub fn spawn_from(command: &mut Command, stdin: Stdio) -> Process {
        Process::spawn_between(command, stdin, Stdio::piped())
    }

    fn spawn_between(command: &mut Command, stdin: Stdio, stdout: Stdio) -> Process {
        let stderr = tempfile::tempfile().unwrap();
        let mut child = command.stdin(stdin).stdout(stdout).stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        let (sender, lines) = mpsc::sync_channel(256);
        if let Some(mut stdout) = child.stdout.take().map(BufReader::new) {
            thread::spawn(move || {
                let mut line = Vec::new();
                while stdout.read_until(b'\n', &mut line).is_ok_and(|size| size > 0)
                    && sender.send(std::mem::take(&mut line)).is_ok()
                {}
            });
        }
        Process { child, lines, stderr }
    }

    /// With stdout and stderr on a [`full_pipe`].
    pub fn spawn_unread(command: &mut Command) -> (Process, PipeReader) {
        let (reader, writer) = full_pipe();
        let child = command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        // The command would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        (Process { child, lines: mpsc::sync_channel(0).1, stderr: tempfile::tempfile().unwrap() }, reader)
    }

    /// Whether one of its threads is stuck on a pipe that is full.
    pub fn is_writing(&self) -> bool {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let call = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("wchan"));
        threads.any(|thread| call(thread).is_ok_and(|call| call.contains("pipe_write")))
    }

    pub fn pid(&self) -> u64 {
        self.child.id().into()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// With its newline. `None` once stdout has closed.
    #[track_caller]
    pub fn next_line(&self) -> Option<Vec<u8>> {
        match self.lines.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => panic!("no output came; stderr: {}", self.stderr()),
            line => line.ok(),
        }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        let Some(line) = self.next_line() else { panic!("stdout ended; stderr: {}", self.stderr()) };
        String::from_utf8(line).unwrap().trim_end_matches('\n').to_owned()
    }

    #[track_caller]
    pub fn json_line(&self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Appends one line to a writer that has `--acks`, and waits for its LSN.
    #[track_caller]
    pub fn commit(&mut self, record: &str) -> u64 {
        self.send(&format!("{record}\n"));
        self.line().parse().unwrap()
    }

    pub fn stderr(&self) -> String {
        let mut bytes = vec![0; self.stderr.metadata().unwrap().len() as usize];
        self.stderr.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn resident_size(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    /// Each descriptor, with what it is open on.
    pub fn open_files(&self) -> BTreeSet<(OsString, PathBuf)> {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        entries.filter_map(|entry| Some((entry.file_name(), entry.path().read_link().ok()?))).collect()
    }

    /// Waits for the exit with stdin still open.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let mut stdout = Vec::new();
        while let Some(line) = self.next_line() {
            stdout.extend(line);
        }
        eventually("the process has ended", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        Outcome { code: status.code(), signal: status.signal(), stdout, stderr: self.stderr() }
    }

    /// Sends the rest of the input, closes stdin and waits for the exit.
    #[track_caller]
    pub fn finish(mut self, input: impl AsRef<[u8]>) -> Outcome {
        let (mut stdin, input) = (self.take_stdin(), input.as_ref().to_vec());
        // A command may refuse its input without reading all of it.
        thread::spawn(move || stdin.write_all(&input));
        self.wait()
    }

    #[track_caller]
    pub fn stop(self, signal: Signal) -> Outcome {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("stderr of process {}: {}", self.pid(), self.stderr());
        }
    }
}

#[must_use]
pub struct Outcome {
    /// `None` after a fatal signal.
    pub code: Option<i32>,
    signal: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Outcome {
    /// Checks the exit code and a part of stderr, and returns stdout.
    #[track_caller]
    pub fn exits(&self, code: i32, message: &str) -> String {
        assert!(self.code == Some(code) && self.stderr.contains(message), "exit {:?}: {}", self.code, self.stderr);
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Checks that this signal ended it without a message, and returns stdout.
    #[track_caller]
    pub fn ends_by(&self, signal: Signal) -> String {
        self.ends_by_saying(signal, "")
    }

    #[track_caller]
    pub fn ends_by_saying(&self, signal: Signal, stderr: &str) -> String {
        assert_eq!((self.code, self.signal, self.stderr.as_str()), (None, Some(signal.as_raw()), stderr));
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0, "")
    }

    #[track_caller]
    pub fn quiet(&self) -> String {
        assert_eq!(self.stderr, "");
        self.ok()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}
