//! Which addresses the proxies capture.

use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::stand_in::in_both_families;
use causeway_model::{CLUSTERSET_IPS, Inventory, POD_ALIASES, Settings, Workload};
use ipnet::IpNet;

use super::Store;
use crate::Ranges;
use crate::objects::Kind;

impl Store {
    pub(super) fn known_ranges(&self) -> Ranges {
        let declared = |kind| {
            self.declared.iter().filter(move |(key, _)| key.kind == kind).flat_map(|(_, ranges)| ranges)
        };
        let of_nodes = self.nodes.values().flat_map(|node| &node.spec.pod_cidrs);
        let either = |configured: &Vec<_>, learned| {
            IpNet::aggregate(if configured.is_empty() { learned } else { configured })
        };
        Ranges {
            pods: either(
                &self.configured.pods,
                &declared(Kind::NodeNetworkConfig).chain(of_nodes).copied().collect(),
            ),
            services: either(&self.configured.services, &declared(Kind::ServiceCidr).copied().collect()),
        }
    }

    pub(super) fn current_settings(&self) -> Settings {
        let all = || self.namespaces.values().map(|entry| &entry.strays).chain([&self.ranges]);
        let pod_ranges = IpNet::aggregate(&all().flat_map(|ranges| &ranges.pods).copied().collect());
        let others = all()
            .flat_map(|ranges| &ranges.services)
            .copied()
            .chain([CLUSTERSET_IPS, POD_ALIASES].into_iter().flat_map(in_both_families));
        let enrolled = self.scopes().filter(|(_, scope)| scope.is_enrolled());
        Settings {
            peers: self.peers.clone(),
            captured: IpNet::aggregate(&others.chain(pod_ranges.iter().copied()).collect()),
            pod_ranges,
            enrolled_namespaces: enrolled.map(|(name, _)| name.clone()).collect(),
            evacuated: self
                .orders
                .iter()
                .map(|order| (order.evacuation.target.clone(), order.service.clone()))
                .collect(),
        }
    }
}

/// What must be captured though no known range covers it.
pub(super) fn strays<'a>(
    workloads: impl Iterator<Item = &'a Arc<Workload>>,
    inventory: &Inventory,
    known: &Ranges,
) -> Ranges {
    let uncovered = |ip: &&IpAddr| !known.pods.iter().chain(&known.services).any(|range| range.contains(*ip));
    let around = |ip: IpAddr, prefix| IpNet::new(ip, prefix).map_or(ip.into(), |net| net.trunc());
    let pods = workloads.flat_map(|workload| {
        workload.ips.iter().filter(uncovered).filter_map(|ip| {
            // Away from the nodes' own network, a pod's neighbours are pods. Capturing them ahead of time
            // leaves no moment in which a new one is called in plaintext.
            let in_overlay = ip.is_ipv4()
                && workload.pod.node.address.is_some_and(|node| !around(*ip, 16).contains(&node));
            if in_overlay { Some(around(*ip, 24)) } else { workload.enrolled.then(|| IpNet::from(*ip)) }
        })
    });
    let services =
        inventory.services.values().flat_map(|service| service.cluster_ips.iter().chain(&service.shared_ips));
    Ranges {
        pods: IpNet::aggregate(&pods.collect()),
        services: services.filter(uncovered).map(|ip| IpNet::from(*ip)).collect(),
    }
}
