//! The Multi-Cluster Services API: exports, imports, and the names under `clusterset.local`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::route::family_of;
use crate::{
    Audience, Backend, Balancing, ClusterName, Endpoint, Mesh, Name, Readiness, ServiceName, Slice, Target,
    Traffic, spread,
};

/// Imported Services' addresses. Like [`POD_ALIASES`], they exist only inside enrolled pods.
pub const CLUSTERSET_IPS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(241, 0, 0, 0), 8);
/// Stand-ins for other clusters' pods, whose real addresses mean something else here.
pub const POD_ALIASES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(244, 0, 0, 0), 6);

/// One cluster's valid ServiceExport. Controllers merge these into a ServiceImport.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Export {
    pub key: ExportKey,
    /// RFC 3339 in UTC, so that text order is time order.
    pub created: String,
    pub headless: bool,
    pub ports: Vec<ExportedPort>,
    pub balancing: Balancing,
    pub traffic_distribution: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub audience: Audience,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExportKey {
    pub service: ServiceName,
    pub cluster: ClusterName,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExportedPort {
    pub name: String,
    pub protocol: String,
    pub app_protocol: Option<String>,
    pub port: u16,
}

/// This cluster's ServiceImport.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Import {
    pub name: ServiceName,
    /// None if it is headless.
    pub ip: Option<Ipv4Addr>,
    pub ports: Vec<ExportedPort>,
    pub clusters: Vec<ClusterName>,
    pub balancing: Balancing,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Arc<Traffic>>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Record {
    Address(IpAddr),
    Service { port: u16, target: String },
    Text(&'static str),
}

/// The first address of `range` that is not `taken`, starting from one that `key` decides.
pub fn allocate(
    range: Ipv4Net,
    key: impl std::hash::Hash,
    taken: impl Fn(Ipv4Addr) -> bool,
) -> Option<Ipv4Addr> {
    let (start, mask) = (spread(key) as u32, range.hostmask().to_bits());
    (0..=mask)
        .map(|step| Ipv4Addr::from_bits(range.network().to_bits() | (start.wrapping_add(step) & mask)))
        .find(|ip| !taken(*ip))
}

/// A pod behind an imported headless Service.
#[derive(Debug)]
pub(crate) struct Member {
    slice: Arc<Slice>,
    index: usize,
    hostname: Name,
    pub alias: Option<IpAddr>,
}

pub(crate) fn members(import: &Import, slices: &[Arc<Slice>], home: &ClusterName) -> Vec<Member> {
    let mut members = Vec::new();
    let families: Vec<_> =
        import.clusters.iter().map(|cluster| (cluster, family_of(slices.iter(), cluster, false))).collect();
    for slice in slices.iter().filter(|slice| {
        import.ip.is_none()
            && import.clusters.contains(&slice.key.cluster)
            && families.contains(&(&slice.key.cluster, slice.ipv6))
    }) {
        for (index, endpoint) in slice.endpoints.iter().enumerate() {
            let reachable = slice.key.cluster == *home || matches!(endpoint.backend, Backend::Enrolled(_));
            let hostname = endpoint.hostname.clone().filter(|_| reachable);
            members.extend(hostname.map(|hostname| Member {
                slice: slice.clone(),
                index,
                hostname,
                alias: None,
            }));
        }
    }
    // Where a pod and its replacement share a name, the ready one gets the name's usual alias.
    members.sort_by_cached_key(|member| {
        (!member.is_ready(), member.slice.key.cluster.clone(), member.hostname.clone())
    });
    members
}

impl Member {
    /// The alias follows the pod's name, so it stays when a StatefulSet replaces the pod.
    pub(crate) fn with_alias(self, home: &ClusterName, taken: impl Fn(&IpAddr) -> bool) -> Self {
        let key = &self.slice.key;
        let alias = (key.cluster != *home).then(|| {
            allocate(POD_ALIASES, (&key.service, &key.cluster, &self.hostname), |ip| taken(&ip.into()))
        });
        Self { alias: alias.flatten().map(IpAddr::V4), ..self }
    }

    pub(crate) fn service(&self) -> &ServiceName {
        &self.slice.key.service
    }

    pub(crate) fn target(&self, port: u16) -> Target<'_> {
        Target::new(&self.slice, self.index, port)
    }

    fn endpoint(&self) -> &Endpoint {
        &self.slice.endpoints[self.index]
    }

    fn is_ready(&self) -> bool {
        self.endpoint().readiness == Readiness::Ready
    }

    fn address(&self, mesh: &Mesh) -> Option<Record> {
        let own = || match &self.endpoint().backend {
            Backend::Enrolled(pod) => {
                mesh.workload(&pod.uid)?.ips.iter().copied().find(|ip| ip.is_ipv6() == self.slice.ipv6)
            }
            Backend::Address(ip) => Some(*ip),
        };
        self.alias.or_else(own).map(Record::Address)
    }
}

impl Mesh {
    /// The records of a name, given as its lower-case labels before `clusterset.local`. A name with none does
    /// not exist.
    pub fn look_up(&self, labels: &[&str]) -> Vec<Record> {
        match labels {
            ["dns-version"] => vec![Record::Text("1.0.0")],
            [prefix @ .., name, namespace, "svc"] => {
                self.service_records(prefix, namespace, name).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    fn service_records(&self, prefix: &[&str], namespace: &str, name: &str) -> Option<Vec<Record>> {
        let (import, members) =
            self.import(&ServiceName { namespace: namespace.parse().ok()?, name: name.parse().ok()? })?;
        let (members, domain) = (
            members.iter().filter(|member| member.is_ready()),
            format!("{name}.{namespace}.svc.clusterset.local."),
        );
        Some(match prefix {
            [] => import
                .ip
                .map(|ip| Record::Address(ip.into()))
                .into_iter()
                .chain(members.filter_map(|member| member.address(self)))
                .collect(),
            [port, protocol] if port.starts_with('_') => {
                let (name, protocol) =
                    (port.strip_prefix('_').filter(|name| !name.is_empty())?, protocol.strip_prefix('_')?);
                let port = import
                    .ports
                    .iter()
                    .find(|port| port.name == name && port.protocol.eq_ignore_ascii_case(protocol))?
                    .port;
                let per_pod = members.filter_map(|member| {
                    let port = member.slice.target_port(port).or((protocol != "tcp").then_some(port))?;
                    Some(Record::Service {
                        port,
                        target: format!("{}.{}.{domain}", member.hostname, member.slice.key.cluster),
                    })
                });
                import
                    .ip
                    .map(|_| Record::Service { port, target: domain.clone() })
                    .into_iter()
                    .chain(per_pod)
                    .collect()
            }
            [hostname, cluster] => {
                let named = members.filter(|member| {
                    member.hostname.as_str() == *hostname && member.slice.key.cluster.as_str() == *cluster
                });
                named.filter_map(|member| member.address(self)).collect()
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Readiness::{Ready, Unready};
    use crate::fixtures::*;
    use crate::{Delta, Destination};

    fn imported(ip: Option<&str>) -> Mesh {
        let slices = vec![
            slice("home", &[("h", Ready)]),
            slice("east", &[("e", Ready), ("sick", Unready)]),
            slice("west", &[("w", Ready)]),
        ];
        let (mut mesh, mut delta) = (mesh(slices), Delta::default());
        put_workloads(&mut mesh, [workload("h", "10.244.1.2", true)]);
        delta.imports.put.push(Arc::new(Import {
            traffic: None,
            name: service().name,
            ip: ip.map(|ip| ip.parse().unwrap()),
            ports: vec![ExportedPort {
                name: "web".into(),
                protocol: "TCP".into(),
                app_protocol: None,
                port: 80,
            }],
            clusters: ["east", "home"].map(|name| name.parse().unwrap()).into(),
            balancing: Balancing::default(),
        }));
        mesh.apply(&delta);
        mesh
    }

    fn look_up(mesh: &Mesh, name: &str) -> Vec<Record> {
        mesh.look_up(&name.split('.').collect::<Vec<_>>())
    }

    fn srv(port: u16, prefix: &str) -> Record {
        Record::Service { port, target: format!("{prefix}cart.shop.svc.clusterset.local.") }
    }

    #[test]
    fn an_import_has_one_address_for_the_clusters_that_export_it() {
        let mesh = imported(Some("241.0.0.1"));
        assert_eq!(look_up(&mesh, "cart.shop.svc"), [Record::Address("241.0.0.1".parse().unwrap())]);
        assert_eq!(look_up(&mesh, "_web._tcp.cart.shop.svc"), [srv(80, "")]);
        for absent in [
            "east.cart.shop.svc",
            "e.east.cart.shop.svc",
            "_web._udp.cart.shop.svc",
            "till.shop.svc",
            "svc",
            "cart.shop.pod",
        ] {
            assert_eq!(look_up(&mesh, absent), [], "{absent}");
        }
        let Destination::Service(route) = mesh.resolve("241.0.0.1:80".parse().unwrap()) else { panic!() };
        assert_eq!(
            route
                .tiers
                .iter()
                .flat_map(|tier| tier.ready(0))
                .map(|member| label(member.target()))
                .collect::<Vec<_>>(),
            ["h", "e"]
        );
        assert!(matches!(mesh.resolve("241.0.0.1:81".parse().unwrap()), Destination::Closed));
    }

    #[test]
    fn a_headless_import_names_each_ready_pod_and_aliases_the_remote_ones() {
        let mut mesh = imported(None);
        let local = Record::Address("10.244.1.2".parse().unwrap());
        let [Record::Address(alias)] = look_up(&mesh, "e.east.cart.shop.svc")[..] else { panic!() };
        assert!(ipnet::IpNet::V4(POD_ALIASES).contains(&alias));
        assert_eq!(look_up(&mesh, "cart.shop.svc"), [Record::Address(alias), local]);
        assert_eq!(look_up(&mesh, "_web._tcp.cart.shop.svc"), [srv(8080, "e.east."), srv(8080, "h.home.")]);
        for absent in
            ["east.cart.shop.svc", "sick.east.cart.shop.svc", "e.home.cart.shop.svc", "w.west.cart.shop.svc"]
        {
            assert_eq!(look_up(&mesh, absent), [], "{absent}");
        }
        assert!(
            matches!(mesh.resolve((alias, 8080).into()), Destination::Pod(target, Some(_)) if label(target) == "e")
        );
        mesh.apply(&Delta { replaces: vec!["east".parse().unwrap()], ..Delta::default() });
        assert!(matches!(mesh.resolve((alias, 8080).into()), Destination::Unknown));
    }
}
