//! Which news may wait for the next round of sending. Churn grows with the nodes, so a write to each node for
//! every change would cost their square.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use causeway_model::{Backend, Delta, Inventory, NodeName, PodUid, Readiness, Resource, Slice, Workload};

/// For each node.
const REST: Duration = Duration::from_micros(200);
const LONGEST_REST: Duration = Duration::from_millis(500);

pub fn rest_after_round(nodes: usize) -> Duration {
    REST.saturating_mul(nodes.try_into().unwrap_or(u32::MAX)).min(LONGEST_REST)
}

/// The nodes that must hear of a change to `held` at once, or `None` if all must.
pub fn cannot_wait(delta: &Delta, held: &Inventory, is_local: bool) -> Option<Vec<NodeName>> {
    let is_altered = |pod: &Arc<Workload>| {
        held.workloads.get(pod.key()).is_some_and(|earlier| alters_access(earlier, pod))
    };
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
        // A pod's node lets peers call it for as long as it is listed, and peers hear of that at once.
        let before: HashSet<_> = earlier.into_iter().flat_map(|it| pods(it)).collect();
        let after: HashSet<_> = pods(slice).collect();
        nodes.extend(before.symmetric_difference(&after).filter(|_| is_local).map(|(_, node)| *node));
    }
    Some(nodes.into_iter().cloned().collect())
}

/// Who may call a pod follows from its labels. An address that an unenrolled pod gives up, here or by ending, would
/// go on being called in plaintext when an enrolled pod has it.
fn alters_access(earlier: &Workload, pod: &Workload) -> bool {
    (earlier.enrolled, &earlier.labels) != (pod.enrolled, &pod.labels)
        || (!earlier.enrolled && earlier.ips.iter().any(|ip| !pod.ips.contains(ip)))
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

fn pods(slice: &Slice) -> impl Iterator<Item = (&PodUid, &NodeName)> {
    slice.endpoints.iter().filter_map(|endpoint| match &endpoint.backend {
        Backend::Enrolled(pod) => Some((&pod.uid, &pod.node.name)),
        Backend::Address(_) => None,
    })
}
