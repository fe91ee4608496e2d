//! A proxy's view of the mesh. Cloning is cheap and shares structure, so workers read immutable snapshots
//! while the next one is built from a delta, at a cost that follows the delta and not the mesh.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rpds::HashTrieMapSync as Map;

use crate::route::{Routes, Target};
use crate::{
    Backend, ClusterName, Delta, PodUid, Route, Service, ServiceName, Settings, Slice, SliceKey, Workload,
};

#[derive(Debug, Clone)]
pub struct Mesh {
    cluster: ClusterName,
    settings: Arc<Settings>,
    workloads: Map<PodUid, Arc<Workload>>,
    services: Map<ServiceName, Arc<Service>>,
    slices: Map<ServiceName, Vec<Arc<Slice>>>,
    routes: Map<ServiceName, Routes>,
    // Lists, because a new pod can be given an address before the old one is reported gone, and Services
    // can share a load balancer.
    workloads_by_ip: Map<IpAddr, Vec<Arc<Workload>>>,
    services_by_ip: Map<IpAddr, Vec<Arc<Service>>>,
}

/// What a captured address stands for.
#[derive(Debug)]
pub enum Destination<'a> {
    Service(&'a Route),
    Pod(Target<'a>),
    /// Known not to be the mesh's business.
    Outside,
    /// A known Service with no such port.
    Closed,
    /// Perhaps too new to be known here. It must not be reached in plaintext.
    Unknown,
}

impl Mesh {
    pub fn new(cluster: ClusterName) -> Self {
        Self {
            cluster,
            settings: Arc::default(),
            workloads: Map::default(),
            services: Map::default(),
            slices: Map::default(),
            routes: Map::default(),
            workloads_by_ip: Map::default(),
            services_by_ip: Map::default(),
        }
    }

    pub fn cluster(&self) -> &ClusterName {
        &self.cluster
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Sharing a root is not enough: a cluster must be this one or a listed peer.
    pub fn trusts(&self, cluster: &ClusterName) -> bool {
        *cluster == self.cluster || self.settings.peer(cluster).is_some()
    }

    pub fn workload(&self, uid: &PodUid) -> Option<&Arc<Workload>> {
        self.workloads.get(uid)
    }

    pub(crate) fn routes(&self, service: &ServiceName) -> Option<&Routes> {
        self.routes.get(service)
    }

    pub fn resolve(&self, address: SocketAddr) -> Destination<'_> {
        let (ip, port) = (address.ip(), address.port());
        let services = self.services_by_ip.get(&ip).map_or(&[][..], Vec::as_slice);
        if let Some(route) = services.iter().find_map(|service| self.routes(&service.name)?.port(port)) {
            return Destination::Service(route);
        }
        match self.workload_at(ip) {
            Some(workload) if workload.enrolled => {
                Destination::Pod(Target::Pod { cluster: &self.cluster, pod: &workload.pod, port })
            }
            Some(_) => Destination::Outside,
            None if services.is_empty() => Destination::Unknown,
            None if services.iter().any(|service| service.cluster_ips.contains(&ip)) => Destination::Closed,
            None => Destination::Outside,
        }
    }

    /// A hand-written endpoint may give a pod by its address alone. It is still tunnelled if it is enrolled,
    /// and not dialled at all until that is known.
    pub fn secure<'a>(&'a self, target: Target<'a>) -> Option<Target<'a>> {
        let Target::Plain(address) = target else { return Some(target) };
        match self.workload_at(address.ip()) {
            Some(workload) if workload.enrolled => {
                Some(Target::Pod { cluster: &self.cluster, pod: &workload.pod, port: address.port() })
            }
            None if self.settings.pod_ranges.iter().any(|range| range.contains(&address.ip())) => None,
            _ => Some(target),
        }
    }

    /// Of two pods that claim one address, an enrolled one wins: a wrong guess then fails, and never leaks.
    fn workload_at(&self, ip: IpAddr) -> Option<&Arc<Workload>> {
        self.workloads_by_ip
            .get(&ip)?
            .iter()
            .max_by_key(|workload| (workload.enrolled, !workload.terminating))
    }

    pub fn apply(&mut self, delta: &Delta) {
        let mut stale = BTreeSet::new();
        if delta.replaces.contains(&self.cluster) {
            let (settings, slices) = (self.settings.clone(), self.slices.clone());
            *self = Self { settings, slices, ..Self::new(self.cluster.clone()) };
        }
        let mut peers_changed = false;
        if let Some(settings) = &delta.settings {
            peers_changed = settings.peers != self.settings.peers;
            self.settings = settings.clone();
        }
        if peers_changed {
            stale.extend(self.services.keys().cloned());
        }
        if peers_changed || !delta.replaces.is_empty() {
            let held = self.slices.values().flatten().map(|slice| &slice.key);
            let gone = held.filter(|key| delta.replaces.contains(&key.cluster) || !self.trusts(&key.cluster));
            for key in gone.cloned().collect::<Vec<_>>() {
                self.remove_slice(&key);
                stale.insert(key.service);
            }
        }

        for uid in delta.workloads.remove.iter().chain(delta.workloads.put.iter().map(|new| &new.pod.uid)) {
            self.remove_workload(uid);
        }
        for workload in &delta.workloads.put {
            workload.ips.iter().for_each(|ip| list(&mut self.workloads_by_ip, ip, workload));
            self.workloads.insert_mut(workload.pod.uid.clone(), workload.clone());
        }

        for name in delta.services.remove.iter().chain(delta.services.put.iter().map(|new| &new.name)) {
            self.remove_service(name);
            stale.insert(name.clone());
        }
        for service in &delta.services.put {
            addresses(service).for_each(|ip| list(&mut self.services_by_ip, ip, service));
            self.services.insert_mut(service.name.clone(), service.clone());
        }

        for key in delta.slices.remove.iter().chain(delta.slices.put.iter().map(|new| &new.key)) {
            self.remove_slice(key);
            stale.insert(key.service.clone());
        }
        for slice in &delta.slices.put {
            list(&mut self.slices, &slice.key.service, slice);
        }

        stale.into_iter().for_each(|name| self.rebuild_routes(name));
    }

    fn remove_workload(&mut self, uid: &PodUid) {
        let Some(old) = self.workloads.get(uid).cloned() else { return };
        self.workloads.remove_mut(uid);
        old.ips.iter().for_each(|ip| unlist(&mut self.workloads_by_ip, ip, |held| held.pod.uid == *uid));
    }

    fn remove_service(&mut self, name: &ServiceName) {
        let Some(old) = self.services.get(name).cloned() else { return };
        self.services.remove_mut(name);
        addresses(&old).for_each(|ip| unlist(&mut self.services_by_ip, ip, |held| held.name == *name));
    }

    fn remove_slice(&mut self, key: &SliceKey) {
        unlist(&mut self.slices, &key.service, |held| held.key == *key);
    }

    fn rebuild_routes(&mut self, name: ServiceName) {
        let Some(service) = self.services.get(&name) else {
            self.routes.remove_mut(&name);
            return;
        };
        let slices = self.slices.get(&name).map_or(&[][..], Vec::as_slice);
        self.routes.insert_mut(name, Routes::build(service, slices, &self.cluster, &self.settings.peers));
    }
}

impl Backend {
    pub(crate) fn uid(&self) -> Option<&PodUid> {
        match self {
            Self::Enrolled(pod) => Some(&pod.uid),
            Self::Address(_) => None,
        }
    }
}

fn addresses(service: &Service) -> impl Iterator<Item = &IpAddr> {
    service.cluster_ips.iter().chain(&service.shared_ips)
}

fn list<K: Clone + Eq + std::hash::Hash, V>(index: &mut Map<K, Vec<Arc<V>>>, key: &K, value: &Arc<V>) {
    match index.get_mut(key) {
        Some(values) => values.push(value.clone()),
        None => index.insert_mut(key.clone(), vec![value.clone()]),
    }
}

fn unlist<K: Clone + Eq + std::hash::Hash, V>(
    index: &mut Map<K, Vec<Arc<V>>>,
    key: &K,
    is_it: impl Fn(&V) -> bool,
) {
    let Some(values) = index.get_mut(key) else { return };
    values.retain(|value| !is_it(value));
    if values.is_empty() {
        index.remove_mut(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Readiness::Ready;
    use crate::fixtures::*;

    fn pod_at(mesh: &Mesh, address: &str) -> Option<String> {
        match mesh.resolve(address.parse().unwrap()) {
            Destination::Pod(Target::Pod { pod, .. }) => Some(pod.uid.to_string()),
            _ => None,
        }
    }

    #[test]
    fn addresses_resolve_by_what_is_known_of_them() {
        let mut mesh = mesh(vec![]);
        put_workloads(&mut mesh, [workload("in", "10.244.1.2", true), workload("out", "10.244.1.3", false)]);
        let resolve = |address: &str| mesh.resolve(address.parse().unwrap());
        assert!(matches!(resolve("10.96.0.1:80"), Destination::Service(_)));
        assert!(matches!(resolve("20.0.0.1:80"), Destination::Service(_)));
        assert!(matches!(resolve("10.96.0.1:81"), Destination::Closed));
        assert!(matches!(resolve("20.0.0.1:81"), Destination::Outside));
        assert!(matches!(resolve("10.244.1.3:80"), Destination::Outside));
        assert!(matches!(resolve("10.244.1.4:80"), Destination::Unknown));
        assert_eq!(pod_at(&mesh, "10.244.1.2:80").as_deref(), Some("in"));
    }

    #[test]
    fn a_reused_address_outlives_the_removal_of_its_old_pod() {
        let mut mesh = mesh(vec![]);
        put_workloads(&mut mesh, [workload("old", "10.244.1.2", true), workload("new", "10.244.1.2", true)]);
        let before = mesh.clone();
        let mut delta = Delta::default();
        delta.workloads.remove.push("new".parse().unwrap());
        mesh.apply(&delta);
        assert_eq!(pod_at(&mesh, "10.244.1.2:80").as_deref(), Some("old"));
        assert_eq!(pod_at(&before, "10.244.1.2:80").as_deref(), Some("new"), "snapshots never change");
    }

    #[test]
    fn a_contested_address_is_never_treated_as_plaintext() {
        let mut mesh = mesh(vec![]);
        put_workloads(&mut mesh, [workload("in", "10.244.1.2", true), workload("out", "10.244.1.2", false)]);
        assert_eq!(pod_at(&mesh, "10.244.1.2:80").as_deref(), Some("in"));
        let secure = |address: &str| mesh.secure(Target::Plain(address.parse().unwrap())).map(label);
        assert_eq!(secure("10.244.1.2:80").as_deref(), Some("in"));
        assert_eq!(secure("10.244.1.9:80"), None);
        assert_eq!(secure("10.1.0.9:80").as_deref(), Some("10.1.0.9:80"));
    }

    #[test]
    fn a_snapshot_keeps_the_peers_it_does_not_name() {
        let mut mesh = mesh(vec![slice("home", &[("a", Ready)]), slice("east", &[("b", Ready)])]);
        mesh.apply(&snapshot(vec![]));
        assert_eq!(tiers(&mesh), [["b"]]);
        mesh.apply(&Delta { replaces: vec!["east".parse().unwrap()], ..Delta::default() });
        assert!(tiers(&mesh).is_empty());
    }

    #[test]
    fn dropping_a_peer_drops_its_endpoints() {
        let mut mesh = mesh(vec![slice("home", &[("a", Ready)]), slice("east", &[("b", Ready)])]);
        mesh.apply(&Delta { settings: Some(Arc::default()), ..Delta::default() });
        assert_eq!(tiers(&mesh), [["a"]]);
    }
}
