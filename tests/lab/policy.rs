//! NetworkPolicy keeps its meaning inside the mesh.

use std::fs;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::support::*;

const OTHER_PORT: u16 = 8081;

fn set_policy(cluster: &Cluster, spec: Value) -> Result<()> {
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "guard", "namespace": ENROLLED}, "spec": spec});
    Ok(fs::write(cluster.manifests().join("policy.json"), policy.to_string())?)
}

/// Waits until these are the verdicts: for each caller, `+` or `-` on each of the two ports.
fn expect(callers: &[(&Pod, Ipv4Addr)], verdicts: &str) -> Result<()> {
    let row = |(caller, to): &(&Pod, Ipv4Addr)| {
        [PORT, OTHER_PORT].map(|port| if call(caller, (*to, port)).is_ok() { "+" } else { "-" }).concat()
    };
    eventually(verdicts, || {
        let found = callers.iter().map(row).collect::<Vec<_>>().join(" ");
        ensure!(found == verdicts, "found {found}");
        Ok(())
    })
}

#[test]
fn ingress_is_judged_by_caller_and_real_port_on_every_path() {
    sandboxed(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 2), ("eastus2", 1)]))?;
        let [home, away] = &mut lab.clusters[..] else { unreachable!() };
        home.enrol(UNENROLLED, true)?;
        let db = home.add_pod(PodSpec::new("db", 0))?;
        [PORT, OTHER_PORT].into_iter().for_each(|port| serve_name(&db, port));
        // Crossed, so that judging by the Service's port would show.
        let ports = [(PORT, OTHER_PORT), (OTHER_PORT, PORT)];
        let (service, from_away) = (
            home.add_service(ENROLLED, "db", &ports, true)?,
            away.add_service(ENROLLED, "db", &ports, true)?,
        );
        let (near, far, job) = (
            home.add_pod(PodSpec::new("web-1", 0))?,
            home.add_pod(PodSpec::new("web-2", 1))?,
            home.add_pod(PodSpec::new("job", 1))?,
        );
        let (foreign, remote) = (
            home.add_pod(PodSpec { namespace: UNENROLLED, ..PodSpec::new("web-3", 1) })?,
            away.add_pod(PodSpec::new("web-4", 0))?,
        );
        let callers = [
            (&near, db.ip),
            (&far, db.ip),
            (&far, service),
            (&job, db.ip),
            (&foreign, db.ip),
            (&remote, from_away),
            (&db, service),
        ];
        expect(&callers, "++ ++ ++ ++ ++ ++ ++")?;

        let (web, legacy) = (
            json!({"matchLabels": {"app": "web"}}),
            json!({"matchLabels": {"kubernetes.io/metadata.name": UNENROLLED}}),
        );
        for (ingress, verdicts) in [
            (json!([]), "-- -- -- -- -- -- ++"),
            (json!([{"from": [{"podSelector": web}], "ports": [{"port": PORT}]}]), "+- +- -+ -- -- -- ++"),
            (json!([{"from": [{"namespaceSelector": legacy, "podSelector": web}]}]), "-- -- -- -- ++ -- ++"),
            (
                json!([{"from": [{"namespaceSelector": legacy}, {"podSelector": web}]}]),
                "++ ++ ++ -- ++ -- ++",
            ),
            (
                json!([{"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.244.1.0/24"]}}]}]),
                "-- ++ ++ ++ ++ -- ++",
            ),
            (json!([{}]), "++ ++ ++ ++ ++ -- ++"),
        ] {
            set_policy(home, json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": ingress}))?;
            expect(&callers, verdicts)?;
        }
        home.nodes[0].proxy.await_log("isolated by NetworkPolicy guard", 1)
    });
}

#[test]
fn egress_reaches_another_cluster_only_as_it_would_the_services_own_pods() {
    sandboxed(|| {
        let Across { mut lab, web, cart, service } = Across::start(&[PORT, OTHER_PORT])?;
        let home = &mut lab.clusters[HOME];
        let (near, far) = (home.add_pod(PodSpec::new("db-1", 0))?, home.add_pod(PodSpec::new("db-2", 1))?);
        for pod in [&cart, &near, &far] {
            [PORT, OTHER_PORT].into_iter().for_each(|port| serve_name(pod, port));
        }
        let to = |selector: Value| json!([{"to": [{"podSelector": selector}], "ports": [{"port": PORT}]}]);
        for (egress, verdicts) in [
            (json!([]), "-- -- --"),
            (to(json!({"matchLabels": {"app": "db"}})), "+- +- --"),
            (to(json!({"matchLabels": {"app": "cart"}})), "-- -- +-"),
            (to(json!({"matchExpressions": [{"key": "secret", "operator": "DoesNotExist"}]})), "+- +- --"),
            (json!([{"to": [{"ipBlock": {"cidr": "0.0.0.0/0"}}]}]), "++ ++ --"),
            (json!([{}]), "++ ++ ++"),
        ] {
            set_policy(
                home,
                json!({"podSelector": {"matchLabels": {"app": "web"}}, "policyTypes": ["Egress"], "egress": egress}),
            )?;
            expect(&[(&web, near.ip), (&web, far.ip), (&web, service)], verdicts)?;
        }
        home.nodes[0].proxy.await_log("isolated by NetworkPolicy guard", 1)
    });
}
