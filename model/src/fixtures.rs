//! A cluster `home` with peers `east` and `west`, and one global service, for tests.

use std::sync::Arc;

use crate::*;

pub fn pod(name: &str) -> Pod {
    let node = Node { name: "node".parse().unwrap(), address: None, ipv6: None };
    Pod { uid: name.parse().unwrap(), identity: Identity::new("shop", name).unwrap(), node: node.into() }
}

pub fn workload(name: &str, ip: &str, enrolled: bool) -> Workload {
    Workload {
        pod: pod(name),
        name: name.parse().unwrap(),
        ips: [ip.parse().unwrap()].into(),
        enrolled,
        terminating: false,
        labels: Arc::default(),
        named_ports: [].into(),
        plaintext: None,
        foreign_policy: None,
        checks: [].into(),
        fences: [].into(),
    }
}

pub fn service() -> Service {
    Service {
        http_ports: Vec::new(),
        name: "shop/cart".parse().unwrap(),
        cluster_ips: vec!["10.96.0.1".parse().unwrap()],
        shared_ips: vec!["20.0.0.1".parse().unwrap()],
        ports: vec![80],
        global: true,
        balancing: Balancing::default(),
        selector: Arc::default(),
        target_port_names: Vec::new(),
        traffic: None,
    }
}

pub fn slice(cluster: &str, pods: &[(&str, Readiness)]) -> Slice {
    let endpoint = |&(name, readiness): &(&str, _)| Endpoint {
        backend: Backend::Enrolled(pod(name)),
        readiness,
        hostname: name.parse().ok(),
        topology: None,
        region: None,
        zone: None,
        failing: Vec::new(),
    };
    Slice {
        key: SliceKey {
            service: service().name,
            cluster: cluster.parse().unwrap(),
            name: "cart-1".parse().unwrap(),
        },
        ports: vec![PortMapping { service: 80, target: 8080 }],
        endpoints: pods.iter().map(endpoint).collect(),
        audience: Audience::Nobody,
        global: true,
        pending: 0,
        fenced: false,
        ipv6: false,
        evacuations: Vec::new(),
    }
}

pub fn snapshot(slices: Vec<Slice>) -> Delta {
    let peers = ["east", "west"].map(|name| Peer::named(name.parse().unwrap())).into();
    let settings = Some(Arc::new(Settings {
        peers,
        pod_ranges: vec!["10.244.0.0/16".parse().unwrap()],
        ..Settings::default()
    }));
    let mut delta = Delta { replaces: vec!["home".parse().unwrap()], settings, ..Delta::default() };
    delta.services.put.push(Arc::new(service()));
    let (zone, addresses) = (Some("zone-1".into()), vec!["10.244.9.9".parse().unwrap()]);
    delta.nodes.put.push(Arc::new(NodeInfo {
        name: "node".parse().unwrap(),
        zone,
        region: None,
        addresses,
        on_roll: false,
    }));
    delta.slices.put.extend(slices.into_iter().map(Arc::new));
    delta
}

pub fn mesh(slices: Vec<Slice>) -> Mesh {
    let mut mesh = Mesh::new("home".parse().unwrap(), "node".parse().unwrap());
    mesh.apply(&snapshot(slices));
    mesh
}

pub fn put_workloads(mesh: &mut Mesh, workloads: impl IntoIterator<Item = Workload>) {
    let mut delta = Delta::default();
    delta.workloads.put.extend(workloads.into_iter().map(Arc::new));
    mesh.apply(&delta);
}

pub fn route(mesh: &Mesh) -> &Route {
    match mesh.resolve("10.96.0.1:80".parse().unwrap()) {
        Destination::Service(route) => route,
        other => panic!("{other:?}"),
    }
}

pub fn label(target: Target<'_>) -> String {
    match target {
        Target::Pod { pod, .. } => pod.uid.to_string(),
        Target::Plain(address) => address.to_string(),
    }
}

/// The ready pods of each group that has any.
pub fn tiers(mesh: &Mesh) -> Vec<Vec<String>> {
    let groups =
        route(mesh).tiers.iter().flat_map(|tier| &tier.groups).filter(|group| !group.members.is_empty());
    groups.map(|group| group.ring(0).map(|member| label(member.target())).collect()).collect()
}
