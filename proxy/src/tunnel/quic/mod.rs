//! Tunnels as QUIC connections. A stream starts with the same request and status that HTTP/2 would carry.

mod congestion;
mod endpoint;
mod port;
mod reader;
mod writer;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_ca::tls::{self, Expect};
use causeway_ca::{Svid, Verified};
use causeway_model::{Refusal, tuning, upkeep};
use causeway_wire::TUNNEL_PORT;
use causeway_wire::open::{self, Open, QUIC_ALPN};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    ClientConfig, Connection, ConnectionError, ConnectionStats, Endpoint, Incoming, RecvStream, ServerConfig,
};
use socket2::Socket;
use tokio::sync::Notify;
use tokio::time::timeout;

pub use self::endpoint::{Dialers, knock};
pub use self::port::{Ids, SharedPort};
pub(super) use self::reader::Reader;
pub(super) use self::writer::Writer;
use super::HANDSHAKE_PATIENCE;
use super::pulse::{Pulse, Vitals};
use super::server::{Answer, Inlet};
use super::stream::Receiver;
use crate::fair;
use crate::node::Node;

/// Both grow with use. They are small at first because a peer can fill them with what nobody can read yet.
const LEAST_STREAMS: u32 = 1024;
const LEAST_WINDOW: u32 = 1 << 20;
/// The bytes in a length or a status.
const NUMBER: usize = 2;
/// How much a window may grow from one check to the next.
const GROWTH: usize = 8;

pub(super) async fn connect(
    dialers: &Dialers,
    to: IpAddr,
    mtu: Option<u16>,
    name: &str,
    own: &Svid,
    expect: Expect,
) -> io::Result<(Connection, Verified)> {
    let crypto = QuicClientConfig::try_from(tls::client_config(QUIC_ALPN, Some(own), &expect)?)
        .map_err(io::Error::other)?;
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(endpoint::transport(to, mtu, true)?);
    let endpoint = dialers.get(to, mtu.unwrap_or(tuning::USUAL_MTU))?;
    let port = endpoint.local_addr()?.port();
    config.initial_dst_cid_provider(Arc::new(move || port::first_id(port)));
    let connecting =
        endpoint.connect_with(config, SocketAddr::new(to, TUNNEL_PORT), name).map_err(io::Error::other)?;
    expect.conclude(connecting.await.map_err(io::Error::other))
}

pub fn listen(node: &Node, socket: Socket, ids: Ids, secret: &[u8]) -> io::Result<Endpoint> {
    // Each connection is accepted with settings of its own.
    let refusing = server_config(|_| None, &Expect::new(&node.trust.roots(), |_| false))?;
    endpoint::serve(socket, ids, secret, refusing)
}

/// `choose` is given the server name that the caller asks for.
pub(super) async fn accept(
    incoming: Incoming,
    choose: impl Fn(&str) -> Option<Svid> + Send + Sync + 'static,
    expect: Expect,
) -> io::Result<(Connection, Verified)> {
    let mut config = server_config(choose, &expect)?;
    config.transport_config(endpoint::transport(incoming.remote_address().ip().to_canonical(), None, false)?);
    expect.conclude(async { incoming.accept_with(Arc::new(config))?.await }.await.map_err(io::Error::other))
}

fn server_config(
    choose: impl Fn(&str) -> Option<Svid> + Send + Sync + 'static,
    expect: &Expect,
) -> io::Result<ServerConfig> {
    let crypto = QuicServerConfig::try_from(tls::server_config(QUIC_ALPN, choose, expect)?)
        .map_err(io::Error::other)?;
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    config
        .migration(false)
        .max_incoming(1024)
        .incoming_buffer_size(16 << 10)
        .incoming_buffer_size_total(8 << 20);
    Ok(config)
}

/// `wind_down` asks the source to move its streams, by opening a stream that carries nothing.
pub(super) async fn accept_streams(
    connection: &Connection,
    inlet: &Rc<Inlet>,
    wind_down: &Notify,
) -> io::Result<()> {
    let mut most = LEAST_STREAMS;
    loop {
        let accepted = tokio::select! {
            biased;
            accepted = connection.accept_bi() => accepted,
            () = wind_down.notified() => {
                drop(timeout(HANDSHAKE_PATIENCE, connection.open_uni()).await);
                continue;
            }
        };
        let (send, mut receive) = match accepted {
            Ok(stream) => stream,
            Err(error) => return ended(error),
        };
        inlet.pulse.hear();
        // Only streams that have been let in earn room for more.
        if inlet.pulse.streams() > most as usize / 2 {
            most = most.saturating_mul(2);
            connection.set_max_concurrent_bi_streams(most.into());
        }
        let inlet = inlet.clone();
        fair::spawn(async move {
            let text =
                timeout(upkeep::DEAD_AFTER, read_open(&mut receive)).await.ok().flatten().unwrap_or_default();
            let receiver =
                Receiver::new(Reader::new(receive, NUMBER + text.len()).into(), inlet.pulse.strand());
            inlet.offer(Open::from_text(&text), receiver, Answer::Quic(send));
        });
    }
}

async fn read_open(stream: &mut RecvStream) -> Option<Vec<u8>> {
    let mut text = vec![0; usize::from(read_number(stream).await.ok()?).min(open::LONGEST)];
    stream.read_exact(&mut text).await.ok().map(|()| text)
}

pub(super) async fn read_answer(mut stream: RecvStream) -> io::Result<Result<Reader, Refusal>> {
    Ok(open::from_status(read_number(&mut stream).await?).map(|()| Reader::new(stream, NUMBER)))
}

async fn read_number(stream: &mut RecvStream) -> io::Result<u16> {
    let mut bytes = [0; NUMBER];
    stream.read_exact(&mut bytes).await.map_err(io::Error::other)?;
    Ok(u16::from_be_bytes(bytes))
}

pub(super) fn ended(error: ConnectionError) -> io::Result<()> {
    match error {
        ConnectionError::ApplicationClosed(close) if close.error_code.into_inner() == 0 => Ok(()),
        error @ ConnectionError::Reset => Err(io::Error::new(ErrorKind::UnexpectedEof, error)),
        error => Err(io::Error::other(error)),
    }
}

/// Closes the connection when dropped, as dropping a TCP socket would.
pub(super) struct Tuner {
    pub connection: Connection,
    last: (Instant, ConnectionStats),
    /// For sending, and for receiving.
    windows: [usize; 2],
    knocked: Instant,
}

impl Tuner {
    pub fn new(connection: Connection) -> Self {
        let now = Instant::now();
        Self {
            last: (now, connection.stats()),
            windows: [LEAST_WINDOW as usize; 2],
            knocked: now,
            connection,
        }
    }

    pub async fn check(&mut self, pulse: &Pulse) -> io::Result<Vitals> {
        let (now, stats) = (Instant::now(), self.connection.stats());
        let ((then, last), round_trip) =
            (std::mem::replace(&mut self.last, (now, stats)), stats.path.min_rtt);
        pulse.note(
            stats.udp_rx.datagrams > last.udp_rx.datagrams,
            stats.udp_tx.datagrams > last.udp_tx.datagrams,
        );
        pulse.set_reach(if tuning::is_long(round_trip) { tuning::buffer(round_trip, 0) } else { 0 });
        for (window, bytes) in self
            .windows
            .iter_mut()
            .zip([stats.udp_tx.bytes - last.udp_tx.bytes, stats.udp_rx.bytes - last.udp_rx.bytes])
        {
            let rate = (bytes as f64 / (now - then).max(upkeep::BUSY_TICK).as_secs_f64()) as u64;
            let wanted = GROWTH * tuning::in_flight(stats.path.rtt.max(Duration::from_millis(2)), rate);
            *window =
                wanted.max(*window / 8 * 7).clamp(LEAST_WINDOW as usize, tuning::buffer(round_trip, rate));
        }
        self.connection.set_send_window(self.windows[0] as u64);
        self.connection.set_receive_window((self.windows[1] as u32).into());

        // A process that dies sends no reset over UDP, but its host will say that the port is closed.
        if upkeep::is_overdue(pulse.heard(), pulse.spoke(), now, upkeep::PING_AFTER)
            && now >= self.knocked + Duration::from_secs(1)
        {
            self.knocked = now;
            let to = self.connection.remote_address();
            let answer = timeout(
                HANDSHAKE_PATIENCE.min(2 * round_trip + upkeep::BUSY_TICK),
                knock((to.ip().to_canonical(), to.port()).into()),
            )
            .await;
            if matches!(answer, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused) {
                return Err(io::Error::other("the proxy at the other end is gone"));
            }
        }
        Ok(Vitals {
            packets: stats.path.sent_packets - last.path.sent_packets,
            lost: stats.path.lost_packets - last.path.lost_packets,
            shrunk: stats.path.black_holes_detected > last.path.black_holes_detected,
            unsettled: self.windows.iter().any(|window| *window > LEAST_WINDOW as usize),
            memory: self.windows.iter().map(|window| window - LEAST_WINDOW as usize).sum(),
            ..Vitals::default()
        })
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        self.connection.close(0_u32.into(), b"");
    }
}
