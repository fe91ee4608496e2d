//! Exchanging exported services. Each controller dials each of its peers and listens; nothing it hears is
//! passed on to another peer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;
use causeway_ca::tls::{self, Expect};
use causeway_model::{Audience, Changes, ClusterName, Delta, Export, ExportKey, Resource, SliceKey};
use causeway_wire::channel::{Channel, FROM_PEER};
use causeway_wire::control::{FromController, PEER_ALPN};
use causeway_wire::dial::{PATIENCE, Redial};
use serde::Serialize;
use serde::de::IgnoredAny;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use crate::{Controller, PeerConfig};

/// In bytes, more than a table of tenants can be.
const FULL_TABLE: usize = 128 << 20;

pub async fn import(controller: Arc<Controller>, config: PeerConfig) {
    let mut redial = Redial::default();
    loop {
        let session = listen_to(&controller, &config).await;
        controller
            .switchboard
            .note_peer(&config.peer.name, session.as_ref().err().map(|why| format!("{why:#}")));
        controller.hub.disconnected(&config.peer.name);
        controller.store().tenants.lose(&config.peer.name);
        redial.after(format!("peer {} at {}", config.peer.name, config.address), session).await;
    }
}

async fn listen_to(controller: &Controller, config: &PeerConfig) -> anyhow::Result<!> {
    let (peer, socket) = (&config.peer.name, config.address.connect().await?);
    let authority = controller.authority();
    let own = authority.ca.controller_svid(SystemTime::now())?;
    let (id, cluster) = (own.holder.id.clone(), peer.clone());
    let expect = Expect::new(authority.ca.roots(), move |server| {
        server.id == id && server.cluster == cluster.as_str()
    });
    let (stream, server) =
        timeout(PATIENCE, tls::connect(socket, "control.causeway".into(), PEER_ALPN, Some(&own), expect))
            .await??;
    let (mut channel, mut sizes) = (Channel::new(stream, FROM_PEER + FULL_TABLE), Sizes::default());
    loop {
        let message = tokio::select! {
            biased;
            error = controller.distrusts(&server.lineage) => return Err(error),
            message = channel.receive::<FromController>() => message?,
        };
        let Some(delta) = message.update else { continue };
        if !delta.replaces.is_empty() {
            tracing::info!(%peer, "peer connected");
            controller.switchboard.note_peer(peer, None);
        }
        let shared = imported(peer, &delta)?;
        sizes.record(&shared)?;
        ensure!(delta.tenants.put.iter().all(|page| page.is_sound()), "its table of tenants is malformed");
        controller.store().tenants.hear(peer, &delta);
        controller.hub.publish(peer, shared, None);
        if !delta.is_churn() {
            controller.changed.send_replace(());
        }
    }
}

/// How much a peer has exported, which every proxy here has to hold.
#[derive(Default)]
struct Sizes {
    started: bool,
    slices: HashMap<SliceKey, usize>,
    exports: HashMap<ExportKey, usize>,
    total: usize,
}

impl Sizes {
    fn record(&mut self, delta: &Delta) -> anyhow::Result<()> {
        if !delta.replaces.is_empty() {
            *self = Self { started: true, ..Self::default() };
        }
        // Or it could add to what its earlier sessions left.
        ensure!(self.started, "it did not start with a snapshot");
        weigh(&delta.slices, &mut self.slices, &mut self.total)?;
        weigh(&delta.exports, &mut self.exports, &mut self.total)?;
        ensure!(self.total <= FROM_PEER, "it exports over {} MiB", FROM_PEER >> 20);
        Ok(())
    }
}

fn weigh<R: Resource + Serialize>(
    changes: &Changes<R>,
    sizes: &mut HashMap<R::Key, usize>,
    total: &mut usize,
) -> serde_json::Result<()> {
    *total -= changes.remove.iter().filter_map(|key| sizes.remove(key)).sum::<usize>();
    for resource in &changes.put {
        let size = serde_json::to_vec(resource)?.len();
        *total = *total + size - sizes.insert(resource.key().clone(), size).unwrap_or(0);
    }
    Ok(())
}

/// A peer speaks only for its own slices and exports.
fn imported(peer: &ClusterName, delta: &Delta) -> anyhow::Result<Delta> {
    let owners =
        delta.slices.keys().map(|key| &key.cluster).chain(delta.exports.keys().map(|key| &key.cluster));
    for cluster in owners.chain(&delta.replaces) {
        ensure!(cluster == peer, "it spoke for cluster {cluster}");
    }
    Ok(Delta {
        replaces: delta.replaces.clone(),
        slices: delta.slices.clone(),
        exports: delta.exports.clone(),
        ..Delta::default()
    })
}

pub async fn export(
    controller: &Controller,
    peer: &ClusterName,
    mut channel: Channel<impl AsyncRead + AsyncWrite + Unpin>,
) -> anyhow::Result<!> {
    let (mut updates, mut known) = (controller.hub.follow(), Known::default());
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

/// What a peer has been sent. It never learns of the rest, not even by name.
#[derive(Default)]
struct Known {
    slices: HashSet<SliceKey>,
    exports: HashSet<ExportKey>,
}

/// The part of `delta` that `peer` may see.
fn exported(home: &ClusterName, peer: &ClusterName, delta: &Delta, known: &mut Known) -> Delta {
    let snapshot = delta.replaces.contains(home);
    if snapshot {
        *known = Known::default();
    }
    Delta {
        replaces: snapshot.then(|| home.clone()).into_iter().collect(),
        slices: visible(&delta.slices, &mut known.slices, |slice| {
            slice.exported_to(peer).filter(|_| slice.key.cluster == *home)
        }),
        exports: visible(&delta.exports, &mut known.exports, |export| {
            let shown = export.key.cluster == *home && export.audience.includes(peer);
            shown.then(|| Arc::new(Export { audience: Audience::Nobody, ..export.clone() }))
        }),
        tenants: delta.tenants.clone(),
        ..Delta::default()
    }
}

fn visible<R: Resource>(
    changes: &Changes<R>,
    known: &mut HashSet<R::Key>,
    view: impl Fn(&R) -> Option<Arc<R>>,
) -> Changes<R> {
    let mut visible = Changes {
        remove: changes.remove.iter().filter_map(|key| known.take(key)).collect(),
        put: Vec::new(),
    };
    for resource in &changes.put {
        match view(resource) {
            Some(shown) => {
                known.insert(resource.key().clone());
                visible.put.push(shown);
            }
            None => visible.remove.extend(known.take(resource.key())),
        }
    }
    visible
}

#[cfg(test)]
mod tests {
    use causeway_model::Slice;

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
        delta.slices.put.push(Arc::new(Slice {
            fenced: false,
            key,
            ports: vec![],
            endpoints: vec![],
            audience,
            global: true,
            pending: 0,
            ipv6: false,
            evacuations: vec![],
        }));
        delta
    }

    #[test]
    fn a_peer_may_export_only_so_much() {
        let (mut sizes, mut delta) = (Sizes::default(), put("east", Audience::Nobody));
        assert!(sizes.record(&delta).is_err());
        sizes.record(&Delta { replaces: vec![cluster("east")], ..Delta::default() }).unwrap();
        sizes.total = FROM_PEER - 200;
        (0..10).try_for_each(|_| sizes.record(&delta)).unwrap();
        Arc::make_mut(&mut delta.slices.put[0]).key.name = "b".parse().unwrap();
        assert!(sizes.record(&delta).unwrap_err().to_string().contains("over 64 MiB"));
    }

    #[test]
    fn a_peer_hears_only_of_this_clusters_exports_to_it() {
        let mut known = Known::default();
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
