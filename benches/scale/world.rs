//! A large mesh, as manifests for the lab's controllers.
//!
//! It grows by blocks of 100 nodes in the first cluster. A block has 50 namespaces of 20 Services, and each Service
//! has 5 pods there and 5 in one other cluster. One more Service has a pod on every node of the first cluster.

use std::fs;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;

use causeway_lab::Lab;
use causeway_model::spread;

pub const CLUSTERS: [&str; 10] = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7", "c8", "c9"];
pub const NODE_RANGE: &str = "10.64.0.0/12";
pub const POD_RANGE: &str = "10.128.0.0/12";
pub const PORT: u16 = 80;
/// In a block.
pub const NODES: usize = 100;
pub const NAMESPACES: usize = 50;
/// In a namespace.
pub const SERVICES: usize = 20;
const REPLICAS: usize = 5;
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

pub struct World(Vec<PathBuf>);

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

fn partner(namespace: usize) -> usize {
    1 + namespace % (CLUSTERS.len() - 1)
}

impl World {
    pub fn new(lab: &Lab) -> Self {
        Self(lab.clusters.iter().map(|cluster| cluster.manifests()).collect())
    }

    pub fn add(&self, block: usize) -> anyhow::Result<()> {
        let nodes = block * NODES..(block + 1) * NODES;
        for cluster in 0..if block == 0 { CLUSTERS.len() } else { 1 } {
            self.write(
                cluster,
                &format!("nodes-{block}"),
                nodes.clone().map(|number| node(cluster, number)).collect(),
            )?;
        }
        for namespace in block * NAMESPACES..(block + 1) * NAMESPACES {
            [0, partner(namespace)]
                .into_iter()
                .try_for_each(|cluster| self.write_namespace(cluster, namespace, None))?;
        }
        let pods = wide_pods(nodes);
        let wide =
            [vec![namespace(&pods[0].namespace), service(WIDE, &pods[0], "")], endpoints(block, &pods)];
        self.write(0, &format!("wide-{block}"), wide.concat())
    }

    /// Replaces the namespace's first pod, as often as it is called.
    pub fn replace_pod(&self, namespace: usize, uid: String) -> anyhow::Result<()> {
        self.write_namespace(0, namespace, Some(uid))
    }

    fn write_namespace(
        &self,
        cluster: usize,
        number: usize,
        mut first_uid: Option<String>,
    ) -> anyhow::Result<()> {
        let (name, audience) =
            (format!("team-{number}"), CLUSTERS[if cluster == 0 { partner(number) } else { 0 }]);
        let mut objects = vec![namespace(&name)];
        for number in number * SERVICES..(number + 1) * SERVICES {
            let mut pods = pods(cluster, number);
            pods[0].uid = first_uid.take().unwrap_or(pods[0].uid.clone());
            objects.push(service(number, &pods[0], audience));
            objects.extend(endpoints(0, &pods));
        }
        self.write(cluster, &name, objects)
    }

    fn write(&self, cluster: usize, name: &str, objects: Vec<String>) -> anyhow::Result<()> {
        let draft = self.0[cluster].join(".world");
        fs::write(&draft, format!("[{}]", objects.join(",")))?;
        Ok(fs::rename(draft, self.0[cluster].join(format!("{name}.json")))?)
    }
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
        r#""spec":{{"clusterIPs":["{}"],"selector":{{"app":"{app}"}},"ports":[{{"name":"main","port":{PORT}}}]}}"#,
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
            r#""spec":{{"nodeName":"{node}","serviceAccountName":"{app}","containers":[{{"ports":[{{"name":"main","containerPort":{PORT}}}]}}]}},"status":{{"phase":"Running","podIPs":[{{"ip":"{ip}"}}]}}"#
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
