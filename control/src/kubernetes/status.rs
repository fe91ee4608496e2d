//! Showing a proxy's report in Kubernetes: conditions on each of its pods, and the end of its node's taint.

use std::collections::BTreeSet;
use std::time::Duration;

use causeway_model::{NodeName, PodUid, TOO_SLOW, Workload};
use causeway_wire::control::Report;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};

use super::{Api, PAUSE, RETRY, timestamp, unless_gone};
use crate::Controller;
use crate::custom::Event;
use crate::mcs::api::Condition;
use crate::objects::{Key, Kind, PodConditions};

const STARTUP_TAINT: &str = "causeway.mesh/not-ready";
/// Catches a taint or condition that someone else has changed.
const RECHECK: Duration = Duration::from_secs(10);

/// Each write takes a connection to the API server, and a whole cluster may be enrolled at once.
static CAPTURE_TURNS: Semaphore = Semaphore::const_new(8);

/// Each is kept up by itself, so that failover and scheduling never wait in the queue of [`CAPTURE_TURNS`].
#[derive(Clone, Copy, PartialEq)]
enum Topic {
    Capture,
    /// Of the pods, and of the node's proxy.
    Health,
}

struct Mirror<'a> {
    controller: &'a Controller,
    api: &'a Api,
    node: &'a NodeName,
    topic: Topic,
    /// Pods that may have a condition to remove.
    marked: BTreeSet<PodUid>,
}

pub async fn reflect(
    controller: &Controller,
    api: &Api,
    node: &NodeName,
    reports: watch::Receiver<Option<Report>>,
) -> ! {
    let marked: BTreeSet<PodUid> = {
        let store = controller.store();
        let pods = store
            .scopes()
            .flat_map(|(_, scope)| scope.pods.values())
            .filter(|pod| pod.status.conditions != PodConditions::default());
        pods.filter(|pod| pod.spec.node_name.as_ref().is_some_and(|name| name.as_str() == node.as_str()))
            .filter_map(|pod| pod.metadata.uid.clone())
            .collect()
    };
    let mirror = |topic, marked| Mirror { controller, api, node, topic, marked };
    tokio::select! {
        never = mirror(Topic::Capture, marked.clone()).follow(reports.clone()) => never,
        never = mirror(Topic::Health, marked).follow(reports) => never,
    }
}

impl Mirror<'_> {
    async fn follow(mut self, mut reports: watch::Receiver<Option<Report>>) -> ! {
        let mut recheck_soon = false;
        loop {
            let report = reports.borrow_and_update().clone();
            let mut pause = if std::mem::take(&mut recheck_soon) { 2 * PAUSE } else { RECHECK };
            if let Some(report) = report
                && let Err(error) = self.show(&report).await
            {
                tracing::warn!(node = %self.node, "cannot record the state of the node's pods: {error}");
                pause = RETRY;
            }
            // The sender outlives this, so only the time can run out.
            if tokio::time::timeout(pause, reports.changed()).await.is_ok() {
                // What is shown is compared with the store, where the last write may not be yet.
                recheck_soon = true;
            }
        }
    }

    async fn show(&mut self, report: &Report) -> anyhow::Result<()> {
        let Self { controller, api, node, topic, .. } = *self;
        if topic == Topic::Health && report.ready && api.remove_startup_taint {
            untaint(controller, api, node).await?;
        }
        self.marked.extend(report.pods.keys().cloned());
        for uid in self.marked.clone() {
            // A node speaks only for its own pods.
            let Some(workload) =
                controller.hub.workload(&uid).filter(|workload| workload.pod.node.name == *node)
            else {
                self.marked.remove(&uid);
                continue;
            };
            let shown = controller
                .store()
                .pod(&workload.pod.identity.namespace, &workload.name)
                .map(|pod| pod.status.conditions.clone())
                .unwrap_or_default();
            match topic {
                Topic::Capture => self.show_capture(&workload, &shown, report.pods.get(&uid)).await?,
                Topic::Health => self.show_health(&workload, &shown, report.failing.get(&uid)).await?,
            }
        }
        Ok(())
    }

    async fn show_capture(
        &self,
        workload: &Workload,
        shown: &PodConditions,
        wanted: Option<&Result<(), String>>,
    ) -> anyhow::Result<()> {
        if shown.captured.as_ref() != wanted && (wanted.is_some() || !workload.enrolled) {
            let why = wanted.map(|state| match state {
                Ok(()) => (true, "Captured", String::new()),
                Err(reason) => (false, "NotCaptured", reason.clone()),
            });
            let _turn = CAPTURE_TURNS.acquire().await?;
            set_condition(self.api, names(workload), PodConditions::CAPTURED, why).await?;
        }
        // Only once it has lasted, since a pod that is finishing loses its network first.
        if let Some(Err(why)) = wanted.filter(|_| workload.enrolled && shown.captured.as_ref() == wanted) {
            let Workload { pod, name, .. } = workload;
            let key = Key { kind: Kind::Pod, namespace: pod.identity.namespace.clone(), name: name.clone() };
            self.controller.announce(Event::about(&key, Some(pod.uid.clone()), "NotCaptured", why.clone()));
        }
        Ok(())
    }

    async fn show_health(
        &self,
        workload: &Workload,
        shown: &PodConditions,
        failing: Option<&BTreeSet<u16>>,
    ) -> kube::Result<()> {
        if shown.failing == failing.cloned().unwrap_or_default() {
            return Ok(());
        }
        let port = |port: &u16| {
            if *port == TOO_SLOW { format!(" {}", PodConditions::SLOW) } else { format!(" {port}") }
        };
        let why = failing.map(|ports| {
            let ports: String = ports.iter().rev().map(port).collect();
            (false, "HealthCheckFailed", format!("failing ports:{ports}"))
        });
        set_condition(self.api, names(workload), PodConditions::HEALTHY, why).await
    }
}

fn names(Workload { pod, name, .. }: &Workload) -> (&str, &str, &str) {
    (pod.identity.namespace.as_str(), name.as_str(), pod.uid.as_str())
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
