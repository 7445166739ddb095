//! The socket to a server: TCP with its keepalives, or a Unix socket with the check of who listens.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::User;
use rustix::net::sockopt;

use super::login::refused;
use super::options::Options;
use super::source::{Host, Source};
use super::wire::broken;
use crate::Result;
use crate::link::Socket;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that Linux takes.
const KEEPALIVE_SECONDS_MAX: u32 = 32_767;
const KEEPALIVE_COUNT_MAX: u32 = 127;

/// `None` leaves the system's default.
#[derive(Clone, Debug)]
pub struct TcpSettings {
    keepalives: bool,
    idle: Option<Duration>,
    interval: Option<Duration>,
    count: Option<u32>,
    user_timeout_ms: Option<u32>,
}

impl TcpSettings {
    pub fn read(options: &Options) -> Result<TcpSettings> {
        let positive = |key, max| options.number(key, max).map(|number| number.filter(|number| *number > 0));
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        Ok(TcpSettings {
            keepalives: options.number("keepalives", 1)? != Some(0),
            idle: positive("keepalives_idle", KEEPALIVE_SECONDS_MAX)?.map(seconds),
            interval: positive("keepalives_interval", KEEPALIVE_SECONDS_MAX)?.map(seconds),
            count: positive("keepalives_count", KEEPALIVE_COUNT_MAX)?,
            user_timeout_ms: positive("tcp_user_timeout", i32::MAX as u32)?,
        })
    }

    fn apply(&self, socket: &TcpStream) -> rustix::io::Result<()> {
        sockopt::set_socket_keepalive(socket, self.keepalives)?;
        self.idle.map_or(Ok(()), |idle| sockopt::set_tcp_keepidle(socket, idle))?;
        self.interval.map_or(Ok(()), |interval| sockopt::set_tcp_keepintvl(socket, interval))?;
        self.count.map_or(Ok(()), |count| sockopt::set_tcp_keepcnt(socket, count))?;
        self.user_timeout_ms.map_or(Ok(()), |timeout| sockopt::set_tcp_user_timeout(socket, timeout))
    }
}

pub fn connect(source: &Source, host: &Host) -> Result<Box<dyn Socket>> {
    if !host.is_local() {
        return Ok(Box::new(connect_tcp(source, host).map_err(broken)?));
    }
    let socket = connect_unix(host).map_err(broken)?;
    if let Some(wanted) = source.options.get("requirepeer") {
        check_peer(&socket, wanted)?;
    }
    Ok(Box::new(socket))
}

fn connect_tcp(source: &Source, host: &Host) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in (&*host.address, host.port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, source.connect_timeout));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(source.connect_timeout))?;
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    source.tcp.apply(&socket)?;
    Ok(socket)
}

fn connect_unix(host: &Host) -> io::Result<UnixStream> {
    let path = format!("{}/.s.PGSQL.{}", host.address, host.port);
    let address =
        path.strip_prefix('@').map_or_else(|| SocketAddr::from_pathname(&path), SocketAddr::from_abstract_name);
    let socket = UnixStream::connect_addr(&address?)?;
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    Ok(socket)
}

/// Anybody can listen in a directory like `/tmp` while the server is down.
fn check_peer(socket: &UnixStream, wanted: &str) -> Result<()> {
    let uid = getsockopt(socket, PeerCredentials).map_err(|error| broken(error.into()))?.uid();
    let actual = match User::from_uid(uid.into()).ok().flatten() {
        Some(user) if user.name == wanted => return Ok(()),
        Some(user) => user.name,
        None => format!("the unnamed user {uid}"),
    };
    Err(refused(format!("it runs as {actual}, which requirepeer does not name: check who owns the socket")))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::server::source::tests::source;

    #[test]
    fn the_peer_is_checked_on_an_abstract_socket_too() {
        let name = format!("btrlog-test-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(format!("{name}/.s.PGSQL.1")).unwrap();
        let _listener = UnixListener::bind_addr(&address).unwrap();
        let attempt = |peer: &str| {
            let source = source(&format!("host=@{name} port=1 requirepeer='{peer}'")).unwrap();
            connect(&source, &source.hosts[0])
        };
        attempt(&btrlog_io::user_name().unwrap_or_default()).unwrap();
        assert!(attempt("somebody else").unwrap_err().message.contains("requirepeer"));
    }

    #[test]
    fn keepalives_and_timeouts_reach_the_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = |text: &str| {
            let source = source(&format!("host=127.0.0.1 port={} {text}", listener.local_addr().unwrap().port()));
            source.map(|source| connect_tcp(&source, &source.hosts[0]).unwrap()).unwrap()
        };
        assert!(!sockopt::socket_keepalive(connect("keepalives=0 keepalives_idle=0 connect_timeout=0")).unwrap());
        let socket = connect("keepalives_idle=11 keepalives_interval=12 keepalives_count=13 tcp_user_timeout=14000");
        assert!(sockopt::socket_keepalive(&socket).unwrap());
        assert_eq!(sockopt::tcp_keepidle(&socket).unwrap().as_secs(), 11);
        assert_eq!(sockopt::tcp_keepintvl(&socket).unwrap().as_secs(), 12);
        assert_eq!(sockopt::tcp_keepcnt(&socket).unwrap(), 13);
        assert_eq!(sockopt::tcp_user_timeout(&socket).unwrap(), 14_000);
    }
}
