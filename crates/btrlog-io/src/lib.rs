//! Sockets, disk and I/O drivers of btrlog. **Internal: this crate has no stable API.**
//!
//! It moves bytes and decides nothing about the protocol. It holds the project's `unsafe` code and runs on Linux
//! only. Nothing here allocates per datagram or per write.
//!
//! - A client uses a [`Socket`] directly, and sleeps in [`wait`].
//! - A node thread hands its [`Socket`] and [`Disk`] to [`open_driver`], and runs its loop on the [`Driver`].

#![allow(unsafe_code)]
#![warn(missing_docs)]

#[cfg(not(target_os = "linux"))]
compile_error!("btrlog runs on Linux only: it needs recvmmsg, eventfd and O_DIRECT");

mod buffer;
mod disk;
mod driver;
mod host;
mod memory;
mod owner;
mod parallel;
mod private_file;
mod reads;
mod signals;
mod socket;
mod sys;
mod thread;
mod user_file;
mod waker;

pub use buffer::{AlignedBuffer, BLOCK_SIZE};
pub use disk::{Disk, FILLER};
pub use driver::{Driver, DriverKind, Event, Trial, open_driver};
pub use host::{FileSystem, SocketBuffers, UringObstacle, host_name, time_since_boot, user_name};
pub use memory::{prefer_huge_pages, prefetch};
pub use owner::{as_owner_of, create_private_directory};
pub use parallel::{in_parallel, in_parallel_up_to};
pub use private_file::{read_private, write_private};
pub use reads::read_together;
pub use signals::without_signals;
pub use socket::{ReceiveBuffers, SendReport, Socket, path_datagram_max};
pub use thread::{allowed_cores, pin_thread, shorten_slices, thread_time};
pub use user_file::{decode_text, expand_home, read_small, read_text};
pub use waker::{Waker, wait};
