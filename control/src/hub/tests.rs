use futures_util::FutureExt;
use serde_json::json;
use tokio::time::Instant;

use super::*;
use crate::folder::parse;
use crate::store::Store;

fn change(hub: &Hub, namespace: &str) {
    let settings =
        Settings { enrolled_namespaces: [namespace.parse().unwrap()].into(), ..Settings::default() };
    hub.publish_local(Delta { settings: Some(settings.into()), ..Delta::default() }, Trials::new());
}

/// Whether it is a snapshot, and which change it shows.
fn heard(follower: &mut Follower<'_>) -> Option<(bool, String)> {
    let Update { delta, .. } = &*follower.next().now_or_never()?;
    Some((!delta.replaces.is_empty(), delta.settings.as_ref()?.enrolled_namespaces.first()?.to_string()))
}

#[test]
fn followers_share_a_snapshot_that_is_no_older_than_they_are() {
    let hub = Hub::new("uksouth".parse().unwrap());
    change(&hub, "a");
    hub.refresh_snapshot();
    change(&hub, "b");
    let (mut one, mut other) = (hub.follow(), hub.follow());
    assert_eq!(heard(&mut one), None);
    change(&hub, "c");
    assert_eq!(heard(&mut other), None);
    hub.refresh_snapshot();
    change(&hub, "d");
    let [first, second] = [&mut one, &mut other].map(|follower| follower.next().now_or_never().unwrap());
    assert!(Arc::ptr_eq(&first, &second) && first.version == 3);
    assert_eq!((heard(&mut one), heard(&mut one)), (Some((false, "d".into())), None));

    (0..=BACKLOG).for_each(|number| change(&hub, &format!("n{number}")));
    assert_eq!(heard(&mut one), None);
    hub.refresh_snapshot();
    assert_eq!(heard(&mut one), Some((true, format!("n{BACKLOG}"))));
}

#[tokio::test(start_paused = true)]
async fn only_other_nodes_pods_and_endpoints_wait_for_a_round() {
    let hub = Arc::new(Hub::new("uksouth".parse().unwrap()));
    tokio::spawn(hub.clone().make_rounds());
    hub.refresh_snapshot();
    let _others = Vec::from_iter((1..1000).map(|n| hub.follow_for(&format!("n{n}").parse().unwrap())));
    let (heard, mut hearing) = tokio::sync::mpsc::unbounded_channel();
    let shared = hub.clone();
    tokio::spawn(async move {
        let mut follower = shared.follow_for(&"here".parse().unwrap());
        while heard.send(follower.next().map(|_| Instant::now()).await).is_ok() {}
    });
    let ranges = crate::Ranges { pods: vec!["10.0.0.0/24".parse().unwrap()], services: vec![] };
    let mut store = Store::new("uksouth".parse().unwrap(), vec![], ranges, None);
    let mut apply = |manifest: &str| {
        parse(manifest.as_bytes()).unwrap().into_iter().for_each(|object| store.put(object));
        hub.publish_local(store.delta(), Trials::new());
    };
    let pod = |name, node| {
        format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{nodeName: {node}}}}}")
    };
    let slice = |pods: &[&str]| {
        let endpoints = Vec::from_iter(
            pods.iter()
                .map(|name| json!({"addresses": ["10.0.0.1"], "targetRef": {"kind": "Pod", "name": name}})),
        );
        let metadata = json!({"name": "cart", "labels": {"kubernetes.io/service-name": "cart"}});
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "endpoints": endpoints}).to_string()
    };
    let service = |audience| {
        let metadata = json!({"name": "cart", "labels": {"causeway.mesh/global": "true"}, "annotations": {"causeway.mesh/export-to": audience}});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "10.96.0.1"}}).to_string()
    };
    let enrolled = "{apiVersion: v1, kind: Namespace, metadata: {name: default, labels: {causeway.mesh/enabled: 'true'}}}";
    hearing.recv().await.unwrap();

    let relabelled =
        |name, labels| pod(name, "n1").replace("metadata: {", &format!("metadata: {{labels: {labels}, "));
    let finished = |manifest: String| manifest.replace("spec:", "status: {phase: Failed}, spec:");
    let at =
        |ip, manifest: &str| manifest.replace("spec:", &format!("status: {{podIPs: [{{ip: {ip}}}]}}, spec:"));
    let outside = relabelled("d", "{causeway.mesh/enabled: 'false'}");

    // Each change, and the milliseconds until it is heard.
    let changes = [
        (enrolled.into(), 0),
        (pod("a", "n1"), 0),
        (pod("b", "n1"), 200),
        (service("*"), 0),
        (slice(&[]), 200),
        (slice(&["a"]), 0),
        (pod("c", "here"), 0),
        (slice(&["a", "c"]), 0),
        (slice(&["a", "b", "c"]), 200),
        (slice(&["a", "b"]), 0),
        (slice(&["a"]), 200),
        (service("eastus2"), 0),
        (relabelled("a", "{role: admin}"), 0),
        (finished(pod("b", "n1")), 200),
        (outside.clone(), 200),
        (at("10.0.0.7", &outside), 200),
        (at("10.0.0.8", &outside), 0),
        (finished(outside), 0),
        (at("10.0.0.7", &pod("e", "n1")), 200),
        (at("10.0.0.8", &pod("e", "n1")), 200),
        (slice(&["a"]).replace(r#"service-name":"cart"#, r#"service-name":"other"#), 0),
    ];
    for (manifest, delay) in changes {
        let made = Instant::now();
        apply(&manifest);
        assert_eq!((hearing.recv().await.unwrap() - made).as_millis(), delay, "{manifest}");
    }
}
