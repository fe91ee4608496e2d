//! The proxy's sockets inside a pod, and the pod's own.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::context;
use crate::rules::PORT;

pub(crate) fn tcp(like: IpAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address((like, 0).into()), Type::STREAM.nonblocking(), None)
}

/// Sets what every socket that faces an application needs. Accepted sockets inherit it from their listener.
pub(crate) fn face_application(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Until an orderly close clears this, any end is a reset: a crash too.
    socket.set_linger(Some(Duration::ZERO))?;
    // Every two hours by default, which keeps an idle connection in conntrack.
    socket.set_keepalive(true)?;
    prefer_cubic(socket);
    Ok(())
}

/// For the hop within a pod, before the handshake. Left to itself the kernel queues megabytes behind each stalled
/// stream, outside the proxy's budget, and once TCP's memory runs out every connection on the node stalls.
pub(crate) fn limit_unread(socket: &Socket) -> io::Result<()> {
    set_receive_room(socket, 512 << 10)
}

/// The kernel doubles it. Without the privilege, it is cut to what the host allows.
pub(crate) fn set_receive_room(socket: &Socket, room: usize) -> io::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &room).or_else(|_| socket.set_recv_buffer_size(room))
}

/// Where the host's default is BBR, its pacing costs a short hop a third of its speed.
pub fn prefer_cubic(socket: &Socket) {
    // A kernel without Cubic keeps its default, which is only slower.
    let _ = socket.set_tcp_congestion(b"cubic");
}

pub(crate) fn port(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().map_or(0, |address| address.port()))
}

/// Lets it use addresses that are not the pod's own.
pub(crate) fn make_transparent(socket: &Socket, like: IpAddr) -> io::Result<()> {
    if like.is_ipv4() { socket.set_ip_transparent_v4(true) } else { socket.set_ip_transparent_v6(true) }
}

pub(crate) fn listen(loopback: IpAddr) -> io::Result<Socket> {
    let socket = tcp(loopback)?;
    face_application(&socket)?;
    socket.set_reuse_address(true)?;
    // The rules look for a transparent listener to tell whether the proxy is there.
    make_transparent(&socket, loopback)?;
    // A pod that is enrolled while running may have the usual port already.
    let bind = |port| socket.bind(&SocketAddr::new(loopback, port).into());
    bind(PORT).or_else(|_| bind(0)).map_err(context("cannot listen in the pod"))?;
    socket.listen(i32::MAX).map(|()| socket)
}

/// The local port and remote address of each connection in the calling thread's namespace.
pub(crate) fn connections(own_listeners: usize) -> io::Result<Vec<(u16, SocketAddr)>> {
    let connected = |entry: &Entry| entry.state != SYN_SENT && entry.state != LISTEN;
    Ok(table(own_listeners)?
        .into_iter()
        .filter(connected)
        .filter_map(|entry| Some((entry.port, entry.remote?)))
        .collect())
}

/// The listening ports that have accepted a connection which is still open.
pub(crate) fn ports_with_callers(own_listeners: usize) -> io::Result<BTreeSet<u16>> {
    let table = table(own_listeners)?;
    let ports = |listening| -> BTreeSet<_> {
        table.iter().filter(|entry| (entry.state == LISTEN) == listening).map(|entry| entry.port).collect()
    };
    Ok(&ports(true) & &ports(false))
}

const SYN_SENT: u8 = 2;
const LISTEN: u8 = 10;

struct Entry {
    port: u16,
    remote: Option<SocketAddr>,
    state: u8,
}

/// Reading it walks the whole node's sockets, which takes tens of milliseconds. A new pod is spared that.
fn table(own_listeners: usize) -> io::Result<Vec<Entry>> {
    // Java and others use IPv6 sockets for IPv4. That file is missing where IPv6 is switched off.
    let both_families = |name| {
        let read = |suffix| std::fs::read_to_string(format!("/proc/thread-self/net/{name}{suffix}"));
        io::Result::Ok(read("")? + &read("6").unwrap_or_default())
    };
    if count(&both_families("sockstat")?) == own_listeners {
        return Ok(Vec::new());
    }
    Ok(both_families("tcp")?.lines().filter_map(entry).collect())
}

/// The TCP sockets that are listening, connected or in TIME-WAIT.
fn count(sockstat: &str) -> usize {
    let words: Vec<_> =
        sockstat.lines().filter(|line| line.starts_with("TCP")).flat_map(str::split_whitespace).collect();
    words
        .windows(2)
        .filter(|pair| ["inuse", "tw"].contains(&pair[0]))
        .filter_map(|pair| pair[1].parse::<usize>().ok())
        .sum()
}

fn entry(line: &str) -> Option<Entry> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote, state) =
        (fields.next()?.split_once(':')?, fields.next()?.split_once(':')?, fields.next()?);
    // Each 32 bits are written as a number in the machine's own byte order.
    let words = (0..remote.0.len() / 8)
        .map(|at| Some(u32::from_str_radix(remote.0.get(at * 8..at * 8 + 8)?, 16).ok()?.to_ne_bytes()));
    let bytes = words.collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 16]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from))
        .ok()?;
    let port = |hex| u16::from_str_radix(hex, 16).ok();
    let remote = (!ip.is_unspecified()).then_some(SocketAddr::new(ip.to_canonical(), port(remote.1)?));
    Some(Entry { port: port(local.1)?, remote, state: u8::from_str_radix(state, 16).ok()? })
}
