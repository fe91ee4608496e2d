//! A large mesh, as manifests for the lab's controllers.
//!
//! It grows by blocks of 100 nodes in the first cluster. A block has 50 namespaces of 20 Services, and each Service
//! has 5 pods there and 5 in one other cluster. One more Service has a pod on every node of the first cluster.

use std::fs;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;

use causeway_lab::{Lab, path};
use causeway_model::spread;

use crate::kubernetes::ApiServer;

pub const CLUSTERS: [&str; 10] = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7", "c8", "c9"];
pub const NODE_RANGE: &str = "10.64.0.0/12";
pub const POD_RANGE: &str = "10.128.0.0/12";
pub const PORT: u16 = 80;
/// In a block.
pub const NODES: usize = 100;
pub const NAMESPACES: usize = 50;
/// In a namespace.
pub const SERVICES: usize = 20;
pub const REPLICAS: usize = 5;
/// The number of the Service that is on every node.
pub const WIDE: usize = 50_000;

#[derive(Clone)]
pub struct Pod {
    pub namespace: String,
    pub app: String,
    pub uid: String,
    pub node: usize,
    ip: Ipv4Addr,
}

pub struct World {
    folders: Vec<PathBuf>,
    /// In place of the first folder.
    pub api_server: Option<ApiServer>,
}

pub fn node_name(node: usize) -> String {
    format!("aks-pool1-31415926-vmss{node:06}")
}

fn node_address(cluster: usize, node: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 64 + cluster as u8, (node / 200) as u8, (node % 200) as u8 + 1)
}

/// The cluster and node that have this address.
pub fn node_at(address: Ipv4Addr) -> (usize, usize) {
    let [_, cluster, high, low] = address.octets().map(usize::from);
    (cluster - 64, high * 200 + low - 1)
}

pub fn service_ip(service: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 16, 0).to_bits() + service as u32)
}

fn pod(cluster: usize, service: usize, node: usize, replica: usize) -> Pod {
    let digits =
        format!("{:016x}{:016x}", spread((cluster, service, replica)), spread((replica, service, cluster)));
    Pod {
        namespace: format!("team-{}", service / SERVICES),
        app: format!("service-{service}"),
        uid: [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"),
        node,
        ip: Ipv4Addr::from_bits(
            Ipv4Addr::new(10, 128, 0, 1).to_bits() + (service * REPLICAS + replica) as u32,
        ),
    }
}

pub fn pods(cluster: usize, service: usize) -> Vec<Pod> {
    let first = if cluster == 0 { service / SERVICES / NAMESPACES * NODES } else { 0 };
    let place = |replica| first + (service * REPLICAS + replica) % NODES;
    (0..REPLICAS).map(|replica| pod(cluster, service, place(replica), replica)).collect()
}

pub fn wide_pods(nodes: Range<usize>) -> Vec<Pod> {
    nodes.map(|node| pod(0, WIDE, node, node)).collect()
}

pub fn partner(namespace: usize) -> usize {
    1 + namespace % (CLUSTERS.len() - 1)
}

impl World {
    pub fn new(lab: &Lab) -> Self {
        Self { folders: lab.clusters.iter().map(|cluster| cluster.manifests()).collect(), api_server: None }
    }

    /// Makes the token that a proxy of the first cluster proves its node with.
    pub fn admit(&mut self, node: &str) -> anyhow::Result<String> {
        let token = match &mut self.api_server {
            Some(server) => server.token(node)?,
            None => format!("{:032x}", fastrand::u128(..)),
        };
        fs::write(path(CLUSTERS[0]).join("tokens").join(node), &token)?;
        Ok(token)
    }

    pub fn add(&mut self, block: usize) -> anyhow::Result<()> {
        let nodes = block * NODES..(block + 1) * NODES;
        for cluster in 0..if block == 0 { CLUSTERS.len() } else { 1 } {
            self.write(
                cluster,
                &format!("nodes-{block}"),
                nodes.clone().map(|number| node(cluster, number)).collect(),
            )?;
        }
        for number in block * NAMESPACES..(block + 1) * NAMESPACES {
            let (name, first) = (format!("team-{number}"), number * SERVICES);
            for cluster in [0, partner(number)] {
                let others =
                    (first + 1..first + SERVICES).flat_map(|each| small_service(cluster, each, None));
                self.write(cluster, &name, others.chain([namespace(&name)]).collect())?;
                self.write(cluster, &format!("service-{first}"), small_service(cluster, first, None))?;
            }
        }
        self.replace_wide_pod(block, None)
    }

    /// Replaces the namespace's first pod, as often as it is called.
    pub fn replace_pod(&mut self, cluster: usize, namespace: usize, uid: String) -> anyhow::Result<()> {
        let first = namespace * SERVICES;
        self.write(cluster, &format!("service-{first}"), small_service(cluster, first, Some(uid)))
    }

    /// The same for the block's first pod of the Service that is on every node. `None` brings the original back.
    pub fn replace_wide_pod(&mut self, block: usize, uid: Option<String>) -> anyhow::Result<()> {
        let pods = with_first_uid(wide_pods(block * NODES..(block + 1) * NODES), uid);
        let wide =
            [vec![namespace(&pods[0].namespace), service(WIDE, &pods[0], "")], endpoints(block, &pods)];
        self.write(0, &format!("wide-{block}"), wide.concat())
    }

    fn write(&mut self, cluster: usize, name: &str, objects: Vec<String>) -> anyhow::Result<()> {
        if let Some(server) = self.api_server.as_mut().filter(|_| cluster == 0) {
            return server.write(name, objects);
        }
        let draft = self.folders[cluster].join(".world");
        fs::write(&draft, format!("[{}]", objects.join(",")))?;
        Ok(fs::rename(draft, self.folders[cluster].join(format!("{name}.json")))?)
    }
}

fn with_first_uid(mut pods: Vec<Pod>, uid: Option<String>) -> Vec<Pod> {
    pods[0].uid = uid.unwrap_or(pods[0].uid.clone());
    pods
}

fn small_service(cluster: usize, number: usize, first_uid: Option<String>) -> Vec<String> {
    let pods = with_first_uid(pods(cluster, number), first_uid);
    let audience = CLUSTERS[if cluster == 0 { partner(number / SERVICES) } else { 0 }];
    [vec![service(number, &pods[0], audience)], endpoints(0, &pods)].concat()
}

fn object(version: &str, kind: &str, metadata: String, rest: String) -> String {
    format!(r#"{{"apiVersion":"{version}","kind":"{kind}","metadata":{{{metadata}}},{rest}}}"#)
}

fn namespace(name: &str) -> String {
    let metadata = format!(r#""name":"{name}","labels":{{"causeway.mesh/enabled":"true"}}"#);
    object("v1", "Namespace", metadata, r#""spec":{}"#.into())
}

fn node(cluster: usize, number: usize) -> String {
    let (name, address, region, zone) =
        (node_name(number), node_address(cluster, number), CLUSTERS[cluster], number % 3 + 1);
    let labels = format!(
        r#""topology.kubernetes.io/region":"{region}","topology.kubernetes.io/zone":"{region}-{zone}""#
    );
    let status = format!(r#""status":{{"addresses":[{{"type":"InternalIP","address":"{address}"}}]}}"#);
    object("v1", "Node", format!(r#""name":"{name}","labels":{{{labels}}}"#), status)
}

fn service(number: usize, Pod { namespace, app, .. }: &Pod, audience: &str) -> String {
    let metadata = format!(
        r#""name":"{app}","namespace":"{namespace}","labels":{{"causeway.mesh/global":"true"}},"annotations":{{"causeway.mesh/export-to":"{audience}"}}"#
    );
    let spec = format!(
        r#""spec":{{"clusterIP":"{0}","clusterIPs":["{0}"],"selector":{{"app":"{app}"}},"ports":[{{"name":"main","port":{PORT}}}]}}"#,
        service_ip(number)
    );
    object("v1", "Service", metadata, spec)
}

/// The pods of one Service, and their EndpointSlice.
fn endpoints(slice: usize, pods: &[Pod]) -> Vec<String> {
    let (Pod { namespace, app, .. }, mut objects, mut endpoints) = (&pods[0], Vec::new(), Vec::new());
    for Pod { uid, node, ip, .. } in pods {
        let (name, node) = (format!("{app}-6d4cf56db6-{}", spread(uid) % 1_000_000_000), node_name(*node));
        let labels = format!(r#""app":"{app}","version":"v1","pod-template-hash":"6d4cf56db6""#);
        let rest = format!(
            r#""spec":{{"nodeName":"{node}","serviceAccountName":"{app}","containers":[{{"ports":[{{"name":"main","containerPort":{PORT}}}]}}]}},"status":{{"phase":"Running","podIPs":[{{"ip":"{ip}"}}],"conditions":[{{"type":"causeway.mesh/Captured","status":"True"}}]}}"#
        );
        let metadata =
            format!(r#""name":"{name}","namespace":"{namespace}","uid":"{uid}","labels":{{{labels}}}"#);
        objects.push(object("v1", "Pod", metadata, rest));
        endpoints.push(format!(
            r#"{{"addresses":["{ip}"],"conditions":{{"ready":true}},"nodeName":"{node}","targetRef":{{"kind":"Pod","name":"{name}","uid":"{uid}"}}}}"#
        ));
    }
    let metadata = format!(
        r#""name":"{app}-{slice}","namespace":"{namespace}","labels":{{"kubernetes.io/service-name":"{app}"}}"#
    );
    let rest = format!(
        r#""addressType":"IPv4","ports":[{{"name":"main","port":{PORT}}}],"endpoints":[{}]"#,
        endpoints.join(",")
    );
    objects.push(object("discovery.k8s.io/v1", "EndpointSlice", metadata, rest));
    objects
}
