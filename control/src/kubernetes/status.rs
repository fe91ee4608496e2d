//! Showing a proxy's report in Kubernetes: a condition on each of its pods, and the end of its node's taint.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use causeway_model::{NodeName, PodUid};
use causeway_wire::control::Report;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Api, RETRY, timestamp, unless_gone};
use crate::mcs::api::Condition;
use crate::objects::{Captured, Kind};
use crate::{Cluster, Controller};

const STARTUP_TAINT: &str = "causeway.mesh/not-ready";
/// Catches a taint or condition that someone else has changed.
const RECHECK: Duration = Duration::from_secs(10);

pub async fn reflect(
    controller: &Controller,
    node: &NodeName,
    mut reports: watch::Receiver<Option<Report>>,
) -> Infallible {
    let Cluster::Kubernetes(api) = &controller.cluster else { return std::future::pending().await };
    // Pods that may have a condition to remove.
    let mut marked: BTreeSet<PodUid> = {
        let store = controller.store();
        let pods = store
            .scopes()
            .flat_map(|(_, scope)| scope.pods.values())
            .filter(|pod| pod.status.captured.0.is_some());
        pods.filter(|pod| pod.spec.node_name.as_ref().is_some_and(|name| name.as_str() == node.as_str()))
            .filter_map(|pod| pod.metadata.uid.clone())
            .collect()
    };
    loop {
        let (report, mut pause) = (reports.borrow_and_update().clone(), RECHECK);
        if let Some(report) = report
            && let Err(error) = write(controller, api, node, &report, &mut marked).await
        {
            tracing::warn!(%node, "cannot record the state of the node's pods: {error}");
            pause = RETRY;
        }
        // The sender outlives this, so only the time can run out.
        let _ = tokio::time::timeout(pause, reports.changed()).await;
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
        let shown =
            controller.store().pod(namespace, &workload.name).and_then(|pod| pod.status.captured.0.clone());
        if shown.as_ref() == wanted || (wanted.is_none() && workload.enrolled) {
            continue;
        }
        let condition = wanted.map(|state| {
            let why =
                state.as_ref().map_or_else(|reason| ("NotCaptured", reason.as_str()), |()| ("Captured", ""));
            Condition::new(Captured::TYPE, state.is_ok(), why, &[], &timestamp())
        });
        set_condition(api, namespace.as_str(), workload.name.as_str(), uid.as_str(), condition).await?;
    }
    Ok(())
}

pub(super) async fn set_condition(
    api: &Api,
    namespace: &str,
    name: &str,
    uid: &str,
    condition: Option<Condition>,
) -> kube::Result<()> {
    let condition =
        condition.map_or(json!({"type": Captured::TYPE, "$patch": "delete"}), |condition| json!(condition));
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
