//! The networks that peers are on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::{Backend, Mesh, NodeName, Peer};

/// Prefix lengths to guess at, widest first. Guessing too wide costs a few bytes a packet.
const IPV4_GUESSES: [u8; 3] = [16, 20, 24];
const IPV6_GUESSES: [u8; 3] = [48, 56, 64];
const WITNESSES: usize = 2;

#[derive(Debug)]
pub struct PeeredNetwork {
    pub peer: Peer,
    pub ranges: Vec<IpNet>,
    /// Nodes to measure the path by.
    pub witnesses: Vec<(NodeName, IpAddr)>,
}

impl Mesh {
    /// How long [`Self::peered_networks`] may go without being worked out again, so that its cost in a second is flat.
    pub fn peered_networks_keep(&self) -> Duration {
        Duration::from_millis(self.service_count() as u64)
    }

    /// It costs as much as the mesh is large.
    pub fn peered_networks(&self) -> Vec<PeeredNetwork> {
        let mut nodes = BTreeMap::<_, BTreeSet<_>>::new();
        for slice in self.all_slices().filter(|slice| slice.key.cluster != *self.cluster()) {
            let pods = slice.endpoints.iter().filter_map(|endpoint| {
                if let Backend::Enrolled(pod) = &endpoint.backend { Some(pod) } else { None }
            });
            nodes
                .entry(&slice.key.cluster)
                .or_default()
                .extend(pods.filter_map(|pod| Some((&pod.node.name, self.address_of_node(&pod.node)?))));
        }
        let own: Vec<_> = self.node_addresses().collect();
        let around = |ip: IpAddr| {
            let guesses = if ip.is_ipv4() { IPV4_GUESSES } else { IPV6_GUESSES };
            let mut guesses = guesses.into_iter().filter_map(|length| IpNet::new(ip, length).ok());
            guesses.find(|range| !own.iter().any(|ip| range.contains(*ip))).map(|range| range.trunc())
        };
        let network = |peer: &Peer| {
            let nodes = nodes.get(&peer.name).into_iter().flatten();
            let ranges =
                nodes.clone().filter_map(|(_, ip)| around(*ip)).chain(peer.ranges.iter().copied()).collect();
            let witnesses = nodes.take(WITNESSES).map(|(name, ip)| ((*name).clone(), *ip)).collect();
            PeeredNetwork { peer: peer.clone(), ranges: IpNet::aggregate(&ranges), witnesses }
        };
        self.settings().peers.iter().map(network).collect()
    }
}
