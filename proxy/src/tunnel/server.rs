//! The destination's end of a tunnel.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use causeway_ca::SpiffeId;
use causeway_ca::tls::Hello;
use causeway_model::upkeep::{Lifetime, Upkeep};
use causeway_model::{Identity, Party, Refusal};
use causeway_wire::frame::Encoded;
use causeway_wire::open::{self, ALPN, Open};
use causeway_wire::sni::{Digest, NotATunnel, TunnelName};
use h2::RecvStream;
use h2::server::SendResponse;
use socket2::Socket;
use tokio::net::TcpStream;
use tokio::sync::SemaphorePermit;
use tokio::time::{sleep_until, timeout};

use super::link::Link;
use super::{HANDSHAKE_PATIENCE, Pipe, Receiver, Sender, configured};
use crate::node::Node;

/// Who a tunnel is between.
pub struct Ends {
    /// The caller, and the identity on this node that it called.
    pub pair: (Party, Identity),
    pub caller_id: SpiffeId,
}

/// A stream that the source has opened.
pub struct Offer {
    open: Option<Open>,
    body: RecvStream,
    respond: SendResponse<Encoded>,
}

pub fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = super::socket(address)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

/// Runs until the tunnel closes. `turn` is given up when the handshake is over.
pub async fn serve(
    node: &'static Node,
    socket: Socket,
    turn: SemaphorePermit<'_>,
    on_stream: impl Fn(Rc<Ends>, Box<Offer>),
) -> io::Result<()> {
    let (link, ends, lifetime) = timeout(HANDSHAKE_PATIENCE, Box::pin(handshake(node, socket))).await??;
    drop(turn);
    let ends = Rc::new(ends);
    let streams = async {
        let mut connection = configured!(h2::server::Builder::new()).handshake(link.clone()).await?;
        while let Some((request, respond)) = connection.accept().await.transpose()? {
            on_stream(
                ends.clone(),
                Box::new(Offer { open: Open::from_request(&request), body: request.into_body(), respond }),
            );
        }
        Ok(())
    };
    // Pinging and retiring are the source's business.
    let upkeep = async {
        loop {
            match lifetime.upkeep(Instant::now(), link.heard(), link.spoke(), Instant::now()) {
                Upkeep::Close(reason) => return Err(io::Error::other(reason)),
                Upkeep::Keep { check_at, .. } => sleep_until(check_at.into()).await,
            }
        }
    };
    tokio::select! {
        biased;
        result = link.drive(streams) => result,
        result = upkeep => result,
    }
}

async fn handshake(node: &'static Node, socket: Socket) -> io::Result<(Link, Ends, Lifetime)> {
    let hello = Hello::read(TcpStream::from_std(socket.into())?).await?;
    let name = hello
        .server_name()
        .ok_or(NotATunnel)
        .and_then(|name| name.parse::<TunnelName>())
        .map_err(io::Error::other)?;
    let own =
        node.svids.load().get(&name.identity).cloned().filter(|_| name.node == Digest::of(&node.config.node));
    let (callee, own) =
        own.ok_or_else(|| io::Error::other("it asked for an identity that this node does not hold"))?;
    let expect = super::expect(node, &own, |caller| node.mesh.load().trusts(&caller.cluster));
    let (stream, peer) = hello.accept(ALPN, &own, expect).await?;
    let caller = super::holder(&peer).ok_or(io::ErrorKind::PermissionDenied)?;
    let lifetime = super::lifetime(&own, &peer);
    Ok((Link::new(stream), Ends { pair: (caller, callee), caller_id: peer.id }, lifetime))
}

impl Offer {
    /// `None` if the request makes no sense.
    pub fn open(&mut self) -> Option<Open> {
        self.open.take()
    }

    /// `None` if the source has given up meanwhile.
    pub fn accept(mut self) -> Option<Pipe> {
        let stream = self.respond.send_response(open::to_response(Ok(())), false).ok()?;
        Some(Pipe { sender: Sender::new(stream), receiver: Receiver::new(self.body) })
    }

    pub fn refuse(mut self, refusal: Refusal) {
        let _ = self.respond.send_response(open::to_response(Err(refusal)), true);
    }
}
