//! Sorting the endpoints of one Service's port into tiers.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::{Group, Member, Nearness, Preference, Route, Site, Target, Tier, family_of};
use crate::compact::exact;
use crate::http::Protocol;
use crate::http::rules::ServicePort;
use crate::{
    Backend, Balancing, ClusterName, Place, Readiness, ServiceName, Slice, Topology, Traffic, spread,
};

/// What the routes of a Service's ports, or an import's, have in common.
#[derive(Clone, Copy)]
pub(super) struct Plan<'a> {
    pub service: &'a ServiceName,
    pub balancing: Balancing,
    pub traffic: &'a Option<Arc<Traffic>>,
    pub slices: &'a [&'a Arc<Slice>],
    pub imported: bool,
    /// The family to use where a cluster has both.
    pub ipv6: bool,
    /// Whether this cluster is meant to have endpoints, though it may have none now.
    pub at_home: bool,
}

impl Plan<'_> {
    pub fn route(&self, port: u16, protocol: Option<Protocol>, site: &Site<'_>) -> Route {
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
