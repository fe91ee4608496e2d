//! The session with the controller. Traffic never waits for it: when it ends, the last model stays.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use causeway_ca::tls::{self, Expect, TlsStream};
use causeway_model::{ClusterName, Delta, Mesh, NodeName, PodUid, Settings, Workload};
use causeway_wire::channel::{Channel, LARGE};
use causeway_wire::control::{
    self, Confirmation, FromController, FromProxy, Hello, NODE_ALPN, Report, Testimony, Trust,
};
use causeway_wire::dial::{Address, PATIENCE, Redial};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::admin;
use crate::clamps::Clamps;
use crate::credentials::Credentials;
use crate::node::Node;
use crate::saved::{News, Saved};
use crate::trust::Anchors;

/// Tunnels close, and the wall clock jumps, unannounced.
const REVIEW: Duration = Duration::from_millis(500);

/// How to reach the cluster's controller.
pub struct Access {
    pub cluster: ClusterName,
    pub controller: Address,
    /// The trusted roots, in PEM.
    pub roots: PathBuf,
    /// Read afresh for each session, since Kubernetes rotates it.
    pub token_file: PathBuf,
}

/// The part of the model that concerns this node's own pods.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Local {
    /// None while there is no model.
    pub settings: Option<Arc<Settings>>,
    pub workloads: HashMap<PodUid, Arc<Workload>>,
    pub connected: bool,
    /// It is what an earlier proxy saved, and the controller has not been heard from since.
    pub restored: bool,
    pub clamps: Clamps,
}

pub fn restore(node: &'static Node, local: &watch::Sender<Local>, saved: &Saved) -> Credentials {
    let (mut credentials, now) = (Credentials::new(node), SystemTime::now());
    if saved.trust.clone().is_some_and(|told| node.trust.restore(told).is_ok()) {
        saved.model.iter().for_each(|delta| _ = apply(node, local, delta));
        node.mesh.store(Arc::new(Mesh::clone(&node.mesh.load()).partial(saved.is_partial)));
        local.send_modify(|local| local.restored = true);
        credentials.restore(&saved.keys, local.borrow().workloads.values(), now);
        credentials.want(local.borrow().workloads.values(), now);
        tracing::info!("restored the last good state");
    }
    credentials
}

pub async fn follow(
    node: &'static Node,
    mut credentials: Credentials,
    local: watch::Sender<Local>,
    mut report: watch::Receiver<Option<Report>>,
    mut testimony: watch::Receiver<Testimony>,
) {
    let mut redial = Redial::default();
    loop {
        let ended = session(node, &local, &mut report, &mut testimony, &mut credentials).await;
        node.witness.follow(node, &[]);
        local.send_if_modified(|local| std::mem::take(&mut local.connected));
        redial.after(format!("the controller at {}", node.config.access.controller), ended).await;
    }
}

/// Says who is calling. The controller's first message says whether it believes that.
pub async fn connect(
    access: &Access,
    trust: &Anchors,
    alpn: &[u8],
    node: &NodeName,
) -> anyhow::Result<Channel<TlsStream<TcpStream>>> {
    let token = std::fs::read_to_string(&access.token_file)
        .with_context(|| access.token_file.display().to_string())?;
    let (socket, cluster) = (access.controller.connect().await?, access.cluster.clone());
    let expect = Expect::new(&trust.for_controller(), move |server| {
        server.id.is_controller() && server.cluster == cluster.as_str()
    });
    let (stream, _) =
        timeout(PATIENCE, tls::connect(socket, "control.causeway".into(), alpn, None, expect)).await??;
    let mut channel = Channel::new(stream, LARGE);
    channel.send(&Hello { node: node.clone(), token: control::token(&token).into() }).await?;
    Ok(channel)
}

async fn session(
    node: &'static Node,
    local: &watch::Sender<Local>,
    report: &mut watch::Receiver<Option<Report>>,
    testimony: &mut watch::Receiver<Testimony>,
    credentials: &mut Credentials,
) -> anyhow::Result<!> {
    let mut channel = connect(&node.config.access, &node.trust, NODE_ALPN, &node.config.node).await?;
    credentials.reconnected(SystemTime::now());
    report.mark_changed();
    testimony.mark_changed();
    let (mut told, mut confirmed) = (None::<Trust>, None);
    let mut answers = JoinSet::new();

    loop {
        let until_due = credentials
            .next_due()
            .filter(|_| local.borrow().connected)
            .map(|due| due.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            message = channel.receive::<FromController>() => {
                let FromController { trust, mut update, trials, signed, question, rejected } = message?;
                if let Some(reason) = rejected {
                    bail!("it refused this proxy: {reason}");
                }
                if let Some(trust) = trust {
                    node.trust.take_up(trust.clone())?;
                    credentials.trust_changed(told.insert(trust), SystemTime::now());
                    let _ = node.saver.send(News::Trust);
                }
                if let Some(delta) = update.as_mut().map(Arc::make_mut) {
                    node.mesh.load().keep_newer_tenants(delta);
                    node.mesh.load().reuse_in(delta);
                }
                update.iter().for_each(|delta| drop(node.saver.send(News::Model(delta.clone()))));
                if let Some(delta) = update && apply(node, local, &delta) {
                    credentials.want(local.borrow().workloads.values(), SystemTime::now());
                }
                trials.iter().for_each(|trials| node.witness.follow(node, trials));
                signed.into_iter().for_each(|response| credentials.complete(response, SystemTime::now()));
                if let Some((number, question)) = question {
                    let answer = admin::answer(node, report.borrow().clone().unwrap_or_default(), question);
                    answers.spawn(async move { (number, answer.await) });
                }
            }
            Some(answer) = answers.join_next() => {
                channel.send(&FromProxy { answer: answer.ok(), ..FromProxy::default() }).await?;
            }
            Ok(()) = report.changed() => {
                let report = report.borrow_and_update().clone();
                if report.is_some() {
                    channel.send(&FromProxy { report, ..FromProxy::default() }).await?;
                }
            }
            Ok(()) = testimony.changed() => {
                let testimony = Some(testimony.borrow_and_update().clone());
                channel.send(&FromProxy { testimony, ..FromProxy::default() }).await?;
            }
            () = sleep(until_due.unwrap_or(Duration::MAX).min(REVIEW)) => {}
        }
        if !local.borrow().connected {
            continue;
        }
        for request in credentials.requests(SystemTime::now())? {
            channel.send(&FromProxy { sign: Some(request), ..FromProxy::default() }).await?;
        }
        let notices = node.notices.take();
        if !notices.is_empty() {
            channel.send(&FromProxy { notices, ..FromProxy::default() }).await?;
        }
        let confirmation =
            told.as_ref().filter(|_| node.succession.is_in_charge()).map(|trust| Confirmation {
                revision: trust.revision.clone(),
                renewing: !credentials.are_all_from(trust),
                // A predecessor's tunnels cannot be seen from here.
                moving: node.trust.uses_a_root_besides(&trust.root) || *node.succession.inheriting.borrow(),
            });
        if std::mem::replace(&mut confirmed, confirmation.clone()) != confirmation && confirmation.is_some() {
            channel.send(&FromProxy { confirmation, ..FromProxy::default() }).await?;
        }
    }
}

/// Returns whether anything changed for this node's own pods.
fn apply(node: &Node, local: &watch::Sender<Local>, delta: &Delta) -> bool {
    let mut mesh = Mesh::clone(&node.mesh.load());
    mesh.apply(delta);
    node.mesh.store(Arc::new(mesh));
    node.flows.mesh_changed();

    local.send_if_modified(|local| {
        let snapshot = delta.replaces.contains(&node.config.access.cluster);
        if snapshot {
            tracing::info!("in step with the controller");
            local.workloads.clear();
            (local.connected, local.restored) = (true, false);
        }
        let mut changed = snapshot || delta.settings.is_some();
        local.settings = delta.settings.clone().or(local.settings.take());
        for uid in delta.workloads.keys() {
            changed |= local.workloads.remove(uid).is_some();
        }
        for workload in
            delta.workloads.put.iter().filter(|workload| workload.pod.node.name == node.config.node)
        {
            local.workloads.insert(workload.pod.uid.clone(), workload.clone());
            changed = true;
        }
        changed
    })
}
