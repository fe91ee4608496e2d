//! The controller: it turns Kubernetes objects into the model, streams that to the cluster's proxies, signs
//! their certificates, and exchanges exported services with its peers.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::panic)]

mod config;
mod folder;
mod hub;
mod objects;
mod peering;
mod proxies;
mod server;
mod store;
mod translate;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use causeway_ca::{ClusterCa, ClusterSecret};
use tokio::net::TcpListener;

pub use config::{Config, PeerConfig};

struct Controller {
    config: Config,
    ca: ClusterCa,
    hub: hub::Hub,
}

pub async fn run(config: Config) -> anyhow::Result<()> {
    let peers = config.checked_peers()?;
    let secret = ClusterSecret::read(&config.ca)
        .context("cannot read the cluster's CA, which `causeway ca issue` makes")?;
    let ca = ClusterCa::new(&secret, SystemTime::now())
        .with_context(|| format!("cannot use the CA in {}", config.ca.display()))?;
    ensure!(
        ca.cluster() == config.cluster.as_str(),
        "the CA was issued for cluster {:?}, but this cluster is named \"{1}\"; correct the name, or run `causeway ca issue --cluster {1}`",
        ca.cluster(),
        config.cluster
    );

    let store =
        store::Store::new(config.cluster.clone(), peers, config.pod_ranges.clone(), &config.service_ranges);
    let mut folder = folder::Folder::open(&config.manifests, store)?;
    let controller = Arc::new(Controller { hub: hub::Hub::new(config.cluster.clone()), config, ca });
    controller.hub.publish_local(folder.delta());

    let listen = controller.config.listen;
    let listener = TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    tracing::info!(cluster = %controller.config.cluster, %listen, "controller ready");
    for peer in &controller.config.peers {
        tokio::spawn(peering::import(controller.clone(), peer.clone()));
    }
    tokio::spawn(server::serve(controller.clone(), listener));
    tokio::task::spawn_blocking(move || {
        loop {
            folder.wait_for_change();
            controller.hub.publish_local(folder.delta());
        }
    })
    .await?
}
