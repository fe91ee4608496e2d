//! A session with one node's proxy, or with a gateway.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use causeway_model::{Delta, NodeName};
use causeway_wire::channel::Channel;
use causeway_wire::control::{FromController, FromProxy, Hello, Report};
use causeway_wire::dial::PATIENCE;
use futures_util::FutureExt;
use serde::de::IgnoredAny;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::authority::Authority;
use crate::signing::Orders;
use crate::{Cluster, Controller, kubernetes};

/// Returns the node that the proxy has proved to be on.
pub async fn identify(
    controller: &Controller,
    channel: &mut Channel<impl AsyncRead + AsyncWrite + Unpin>,
    is_gateway: bool,
) -> anyhow::Result<NodeName> {
    let Hello { node, token } = channel.receive().await?;
    if let Err(error) = authenticate(controller, (!is_gateway).then_some(&node), &token).await {
        let claim =
            if is_gateway { "this is a gateway".into() } else { format!("this proxy runs on node {node}") };
        let rejected = Some(format!("the token does not prove that {claim}"));
        channel.send(&FromController { rejected, ..FromController::default() }).await?;
        return Err(error.context(format!("refused the claim that {claim}")));
    }
    Ok(node)
}

pub async fn serve(
    controller: &Arc<Controller>,
    node: NodeName,
    channel: Channel<impl AsyncRead + AsyncWrite + Unpin>,
) -> anyhow::Result<!> {
    tracing::info!(%node, "proxy connected");

    let (reports, latest) = watch::channel(None);
    tokio::select! {
        ended = converse(controller, &node, channel, reports) => ended,
        never = pass_on(controller, &node, latest) => match never {},
    }
}

pub async fn serve_gateway(
    controller: &Controller,
    mut channel: Channel<impl AsyncRead + AsyncWrite + Unpin>,
) -> anyhow::Result<!> {
    let (mut updates, mut authority) = (controller.hub.follow(), follow_authority(controller));
    loop {
        tokio::select! {
            trust = next_trust(&mut authority) => channel.send(&trust).await?,
            update = updates.next() => {
                let replaces = update.delta.replaces.iter().filter(|cluster| **cluster == controller.config.cluster);
                let delta = Delta { replaces: replaces.cloned().collect(), nodes: update.delta.nodes.clone(), ..Delta::default() };
                if !delta.is_empty() {
                    channel.send(&FromController::update(delta.into())).await?;
                }
            }
            message = channel.receive::<IgnoredAny>() => drop(message?),
        }
    }
}

async fn pass_on(
    controller: &Controller,
    node: &NodeName,
    mut reports: watch::Receiver<Option<Report>>,
) -> ! {
    if let Cluster::Kubernetes(api) = &controller.cluster {
        kubernetes::reflect(controller, api, node, reports).await
    }
    while reports.changed().await.is_ok() {
        let failing = reports.borrow().as_ref().map(|report| report.failing.clone()).unwrap_or_default();
        controller.store().set_failing(node, failing);
        controller.publish_objects();
    }
    std::future::pending().await
}

async fn converse(
    controller: &Arc<Controller>,
    node: &NodeName,
    mut channel: Channel<impl AsyncRead + AsyncWrite + Unpin>,
    reports: watch::Sender<Option<Report>>,
) -> anyhow::Result<!> {
    let (mut updates, mut authority, mut orders) =
        (controller.hub.follow_for(node), follow_authority(controller), Orders::new(controller, node));
    let (witness, mut trials) = (controller.witness(), Vec::new());
    let (mut questions, mut asked, mut unanswered) = (controller.switchboard.open(node), 0, BTreeMap::new());
    channel.send(&next_trust(&mut authority).await).await?;
    loop {
        let message = tokio::select! {
            trust = next_trust(&mut authority) => {
                channel.send(&trust).await?;
                continue;
            }
            update = updates.next() => {
                let mut all = vec![update];
                all.extend(std::iter::from_fn(|| updates.next().now_or_never()));
                channel.send_encoded(Vec::from_iter(all.iter().map(|update| update.encoded.clone()))).await?;
                let own = all[all.len() - 1].trials.get(node).map_or(&[][..], Vec::as_slice);
                if own != trials {
                    trials = own.to_vec();
                    channel.send(&FromController { trials: Some(trials.clone()), ..FromController::default() }).await?;
                }
                continue;
            }
            Some((question, reply)) = questions.recv() => {
                asked += 1;
                unanswered.insert(asked, reply);
                unanswered.retain(|_, reply| !reply.is_closed());
                channel.send(&FromController { question: Some((asked, json!(question))), ..FromController::default() }).await?;
                continue;
            }
            Some(draft) = orders.next() => {
                // It must know of a root before it is given a certificate under it.
                let (current, is_news) = {
                    let latest = authority.borrow_and_update();
                    (latest.clone(), latest.has_changed())
                };
                if is_news {
                    channel.send(&trust_of(&current)).await?;
                }
                let signed = Some(orders.finish(draft?, &current));
                channel.send(&FromController { signed, ..FromController::default() }).await?;
                continue;
            }
            message = channel.receive::<FromProxy>(), if orders.has_room() => message.with_context(|| format!("node {node}"))?,
        };
        if message.report.is_some() {
            reports.send_replace(message.report);
        }
        message.confirmation.into_iter().for_each(|confirmation| witness.record(node, confirmation));
        message.testimony.into_iter().for_each(|testimony| witness.testify(node, testimony));
        if let Some((number, answer)) = message.answer {
            let _ = unanswered.remove(&number).map(|reply| reply.send(answer));
        }
        message.notices.into_iter().for_each(|notice| controller.announce_notice(node, notice));
        message.sign.into_iter().for_each(|request| orders.place(request));
    }
}

fn follow_authority(controller: &Controller) -> watch::Receiver<Arc<Authority>> {
    let mut authority = controller.authority.subscribe();
    authority.mark_changed();
    authority
}

async fn next_trust(authority: &mut watch::Receiver<Arc<Authority>>) -> FromController {
    // The sender outlives every session.
    let _ = authority.changed().await;
    trust_of(&authority.borrow_and_update())
}

fn trust_of(authority: &Authority) -> FromController {
    FromController { trust: Some(authority.trust.clone()), ..FromController::default() }
}

/// A gateway has no node.
async fn authenticate(controller: &Controller, node: Option<&NodeName>, token: &str) -> anyhow::Result<()> {
    let node_tokens = match &controller.cluster {
        Cluster::Kubernetes(api) => return timeout(PATIENCE, api.review(node, token)).await?,
        Cluster::Folder { node_tokens } => node_tokens,
    };
    let path = node_tokens.join(node.map_or("_gateway", NodeName::as_str));
    let expected = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let expected = causeway_wire::control::token(&expected);
    ensure!(
        !expected.is_empty() && bool::from(expected.as_bytes().ct_eq(token.as_bytes())),
        "its token is not the one in {}",
        path.display()
    );
    Ok(())
}
