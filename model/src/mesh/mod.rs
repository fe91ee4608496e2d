//! A proxy's view of the mesh. Cloning is cheap and shares structure, so workers read immutable snapshots
//! while the next one is built from a delta, at a cost that follows the delta and not the mesh.

mod change;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use rpds::HashTrieMapSync as Map;

use crate::clusterset::Member;
use crate::http::rate::Scope;
use crate::indexed::{Indexed, listed};
use crate::route::{Routes, Target};
use crate::stand_in;
use crate::tenants::{Page, Standing, Table, Tenant};
use crate::trial::Trial;
use crate::{
    Backend, ClusterName, Import, Namespace, NamespaceInfo, Node, NodeInfo, NodeName, Place, PodUid, Route,
    Service, ServiceName, Settings, Slice, Workload,
};

#[derive(Debug, Clone)]
pub struct Mesh {
    cluster: ClusterName,
    node: NodeName,
    settings: Arc<Settings>,
    zone_share: f32,
    lacks_ipv4: bool,
    is_partial: bool,
    namespaces: Indexed<NamespaceInfo>,
    nodes: Indexed<NodeInfo>,
    workloads: Indexed<Workload>,
    services: Indexed<Service>,
    imports: Indexed<Import>,
    slices: Map<ServiceName, Vec<Arc<Slice>>>,
    /// Worked out when first wanted, and from then on with each change. A node calls few of a large mesh's Services.
    routes: Map<ServiceName, OnceLock<Box<Routes>>>,
    /// The pods behind each imported headless Service.
    members: Map<ServiceName, Vec<Arc<Member>>>,
    aliases: Map<IpAddr, Arc<Member>>,
    tenants: Table,
    trials: Arc<[Arc<Trial>]>,
}

/// What a captured address stands for.
#[derive(Debug)]
pub enum Destination<'a> {
    Service(&'a Route),
    /// A pod in another cluster comes with the Service that exports it.
    Pod(Target<'a>, Option<&'a ServiceName>),
    /// Known not to be the mesh's business.
    Outside,
    /// A known Service with no such port.
    Closed,
    /// Perhaps too new to be known here. It must not be reached in plaintext.
    Unknown,
}

impl Mesh {
    /// The mesh as seen from one node.
    pub fn new(cluster: ClusterName, node: NodeName) -> Self {
        Self {
            cluster,
            node,
            settings: Arc::default(),
            zone_share: 1.0,
            lacks_ipv4: false,
            is_partial: false,
            namespaces: Indexed::new(|_| Vec::new()),
            nodes: Indexed::new(|node| node.addresses.clone()),
            workloads: Indexed::new(|workload| workload.ips.to_vec()),
            services: Indexed::new(|service| [&service.cluster_ips[..], &service.shared_ips].concat()),
            imports: Indexed::new(|import| import.ip.into_iter().map(IpAddr::V4).collect()),
            slices: Map::default(),
            routes: Map::default(),
            members: Map::default(),
            aliases: Map::default(),
            tenants: Table::default(),
            trials: Arc::default(),
        }
    }

    /// Until the next snapshot, a port that no known Service has may be that of one which has been lost.
    pub fn partial(self, is_partial: bool) -> Self {
        Self { is_partial, ..self }
    }

    pub fn cluster(&self) -> &ClusterName {
        &self.cluster
    }

    pub fn node(&self) -> &NodeName {
        &self.node
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Sharing a root is not enough: a cluster must be this one or a listed peer.
    pub fn trusts(&self, cluster: &ClusterName) -> bool {
        *cluster == self.cluster || self.settings.peer(cluster).is_some()
    }

    pub fn workload(&self, uid: &PodUid) -> Option<&Arc<Workload>> {
        self.workloads.by_key.get(uid)
    }

    pub(crate) fn workloads(&self) -> impl Iterator<Item = &Arc<Workload>> {
        self.workloads.by_key.values()
    }

    pub fn tenant_page(&self, index: u8) -> Option<&Arc<Page>> {
        self.tenants.page(index)
    }

    pub fn tenant_pages(&self) -> impl Iterator<Item = &Arc<Page>> {
        self.tenants.pages()
    }

    /// `None` unless its home is known and beyond dispute.
    pub fn home_of(&self, tenant: &Tenant) -> Option<&Standing> {
        self.tenants.standing_of(tenant)
    }

    pub(crate) fn is_on_roll(&self) -> bool {
        self.nodes.by_key.get(&self.node).is_some_and(|node| node.on_roll)
    }

    pub(crate) fn trial(&self, namespace: &Namespace) -> Option<&Trial> {
        self.trials.iter().map(Arc::as_ref).find(|trial| trial.namespace == *namespace)
    }

    pub(crate) fn namespace(&self, name: &Namespace) -> Option<&Arc<NamespaceInfo>> {
        self.namespaces.by_key.get(name)
    }

    pub(crate) fn service(&self, name: &ServiceName) -> Option<&Arc<Service>> {
        self.services.by_key.get(name)
    }

    /// The port that a cluster's pods serve one of the Service's ports on.
    pub(crate) fn remote_target(
        &self,
        service: &ServiceName,
        cluster: &ClusterName,
        port: u16,
    ) -> Option<u16> {
        listed(&self.slices, service)
            .iter()
            .filter(|slice| slice.key.cluster == *cluster)
            .find_map(|slice| slice.target_port(port))
    }

    /// A Service with no endpoints does not say which ports its pods would have.
    pub(crate) fn is_exported(&self, service: &ServiceName, port: u16, to: &ClusterName) -> bool {
        let slices = listed(&self.slices, service).iter();
        let shown = slices.filter(|slice| slice.key.cluster == self.cluster && slice.audience.includes(to));
        let mut ports = shown.clone().flat_map(|slice| &slice.ports).peekable();
        shown.count() > 0 && (ports.peek().is_none() || ports.any(|mapping| mapping.target == port))
    }

    pub(crate) fn local_pods_of(&self, service: &ServiceName) -> impl Iterator<Item = &Workload> {
        let local = listed(&self.slices, service).iter().filter(|slice| slice.key.cluster == self.cluster);
        local.flat_map(|slice| &slice.endpoints).filter_map(|endpoint| match &endpoint.backend {
            Backend::Enrolled(pod) => self.workload(&pod.uid).map(Arc::as_ref),
            Backend::Address(_) => None,
        })
    }

    pub(crate) fn routes(&self, service: &ServiceName) -> Option<&Routes> {
        Some(self.routes.get(service)?.get_or_init(|| self.build_routes(service).into()))
    }

    pub(crate) fn import(&self, service: &ServiceName) -> Option<(&Import, &[Arc<Member>])> {
        Some((self.imports.by_key.get(service)?, listed(&self.members, service)))
    }

    pub fn resolve(&self, address: SocketAddr) -> Destination<'_> {
        let (ip, port) = (stand_in::unembed(address.ip()), address.port());
        let (services, imports) = (self.services.at(ip), self.imports.at(ip));
        let by_service = services.iter().find_map(|service| {
            self.routes(&service.name)?.ordinary(port, address.is_ipv6(), service.cluster_ips.contains(&ip))
        });
        if let Some(route) = by_service.or_else(|| self.routes(&imports.first()?.name)?.clusterset(port)) {
            return Destination::Service(route);
        }
        if let Some(member) = self.aliases.get(&ip) {
            return Destination::Pod(member.target(port), Some(member.service()));
        }
        match self.workload_at(ip) {
            Some(workload) if workload.enrolled => Destination::Pod(
                Target::Pod { cluster: &self.cluster, pod: &workload.pod, port, ipv6: ip.is_ipv6() },
                None,
            ),
            Some(_) => Destination::Outside,
            None if !imports.is_empty()
                || services.iter().any(|service| service.cluster_ips.contains(&ip)) =>
            {
                Destination::Closed
            }
            None if self.is_partial || (services.is_empty() && self.nodes.at(ip).is_empty()) => {
                Destination::Unknown
            }
            None => Destination::Outside,
        }
    }

    /// Whether this is the cluster's DNS Service, or a node-local cache of it.
    pub fn is_name_server(&self, address: SocketAddr) -> bool {
        let is_cluster_dns = |service: &Arc<Service>| {
            (service.name.namespace.as_str(), service.name.name.as_str()) == ("kube-system", "kube-dns")
        };
        let node_local = matches!(address.ip(), IpAddr::V4(ip) if ip.is_link_local());
        address.port() == 53 && (node_local || self.services.at(address.ip()).iter().any(is_cluster_dns))
    }

    /// A hand-written endpoint may give a pod by its address alone. It is still tunnelled if it is enrolled,
    /// and not dialled at all until that is known.
    pub fn secure<'a>(&'a self, target: Target<'a>) -> Option<Target<'a>> {
        let Target::Plain(address) = target else { return Some(target) };
        match self.workload_at(address.ip()) {
            Some(workload) if workload.enrolled => Some(Target::Pod {
                cluster: &self.cluster,
                pod: &workload.pod,
                port: address.port(),
                ipv6: address.is_ipv6(),
            }),
            None if self.is_vacant(address.ip()) || !self.workloads.at(address.ip()).is_empty() => None,
            _ => Some(target),
        }
    }

    /// Whether this is an address for pods that no known pod or node has.
    pub(crate) fn is_vacant(&self, ip: IpAddr) -> bool {
        self.settings.pod_ranges.iter().any(|range| range.contains(&ip))
            && self.workloads.at(ip).is_empty()
            && self.nodes.at(ip).is_empty()
    }

    /// Of two pods that claim one address, an enrolled one wins: a wrong guess then fails, and never leaks. A
    /// node reports its own pods' addresses, so where two nodes both claim one, neither is believed.
    fn workload_at(&self, ip: IpAddr) -> Option<&Arc<Workload>> {
        let (claims, strength) = (self.workloads.at(ip), |pod: &Workload| (pod.enrolled, !pod.terminating));
        let best = claims.iter().max_by_key(|pod| strength(pod))?;
        let rival = |other: &Arc<Workload>| {
            strength(other) == (true, true) && other.pod.node.name != best.pod.node.name
        };
        (!claims.iter().any(rival)).then_some(best)
    }

    /// This node's region and zone.
    fn place(&self) -> (Option<Place>, Option<String>) {
        self.nodes
            .by_key
            .get(&self.node)
            .map(|node| (node.region.clone(), node.zone.clone()))
            .unwrap_or_default()
    }

    pub(crate) fn region(&self) -> Place {
        self.place().0.unwrap_or_else(|| self.cluster.as_str().into())
    }

    /// The part of the cluster's nodes that are in this node's zone.
    pub fn zone_share(&self) -> f32 {
        self.zone_share
    }

    /// How many nodes could call within a rate limit's scope. Other clusters are taken to be as large as this one.
    pub fn nodes_within(&self, scope: Scope) -> u32 {
        let nodes = match scope {
            Scope::PerNode => 1,
            Scope::PerCluster => self.nodes.by_key.size(),
            Scope::Global => self.nodes.by_key.size() * (1 + self.settings.peers.len()),
        };
        nodes.try_into().unwrap_or(u32::MAX)
    }

    /// The services that would have no ready endpoint left if `target` were evacuated, of those that have any
    /// there. Only those that span clusters count, unless `only` names some.
    pub fn stranded_by(&self, target: &str, only: &[ServiceName]) -> BTreeSet<&ServiceName> {
        let concerned = |name: &ServiceName| match only {
            [] => self.service(name).is_some_and(|service| service.global) || self.import(name).is_some(),
            _ => only.contains(name),
        };
        let is_stranded =
            |name| self.routes(name).is_some_and(|routes| routes.depend_on(target, !only.is_empty()));
        self.routes.keys().filter(|name| concerned(name) && is_stranded(name)).collect()
    }

    /// Whether any cluster or endpoint goes by this name.
    pub fn knows_place(&self, name: &str) -> bool {
        let mut endpoints = self.all_slices().flat_map(|slice| &slice.endpoints);
        name.parse().is_ok_and(|cluster| self.trusts(&cluster))
            || endpoints.any(|endpoint| endpoint.region.as_deref() == Some(name))
    }

    /// Where this node reaches another.
    pub fn address_of_node(&self, node: &Node) -> Option<IpAddr> {
        node.ipv6.filter(|_| self.lacks_ipv4).or(node.address)
    }

    pub(crate) fn service_count(&self) -> usize {
        self.slices.size()
    }

    pub(crate) fn all_slices(&self) -> impl Iterator<Item = &Arc<Slice>> {
        self.slices.values().flatten()
    }

    pub(crate) fn node_addresses(&self) -> impl Iterator<Item = &IpAddr> {
        self.nodes.by_ip.keys()
    }

    pub fn knows_service(&self, name: &ServiceName) -> bool {
        self.service(name).is_some() || self.import(name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Delta;
    use crate::Readiness::Ready;
    use crate::fixtures::*;

    fn pod_at(mesh: &Mesh, address: &str) -> Option<String> {
        match mesh.resolve(address.parse().unwrap()) {
            Destination::Pod(Target::Pod { pod, .. }, None) => Some(pod.uid.to_string()),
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
        assert!(matches!(resolve("10.244.9.9:10250"), Destination::Outside));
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
    fn a_node_cannot_take_an_address_from_another_nodes_pod() {
        let (mut mesh, mut thief) = (mesh(vec![]), workload("thief", "10.244.1.2", true));
        Arc::make_mut(&mut thief.pod.node).name = "stolen".parse().unwrap();
        put_workloads(&mut mesh, [workload("victim", "10.244.1.2", true), thief.clone()]);
        let address = "10.244.1.2:80".parse().unwrap();
        assert!(
            matches!(mesh.resolve(address), Destination::Unknown)
                && mesh.secure(Target::Plain(address)).is_none()
        );
        put_workloads(&mut mesh, [Workload { terminating: true, ..thief }]);
        assert_eq!(pod_at(&mesh, "10.244.1.2:80").as_deref(), Some("victim"));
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
    fn a_snapshot_reuses_what_is_held_and_removes_the_rest() {
        let mut mesh = mesh(vec![]);
        put_workloads(
            &mut mesh,
            [
                workload("a", "10.244.0.1", true),
                workload("b", "10.244.0.2", true),
                workload("c", "10.244.0.3", true),
            ],
        );
        let (uid, mut delta) = ("a".parse().unwrap(), snapshot(vec![]));
        let held = mesh.workload(&uid).unwrap().clone();
        delta.workloads.put =
            vec![workload("a", "10.244.0.1", true).into(), workload("b", "10.244.0.4", true).into()];
        mesh.reuse_in(&mut delta);
        mesh.apply(&delta);
        assert!(Arc::ptr_eq(&held, mesh.workload(&uid).unwrap()));
        let claims = [1, 2, 3, 4].map(|last| mesh.workloads.at([10, 244, 0, last].into()).len());
        assert_eq!((claims, mesh.workloads().count()), ([1, 0, 0, 1], 2));
    }

    #[test]
    fn dropping_a_peer_drops_its_endpoints() {
        let mut mesh = mesh(vec![slice("home", &[("a", Ready)]), slice("east", &[("b", Ready)])]);
        mesh.apply(&Delta { settings: Some(Arc::default()), ..Delta::default() });
        assert_eq!(tiers(&mesh), [["a"]]);
    }
}
