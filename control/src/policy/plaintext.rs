//! Which pods refuse plaintext, and on which ports they take it all the same.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use causeway_model::{AccessPolicy, PlaintextRule, Reason};

use crate::objects::{self, Container, PortReference};

const INBOUND: &str = "causeway.mesh/inbound";
const PLAINTEXT_PORTS: &str = "causeway.mesh/plaintext-ports";

/// The label has one value, so any other is taken for an attempt at that one.
pub fn is_mesh_only(namespace: &objects::Namespace, warnings: &mut Vec<String>) -> bool {
    let value = namespace.metadata.label(INBOUND).filter(|value| !value.is_empty());
    if let Some(other) = value.filter(|value| *value != "mesh-only") {
        warnings.push(format!("label {INBOUND} is {other:?}, which is taken as \"mesh-only\"; remove the label to allow plaintext"));
    }
    value.is_some()
}

pub fn rule(
    pod: &objects::Pod,
    mesh_only: Option<Reason>,
    policies: &[AccessPolicy],
    warnings: &mut Vec<String>,
) -> Option<PlaintextRule> {
    let (metadata, mut open_ports) = (&pod.metadata, BTreeSet::new());
    let rule = PlaintextRule::new(mesh_only, policies, &(&metadata.labels).into())?;
    let listed = metadata
        .annotations
        .plaintext_ports
        .as_deref()
        .or(metadata.label(PLAINTEXT_PORTS))
        .unwrap_or_default();
    for entry in listed.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let named = || pod.spec.all_containers().find_map(|container| container.tcp_port(entry));
        match entry.parse::<NonZeroU16>().ok().map(u16::from).or_else(named) {
            Some(port) => open_ports.extend([port]),
            None => warnings.push(format!(
                "Pod {}: in {PLAINTEXT_PORTS}, {entry:?} is not a port's number or name",
                metadata.name
            )),
        }
    }
    Some(PlaintextRule {
        open_ports,
        probe_ports: pod.spec.all_containers().flat_map(probe_ports).collect(),
        ..rule
    })
}

/// The kubelet calls lifecycle hooks just as it does probes.
fn probe_ports(container: &Container) -> impl Iterator<Item = u16> {
    let Container { startup_probe, readiness_probe, liveness_probe, lifecycle, .. } = container;
    let handlers =
        [startup_probe, readiness_probe, liveness_probe, &lifecycle.post_start, &lifecycle.pre_stop];
    handlers.into_iter().flatten().filter_map(|handler| match &handler.action.as_ref()?.port {
        PortReference::Number(port) => Some(*port),
        PortReference::Name(name) => container.tcp_port(name).or(name.parse().ok()),
    })
}
