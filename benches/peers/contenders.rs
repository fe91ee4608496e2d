//! Each contender carries traffic from its own client pod to its own server pod on another node.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use causeway_lab::{
    ENROLLED, Host, Lab, Pod, PodSpec, Process, UNENROLLED, eventually, output, path, programs,
};

use crate::{envoy, requests, ztunnel};

pub const HTTP: u16 = 8080;
pub const GRPC: u16 = 8081;
pub const IPERF: u16 = 5201;
/// Each server has a file of each size, named by it.
const FILES: [usize; 3] = [100_000, 1_000_000, 10_000_000];

/// The server's cluster and node. Clients are on the first node of the first cluster.
#[derive(Clone, Copy, PartialEq)]
pub struct Site(pub usize, pub usize);

const NEAR: Site = Site(0, 1);
const SAME_NODE: Site = Site(0, 0);
const FAR: Site = Site(1, 2);

pub struct Contender {
    pub name: String,
    /// Settings of one product share a family, and the best of them is compared.
    pub family: &'static str,
    pub client: Pod,
    pub server: Pod,
    pub site: Site,
    /// Where its tunnels start, if it has any.
    pub tunnel_ends: Vec<Host>,
    /// What the client dials.
    pub address: Ipv4Addr,
    /// More pods, each with its own identity, and what is dialled for each server.
    pub more_clients: Vec<Pod>,
    pub more_servers: Vec<(Pod, Ipv4Addr)>,
    /// The processes whose CPU time counts.
    pub proxies: Vec<u32>,
    pub processes: Vec<Process>,
}

impl Contender {
    /// Each of the further clients, with each of the further servers.
    pub fn pairs(&self) -> Vec<(&Host, Ipv4Addr)> {
        let servers = || self.more_servers.iter().map(|(_, address)| *address);
        self.more_clients.iter().flat_map(|client| servers().map(move |to| (&client.host, to))).collect()
    }

    /// Returns how many there were.
    pub fn kill_tunnels(&self) -> anyhow::Result<usize> {
        let filter = "-HKt state established ( dport = :15443 or dport = :15008 )";
        let kill =
            |host: &Host| output(host.command("ss").args(filter.split(' '))).map(|text| text.lines().count());
        let killed = self.tunnel_ends.iter().map(kill).sum();
        std::thread::sleep(Duration::from_millis(500));
        killed
    }
}

pub fn near(lab: &mut Lab) -> anyhow::Result<Vec<Contender>> {
    let mut contenders = node_proxies(lab, NEAR, "", false)?;
    contenders.insert(2, haproxy(lab)?);
    ready(contenders)
}

pub fn same_node(lab: &mut Lab) -> anyhow::Result<Vec<Contender>> {
    ready(node_proxies(lab, SAME_NODE, "same", false)?)
}

pub fn many_pairs(lab: &mut Lab) -> anyhow::Result<Vec<Contender>> {
    ready(node_proxies(lab, NEAR, "many", true)?)
}

fn node_proxies(lab: &mut Lab, site: Site, label: &str, many: bool) -> anyhow::Result<Vec<Contender>> {
    let grown = |lab: &mut Lab, contender, namespace| {
        if many { grow(lab, contender, namespace) } else { Ok(contender) }
    };
    let (plain, own) = (
        pair(lab, site, "no mesh", &format!("{label}plain"), UNENROLLED)?,
        causeway(lab, site, &format!("{label}own"))?,
    );
    let mut contenders = vec![grown(lab, plain, UNENROLLED)?, grown(lab, own, ENROLLED)?];
    for (binary, (threads, name)) in ztunnel::binary().iter().cycle().zip([(1, "1 thread"), (2, "2 threads")])
    {
        let contender = pair(lab, site, "ztunnel", &format!("{label}zt{threads}"), UNENROLLED)?;
        let mut contender = grown(lab, contender, UNENROLLED)?;
        ztunnel::start(lab, &mut contender, binary, threads)?;
        contenders.push(Contender { name: format!("ztunnel, {name}"), ..contender });
    }
    Ok(contenders)
}

/// Adds ten clients and five servers.
fn grow(lab: &mut Lab, mut contender: Contender, namespace: &'static str) -> anyhow::Result<Contender> {
    let home = &mut lab.clusters[0];
    for number in 0..10 {
        let name = format!("{}{number}", contender.client.name);
        contender.more_clients.push(home.add_pod(PodSpec { namespace, ..PodSpec::new(&name, 0) })?);
    }
    for number in 0..5 {
        let name = format!("{}{number}", contender.server.name);
        let server = home.add_pod(PodSpec { namespace, ..PodSpec::new(&name, contender.site.1) })?;
        contender.processes.push(programs::nginx(&server, HTTP, r#"return 200 "ok\n";"#)?);
        let service =
            (namespace == ENROLLED).then(|| home.add_service(ENROLLED, &name, &[(HTTP, HTTP)], true));
        let address = service.unwrap_or(Ok(server.ip))?;
        contender.more_servers.push((server, address));
    }
    Ok(contender)
}

pub fn http(lab: &mut Lab) -> anyhow::Result<Vec<Contender>> {
    let mut own = pair(lab, NEAR, "Causeway", "http", ENROLLED)?;
    let home = &mut lab.clusters[0];
    own.address = home.add_http_service(&own.server.name, &[(HTTP, "http"), (GRPC, "grpc")])?;
    own.proxies = home.nodes.iter().filter_map(|node| node.proxy.id()).collect();
    let mut contenders = vec![pair(lab, NEAR, "no mesh", "httpplain", UNENROLLED)?, own];
    let settings = [(1, false, "1 thread"), (1, true, "1 thread, multiplexed"), (2, false, "2 threads")];
    for (binary, (threads, multiplexed, name)) in std::env::var_os("ENVOY").iter().cycle().zip(settings) {
        let mut contender = pair(lab, NEAR, "Envoy", &format!("envoy{}", contenders.len()), UNENROLLED)?;
        envoy::start(&mut contender, binary, threads, multiplexed)?;
        contenders.push(Contender { name: format!("Envoy, {name}"), ..contender });
    }
    ready(contenders)
}

pub fn far(lab: &mut Lab) -> anyhow::Result<Vec<Contender>> {
    // The others need a network in which pods reach each other across regions.
    lab.clusters[1].nodes[2].proxy.host.ip("route delete 10.244.1.0/24")?;
    Host::router()
        .ip("route add 10.244.1.0/24 via 10.10.1.11\nrule add iif vnet2 to 10.244.1.0/24 lookup 1100\n\
         route add 10.244.3.0/24 via 10.10.2.13\nrule add iif vnet1 to 10.244.3.0/24 lookup 1001")?;
    let with_control = |contender: Contender, control: &str| {
        for Pod { host, ip, .. } in [&contender.client, &contender.server] {
            let [a, b, c, _] = ip.octets();
            host.ip(&format!("route replace default via {a}.{b}.{c}.1 congctl {}", control.to_lowercase()))?;
        }
        anyhow::Ok(Contender { name: format!("{}, {control}", contender.family), ..contender })
    };
    let mut contenders = vec![
        with_control(pair(lab, FAR, "no mesh", "farplain", UNENROLLED)?, "BBR")?,
        causeway(lab, FAR, "far")?,
    ];
    for (binary, control) in ztunnel::binary().iter().cycle().zip(["Cubic", "BBR"]) {
        let mut contender = pair(lab, FAR, "ztunnel", &control.to_lowercase(), UNENROLLED)?;
        ztunnel::start(lab, &mut contender, binary, 2)?;
        contenders.push(with_control(contender, control)?);
    }
    ready(contenders)
}

fn ready(contenders: Vec<Contender>) -> anyhow::Result<Vec<Contender>> {
    for Contender { name, client, address, .. } in &contenders {
        let url = format!("http://{address}:{HTTP}/");
        eventually(name, || {
            output(client.command("curl").args(["-fsS", "--noproxy", "*", "--max-time", "2", &url]))
        })?;
    }
    Ok(contenders)
}

fn pair(
    lab: &mut Lab,
    site: Site,
    family: &'static str,
    label: &str,
    namespace: &'static str,
) -> anyhow::Result<Contender> {
    let client =
        lab.clusters[0].add_pod(PodSpec { namespace, ..PodSpec::new(&format!("{label}client"), 0) })?;
    let server = lab.clusters[site.0]
        .add_pod(PodSpec { namespace, ..PodSpec::new(&format!("{label}server"), site.1) })?;
    let root = path(&server.name);
    fs::create_dir_all(&root)?;
    FILES.into_iter().try_for_each(|size| fs::write(root.join(size.to_string()), vec![b'x'; size]))?;
    let mut locations =
        format!(r#"listen {GRPC} http2; root {}; location = / {{ return 200 "ok\n"; }}"#, root.display());
    for size in requests::REPLIES {
        fs::write(root.join(format!("{size}.grpc")), requests::message(size))?;
        // nginx serves no file to a POST, except as an error page.
        locations += &format!(
            "location = /bench.App/Get{size} {{ error_page 418 =200 /{size}.grpc; return 418; }}
             location = /{size}.grpc {{ open_file_cache max=2; default_type application/grpc; etag off; max_ranges 0; add_trailer grpc-status 0; }}"
        );
    }
    let processes = vec![programs::nginx(&server, HTTP, &locations)?, server.spawn("iperf3", ["--server"])?];
    Ok(Contender {
        name: family.into(),
        family,
        site,
        tunnel_ends: Vec::new(),
        more_clients: Vec::new(),
        more_servers: Vec::new(),
        address: server.ip,
        client,
        server,
        proxies: Vec::new(),
        processes,
    })
}

fn causeway(lab: &mut Lab, site: Site, label: &str) -> anyhow::Result<Contender> {
    let contender = pair(lab, site, "Causeway", label, ENROLLED)?;
    let mut address = contender.address;
    for cluster in lab.clusters[..=site.0].iter_mut().rev() {
        address =
            cluster.add_service(ENROLLED, &contender.server.name, &[(HTTP, HTTP), (IPERF, IPERF)], true)?;
    }
    let proxies = [Site(0, 0), site].map(|Site(cluster, node)| &lab.clusters[cluster].nodes[node].proxy);
    Ok(Contender {
        address,
        proxies: BTreeSet::from_iter(proxies.iter().filter_map(|proxy| proxy.id())).into_iter().collect(),
        tunnel_ends: vec![proxies[0].host.clone()],
        ..contender
    })
}

/// A new self-signed one. Its key has the same name, and then `.key`.
pub fn certificate() -> anyhow::Result<String> {
    let file = path(format!("{:x}.pem", fastrand::u32(..))).display().to_string();
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=peer -out {file} -keyout {file}.key"
    );
    output(Command::new("openssl").args(request.split(' '))).map(|_| file)
}

/// One HAProxy in each pod, with a mutual TLS connection for each of the client's.
fn haproxy(lab: &mut Lab) -> anyhow::Result<Contender> {
    let mut contender = pair(lab, NEAR, "HAProxy", "haproxy", UNENROLLED)?;
    let (certificate, server) = (certificate()?, contender.server.ip);
    let tls = format!("ssl crt {certificate} ca-file {certificate} verify required ssl-min-ver TLSv1.3");
    let near = |port| {
        format!("listen p{port}\n bind 127.0.0.1:{port}\n server far {server}:{} {tls}\n", port + 10_000)
    };
    let far =
        |port| format!("listen p{port}\n bind :{} {tls}\n server app 127.0.0.1:{port}\n", port + 10_000);
    let common = "global\n maxconn 4000\ndefaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";
    for (pod, listeners) in
        [(&contender.client, near(HTTP) + &near(IPERF)), (&contender.server, far(HTTP) + &far(IPERF))]
    {
        let config = path(format!("{}.cfg", pod.name));
        fs::write(&config, format!("{common}{listeners}"))?;
        let process = pod.spawn("haproxy", ["-db", "-f", &config.to_string_lossy()])?;
        contender.proxies.push(process.id());
        contender.processes.push(process);
    }
    Ok(Contender { address: Ipv4Addr::LOCALHOST, ..contender })
}
