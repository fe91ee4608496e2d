//! Which news may wait for the next round of sending. Churn grows with the nodes, so a write to each node for
//! every change would cost their square.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use causeway_model::{Backend, Delta, Inventory, NodeName, Pod, Readiness, Resource, Slice, Workload};

/// For each node.
const REST: Duration = Duration::from_micros(200);
const LONGEST_REST: Duration = Duration::from_millis(500);

pub fn rest_after_round(nodes: usize) -> Duration {
    REST.saturating_mul(nodes.try_into().unwrap_or(u32::MAX)).min(LONGEST_REST)
}

/// The nodes that must hear of a change to `held` at once, or `None` if all must.
pub fn cannot_wait<'a>(delta: &'a Delta, held: &Inventory, is_local: bool) -> Option<Vec<&'a NodeName>> {
    // Who may call a pod, and whether in plaintext, follows from these.
    let is_altered = |pod: &Arc<Workload>| {
        let earlier = held.workloads.get(pod.key());
        earlier.is_some_and(|earlier| (earlier.enrolled, &earlier.labels) != (pod.enrolled, &pod.labels))
    };
    // Its address would go on being called in plaintext when an enrolled pod has it.
    let was_outside = |uid| held.workloads.get(uid).is_some_and(|pod| !pod.enrolled);
    if !delta.is_churn()
        || !delta.slices.remove.is_empty()
        || delta.workloads.put.iter().any(is_altered)
        || delta.workloads.remove.iter().any(was_outside)
    {
        return None;
    }
    // A pod cannot start until its own node knows of it.
    let mut nodes = Vec::from_iter(delta.workloads.put.iter().map(|workload| &workload.pod.node.name));
    for slice in &delta.slices.put {
        let earlier = held.slices.get(&slice.key);
        // A call to a Service with no ready endpoint fails at once.
        let starts_serving = is_ready(slice) && !earlier.is_some_and(|earlier| is_ready(earlier));
        if starts_serving || earlier.is_some_and(|earlier| terms(earlier) != terms(slice)) {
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

fn is_ready(slice: &Slice) -> bool {
    slice.endpoints.iter().any(|endpoint| endpoint.readiness == Readiness::Ready)
}

fn pods(slice: &Slice) -> impl Iterator<Item = &Pod> {
    slice.endpoints.iter().filter_map(|endpoint| match &endpoint.backend {
        Backend::Enrolled(pod) => Some(pod),
        Backend::Address(_) => None,
    })
}
