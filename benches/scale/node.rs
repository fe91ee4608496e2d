//! What one real node does: start pods, hold connections, and keep tunnels to a large mesh.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use causeway_lab::bench::percentile;
use causeway_lab::programs::{ask, nginx};
use causeway_lab::{Cluster, DIR, ENROLLED, Host, Pod, PodSpec, eventually, output, usage};

use crate::far_ends::ANSWER;
use crate::world::{PORT, REPLICAS, WIDE, service_ip};
use crate::{Table, id, megabytes};

const PODS: usize = 250;
/// Each has its own identity, and calls so many small Services and the one that is on every node.
pub const CALLERS: usize = 50;
pub const SERVICES_EACH: usize = 4;
/// A caller may use a small Service's pods in both of its clusters, and 32 of a large one's.
const MOST_TUNNELS: usize = CALLERS * (SERVICES_EACH * 2 * REPLICAS + 32);
/// A second: the 50 that a proxy allows itself, and room for timing.
const MOST_PROBES: u64 = 60;
/// Every tunnel is pinged within it.
const AT_REST: Duration = Duration::from_secs(30);

/// Opens connections between two nodes until one is refused.
pub fn hold_connections(home: &mut Cluster) -> anyhow::Result<()> {
    let (mut pods, mut servers) = (vec![home.add_pod(PodSpec::new("holder", 0))?], Vec::new());
    for number in 0..16 {
        pods.push(home.add_pod(PodSpec::new(&format!("held-{number}"), 1))?);
        servers.push(nginx(&pods[number + 1], PORT, r#"return 200 "ok\n";"#)?);
    }
    let to = (home.add_service(ENROLLED, "held", &[(PORT, PORT)], false)?, PORT);
    let open = || TcpStream::connect(to).and_then(|stream| ask(&stream).map(|()| stream));
    eventually("the Service", || Ok(pods[0].run(open)?))?;
    let held: Vec<_> = pods[0].run(|| std::iter::repeat_with(open).map_while(Result::ok).collect());
    held.iter().try_for_each(ask).context("a connection that was held no longer works")?;
    let proxy = &home.nodes[0].proxy;
    let at_limit = ["as many connections as it may", "too many connections there"];
    ensure!(at_limit.iter().any(|line| proxy.log().contains(line)), "something but the limit stopped them");
    let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?.1;
    println!(
        "With {limit} descriptors, one pod held {} connections, in a proxy of {}.\n",
        held.len(),
        megabytes(proxy, "VmRSS")?
    );
    drop((held, servers));
    home.remove_last_service()?;
    pods.iter().try_for_each(|pod| home.remove_pod(pod))
}

/// Fills the first node with pods, has them call, and empties it again.
pub fn fill(home: &mut Cluster, table: &mut Table) -> anyhow::Result<()> {
    home.nodes[0].proxy.start()?;
    home.nodes[0].proxy.await_log("in step with the controller", 1)?;
    let pods = start_pods(home, table)?;
    count_tunnels(home, &pods, table)?;
    time_explain(home, table)?;
    pods.iter().try_for_each(|pod| home.remove_pod(pod))?;
    home.nodes[0].proxy.start()
}

fn start_pods(home: &mut Cluster, table: &mut Table) -> anyhow::Result<Vec<Pod>> {
    home.sandbox_time = Duration::from_millis(100);
    let add = |number| {
        let ip = Some([10, 244, 1, 2 + number as u8].into());
        home.add_pod(PodSpec { ip, ..PodSpec::new(&format!("caller{}-{number}", number % CALLERS), 0) })
    };
    let pods = (0..PODS).map(add).collect::<anyhow::Result<Vec<_>>>()?;
    let delays: Vec<_> = pods.iter().map(|pod| pod.plugin_time).collect();
    table.expect("a pod's delay under 50 ms", percentile(&delays, 99) < Duration::from_millis(50));
    table.put(
        "Each of 250 pods is delayed, p50 and p99",
        format!("{:.0?}, {:.0?}", percentile(&delays, 50), percentile(&delays, 99)),
    );
    Ok(pods)
}

/// Of a call within the real node, since a simulated proxy answers no question.
fn time_explain(home: &mut Cluster, table: &mut Table) -> anyhow::Result<()> {
    home.add_service(ENROLLED, "caller1", &[(PORT, PORT)], false)?;
    let line = format!("explain -n shop --from caller0-0 --to caller1:{PORT} --cluster-dir {}/ca", home.name);
    let time = eventually("an explanation", || {
        let started = Instant::now();
        output(Command::new(&home.controller.binary).current_dir(DIR).args(line.split(' ')))?;
        Ok(started.elapsed())
    })?;
    table.put("`causeway explain` takes", format!("{time:.0?}"));
    home.remove_last_service()
}

/// Run it in a pod.
pub fn call(service: usize) -> anyhow::Result<()> {
    let stream = TcpStream::connect((service_ip(service), PORT))?;
    stream.shutdown(Shutdown::Write)?;
    ensure!(io::read_to_string(stream)? == ANSWER, "a wrong answer");
    Ok(())
}

fn count_tunnels(home: &Cluster, pods: &[Pod], table: &mut Table) -> anyhow::Result<()> {
    // Every pod calls, so that all of them are seen to work.
    for (number, pod) in pods.iter().enumerate() {
        let first = number % CALLERS * SERVICES_EACH;
        let small = (first..first + SERVICES_EACH).cycle().take(4 * SERVICES_EACH);
        pod.run(|| small.chain([WIDE; 30]).try_for_each(call))
            .with_context(|| format!("a call from {}", pod.name))?;
    }
    let proxy = &home.nodes[0].proxy;
    sleep(Duration::from_secs(5));
    let (before, cpu) = (sent(&proxy.host)?, usage::cpu(id(proxy)?)?);
    sleep(AT_REST);
    let [probes, packets] =
        sent(&proxy.host).map(|now| [0, 1].map(|which| (now[which] - before[which]) / AT_REST.as_secs()))?;
    let cpu = (usage::cpu(id(proxy)?)? - cpu).div_duration_f64(AT_REST);
    let tunnels = output(proxy.host.command("ss").args("-Htn state established dport = :15443".split(' ')))?;
    table.put("Tunnels from that node", tunnels.lines().count());
    table.expect("tunnels within their bound", tunnels.lines().count() <= MOST_TUNNELS);
    table.expect("probes within their bound", probes <= MOST_PROBES);
    table.put("At rest it sends probes, and packets of any kind, a second", format!("{probes}, {packets}"));
    table.put(
        "Its proxy then takes",
        format!("{}, {:.1}% of a core", megabytes(proxy, "VmRSS")?, cpu * 100.0),
    );
    Ok(())
}

/// TCP handshakes and UDP datagrams together, and packets.
fn sent(host: &Host) -> anyhow::Result<[u64; 2]> {
    Ok([host.counter("TcpActiveOpens")? + host.counter("UdpOutDatagrams")?, host.counter("IpOutRequests")?])
}
