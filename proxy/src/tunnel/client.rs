//! The source's end of a tunnel.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use causeway_ca::SpiffeId;
use causeway_model::carriage::{Handshake, Way};
use causeway_model::upkeep::{self, Lifetime};
use causeway_model::{Identity, Party, Refusal};
use causeway_wire::frame::Encoded;
use causeway_wire::open::{self, Open};
use causeway_wire::sni::{Digest, TunnelName};
use h2::client::SendRequest;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::driver::Driver;
use super::pedigree::Pedigree;
use super::pulse::Pulse;
use super::queue::Queued;
use super::quic::{self, Writer};
use super::stream::{Opening, Sink};
use super::{HANDSHAKE_PATIENCE, Pipe, Receiver, Sender, tcp};
use crate::paths::{Passage, Path};
use crate::quota::Account;
use crate::worker::Worker;

/// Allows for one lost SYN.
const CONNECT_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub caller: Identity,
    /// Exactly what the far end's certificate must say.
    pub callee: Party,
    pub address: IpAddr,
}

pub struct Tunnel {
    pub key: Key,
    server_id: SpiffeId,
    pub(super) path: Arc<Path>,
    pub(super) passage: Passage,
    pub(super) pulse: Arc<Pulse>,
    pub(super) lifetime: Lifetime,
    /// Gone once the tunnel is retired. It then closes after its last stream.
    opener: RefCell<Option<Opener>>,
    pub(super) leaving: Cell<Leaving>,
    /// Its streams are to go to the next proxy.
    superseded: Cell<bool>,
    /// Over QUIC, where no GOAWAY says so.
    pub(super) sent_away: Cell<bool>,
    pub(super) pedigree: Pedigree,
    retirement: Notify,
    pub(super) used: Cell<Instant>,
    pub(super) ping_after: Cell<Duration>,
    /// When the oldest open that may be unanswered was sent.
    asked: Cell<Option<Instant>>,
    /// Since the last check.
    pub(super) opens: Cell<usize>,
    /// Each bulk flow holds a reference.
    pub(super) bulk: Rc<()>,
}

enum Opener {
    Http(SendRequest<Queued>),
    Quic(quinn::Connection),
}

/// Which streams are to move to another tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Leaving {
    None,
    /// Bulk flows keep the connection, with the congestion window that they have earned.
    AllButBulk,
    All,
}

/// Opens a stream for another to move to.
pub async fn open_for_move(
    worker: &'static Worker,
    key: Key,
    account: &Arc<Account>,
    ticket: u32,
) -> Option<(Rc<Tunnel>, Pipe)> {
    let tunnel = worker.pool.get(worker, key).await.ok()?;
    let Opening { sender, answer } = tunnel.open(&Open::Resume(ticket), account).await.ok()?;
    let receiver = timeout(HANDSHAKE_PATIENCE, answer).await.ok()?.ok()?.ok()?;
    Some((tunnel, Pipe { sender, receiver }))
}

impl Tunnel {
    /// It starts again whenever the way that it was trying turns out to be blocked.
    pub(super) async fn connect(worker: &Worker, key: &Key) -> io::Result<(Self, Driver)> {
        let path = worker.node.paths.with(
            worker.node,
            (&key.callee.cluster, &key.callee.node, key.address),
            Arc::clone,
        );
        loop {
            let passage = path.passage().borrow().clone();
            tokio::select! {
                () = path.outlasts(passage.epoch) => {}
                connected = Box::pin(Self::connect_by(worker, key, &path, passage.clone())) => return connected,
            }
        }
    }

    async fn connect_by(
        worker: &Worker,
        key: &Key,
        path: &Arc<Path>,
        passage: Passage,
    ) -> io::Result<(Self, Driver)> {
        let (node, way) = (worker.node, passage.way);
        let own = node.svids.load().get(&Digest::of(&key.caller)).map(|(_, svid)| svid.clone());
        let own = own.ok_or_else(|| io::Error::other(format!("{} has no certificate yet", key.caller)))?;
        let (name, callee) =
            (TunnelName::new(&key.callee.identity, &key.callee.node).to_string(), key.callee.clone());
        let (trust_domain, pulse) =
            (own.holder.id.trust_domain().clone(), Pulse::new(Some((path.clone(), way))));
        let expect = super::expect(node, move |domain, server| *domain == trust_domain && *server == callee);

        path.asked(way);
        let socket = match way {
            Way::Quic => None,
            _ => Some(
                timeout(
                    CONNECT_PATIENCE,
                    tcp::dial(key.address, &passage, Some((&node.config.node, &key.caller.namespace))),
                )
                .await?
                .inspect_err(|error| {
                    if error.kind() == io::ErrorKind::ConnectionRefused {
                        path.refused(node, way);
                    }
                })?,
            ),
        };
        let handshake = async {
            let _turn = node.handshakes_out.acquire().await;
            io::Result::Ok(match socket {
                Some(socket) => {
                    let ((requests, connection, link), server) =
                        tcp::handshake(socket, name, &own, expect, pulse.clone()).await?;
                    (Opener::Http(requests), Driver::Http(Box::new(connection), link), server)
                }
                None => {
                    let (connection, server) =
                        quic::connect(&worker.dialers, key.address, passage.mtu, &name, &own, expect).await?;
                    (
                        Opener::Quic(connection.clone()),
                        Driver::Quic(Box::new(quic::Tuner::new(connection))),
                        server,
                    )
                }
            })
        };
        let ended = timeout(HANDSHAKE_PATIENCE, handshake).await;
        let outcome = match &ended {
            Ok(Ok(_)) => Handshake::Completed,
            Ok(Err(_)) => Handshake::Rejected,
            Err(_) => Handshake::TimedOut,
        };
        path.tell(|carriage| carriage.handshake_ended(way, outcome, Instant::now()));
        let (opener, driver, server) = ended??;
        pulse.hear();
        let tunnel = Self {
            key: key.clone(),
            lifetime: super::lifetime(&own, &server),
            pedigree: Pedigree::new(&key.caller, &own, &server),
            superseded: Cell::new(false),
            sent_away: Cell::new(false),
            server_id: server.id,
            path: path.clone(),
            passage,
            pulse,
            opener: RefCell::new(Some(opener)),
            leaving: Cell::new(Leaving::None),
            retirement: Notify::new(),
            used: Cell::new(Instant::now()),
            ping_after: Cell::new(upkeep::PING_AFTER),
            asked: Cell::new(None),
            opens: Cell::new(0),
            bulk: Rc::default(),
        };
        Ok((tunnel, driver))
    }

    pub fn server_id(&self) -> &SpiffeId {
        &self.server_id
    }

    pub fn heard(&self) -> Instant {
        self.pulse.heard()
    }

    /// It has answered its pings, however far apart they are.
    pub(super) fn is_alive(&self) -> bool {
        self.path.is_good() && !upkeep::is_silent(self.pulse.heard(), Instant::now(), self.ping_after.get())
    }

    pub fn heard_lately(&self) -> bool {
        self.path.is_good() && upkeep::heard_lately(self.pulse.heard(), Instant::now())
    }

    /// It waits only where QUIC's limit on streams has yet to be raised.
    pub async fn open(&self, open: &Open, account: &Arc<Account>) -> io::Result<Opening> {
        self.path.asked(self.passage.way);
        self.asked
            .set(self.asked.get().filter(|at| *at > self.pulse.heard()).or_else(|| Some(Instant::now())));
        self.opens.set(self.opens.get() + 1);
        let (request, strand) = (open.to_request().map_err(io::Error::other)?, self.pulse.strand());
        let connection = match self.opener.borrow_mut().as_mut() {
            None => return Err(io::Error::other("the tunnel is closing")),
            Some(Opener::Quic(connection)) => connection.clone(),
            Some(Opener::Http(requests)) => {
                let (response, stream) = requests.send_request(request, false).map_err(tcp::io_error)?;
                let answer = Box::pin(async {
                    let response = match response.await {
                        // It crossed a GOAWAY, which promises that the stream was not looked at.
                        Err(error)
                            if error.is_go_away()
                                && error.is_remote()
                                && error.reason() == Some(h2::Reason::NO_ERROR) =>
                        {
                            return Ok(Err(Refusal::TooEarly));
                        }
                        response => response.map_err(tcp::io_error)?,
                    };
                    Ok(open::from_status(response.status().as_u16())
                        .map(|()| Receiver::new(response.into_body().into(), strand)))
                });
                return Ok(Opening { sender: Sender::new(Sink::Http(stream), account), answer });
            }
        };
        let (send, receive) =
            timeout(HANDSHAKE_PATIENCE, connection.open_bi()).await?.map_err(io::Error::other)?;
        let mut sender = Sender::new(Sink::Quic(Writer::Direct(send)), account);
        sender.write(Encoded::raw(open::to_text(&request).into()), false);
        strand.speak();
        let answer = Box::pin(async {
            let answer = quic::read_answer(receive).await?;
            strand.hear();
            Ok(answer.map(|reader| Receiver::new(reader.into(), strand)))
        });
        Ok(Opening { sender, answer })
    }

    /// Counts as a bulk flow of this tunnel until dropped.
    pub fn carry_bulk(&self) -> Rc<()> {
        self.bulk.clone()
    }

    pub fn is_to_be_left(&self, is_bulk: bool, can_be_handed_over: bool) -> bool {
        (can_be_handed_over && self.superseded.get())
            || self.leaving.get() >= if is_bulk { Leaving::All } else { Leaving::AllButBulk }
    }

    pub async fn must_be_left(&self, is_bulk: bool, can_be_handed_over: bool) {
        loop {
            let notified = self.retirement.notified();
            if self.is_to_be_left(is_bulk, can_be_handed_over) {
                return;
            }
            notified.await;
        }
    }

    /// It still takes streams, for the connections that this proxy has yet to put through.
    pub(super) fn set_superseded(&self, superseded: bool) {
        if !self.superseded.replace(superseded) && superseded {
            self.retirement.notify_waiters();
        }
    }

    /// Whether new streams need another tunnel.
    pub(super) fn is_spent(&self) -> bool {
        let (heard, spoke) = (self.pulse.heard(), self.pulse.spoke());
        self.leaving.get() != Leaving::None
            || self.is_sent_away()
            || self.path.epoch() != self.passage.epoch
            || upkeep::is_stuck(heard, spoke, self.asked.get(), self.path.recovered(), Instant::now())
    }

    /// The destination wants no more streams on it, or it has run out of stream IDs.
    pub(super) fn is_sent_away(&self) -> bool {
        match self.opener.borrow_mut().as_mut() {
            Some(Opener::Http(requests)) => {
                matches!(requests.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
            }
            Some(Opener::Quic(_)) | None => self.sent_away.get(),
        }
    }

    pub(super) fn retire(&self, leaving: Leaving) {
        // Until then it is how a GOAWAY shows.
        self.opener.borrow_mut().take_if(|_| leaving == Leaving::All);
        self.leaving.set(leaving.max(self.leaving.get()));
        self.retirement.notify_waiters();
    }
}
