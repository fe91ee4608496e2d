//! The cluster's objects, whichever source they come from. A change is translated together with the rest of
//! its namespace, and only what differs is passed on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::{ClusterName, Delta, Inventory, Name, Namespace, Peer, Settings};
use ipnet::IpNet;

use crate::objects::{Key, Kind, Node, Object};
use crate::translate::{self, Scope};

pub struct Store {
    cluster: ClusterName,
    peers: Vec<Peer>,
    pod_ranges: Vec<IpNet>,
    ranges: Vec<IpNet>,
    nodes: BTreeMap<Name, Node>,
    namespaces: BTreeMap<Namespace, Translated>,
    changed: BTreeSet<Namespace>,
    settings: Option<Arc<Settings>>,
}

#[derive(Default)]
struct Translated {
    input: Scope,
    output: Inventory,
    /// Addresses that must be captured though no range covers them.
    strays: Vec<IpAddr>,
    warnings: Vec<String>,
}

impl Store {
    pub fn new(
        cluster: ClusterName,
        peers: Vec<Peer>,
        pod_ranges: Vec<IpNet>,
        service_ranges: &[IpNet],
    ) -> Self {
        let (nodes, namespaces, changed) = Default::default();
        let ranges = [&pod_ranges, service_ranges].concat();
        Self { cluster, peers, pod_ranges, ranges, nodes, namespaces, changed, settings: None }
    }

    pub fn put(&mut self, object: Object) {
        let Key { kind, namespace, name } = object.key();
        let changed = match object {
            Object::Node(node) => put(&mut self.nodes, name, node),
            Object::Namespace(new) => self.scope(&namespace).namespace.replace(new.clone()) != Some(new),
            Object::Pod(pod) => put(&mut self.scope(&namespace).pods, name, pod),
            Object::Service(service) => put(&mut self.scope(&namespace).services, name, service),
            Object::EndpointSlice(slice) => put(&mut self.scope(&namespace).slices, name, slice),
        };
        if changed {
            self.touch(kind, namespace);
        }
    }

    pub fn remove(&mut self, Key { kind, namespace, name }: &Key) {
        match kind {
            Kind::Node => drop(self.nodes.remove(name)),
            Kind::Namespace => self.scope(namespace).namespace = None,
            Kind::Pod => drop(self.scope(namespace).pods.remove(name)),
            Kind::Service => drop(self.scope(namespace).services.remove(name)),
            Kind::EndpointSlice => drop(self.scope(namespace).slices.remove(name)),
        }
        self.touch(*kind, namespace.clone());
    }

    /// What has changed in the model since the last call.
    pub fn delta(&mut self) -> Delta {
        let mut delta = Delta::default();
        for namespace in std::mem::take(&mut self.changed) {
            let Some(entry) = self.namespaces.get_mut(&namespace) else { continue };
            let (output, warnings) = translate::namespace(&self.cluster, &self.nodes, &entry.input);
            for warning in warnings.iter().filter(|warning| !entry.warnings.contains(warning)) {
                tracing::warn!(%namespace, "{warning}");
            }
            entry.output.diff(&output, &mut delta);
            entry.strays = strays(&output, &self.ranges);
            (entry.output, entry.warnings) = (output, warnings);
            if entry.input == Scope::default() {
                self.namespaces.remove(&namespace);
            }
        }
        let settings = Some(Arc::new(self.current_settings()));
        if settings != self.settings {
            delta.settings.clone_from(&settings);
            self.settings = settings;
        }
        delta
    }

    fn current_settings(&self) -> Settings {
        let strays = self.namespaces.values().flat_map(|entry| &entry.strays).map(|ip| IpNet::from(*ip));
        let enrolled = self.namespaces.iter().filter(|(_, entry)| entry.input.is_enrolled());
        Settings {
            peers: self.peers.clone(),
            captured: IpNet::aggregate(&self.ranges.iter().copied().chain(strays).collect()),
            pod_ranges: self.pod_ranges.clone(),
            enrolled_namespaces: enrolled.map(|(name, _)| name.clone()).collect(),
        }
    }

    fn scope(&mut self, namespace: &Namespace) -> &mut Scope {
        &mut self.namespaces.entry(namespace.clone()).or_default().input
    }

    fn touch(&mut self, kind: Kind, namespace: Namespace) {
        match kind {
            Kind::Node => self.changed.extend(self.namespaces.keys().cloned()),
            _ => drop(self.changed.insert(namespace)),
        }
    }
}

/// Returns whether anything changed.
fn put<T: PartialEq>(table: &mut BTreeMap<Name, T>, name: Name, new: T) -> bool {
    let changed = table.get(&name) != Some(&new);
    table.insert(name, new);
    changed
}

fn strays(inventory: &Inventory, ranges: &[IpNet]) -> Vec<IpAddr> {
    let pods =
        inventory.workloads.values().filter(|workload| workload.enrolled).flat_map(|workload| &workload.ips);
    let services =
        inventory.services.values().flat_map(|service| service.cluster_ips.iter().chain(&service.shared_ips));
    pods.chain(services).filter(|ip| !ranges.iter().any(|range| range.contains(*ip))).copied().collect()
}

#[cfg(test)]
mod tests;
