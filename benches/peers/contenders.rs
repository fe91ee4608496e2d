//! Each contender carries traffic from its own client pod on one node to its own server pod on the other.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use causeway_lab::{
    Cluster, ENROLLED, Pod, PodSpec, Process, UNENROLLED, eventually, output, path, programs,
};

use crate::ztunnel;

pub const HTTP: u16 = 8080;
pub const IPERF: u16 = 5201;
pub const LARGE: usize = 100_000;

pub struct Contender {
    pub name: String,
    /// Settings of one product share a family, and the best of them is compared.
    pub family: &'static str,
    pub client: Pod,
    pub server: Pod,
    /// What the client dials.
    pub address: Ipv4Addr,
    /// The processes whose CPU time counts.
    pub proxies: Vec<u32>,
    pub processes: Vec<Process>,
}

pub fn start(cluster: &mut Cluster) -> anyhow::Result<Vec<Contender>> {
    let mut contenders =
        vec![pair(cluster, "no mesh", "plain", UNENROLLED)?, causeway(cluster)?, haproxy(cluster)?];
    match std::env::var_os("ZTUNNEL").filter(|binary| !binary.is_empty()) {
        Some(binary) => {
            for threads in [1, 2] {
                let mut contender = pair(cluster, "ztunnel", &format!("zt{threads}"), UNENROLLED)?;
                ztunnel::start(cluster, &mut contender, &binary, threads)?;
                contenders.push(contender);
            }
        }
        None => eprintln!("ZTUNNEL is not set, so ztunnel is left out"),
    }
    for Contender { name, client, address, .. } in &contenders {
        let url = format!("http://{address}:{HTTP}/");
        eventually(name, || {
            output(client.command("curl").args(["-fsS", "--noproxy", "*", "--max-time", "2", &url]))
        })?;
    }
    Ok(contenders)
}

fn pair(
    cluster: &mut Cluster,
    family: &'static str,
    label: &str,
    namespace: &'static str,
) -> anyhow::Result<Contender> {
    let client = cluster.add_pod(PodSpec { namespace, ..PodSpec::new(&format!("{label}client"), 0) })?;
    let server = cluster.add_pod(PodSpec { namespace, ..PodSpec::new(&format!("{label}server"), 1) })?;
    let site = path(&server.name);
    fs::create_dir_all(&site)?;
    fs::write(site.join("large"), vec![b'x'; LARGE])?;
    let locations =
        format!(r#"location = / {{ return 200 "ok\n"; }} location / {{ root {}; }}"#, site.display());
    let processes = vec![programs::nginx(&server, HTTP, &locations)?, server.spawn("iperf3", ["--server"])?];
    Ok(Contender {
        name: family.into(),
        family,
        address: server.ip,
        client,
        server,
        proxies: Vec::new(),
        processes,
    })
}

fn causeway(cluster: &mut Cluster) -> anyhow::Result<Contender> {
    let contender = pair(cluster, "Causeway", "causeway", ENROLLED)?;
    let address =
        cluster.add_service(ENROLLED, &contender.server.name, &[(HTTP, HTTP), (IPERF, IPERF)], true)?;
    Ok(Contender {
        address,
        proxies: cluster.nodes.iter().filter_map(|node| node.proxy.id()).collect(),
        ..contender
    })
}

/// One HAProxy in each pod, with a mutual TLS connection for each of the client's.
fn haproxy(cluster: &mut Cluster) -> anyhow::Result<Contender> {
    let mut contender = pair(cluster, "HAProxy", "haproxy", UNENROLLED)?;
    let (certificate, server) = (path("haproxy.pem").display().to_string(), contender.server.ip);
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=haproxy";
    output(Command::new("openssl").args(request.split(' ')).args([
        "-out",
        &certificate,
        "-keyout",
        &format!("{certificate}.key"),
    ]))?;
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
