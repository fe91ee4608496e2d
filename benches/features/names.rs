//! `clusterset.local` lookups, beside those that a DNS cache on the node answers.

use anyhow::{Context, ensure};
use causeway_lab::{Cluster, ENROLLED, Pod, PodSpec, UNENROLLED, eventually, output, path};
use serde_json::{Value, json};

use crate::{Effort, print_rates};

const CACHE: &str = "169.254.10.10";
const OTHER: &str = "db.shop.svc.cluster.local";

pub fn compare(home: &mut Cluster, web: &Pod, effort: Effort) -> anyhow::Result<()> {
    let outsider = home.add_pod(PodSpec { namespace: UNENROLLED, ..PodSpec::new("outsider", 0) })?;
    let node = &home.nodes[0].proxy.host;
    node.ip(&format!("address add {CACHE} dev lo"))?;
    let options =
        format!("--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --host-record={OTHER},192.0.2.1");
    let _cache = node.spawn("dnsmasq", options.split(' '))?;
    let objects = [headless("db", 1), headless("big", 1000)].concat();
    std::fs::write(home.manifests().join("names.json"), serde_json::to_vec(&objects)?)?;

    let rows = [
        ("dnsmasq, from outside the mesh", (&outsider, OTHER)),
        ("dnsmasq, from an enrolled pod", (web, OTHER)),
        ("A Service in `clusterset.local`", (web, "db.shop.svc.clusterset.local")),
        ("One pod of a Service's 1,000", (web, "198-18-3-250.uksouth.big.shop.svc.clusterset.local")),
    ];
    for (_, (pod, name)) in rows {
        eventually(name, || look_up(pod, name, "-n 1 -t 1"))?;
    }
    print_rates("Lookups, 16 at a time", home, &rows, effort, |(pod, name)| {
        look_up(pod, name, &format!("-q 16 -l {}", effort.seconds))
    })
}

/// Returns how many were answered, and how many a second. One that is lost or denied is an error.
fn look_up(pod: &Pod, name: &str, options: &str) -> anyhow::Result<(f64, f64)> {
    std::fs::write(path("queries"), format!("{name} A\n"))?;
    let text = output(
        pod.command("dnsperf").args(["-s", CACHE]).args(options.split(' ')).arg("-d").arg(path("queries")),
    )?;
    let figure = |label: &str| -> anyhow::Result<f64> {
        let after = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(after.with_context(|| format!("no {label:?} in {text}"))?.parse()?)
    };
    ensure!(figure("NOERROR")? == figure("Queries sent:")?, "lookups failed:\n{text}");
    Ok((figure("NOERROR")?, figure("Queries per second:")?))
}

fn headless(name: &str, pods: usize) -> [Value; 4] {
    let metadata =
        json!({"name": name, "namespace": ENROLLED, "labels": {"kubernetes.io/service-name": name}});
    let endpoints = Vec::from_iter(
        (0..pods).map(|pod| json!({"addresses": [format!("198.18.{}.{}", pod / 250, pod % 250 + 1)]})),
    );
    let mcs = "multicluster.x-k8s.io/v1beta1";
    [
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "endpoints": endpoints}),
        json!({"apiVersion": mcs, "kind": "ServiceExport", "metadata": metadata}),
        json!({"apiVersion": mcs, "kind": "ServiceImport", "metadata": metadata, "spec": {"type": "Headless", "ports": []}, "status": {"clusters": [{"cluster": "uksouth"}]}}),
    ]
}
