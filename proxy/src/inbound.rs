//! Connections that arrive for this node's pods: handshake, authorize, dial, relay.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use causeway_model::{Flow, Mesh, Party, Refusal, Unadmitted};
use causeway_wire::open::Open;
use nix::sys::socket::setsockopt;
use socket2::Socket;
use tokio::io::Interest;

use crate::ACCESS_LOG;
use crate::denials::{self, Action};
use crate::fair;
use crate::flows::Permission;
use crate::handover::{Ports, Role};
use crate::http;
use crate::node::{LocalPod, Node};
use crate::quota::Account;
use crate::readiness::Watched;
use crate::relay::{App, Pass, Relay, Stop};
use crate::tunnel::tcp::DeferAccept;
use crate::tunnel::{self, Ends, Knock, Offer, Pipe, quic};
use crate::worker::Worker;

pub fn listen(node: &'static Node, ports: &Ports) -> io::Result<()> {
    let (tunnels, secret) = (ports.tunnels.try_clone()?, node.config.state_dir.reset_secret()?);
    node.workers.spawn(0, move |worker| {
        node.succession.only_while(Role::is_in_charge, accept_tunnels(worker, tunnels))
    });
    for (index, (socket, ids)) in ports.quic.own().enumerate() {
        let socket = socket.try_clone()?;
        node.workers.spawn(index, async move |worker| match quic::listen(node, socket, ids, &secret) {
            Ok(endpoint) => accept_quic(worker, endpoint).await,
            Err(error) => tracing::error!("cannot take tunnels over QUIC: {error}"),
        });
    }
    Ok(())
}

async fn accept_tunnels(acceptor: &'static Worker, listener: Socket) {
    let node = acceptor.node;
    let listener = match Watched::new(listener, Interest::READABLE) {
        Ok(listener) => listener,
        Err(error) => return tracing::error!("cannot take tunnels: {error}"),
    };
    loop {
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                acceptor.rest(error).await;
                continue;
            }
        };
        let index = node.workers.idlest();
        take_knock(acceptor, index, from, Knock::Tcp(socket)).await;
    }
}

async fn accept_quic(worker: &'static Worker, endpoint: quinn::Endpoint) {
    while let Some(incoming) = endpoint.accept().await {
        // A datagram's source can be forged, so under pressure it must first show that it can receive.
        if !incoming.remote_address_validated() && worker.node.handshakes_in.is_crowded() {
            let _ = incoming.retry();
        } else {
            take_knock(worker, worker.index, incoming.remote_address(), Knock::Quic(Box::new(incoming)))
                .await;
        }
    }
}

async fn take_knock(acceptor: &Worker, index: usize, from: SocketAddr, knock: Knock) {
    let (node, from) = (acceptor.node, SocketAddr::new(from.ip().to_canonical(), from.port()));
    let Ok(turn) = node.handshakes_in.enter(from.ip()) else {
        node.metrics.limit_reached("Handshakes");
        return acceptor.warn(format_args!("refused a tunnel from {from}: too many handshakes at once"));
    };
    let seat = node.workers.seat(index);
    let report = move |worker: &Worker, error: io::Error| {
        if error.kind() != io::ErrorKind::UnexpectedEof {
            worker.warn(format_args!("tunnel from {from}: {error}"));
        }
    };
    node.workers.spawn(index, async move |worker| {
        let accepted = tunnel::accept(node, from.ip(), knock, turn).await;
        drop(seat);
        let Ok(Some(accepted)) = accepted.map_err(|error| report(worker, error)) else { return };
        // Only now is it known whose it is.
        let shard = node.workers.shard(&node.config.node, &accepted.caller.identity);
        let index = if accepted.can_move() { node.workers.idlest_for(&shard) } else { index };
        let seat = node.workers.seat(index);
        node.workers.spawn(index, async move |worker| {
            let _seat = seat;
            let on_stream = Box::new(move |ends, offer| fair::spawn(serve_stream(worker, ends, offer)));
            let _ = tunnel::serve(worker, accepted, on_stream).await.map_err(|error| report(worker, error));
        });
    });
    // A flood must not run ahead of the tasks that close its sockets.
    tokio::task::yield_now().await;
}

async fn serve_stream(worker: &'static Worker, ends: Rc<Ends>, offer: Box<Offer>) {
    let _seat = worker.seat();
    // Boxed, so that a connection keeps only the relay's state for its lifetime.
    let Some(mut relay) = Box::pin(answer(worker, &ends, offer)).await else { return };
    let (node, pair) = (worker.node, &ends.pair);
    match relay.run().await {
        Stop::Moved(ticket) => {
            if let Some((detached, successor)) =
                node.arrivals.hand_over(pair, ticket, relay.detach(ticket)).zip(node.succession.successor())
            {
                Box::pin(detached.give(&successor, ticket)).await;
            }
        }
        stop => {
            if let Some(ticket) = Box::pin(relay.close(stop)).await {
                node.arrivals.cancel(pair, ticket);
                node.succession.successor().inspect(|successor| successor.cancel(pair, ticket));
            }
        }
    }
}

async fn answer(worker: &'static Worker, ends: &Ends, offer: Box<Offer>) -> Option<Relay> {
    let (node, Offer { open, mut share, mut receiver, answer }) = (worker.node, *offer);
    let call = match open {
        Open::Call(call) => call,
        Open::Resume(ticket) => {
            // Its connection may have gone to the successor already.
            if node.succession.successor().is_some() {
                answer.refuse(Refusal::Unavailable, share.account());
                return None;
            }
            let arrival = node.arrivals.expect(&ends.pair, ticket)?;
            let sender = answer.accept(share.account())?;
            let detached = receiver.wait_for(&mut share, arrival.connection()).await??;
            return detached.resume(node, Pipe { sender, receiver }).ok();
        }
    };
    let (caller, identity) = ends.pair.clone();
    let callee =
        Party { cluster: node.config.access.cluster.clone(), node: node.config.node.clone(), identity };
    let (mesh, flow) = (node.mesh.load_full(), Flow { caller, callee, call, fenced: false });
    let (account, has_spoken) = (share.account().clone(), receiver.has_spoken().await);
    match receiver.wait_for(&mut share, deliver(worker, &mesh, &flow, &account, has_spoken)).await? {
        Ok((app, permission)) => {
            let Flow { caller, call, .. } = flow;
            tracing::info!(target: ACCESS_LOG, caller = %ends.caller_id, cluster = %caller.cluster, pod = %call.to, port = call.port, "inbound");
            let pipe = Pipe { sender: answer.accept(share.account())?, receiver };
            Some(Relay::new(node, app, pipe, Default::default(), Pass { share, permission, place: None }))
        }
        Err(refusal) => {
            answer.refuse(refusal, share.account());
            None
        }
    }
}

/// Connects to a pod on this node, for a caller on this node or any other.
pub async fn deliver(
    worker: &'static Worker,
    mesh: &Mesh,
    flow: &Flow,
    callers: &Arc<Account>,
    has_spoken: bool,
) -> Result<(App, Permission), Refusal> {
    let node = worker.node;
    let permit = mesh.admit(flow).map_err(|unadmitted| match unadmitted {
        Unadmitted::UnknownCaller => Refusal::TooEarly,
        Unadmitted::UnknownCallee => Refusal::Unavailable,
        Unadmitted::Denied(denial) => {
            denials::report(node, flow.into(), &denial, Action::Denied);
            Refusal::Denied
        }
    })?;
    if let Some(denial) = &permit.audited {
        denials::report(node, flow.into(), denial, Action::Audited);
    }
    let pod = node.pods.load().get(&flow.call.to).cloned().ok_or(Refusal::Unavailable)?;
    let (source, ip) = (permit.source(), pod.capture.ip(flow.call.ipv6).ok_or(Refusal::Closed)?);
    let to = SocketAddr::new(ip, permit.port());
    let dialled = dial(&pod, source, to, has_spoken && !permit.fenced).await;
    let app = dialled.map_err(|refusal| node.mesh.load().explain_refusal(&flow.call, refusal))?;
    if permit.fenced {
        let app = Box::pin(http::interpose(worker, &pod, app, (source, to), callers)).await?;
        return Ok((app, node.flows.permit(node, &Flow { fenced: true, ..flow.clone() }, mesh)));
    }
    Ok((app, node.flows.permit(node, flow, mesh)))
}

/// If there are bytes to follow at once, they carry the handshake's last ACK. That saves a packet and a wake-up.
pub async fn dial(
    pod: &LocalPod,
    source: IpAddr,
    to: SocketAddr,
    bytes_follow: bool,
) -> Result<App, Refusal> {
    let socket = pod.capture.socket_into_pod(source);
    if let Some(socket) = socket.as_ref().ok().filter(|_| bytes_follow) {
        let _ = setsockopt(socket, DeferAccept, &1);
    }
    App::dial(socket, to).await
}
