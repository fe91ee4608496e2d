//! Which endpoints a connection tries, and in what order.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::{
    Audience, Backend, ClusterName, Peer, Pod, PodUid, Readiness, Service, ServiceName, Slice, spread,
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

/// All that is worked out ahead for one service.
#[derive(Debug, Clone)]
pub(crate) struct Routes {
    ports: Vec<Route>,
    exported: HashMap<PodUid, Vec<Arc<Slice>>>,
}

/// The tiers behind one port of a service, best first. None is empty.
#[derive(Debug, Clone)]
pub struct Route {
    pub service: ServiceName,
    port: u16,
    pub tiers: Vec<Tier>,
}

/// Endpoints that are equally good.
#[derive(Debug, Clone)]
pub struct Tier {
    pub remote: bool,
    members: Vec<Member>,
}

#[derive(Debug, Clone)]
struct Member {
    slice: Arc<Slice>,
    index: usize,
    port: u16,
}

impl Routes {
    pub(crate) fn build(
        service: &Service,
        slices: &[Arc<Slice>],
        home: &ClusterName,
        peers: &[Peer],
    ) -> Self {
        let peers = peers.iter().map(|peer| &peer.name).filter(|_| service.global);
        let clusters: Vec<_> = std::iter::once(home).chain(peers).collect();
        let route = |&port: &u16| {
            let tiers = [Readiness::Ready, Readiness::Draining].into_iter().flat_map(|readiness| {
                clusters.iter().filter_map(move |&cluster| {
                    let slices = slices.iter().filter(|slice| slice.key.cluster == *cluster);
                    Tier::build(slices, port, readiness, cluster != home)
                })
            });
            Route { service: service.name.clone(), port, tiers: tiers.collect() }
        };

        let mut exported = HashMap::<_, Vec<_>>::new();
        for slice in
            slices.iter().filter(|slice| slice.key.cluster == *home && slice.audience != Audience::Nobody)
        {
            for uid in slice.endpoints.iter().filter_map(|endpoint| endpoint.backend.uid()) {
                exported.entry(uid.clone()).or_default().push(slice.clone());
            }
        }
        Self { ports: service.ports.iter().map(route).collect(), exported }
    }

    pub(crate) fn port(&self, port: u16) -> Option<&Route> {
        self.ports.iter().find(|route| route.port == port)
    }

    pub(crate) fn exports(&self, pod: &PodUid, port: u16, to: &ClusterName) -> bool {
        let mut slices = self.exported.get(pod).into_iter().flatten();
        slices.any(|slice| {
            slice.audience.includes(to) && slice.ports.iter().any(|mapping| mapping.target == port)
        })
    }
}

impl Route {
    /// The endpoints whose tunnels this caller keeps warm, so that failing over costs no handshake.
    pub fn standbys(&self, caller: u64) -> impl Iterator<Item = Target<'_>> {
        self.tiers
            .iter()
            .skip(1)
            .filter(|tier| tier.remote)
            .flat_map(move |tier| tier.picks(caller, 0))
            .take(2)
    }
}

impl Tier {
    fn build<'a>(
        slices: impl Iterator<Item = &'a Arc<Slice>>,
        port: u16,
        readiness: Readiness,
        remote: bool,
    ) -> Option<Self> {
        let mut members = Vec::new();
        for slice in slices {
            let Some(mapping) = slice.ports.iter().find(|mapping| mapping.service == port) else { continue };
            for (index, endpoint) in slice.endpoints.iter().enumerate() {
                let rank = match &endpoint.backend {
                    Backend::Enrolled(pod) => spread(&pod.uid),
                    // Another cluster's address would mean some unrelated host here.
                    Backend::Address(_) if remote => continue,
                    Backend::Address(ip) => spread((ip, mapping.target)),
                };
                if endpoint.readiness == readiness {
                    members.push((rank, Member { slice: slice.clone(), index, port: mapping.target }));
                }
            }
        }
        // Ranking by hash keeps neighbours together as pods come and go, and finds an endpoint that is
        // listed twice while it moves between slices.
        members.sort_unstable_by_key(|(rank, _)| *rank);
        members.dedup_by_key(|(rank, _)| *rank);
        (!members.is_empty())
            .then(|| Self { remote, members: members.into_iter().map(|(_, member)| member).collect() })
    }

    /// The subset that belongs to `caller`, a well-spread number, rotated by `turn`.
    pub fn picks(&self, caller: u64, turn: usize) -> impl Iterator<Item = Target<'_>> {
        let count = self.members.len();
        let size = count.min(SUBSET);
        let start = ((u128::from(caller) * count as u128) >> 64) as usize;
        (0..size).map(move |step| self.members[(start + (turn % size + step) % size) % count].target())
    }
}

impl Member {
    fn target(&self) -> Target<'_> {
        match &self.slice.endpoints[self.index].backend {
            Backend::Enrolled(pod) => Target::Pod { cluster: &self.slice.key.cluster, pod, port: self.port },
            Backend::Address(ip) => Target::Plain(SocketAddr::new(*ip, self.port)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;
    use crate::Readiness::{Draining, Ready, Unready};
    use crate::fixtures::*;
    use crate::{Delta, Endpoint, Mesh};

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
        let mut remote = slice("east", &[]);
        remote
            .endpoints
            .push(Endpoint { backend: Backend::Address("10.0.0.9".parse().unwrap()), readiness: Ready });
        assert!(tiers(&mesh(vec![remote])).is_empty());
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
