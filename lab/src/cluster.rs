//! One cluster. The lab plays the kubelet, the container runtime and the EndpointSlice controller.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};

use crate::host::feed;
use crate::{Daemon, ENROLLED, Families, Host, Plan, manifests, output, path};

pub struct Cluster {
    pub name: &'static str,
    pub controller: Daemon,
    pub gateway: Option<Daemon>,
    pub nodes: Vec<Node>,
    /// From a pod's being scheduled to the call of the plugin, as a runtime takes to make its sandbox.
    pub sandbox_time: Duration,
    pub(crate) families: Families,
    pub(crate) pods: Vec<Pod>,
    pub(crate) services: Vec<Service>,
    pub(crate) enrolled: BTreeMap<&'static str, bool>,
    /// Merge patches, each with the kind and name of its object.
    pub(crate) amendments: Vec<(String, String, Value)>,
}

pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    pub proxy: Daemon,
    next_pod: u8,
}

#[derive(Debug, Clone, Copy)]
pub struct PodSpec<'a> {
    pub name: &'a str,
    /// Its service account, and the name of the Service that selects it.
    pub app: &'a str,
    pub namespace: &'static str,
    pub node: usize,
    /// By default, the next free one of its node.
    pub ip: Option<Ipv4Addr>,
}

impl<'a> PodSpec<'a> {
    /// An enrolled pod. For `cart-1` the app is `cart`.
    pub fn new(name: &'a str, node: usize) -> Self {
        Self { name, app: name.split('-').next().unwrap_or(name), namespace: ENROLLED, node, ip: None }
    }
}

#[derive(Debug, Clone)]
pub struct Pod {
    pub host: Host,
    pub name: String,
    pub uid: String,
    pub ip: Ipv4Addr,
    /// How long the plugin held it up.
    pub plugin_time: Duration,
    pub(crate) app: String,
    pub(crate) namespace: &'static str,
    pub(crate) node: usize,
    /// Kubernetes learns a pod's address only after its network is set up.
    pub(crate) running: bool,
}

impl std::ops::Deref for Pod {
    type Target = Host;
    fn deref(&self) -> &Host {
        &self.host
    }
}

pub(crate) struct Service {
    pub namespace: &'static str,
    pub name: String,
    pub ip: Ipv4Addr,
    /// Its own port, and the pods'.
    pub ports: Vec<(u16, u16)>,
    pub global: bool,
    pub app_protocols: Vec<(u16, &'static str)>,
}

pub(crate) fn bridge(cluster: usize) -> String {
    format!("vnet{}", cluster + 1)
}

impl Cluster {
    pub(crate) fn build(plan: &Plan, index: usize) -> anyhow::Result<Self> {
        let ((name, node_count), bridge) = (plan.clusters[index], bridge(index));
        let dir = path(name).display().to_string();
        ["manifests", "tokens"]
            .iter()
            .try_for_each(|folder| fs::create_dir_all(format!("{dir}/{folder}")))?;
        output(
            Command::new(&plan.binary)
                .args(["ca", "issue", "--cluster", name, "--out", &format!("{dir}/ca"), "--dir"])
                .arg(path("pki")),
        )?;
        let (families, at) =
            (plan.families, |cluster: usize, last| Ipv4Addr::new(10, 10, cluster as u8 + 1, last));
        let first = |cluster, last| families.addresses(at(cluster, last))[0];
        Host::router().ip(&format!(
            "link add name {bridge} up type bridge\n{}",
            families.assign(at(index, 1), &bridge)
        ))?;
        let attach = |name: String, address: Ipv4Addr| {
            let host = Host::create(name, families)?;
            host.plug_into(&Host::router(), &bridge, address, families).map(|()| host)
        };
        let daemon = |host, line: String, extra: &[&str]| {
            Daemon::new(host, plan.binary.clone(), line.split_whitespace().chain(extra.iter().copied()))
        };

        let peers = plan.clusters.iter().enumerate().filter(|(other, _)| *other != index);
        let peer = |(other, (peer, _)): (usize, &(&str, u8))| {
            let gateway =
                if plan.gateways { format!(",gateway={}", first(other, 101)) } else { String::new() };
            format!(" --peer {peer}={}{}{gateway}", first(other, 100), plan.peer_options)
        };
        let ranges = |flag, second| {
            families
                .networks([10, second, 0, 0], 16)
                .iter()
                .map(|range| format!(" --{flag} {range}"))
                .collect::<String>()
        };
        let (peers, ranges) =
            (peers.map(peer).collect::<String>(), ranges("pod-range", 244) + &ranges("service-range", 96));
        let controller = daemon(
            attach(format!("{name}.control"), at(index, 100))?,
            format!(
                "control --cluster {name} --ca {dir}/ca --manifests {dir}/manifests --node-tokens {dir}/tokens {ranges} {peers} --canary-time {}ms",
                plan.canary_time.as_millis()
            ),
            &plan.control_args,
        );
        let access = |token: &str| {
            fs::write(format!("{dir}/tokens/{token}"), format!("{:032x}\n", fastrand::u128(..)))?;
            anyhow::Ok(format!(
                "--cluster {name} --controller {} --roots {dir}/ca/ca.crt --token-file {dir}/tokens/{token}",
                first(index, 100)
            ))
        };
        let gateway = || {
            anyhow::Ok(daemon(
                attach(format!("{name}.gateway"), at(index, 101))?,
                format!("gateway {}", access("_gateway")?),
                &[],
            ))
        };
        let gateway = plan.gateways.then(gateway).transpose()?;

        let mut nodes = Vec::new();
        for number in 1..=node_count {
            // Node names repeat from cluster to cluster, as they can in real ones.
            let (node, address) = (format!("node-{number}"), at(index, 10 + number));
            let host = attach(format!("{name}.{node}"), address)?;
            let routes = (1..=node_count).filter(|other| *other != number).flat_map(|other| {
                let ways = families
                    .networks([10, 244, other, 0], 24)
                    .into_iter()
                    .zip(families.addresses(at(index, 10 + other)));
                ways.map(|(pods, node)| format!("route add {pods} via {node}\n"))
            });
            let (own, routes) = (families.assign([10, 244, number, 1], "cni0"), routes.collect::<String>());
            host.ip(&format!("link add name cni0 address 02:00:00:00:00:01 up type bridge\n{own}{routes}"))?;
            let line = format!(
                "proxy {} --node {node} --state-dir {dir}/{node} --key-dir {dir}/{node}-keys",
                access(&node)?
            );
            nodes.push(Node {
                name: node,
                address,
                proxy: daemon(host, line, &plan.proxy_args),
                next_pod: 2,
            });
        }

        let enrolled = [(ENROLLED, true), (crate::UNENROLLED, false)].into();
        let cluster = Self {
            name,
            controller,
            gateway,
            families,
            nodes,
            sandbox_time: Duration::ZERO,
            pods: Vec::new(),
            services: Vec::new(),
            enrolled,
            amendments: Vec::new(),
        };
        cluster.publish().map(|()| cluster)
    }

    /// The folder that the controller follows.
    pub fn manifests(&self) -> PathBuf {
        path(self.name).join("manifests")
    }

    /// Fails as a real pod would, leaving nothing behind, if the plugin refuses it.
    pub fn add_pod(&mut self, spec: PodSpec<'_>) -> anyhow::Result<Pod> {
        let node = &mut self.nodes[spec.node];
        let ip = spec.ip.unwrap_or(Ipv4Addr::new(10, 244, spec.node as u8 + 1, node.next_pod));
        node.next_pod += u8::from(spec.ip.is_none());
        let host = Host::create(format!("{}.{}", self.name, spec.name), self.families)?;
        host.plug_into(&node.proxy.host, "cni0", ip, self.families)?;
        let uid = format!("{:032x}", fastrand::u128(..));
        let mut pod = Pod {
            host,
            name: spec.name.into(),
            uid,
            ip,
            plugin_time: Duration::ZERO,
            app: spec.app.into(),
            namespace: spec.namespace,
            node: spec.node,
            running: false,
        };
        self.pods.push(pod.clone());
        self.publish()?;
        std::thread::sleep(self.sandbox_time);
        let started = Instant::now();
        if let Err(error) = self.call_plugin("ADD", &pod) {
            return self.remove_pod(&pod).and(Err(error));
        }
        (pod.running, pod.plugin_time) = (true, started.elapsed());
        self.pods.pop();
        self.pods.push(pod.clone());
        self.publish().map(|()| pod)
    }

    pub fn remove_pod(&mut self, pod: &Pod) -> anyhow::Result<()> {
        self.destroy_pod(pod)?;
        self.forget_pod(pod)
    }

    /// Removes the pod from its node, while Kubernetes still lists it.
    pub fn destroy_pod(&self, pod: &Pod) -> anyhow::Result<()> {
        self.call_plugin("DEL", pod)?;
        pod.ip("link delete eth0")?;
        pod.destroy()
    }

    pub fn forget_pod(&mut self, pod: &Pod) -> anyhow::Result<()> {
        self.pods.retain(|listed| listed.uid != pod.uid);
        self.publish()
    }

    /// Selects the pods of the app with this name. Returns its ClusterIP.
    pub fn add_service(
        &mut self,
        namespace: &'static str,
        name: &str,
        ports: &[(u16, u16)],
        global: bool,
    ) -> anyhow::Result<Ipv4Addr> {
        let ip = Ipv4Addr::new(10, 96, 0, 10 + self.services.len() as u8);
        self.services.push(Service {
            namespace,
            name: name.into(),
            ip,
            ports: ports.into(),
            global,
            app_protocols: Vec::new(),
        });
        self.publish().map(|()| ip)
    }

    /// A global Service of the enrolled namespace, whose ports each have an `appProtocol`.
    pub fn add_http_service(
        &mut self,
        name: &str,
        ports: &[(u16, &'static str)],
    ) -> anyhow::Result<Ipv4Addr> {
        let ip = Ipv4Addr::new(10, 96, 0, 10 + self.services.len() as u8);
        let (app_protocols, ports) = (ports.into(), ports.iter().map(|(port, _)| (*port, *port)).collect());
        self.services.push(Service {
            namespace: ENROLLED,
            name: name.into(),
            ip,
            ports,
            global: true,
            app_protocols,
        });
        self.publish().map(|()| ip)
    }

    pub fn remove_last_service(&mut self) -> anyhow::Result<()> {
        self.services.pop();
        self.publish()
    }

    pub fn enrol(&mut self, namespace: &'static str, enrolled: bool) -> anyhow::Result<()> {
        self.enrolled.insert(namespace, enrolled);
        self.publish()
    }

    /// Changes one of the lab's own objects, present or to come, as `kubectl patch --type merge` would.
    pub fn amend(&mut self, kind: &str, name: &str, patch: Value) -> anyhow::Result<()> {
        self.amendments.push((kind.into(), name.into(), patch));
        self.publish()
    }

    /// Calls the plugin as a container runtime does, after the one that made the pod's interface.
    pub fn call_plugin(&self, verb: &str, pod: &Pod) -> anyhow::Result<String> {
        let node = &self.nodes[pod.node];
        let ips: Value = self
            .families
            .networks(pod.ip, 24)
            .iter()
            .map(|address| json!({"address": address, "interface": 0}))
            .collect();
        let config = json!({
            "cniVersion": "1.0.0", "name": "lab", "type": "causeway-cni", "stateDir": path(self.name).join(&node.name),
            "prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "eth0"}], "ips": ips},
        });
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_UID={}",
            pod.namespace, pod.name, pod.uid
        );
        let mut plugin = node.proxy.host.command(path("causeway-cni"));
        plugin.envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", &pod.uid),
            ("CNI_IFNAME", "eth0"),
            ("CNI_ARGS", &arguments),
        ]);
        feed(plugin.env("CNI_NETNS", &pod.netns), &config.to_string())
            .with_context(|| format!("{verb} of pod {}", pod.name))
    }

    fn publish(&self) -> anyhow::Result<()> {
        let draft = self.manifests().join(".draft");
        fs::write(&draft, serde_json::to_vec_pretty(&manifests::list(self))?)?;
        Ok(fs::rename(draft, self.manifests().join("lab.json"))?)
    }
}
