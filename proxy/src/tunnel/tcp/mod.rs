//! Tunnels as HTTP/2 over TLS over TCP.

mod link;
mod socket;

use std::io;
use std::sync::Arc;

use causeway_ca::tls::{self, Expect, TlsStream};
use causeway_ca::{Svid, Verified};
use causeway_wire::open::{ALPN, Open};
use h2::client::{Connection, SendRequest};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::Notify;

pub use self::link::Link;
pub use self::socket::{DeferAccept, Tuner, dial, listen};
use super::STREAM_WINDOW;
use super::pulse::Pulse;
use super::queue::Queued;
use super::server::{Answer, Inlet};
use super::stream::Receiver;

/// What h2 keeps for a stream whose answer has not left, in bytes.
const ANSWER_COST: usize = 1 << 10;
const LONGER_THAN_AN_ANSWER: usize = 32;
/// They are counted this many at a time, so an ordinary burst is not counted at all.
const FREE_ANSWERS: usize = 256;

/// Applies the settings that both ends share. h2's client and server builders have no common trait.
macro_rules! configured {
    ($builder:expr) => {
        $builder
            // Credit is the backpressure, so HTTP/2's own windows must never be what runs out.
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(i32::MAX as u32)
            .max_frame_size(crate::buffer::BULK_SIZE as u32)
            .max_header_list_size(16 << 10)
            // Refused calls end in resets, with early data still in flight. They must not cost the tunnel.
            .max_local_error_reset_streams(None)
            .max_concurrent_reset_streams(1024)
            .max_pending_accept_reset_streams(4096)
    };
}

pub(super) type Client = (SendRequest<Queued>, Connection<Link, Queued>, Link);

pub(super) async fn handshake(
    socket: TcpStream,
    name: String,
    own: &Svid,
    expect: Expect,
    pulse: Arc<Pulse>,
) -> io::Result<(Client, Verified)> {
    SockRef::from(&socket).set_linger(None)?;
    let (stream, server) = tls::connect(socket, name, ALPN, Some(own), expect).await?;
    let (socket, tls) = take_apart(stream);
    let link = Link::new(socket, tls, pulse);
    let (requests, connection) = link
        .drive(configured!(h2::client::Builder::new()).enable_push(false).handshake(link.clone()))
        .await?;
    Ok(((requests, connection, link), server))
}

pub(super) fn take_apart(stream: TlsStream<TcpStream>) -> (TcpStream, rustls::Connection) {
    match stream {
        TlsStream::Client(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
        TlsStream::Server(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
    }
}

/// `wind_down` asks the source to move its streams to another tunnel.
pub(super) async fn accept_streams(link: &Link, inlet: &Inlet, wind_down: &Notify) -> io::Result<()> {
    let streams = async {
        let (mut connection, mut unanswered) =
            (configured!(h2::server::Builder::new()).handshake(link.clone()).await?, 0_usize);
        loop {
            let accepted = tokio::select! {
                biased;
                accepted = connection.accept() => accepted.transpose()?,
                () = wind_down.notified() => {
                    connection.graceful_shutdown();
                    continue;
                }
            };
            let Some((request, respond)) = accepted else { return Ok(Ok(())) };
            // An answer, even a refusal, stays in memory until the peer reads it.
            unanswered = unanswered.saturating_sub(link.take_progress() / LONGER_THAN_AN_ANSWER) + 1;
            if let Err(error) = inlet.hold(unanswered / FREE_ANSWERS * FREE_ANSWERS * ANSWER_COST) {
                return Ok(Err(error));
            }
            inlet.offer(
                Open::from_request(&request),
                Receiver::new(request.into_body().into(), inlet.pulse.strand()),
                Answer::Http(respond),
            );
        }
    };
    link.drive(streams).await?
}

pub(super) fn io_error(error: h2::Error) -> io::Error {
    match error.get_io() {
        Some(inner) => io::Error::new(inner.kind(), error),
        None => io::Error::other(error),
    }
}
