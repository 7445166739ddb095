//! The UDP socket and its options.

mod address;
mod control;
pub(crate) mod receive;
mod send;
mod sources;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;

use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, Type};

use crate::sys;
pub(crate) use address::ADDRESS_SIZE;
use address::canonical;
pub use receive::ReceiveBuffers;
pub use send::SendReport;
use sources::Sources;

/// A socket asks for this in each direction. The kernel caps it at `net.core.rmem_max` and `net.core.wmem_max`.
pub(crate) const KERNEL_BUFFER_SIZE: usize = 8 << 20;

const IPV4_HEADER_SIZE: usize = 20;
const IPV6_HEADER_SIZE: usize = 40;
const UDP_HEADER_SIZE: usize = 8;
/// IPv4's length field covers its header too; IPv6's doesn't.
const IPV4_PAYLOAD_MAX: usize = u16::MAX as usize - IPV4_HEADER_SIZE - UDP_HEADER_SIZE;
const IPV6_PAYLOAD_MAX: usize = u16::MAX as usize - UDP_HEADER_SIZE;

/// A UDP socket that never blocks and whose datagrams IP never fragments.
///
/// An IPv4 peer always appears as an IPv4 address, never as an IPv4-mapped IPv6 one.
#[derive(Debug)]
pub struct Socket {
    udp: UdpSocket,
    ipv6: bool,
    /// Whether to use segmentation offload (GSO). Cleared for good once the kernel refuses it.
    segmenting: AtomicBool,
    /// Only a socket that serves on a wildcard address has to remember these.
    sources: Option<Sources>,
}

impl Socket {
    /// Binds to `address`. `[::]` serves IPv4 as well as IPv6. On such a wildcard address, what is sent to a peer
    /// leaves from the address that the peer last sent to.
    pub fn bind(address: SocketAddr) -> io::Result<Socket> {
        let address = canonical(address);
        Socket::open(address, address.ip().is_unspecified().then(Sources::new))
    }

    fn open(address: SocketAddr, sources: Option<Sources>) -> io::Result<Socket> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        // An IPv6 socket needs the IPv4 option too, for its IPv4 peers.
        sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
            sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?;
        }
        match address {
            _ if sources.is_none() => {}
            SocketAddr::V4(_) => sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?,
            // It reports IPv4 addresses too, as mapped ones.
            SocketAddr::V6(_) => sys::set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?,
        }
        socket.set_recv_buffer_size(KERNEL_BUFFER_SIZE)?;
        socket.set_send_buffer_size(KERNEL_BUFFER_SIZE)?;
        // Without receive offload (GRO) the kernel splits batches itself.
        let _ = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
        // Ask first: a kernel without GSO would ignore the segment size and send a batch as one datagram.
        let segmenting = sys::get_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT).is_ok();
        socket.bind(&address.into())?;
        Ok(Socket { udp: socket.into(), ipv6: address.is_ipv6(), segmenting: AtomicBool::new(segmenting), sources })
    }

    /// Binds to an ephemeral port that reaches IPv4 and IPv6 peers, or only IPv4 ones on a host without IPv6.
    pub fn client() -> io::Result<Socket> {
        Socket::open((Ipv6Addr::UNSPECIFIED, 0).into(), None)
            .or_else(|_| Socket::open((Ipv4Addr::UNSPECIFIED, 0).into(), None))
    }

    /// The address that the socket is bound to.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.udp.local_addr().map(canonical)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

/// The largest UDP payload that reaches `peer` by the kernel's current idea of the path MTU. Sends nothing.
///
/// `None` if there is no route. A narrower hop further on is known only once it has answered with an ICMP error.
pub fn path_datagram_max(peer: SocketAddr) -> Option<usize> {
    let peer = canonical(peer);
    let socket = socket2::Socket::new(Domain::for_address(peer), Type::DGRAM, None).ok()?;
    socket.connect(&peer.into()).ok()?;
    let (mtu, header_size, payload_max) = match peer {
        SocketAddr::V4(_) => (sockopt::ip_mtu(&socket), IPV4_HEADER_SIZE, IPV4_PAYLOAD_MAX),
        SocketAddr::V6(_) => (sockopt::ipv6_mtu(&socket), IPV6_HEADER_SIZE, IPV6_PAYLOAD_MAX),
    };
    Some((mtu.ok()? as usize).checked_sub(header_size + UDP_HEADER_SIZE)?.min(payload_max))
}
