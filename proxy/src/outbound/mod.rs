//! Connections that this node's pods make.
//!
//! Towards a destination that answered lately, the kernel completes the application's handshake at once and
//! its first bytes ride with the open. Towards any other, the SYN is held until the far end has answered, so
//! that a closed port fails `connect` just as it would without the mesh. Those to an HTTP port go to [`http`].

mod balancers;
mod carry;
mod connect;
mod dialler;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use causeway_cni::{Held, Intake, Syn, receive_held};
use futures_util::future::{LocalBoxFuture, try_join, try_join_all};
use socket2::Socket;
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::balancers::{Balancers, Place};
pub use self::carry::{carry, follow};
use self::connect::connect;
pub use self::connect::{Failure, Patience, Reach, pick, start_search};
use self::dialler::dial_plain;
pub use self::dialler::{Dialler, Upstream, Way};
use crate::denials::{self, Action, Attempt};
use crate::fair;
use crate::handover::Role;
use crate::node::LocalPod;
use crate::quota::{Purpose, Share};
use crate::readiness::Watched;
use crate::relay::{self, Client, Pass};
use crate::worker::{Seat, Worker};
use crate::{dns, http};

/// Per pod. Further SYNs are dropped, and TCP sends them again.
const MAX_HELD: usize = 4096;
/// How long an open upstream waits for the handshake that was just let through.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(2);

/// One pod's connections whose SYN is held, or was a moment ago.
#[derive(Default)]
struct Waiting {
    /// To tell a retransmission from a new connection.
    syns: HashSet<(SocketAddr, u32)>,
    /// Upstreams that wait for their application's socket. Any from this pod to that address will do, which
    /// matters because NAT may change the source port on the way to the listener.
    ready: HashMap<SocketAddr, VecDeque<oneshot::Sender<Socket>>>,
}

pub async fn serve(worker: &'static Worker, pod: Arc<LocalPod>, intake: Intake, stop: oneshot::Receiver<()>) {
    worker.lanes.enter(&pod.shard.namespace);
    let held = Rc::default();
    let accepting =
        intake.listeners.into_iter().map(|listener| accept_connections(worker, &pod, listener, &held));
    let serving = try_join(try_join_all(accepting), accept_held(worker, &pod, intake.held, &held));
    let result = tokio::select! {
        result = worker.node.succession.only_while(Role::is_in_charge, serving) => result.map(drop),
        _ = stop => Ok(()),
    };
    if let Err(error) = result {
        tracing::error!(pod = %pod.uid, "cannot take the pod's connections: {error}");
    }
}

async fn accept_connections(
    worker: &'static Worker,
    pod: &Arc<LocalPod>,
    listener: Socket,
    held: &RefCell<Waiting>,
) -> io::Result<()> {
    let listener = Watched::new(listener, Interest::READABLE)?;
    loop {
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                worker.rest(error).await;
                continue;
            }
        };
        let to = if from.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
        let to =
            to.ok().and_then(|address| address.as_socket()).map(|to| SocketAddr::new(to.ip(), to.port()));
        // A loopback address means that the pod dialled the listener itself.
        let Some(to) = to.filter(|to| !to.ip().is_loopback()) else { continue };
        let socket = match to.port() == 53 && worker.node.mesh.load().is_name_server(to) {
            true => dns::interpose(worker.node, socket, lacks_ipv4(pod)),
            false => Ok(socket),
        };
        let Ok(socket) = socket else { continue };
        let Some(socket) = held.borrow_mut().claim(to, socket) else { continue };
        let Some(share) = share(worker, pod) else {
            // So that the next one is refused outright.
            let _ = pod.capture.hold(to);
            continue;
        };
        let (pod, index) = (pod.clone(), worker.place(&pod.shard));
        let seat = worker.node.workers.seat(index);
        if index == worker.index {
            fair::spawn(carry_accepted(worker, seat, share, pod, socket, to));
        } else {
            worker.node.workers.spawn(index, move |worker| {
                worker.lanes.enter(&pod.shard.namespace);
                carry_accepted(worker, seat, share, pod, socket, to)
            });
        }
    }
}

async fn accept_held(
    worker: &'static Worker,
    pod: &Arc<LocalPod>,
    packets: Socket,
    held: &Rc<RefCell<Waiting>>,
) -> io::Result<()> {
    let packets = Watched::new(packets, Interest::READABLE)?;
    loop {
        for packet in packets.async_io(Interest::READABLE, receive_held).await? {
            let syn = match packet {
                Held::Syn(syn) => syn,
                Held::Query(query) => {
                    let reply = dns::answer(
                        &worker.node.mesh.load(),
                        &query.message,
                        dns::Transport::Udp,
                        lacks_ipv4(pod),
                    );
                    if let Some(Err(error)) = reply.map(|reply| pod.capture.answer(&query, &reply)) {
                        worker.warn(format_args!("cannot answer pod {}'s DNS query: {error}", pod.uid));
                    }
                    continue;
                }
                Held::Unwelcome(from, port) => {
                    report_plaintext(worker, pod, from, port);
                    continue;
                }
            };
            let mut state = held.borrow_mut();
            if state.syns.len() < MAX_HELD && state.syns.insert((syn.from, syn.sequence)) {
                fair::spawn(carry_held(worker, pod.clone(), syn, held.clone()));
            }
        }
    }
}

async fn carry_accepted(
    worker: &'static Worker,
    _seat: Seat,
    share: Share,
    pod: Arc<LocalPod>,
    socket: Socket,
    to: SocketAddr,
) {
    // Boxed, so that a connection keeps only the relay's state for its lifetime.
    let opened = Box::pin(async move {
        let mut client = Client::new(socket).ok()?;
        let connected = connect(worker, &pod, to, Some(&mut client)).await;
        if let Err(Failure::IsHttp) = connected {
            fair::spawn(http::serve(worker, pod, client, to, share));
            return None;
        }
        if !matches!(connected, Ok(Some(_)))
            && let Err(error) = pod.capture.hold(to)
        {
            worker.warn(format_args!("cannot hold pod {}'s connections to {to}: {error}", pod.uid));
        }
        let upstream = match connected.transpose() {
            Some(result) => result,
            None => dial_plain(&pod, to).await,
        };
        upstream
            .map(|upstream| join(worker, client, upstream, share))
            .map_err(|failure| report(worker, &pod, to, &failure))
            .ok()
    });
    if let Some(joined) = opened.await {
        joined.await;
    }
}

async fn carry_held(worker: &'static Worker, pod: Arc<LocalPod>, syn: Syn, held: Rc<RefCell<Waiting>>) {
    let opened = Box::pin(async move {
        let answered = answer_syn(worker, &pod, &syn, &held).await;
        held.borrow_mut().finish(&syn);
        answered.unwrap_or_else(|error| {
            worker.warn(format_args!("cannot answer pod {}'s connection to {}: {error}", pod.uid, syn.to));
            None
        })
    });
    let joined = opened
        .await
        .and_then(|(socket, upstream, share)| Some(join(worker, Client::new(socket).ok()?, upstream, share)));
    // A burst of first connections all opens here, where the pod's tunnels are.
    let _seat = worker.seat();
    if let Some(joined) = joined {
        joined.await;
    }
}

async fn answer_syn(
    worker: &'static Worker,
    pod: &LocalPod,
    syn: &Syn,
    held: &RefCell<Waiting>,
) -> io::Result<Option<(Socket, Upstream, Share)>> {
    let Some(mut share) = share(worker, pod) else { return pod.capture.refuse(syn).map(|()| None) };
    match connect(worker, pod, syn.to, None).await {
        Ok(Some(mut upstream)) => {
            let (sender, socket) = oneshot::channel();
            held.borrow_mut().ready.entry(syn.to).or_default().push_back(sender);
            pod.capture.admit(syn)?;
            let socket = async { timeout(HANDSHAKE_PATIENCE, socket).await.ok()?.ok() };
            let socket = match &mut upstream.way {
                Way::Stream { pipe, .. } => pipe.receiver.wait_for(&mut share, socket).await.flatten(),
                Way::Socket(_) => socket.await,
            };
            Ok(socket.map(|socket| (socket, upstream, share)))
        }
        Err(Failure::IsHttp) => pod.capture.admit(syn).map(|()| None),
        Ok(None) => pod.capture.release(syn).map(|()| None),
        Err(failure) => {
            report(worker, pod, syn.to, &failure);
            pod.capture.refuse(syn).map(|()| None)
        }
    }
}

fn lacks_ipv4(pod: &LocalPod) -> bool {
    pod.capture.ip(false).is_none()
}

pub fn share(worker: &Worker, pod: &LocalPod) -> Option<Share> {
    let share = pod.account.share(Purpose::Connection);
    if share.is_none() {
        worker.node.metrics.limit_reached("ConnectionsPerPod");
        worker.warn(format_args!("pod {} has as many connections as it may", pod.uid));
    }
    share
}

fn report(worker: &Worker, pod: &LocalPod, to: SocketAddr, failure: &Failure) {
    if !matches!(failure, Failure::Denied) {
        worker.warn(format_args!("pod {} cannot reach {to}: {failure}", pod.uid));
    }
}

fn report_plaintext(worker: &Worker, pod: &LocalPod, from: IpAddr, port: u16) {
    if let Some(workload) = worker.node.mesh.load().workload(&pod.uid)
        && let Some(rule) = &workload.plaintext
    {
        let action = if rule.enforced { Action::Denied } else { Action::Audited };
        denials::report(worker.node, Attempt::plaintext(from, workload, port), &rule.denial, action);
    }
}

impl Waiting {
    /// Gives `socket` to an upstream that waits for it, or back to the caller.
    fn claim(&mut self, to: SocketAddr, mut socket: Socket) -> Option<Socket> {
        while let Some(waiting) = self.ready.get_mut(&to).and_then(VecDeque::pop_front) {
            socket = waiting.send(socket).err()?;
        }
        Some(socket)
    }

    fn finish(&mut self, syn: &Syn) {
        self.syns.remove(&(syn.from, syn.sequence));
        if self.ready.get(&syn.to).is_some_and(|waiting| waiting.iter().all(oneshot::Sender::is_closed)) {
            self.ready.remove(&syn.to);
        }
    }
}

/// Carries an application's connection to the one that it was put through to. Each way is boxed, so that neither
/// keeps room for the other's state.
fn join(
    worker: &'static Worker,
    client: Client,
    Upstream { way, permission, place }: Upstream,
    share: Share,
) -> LocalBoxFuture<'static, ()> {
    let pass = Pass { share, permission, place };
    match way {
        Way::Stream { pipe, tunnel, frames_sent } => {
            Box::pin(carry(worker, Box::new(client.into_relay(pipe, frames_sent, worker.node, pass)), tunnel))
        }
        Way::Socket(mut server) => {
            Box::pin(relay::splice(worker.node, vec![client.into_app(&mut server), server], pass))
        }
    }
}
