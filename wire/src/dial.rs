//! Reaching a controller or a gateway, reaching it again, and being reached.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use crate::CONTROL_PORT;

/// For connecting, and again for the handshake.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// It fits the least MTU that tunnels try, in either family.
const SESSION_MSS: u32 = 1024 - 60;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// `host[:port]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    host: String,
    port: u16,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not an address: use HOST or HOST:PORT")]
pub struct InvalidAddress(String);

impl Address {
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((self.host.as_str(), self.port)).await?.collect())
    }

    /// Its segments are small both ways, since nothing else would get a session past a link that drops large ones.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let dial = async |to: SocketAddr| {
            let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            SockRef::from(&socket).set_tcp_mss(SESSION_MSS)?;
            socket.set_nodelay(true)?;
            socket.connect(to).await
        };
        let each = async {
            let mut outcome = Err(io::Error::other("its name has no address"));
            for to in self.resolve().await? {
                outcome = dial(to).await;
                if outcome.is_ok() {
                    break;
                }
            }
            outcome
        };
        timeout(PATIENCE, each).await?
    }
}

/// A controller's, by default.
impl FromStr for Address {
    type Err = InvalidAddress;
    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        Self::parse(text, CONTROL_PORT)
    }
}

impl Address {
    pub fn parse(text: &str, usual_port: u16) -> Result<Self, InvalidAddress> {
        if let Ok(address) =
            text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, usual_port)))
        {
            return Ok(Self { host: address.ip().to_string(), port: address.port() });
        }
        let (host, port) =
            text.split_once(':').map_or((text, Ok(usual_port)), |(host, port)| (host, port.parse()));
        let is_host =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        port.ok()
            .filter(|_| is_host)
            .map(|port| Self { host: host.into(), port })
            .ok_or_else(|| InvalidAddress(text.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Binds the socket that `make` returns to every address: of both families, unless the kernel lacks IPv6.
pub fn bind_all(port: u16, make: impl Fn(Domain) -> io::Result<Socket>) -> io::Result<Socket> {
    let both = make(Domain::IPV6)
        .and_then(|socket| socket.set_only_v6(false).map(|()| (socket, Ipv6Addr::UNSPECIFIED.into())));
    let (socket, all) =
        both.or_else(|_| make(Domain::IPV4).map(|socket| (socket, Ipv4Addr::UNSPECIFIED.into())))?;
    socket.bind(&SocketAddr::new(all, port).into()).map(|()| socket)
}

pub fn listen_on_all(port: u16) -> io::Result<TcpListener> {
    let socket = bind_all(port, |domain| {
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true).map(|()| socket)
    })?;
    socket.listen(i32::MAX).and_then(|()| TcpListener::from_std(socket.into()))
}

/// Any address, of the same family as `like`.
pub fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Paces the sessions with one controller, and logs why each ended unless that repeats the last.
#[derive(Debug)]
pub struct Redial {
    pause: Duration,
    started: Instant,
    last_error: String,
}

impl Default for Redial {
    fn default() -> Self {
        Self { pause: SHORTEST_PAUSE, started: Instant::now(), last_error: String::new() }
    }
}

impl Redial {
    pub async fn after(&mut self, who: impl fmt::Display, session: Result<!, impl fmt::Display>) {
        if self.started.elapsed() > 3 * PATIENCE {
            *self = Self::default();
        }
        let Err(error) = session.map_err(|error| format!("{error:#}"));
        if error != self.last_error {
            tracing::warn!("no session with {who}: {error}; keeping what it last said, and retrying");
        }
        // Random, so that the clients of a restarted controller do not all return at once.
        sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        *self =
            Self { pause: (self.pause * 2).min(LONGEST_PAUSE), started: Instant::now(), last_error: error };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_optional() {
        let shown = |text: &str| text.parse::<Address>().map(|address| address.to_string()).ok();
        assert_eq!(shown("10.20.0.100").as_deref(), Some("10.20.0.100:15012"));
        assert_eq!(shown("peer.example:30012").as_deref(), Some("peer.example:30012"));
        assert_eq!(shown("fd00::1").as_deref(), Some("[fd00::1]:15012"));
        assert_eq!(shown("[fd00::1]:1").as_deref(), Some("[fd00::1]:1"));
        for bad in ["", ":1", "a:b", "a:70000", "https://a", "a b"] {
            assert_eq!(shown(bad), None, "{bad}");
        }
    }
}
