//! Pods, as the model, and which of them are in the mesh.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use causeway_model::{Identity, Labels, Name, Node, Pod, Reason, Workload};
use causeway_wire::control::Report;

use super::{ENABLED, Frame, Scope, Site, internal_ips, slices};
use crate::custom::Event;
use crate::objects::{self, Key, Kind, Protocol};
use crate::policy::plaintext;

/// What the namespace's owner should be told of one pod.
#[derive(Default, PartialEq)]
pub struct Remarks {
    pub warnings: Vec<String>,
    pub event: Option<Event>,
    /// Its labels, if the namespace has AccessPolicies and none can guard this pod.
    pub unguarded: Option<Arc<Labels>>,
}

/// `last` is what the pod of that name was last translated as.
pub fn translate(
    object: &objects::Pod,
    last: Option<&Workload>,
    site: &Site<'_>,
    scope: &Scope,
    frame: &Frame,
    Remarks { warnings, event, unguarded }: &mut Remarks,
) -> Option<Workload> {
    let mut pod = workload(object, site.nodes, scope.is_enrolled())?;
    let Some(info) = frame.info() else { return Some(pod) };
    if pod.enrolled {
        pod.fences = frame.fences.of(object, scope);
        // In plaintext, a write would pass the fence and could claim any epoch.
        let reason = frame
            .is_mesh_only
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
        let foreign = frame.foreign.iter().find(|(_, selector)| selector.selects(&pod.labels));
        pod.foreign_policy = foreign.map(|(key, _)| key.to_string().into());
        // Out of the mesh, a pod is back under the CNI's firewall. But one that has been encrypted, or that
        // must refuse plaintext, would lose that: it stays, and is cut off.
        let guarded = pod.plaintext.as_ref().is_some_and(|rule| rule.enforced);
        let last = last.filter(|last| !site.has_pod_conditions && last.pod.uid == pod.pod.uid);
        if pod.foreign_policy.is_some() && !guarded && !was_enrolled(object, last) {
            (pod.enrolled, pod.plaintext) = (false, None);
        }
        if let Some((reason, message)) = foreign_policy_notice(&pod) {
            warnings.push(format!("Pod {}: {message}", pod.name));
            let key = Key { kind: Kind::Pod, namespace: info.name.clone(), name: pod.name.clone() };
            *event = Some(Event::about(&key, Some(pod.pod.uid.clone()), reason, message));
        }
    }
    if pod.enrolled && !frame.marking.is_empty() {
        pod.checks = slices::checks(object, scope, frame).into();
    }
    let is_outside = !pod.enrolled || matches!(object.status.conditions.captured, Some(Err(_)));
    *unguarded = (is_outside && !info.access.is_empty()).then(|| pod.labels.clone());
    Some(pod)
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

fn was_enrolled(object: &objects::Pod, last: Option<&Workload>) -> bool {
    let shown = object.status.conditions.captured.as_ref();
    shown.is_some_and(|state| !state.as_ref().is_err_and(|reason| reason.starts_with(Report::NOT_ENROLLED)))
        || last.is_some_and(|pod| pod.enrolled)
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
    let objects::Pod { metadata, spec, .. } = object;
    let node_name = spec.node_name.clone().filter(|_| object.is_workload())?;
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
        ips: BTreeSet::from_iter(object.ips()).into_iter().collect(),
        enrolled: namespace_enrolled && exclusion(object, nodes).is_none(),
        terminating: metadata.deletion_timestamp.is_some(),
        labels: Labels::from(&metadata.labels).into(),
        named_ports: tcp_ports.filter_map(|port| Some((port.name.clone()?, port.container_port))).collect(),
        plaintext: None,
        foreign_policy: None,
        checks: [].into(),
        fences: [].into(),
    })
}
