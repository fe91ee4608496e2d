//! Reaching a controller, and reaching it again.

use std::convert::Infallible;
use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::CONTROL_PORT;

/// For connecting, and again for the handshake.
pub const PATIENCE: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// `host[:port]`.
#[derive(Debug, Clone, PartialEq)]
pub struct ControlAddress {
    host: String,
    port: u16,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not an address: use HOST or HOST:PORT")]
pub struct InvalidAddress(String);

impl ControlAddress {
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let socket = timeout(PATIENCE, TcpStream::connect((self.host.as_str(), self.port))).await??;
        socket.set_nodelay(true)?;
        Ok(socket)
    }
}

impl FromStr for ControlAddress {
    type Err = InvalidAddress;
    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        if let Ok(address) =
            text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, CONTROL_PORT)))
        {
            return Ok(Self { host: address.ip().to_string(), port: address.port() });
        }
        let (host, port) =
            text.split_once(':').map_or((text, Ok(CONTROL_PORT)), |(host, port)| (host, port.parse()));
        let is_host =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        port.ok()
            .filter(|_| is_host)
            .map(|port| Self { host: host.into(), port })
            .ok_or_else(|| InvalidAddress(text.into()))
    }
}

impl fmt::Display for ControlAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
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
    pub async fn after(&mut self, who: impl fmt::Display, session: Result<Infallible, impl fmt::Display>) {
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
        let shown = |text: &str| text.parse::<ControlAddress>().map(|address| address.to_string()).ok();
        assert_eq!(shown("10.20.0.100").as_deref(), Some("10.20.0.100:15012"));
        assert_eq!(shown("peer.example:30012").as_deref(), Some("peer.example:30012"));
        assert_eq!(shown("fd00::1").as_deref(), Some("[fd00::1]:15012"));
        assert_eq!(shown("[fd00::1]:1").as_deref(), Some("[fd00::1]:1"));
        for bad in ["", ":1", "a:b", "a:70000", "https://a", "a b"] {
            assert_eq!(shown(bad), None, "{bad}");
        }
    }
}
