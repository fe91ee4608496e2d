//! Which endpoints a connection tries, and in what order.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::{
    Audience, Backend, Balancing, ClusterName, Endpoint, Import, NodeName, Peer, Pod, PodUid, Readiness,
    Service, ServiceName, Slice, Topology, spread,
};

/// How many of a tier's endpoints one caller uses. It bounds that caller's tunnels, and its retries.
const SUBSET: usize = 32;

/// One place to try.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target<'a> {
    Pod {
        cluster: &'a ClusterName,
        pod: &'a Pod,
        port: u16,
    },
    /// Known to be unenrolled: dialled from the caller's own network namespace.
    Plain(SocketAddr),
}

/// Where the callers are.
pub(crate) struct Site<'a> {
    pub cluster: &'a ClusterName,
    pub node: &'a NodeName,
    pub zone: Option<&'a String>,
    pub peers: &'a [Peer],
}

/// All that is worked out ahead for one service.
#[derive(Debug, Clone, Default)]
pub(crate) struct Routes {
    ordinary: Vec<Route>,
    /// Where they differ: `internalTrafficPolicy` does not apply to external and load balancer addresses.
    external: Vec<Route>,
    clusterset: Vec<Route>,
    exported: HashMap<PodUid, Vec<Arc<Slice>>>,
}

/// The tiers behind one port of a service, best first. None is empty.
#[derive(Debug, Clone)]
pub struct Route {
    pub service: ServiceName,
    pub(crate) port: u16,
    pub(crate) affinity_seconds: Option<u32>,
    pub tiers: Vec<Tier>,
}

/// Endpoints that are equally good.
#[derive(Debug, Clone)]
pub struct Tier {
    pub remote: bool,
    ready: bool,
    /// By rank.
    members: Vec<Member>,
}

#[derive(Debug, Clone)]
struct Member {
    rank: u64,
    slice: Arc<Slice>,
    index: usize,
    port: u16,
}

impl<'a> Target<'a> {
    pub(crate) fn new(cluster: &'a ClusterName, backend: &'a Backend, port: u16) -> Self {
        match backend {
            Backend::Enrolled(pod) => Self::Pod { cluster, pod, port },
            Backend::Address(ip) => Self::Plain(SocketAddr::new(*ip, port)),
        }
    }

    /// Ranking by hash keeps neighbours together as pods come and go, and finds an endpoint that is listed
    /// twice while it moves between slices.
    pub(crate) fn rank(&self) -> u64 {
        match self {
            Self::Pod { cluster, pod, .. } => spread((cluster, &pod.uid)),
            Self::Plain(address) => spread(address),
        }
    }
}

impl Routes {
    pub(crate) fn build(
        service: Option<&Service>,
        import: Option<&Import>,
        slices: &[Arc<Slice>],
        site: &Site<'_>,
    ) -> Self {
        let mut routes = Self::default();
        let is_local = |slice: &Slice| slice.key.cluster == *site.cluster;
        if let Some(Service { name, ports, global, balancing, .. }) = service {
            let usable: Vec<_> =
                slices.iter().filter(|slice| is_local(slice) || (*global && slice.global)).collect();
            let build = |balancing| {
                ports.iter().map(|port| Route::build(name, *port, balancing, &usable, site)).collect()
            };
            routes.ordinary = build(*balancing);
            if balancing.node_local {
                routes.external = build(Balancing { node_local: false, ..*balancing });
            }
        }
        if let Some(import) = import.filter(|import| import.ip.is_some()) {
            let usable: Vec<_> =
                slices.iter().filter(|slice| import.clusters.contains(&slice.key.cluster)).collect();
            let ports = import.ports.iter().filter(|port| port.protocol == "TCP");
            routes.clusterset = ports
                .map(|port| Route::build(&import.name, port.port, import.balancing, &usable, site))
                .collect();
        }
        for slice in slices.iter().filter(|slice| is_local(slice) && slice.audience != Audience::Nobody) {
            for endpoint in &slice.endpoints {
                if let Backend::Enrolled(pod) = &endpoint.backend {
                    routes.exported.entry(pod.uid.clone()).or_default().push(slice.clone());
                }
            }
        }
        routes
    }

    pub(crate) fn ordinary(&self, port: u16, by_cluster_ip: bool) -> Option<&Route> {
        self.external.iter().filter(|_| !by_cluster_ip).chain(&self.ordinary).find(|route| route.port == port)
    }

    pub(crate) fn clusterset(&self, port: u16) -> Option<&Route> {
        self.clusterset.iter().find(|route| route.port == port)
    }

    pub(crate) fn exports(&self, pod: &PodUid, port: u16, to: &ClusterName) -> bool {
        let mut slices = self.exported.get(pod).into_iter().flatten();
        slices.any(|slice| {
            slice.audience.includes(to) && slice.ports.iter().any(|mapping| mapping.target == port)
        })
    }
}

impl Route {
    fn build(
        service: &ServiceName,
        port: u16,
        balancing: Balancing,
        slices: &[&Arc<Slice>],
        site: &Site<'_>,
    ) -> Self {
        let mut tiers = Vec::new();
        for readiness in [Readiness::Ready, Readiness::Draining] {
            let ready = readiness == Readiness::Ready;
            let mut local = members(slices, site.cluster, port, readiness);
            let mut add = |remote, members: Vec<Member>| {
                tiers.extend((!members.is_empty()).then_some(Tier { remote, ready, members }))
            };
            if balancing.node_local {
                local.retain(|member| {
                    member.topology().is_some_and(|topology| topology.node.as_ref() == Some(site.node))
                });
                add(false, local);
                continue;
            }
            if ready {
                add(false, take_hinted(&mut local, |hints| &hints.for_nodes, Some(site.node)));
                add(false, take_hinted(&mut local, |hints| &hints.for_zones, site.zone));
            }
            add(false, local);
            for peer in site.peers {
                let mut remote = members(slices, &peer.name, port, readiness);
                // Another cluster's address would mean some unrelated host here.
                remote.retain(|member| matches!(member.endpoint().backend, Backend::Enrolled(_)));
                add(true, remote);
            }
        }
        Self { service: service.clone(), port, affinity_seconds: balancing.affinity_seconds, tiers }
    }

    /// The endpoints whose tunnels this caller keeps warm, so that failing over costs no handshake.
    pub fn standbys(&self, caller: u64) -> impl Iterator<Item = Target<'_>> {
        self.tiers
            .iter()
            .skip(1)
            .filter(|tier| tier.remote)
            .flat_map(move |tier| tier.picks(caller, 0))
            .take(2)
    }

    /// The endpoint of this rank, if it is ready or nothing is.
    pub(crate) fn find(&self, rank: u64) -> Option<Target<'_>> {
        let mut tiers = self.tiers.iter().take_while(|tier| tier.ready == self.tiers[0].ready);
        tiers.find_map(|tier| {
            Some(tier.members[tier.members.binary_search_by_key(&rank, |member| member.rank).ok()?].target())
        })
    }
}

fn members(slices: &[&Arc<Slice>], cluster: &ClusterName, port: u16, readiness: Readiness) -> Vec<Member> {
    let mut members = Vec::new();
    for slice in slices.iter().filter(|slice| slice.key.cluster == *cluster) {
        let Some(port) = slice.target_port(port) else { continue };
        for (index, endpoint) in
            slice.endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.readiness == readiness)
        {
            members.push(Member {
                rank: Target::new(cluster, &endpoint.backend, port).rank(),
                slice: Arc::clone(slice),
                index,
                port,
            });
        }
    }
    members.sort_unstable_by_key(|member| member.rank);
    members.dedup_by_key(|member| member.rank);
    members
}

/// As in kube-proxy, hints count only if every endpoint has them.
fn take_hinted<T: PartialEq>(
    members: &mut Vec<Member>,
    hints: fn(&Topology) -> &Vec<T>,
    here: Option<&T>,
) -> Vec<Member> {
    let all_hinted =
        members.iter().all(|member| member.topology().is_some_and(|topology| !hints(topology).is_empty()));
    let Some(here) = here.filter(|_| all_hinted) else { return Vec::new() };
    members
        .extract_if(.., |member| member.topology().is_some_and(|topology| hints(topology).contains(here)))
        .collect()
}

impl Tier {
    /// The subset that belongs to `caller`, a well-spread number, rotated by `turn`.
    pub fn picks(&self, caller: u64, turn: usize) -> impl Iterator<Item = Target<'_>> {
        let count = self.members.len();
        let size = count.min(SUBSET);
        let start = ((u128::from(caller) * count as u128) >> 64) as usize;
        (0..size).map(move |step| self.members[(start + (turn % size + step) % size) % count].target())
    }
}

impl Member {
    fn endpoint(&self) -> &Endpoint {
        &self.slice.endpoints[self.index]
    }

    fn topology(&self) -> Option<&Topology> {
        self.endpoint().topology.as_deref()
    }

    fn target(&self) -> Target<'_> {
        Target::new(&self.slice.key.cluster, &self.endpoint().backend, self.port)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::Readiness::{Draining, Ready, Unready};
    use crate::fixtures::*;
    use crate::{Delta, Destination, Mesh};

    fn large(pods: std::ops::Range<usize>) -> Mesh {
        let names: Vec<_> = pods.map(|n| format!("p{n}")).collect();
        mesh(vec![slice("home", &names.iter().map(|name| (name.as_str(), Ready)).collect::<Vec<_>>())])
    }

    fn subset(mesh: &Mesh, caller: u64) -> BTreeSet<String> {
        route(mesh).tiers[0].picks(caller, 0).map(label).collect()
    }

    #[test]
    fn local_comes_first_then_peers_in_order_then_draining_pods() {
        let mesh = mesh(vec![
            slice("west", &[("w", Ready)]),
            slice("east", &[("e", Ready)]),
            slice("stranger", &[("s", Ready)]),
            slice("home", &[("h", Ready), ("old", Draining), ("sick", Unready)]),
        ]);
        assert_eq!(tiers(&mesh), [["h"], ["e"], ["w"], ["old"]]);
        assert_eq!(route(&mesh).standbys(7).map(label).collect::<Vec<_>>(), ["e", "w"]);
    }

    #[test]
    fn a_service_that_is_not_global_stays_at_home() {
        let mut mesh = mesh(vec![slice("home", &[("h", Unready)]), slice("east", &[("e", Ready)])]);
        let mut delta = Delta::default();
        delta.services.put.push(Arc::new(Service { global: false, ..service() }));
        mesh.apply(&delta);
        assert!(tiers(&mesh).is_empty());
    }

    #[test]
    fn a_peer_cannot_make_callers_dial_in_plaintext() {
        let mut remote = slice("east", &[("e", Ready)]);
        remote.endpoints[0].backend = Backend::Address("10.0.0.9".parse().unwrap());
        assert!(tiers(&mesh(vec![remote])).is_empty());
    }

    /// Each is a pod, its node, and the node and zone that it is hinted for.
    fn placed(pods: &[(&str, &str, Option<&str>, Option<&str>)]) -> Slice {
        let mut slice = slice("home", &pods.iter().map(|pod| (pod.0, Ready)).collect::<Vec<_>>());
        for (endpoint, (_, node, for_node, for_zone)) in slice.endpoints.iter_mut().zip(pods) {
            let for_nodes = for_node.iter().map(|node| node.parse().unwrap()).collect();
            let for_zones = for_zone.iter().map(|zone| zone.to_string()).collect();
            endpoint.topology = Some(Box::new(Topology { node: node.parse().ok(), for_nodes, for_zones }));
        }
        slice
    }

    #[test]
    fn hints_prefer_the_node_and_then_the_zone_unless_some_are_missing() {
        let (near, far) = (("b", "n2", Some("n2"), Some("zone-1")), ("c", "n3", Some("n3"), Some("zone-2")));
        assert_eq!(
            tiers(&mesh(vec![placed(&[("a", "node", Some("node"), Some("zone-1")), near, far])])),
            [["a"], ["b"], ["c"]]
        );
        assert_eq!(tiers(&mesh(vec![placed(&[("a", "node", None, None), near, far])])).len(), 1);
    }

    #[test]
    fn a_node_local_service_never_leaves_the_node_by_its_cluster_ip() {
        let local = placed(&[("here", "node", None, None), ("there", "n2", None, None)]);
        let (mut mesh, mut delta) = (mesh(vec![local, slice("east", &[("e", Ready)])]), Delta::default());
        delta.services.put.push(Arc::new(Service {
            balancing: Balancing { node_local: true, affinity_seconds: None },
            ..service()
        }));
        mesh.apply(&delta);
        assert_eq!(tiers(&mesh), [["here"]]);
        let Destination::Service(external) = mesh.resolve("20.0.0.1:80".parse().unwrap()) else { panic!() };
        assert_eq!(external.tiers[0].picks(0, 0).count(), 2);
    }

    #[test]
    fn an_export_alone_does_not_stand_behind_the_ordinary_address() {
        assert!(tiers(&mesh(vec![Slice { global: false, ..slice("east", &[("e", Ready)]) }])).is_empty());
    }

    #[test]
    fn an_endpoint_listed_twice_counts_once() {
        let mut second = slice("home", &[("a", Ready)]);
        second.key.name = "other".parse().unwrap();
        assert_eq!(tiers(&mesh(vec![slice("home", &[("a", Ready)]), second])), [["a"]]);
    }

    #[test]
    fn turns_visit_every_member_of_the_subset_first() {
        let mesh = large(0..500);
        let tier = &route(&mesh).tiers[0];
        let firsts: BTreeSet<_> =
            (0..SUBSET).filter_map(|turn| tier.picks(spread(1), turn).next().map(label)).collect();
        assert_eq!(firsts.len(), SUBSET);
        assert_eq!(firsts, subset(&mesh, spread(1)));
    }

    #[test]
    fn subsets_are_stable_under_churn_and_cover_the_service_evenly() {
        let (before, after) = (large(0..500), large(1..501));
        let mut callers_per_pod = BTreeMap::<_, usize>::new();
        for caller in (0..5000).map(spread) {
            let subset_before = subset(&before, caller);
            assert!(subset_before.difference(&subset(&after, caller)).count() <= 2);
            subset_before.into_iter().for_each(|pod| *callers_per_pod.entry(pod).or_default() += 1);
        }
        assert_eq!(callers_per_pod.len(), 500);
        assert!(callers_per_pod.values().all(|callers| (240..400).contains(callers)), "320 is even");
    }
}
