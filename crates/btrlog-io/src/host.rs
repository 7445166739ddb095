//! What this machine offers a process.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{fs, io};

use socket2::{Domain, Type};

use crate::socket::KERNEL_BUFFER_SIZE;

/// The sizes of a socket's kernel buffers, in the units of `net.core.rmem_max` and `net.core.wmem_max`.
#[derive(Clone, Copy, Debug)]
pub struct SocketBuffers {
    /// What every [`Socket`](crate::Socket) asks for, in each direction.
    pub wanted: usize,
    /// What it gets for receiving.
    pub receive: usize,
    /// What it gets for sending.
    pub send: usize,
}

impl SocketBuffers {
    /// Asks a socket, because a container may hide the limits in `/proc`.
    pub fn measure() -> io::Result<SocketBuffers> {
        let socket = socket2::Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.set_recv_buffer_size(KERNEL_BUFFER_SIZE)?;
        socket.set_send_buffer_size(KERNEL_BUFFER_SIZE)?;
        // The kernel doubles what it grants, for its own bookkeeping.
        let receive = socket.recv_buffer_size()? / 2;
        let send = socket.send_buffer_size()? / 2;
        Ok(SocketBuffers { wanted: KERNEL_BUFFER_SIZE, receive, send })
    }
}

/// Why a node cannot use io_uring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UringObstacle {
    /// `kernel.io_uring_disabled` has this value.
    Sysctl(u8),
    /// A filter of system calls, as containers and service managers set.
    Seccomp,
    /// The kernel is older than 6.0, or was built without it.
    Kernel,
    /// The limit on locked memory.
    Memory,
    /// The cause is unknown, and may be a security module.
    Unknown,
}

impl UringObstacle {
    /// Sets up a ring as a node does. `None` if that works.
    pub fn find() -> Option<(UringObstacle, io::Error)> {
        let error = crate::driver::try_uring().err()?;
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let disabled = read("/proc/sys/kernel/io_uring_disabled").trim().parse().unwrap_or(0);
        let is_filtered = field(&read("/proc/thread-self/status"), "Seccomp:") == Some("2");
        let obstacle = match error.raw_os_error() {
            Some(libc::EPERM) if disabled > 0 => UringObstacle::Sysctl(disabled),
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) if is_filtered => UringObstacle::Seccomp,
            Some(libc::ENOSYS | libc::EINVAL) => UringObstacle::Kernel,
            Some(libc::ENOMEM) => UringObstacle::Memory,
            _ => UringObstacle::Unknown,
        };
        Some((obstacle, error))
    }
}

/// The file system that holds an open file.
#[derive(Clone, Debug, Default)]
pub struct FileSystem {
    /// Its type, such as `ext4`. It is `None` without `/proc`.
    pub kind: Option<String>,
    /// Its mount options, as `/proc/mounts` shows them.
    pub options: Vec<String>,
    /// The bytes that an ordinary user may still fill.
    pub available: u64,
}

impl FileSystem {
    /// Goes by the file's mount, so links and stacked mounts do not mislead it.
    pub fn of(file: impl AsFd) -> io::Result<FileSystem> {
        let descriptor = file.as_fd().as_raw_fd();
        let usage = rustix::fs::fstatvfs(&file)?;
        let available = usage.f_bavail.saturating_mul(usage.f_frsize);

        let read = |path: &str| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let info = read(&format!("/proc/self/fdinfo/{descriptor}"));
        let mounts = read("/proc/self/mountinfo");
        let id = field(&info, "mnt_id:");
        let mount = mounts.lines().find(|line| line.split(' ').next() == id).and_then(|line| line.split_once(" - "));
        // The type, the source and the options follow the dash.
        let mut fields = mount.into_iter().flat_map(|(_, rest)| rest.split(' '));
        let kind = fields.next().map(String::from);
        let options = fields.nth(1).into_iter().flat_map(|options| options.split(',')).map(String::from).collect();
        Ok(FileSystem { kind, options, available })
    }
}

/// The machine's name, as `uname -n` prints it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A steady clock that, unlike the standard library's, goes on while the machine is suspended.
#[inline]
pub fn time_since_boot() -> Duration {
    // The C library's call also works under Valgrind, which hides the kernel's own page for it.
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    assert_eq!(status, 0, "the clock cannot be read");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The name of the process's effective user, if the system knows one.
pub fn user_name() -> Option<String> {
    let mut texts = vec![0; 16 << 10];
    let mut found = std::ptr::null_mut();
    // SAFETY: zero is valid for its integers and pointers. The call gets the true size of `texts`, and if it finds the
    // user, `pw_name` points to a terminated string in there.
    unsafe {
        let mut entry: libc::passwd = std::mem::zeroed();
        libc::getpwuid_r(rustix::process::geteuid().as_raw(), &mut entry, texts.as_mut_ptr(), texts.len(), &mut found);
        (!found.is_null()).then(|| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned())
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}
