//! Showing a proxy's report in Kubernetes: conditions on each of its pods, and the end of its node's taint.

use std::collections::BTreeSet;
use std::time::Duration;

use causeway_model::{NodeName, PodUid, TOO_SLOW};
use causeway_wire::control::Report;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Api, PAUSE, RETRY, timestamp, unless_gone};
use crate::Controller;
use crate::custom::Event;
use crate::mcs::api::Condition;
use crate::objects::{Key, Kind, PodConditions};

const STARTUP_TAINT: &str = "causeway.mesh/not-ready";
/// Catches a taint or condition that someone else has changed.
const RECHECK: Duration = Duration::from_secs(10);

pub async fn reflect(
    controller: &Controller,
    api: &Api,
    node: &NodeName,
    mut reports: watch::Receiver<Option<Report>>,
) -> ! {
    // Pods that may have a condition to remove.
    let mut marked: BTreeSet<PodUid> = {
        let store = controller.store();
        let pods = store
            .scopes()
            .flat_map(|(_, scope)| scope.pods.values())
            .filter(|pod| pod.status.conditions != PodConditions::default());
        pods.filter(|pod| pod.spec.node_name.as_ref().is_some_and(|name| name.as_str() == node.as_str()))
            .filter_map(|pod| pod.metadata.uid.clone())
            .collect()
    };
    let mut recheck_soon = false;
    loop {
        let report = reports.borrow_and_update().clone();
        let mut pause = if std::mem::take(&mut recheck_soon) { 2 * PAUSE } else { RECHECK };
        if let Some(report) = report
            && let Err(error) = write(controller, api, node, &report, &mut marked).await
        {
            tracing::warn!(%node, "cannot record the state of the node's pods: {error}");
            pause = RETRY;
        }
        // The sender outlives this, so only the time can run out.
        if tokio::time::timeout(pause, reports.changed()).await.is_ok() {
            // What is shown is compared with the store, where the last write may not be yet.
            recheck_soon = true;
        }
    }
}

async fn write(
    controller: &Controller,
    api: &Api,
    node: &NodeName,
    report: &Report,
    marked: &mut BTreeSet<PodUid>,
) -> anyhow::Result<()> {
    if report.ready && api.remove_startup_taint {
        untaint(controller, api, node).await?;
    }
    marked.extend(report.pods.keys().cloned());
    for uid in marked.clone() {
        // A node speaks only for its own pods.
        let Some(workload) = controller.hub.workload(&uid).filter(|workload| workload.pod.node.name == *node)
        else {
            marked.remove(&uid);
            continue;
        };
        let (namespace, wanted) = (&workload.pod.identity.namespace, report.pods.get(&uid));
        let shown = controller
            .store()
            .pod(namespace, &workload.name)
            .map(|pod| pod.status.conditions.clone())
            .unwrap_or_default();
        let pod = (namespace.as_str(), workload.name.as_str(), uid.as_str());
        if shown.captured.as_ref() != wanted && (wanted.is_some() || !workload.enrolled) {
            let why = |state: &'_ Result<(), String>| match state {
                Ok(()) => (true, "Captured", String::new()),
                Err(reason) => (false, "NotCaptured", reason.clone()),
            };
            set_condition(api, pod, PodConditions::CAPTURED, wanted.map(why)).await?;
        }
        // Only once it has lasted, since a pod that is finishing loses its network first.
        if let Some(Err(why)) = wanted.filter(|_| workload.enrolled && shown.captured.as_ref() == wanted) {
            let key = Key { kind: Kind::Pod, namespace: namespace.clone(), name: workload.name.clone() };
            controller.announce(Event::about(&key, Some(uid.clone()), "NotCaptured", why.clone()));
        }
        let failing = report.failing.get(&uid);
        if shown.failing != failing.cloned().unwrap_or_default() {
            let ports = |ports: &BTreeSet<u16>| {
                ports
                    .iter()
                    .rev()
                    .map(|port| {
                        if *port == TOO_SLOW {
                            format!(" {}", PodConditions::SLOW)
                        } else {
                            format!(" {port}")
                        }
                    })
                    .collect::<String>()
            };
            let why = failing
                .map(|failing| (false, "HealthCheckFailed", format!("failing ports:{}", ports(failing))));
            set_condition(api, pod, PodConditions::HEALTHY, why).await?;
        }
    }
    Ok(())
}

/// Takes a pod's namespace, name and UID, and whether the condition holds, a reason and a message. Without
/// those it is removed.
pub(super) async fn set_condition(
    api: &Api,
    (namespace, name, uid): (&str, &str, &str),
    kind: &str,
    state: Option<(bool, &str, String)>,
) -> kube::Result<()> {
    let condition = state.map_or(json!({"type": kind, "$patch": "delete"}), |(holds, reason, message)| {
        json!(Condition::new(kind, holds, (reason, &message), &[], &timestamp()))
    });
    // The UID keeps this off a newer pod of the same name.
    let patch = Patch::Strategic(json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}}));
    unless_gone(
        api.of_kind(Kind::Pod, Some(namespace)).patch_status(name, &PatchParams::default(), &patch).await,
    )
}

async fn untaint(controller: &Controller, api: &Api, node: &NodeName) -> anyhow::Result<()> {
    let name = node.as_str().parse()?;
    if !controller
        .store()
        .node(&name)
        .is_some_and(|node| node.spec.taints.iter().any(|taint| taint.key == STARTUP_TAINT))
    {
        return Ok(());
    }
    let nodes = api.of_kind(Kind::Node, None);
    let current = nodes.get(node.as_str()).await?;
    let others: Vec<&Value> = current.data["spec"]["taints"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|taint| taint["key"] != STARTUP_TAINT)
        .collect();
    // The version makes this fail, rather than undo a change to the other taints.
    let patch = json!({"metadata": {"resourceVersion": current.metadata.resource_version}, "spec": {"taints": others}});
    nodes.patch(node.as_str(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    tracing::info!(%node, "removed the start-up taint");
    Ok(())
}
