//! Which news may wait for the next round of sending. Churn grows with the nodes, so a write to each node for
//! every change would cost their square.

use std::collections::HashSet;
use std::time::Duration;

use causeway_model::{Backend, Delta, Inventory, NodeName, Pod, Slice};

/// For each node.
const REST: Duration = Duration::from_micros(200);
const LONGEST_REST: Duration = Duration::from_millis(500);

pub fn rest_after_round(nodes: usize) -> Duration {
    REST.saturating_mul(nodes.try_into().unwrap_or(u32::MAX)).min(LONGEST_REST)
}

/// The nodes that must hear of a change to `held` at once, or `None` if all must.
pub fn cannot_wait<'a>(delta: &'a Delta, held: &Inventory, is_local: bool) -> Option<Vec<&'a NodeName>> {
    if !delta.is_churn() {
        return None;
    }
    // A pod cannot start until its own node knows of it.
    let mut nodes = Vec::from_iter(delta.workloads.put.iter().map(|workload| &workload.pod.node.name));
    for slice in &delta.slices.put {
        let earlier = held.slices.get(&slice.key);
        if earlier.is_some_and(|earlier| terms(earlier) != terms(slice)) {
            return None;
        }
        // Peers hear of it at once, and its node denies their calls until it has too.
        let listed: HashSet<_> = earlier.into_iter().flat_map(|it| pods(it)).map(|pod| &pod.uid).collect();
        nodes.extend(
            pods(slice).filter(|pod| is_local && !listed.contains(&pod.uid)).map(|pod| &pod.node.name),
        );
    }
    Some(nodes)
}

/// What an operator decides, such as who may call.
fn terms(slice: &Slice) -> impl PartialEq {
    let Slice { key: _, endpoints: _, pending: _, ports, audience, global, ipv6, fenced, evacuations } =
        slice;
    (ports, audience, global, ipv6, fenced, evacuations)
}

fn pods(slice: &Slice) -> impl Iterator<Item = &Pod> {
    slice.endpoints.iter().filter_map(|endpoint| match &endpoint.backend {
        Backend::Enrolled(pod) => Some(pod),
        Backend::Address(_) => None,
    })
}
