//! `causeway explain`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use anyhow::Context;
use causeway_control::Console;
use causeway_model::{Name, Namespace, NodeName, PodUid, ServiceName};
use causeway_wire::admin::{EndpointSheet, Explanation, Inquiry, Question, Ruling, Survey, TierSheet};
use clap::Args;
use futures_util::future::join_all;
use serde_json::json;

use super::{Common, exit_code, or_dash};
use crate::output::table;

#[derive(Args)]
#[command(
    after_help = "The first --context is the caller's. Further ones let other clusters say what their policies allow.
It exits with 3 if the call would fail.

Examples:
  causeway explain -n shop --from client --to cart:80
  causeway explain --from shop/client --to cart.shop.svc.cluster.local:80 --context uksouth --context eastus2"
)]
pub struct Explain {
    /// The calling pod
    #[arg(long, value_name = "[NAMESPACE/]POD")]
    from: String,
    /// The Service, as NAME, NAMESPACE/NAME or its DNS name
    #[arg(long, value_name = "SERVICE:PORT")]
    to: String,
    /// The calling pod's namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<Namespace>,
    #[command(flatten)]
    common: Common,
}

impl Explain {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let clusters =
            self.common.clusters.all(async |console| console.ask::<Survey>(&Inquiry::Survey).await).await?;
        let home = &clusters[0].0;
        let (namespace, name) =
            qualified(&self.from, self.namespace.as_ref().unwrap_or(&home.default_namespace))
                .context("--from")?;
        let (service, port, imported) = destination(&self.to, &namespace).context("--to")?;
        let (pod, node): (PodUid, NodeName) =
            home.ask(&Inquiry::Pod(namespace.clone(), name.clone())).await?;
        let call = format!("{namespace}/{name} on {node} -> {service}:{port}");
        let mut explanation =
            match home.ask_proxy(&node, Question::Explain { pod, service, port, imported }).await? {
                Ok(explanation) => explanation,
                Err(why) => {
                    self.common.print(&json!({"call": call, "works": false, "verdict": why}), || {
                        format!("{call}\nVerdict: {why}")
                    })?;
                    return Ok(exit_code(true));
                }
            };
        for (console, survey) in &clusters {
            ask_destinations(console, survey, &mut explanation).await;
        }
        let (works, verdict) = verdict(&explanation);
        let Explanation { per_request, notes, tiers, .. } = &explanation;
        let data = json!({"call": call, "works": works, "verdict": verdict, "perRequest": per_request, "notes": notes, "tiers": tiers});
        self.common.print(&data, || {
            let unit = if *per_request { "request" } else { "connection" };
            let head = [format!("{call}, balanced by the {unit}"), format!("Verdict: {verdict}")]
                .into_iter()
                .chain(notes.iter().cloned());
            [head.collect::<Vec<_>>().join("\n")]
                .into_iter()
                .chain(tiers.iter().map(text))
                .collect::<Vec<_>>()
                .join("\n\n")
        })?;
        Ok(exit_code(!works))
    }
}

pub fn qualified(text: &str, usual: &Namespace) -> anyhow::Result<(Namespace, Name)> {
    let (namespace, name) = text.split_once('/').unwrap_or((usual.as_str(), text));
    Ok((namespace.parse()?, name.parse()?))
}

/// With whether it is a ServiceImport.
fn destination(text: &str, usual: &Namespace) -> anyhow::Result<(ServiceName, u16, bool)> {
    let (host, port) = text.rsplit_once(':').context("give it as SERVICE:PORT")?;
    let (host, port) = (
        host.trim_end_matches('.'),
        port.parse().with_context(|| format!("{port:?} is not a port's number"))?,
    );
    let mut labels = host.split('.');
    let (namespace, name) = match (labels.next(), labels.next()) {
        (Some(name), Some(namespace)) => (namespace.parse()?, name.parse()?),
        _ => qualified(host, usual)?,
    };
    Ok((ServiceName { namespace, name }, port, host.ends_with(".svc.clusterset.local")))
}

/// It is a pod's own node that decides who may enter it. One that cannot be asked leaves that open.
async fn ask_destinations(console: &Console, survey: &Survey, explanation: &mut Explanation) {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for endpoint in explanation.tiers.iter_mut().flat_map(|tier| &mut tier.endpoints) {
        if let Some(flow) = endpoint.flow.clone().filter(|flow| flow.callee.cluster == survey.cluster) {
            by_node.entry(flow.callee.node.clone()).or_default().push((flow, endpoint));
        }
    }
    join_all(by_node.into_iter().map(async |(node, endpoints)| {
        let (flows, endpoints): (Vec<_>, Vec<_>) = endpoints.into_iter().unzip();
        let rulings = console.ask_proxy::<Vec<Ruling>>(&node, Question::Admit(flows)).await;
        for (endpoint, ruling) in endpoints.into_iter().zip(rulings.into_iter().flatten().flatten()) {
            ruling.pod.iter().for_each(|name| endpoint.name = name.to_string());
            endpoint.ingress = Some(ruling);
        }
    }))
    .await;
}

fn denial(endpoint: &EndpointSheet) -> Option<&Ruling> {
    endpoint.egress.iter().chain(&endpoint.ingress).find(|ruling| !ruling.allowed)
}

/// Why it takes no calls, if it takes none.
fn obstacle(endpoint: &EndpointSheet) -> Option<String> {
    match (denial(endpoint), &endpoint.path) {
        (Some(ruling), ..) => Some(format!("denied: {}", ruling.why)),
        (_, Some(path)) if !path.answers => Some("the node does not answer on port 15443".into()),
        _ => endpoint.fault.clone(),
    }
}

fn verdict(Explanation { tiers, manual, .. }: &Explanation) -> (bool, String) {
    let obstacles = |tier: &TierSheet| match BTreeSet::from_iter(tier.endpoints.iter().filter_map(obstacle)) {
        _ if tier.endpoints.is_empty() => Some(format!("{}: no endpoint is ready", tier.region)),
        all if all.is_empty() => tier.evacuated.then(|| format!("{}: evacuated", tier.region)),
        all => Some(format!("{}: {}", tier.region, Vec::from_iter(all).join(", "))),
    };
    let causes = tiers.iter().filter_map(obstacles).collect::<Vec<_>>().join("; ");
    let serves = |tier: &&TierSheet| tier.endpoints.iter().any(|endpoint| obstacle(endpoint).is_none());
    let denies = |tier: &&TierSheet| {
        !tier.endpoints.is_empty() && tier.endpoints.iter().all(|endpoint| denial(endpoint).is_some())
    };
    let loaded = tiers.iter().filter(|tier| tier.share_percent > 0);
    // What its own cluster denies is not tried in another.
    let refused: u32 =
        loaded.clone().filter(denies).filter(|tier| !tier.remote).map(|tier| tier.share_percent).sum();
    if (1..100).contains(&refused) {
        return (false, format!("{refused}% of calls fail. {causes}"));
    }
    let shares = loaded
        .clone()
        .filter(serves)
        .map(|tier| format!("{} ({}%)", tier.region, tier.share_percent))
        .collect::<Vec<_>>()
        .join(", ");
    let next = tiers.iter().find(serves).filter(|_| shares.is_empty() && refused == 0 && !*manual);
    let shares = next.map_or(shares, |tier| format!("{}, once they have been turned away", tier.region));
    match (shares.is_empty(), causes.is_empty()) {
        (true, true) => (false, "calls fail: the Service has no endpoints that this pod may use".into()),
        (true, false) => (false, format!("calls fail. {causes}")),
        (false, true) => (true, format!("calls go to {shares}")),
        (false, false) => (true, format!("calls go to {shares}. {causes}")),
    }
}

fn text(
    TierSheet { cluster, region, share_percent, health_percent, ready, listed, endpoints, .. }: &TierSheet,
) -> String {
    let row = |endpoint: &EndpointSheet| {
        let path = endpoint.path.as_ref().map(|path| match path.round_trip_ms.filter(|_| path.answers) {
            Some(time) => format!(
                "{}, {time:.1} ms{}",
                path.transport,
                path.mtu.map(|mtu| format!(", MTU {mtu}")).unwrap_or_default()
            ),
            None => "NO ANSWER".into(),
        });
        let policy = match (denial(endpoint), &endpoint.egress, &endpoint.ingress) {
            (Some(ruling), ..) => format!("DENIED: {}", ruling.why),
            (_, Some(egress), Some(ingress)) => format!("{}; {}", egress.why, ingress.why),
            (_, Some(egress), None) => format!("{}; its node in {cluster} was not asked", egress.why),
            (_, None, _) => "not enrolled, so the CNI decides".into(),
        };
        let (node, near) = (
            endpoint.flow.as_ref().map(|flow| &flow.callee.node),
            if endpoint.flow.is_some() { "same node" } else { "plaintext" },
        );
        [
            endpoint.name.clone(),
            or_dash(node),
            or_dash(endpoint.zone.as_ref()),
            endpoint.breaker.clone(),
            endpoint.in_flight.to_string(),
            path.unwrap_or(near.into()),
            policy,
        ]
    };
    let head = format!(
        "Region {region} of cluster {cluster}: {share_percent}% of calls, health {health_percent}%, {ready} of {listed} endpoints ready"
    );
    if endpoints.is_empty() {
        head
    } else {
        format!(
            "{head}\n{}",
            table(
                ["ENDPOINT", "NODE", "ZONE", "BREAKER", "IN FLIGHT", "PATH", "POLICY"],
                endpoints.iter().map(row)
            )
        )
    }
}
