//! A cluster as the Kubernetes objects that would describe it.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};

use crate::cluster::Service;
use crate::{Cluster, ENROLLED, Node, Pod};

/// Creates or replaces a policy in the enrolled namespace.
pub fn put(cluster: &Cluster, kind: &str, name: &str, spec: Value) -> anyhow::Result<()> {
    let version = match kind {
        "NetworkPolicy" => "networking.k8s.io/v1",
        "HTTPRoute" | "GRPCRoute" => "gateway.networking.k8s.io/v1",
        _ => "causeway.mesh/v1alpha1",
    };
    let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": ENROLLED}, "spec": spec});
    Ok(std::fs::write(cluster.manifests().join(format!("{kind}-{name}.json")), object.to_string())?)
}

pub(crate) fn list(cluster: &Cluster) -> Value {
    let namespaces = cluster.enrolled.iter().map(|(name, enrolled)| {
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"causeway.mesh/enabled": enrolled.to_string()}}})
    });
    let nodes = cluster.nodes.iter().map(|each| node(cluster, each));
    let pods = cluster.pods.iter().map(|each| pod(cluster, each));
    let services = cluster.services.iter().flat_map(|each| {
        let slices =
            cluster.families.addresses(each.ip).into_iter().map(|ip| slice(cluster, each, ip.is_ipv6()));
        std::iter::once(service(cluster, each)).chain(slices)
    });
    let amended = namespaces.chain(nodes).chain(pods).chain(services).map(|mut object| {
        for (kind, name, patch) in &cluster.amendments {
            if object["kind"] == *kind && object["metadata"]["name"] == *name {
                json_patch::merge(&mut object, patch);
            }
        }
        object
    });
    json!({"apiVersion": "v1", "kind": "List", "items": amended.collect::<Value>()})
}

fn each_address(cluster: &Cluster, ip: Ipv4Addr, entry: fn(IpAddr) -> Value) -> Value {
    cluster.families.addresses(ip).into_iter().map(entry).collect()
}

fn node(cluster: &Cluster, node: &Node) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": node.name, "labels": {"topology.kubernetes.io/region": cluster.name}},
        "status": {"addresses": each_address(cluster, node.address, |ip| json!({"type": "InternalIP", "address": ip}))},
    })
}

fn pod(cluster: &Cluster, pod: &Pod) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid, "labels": {"app": pod.app}},
        "spec": {"nodeName": cluster.nodes[pod.node].name, "serviceAccountName": pod.app},
        "status": if pod.running { json!({"phase": "Running", "podIPs": each_address(cluster, pod.ip, |ip| json!({"ip": ip}))}) } else { json!({"phase": "Pending"}) },
    })
}

fn service(cluster: &Cluster, service: &Service) -> Value {
    let ports = service.ports.iter().map(|(port, target)| {
        let protocol =
            service.app_protocols.iter().find(|(each, _)| each == port).map(|(_, protocol)| protocol);
        json!({"name": format!("p{port}"), "port": port, "targetPort": target, "appProtocol": protocol})
    });
    json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"name": service.name, "namespace": service.namespace, "labels": {"causeway.mesh/global": service.global.to_string()}},
        "spec": {"clusterIPs": cluster.families.addresses(service.ip), "selector": {"app": service.name}, "ports": ports.collect::<Value>()},
    })
}

fn slice(cluster: &Cluster, service: &Service, ipv6: bool) -> Value {
    let name = if ipv6 { format!("{}-6", service.name) } else { service.name.clone() };
    let selected = cluster
        .pods
        .iter()
        .filter(|pod| pod.running && pod.namespace == service.namespace && pod.app == service.name);
    let endpoints = selected.map(|pod| {
        let address = cluster.families.addresses(pod.ip).into_iter().find(|ip| ip.is_ipv6() == ipv6);
 json!({"addresses": [address], "conditions": {"ready": true}, "targetRef": {"kind": "Pod", "name": pod.name, "uid": pod.uid}})
    });
    let ports =
        service.ports.iter().map(|(port, target)| json!({"name": format!("p{port}"), "port": target}));
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": service.namespace, "labels": {"kubernetes.io/service-name": service.name}},
        "addressType": if ipv6 { "IPv6" } else { "IPv4" }, "endpoints": endpoints.collect::<Value>(), "ports": ports.collect::<Value>(),
    })
}
