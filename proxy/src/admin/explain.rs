//! What would become of a call, by the code that would carry it.

use std::sync::Arc;
use std::time::Duration;

use causeway_model::balance::{HostOutlook, TierOutlook};
use causeway_model::http::rules::ServicePort;
use causeway_model::{Flow, Mesh, PodUid, Route, ServiceName, Target, Unadmitted};
use causeway_wire::admin::{EndpointSheet, Explanation, Ruling, TierSheet};
use causeway_wire::control::Report;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::node::{LocalPod, Node};
use crate::outbound::{Dialler, start_search};
use crate::worker::Worker;

/// A path that nothing was using is probed from when it is first looked at. This is enough to find it silent.
const SETTLE: Duration = Duration::from_millis(1500);

pub async fn explain(
    node: &'static Node,
    report: &Report,
    uid: PodUid,
    (service, port, imported): (ServiceName, u16, bool),
) -> Result<Explanation, String> {
    let Some(pod) = node.pods.load().get(&uid).cloned() else {
        let why = report.pods.get(&uid).and_then(|state| state.clone().err());
        return Err(format!(
            "the pod is not captured, so the mesh has no say in its calls: {}",
            why.unwrap_or("it is not enrolled".into())
        ));
    };
    let (called, (reply, answer)) = (ServicePort { service, imported, port }, oneshot::channel());
    node.workers.spawn(pod.shard.home, async move |worker| {
        let mut paths = look(worker, &pod, &called)
            .into_iter()
            .flat_map(|first| first.tiers)
            .flat_map(|tier| tier.endpoints)
            .filter_map(|endpoint| endpoint.path);
        if paths.any(|path| path.round_trip_ms.is_none() && path.answers) {
            sleep(SETTLE).await;
        }
        let _ = reply.send(look(worker, &pod, &called));
    });
    answer.await.map_err(|error| error.to_string())?
}

fn look(worker: &'static Worker, pod: &LocalPod, called: &ServicePort) -> Result<Explanation, String> {
    let (mesh, ServicePort { service, port, .. }) = (worker.node.mesh.load_full(), called);
    let workload = mesh.workload(&pod.uid).ok_or("the pod has gone")?;
    let route = mesh.route_to(called, pod.capture.ip(false).is_none()).ok_or_else(|| {
        match mesh.knows_service(service) {
            true => format!("{service} has no TCP port {port}"),
            false => format!("there is no Service {service} with a cluster IP in {}", mesh.cluster()),
        }
    })?;
    let dialler = Dialler {
        worker,
        mesh: &mesh,
        pod,
        workload,
        client: None,
        denied: false,
        drill: worker.node.drills.affecting(service),
    };
    let tier = |tier: TierOutlook<'_>| TierSheet {
        cluster: tier.cluster.clone(),
        region: tier.region.clone(),
        remote: **tier.cluster != *mesh.cluster().as_str(),
        share_percent: (tier.share * 100.0).round() as u32,
        health_percent: tier.health.round() as u32,
        evacuated: tier.evacuated,
        ready: tier.ready,
        listed: tier.listed,
        endpoints: tier.hosts.into_iter().map(|host| endpoint(&dialler, route, host)).collect(),
    };
    let mut notes = mesh.remarks_on(&workload.pod.identity.namespace, route);
    notes.extend(dialler.drill.as_ref().map(|running| format!("A drill is rehearsing {}.", running.drill)));
    let outlook = worker.node.balancers.outlook(worker.node, route, &start_search(&mesh, workload), &dialler);
    Ok(Explanation {
        per_request: route.protocol.is_some(),
        manual: route.is_manual(),
        notes,
        tiers: outlook.into_iter().map(tier).collect(),
    })
}

fn endpoint(
    dialler: &Dialler<'_>,
    route: &Route,
    HostOutlook { target, zone, breaker, fault, in_flight }: HostOutlook<'_>,
) -> EndpointSheet {
    let (mesh, target) = (dialler.mesh, dialler.mesh.secure(target).unwrap_or(target));
    let name = match target {
        Target::Pod { cluster, pod, .. } => mesh
            .workload(&pod.uid)
            .filter(|_| cluster == mesh.cluster())
            .map_or(pod.uid.to_string(), |known| known.name.to_string()),
        Target::Plain(address) => address.to_string(),
    };
    let flow = dialler.flow(target, Some(route.service()));
    let egress = flow.as_ref().map(|flow| match mesh.may_leave(dialler.workload, flow) {
        Ok(()) => Ruling { allowed: true, why: mesh.egress_grounds(dialler.workload, flow), pod: None },
        Err(denial) => Ruling { allowed: false, why: denial.to_string(), pod: None },
    });
    EndpointSheet {
        name,
        zone: zone.cloned(),
        breaker,
        fault: fault.map(Into::into),
        in_flight,
        path: dialler.path(target, Arc::clone).map(|path| path.status()),
        flow,
        egress,
        ingress: None,
    }
}

/// At the destination.
pub fn ingress(node: &Node, flow: &Flow) -> Ruling {
    let mesh: &Mesh = &node.mesh.load();
    let callee = mesh.workload(&flow.call.to);
    let (allowed, why) = match (mesh.admit(flow), callee) {
        (Ok(_), _) if !node.pods.load().contains_key(&flow.call.to) => {
            (false, "the pod is not captured on its node".into())
        }
        (Ok(permit), Some(callee)) => (
            true,
            mesh.ingress_grounds(callee, flow)
                + &permit.audited.map(|denial| format!(", but in Audit mode, {denial}")).unwrap_or_default(),
        ),
        (Err(Unadmitted::Denied(denial)), _) => (false, denial.to_string()),
        (Err(Unadmitted::UnknownCaller), _) => (false, "its node has not heard of the caller".into()),
        _ => (false, "its node does not know it as an enrolled pod".into()),
    };
    Ruling { allowed, why, pod: callee.map(|callee| callee.name.clone()) }
}
