//! The MSS for pods' own TCP to peered networks, which is not tunnelled but crosses the same links.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use causeway_model::tuning::{self, SAFE_MTU, USUAL_MTU};
use ipnet::IpNet;
use tokio::sync::watch;

use crate::controller::Local;
use crate::node::Node;

const REVIEW: Duration = Duration::from_millis(500);

pub type Clamps = Vec<(IpNet, u16)>;

pub async fn keep(node: &'static Node, local: watch::Sender<Local>) {
    let (mut seen, mut networks, mut due) = (Weak::new(), Vec::new(), Instant::now());
    loop {
        let mesh = node.mesh.load_full();
        if Instant::now() >= due && !std::mem::replace(&mut seen, Arc::downgrade(&mesh)).ptr_eq(&seen) {
            (networks, due) = (mesh.peered_networks(), Instant::now() + mesh.peered_networks_keep());
        }
        let mut clamps = Clamps::new();
        for network in &networks {
            // Something must be measured even if no tunnel ever goes there.
            for (name, address) in network.witnesses.iter().filter(|_| !node.pods.load().is_empty()) {
                node.paths.with(node, (&network.peer.name, name, *address), |_| ());
            }
            let mtu =
                node.paths.proven_mtu(&network.peer.name).unwrap_or(SAFE_MTU).min(network.peer.largest_mtu());
            clamps.extend(
                network
                    .ranges
                    .iter()
                    .filter(|_| mtu < USUAL_MTU)
                    .map(|range| (*range, tuning::tcp_mss(mtu, range.addr()))),
            );
        }
        local.send_if_modified(|local| std::mem::replace(&mut local.clamps, clamps.clone()) != clamps);
        drop(mesh);
        tokio::time::sleep(REVIEW).await;
    }
}
