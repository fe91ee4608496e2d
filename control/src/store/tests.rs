use causeway_model::{Audience, Backend, Delta, PortMapping, Readiness};

use super::*;
use crate::folder::parse;

const SHOP: &str = r#"
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {causeway.mesh/enabled: "true"}}}
---
apiVersion: v1
kind: Node
metadata: {name: n1}
status: {addresses: [{type: Hostname, address: n1}, {type: InternalIP, address: "fd00::1"}, {type: InternalIP, address: 10.1.0.4}]}
---
apiVersion: v1
kind: PodList
items:
- {metadata: {name: a, namespace: shop, uid: u-a}, spec: {nodeName: n1, serviceAccountName: cart}, status: {podIP: 10.244.0.1}}
- {metadata: {name: out, namespace: shop, labels: {causeway.mesh/enabled: "false"}}, spec: {nodeName: n1}, status: {podIP: 10.244.0.2}}
- {metadata: {name: host, namespace: shop}, spec: {nodeName: n1, hostNetwork: true}, status: {podIP: 10.1.0.4}}
- {metadata: {name: done, namespace: shop}, spec: {nodeName: n1}, status: {phase: Succeeded, podIP: 10.244.0.1}}
- {metadata: {name: stray, namespace: shop}, spec: {nodeName: n1}, status: {podIPs: [{ip: 10.9.0.1}]}}
- {metadata: {name: pending, namespace: shop}, spec: {}}
---
apiVersion: v1
kind: Service
metadata: {name: cart, namespace: shop, labels: {causeway.mesh/global: "true"}}
spec:
  clusterIP: 10.96.0.1
  ports: [{name: web, port: 80, targetPort: http}, {name: dns, port: 53, protocol: UDP}]
status: {loadBalancer: {ingress: [{ip: 20.0.0.1}, {ip: 20.0.0.9, ipMode: Proxy}, {hostname: x}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: cart-1, namespace: shop, labels: {kubernetes.io/service-name: cart}}
addressType: IPv4
ports: [{name: dns, port: 5353, protocol: UDP}, {name: web, port: 8080}]
endpoints:
- {addresses: [10.244.0.1], targetRef: {kind: Pod, name: a, uid: u-a}}
- {addresses: [10.244.0.2], targetRef: {kind: Pod, name: out}, conditions: {ready: false}}
- {addresses: [10.1.0.4], targetRef: {kind: Pod, name: host}, conditions: {ready: false, terminating: true}}
- {addresses: [10.9.0.1]}
- {addresses: [10.244.0.7], targetRef: {kind: Pod, name: a, uid: an-older-a}}
- {addresses: [10.244.0.8], targetRef: {kind: Pod, name: unheard-of}}
"#;

fn load(store: &mut Store, text: &str) -> Delta {
    parse(text.as_bytes()).unwrap().into_iter().for_each(|object| store.put(object));
    store.delta()
}

fn store() -> Store {
    let ranges = Ranges {
        pods: vec!["10.244.0.0/16".parse().unwrap()],
        services: vec!["10.96.0.0/16".parse().unwrap()],
    };
    Store::new("home".parse().unwrap(), vec![], ranges, None)
}

#[test]
fn pods_become_workloads_only_while_they_hold_their_own_address() {
    let delta = load(&mut store(), SHOP);
    let describe = |w: &Arc<causeway_model::Workload>| {
        format!("{} {} {} {:?}", w.pod.uid, w.pod.identity, w.enrolled, w.pod.node.address)
    };
    assert_eq!(
        delta.workloads.put.iter().map(describe).collect::<Vec<_>>(),
        [
            "out.shop shop/default false Some(10.1.0.4)",
            "stray.shop shop/default true Some(10.1.0.4)",
            "u-a shop/cart true Some(10.1.0.4)"
        ]
    );
}

#[test]
fn endpoints_are_joined_to_their_pods() {
    let delta = load(&mut store(), SHOP);
    let slice = &delta.slices.put[0];
    let endpoints = slice.endpoints.iter().map(|endpoint| match &endpoint.backend {
        Backend::Enrolled(pod) => (pod.uid.to_string(), endpoint.readiness),
        Backend::Address(ip) => (ip.to_string(), endpoint.readiness),
    });
    let expected = [
        ("u-a", Readiness::Ready),
        ("10.244.0.2", Readiness::Unready),
        ("10.1.0.4", Readiness::Draining),
        ("stray.shop", Readiness::Ready),
    ];
    assert_eq!(endpoints.collect::<Vec<_>>(), expected.map(|(name, readiness)| (name.to_owned(), readiness)));
    assert_eq!(slice.ports, [PortMapping { service: 80, target: 8080 }]);
}

#[test]
fn addresses_outside_the_ranges_are_captured_too() {
    let captured =
        load(&mut store(), SHOP).settings.unwrap().captured.iter().map(IpNet::to_string).collect::<Vec<_>>();
    assert_eq!(
        captured,
        [
            "10.9.0.0/24",
            "10.96.0.0/16",
            "10.244.0.0/16",
            "20.0.0.1/32",
            "241.0.0.0/8",
            "244.0.0.0/6",
            "fdca:5e3a:7d00::f100:0/104",
            "fdca:5e3a:7d00::f400:0/102"
        ]
    );
}

#[test]
fn only_what_changed_is_passed_on() {
    let mut store = store();
    load(&mut store, SHOP);
    assert!(load(&mut store, SHOP).is_empty());

    let delta = load(&mut store, &SHOP.replace("port: 8080", "port: 8081"));
    assert_eq!(
        (delta.slices.put.len(), delta.workloads.put.len(), delta.services.put.len(), delta.settings),
        (1, 0, 0, None)
    );

    let delta = load(&mut store, &SHOP.replace("address: 10.1.0.4", "address: 10.1.0.5"));
    assert_eq!((delta.slices.put.len(), delta.workloads.put.len()), (1, 3));

    parse(SHOP.as_bytes()).unwrap().iter().for_each(|object| store.remove(&object.key()));
    let delta = store.delta();
    assert_eq!(
        (delta.slices.remove.len(), delta.workloads.remove.len(), delta.services.remove.len()),
        (1, 3, 1)
    );
    assert!(store.namespaces.is_empty());
}

#[test]
fn a_mistake_in_export_to_exports_nothing() {
    let audience = |list: &str| {
        let annotated = format!("name: cart, annotations: {{causeway.mesh/export-to: {list:?}}}, namespace");
        load(&mut store(), &SHOP.replace("name: cart, namespace", &annotated)).slices.put[0].audience.clone()
    };
    assert_eq!(audience("*"), Audience::AllPeers);
    assert_eq!(
        audience("east, west,"),
        Audience::Only(["east", "west"].map(|name| name.parse().unwrap()).into())
    );
    assert_eq!(audience(""), Audience::Only([].into()));
    assert_eq!(audience("east;west"), Audience::Only([].into()));
}

#[test]
fn ranges_are_learned_from_the_cluster() {
    let cluster = r#"
{apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: kubernetes}, spec: {cidrs: [10.96.0.0/12]}}
---
{apiVersion: v1, kind: Node, metadata: {name: n2}, spec: {podCIDRs: [10.244.0.0/23]}}
---
apiVersion: acn.azure.com/v1alpha
kind: NodeNetworkConfig
metadata: {name: n3, namespace: kube-system}
status: {networkContainers: [{subnetAddressSpace: 10.9.0.0/16}]}
---
{apiVersion: v1, kind: Pod, metadata: {name: flat, namespace: shop}, spec: {nodeName: n1}, status: {podIP: 10.1.0.77}}
---"#;
    let mut store = Store::new("home".parse().unwrap(), vec![], Ranges::default(), None);
    let captured = load(&mut store, &format!("{cluster}{SHOP}"))
        .settings
        .unwrap()
        .captured
        .iter()
        .map(IpNet::to_string)
        .collect::<Vec<_>>();
    // A pod in the nodes' own subnet has neighbours that are not pods.
    assert_eq!(captured[..4], ["10.1.0.77/32", "10.9.0.0/16", "10.96.0.0/12", "10.244.0.0/23"]);
}

#[test]
fn the_meshs_own_namespace_is_never_enrolled() {
    let mut store = Store::new("home".parse().unwrap(), vec![], Ranges::default(), "shop".parse().ok());
    let delta = load(&mut store, SHOP);
    assert!(
        delta.settings.unwrap().enrolled_namespaces.is_empty()
            && !delta.workloads.put.iter().any(|workload| workload.enrolled)
    );
}

#[test]
fn the_global_label_exports_nothing_of_a_headless_service() {
    let mut store = store();
    let delta = load(&mut store, &SHOP.replace("clusterIP: 10.96.0.1", "clusterIP: None"));
    assert!(delta.services.put.is_empty() && delta.slices.put.is_empty());
    assert!(
        store
            .namespaces
            .values()
            .flat_map(|entry| &entry.notes.warnings)
            .any(|warning| warning.contains("needs a ClusterIP"))
    );
}

#[test]
fn a_change_of_nodes_gives_what_starting_afresh_would() {
    let node = |name: &str, zone: &str, range: &str| {
        format!(
            "{{apiVersion: v1, kind: Node, metadata: {{name: {name}, labels: {{topology.kubernetes.io/zone: {zone}}}}}, spec: {{podCIDRs: [{range}]}}}}"
        )
    };
    let learning = || Store::new("home".parse().unwrap(), vec![], Ranges::default(), None);
    let (mut store, mut text, mut model, mut settings) =
        (learning(), SHOP.to_owned(), Inventory::default(), None);
    model.apply(&load(&mut store, SHOP));
    for change in
        [node("n2", "z2", "10.244.0.0/30"), node("n1", "z1", "10.9.0.0/28"), node("n2", "z2", "10.7.0.0/24")]
    {
        let delta = load(&mut store, &change);
        model.apply(&delta);
        settings = delta.settings.or(settings);
        text += &format!("\n---\n{change}");
        let (fresh, mut expected) = (load(&mut learning(), &text), Inventory::default());
        expected.apply(&fresh);
        assert_eq!((&model, &settings), (&expected, &fresh.settings), "after {change}");
    }
}
