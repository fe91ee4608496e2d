//! The new proxy's side.

use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use causeway_cni::{ContainerId, Intake};
use causeway_model::{Flow, PodUid};
use causeway_wire::handover::{Connection, FromNew, FromOld, VERSION};
use socket2::Socket;
use tokio::net::UnixStream;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::channel::{self, Inbox, Outbox, Parcel};
use super::{DRAIN, Ports, Role};
use crate::controller::Local;
use crate::node::Node;
use crate::outbound;
use crate::quota::{Account, Purpose};
use crate::relay::{self, App, Arrival, Detached, Pass, Relay};
use crate::tunnel::{self, Key, Tunnel};
use crate::worker::Worker;

/// After this long it reports itself ready, though some streams have yet to come.
const READY_AFTER: Duration = Duration::from_secs(10);

/// What a proxy starts with.
pub struct Estate {
    pub ports: Ports,
    pub intakes: HashMap<ContainerId, Intake>,
    pub offer: Offer,
}

/// Empty on a node that had no proxy.
pub struct Offer(Option<(Outbox<FromNew>, Inbox<FromOld>)>);

pub struct Predecessor {
    outbox: Outbox<FromNew>,
    since: Instant,
    /// Closed when it has no more to hand over.
    handing_over: oneshot::Receiver<()>,
}

/// A proxy takes nothing from one that works until it has shown that it can do as well.
pub async fn arrive(node: &'static Node, local: &watch::Receiver<Local>) -> anyhow::Result<Estate> {
    let (state, workers) = (&node.config.state_dir, node.config.workers.get());
    while let Ok(stream) = UnixStream::connect(state.handover_socket()).await {
        tracing::info!("another proxy serves this node; taking over once in step with the controller");
        let ((outbox, mut inbox), mut intakes) = (channel::open(stream, unreadable), HashMap::new());
        tokio::select! {
            () = in_step(node, local) => drop(outbox.send(FromNew::Begin { version: VERSION })),
            None = inbox.recv() => continue,
        }
        while let Some(Parcel { message, mut sockets, .. }) = inbox.recv().await {
            match message {
                FromOld::Refused { reason } => bail!("cannot take over from the running proxy: {reason}"),
                FromOld::Pod { container } if sockets.len() > 1 => {
                    intakes
                        .insert(container.parse()?, Intake { held: sockets.remove(0), listeners: sockets });
                }
                FromOld::Ports { quic_bank } => {
                    let ports = Ports::inherit(sockets, quic_bank, workers)
                        .context("the running proxy's sockets did not arrive")?;
                    node.succession.inheriting.send_replace(true);
                    return Ok(Estate { ports, intakes, offer: Offer(Some((outbox, inbox))) });
                }
                _ => {}
            }
        }
    }
    Ok(Estate { ports: Ports::bind(state, workers)?, intakes: HashMap::new(), offer: Offer(None) })
}

fn unreadable(error: serde_json::Error) -> FromOld {
    FromOld::Refused { reason: format!("one of its messages cannot be read: {error}") }
}

async fn in_step(node: &Node, local: &watch::Receiver<Local>) {
    let is_in_step = |local: &Local| {
        let mut enrolled = local.workloads.values().filter(|workload| workload.enrolled);
        local.connected && enrolled.all(|workload| node.holds_certificate_for(&workload.pod.identity))
    };
    while !is_in_step(&local.borrow()) {
        sleep(Duration::from_millis(20)).await;
    }
}

impl Offer {
    /// `pods_taken` says whether every pod that was being served can be.
    pub async fn accept(
        self,
        node: &'static Node,
        ports: &'static Ports,
        pods_taken: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<Option<Predecessor>> {
        let Some((outbox, mut inbox)) = self.0 else {
            node.succession.role.send_replace(Role::Serving);
            return Ok(None);
        };
        pods_taken.await.context("cannot take over from the running proxy")?;
        outbox.send(FromNew::Commit);
        if let Some(Parcel { message: FromOld::Refused { reason }, .. }) = inbox.recv().await {
            bail!("cannot take over from the running proxy: {reason}");
        }
        ports.quic.steer(true)?;
        let _ = node.succession.took_over.set(());
        node.succession.role.send_replace(Role::Serving);
        tracing::info!("took over from the old proxy");
        tokio::spawn(async {
            sleep(READY_AFTER).await;
            node.succession.inheriting.send_replace(false);
        });
        node.succession.set_fallback(Some(outbox.clone()));
        let (answers, (busy, handing_over)) = (outbox.clone(), oneshot::channel());
        tokio::spawn(async move {
            let follow = async {
                inherit(node, &answers, &mut inbox).await;
                tracing::info!("the old proxy has no more to hand over");
                let _ = ports.quic.steer(false);
                node.succession.inheriting.send_replace(false);
                drop(busy);
                // It may yet take the node back.
                inherit(node, &answers, &mut inbox).await;
            };
            let beat = async {
                while answers.send(FromNew::Alive).await.is_ok() {
                    sleep(Duration::from_secs(1)).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                () = follow => drop(node.succession.set_fallback(None)),
                () = beat => {}
            }
        });
        Ok(Some(Predecessor { outbox, since: Instant::now(), handing_over }))
    }
}

impl Predecessor {
    /// Only two proxies can share a node.
    pub(super) async fn release(mut self) {
        let finished = timeout_at(self.since + DRAIN, &mut self.handing_over).await.is_ok();
        let _ = self.outbox.send(FromNew::Release).await;
        if !finished {
            let _ = timeout_at(Instant::now() + Duration::from_secs(1), &mut self.handing_over).await;
        }
    }
}

async fn inherit(node: &'static Node, outbox: &Outbox<FromNew>, inbox: &mut Inbox<FromOld>) {
    while let Some(Parcel { message, sockets, bytes }) = inbox.recv().await {
        let outbox = outbox.clone();
        match message {
            FromOld::Prepare { id, flow, address, ticket } => {
                // Here, so that it is listed before any message that cancels it.
                let arrival =
                    node.arrivals.expect(&(flow.caller.clone(), flow.callee.identity.clone()), ticket);
                let shard = node.workers.shard(&node.config.node, &flow.caller.identity);
                node.workers.spawn(shard.home, async move |home| {
                    let index = home.place(&shard);
                    let seat = node.workers.seat(index);
                    node.workers.spawn(index, async move |worker| {
                        worker.lanes.enter(&shard.namespace);
                        let answer = |taken| drop(outbox.send(FromNew::Answer { id, taken }));
                        if let Some((relay, tunnel)) =
                            Box::pin(prepare(worker, flow, address, arrival, answer)).await
                        {
                            outbound::carry(worker, relay, tunnel).await;
                        }
                        drop(seat);
                    });
                });
            }
            FromOld::Cancel { pair, ticket } => node.arrivals.cancel(&pair, ticket),
            FromOld::Connection { id, connection } => take(node, id, *connection, sockets, &bytes, outbox),
            FromOld::Refused { reason } => {
                let _ = node.succession.dismissed.set(reason);
                return std::future::pending().await;
            }
            FromOld::Done => return,
            _ => {}
        }
    }
}

/// Opens the stream that one of the old proxy's will move to, and waits for its connection.
async fn prepare(
    worker: &'static Worker,
    flow: Flow,
    address: IpAddr,
    arrival: Option<Arrival>,
    answer: impl FnOnce(bool),
) -> Option<(Box<Relay>, Rc<Tunnel>)> {
    let (account, key) = (
        account_of(worker.node, Some(flow.call.from)),
        Key { caller: flow.caller.identity, callee: flow.callee, address },
    );
    let opened = async {
        let (arrival, share) = (arrival?, account.share(Purpose::Move)?);
        Some((tunnel::open_for_move(worker, key, &account, arrival.ticket()).await?, arrival, share))
    };
    let opened = opened.await;
    answer(opened.is_some());
    let ((tunnel, mut pipe), arrival, mut share) = opened?;
    let detached = pipe.receiver.wait_for(&mut share, arrival.connection()).await??;
    Some((Box::new(detached.resume(worker.node, pipe).ok()?), tunnel))
}

fn take(
    node: &'static Node,
    id: u64,
    connection: Connection,
    sockets: Vec<Socket>,
    bytes: &[u8],
    outbox: Outbox<FromNew>,
) {
    let Connection { ends, flow, pod, stream } = connection;
    let account = match (&pod, &flow) {
        (None, Some(flow)) => node.quotas.for_peer(&flow.caller),
        _ => account_of(node, pod),
    };
    let permission =
        flow.as_ref().map(|flow| node.flows.permit(node, flow, &node.mesh.load())).unwrap_or_default();
    // It was allowed by the old proxy's model.
    node.flows.mesh_changed();
    let answer = move |taken| outbox.send(FromNew::Answer { id, taken });
    let (Some(mut apps), Some(share)) =
        (App::inherit(ends, sockets, bytes), account.share(Purpose::Inherited))
    else {
        return drop(answer(false));
    };
    let pass = Pass { share, permission, place: None };
    if let Some((stream, flow)) = stream.zip(flow) {
        let (ticket, pair) = (stream.ticket, (flow.caller, flow.callee.identity));
        let detached = apps.pop().map(|app| Detached::inherit(node, app, stream, pass));
        return drop(answer(
            detached.is_some_and(|detached| node.arrivals.hand_over(&pair, ticket, detached).is_none()),
        ));
    }
    let index = node.workers.idlest();
    let seat = node.workers.seat(index);
    node.workers.spawn(index, async move |worker| {
        pass.permission.flow().inspect(|flow| worker.lanes.enter(&flow.caller.identity.namespace));
        let apps = apps.into_iter().map(App::on_this_thread).collect::<Result<Vec<_>, _>>();
        // Until the old proxy is sure to hear this, it could go on with bytes missing.
        let _ = answer(apps.is_ok()).await;
        if let Ok(apps) = apps {
            relay::splice(node, apps, pass).await;
        }
        drop(seat);
    });
}

/// The pod may have left the mesh, and kept its connections.
fn account_of(node: &Node, pod: Option<PodUid>) -> Arc<Account> {
    let known = pod.as_ref().and_then(|pod| Some(node.pods.load().get(pod)?.account.clone()));
    known.unwrap_or_else(|| node.quotas.for_pod(pod, None))
}
