//! A service's endpoints, sorted into tiers as seen from one node. [`crate::balance`] chooses among them.

mod plan;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use self::plan::Plan;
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

/// Whether to reach a cluster's pods over IPv6: as `preferred`, unless it has only the other kind.
pub(crate) fn family_of<'a>(
    mut slices: impl Iterator<Item = &'a Arc<Slice>>,
    cluster: &ClusterName,
    preferred: bool,
) -> bool {
    preferred == slices.any(|slice| slice.key.cluster == *cluster && slice.ipv6 == preferred)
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
