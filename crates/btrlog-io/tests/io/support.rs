//! What the tests share.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use btrlog_io::{BLOCK_SIZE, Disk, Driver, DriverKind, Event, ReceiveBuffers, SendReport, Socket, Waker};
use tempfile::TempDir;

/// How long to wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);
pub const BLOCK: u64 = BLOCK_SIZE as u64;
pub const WRITE_SIZE_MAX: usize = 256 * BLOCK_SIZE;

pub fn bind(address: &str) -> (Socket, SocketAddr) {
    let socket = Socket::bind(address.parse().unwrap()).unwrap();
    let address = socket.local_address().unwrap();
    (socket, address)
}

pub fn loopback() -> (Socket, SocketAddr) {
    bind("127.0.0.1:0")
}

/// A path for a new file, on the build's disk because `/tmp` is often in memory.
pub fn scratch_path() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = directory.path().join("journal");
    (directory, path)
}

/// Payloads of the given lengths, with contents that show a wrong split or order.
pub fn payloads(lengths: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    let payload = |(index, length)| (0..length).map(|at: usize| ((index * 31 + at) % 251) as u8).collect();
    lengths.into_iter().enumerate().map(payload).collect()
}

pub fn send_all(socket: &Socket, to: SocketAddr, payloads: &[Vec<u8>]) -> SendReport {
    let datagrams: Vec<_> = payloads.iter().map(|payload| (to, payload.len())).collect();
    socket.send(&payloads.concat(), &datagrams)
}

/// Receives exactly `count` datagrams; returns their senders and their payloads.
pub fn receive(socket: &Socket, count: usize) -> (Vec<SocketAddr>, Vec<Vec<u8>>) {
    let (mut buffers, waker, start) = (ReceiveBuffers::new(7), Waker::new().unwrap(), Instant::now());
    let mut received = Vec::new();
    while received.len() < count {
        assert!(start.elapsed() < PATIENCE, "got {} of {count} datagrams", received.len());
        btrlog_io::wait(Some(socket), &waker, Some(PATIENCE)).unwrap();
        let before = received.len();
        let reported = socket.receive(&mut buffers, |from, bytes| received.push((from, bytes.to_vec()))).unwrap();
        assert_eq!(reported, received.len() - before);
    }
    assert_eq!(received.len(), count);
    assert_eq!(socket.receive(&mut buffers, |_, _| {}).unwrap(), 0);
    received.into_iter().unzip()
}

pub fn set_option(socket: &Socket, level: i32, name: i32, value: i32) {
    // SAFETY: the pointer and length describe `value`.
    let result = unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}

pub fn get_option(socket: &Socket, level: i32, name: i32) -> i32 {
    let (mut value, mut length, fd) = (0, 4, socket.as_fd().as_raw_fd());
    // SAFETY: the pointer and length describe `value`.
    let result = unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut length) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
    value
}

/// Runs `test` on a thread of its own, so that its [`block_calls`] affects no other test.
pub fn on_own_thread(test: impl FnOnce() + Send) {
    thread::scope(|scope| scope.spawn(test).join().unwrap());
}

/// Makes `calls` fail with `errno` for the rest of this thread's life, as a container's seccomp profile would.
pub fn block_calls(calls: &[libc::c_long], errno: i32) {
    let mut filter = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32));
        filter.push(instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32));
    }
    install(filter);
}

/// Like [`block_calls`], but only for an `io_uring_enter` that would wait for a completion.
pub fn block_waits_for_uring(errno: i32) {
    let (load, equals) = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K);
    let third_argument = std::mem::offset_of!(libc::seccomp_data, args) + 2 * size_of::<u64>();
    install(vec![
        instruction(load, 0, 0),
        instruction(equals, 3, libc::SYS_io_uring_enter as u32),
        instruction(load, 0, third_argument as u32),
        instruction(equals, 1, 1),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
    ]);
}

fn instruction(code: u32, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf, k }
}

/// It allows whatever reaches its end.
fn install(mut filter: Vec<libc::sock_filter>) {
    filter.push(instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` and its instructions outlive the call, which copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const program), 0);
    }
}

pub fn assert_uring_is_refused() {
    let error =
        btrlog_io::open_driver(DriverKind::Uring, loopback().0.into(), None, Waker::new().unwrap(), 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("use the portable driver"), "{error}");
}

/// A driver and the datagrams that it has delivered.
pub struct Node {
    pub driver: Box<dyn Driver>,
    pub address: SocketAddr,
    pub waker: Waker,
    pub senders: Vec<SocketAddr>,
    pub payloads: Vec<Vec<u8>>,
    pub written: Vec<io::Result<()>>,
}

impl Node {
    pub fn open(kind: DriverKind, disk: Option<Disk>) -> Node {
        Node::open_at(kind, "127.0.0.1:0", disk)
    }

    pub fn open_at(kind: DriverKind, address: &str, disk: Option<Disk>) -> Node {
        let ((socket, address), waker) = (bind(address), Waker::new().unwrap());
        let driver =
            btrlog_io::open_driver(kind, socket.into(), disk.map(Into::into), waker.clone(), WRITE_SIZE_MAX).unwrap();
        assert!(kind == DriverKind::Auto || driver.kind() == kind);
        Node { driver, address, waker, senders: Vec::new(), payloads: Vec::new(), written: Vec::new() }
    }

    pub fn wait(&mut self, timeout: Option<Duration>) {
        let mut handle = |event: Event<'_>| match event {
            Event::Datagram { from, bytes } => {
                self.senders.push(from);
                self.payloads.push(bytes.to_vec());
            }
            Event::Written(result) => self.written.push(result),
        };
        self.driver.wait(timeout, &mut handle).unwrap();
    }

    pub fn wait_until(&mut self, timeout: Duration, done: impl Fn(&Node) -> bool) {
        let start = Instant::now();
        while !done(self) {
            self.wait(Some(timeout));
            assert!(start.elapsed() < PATIENCE, "stuck after {} datagrams", self.payloads.len());
        }
    }

    /// Waits for at least `count` datagrams and takes all that have come.
    pub fn receive(&mut self, count: usize) -> Vec<Vec<u8>> {
        self.wait_until(PATIENCE, |node| node.payloads.len() >= count);
        std::mem::take(&mut self.payloads)
    }

    /// Writes `fill` bytes, and checks that the buffer is withheld meanwhile and that exactly one result comes.
    pub fn write(&mut self, offset: u64, length: usize, fill: u8) -> io::Result<()> {
        self.driver.write_buffer().unwrap().fill(fill);
        self.driver.start_write(offset, length);
        assert!(self.driver.write_buffer().is_none());
        self.wait_until(PATIENCE, |node| !node.written.is_empty());
        self.wait(Some(Duration::ZERO));
        assert_eq!(self.written.len(), 1);
        self.written.remove(0)
    }
}
