//! Runs a given ztunnel binary in its in-pod mode, standing in for istiod and for Istio's node agent. The
//! binary must accept `FAKE_CA`, with which it signs its own certificates.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{IoSlice, Read};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;
use causeway_lab::{Lab, Pod, PodSpec, UNENROLLED, path};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::json;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::contenders::{Contender, HTTP, IPERF, Site};

/// Capture for a pod, with the marks and ports that ztunnel expects.
const RULES: &str = "
table ip ambient {
  chain note { type filter hook prerouting priority mangle; meta mark 1337 ct mark set 0x111; }
  chain recall { type route hook output priority mangle; ct mark 0x111 meta mark set ct mark; }
  chain out { type nat hook output priority -100;
    meta mark { 1337, 0x111 } accept
    oif lo accept
    meta l4proto tcp redirect to :15001
  }
  chain in { type nat hook prerouting priority -100; meta mark != 1337 tcp dport != 15008 redirect to :15006; }
}";
const ROUTES: &str = "route add local default dev lo table 100\nrule add fwmark 0x111 lookup 100";

pub fn binary() -> Option<OsString> {
    let binary = std::env::var_os("ZTUNNEL").filter(|binary| !binary.is_empty());
    if binary.is_none() {
        eprintln!("ZTUNNEL is not set, so ztunnel is left out");
    }
    binary
}

pub fn start(lab: &mut Lab, contender: &mut Contender, binary: &OsStr, threads: u8) -> anyhow::Result<()> {
    contender.address = Ipv4Addr::new(10, 96, 9, 1);
    (2..).zip(&mut contender.more_servers).for_each(|(last, (_, to))| *to = Ipv4Addr::new(10, 96, 9, last));
    let more_servers = contender.more_servers.iter().map(|(pod, address)| (pod, *address));
    let servers: Vec<_> = more_servers.chain([(&contender.server, contender.address)]).collect();
    let clients: Vec<_> = contender.more_clients.iter().chain([&contender.client]).collect();
    contender.tunnel_ends = clients.iter().map(|pod| pod.host.clone()).collect();
    let mut nodes = vec![(Site(0, 0), clients.clone()), (contender.site, Vec::new())];
    nodes.dedup_by_key(|(site, _)| *site);
    let far_node = nodes.len() - 1;
    nodes[far_node].1.extend(servers.iter().map(|(pod, _)| *pod));

    let ports = json!({HTTP.to_string(): HTTP, IPERF.to_string(): IPERF});
    let workload = |pod: &Pod, node: usize, services| {
        json!({
            "uid": pod.name, "name": pod.name, "namespace": "bench", "serviceAccount": pod.name, "trustDomain": "cluster.local",
            "workloadIps": [pod.ip], "protocol": "HBONE", "node": format!("n{node}"), "services": services,
        })
    };
    let serving =
        servers.iter().map(|(pod, _)| workload(pod, far_node, json!({format!("bench/{}", pod.name): ports})));
    let service = |(Pod { name, .. }, address): &(&Pod, Ipv4Addr)| json!({"name": name, "namespace": "bench", "hostname": name, "vips": [format!("/{address}")], "ports": ports});
    let model = json!({
        "workloads": Vec::from_iter(clients.iter().map(|pod| workload(pod, 0, json!({}))).chain(serving)),
        "services": Vec::from_iter(servers.iter().map(service)),
    });
    // It reads YAML, where a port used as a key must be a number.
    let model = [HTTP, IPERF].iter().fold(serde_json::to_string_pretty(&model)?, |text, port| {
        text.replace(&format!("\"{port}\""), &port.to_string())
    });
    let model_path = path(format!("{}.yaml", contender.client.name));
    fs::write(&model_path, model)?;

    for (node, (site, pods)) in nodes.into_iter().enumerate() {
        let home = lab.clusters[site.0].add_pod(PodSpec {
            namespace: UNENROLLED,
            ..PodSpec::new(&format!("{}proxy", pods[0].name), site.1)
        })?;
        let socket_path = path(format!("{}.sock", home.name));
        let agent = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        agent.bind(&SockAddr::unix(&socket_path)?)?;
        agent.listen(1)?;
        agent.set_read_timeout(Some(Duration::from_secs(20)))?;
        let environment = format!(
            "PROXY_MODE=shared FAKE_CA=true XDS_ADDRESS= IPV6_ENABLED=false RUST_LOG=warn NODE_NAME=n{node} \
             ZTUNNEL_WORKER_THREADS={threads} LOCAL_XDS_PATH={} INPOD_UDS={}",
            model_path.display(),
            socket_path.display()
        );
        let process = home.spawn("env", environment.split(' ').map(OsStr::new).chain([binary]))?;
        contender.proxies.push(process.id());
        contender.processes.push(process);
        pods.iter().try_for_each(|pod| pod.nft(RULES).and_then(|()| pod.ip(ROUTES)))?;
        let session = agent.accept().context("ztunnel did not connect")?.0;
        enrol(&session, &pods)?;
        // ztunnel keeps the pod only while its agent stays connected.
        std::mem::forget(session);
    }
    Ok(())
}

/// Sends AddWorkload with each pod's namespace, and SnapshotSent. Each message from ztunnel is read and ignored.
fn enrol(mut session: &Socket, pods: &[&Pod]) -> anyhow::Result<()> {
    let field = |number: u8, value: &[u8]| [&[number << 3 | 2, value.len() as u8], value].concat();
    let mut send = |message: Vec<u8>, rights: &[ControlMessage<'_>]| {
        anyhow::ensure!(session.read(&mut [0; 1024])? > 0, "ztunnel hung up");
        Ok(sendmsg::<()>(session.as_raw_fd(), &[IoSlice::new(&message)], rights, MsgFlags::empty(), None)
            .map(drop)?)
    };
    for pod in pods {
        let (name, netns) = (pod.name.as_bytes(), File::open(&pod.netns)?);
        let workload =
            [field(1, name), field(2, &[field(1, name), field(2, b"bench"), field(3, name)].concat())]
                .concat();
        send(field(1, &workload), &[ControlMessage::ScmRights(&[netns.as_raw_fd()])])?;
    }
    send(field(3, &[]), &[])
}
