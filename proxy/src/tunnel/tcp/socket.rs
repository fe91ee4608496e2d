//! A TCP connection between nodes, tuned to its path with no help from the host's settings.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use causeway_model::governor::Governor;
use causeway_model::placement::shard;
use causeway_model::{Namespace, NodeName, tuning};
use causeway_wire::TUNNEL_PORT;
use causeway_wire::dial::Address;
use futures_util::future::{join_all, select_ok};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::{getsockopt_impl, libc, setsockopt_impl, sockopt_impl};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::sleep;

use crate::paths::Passage;
use crate::tunnel::HANDSHAKE_PATIENCE;
use crate::tunnel::pulse::Vitals;

/// Timeouts in a row. One is ordinary loss.
const STUCK_AFTER: u8 = 2;
/// Longer than a round trip between any two regions.
const NEXT_GATEWAY: Duration = Duration::from_millis(400);

/// `struct tcp_info` of `linux/tcp.h`, as far as it went in Linux 5.4.
type Info = [u8; 232];

sockopt_impl!(DeferAccept, SetOnly, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, usize);
sockopt_impl!(TcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, Info);
sockopt_impl!(MaxPacingRate, SetOnly, libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, u32);
sockopt_impl!(MtuDiscovery, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);

/// Accepted sockets inherit these options from their listener.
fn socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    // What waits in the kernel cannot be overtaken by another stream's small frame.
    socket.set_tcp_notsent_lowat(256 << 10)?;
    causeway_cni::prefer_cubic(&socket);
    // The handshake fixes how large a window can ever be announced. The path's own size follows it.
    let _ = setsockopt(&socket, sockopt::RcvBufForce, &tuning::MOST_BUFFER);
    Ok(socket)
}

/// On every address of the node.
pub fn listen(port: u16) -> io::Result<Socket> {
    let listener = causeway_wire::dial::bind_all(port, |domain| {
        let socket = socket(domain)?;
        socket.set_reuse_address(true).map(|()| socket)
    })?;
    // A connection that sends nothing, such as a probe, never wakes the process.
    setsockopt(&listener, DeferAccept, &HANDSHAKE_PATIENCE.as_secs().try_into().unwrap_or(0))?;
    listener.listen(i32::MAX).map(|()| listener)
}

/// It is reset when dropped, so that a probe leaves nothing behind, unless its linger is cleared.
///
/// A tunnel's `caller` keeps to its shard of the gateways, unless those are slow to answer. A probe has none, and
/// takes the first that does.
pub async fn dial(
    node: IpAddr,
    passage: &Passage,
    caller: Option<(&NodeName, &Namespace)>,
) -> io::Result<TcpStream> {
    let Some(names) = &passage.gateway else {
        return connect(SocketAddr::new(node, TUNNEL_PORT), passage).await;
    };
    let resolve = async |name| Address::parse(name, TUNNEL_PORT).ok()?.resolve().await.ok();
    let gateways: BTreeSet<_> =
        join_all(names.split(' ').map(resolve)).await.into_iter().flatten().flatten().collect();
    if gateways.is_empty() {
        return Err(io::Error::other(format!("gateway {names} has no address")));
    }
    let own = shard(caller, &gateways);
    let first = fastrand::choice(&own).copied();
    let attempt = |gateway| {
        let turn = u32::from(Some(gateway) != first) + u32::from(!own.contains(&gateway));
        Box::pin(async move {
            if caller.is_some() && turn > 0 {
                sleep(NEXT_GATEWAY * turn).await;
            }
            connect(*gateway, passage).await
        })
    };
    select_ok(gateways.iter().map(attempt)).await.map(|(socket, _)| socket)
}

async fn connect(address: SocketAddr, passage: &Passage) -> io::Result<TcpStream> {
    let socket = socket(Domain::for_address(address))?;
    socket.set_linger(Some(Duration::ZERO))?;
    if let Some(mtu) = passage.mtu {
        // Set before the handshake, it binds both directions. The kernel goes lower if its route says so.
        socket.set_tcp_mss(tuning::tcp_mss(mtu, address.ip()).into())?;
    }
    TcpSocket::from_std_stream(socket.into()).connect(address).await
}

pub struct Tuner {
    /// When it last looked, and the bytes received, packets and losses that it then saw.
    last: (Instant, u64, u64, u64, u64),
    buffer: usize,
    round_trip: Option<Duration>,
    lacks_bbr: bool,
    fragments: bool,
    governor: Governor,
}

impl Default for Tuner {
    fn default() -> Self {
        Self {
            last: (Instant::now(), 0, 0, 0, 0),
            buffer: 0,
            round_trip: None,
            lacks_bbr: false,
            fragments: false,
            governor: Governor::default(),
        }
    }
}

impl Tuner {
    /// What a stream needs in flight to fill the path. On a short one, nothing out of the ordinary.
    pub fn reach(&self) -> usize {
        if self.round_trip.is_some_and(tuning::is_long) { self.buffer } else { 0 }
    }

    /// Every setting here is a help that can be done without, so none fails the connection.
    pub fn check(&mut self, socket: &impl AsFd) -> Vitals {
        let Ok(info) = getsockopt(socket, TcpInfo) else { return Vitals::default() };
        let word =
            |at: usize| u64::from(u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]));
        let long_word = |at: usize| u64::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
        let (timeouts, unacknowledged, round_trip) =
            (info[2], word(24), Duration::from_micros(word(148).min(word(68))));
        let (received, send_rate, packets, resent, out_of_order) =
            (long_word(128), long_word(160), word(152) + word(156), word(100), word(224));

        if !self.round_trip.replace(round_trip).is_some_and(tuning::is_long) && tuning::is_long(round_trip) {
            self.lacks_bbr = SockRef::from(socket).set_tcp_congestion(b"bbr").is_err();
        }
        let now = Instant::now();
        let last = std::mem::replace(&mut self.last, (now, received, packets, resent, out_of_order));
        let receive_rate = (received - last.1) as f64 / (now - last.0).max(round_trip).as_secs_f64();
        let buffer = tuning::buffer(round_trip, send_rate.max(receive_rate as u64));
        if buffer > self.buffer + self.buffer / 4 {
            self.buffer = buffer;
            // Without the privilege, the kernel's own tuning does better than any size that may be asked for.
            let _ = setsockopt(socket, sockopt::RcvBufForce, &buffer);
            if tuning::is_long(round_trip) {
                let _ = setsockopt(socket, sockopt::SndBufForce, &buffer);
            }
        }
        // Delivered counts packets, those acknowledged out of order included.
        let (delivered, delay) =
            (word(192) * word(16), Duration::from_micros(word(68)).saturating_sub(round_trip));
        if tuning::is_long(round_trip)
            && let Some(ceiling) = self.governor.observe(delivered, delay, round_trip, now)
        {
            let _ = setsockopt(socket, MaxPacingRate, &ceiling.try_into().unwrap_or(u32::MAX));
        }
        // Its segments can no longer be made smaller, but a router may cut them up while its streams leave.
        let stuck = timeouts >= STUCK_AFTER;
        if stuck && !std::mem::replace(&mut self.fragments, true) {
            let _ = setsockopt(socket, MtuDiscovery, &libc::IP_PMTUDISC_DONT);
        }
        // What the far end loses shows only as the packets that wait behind it, taken as a hundred for each.
        let lost = resent.saturating_sub(last.3) + out_of_order.saturating_sub(last.4).div_ceil(100);
        Vitals {
            packets: packets.saturating_sub(last.2),
            lost,
            unsettled: unacknowledged > 0,
            stuck,
            lacks_bbr: self.lacks_bbr,
            ..Vitals::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use causeway_model::carriage::Way;

    use super::*;

    #[tokio::test]
    async fn a_namespace_dials_half_of_the_gateways_and_another_half_from_another_node() {
        let gateways = [(); 6].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let names = gateways.each_ref().map(|gateway| gateway.local_addr().unwrap().to_string()).join(" ");
        let passage = Passage { way: Way::Gateway, gateway: Some(names.into()), mtu: None, epoch: 0 };
        let (shop, mut shards) = ("shop".parse().unwrap(), BTreeSet::new());
        for node in (0..8).map(|number| format!("node-{number}").parse().unwrap()) {
            let mut reached = BTreeSet::new();
            for _ in 0..60 {
                let socket = dial([127, 0, 0, 1].into(), &passage, Some((&node, &shop))).await.unwrap();
                let to = socket.peer_addr().unwrap();
                gateways
                    .iter()
                    .find(|gateway| gateway.local_addr().unwrap() == to)
                    .unwrap()
                    .accept()
                    .unwrap();
                reached.insert(to);
            }
            assert_eq!(reached.len(), 3);
            shards.insert(reached);
        }
        assert!(shards.len() > 1);
    }
}
