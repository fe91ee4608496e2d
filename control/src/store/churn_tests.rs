//! Pods and slices are translated piecemeal. Whatever happens to them, that must give what starting afresh would.

use std::fmt::Write;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::folder::parse;

/// Each Service's slices depend on pods, or pods on them, in a way of its own.
const SERVICES: [&str; 5] = ["plain", "shared", "checked", "fenced", "headless"];
const STANDING: &str = r#"
{apiVersion: v1, kind: Node, metadata: {name: n0}, status: {addresses: [{type: InternalIP, address: 10.1.0.4}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: n1}, status: {addresses: [{type: InternalIP, address: 10.1.0.5}]}}
---
apiVersion: causeway.mesh/v1alpha1
kind: TrafficPolicy
metadata: {name: checked, namespace: shop}
spec: {targetRefs: [{kind: Service, name: checked}], healthCheck: {tcp: {}}}
---
apiVersion: causeway.mesh/v1alpha1
kind: TrafficPolicy
metadata: {name: fenced, namespace: shop}
spec: {targetRefs: [{kind: Service, name: fenced}], tenantRouting: {header: x-tenant}}
---
apiVersion: causeway.mesh/v1alpha1
kind: AccessPolicy
metadata: {name: shared, namespace: shop}
spec: {podSelector: {matchLabels: {app: shared}}, allow: []}
---
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata: {name: foreign, namespace: shop}
spec: {endpointSelector: {matchLabels: {app: plain}}, ingress: [{}]}
---
{apiVersion: multicluster.x-k8s.io/v1alpha1, kind: ServiceExport, metadata: {name: headless, namespace: shop}}
"#;

/// Mostly `usual`.
fn either(rng: &mut Rng, usual: impl Into<Value>, rare: impl Into<Value>) -> Value {
    if rng.u8(..5) == 0 { rare.into() } else { usual.into() }
}

/// So few that they often collide. The last is outside the pod range.
fn address(rng: &mut Rng) -> &'static str {
    rng.choice(["10.244.0.1", "10.244.0.2", "10.244.0.3", "10.244.0.4", "10.244.0.5", "10.9.0.1"]).unwrap()
}

fn pod(rng: &mut Rng) -> Value {
    let (number, app, ip) = (rng.u8(..6), rng.choice(SERVICES), address(rng));
    let conditions = json!([
        {"type": "causeway.mesh/Captured", "status": rng.choice(["True", "False"]), "message": "why"},
        {"type": "causeway.mesh/Healthy", "status": "False", "message": "failing ports: 8080"},
    ]);
    let status = json!({"phase": either(rng, "Running", "Failed"), "podIP": ip, "conditions": either(rng, json!([]), conditions)});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("p{number}"),
            "namespace": "shop",
            "uid": either(rng, format!("u{number}"), format!("v{number}")),
            "labels": {"app": app, "causeway.mesh/enabled": either(rng, "true", "false")},
            "annotations": {"causeway.mesh/plaintext-ports": either(rng, "", "8080,what")},
            "deletionTimestamp": either(rng, (), "2027-01-01T00:00:00Z"),
        },
        "spec": {"nodeName": rng.choice([Some("n0"), Some("n1"), Some("n1"), None]), "hostNetwork": either(rng, false, true)},
        "status": either(rng, status, json!({"phase": "Pending"})),
    })
}

fn slice(rng: &mut Rng) -> Value {
    let endpoints = Vec::from_iter((0..rng.u8(..5)).map(|_| {
        let number = rng.u8(..6);
        let target = json!({"kind": "Pod", "name": format!("p{number}"), "uid": either(rng, "", format!("u{number}"))});
        json!({
            "addresses": [address(rng)],
            "targetRef": either(rng, target, json!({})),
            "conditions": either(rng, json!({}), json!({"ready": false, "serving": false, "terminating": true})),
        })
    }));
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": format!("s{}", rng.u8(..6)), "namespace": "shop", "labels": {"kubernetes.io/service-name": rng.choice(SERVICES)}},
        "addressType": "IPv4",
        "ports": [{"name": "web", "port": either(rng, 8080, 8081)}],
        "endpoints": endpoints,
    })
}

fn service(rng: &mut Rng) -> Value {
    let number = rng.usize(..SERVICES.len());
    let (name, ip) = (SERVICES[number], format!("10.96.0.{number}"));
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "shop", "labels": {"causeway.mesh/global": matches!(name, "shared" | "fenced").to_string()}},
        "spec": {
            "clusterIP": if name == "headless" { "None" } else { &ip },
            "selector": {"app": name},
            "ports": [{"name": "web", "port": 80, "appProtocol": "http"}],
        },
    })
}

fn namespace(rng: &mut Rng) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": {"causeway.mesh/enabled": either(rng, "true", "false")}}})
}

fn objects(text: impl ToString) -> Vec<Object> {
    parse(text.to_string().as_bytes()).unwrap()
}

/// A store, and what it has passed on.
struct Followed(Store, Inventory, Option<Arc<Settings>>);

impl Followed {
    fn new(all: impl IntoIterator<Item = Object>) -> Self {
        let [pods, services] = ["10.244.0.0/16", "10.96.0.0/16"].map(|range| vec![range.parse().unwrap()]);
        let mut store =
            Store::new("home".parse().unwrap(), vec![], Ranges { pods, services }, "own".parse().ok());
        objects(STANDING).into_iter().chain(all).for_each(|object| store.put(object));
        Self(store, Inventory::default(), None)
    }

    fn follow(&mut self) {
        let delta = self.0.delta();
        self.1.apply(&delta);
        self.2 = delta.settings.or(self.2.take());
    }

    fn shown(&mut self) -> String {
        self.follow();
        let Self(store, model, settings) = self;
        let notes = (
            Vec::from_iter(store.warnings()),
            Vec::from_iter(store.statuses()),
            Vec::from_iter(store.events()),
        );
        format!("{model:?} {settings:?} {notes:?}")
    }
}

#[test]
fn any_churn_gives_what_starting_afresh_would() {
    let (mut rng, mut all) = (Rng::with_seed(1), BTreeMap::new());
    let (mut followed, mut seen) = (Followed::new([]), String::new());
    for round in 0..2000 {
        for _ in 0..rng.u8(1..4) {
            let make = match rng.u8(..40) {
                0 => namespace,
                1..4 => service,
                4..16 => slice,
                _ => pod,
            };
            let object = objects(make(&mut rng)).remove(0);
            if rng.u8(..8) == 0 {
                followed.0.remove(&object.key());
                all.remove(&object.key());
            } else {
                followed.0.put(object.clone());
                all.insert(object.key(), object);
            }
        }
        let shown = followed.shown();
        assert_eq!(shown, Followed::new(all.values().cloned()).shown(), "in round {round}");
        writeln!(seen, "{shown}").unwrap();
    }
    let effects = [
        "pending: 2",
        "checks: [Health",
        "fences: [(8081",
        "failing: [8080",
        "hostname: Some",
        "CutOff",
        "nothing guards",
        "10.9.0.0/24",
    ];
    assert_eq!(effects.map(|effect| (effect, seen.contains(effect))), effects.map(|effect| (effect, true)));
}

#[test]
fn a_pod_that_hid_another_with_its_uid_leaves_that_one() {
    let twin = |name| {
        objects(format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, namespace: shop, uid: u}}, spec: {{nodeName: n0}}}}"
        ))
    };
    let shop = objects("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    let mut followed = Followed::new([shop, twin("a"), twin("b")].concat());
    followed.follow();
    followed.0.remove(&twin("b")[0].key());
    followed.follow();
    assert_eq!(Vec::from_iter(followed.1.workloads.values().map(|pod| pod.name.as_str())), ["a"]);
}
