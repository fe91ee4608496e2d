//! Connections that arrive for this node's pods: handshake, authorize, dial, relay.

use std::io;
use std::net::{IpAddr, SocketAddrV4};
use std::rc::Rc;

use causeway_model::{Call, Direction, Identity, Party, Refusal};
use causeway_wire::open::Open;
use socket2::Socket;
use tokio::io::Interest;

use crate::ACCESS_LOG;
use crate::readiness::Watched;
use crate::relay::{App, Relay, Stop};
use crate::tunnel::{self, Ends, Offer};
use crate::worker::Worker;

pub async fn accept_tunnels(acceptor: &'static Worker, listener: Socket) {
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
        let Ok(turn) = node.handshakes_in.try_acquire() else {
            acceptor.warn(format_args!("refused a tunnel from {from}: too many handshakes at once"));
            continue;
        };
        let index = node.workers.idlest();
        let seat = node.workers.seat(index);
        node.workers.spawn(index, move |worker| async move {
            let _seat = seat;
            let on_stream = |ends, offer| drop(tokio::task::spawn_local(serve_stream(worker, ends, offer)));
            match tunnel::serve(node, socket, turn, on_stream).await {
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    worker.warn(format_args!("tunnel from {from}: {error}"))
                }
                _ => {}
            }
        });
    }
}

async fn serve_stream(worker: &'static Worker, ends: Rc<Ends>, offer: Box<Offer>) {
    let _seat = worker.seat();
    // Boxed, so that a connection keeps only the relay's state for its lifetime.
    let Some(mut relay) = Box::pin(answer(worker, &ends, offer)).await else { return };
    match relay.run().await {
        Stop::Moved(ticket) => worker.node.arrivals.hand_over(&ends.pair, ticket, relay),
        stop => relay.close(stop).await,
    }
}

async fn answer(worker: &Worker, ends: &Ends, mut offer: Box<Offer>) -> Option<Relay> {
    let node = worker.node;
    let (caller, callee) = &ends.pair;
    let call = match offer.open() {
        Some(Open::Call(call)) => call,
        Some(Open::Resume(ticket)) if node.mesh.load().trusts(&caller.cluster) => {
            let arrival = node.arrivals.expect(&ends.pair, ticket)?;
            let pipe = offer.accept()?;
            return arrival.relay().await?.resume(pipe, ticket).ok();
        }
        _ => {
            offer.refuse(Refusal::Denied);
            return None;
        }
    };
    match deliver(worker, caller, callee, &call).await {
        Ok(app) => {
            tracing::info!(target: ACCESS_LOG, caller = %ends.caller_id, cluster = %caller.cluster, pod = %call.to, port = call.port, "inbound");
            Some(Relay::new(app, offer.accept()?, Default::default(), &node.budget))
        }
        Err(refusal) => {
            offer.refuse(refusal);
            None
        }
    }
}

/// Connects to a pod on this node, for a caller on this node or any other.
pub async fn deliver(
    worker: &Worker,
    caller: &Party,
    callee: &Identity,
    call: &Call,
) -> Result<App, Refusal> {
    let node = worker.node;
    let permit = {
        let mesh = node.mesh.load();
        mesh.admit(&node.config.node, caller, callee, call).inspect_err(|refusal| {
            if *refusal == Refusal::Denied {
                let policies =
                    mesh.workload(&call.to).and_then(|pod| mesh.isolation(pod, Direction::Ingress));
                let reason =
                    policies.unwrap_or("it is not exported to that cluster, or a pod was misnamed".into());
                worker.warn(format_args!(
                    "denied {} in {} a call to {callee} on port {}: {reason}",
                    caller.identity, caller.cluster, call.port
                ));
            }
        })?
    };
    let pod = node.pods.load().get(&call.to).cloned().ok_or(Refusal::Unavailable)?;
    let IpAddr::V4(source) = permit.source() else { return Err(Refusal::Unavailable) };
    App::dial(pod.capture.socket_into_pod(source), SocketAddrV4::new(pod.ip, permit.port())).await
}
