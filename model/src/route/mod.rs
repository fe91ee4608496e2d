//! A service's endpoints, sorted into tiers as seen from one node. [`crate::balance`] chooses among them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use crate::compact::exact;
use crate::http::Protocol;
use crate::http::rate::RateLimit;
use crate::http::rules::ServicePort;
use crate::http::tenancy::TenantRouting;
use crate::{
    Audience, Backend, Balancing, ClusterName, Endpoint, Evacuation, Import, NodeName, Peer, Place, Pod,
    PodUid, Readiness, Service, ServiceName, Slice, Topology, Traffic, spread,
};

/// How many of a group's healthy endpoints one caller uses. It bounds that caller's tunnels, and its retries.
pub(crate) const SUBSET: usize = 32;

/// One place to try.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target<'a> {
    Pod {
        cluster: &'a ClusterName,
        pod: &'a Pod,
        port: u16,
        ipv6: bool,
    },
    /// Known to be unenrolled: dialled from the caller's own network namespace.
    Plain(SocketAddr),
}

/// Where the callers are.
pub(crate) struct Site<'a> {
    pub cluster: &'a ClusterName,
    pub node: &'a NodeName,
    pub region: Place,
    pub zone: Option<&'a String>,
    pub peers: &'a [Peer],
}

/// All that is worked out ahead for one service.
#[derive(Debug, Clone, Default)]
pub(crate) struct Routes {
    ordinary: Vec<Route>,
    global: bool,
    /// Where they differ: `internalTrafficPolicy` does not apply to external and load balancer addresses.
    external: Vec<Route>,
    clusterset: Vec<Route>,
    /// In order.
    exported: Vec<(PodUid, Arc<Slice>)>,
}

/// The tiers behind one port of a service, in the order that they have until round trips are known.
#[derive(Debug, Clone)]
pub struct Route {
    port: ServicePort,
    pub protocol: Option<Protocol>,
    /// The same for as long as the route means the same thing.
    pub id: u64,
    ipv6: bool,
    pub(crate) affinity_seconds: Option<u32>,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) tiers: Vec<Tier>,
}

/// One cluster's endpoints in one region.
#[derive(Debug, Clone)]
pub(crate) struct Tier {
    pub key: u64,
    pub cluster: Place,
    pub region: Place,
    pub remote: bool,
    pub fenced: bool,
    pub nearness: Nearness,
    pub evacuations: Vec<Evacuation>,
    /// In order of preference.
    pub groups: Vec<Group>,
    /// Terminating but still serving.
    pub draining: Group,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Nearness {
    Home,
    SameRegion,
    OtherRegion,
}

/// Endpoints that are equally good.
#[derive(Debug, Clone)]
pub(crate) struct Group {
    pub preference: Preference,
    /// How many there would be if all were ready.
    pub listed: usize,
    /// By rank.
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Preference {
    /// Kubernetes has decided, by the Service's `trafficDistribution`.
    Hinted,
    Zone,
    None,
}

#[derive(Debug, Clone)]
pub(crate) struct Member {
    pub rank: u64,
    slice: Arc<Slice>,
    index: usize,
    port: u16,
}

impl<'a> Target<'a> {
    pub(crate) fn new(slice: &'a Slice, index: usize, port: u16) -> Self {
        match &slice.endpoints[index].backend {
            Backend::Enrolled(pod) => Self::Pod { cluster: &slice.key.cluster, pod, port, ipv6: slice.ipv6 },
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

impl fmt::Display for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod { cluster, pod, port, .. } => {
                write!(f, "port {port} of pod {} on {} in {cluster}", pod.uid, pod.node.name)
            }
            Self::Plain(address) => address.fmt(f),
        }
    }
}

impl Route {
    pub fn port(&self) -> &ServicePort {
        &self.port
    }

    pub fn service(&self) -> &ServiceName {
        &self.port.service
    }

    pub fn is_manual(&self) -> bool {
        self.traffic.manual
    }

    pub fn tenant_routing(&self) -> Option<&TenantRouting> {
        self.traffic.tenants.as_deref()
    }

    pub fn rate_limit(&self) -> Option<&RateLimit> {
        self.traffic.rate_limit.as_ref()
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
        if let Some(Service { name, ports, http_ports, cluster_ips, global, balancing, traffic, .. }) =
            service
        {
            let slices: Vec<_> =
                slices.iter().filter(|slice| is_local(slice) || (*global && slice.global)).collect();
            let build = |balancing| {
                let plan = Plan {
                    service: name,
                    balancing,
                    traffic,
                    slices: &slices,
                    imported: false,
                    ipv6: false,
                    at_home: true,
                };
                let families = [false, true]
                    .into_iter()
                    .filter(|ipv6| cluster_ips.iter().any(|ip| ip.is_ipv6() == *ipv6));
                let protocol =
                    |port| http_ports.iter().find(|(each, _)| *each == port).map(|(_, protocol)| *protocol);
                families
                    .flat_map(|ipv6| {
                        ports
                            .iter()
                            .map(move |port| Plan { ipv6, ..plan }.route(*port, protocol(*port), site))
                    })
                    .collect()
            };
            (routes.ordinary, routes.global) = (build(*balancing), *global);
            if balancing.node_local {
                routes.external = build(Balancing { node_local: false, ..*balancing });
            }
        }
        if let Some(Import { name, ports, clusters, balancing, traffic, .. }) =
            import.filter(|import| import.ip.is_some())
        {
            let slices: Vec<_> =
                slices.iter().filter(|slice| clusters.contains(&slice.key.cluster)).collect();
            let at_home = clusters.contains(site.cluster);
            let plan = Plan {
                service: name,
                balancing: *balancing,
                traffic,
                slices: &slices,
                imported: true,
                ipv6: false,
                at_home,
            };
            routes.clusterset = ports
                .iter()
                .filter(|port| port.protocol == "TCP")
                .map(|port| {
                    plan.route(port.port, port.app_protocol.as_deref().and_then(Protocol::named), site)
                })
                .collect();
        }
        for slice in slices.iter().filter(|slice| is_local(slice) && slice.audience != Audience::Nobody) {
            for endpoint in &slice.endpoints {
                if let Backend::Enrolled(pod) = &endpoint.backend {
                    routes.exported.push((pod.uid.clone(), slice.clone()));
                }
            }
        }
        routes.exported.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        Self { ordinary: exact(routes.ordinary), exported: exact(routes.exported), ..routes }
    }

    /// Whether some port has ready endpoints in `place`, and none elsewhere that are not being evacuated.
    pub(crate) fn depend_on(&self, place: &str, even_if_local: bool) -> bool {
        self.ordinary.iter().filter(|_| self.global || even_if_local).chain(&self.clusterset).any(|route| {
            let serving = route.tiers.iter().filter(|tier| tier.ready(0).any(|member| !member.is_failing()));
            let (there, elsewhere): (Vec<&Tier>, _) = serving.partition(|tier| tier.is_in(place));
            // In Manual mode only the next region would be used, whatever state it is in.
            let next = route.tiers.iter().find(|tier| !tier.is_in(place) && tier.evacuations.is_empty());
            let is_usable = |tier: &&Tier| {
                tier.evacuations.is_empty()
                    && (!route.traffic.manual || next.is_some_and(|next| next.region == tier.region))
            };
            !there.is_empty() && !elsewhere.iter().any(is_usable)
        })
    }

    /// Whether each port has a healthy endpoint in this cluster and region, on any node.
    pub(crate) fn are_served_at_home(&self) -> bool {
        let routes = if self.external.is_empty() { &self.ordinary } else { &self.external };
        let serves = |tier: &Tier| {
            tier.nearness == Nearness::Home
                && tier.ready(0).any(|member| {
                    !member.is_failing() || member.endpoint().failing.contains(&crate::TOO_SLOW)
                })
        };
        !routes.is_empty() && routes.iter().all(|route| route.tiers.iter().any(serves))
    }

    pub(crate) fn ordinary(&self, port: u16, ipv6: bool, by_cluster_ip: bool) -> Option<&Route> {
        let routes = self.external.iter().filter(|_| !by_cluster_ip).chain(&self.ordinary);
        routes.filter(|route| route.port.port == port).min_by_key(|route| route.ipv6 != ipv6)
    }

    pub(crate) fn clusterset(&self, port: u16) -> Option<&Route> {
        self.clusterset.iter().find(|route| route.port.port == port)
    }

    pub(crate) fn exports(&self, pod: &PodUid, port: u16, to: &ClusterName) -> bool {
        let from = &self.exported[self.exported.partition_point(|(uid, _)| uid < pod)..];
        from.iter().take_while(|(uid, _)| uid == pod).any(|(_, slice)| {
            slice.audience.includes(to) && slice.ports.iter().any(|mapping| mapping.target == port)
        })
    }
}

/// What the routes of a Service's ports, or an import's, have in common.
#[derive(Clone, Copy)]
struct Plan<'a> {
    service: &'a ServiceName,
    balancing: Balancing,
    traffic: &'a Option<Arc<Traffic>>,
    slices: &'a [&'a Arc<Slice>],
    imported: bool,
    /// The family to use where a cluster has both.
    ipv6: bool,
    /// Whether this cluster is meant to have endpoints, though it may have none now.
    at_home: bool,
}

impl Plan<'_> {
    fn route(&self, port: u16, protocol: Option<Protocol>, site: &Site<'_>) -> Route {
        static USUAL: LazyLock<Arc<Traffic>> = LazyLock::new(Arc::default);
        let (traffic, Balancing { affinity_seconds, node_local }) =
            (self.traffic.as_ref().unwrap_or(&USUAL), self.balancing);
        let peers = site.peers.iter().map(|peer| &peer.name).filter(|_| !node_local);
        let mut tiers: Vec<_> = std::iter::once(site.cluster)
            .chain(peers)
            .flat_map(|cluster| self.tiers(cluster, port, site))
            .collect();
        // A region that loses its last endpoint must not hand its traffic on by vanishing.
        for region in traffic.regions.iter().flatten().filter(|_| traffic.manual) {
            if tiers.iter().all(|tier| tier.region != *region) {
                let announced = self
                    .slices
                    .iter()
                    .flat_map(|slice| &slice.evacuations)
                    .find(|each| each.target == *region);
                tiers.push(Tier {
                    evacuations: announced.cloned().into_iter().collect(),
                    ..Tier::empty(region, region, Nearness::OtherRegion)
                });
            }
        }
        for tier in &mut tiers {
            let applying: Vec<_> =
                traffic.evacuations.iter().filter(|each| tier.is_in(&each.target)).cloned().collect();
            tier.evacuations.extend(applying);
        }
        let listed = |tier: &Tier| match &traffic.regions {
            Some(regions) if tier.nearness == Nearness::OtherRegion => {
                regions.iter().position(|region| *region == tier.region)
            }
            _ => Some(0),
        };
        tiers.retain(|tier| listed(tier).is_some());
        tiers.sort_by_key(|tier| (tier.nearness, listed(tier)));
        let id = spread((self.service, port, self.imported, node_local, self.ipv6));
        Route {
            port: ServicePort { service: self.service.clone(), imported: self.imported, port },
            protocol,
            id,
            ipv6: self.ipv6,
            affinity_seconds,
            traffic: protocol.map_or(traffic.clone(), |protocol| counting_requests(traffic, protocol)),
            tiers: exact(tiers),
        }
    }

    fn tiers(&self, cluster: &ClusterName, port: u16, site: &Site<'_>) -> Vec<Tier> {
        let remote = cluster != site.cluster;
        let ipv6 = family_of(self.slices.iter().copied(), cluster, self.ipv6);
        let slices =
            || self.slices.iter().filter(|slice| slice.key.cluster == *cluster && slice.ipv6 == ipv6);
        let unlabelled = if remote { cluster.as_str().into() } else { site.region.clone() };
        let mut regions = BTreeMap::<&Place, Vec<Member>>::new();
        let manual = self.traffic.as_ref().is_some_and(|traffic| traffic.manual && traffic.regions.is_none());
        let emptied = || slices().count() > 0 && slices().all(|slice| slice.endpoints.is_empty());
        if (remote && manual && emptied()) || (!remote && self.at_home) {
            regions.entry(&unlabelled).or_default();
        }
        for (slice, port) in slices().filter_map(|slice| Some((*slice, slice.target_port(port)?))) {
            for (index, endpoint) in slice.endpoints.iter().enumerate() {
                let on_node = || {
                    endpoint
                        .topology
                        .as_ref()
                        .is_some_and(|topology| topology.node.as_ref() == Some(site.node))
                };
                // Another cluster's address would mean some unrelated host here.
                let reachable = !remote || matches!(endpoint.backend, Backend::Enrolled(_));
                if reachable && (!self.balancing.node_local || on_node()) {
                    let rank = Target::new(slice, index, port).rank();
                    let member = Member { rank, slice: slice.clone(), index, port };
                    regions.entry(endpoint.region.as_ref().unwrap_or(&unlabelled)).or_default().push(member);
                }
            }
        }
        // Nobody knows where a pending pod will run.
        let pending = slices().map(|slice| slice.pending as usize).max().unwrap_or(0) / regions.len().max(1);
        let tier = |(region, mut members): (&Place, Vec<Member>)| {
            members.sort_unstable_by_key(|member| {
                (member.rank, member.endpoint().readiness != Readiness::Ready)
            });
            members.dedup_by_key(|member| member.rank);
            let draining =
                members.extract_if(.., |member| member.endpoint().readiness == Readiness::Draining).collect();
            let nearness = match (*region == site.region, remote) {
                (true, false) => Nearness::Home,
                (true, true) => Nearness::SameRegion,
                (false, _) => Nearness::OtherRegion,
            };
            let mut groups = if remote { Vec::new() } else { preferred(&mut members, nearness, site) };
            groups.push(Group {
                listed: members.len() + pending,
                ..Group::of_ready(Preference::None, members)
            });
            let announced = slices().take(1).flat_map(|slice| &slice.evacuations);
            Tier {
                remote,
                fenced: slices().all(|slice| slice.fenced),
                evacuations: announced
                    .filter(|each| remote && [cluster.as_str(), region].contains(&&*each.target))
                    .cloned()
                    .collect(),
                groups: exact(groups),
                draining: Group { preference: Preference::None, listed: 0, members: draining },
                ..Tier::empty(cluster.as_str(), region, nearness)
            }
        };
        regions.into_iter().map(tier).collect()
    }
}

/// On an HTTP port it is requests that take a host's places. Over HTTP/1.1 each also takes a connection.
fn counting_requests(traffic: &Arc<Traffic>, protocol: Protocol) -> Arc<Traffic> {
    let connections = traffic.max_connections_per_host.filter(|_| protocol == Protocol::Http1);
    match connections.into_iter().chain(traffic.max_requests_per_host).min() {
        same if same == traffic.max_connections_per_host => traffic.clone(),
        most => Arc::new(Traffic { max_connections_per_host: most, ..Traffic::clone(traffic) }),
    }
}

/// Whether to reach a cluster's pods over IPv6: as `preferred`, unless it has only the other kind.
pub(crate) fn family_of<'a>(
    mut slices: impl Iterator<Item = &'a Arc<Slice>>,
    cluster: &ClusterName,
    preferred: bool,
) -> bool {
    preferred == slices.any(|slice| slice.key.cluster == *cluster && slice.ipv6 == preferred)
}

/// Takes out the endpoints that come before the rest of their tier.
fn preferred(members: &mut Vec<Member>, nearness: Nearness, site: &Site<'_>) -> Vec<Group> {
    let hinted = [
        take_hinted(members, |hints| &hints.for_nodes, Some(site.node)),
        take_hinted(members, |hints| &hints.for_zones, site.zone),
    ];
    let mut groups: Vec<_> =
        hinted.into_iter().map(|members| Group::of_ready(Preference::Hinted, members)).collect();
    groups.retain(|group| group.listed > 0);
    // Nodes without zones carry a fault domain's number, which repeats from region to region.
    if let Some(zone) = site.zone.filter(|_| groups.is_empty() && nearness == Nearness::Home) {
        let in_zone =
            members.extract_if(.., |member| member.endpoint().zone.as_deref() == Some(zone)).collect();
        groups.extend(Some(Group::of_ready(Preference::Zone, in_zone)).filter(|group| group.listed > 0));
    }
    groups
}

/// As in kube-proxy, hints count only if every ready endpoint has them.
fn take_hinted<T: PartialEq>(
    members: &mut Vec<Member>,
    hints: fn(&Topology) -> &Vec<T>,
    here: Option<&T>,
) -> Vec<Member> {
    let has_hints = |member: &Member| member.topology().is_some_and(|topology| !hints(topology).is_empty());
    let Some(here) = here.filter(|_| members.iter().filter(|member| member.is_ready()).all(has_hints)) else {
        return Vec::new();
    };
    members
        .extract_if(.., |member| member.topology().is_some_and(|topology| hints(topology).contains(here)))
        .collect()
}

impl Tier {
    fn empty(cluster: &str, region: &Place, nearness: Nearness) -> Self {
        Self {
            key: spread((cluster, region)),
            cluster: cluster.into(),
            region: region.clone(),
            remote: false,
            fenced: false,
            nearness,
            evacuations: Vec::new(),
            groups: Vec::new(),
            draining: Group::of_ready(Preference::None, Vec::new()),
        }
    }

    /// Its ready endpoints, the caller's subset first.
    pub fn ready(&self, caller: u64) -> impl Iterator<Item = &Member> {
        self.groups.iter().flat_map(move |group| group.ring(caller))
    }

    pub fn find(&self, rank: u64) -> Option<&Member> {
        let found = |group: &Group| group.members.binary_search_by_key(&rank, |member| member.rank).ok();
        self.groups.iter().find_map(|group| group.members.get(found(group)?))
    }

    fn is_in(&self, place: &str) -> bool {
        *self.region == *place || *self.cluster == *place
    }
}

impl Group {
    fn of_ready(preference: Preference, mut members: Vec<Member>) -> Self {
        let listed = members.len();
        members.retain(Member::is_ready);
        Self { preference, listed, members: exact(members) }
    }

    /// Every member, starting from the place that belongs to `caller`, a well-spread number.
    pub fn ring(&self, caller: u64) -> impl Iterator<Item = &Member> {
        let (before, after) =
            self.members.split_at(((u128::from(caller) * self.members.len() as u128) >> 64) as usize);
        after.iter().chain(before)
    }
}

impl Member {
    pub(crate) fn zone(&self) -> Option<&Place> {
        self.endpoint().zone.as_ref()
    }

    pub fn target(&self) -> Target<'_> {
        Target::new(&self.slice, self.index, self.port)
    }

    /// By its own node's health check.
    pub fn is_failing(&self) -> bool {
        self.endpoint().failing.contains(&self.port)
    }

    fn is_ready(&self) -> bool {
        self.endpoint().readiness == Readiness::Ready
    }

    fn endpoint(&self) -> &Endpoint {
        &self.slice.endpoints[self.index]
    }

    fn topology(&self) -> Option<&Topology> {
        self.endpoint().topology.as_deref()
    }
}

#[cfg(test)]
mod tests;
