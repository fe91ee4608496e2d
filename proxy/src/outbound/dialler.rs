//! Reaching one endpoint: authorize, and open a stream or dial.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_model::balance::{Network, Purpose};
use causeway_model::upkeep::open_deadline;
use causeway_model::{Call, ClusterName, Flow, Mesh, Party, Pod, ServiceName, Target, Workload};
use causeway_wire::open::Open;
use tokio::time::sleep;

use super::Place;
use super::connect::Failure;
use crate::denials::{self, Action};
use crate::drill::Running;
use crate::flows::Permission;
use crate::node::LocalPod;
use crate::paths::Path;
use crate::relay::{App, Client};
use crate::tunnel::{self, Opening, Pipe, Tunnel};
use crate::worker::Worker;
use crate::{ACCESS_LOG, inbound};

pub struct Upstream {
    pub way: Way,
    pub permission: Permission,
    pub place: Option<Place>,
}

pub enum Way {
    /// `frames_sent` of the client's early frames have gone down this stream.
    Stream {
        pipe: Pipe,
        tunnel: Rc<Tunnel>,
        frames_sent: usize,
    },
    Socket(App),
}

pub struct Dialler<'a> {
    pub worker: &'static Worker,
    pub mesh: &'a Mesh,
    pub pod: &'a LocalPod,
    pub workload: &'a Workload,
    pub client: Option<&'a mut Client>,
    pub denied: bool,
    /// One that covers the Service being called.
    pub drill: Option<Arc<Running>>,
}

/// The CNI judges this one.
pub async fn dial_plain(pod: &LocalPod, to: SocketAddr) -> Result<Upstream, Failure> {
    let socket =
        pod.capture.socket_out_of_pod(to).map_err(|error| Failure::NotNow(error.to_string().into()))?;
    Ok(Upstream {
        way: Way::Socket(App::dial(Ok(socket), to).await?),
        permission: Permission::default(),
        place: None,
    })
}

impl Dialler<'_> {
    pub async fn reach(
        &mut self,
        target: Target<'_>,
        service: Option<&ServiceName>,
        purpose: Purpose,
    ) -> Result<Upstream, Failure> {
        let (cluster, callee, port) = match target {
            Target::Pod { cluster, pod, port, .. } => (cluster, pod, port),
            Target::Plain(address) => return dial_plain(self.pod, address).await,
        };
        let (node, caller) = (self.worker.node, &self.workload.pod);
        let flow = self.flow(target, service).ok_or(Failure::Unknown)?;
        if let Err(denial) = self.mesh.may_leave(self.workload, &flow) {
            // Once for the connection, though it may go on to other endpoints.
            if !std::mem::replace(&mut self.denied, true) {
                denials::report(node, (&flow).into(), &denial, Action::Denied);
            }
            return Err(Failure::Denied);
        }
        if self.is_on_this_node(cluster, callee) {
            let has_spoken = match &mut self.client {
                Some(client) => client.has_spoken().await,
                None => false,
            };
            let (server, permission) =
                inbound::deliver(self.worker, self.mesh, &flow, &self.pod.account, has_spoken).await?;
            tracing::info!(target: ACCESS_LOG, caller = %caller.identity, server = %callee.identity, pod = %callee.uid, port, "same node");
            return Ok(Upstream { way: Way::Socket(server), permission, place: None });
        }

        let (key, path) = (self.key(target).zip(self.path(target, Arc::clone))).ok_or_else(|| {
            Failure::Unreachable(format!("node {} has no address", callee.node.name).into())
        })?;
        let (permission, committed) = (node.flows.permit(node, &flow, self.mesh), Cell::new(false));
        let given_up = async {
            path.suspected().await;
            // With bytes on their way, or nowhere else to go, it is better to sit the outage out.
            if committed.get() || purpose == Purpose::LastResort {
                pending::<()>().await;
            }
        };
        let opened = async {
            loop {
                // The same endpoint is tried again if another way to it turns out to be open.
                let rerouted = async {
                    path.outlasts(path.epoch()).await;
                    if committed.get() {
                        pending::<()>().await;
                    }
                };
                tokio::select! {
                    biased;
                    way = self.open(&key, &flow.call, purpose != Purpose::Trial, &committed) => break way,
                    () = rerouted => {}
                }
            }
        };
        let way = tokio::select! {
            biased;
            way = opened => way?,
            () = given_up => return Err(Failure::NotNow(format!("node {} of {cluster} does not answer", callee.node.name).into())),
        };
        Ok(Upstream { way, permission, place: None })
    }

    /// `committed` is set once bytes have been sent that cannot be sent elsewhere.
    async fn open(
        &mut self,
        key: &tunnel::Key,
        call: &Call,
        may_commit: bool,
        committed: &Cell<bool>,
    ) -> Result<Way, Failure> {
        let tunnel = self.worker.pool.get(self.worker, key.clone()).await.map_err(|reason| {
            if self.worker.node.holds_certificate_for(&key.caller) {
                Failure::Unreachable(reason)
            } else {
                Failure::NotNow(reason)
            }
        })?;
        let opening = tunnel.open(&Open::Call(call.clone()), &self.pod.account).await;
        let Opening { mut sender, mut answer } =
            opening.map_err(|error| Failure::NotNow(error.to_string().into()))?;
        let (mut client, mut frames_sent, opened) =
            (self.client.as_deref_mut().filter(|_| may_commit), 0, Instant::now());
        let answer = poll_fn(|cx| {
            let answer = answer.as_mut().poll(cx);
            if let Some(client) = client.as_mut().filter(|_| answer.is_pending() && tunnel.heard_lately()) {
                for frame in &client.poll_early(cx)[frames_sent..] {
                    sender.send(frame.clone());
                    frames_sent += 1;
                    committed.set(true);
                }
            }
            answer
        });
        let patience = async {
            while let Some(left) =
                open_deadline(opened, tunnel.heard()).checked_duration_since(Instant::now())
            {
                sleep(left).await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = answer => answer.map_err(|error| format!("the tunnel broke: {error}")),
            () = patience => Err("the destination node did not answer".into()),
        };
        match answer {
            Ok(receiver) => {
                let (pipe, cluster) = (Pipe { sender, receiver: receiver? }, &key.callee.cluster);
                tracing::info!(target: ACCESS_LOG, server = %tunnel.server_id(), %cluster, pod = %call.to, port = call.port, "outbound");
                Ok(Way::Stream { pipe, tunnel, frames_sent })
            }
            Err(_) if committed.get() => Err(Failure::MaybeDelivered),
            Err(reason) => Err(Failure::Unreachable(reason.into())),
        }
    }

    /// `None` outside the mesh.
    pub fn flow(&self, target: Target<'_>, service: Option<&ServiceName>) -> Option<Flow> {
        let (Target::Pod { cluster, pod: callee, port, ipv6 }, caller) = (target, &self.workload.pod) else {
            return None;
        };
        let call = Call {
            from: caller.uid.clone(),
            to: callee.uid.clone(),
            port,
            service: service.cloned(),
            source: self.pod.capture.ip(ipv6),
            ipv6,
        };
        Some(Flow {
            caller: Party::of(self.mesh.cluster(), caller),
            callee: Party::of(cluster, callee),
            call,
            fenced: false,
        })
    }

    /// `None` unless `target` is reached by a tunnel.
    pub fn path<T>(&self, target: Target<'_>, read: impl FnOnce(&Arc<Path>) -> T) -> Option<T> {
        let (Target::Pod { cluster, pod, .. }, node) = (target, self.worker.node) else { return None };
        let address = self.mesh.address_of_node(&pod.node).filter(|_| !self.is_on_this_node(cluster, pod))?;
        let silenced_by =
            self.drill.as_ref().filter(|running| running.drill.is_silence() && running.takes(target));
        Some(node.paths.find(
            node,
            (cluster, &pod.node.name, address),
            silenced_by.map(|running| running.drill.id),
            read,
        ))
    }

    fn is_on_this_node(&self, cluster: &ClusterName, pod: &Pod) -> bool {
        cluster == self.mesh.cluster() && pod.node.name == *self.mesh.node()
    }

    fn key(&self, target: Target<'_>) -> Option<tunnel::Key> {
        let Target::Pod { cluster, pod, .. } = target else { return None };
        Some(tunnel::Key {
            caller: self.workload.pod.identity.clone(),
            callee: Party::of(cluster, pod),
            address: self.mesh.address_of_node(&pod.node)?,
        })
    }
}

impl Network for Dialler<'_> {
    fn is_suspect(&self, target: Target<'_>) -> bool {
        self.path(target, |path| path.is_suspect()).unwrap_or(false)
    }

    fn round_trip(&self, target: Target<'_>) -> Option<Duration> {
        self.path(target, |path| path.round_trip()).flatten()
    }

    fn is_warm(&self, target: Target<'_>) -> bool {
        self.key(target).is_some_and(|key| self.worker.pool.is_warm(&key))
    }

    fn warm(&self, target: Target<'_>) {
        if let Some(key) = self.key(target).filter(|_| !self.is_suspect(target)) {
            self.worker.pool.warm(self.worker, key);
        }
    }
}
