//! `clusterset.local` beside a node-local DNS cache, and answers too large for a datagram.

use std::fs;
use std::io::{Read, Write};
use std::net::UdpSocket;

use serde_json::json;

use crate::support::*;

const CACHE: &str = "169.254.10.10";

#[test]
fn large_answers_fall_back_to_tcp_and_other_names_reach_the_real_server() {
    sandboxed(|| {
        require(&[("dig", "bind9-dnsutils")])?;
        let mut lab = Lab::start(&plan(&[("uksouth", 1)]))?;
        let home = &mut lab.clusters[HOME];
        let web = home.add_pod(PodSpec::new("web", 0))?;
        let node = home.nodes[0].proxy.host.clone();
        node.ip(&format!("address add {CACHE} dev lo"))?;
        serve_echo(&node, 53);
        let cache = node.run(|| UdpSocket::bind((CACHE, 53)))?;
        cache.set_read_timeout(Some(PATIENCE))?;

        let (metadata, mcs) = (
            json!({"name": "db", "namespace": "shop", "labels": {"kubernetes.io/service-name": "db"}}),
            "multicluster.x-k8s.io/v1beta1",
        );
        let endpoints: Vec<_> = (1..=200).map(|n| json!({"addresses": [format!("192.0.2.{n}")]})).collect();
        let objects = json!([
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}},
            {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "endpoints": endpoints},
            {"apiVersion": mcs, "kind": "ServiceExport", "metadata": metadata},
            {"apiVersion": mcs, "kind": "ServiceImport", "metadata": metadata, "spec": {"type": "Headless", "ports": []}, "status": {"clusters": [{"cluster": "uksouth"}]}},
        ]);
        fs::write(home.manifests().join("db.json"), objects.to_string())?;
        let dig = |args: &[&str]| output(web.command("dig").arg(format!("@{CACHE}")).args(args)).unwrap();
        until("the import", || {
            dig(&["+short", "192-0-2-7.uksouth.db.shop.svc.clusterset.local"]) == "192.0.2.7\n"
        })?;
        assert!(dig(&["+ignore", "db.shop.svc.clusterset.local"]).contains(" tc "));
        assert_eq!(dig(&["+short", "db.shop.svc.clusterset.local"]).lines().count(), 200);
        let longest = format!("{0}.{0}.{0}.{1}.clusterset.local", "a".repeat(63), "b".repeat(26));
        assert!(longest.len() == 235 && dig(&[&longest]).contains("NXDOMAIN"));

        // The rules give up early on a short query, so each length takes its own way through them.
        let names = (1..=63).map(|length| format!("{}.clusterset.local", "a".repeat(length)));
        let answers = output(web.command("dig").args([&format!("@{CACHE}"), "+noedns"]).args(names))?;
        assert_eq!(answers.matches("NXDOMAIN").count(), 63);

        let other = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x0aclusterset\x05local\x03com\0\0\x01\0\x01";
        let (mut stream, framed) = (
            connect(&web, (CACHE.parse::<std::net::IpAddr>()?, 53))?,
            [&[0, other.len() as u8], &other[..]].concat(),
        );
        let mut echoed = vec![0; framed.len()];
        stream.write_all(&framed).and_then(|()| stream.read_exact(&mut echoed))?;
        assert_eq!(echoed, framed);

        // The first datagram that the real server sees, and it needs no proxy.
        home.nodes[0].proxy.kill();
        web.run(|| UdpSocket::bind("0.0.0.0:0"))?.send_to(other, (CACHE, 53))?;
        let mut received = [0; 512];
        let length = cache.recv(&mut received)?;
        assert_eq!(&received[..length], other);
        Ok(())
    });
}
