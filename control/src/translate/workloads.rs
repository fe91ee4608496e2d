//! Pods, as the model, and which of them are in the mesh.

use std::collections::BTreeMap;
use std::net::IpAddr;

use causeway_model::{Identity, Labels, Name, NamespaceInfo, Node, Pod, Reason, Workload};
use causeway_wire::control::Report;

use super::fences::Fences;
use super::{ENABLED, Scope, Surroundings, distinct, internal_ips};
use crate::custom::{Event, Notes};
use crate::objects::{self, Key, Kind, Protocol};
use crate::policy::plaintext;

pub fn all(
    surroundings: &Surroundings<'_>,
    scope: &Scope,
    info: Option<&NamespaceInfo>,
    fences: &Fences<'_>,
    Notes { warnings, events, .. }: &mut Notes,
) -> Vec<Workload> {
    let mesh_only =
        scope.namespace.as_ref().is_some_and(|namespace| plaintext::is_mesh_only(namespace, warnings));
    if mesh_only && !scope.is_enrolled() {
        warnings.push(
            "the namespace is not enrolled, so its pods take plaintext although it is labelled mesh-only"
                .into(),
        );
    }
    let (mut foreign, mut workloads) = (Vec::new(), Vec::new());
    for (info, (key, policy)) in
        info.into_iter().flat_map(|info| surroundings.foreign.iter().map(move |each| (info, each)))
    {
        foreign.extend(policy.selectors(&info.labels).map(|selector| (key, selector)));
    }
    for object in scope.pods.values() {
        let Some(mut pod) = workload(object, surroundings.nodes, scope.is_enrolled()) else { continue };
        if let Some(info) = info.filter(|_| pod.enrolled) {
            pod.fences = fences.of(object);
            // In plaintext, a write would pass the fence and could claim any epoch.
            let reason = mesh_only
                .then_some(Reason::MeshOnly)
                .or((!pod.fences.is_empty()).then_some(Reason::TenantRouting));
            pod.plaintext = plaintext::rule(object, reason, &info.access, warnings).map(Box::new);
            for (port, _) in &pod.fences {
                if pod.plaintext.as_mut().is_some_and(|rule| rule.open_ports.remove(port)) {
                    warnings.push(format!(
                        "Pod {}: port {port} takes no plaintext, since its Service has tenantRouting",
                        pod.name
                    ));
                }
            }
            pod.foreign_policy = foreign
                .iter()
                .find(|(_, selector)| selector.selects(&pod.labels))
                .map(|(key, _)| key.to_string());
            // Out of the mesh, a pod is back under the CNI's firewall. But one that has been encrypted, or that
            // must refuse plaintext, would lose that: it stays, and is cut off.
            let guarded = pod.plaintext.as_ref().is_some_and(|rule| rule.enforced);
            if pod.foreign_policy.is_some() && !guarded && !was_enrolled(object, &pod, surroundings) {
                (pod.enrolled, pod.plaintext) = (false, None);
            }
            if let Some((reason, message)) = foreign_policy_notice(&pod) {
                warnings.push(format!("Pod {}: {message}", pod.name));
                let key = Key { kind: Kind::Pod, namespace: info.name.clone(), name: pod.name.clone() };
                events.push(Event::about(&key, Some(pod.pod.uid.clone()), reason, message));
            }
        }
        workloads.push(pod);
    }
    workloads
}

/// An Event's reason and message.
fn foreign_policy_notice(pod: &Workload) -> Option<(&'static str, String)> {
    let (reason, outcome) = match pod.enrolled {
        true => ("CutOff", "Its connections through the mesh are refused"),
        false => ("NotEnrolled", "It is not enrolled, and its traffic is not encrypted"),
    };
    let policy = pod.foreign_policy.as_ref()?;
    Some((
        reason,
        format!(
            "{policy} could restrict this pod, and the mesh cannot evaluate it. {outcome}. Replace that policy with a NetworkPolicy, \
         or set the Helm value policy.ignoreForeign to let the mesh bypass it"
        ),
    ))
}

fn was_enrolled(object: &objects::Pod, pod: &Workload, surroundings: &Surroundings<'_>) -> bool {
    let shown = object.status.conditions.captured.as_ref();
    shown.is_some_and(|state| !state.as_ref().is_err_and(|reason| reason.starts_with(Report::NOT_ENROLLED)))
        || surroundings
            .previous
            .and_then(|previous| previous.workloads.get(&pod.pod.uid))
            .is_some_and(|pod| pod.enrolled)
}

/// Why a pod stays out of the mesh though its namespace is enrolled, if it does.
pub fn exclusion(
    objects::Pod { metadata, spec, .. }: &objects::Pod,
    nodes: &BTreeMap<Name, objects::Node>,
) -> Option<&'static str> {
    let reasons = [
        (spec.host_network, "it uses its node's network"),
        (metadata.label(ENABLED) == Some("false"), "it has the label causeway.mesh/enabled=false"),
        (
            spec.node_name.as_ref().and_then(|name| nodes.get(name)).is_some_and(objects::Node::is_windows),
            "it runs on Windows",
        ),
        (metadata.annotations.mirror.is_some(), "it is a static pod"),
    ];
    reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

fn workload(
    object: &objects::Pod,
    nodes: &BTreeMap<Name, objects::Node>,
    namespace_enrolled: bool,
) -> Option<Workload> {
    let objects::Pod { metadata, spec, status } = object;
    // A finished pod keeps its address in its status while a new pod has it.
    if spec.host_network || matches!(status.phase.as_str(), "Succeeded" | "Failed") {
        return None;
    }
    let node_name = spec.node_name.clone()?;
    let node = nodes.get(&node_name);
    let account = spec.service_account_name.clone().or_else(|| spec.service_account.clone());
    let tcp_ports = spec
        .all_containers()
        .flat_map(|container| &container.ports)
        .filter(|port| port.protocol == Protocol::Tcp);
    let address = node.and_then(|node| internal_ips(node).min_by_key(IpAddr::is_ipv6));
    Some(Workload {
        pod: Pod {
            uid: object.uid(),
            identity: Identity {
                namespace: metadata.namespace.clone(),
                account: account.unwrap_or_else(Name::default_account),
            },
            node: Node {
                name: node_name.into(),
                address,
                ipv6: node
                    .and_then(|node| internal_ips(node).find(IpAddr::is_ipv6))
                    .filter(|ip| Some(*ip) != address),
            }
            .into(),
        },
        name: metadata.name.clone(),
        ips: distinct(status.pod_ips.iter().map(|entry| entry.ip).chain([status.pod_ip])),
        enrolled: namespace_enrolled && exclusion(object, nodes).is_none(),
        terminating: metadata.deletion_timestamp.is_some(),
        labels: Labels::from(&metadata.labels).into(),
        named_ports: tcp_ports.filter_map(|port| Some((port.name.clone()?, port.container_port))).collect(),
        plaintext: None,
        foreign_policy: None,
        checks: Vec::new(),
        fences: Vec::new(),
    })
}
