//! Exchanging exported services. Each controller dials each of its peers and listens; nothing it hears is
//! passed on to another peer.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;
use causeway_ca::tls::{self, Expect};
use causeway_model::{ClusterName, Delta, SliceKey};
use causeway_wire::channel::{Channel, LARGE};
use causeway_wire::control::{FromController, PEER_ALPN};
use causeway_wire::dial::{PATIENCE, Redial};
use serde::de::IgnoredAny;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use crate::{Controller, PeerConfig};

pub async fn import(controller: Arc<Controller>, config: PeerConfig) {
    let mut redial = Redial::default();
    loop {
        let session = listen_to(&controller, &config).await;
        redial.after(format!("peer {} at {}", config.peer.name, config.address), session).await;
    }
}

async fn listen_to(controller: &Controller, config: &PeerConfig) -> anyhow::Result<Infallible> {
    let (peer, socket) = (&config.peer.name, config.address.connect().await?);
    let own = controller.ca.controller_svid(SystemTime::now())?;
    let (id, cluster) = (own.holder.id.clone(), peer.clone());
    let expect = Expect::new(controller.ca.roots(), move |server| {
        server.id == id && server.cluster == cluster.as_str()
    });
    let (stream, _) =
        timeout(PATIENCE, tls::connect(socket, "control.causeway".into(), PEER_ALPN, Some(&own), expect))
            .await??;
    let mut channel = Channel::new(stream, LARGE);
    loop {
        let Some(delta) = channel.receive::<FromController>().await?.update else { continue };
        if !delta.replaces.is_empty() {
            tracing::info!(%peer, "peer connected");
        }
        controller.hub.publish(peer, imported(peer, &delta)?);
    }
}

/// A peer speaks only for its own slices.
fn imported(peer: &ClusterName, delta: &Delta) -> anyhow::Result<Delta> {
    let slices = delta.slices.put.iter().map(|slice| &slice.key).chain(&delta.slices.remove);
    for cluster in slices.map(|key| &key.cluster).chain(&delta.replaces) {
        ensure!(cluster == peer, "it spoke for cluster {cluster}");
    }
    Ok(Delta { replaces: delta.replaces.clone(), slices: delta.slices.clone(), ..Delta::default() })
}

pub async fn export(
    controller: &Controller,
    peer: &ClusterName,
    mut channel: Channel<impl AsyncRead + AsyncWrite + Unpin>,
) -> anyhow::Result<Infallible> {
    let (mut updates, mut known) = (controller.hub.follow(), HashSet::new());
    loop {
        tokio::select! {
            update = updates.next() => {
                let delta = exported(&controller.config.cluster, peer, &update.delta, &mut known);
                if !delta.is_empty() {
                    channel.send(&FromController::update(Arc::new(delta))).await?;
                }
            }
            message = channel.receive::<IgnoredAny>() => drop(message?),
        }
    }
}

/// The part of `delta` that `peer` may see. `known` is what it has been sent: it never learns of the rest,
/// not even by name.
fn exported(home: &ClusterName, peer: &ClusterName, delta: &Delta, known: &mut HashSet<SliceKey>) -> Delta {
    let mut visible = Delta::default();
    if delta.replaces.contains(home) {
        visible.replaces.push(home.clone());
        known.clear();
    }
    visible.slices.remove.extend(delta.slices.remove.iter().filter_map(|key| known.take(key)));
    for slice in delta.slices.put.iter().filter(|slice| slice.key.cluster == *home) {
        match slice.exported_to(peer) {
            Some(slice) => {
                known.insert(slice.key.clone());
                visible.slices.put.push(slice);
            }
            None => visible.slices.remove.extend(known.take(&slice.key)),
        }
    }
    visible
}

#[cfg(test)]
mod tests {
    use causeway_model::{Audience, Slice};

    use super::*;

    fn cluster(name: &str) -> ClusterName {
        name.parse().unwrap()
    }

    fn put(owner: &str, audience: Audience) -> Delta {
        let key = SliceKey {
            service: "shop/cart".parse().unwrap(),
            cluster: cluster(owner),
            name: "a".parse().unwrap(),
        };
        let mut delta = Delta::default();
        delta.slices.put.push(Arc::new(Slice { key, ports: vec![], endpoints: vec![], audience }));
        delta
    }

    #[test]
    fn a_peer_hears_only_of_this_clusters_exports_to_it() {
        let mut known = HashSet::new();
        let mut export = |delta| {
            let slices = exported(&cluster("home"), &cluster("east"), &delta, &mut known).slices;
            (slices.put.len(), slices.remove.len())
        };
        assert_eq!(export(put("home", Audience::Nobody)), (0, 0));
        assert_eq!(export(put("west", Audience::AllPeers)), (0, 0));
        assert_eq!(export(put("home", Audience::AllPeers)), (1, 0));
        assert_eq!(export(put("home", Audience::Only([cluster("west")].into()))), (0, 1));
    }

    #[test]
    fn a_peer_cannot_speak_for_another_cluster_or_change_settings() {
        let east = cluster("east");
        assert!(imported(&east, &put("west", Audience::Nobody)).is_err());
        assert!(imported(&east, &Delta { replaces: vec![cluster("home")], ..Delta::default() }).is_err());
        let with_settings = Delta { settings: Some(Arc::default()), ..put("east", Audience::Nobody) };
        assert_eq!(imported(&east, &with_settings).unwrap(), put("east", Audience::Nobody));
    }
}
