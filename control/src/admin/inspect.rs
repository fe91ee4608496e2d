//! What `causeway check` can tell from one cluster's objects and model, with or without the mesh installed.

use std::collections::{BTreeMap, BTreeSet};

use causeway_model::obstacles::Obstacle;
use causeway_model::{Audience, Backend, ClusterName, Delta, Readiness, ServiceName, fingerprint};
use causeway_wire::admin::Severity::{Error, Warning};
use causeway_wire::admin::{Finding, Inspection, Site};
use serde_json::json;

use crate::objects::{self, Kind};
use crate::store::Store;
use crate::translate::{GLOBAL, Scope};

/// AKS's oldest.
const OLDEST_KERNEL: (u32, u32) = (5, 15);
const GRPC_PORT: u16 = 50051;

pub fn objects(store: &Store) -> Inspection {
    let mut inspection = Inspection::default();
    inspection.findings.extend(store.nodes().filter(|node| !node.is_windows()).flat_map(node));
    let fix = "Correct the object that is named; `kubectl describe` shows its conditions and Events.";
    inspection.findings.extend(store.warnings().map(|(namespace, warning)| {
        Warning.finding("configuration", format!("in {namespace}, {warning}"), fix)
    }));
    for (name, scope) in store.scopes().filter(|(_, scope)| scope.is_enrolled()) {
        inspection.findings.extend(scope.services.values().flat_map(unmarked_grpc));
        inspection.fingerprints.extend(
            (!scope.exports.is_empty() || scope.services.values().any(is_global))
                .then(|| (name.clone(), fingerprints(scope))),
        );
    }
    inspection
}

fn is_global(service: &objects::Service) -> bool {
    service.metadata.label(GLOBAL) == Some("true")
}

fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn node(node: &objects::Node) -> Vec<Finding> {
    let (name, objects::NodeSoftware { kernel_version, container_runtime_version: runtime, kubelet_version }) =
        (&node.metadata.name, &node.status.node_info);
    let old_kernel = version(kernel_version).filter(|found| *found < OLDEST_KERNEL);
    [
        old_kernel.map(|_| {
            Error.finding(
                "kernel",
                format!("node {name} runs Linux {kernel_version}"),
                "Use a node image with Linux 5.15 or later.",
            )
        }),
        version(kubelet_version).filter(|found| *found < (1, 30)).map(|_| {
            Error.finding(
                "kubernetes",
                format!("node {name} runs Kubernetes {kubelet_version}"),
                "Upgrade to 1.30 or later.",
            )
        }),
        (!runtime.is_empty() && !runtime.starts_with("containerd")).then(|| {
            Warning.finding(
                "cni",
                format!("node {name} runs {runtime}, and only containerd is tested"),
                "Restart pods after enrolling them, since running ones may not be found.",
            )
        }),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn unmarked_grpc(service: &objects::Service) -> impl Iterator<Item = Finding> {
    let (objects::Metadata { namespace, name, .. }, ports) = (&service.metadata, service.spec.ports.iter());
    let is_headless =
        service.spec.cluster_ips.iter().chain([&service.spec.cluster_ip]).all(|ip| ip.0.is_none());
    ports.filter(move |port| !is_headless && port.app_protocol.is_none() && (port.name.contains("grpc") || port.port.get() == GRPC_PORT)).map(move |port| {
        let problem = format!("port {} of {namespace}/{name} looks like gRPC but has no appProtocol, so each connection stays with one pod and its errors fail nothing over", port.port);
        Warning.finding("grpc-protocol", problem, "Give that port `appProtocol: grpc`, unless it carries TLS.")
    })
}

/// The order of `failover.regions` is each cluster's own.
fn fingerprints(scope: &Scope) -> BTreeMap<String, u64> {
    let print = |value: serde_json::Value| fingerprint(value.to_string().as_bytes());
    let policies = scope.custom.iter().map(|((kind, name), object)| {
        let mut spec = object.spec.clone();
        if let Some(regions) = spec
            .pointer_mut("/failover/regions")
            .and_then(|regions| regions.as_array_mut())
            .filter(|_| *kind == Kind::TrafficPolicy)
        {
            regions.sort_by_key(ToString::to_string);
        }
        (format!("{} {name}", kind.type_names().1), print(spec))
    });
    let ports = |service: &objects::Service| {
        BTreeMap::from_iter(
            service.spec.ports.iter().map(|port| (port.port.get(), port.app_protocol.clone())),
        )
    };
    let services = scope
        .services
        .iter()
        .filter(|(_, service)| is_global(service))
        .map(|(name, service)| (format!("global Service {name}"), print(json!(ports(service)))));
    policies.chain(services).collect()
}

/// `model` is a snapshot, with what the peers export.
pub fn model(mut inspection: Inspection, cluster: &ClusterName, model: &Delta) -> Inspection {
    let own = model.nodes.put.iter().filter_map(|node| {
        Some((cluster, &node.name, node.addresses.iter().min_by_key(|ip| ip.is_ipv6()).copied()?))
    });
    let hosting = model.slices.put.iter().filter(|slice| slice.key.cluster != *cluster).flat_map(|slice| {
        slice.endpoints.iter().filter_map(|endpoint| {
            if let Backend::Enrolled(pod) = &endpoint.backend {
                Some((&slice.key.cluster, &pod.node.name, pod.node.address?))
            } else {
                None
            }
        })
    });
    inspection.sites = own
        .chain(hosting)
        .map(|(cluster, node, address)| Site { cluster: cluster.clone(), node: node.clone(), address })
        .collect();
    inspection.findings.extend(crate::hub::mesh_of(cluster, model).obstacles_to_failover().into_iter().map(
        |obstacle| match obstacle {
            Obstacle::Inbound { service, peer, why } => Error.finding(
                "policy-blocks-failover",
                format!("no caller in {peer} can fail over to {service} here: {why}"),
                format!("Add an AccessPolicy for its pods that allows callers with `cluster: {peer}`."),
            ),
            Obstacle::Outbound { service, pod, why } => Error.finding(
                "policy-blocks-failover",
                format!("pod {pod} can call {service} here, but could not fail over: {why}"),
                format!("Add an AccessPolicy for that pod with `egress: [{{service: {service}}}]`."),
            ),
        },
    ));
    // With a peer unheard, what it has is not known.
    if model
        .settings
        .iter()
        .flat_map(|settings| &settings.peers)
        .all(|peer| model.replaces.contains(&peer.name))
    {
        inspection.findings.extend(capacity(cluster, model));
    }
    inspection
}

fn capacity(cluster: &ClusterName, model: &Delta) -> Vec<Finding> {
    let global = model.services.put.iter().filter(|service| service.global).map(|service| &service.name);
    let mut ready: BTreeMap<&ServiceName, BTreeMap<&str, BTreeSet<_>>> =
        global.map(|name| (name, BTreeMap::new())).collect();
    let mut elsewhere = BTreeSet::new();
    for slice in
        model.slices.put.iter().filter(|slice| {
            slice.global && (slice.key.cluster != *cluster || slice.audience != Audience::Nobody)
        })
    {
        let Some(regions) = ready.get_mut(&slice.key.service) else { continue };
        for endpoint in slice.endpoints.iter().filter(|endpoint| endpoint.readiness == Readiness::Ready) {
            let Backend::Enrolled(pod) = &endpoint.backend else { continue };
            regions
                .entry(endpoint.region.as_deref().unwrap_or(slice.key.cluster.as_str()))
                .or_default()
                .insert(&pod.uid);
            elsewhere.extend((slice.key.cluster != *cluster).then_some(&slice.key.service));
        }
    }
    let judge = |(service, regions): (&&ServiceName, &BTreeMap<&str, BTreeSet<_>>)| {
        if !elsewhere.contains(service) {
            let fix = format!(
                "Run it in a peer, in an enrolled namespace and with the label {GLOBAL}=true, and check causeway.mesh/export-to there."
            );
            return Some(Warning.finding(
                "no-remote-endpoints",
                format!("{service} is global, but no other cluster offers a ready endpoint"),
                fix,
            ));
        }
        let (region, largest) =
            regions.iter().map(|(region, pods)| (region, pods.len())).max_by_key(|(_, count)| *count)?;
        let others = regions.values().map(BTreeSet::len).sum::<usize>() - largest;
        let problem = format!(
            "{region} has {largest} ready pods of {service} and the other regions have {others}, which could not absorb its loss at under twice their load"
        );
        (others < largest).then(|| {
            Warning.finding(
                "capacity",
                problem,
                format!(
                    "Run {} more elsewhere, or make sure that those can scale up in time.",
                    largest - others
                ),
            )
        })
    };
    ready.iter().filter_map(judge).collect()
}
