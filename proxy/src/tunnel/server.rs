//! The destination's end of a tunnel.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use causeway_ca::tls::{Expect, Hello};
use causeway_ca::{SpiffeId, Svid, Verified};
use causeway_model::upkeep::{Lifetime, PING_AFTER, Upkeep};
use causeway_model::{Identity, Party, Reason, Refusal};
use causeway_wire::frame::Encoded;
use causeway_wire::gate::Turn;
use causeway_wire::open::{self, ALPN, Open};
use causeway_wire::probe::{self, Probe};
use causeway_wire::sni::{Digest, NotATunnel, TunnelName};
use h2::server::SendResponse;
use socket2::Socket;
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::pedigree::Pedigree;
use super::pulse::{Pulse, Vitals};
use super::queue::Queued;
use super::quic::{self, Writer};
use super::stream::Sink;
use super::tcp::{self, Link};
use super::{Receiver, Sender};
use crate::denials::{self, Action, Attempt};
use crate::node::Node;
use crate::quota::{Account, Purpose, Share};
use crate::worker::Worker;

/// A caller that has proved nothing yet.
pub enum Knock {
    Tcp(Socket),
    Quic(Box<quinn::Incoming>),
}

/// Who a tunnel is between.
pub struct Ends {
    /// The caller, and the identity on this node that it called.
    pub pair: (Party, Identity),
    pub caller_id: SpiffeId,
}

/// A stream that the source has opened.
pub struct Offer {
    pub open: Open,
    pub share: Share,
    pub receiver: Receiver,
    pub answer: Answer,
}

pub enum Answer {
    Http(SendResponse<Queued>),
    Quic(quinn::SendStream),
}

type OnStream = Box<dyn Fn(Rc<Ends>, Box<Offer>)>;

/// Where a tunnel's streams come in, whatever its transport.
pub(super) struct Inlet {
    node: &'static Node,
    ends: Rc<Ends>,
    lifetime: Lifetime,
    pedigree: Pedigree,
    /// Its address, if that may be a gateway's.
    gateway: Option<IpAddr>,
    pub pulse: Arc<Pulse>,
    share: RefCell<Share>,
    on_stream: OnStream,
}

/// A tunnel whose handshake is over.
pub struct Accepted {
    connection: Connection,
    from: IpAddr,
    pub caller: Party,
    peer: Verified,
    called: (Identity, Svid),
}

enum Connection {
    /// It belongs to no worker yet.
    Http(std::net::TcpStream, Box<rustls::Connection>),
    Quic(quinn::Connection),
}

/// The identity that the caller asked for, once it has.
type Called = Arc<OnceLock<io::Result<(Identity, Svid)>>>;

/// `None` if it was only a probe, or a gateway's notice.
pub async fn accept(
    node: &'static Node,
    from: IpAddr,
    knock: Knock,
    turn: Turn,
) -> io::Result<Option<Accepted>> {
    let called = Called::default();
    let handshake = turn.run(handshake(node, knock, &called)).await;
    let handshake = handshake.inspect_err(|_| node.metrics.limit_reached("Handshakes"))?;
    let ((connection, peer), called) = match (handshake, called.get()) {
        (_, Some(Err(error))) => return Err(io::Error::other(error.to_string())),
        (Ok(Some(accepted)), Some(Ok(called))) => (accepted, called.clone()),
        (other, _) => return other.map(|_| None),
    };
    let caller = super::holder(&peer).ok_or(io::ErrorKind::PermissionDenied)?;
    Ok(Some(Accepted { connection, from, caller, peer, called }))
}

impl Accepted {
    /// QUIC stays with the worker whose socket its datagrams come to.
    pub fn can_move(&self) -> bool {
        matches!(self.connection, Connection::Http(..))
    }
}

/// Runs until the tunnel closes.
pub async fn serve(worker: &'static Worker, accepted: Accepted, on_stream: OnStream) -> io::Result<()> {
    let (node, pulse) = (worker.node, Pulse::new(None));
    let Accepted { connection, from, caller, peer, called: (callee, own) } = accepted;
    worker.lanes.enter(&caller.identity.namespace);
    let share = node.quotas.for_peer(&caller).share(Purpose::Tunnel);
    let share =
        RefCell::new(share.ok_or_else(|| at_limit(node, &caller, "StreamsPerPeer", "has too many tunnels"))?);
    let (pedigree, gateway) =
        (Pedigree::new(&callee, &own, &peer), (caller.cluster != node.config.access.cluster).then_some(from));
    let (lifetime, ends) =
        (super::lifetime(&own, &peer), Rc::new(Ends { pair: (caller, callee), caller_id: peer.id }));
    let inlet = Rc::new(Inlet { node, ends, lifetime, pedigree, gateway, pulse, share, on_stream });
    let wind_down = Notify::new();
    match connection {
        Connection::Http(socket, tls) => {
            let link = Link::new(TcpStream::from_std(socket)?, *tls, inlet.pulse.clone());
            tokio::select! {
                biased;
                result = tcp::accept_streams(&link, &inlet, &wind_down) => result,
                result = inlet.keep_up(async || Ok(link.check()), &wind_down) => result.inspect_err(|_| link.abort()),
            }
        }
        Connection::Quic(connection) => {
            let mut tuner = quic::Tuner::new(connection.clone());
            let check = async || {
                tuner.check(&inlet.pulse).await.and_then(|vitals| inlet.hold(vitals.memory).map(|()| vitals))
            };
            tokio::select! {
                biased;
                result = quic::accept_streams(&connection, &inlet, &wind_down) => result,
                result = inlet.keep_up(check, &wind_down) => result,
            }
        }
    }
}

async fn handshake(
    node: &'static Node,
    knock: Knock,
    called: &Called,
) -> io::Result<Option<(Connection, Verified)>> {
    let (expect, chosen) = (expect(node, called.clone()), called.clone());
    let choose = move |name: &str| Some(chosen.get_or_init(|| look_up(node, name)).as_ref().ok()?.1.clone());
    let socket = match knock {
        Knock::Tcp(socket) => TcpStream::from_std(socket.into())?,
        Knock::Quic(incoming) => {
            return quic::accept(*incoming, choose, expect)
                .await
                .map(|(connection, peer)| Some((Connection::Quic(connection), peer)));
        }
    };
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first == [probe::LEAVE] {
        node.departures.announce(socket.peer_addr()?.ip().to_canonical());
        return Ok(None);
    }
    if first == [probe::MAGIC] {
        // The prober resets it when it has seen enough.
        let _ = Probe::answer(socket, &node.config.access.cluster, &node.config.node).await;
        return Ok(None);
    }
    let hello = Hello::read(socket).await?;
    let own = choose(&hello.server_name().unwrap_or_default()).ok_or(io::ErrorKind::NotFound)?;
    let (stream, peer) = hello.accept(ALPN, &own, expect).await?;
    let (socket, tls) = tcp::take_apart(stream);
    Ok(Some((Connection::Http(socket.into_std()?, tls.into()), peer)))
}

fn look_up(node: &Node, server_name: &str) -> io::Result<(Identity, Svid)> {
    let name: TunnelName = server_name.parse().map_err(|error: NotATunnel| io::Error::other(error))?;
    let own =
        node.svids.load().get(&name.identity).cloned().filter(|_| name.node == Digest::of(&node.config.node));
    own.ok_or_else(|| io::Error::other("it asked for an identity that this node does not hold"))
}

fn expect(node: &'static Node, called: Called) -> Expect {
    super::expect(node, move |trust_domain, caller| {
        let Some(Ok((callee, own))) = called.get() else { return false };
        let trusted = node.mesh.load().trusts(&caller.cluster);
        if !trusted {
            denials::report(node, Attempt::tunnel(caller, callee), &Reason::NotAPeer.into(), Action::Denied);
        }
        trusted && trust_domain == own.holder.id.trust_domain()
    })
}

fn at_limit(node: &Node, caller: &Party, limit: &'static str, what: &str) -> io::Error {
    node.metrics.limit_reached(limit);
    io::Error::other(format!("node {} of {} {what}", caller.node, caller.cluster))
}

impl Inlet {
    /// `open` is `None` if the request made no sense.
    pub fn offer(&self, open: Option<Open>, receiver: Receiver, answer: Answer) {
        let (own, purpose) = (
            self.share.borrow(),
            if matches!(open, Some(Open::Resume(_))) { Purpose::Move } else { Purpose::Connection },
        );
        match (open, own.account().share(purpose)) {
            (Some(open), Some(share)) => {
                (self.on_stream)(self.ends.clone(), Box::new(Offer { open, share, receiver, answer }))
            }
            (None, _) => answer.refuse(Refusal::Denied, own.account()),
            (_, None) => {
                self.node.metrics.limit_reached("StreamsPerPeer");
                answer.refuse(Refusal::Full, own.account());
            }
        }
    }

    /// Records what the transport itself keeps in memory for the peer.
    pub fn hold(&self, bytes: usize) -> io::Result<()> {
        match self.share.borrow_mut().set_unread(bytes) {
            true => Ok(()),
            false => Err(at_limit(
                self.node,
                &self.ends.pair.0,
                "Memory",
                "makes the tunnel hold too much, as by reading no answers",
            )),
        }
    }

    /// Pinging and moving streams are the source's business. `wind_down` asks it for the latter.
    async fn keep_up(
        &self,
        mut check: impl AsyncFnMut() -> io::Result<Vitals>,
        wind_down: &Notify,
    ) -> io::Result<()> {
        let (node, born, mut asked) = (self.node, Instant::now(), false);
        let (mut trust, mut role) = (node.trust.changed.subscribe(), node.succession.role.subscribe());
        let _in_use = self.pedigree.use_roots(node);
        while node.mesh.load().trusts(&self.ends.pair.0.cluster) {
            let (is_stale, vitals, now) = (self.pedigree.check(node)?, check().await?, Instant::now());
            let departing = node.succession.successor().is_some()
                || self.gateway.is_some_and(|ip| node.departures.concerns(ip, born));
            if (is_stale || departing || vitals.stuck) && !std::mem::replace(&mut asked, true) {
                wind_down.notify_one();
            }
            let check_at =
                match self.lifetime.upkeep(now, self.pulse.heard(), self.pulse.spoke(), now, PING_AFTER) {
                    Upkeep::Close(reason) => return Err(io::Error::other(reason)),
                    Upkeep::Keep { check_at, .. } => check_at,
                };
            tokio::select! {
                () = self.pulse.next_check(vitals.unsettled, check_at) => {}
                _ = trust.changed() => {}
                _ = role.changed() => {}
            }
        }
        Err(io::Error::other("its cluster is no longer a peer"))
    }
}

impl Answer {
    /// `None` if the source has given up meanwhile.
    pub fn accept(self, account: &Arc<Account>) -> Option<Sender> {
        self.give(Ok(()), account)
    }

    pub fn refuse(self, refusal: Refusal, account: &Arc<Account>) {
        self.give(Err(refusal), account);
    }

    fn give(self, answer: Result<(), Refusal>, account: &Arc<Account>) -> Option<Sender> {
        let response = open::to_response(answer);
        match self {
            Self::Http(mut respond) => {
                Some(Sender::new(Sink::Http(respond.send_response(response, answer.is_err()).ok()?), account))
            }
            Self::Quic(stream) => {
                let mut sender = Sender::new(Sink::Quic(Writer::Direct(stream)), account);
                sender.write(Encoded::raw(response.status().as_u16().to_be_bytes().to_vec().into()), false);
                Some(sender)
            }
        }
    }
}
