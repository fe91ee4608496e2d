//! The conflict rules: the oldest export decides, and ports are the union of all.

use causeway_model::{Export, ExportedPort};

pub struct Merged<'a> {
    pub oldest: &'a Export,
    pub ports: Vec<&'a ExportedPort>,
    /// The reason for each way in which the exports disagree.
    pub conflicts: Vec<&'static str>,
}

type Agreement = fn(&Export, &Export) -> bool;

const AGREEMENTS: [(&str, Agreement); 8] = [
    ("TypeConflict", |a, b| a.headless == b.headless),
    ("PortConflict", |a, b| {
        a.ports.len() == b.ports.len() && a.ports.iter().all(|port| b.ports.contains(port))
    }),
    ("SessionAffinityConflict", |a, b| {
        a.balancing.affinity_seconds.is_some() == b.balancing.affinity_seconds.is_some()
    }),
    ("SessionAffinityConfigConflict", |a, b| {
        a.balancing.affinity_seconds.zip(b.balancing.affinity_seconds).is_none_or(|(a, b)| a == b)
    }),
    ("InternalTrafficPolicyConflict", |a, b| a.balancing.node_local == b.balancing.node_local),
    ("TrafficDistributionConflict", |a, b| a.traffic_distribution == b.traffic_distribution),
    ("LabelsConflict", |a, b| a.labels == b.labels),
    ("AnnotationsConflict", |a, b| a.annotations == b.annotations),
];

pub fn merge<'a>(exports: &[&'a Export]) -> Option<Merged<'a>> {
    let mut exports = exports.to_vec();
    exports.sort_by_key(|export| (&export.created, &export.key.cluster));
    let oldest = *exports.first()?;
    let mut ports = Vec::<&ExportedPort>::new();
    for port in exports.iter().flat_map(|export| &export.ports) {
        if !ports
            .iter()
            .any(|held| held.name == port.name || (held.port, &held.protocol) == (port.port, &port.protocol))
        {
            ports.push(port);
        }
    }
    let broken = AGREEMENTS.iter().filter(|(_, agree)| exports.iter().any(|export| !agree(oldest, export)));
    Some(Merged { oldest, ports, conflicts: broken.map(|(reason, _)| *reason).collect() })
}
