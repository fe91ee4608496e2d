//! The nftables rules inside an enrolled pod. Only addresses and numbers are ever written into them.
//!
//! A SYN to a captured address meets one of three fates:
//! - its destination is in `open`, so it is redirected to the proxy's listener at once;
//! - its flow is in `direct`, so it leaves untouched;
//! - otherwise it is copied to the proxy and dropped. The proxy finds out whether the destination answers,
//!   and then refuses the SYN, or adds to one of those sets and sends it again.
//!
//! Marks only ever steer packets inwards. They exempt nothing, since a pod with `CAP_NET_RAW` can set them;
//! changing a set takes `CAP_NET_ADMIN`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};

use ipnet::IpNet;

use crate::{Door, context, door};

pub(crate) const TABLE: &str = "causeway";
/// The usual port of the proxy's listener on the pod's loopback, and the log group for held SYNs.
pub(crate) const PORT: u16 = 15001;
/// Routes a packet to the pod's loopback, whatever its destination.
pub(crate) const INWARD: u32 = 0x200;
/// The conntrack mark of a connection that `direct` let out.
const DIRECT: u32 = 0x400;
/// Shows that these rules were there to see a packet leave. It gets nothing past them.
pub(crate) const VETTED: u32 = 0x800;
pub(crate) const SYN: &str = "tcp flags & (syn|ack) == syn";
const SYN_OR_ANSWER: &str = "tcp flags & syn == syn";
const NODE_LOCAL_DNS: &str = "ip daddr 169.254.0.0/16 tcp dport 53";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Terms {
    /// Empty for a pod that has left the mesh, whose open connections still need the other rules.
    pub captured: Vec<IpNet>,
    /// The addresses that stand for other clusters.
    pub remote_callers: Vec<IpNet>,
    /// Without one, the pod takes plaintext from anyone.
    pub door: Option<Door>,
    /// The largest MSS for the pod's own connections with each range.
    pub clamps: Vec<(IpNet, u16)>,
}

/// nftables' word for an address's family.
pub(crate) fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "ip" } else { "ip6" }
}

/// Replaces the rules in one transaction. The timeout policies and the sets that follow connections are kept.
/// `listeners` has the proxy's address for IPv4, and for IPv6 if the pod has that.
fn script(terms: &Terms, listeners: &[SocketAddr], probers: &[IpAddr]) -> String {
    let door =
        terms.door.as_ref().map_or(format!("flush set inet {TABLE} shut\n"), |door| door.script(probers));
    let captured = IpNet::aggregate(&terms.captured);
    // In each of these, IP is the family, and a name that ends in _N has one set or object for each.
    let each = |rules: &str| -> String {
        let filled = |listener: &SocketAddr| {
            let (suffix, version) = if listener.is_ipv4() { ("", "ipv4") } else { ("6", "ipv6") };
            let rules =
                rules.replace("_N", suffix).replace("IP", family(listener.ip())).replace("VERSION", version);
            let rules = rules
                .replace("LISTENER", &listener.to_string())
                .replace("PORT", &listener.port().to_string());
            with_ranges(&rules, &captured, listener.is_ipv4())
        };
        listeners.iter().map(filled).collect()
    };
    let objects = each(
        "set open_N { type VERSION_addr . inet_service; flags dynamic, timeout; timeout 1h; size 65535; }
    set direct_N { type inet_service . VERSION_addr . inet_service; flags timeout; timeout 2s; }
    set before_N { type inet_service . VERSION_addr . inet_service; }
    ct timeout long_N { protocol tcp; l3proto IP; policy = { established: 432000, close_wait: 432000, fin_wait: 432000 }; }",
    );
    let known = each(
        "tcp sport . IP daddr . tcp dport @direct_N accept\nIP daddr . tcp dport @open_N update @open_N { IP daddr . tcp dport } accept",
    );
    let hold = each("IP daddr RANGES goto unless_known");
    let refuse_ipv6 = with_ranges("ip6 daddr RANGES reject with tcp reset", &captured, false);
    let first = each(&format!(
        "meta nfproto VERSION meta mark {INWARD} ct state new ct mark set {INWARD} ct timeout set \"long_N\" accept
        IP daddr RANGES ct state new ct timeout set \"long_N\""
    ));
    let capture = each(&format!(
        "tcp sport . IP daddr . tcp dport @direct_N ct mark set {DIRECT} accept\nIP daddr RANGES {SYN} redirect to :PORT"
    ));
    let guard = each(
        "tcp sport . IP daddr . tcp dport @before_N accept\nIP daddr RANGES meta l4proto tcp ct state new, invalid, untracked drop",
    );
    let called = each("iif != lo IP saddr RANGES ct timeout set \"long_N\" accept");
    let held = each(&format!(
        "meta nfproto VERSION ct state untracked meta l4proto tcp tproxy IP to LISTENER log group {PORT} queue-threshold 1 drop"
    ));
    let queries = each("meta nfproto VERSION udp dport 53 fib daddr type != local goto names");
    let stand_ins: String = terms
        .remote_callers
        .iter()
        .map(|range| format!("{} daddr {range} drop\n", family(range.addr())))
        .collect();
    let clamp = |side: &str| -> String {
        let rule = |(range, mss): &(IpNet, u16)| {
            format!(
                "{SYN_OR_ANSWER} {} {side} {range} tcp option maxseg size > {mss} tcp option maxseg size set {mss}\n",
                family(range.addr())
            )
        };
        terms.clamps.iter().map(rule).collect()
    };
    let (clamp_out, clamp_in) = (clamp("daddr"), clamp("saddr"));
    // A pod that has left the mesh has its DNS left alone too.
    let while_enrolled = |rules: String| if terms.captured.is_empty() { String::new() } else { rules };
    let names = while_enrolled(clusterset_queries());
    let hold_dns = while_enrolled(format!("{NODE_LOCAL_DNS} goto unless_known"));
    let capture_dns = while_enrolled(format!(
        "{NODE_LOCAL_DNS} {SYN} redirect to :{}",
        listeners.first().map_or(PORT, SocketAddr::port)
    ));
    format!(
        r#"
add table inet {TABLE}
flush table inet {TABLE}
table inet {TABLE} {{
    set shut {{ type inet_service; }}
    # By default conntrack forgets a half-closed connection within minutes, and its redirect with it.
    {objects}
    chain divert {{
        notrack meta mark set {INWARD}
    }}
    chain unless_known {{
        {known}
        goto divert
    }}
    chain hold {{
        fib daddr type local accept
        {hold}
        # An IPv6 address that the pod got from elsewhere is not carried, so it must not go in plaintext.
        {refuse_ipv6}
        {hold_dns}
    }}
    chain names {{
        {names}
    }}
    chain leave {{
        type route hook output priority raw;
        # The proxy dials from the caller's address. A zone keeps that apart from the caller's own connections.
        meta mark {INWARD} ct original zone set 1 accept
        {SYN} goto hold
        {queries}
    }}
    chain first {{
        {first}
    }}
    chain track {{
        type route hook output priority mangle;
        ct mark {INWARD} ct direction reply meta mark set {INWARD} accept
        {SYN} goto first
    }}
    chain capture {{
        type nat hook output priority -100;
        fib daddr type local accept
        # SYNs only, or connections older than these rules would break.
        {capture}
        {capture_dns}
    }}
    chain guard {{
        type filter hook postrouting priority filter;
        oif lo accept
        {stand_ins}
        meta mark {INWARD} drop
        {clamp_out}
        meta mark set meta mark | {VETTED}
        ct mark {DIRECT} accept
        {guard}
    }}
    chain arrived {{
        {called}
        meta mark != {INWARD} accept
        # tproxy matches only while the proxy listens, so without it a held SYN is refused rather than lost.
        {held}
        ct state untracked meta l4proto tcp reject with tcp reset
    }}
    chain arrive {{
        type filter hook prerouting priority mangle;
        {clamp_in}
        {SYN} goto arrived
        meta l4proto udp meta mark {INWARD} log group {PORT} queue-threshold 1 drop
    }}
}}
{door}"#
    )
}

/// Writes one family's ranges into each rule that names RANGES, or leaves the rule out if there are none.
///
/// A named set would be shorter. But Linux 5.15 misses addresses that are in an interval set while a transaction
/// changes it, and a miss lets a connection out in plaintext. A rule's own set never changes.
fn with_ranges(rules: &str, captured: &[IpNet], ipv4: bool) -> String {
    let ranges =
        Vec::from_iter(captured.iter().filter(|net| net.addr().is_ipv4() == ipv4).map(IpNet::to_string));
    let set = format!("{{ {} }}", ranges.join(", "));
    let kept = rules.lines().filter(|rule| !ranges.is_empty() || !rule.contains("RANGES"));
    kept.map(|rule| rule.replace("RANGES", &set) + "\n").collect()
}

/// Matches queries for names that end in `clusterset.local`, in any case, so that no other DNS touches the proxy.
/// A name can end anywhere, and older kernels look only 255 bytes into a packet.
fn clusterset_queries() -> String {
    const FIRST_NAME: usize = 8 + 12;
    let (head, tail) = b"\x0aclusterset\x05local\0".split_at(16);
    let matcher = |offset: usize, bytes: &[u8]| {
        let hex =
            |byte: fn(&u8) -> u8| bytes.iter().map(|each| format!("{:02x}", byte(each))).collect::<String>();
        let mask = hex(|byte| if byte.is_ascii_alphabetic() { 0xdf } else { 0xff });
        format!("@th,{},{} & 0x{mask} == 0x{}", offset * 8, bytes.len() * 8, hex(u8::to_ascii_uppercase))
    };
    let rule = |offset: usize| {
        // Most queries are short, and would otherwise pay for every rule.
        let exit = offset.is_multiple_of(32).then(|| format!("udp length <= {offset} return\n"));
        let (head, tail) = (matcher(offset, head), matcher(offset + head.len(), tail));
        format!("{}{head} {tail} goto divert\n", exit.unwrap_or_default())
    };
    (FIRST_NAME..=255 - head.len()).map(rule).collect()
}

/// Applies to the calling thread's network namespace.
pub(crate) fn apply(terms: &Terms, listeners: &[SocketAddr], probers: &[IpAddr]) -> io::Result<()> {
    run(&script(terms, listeners, probers))
}

pub(crate) fn shut(ports: &BTreeSet<u16>) -> io::Result<()> {
    if ports.is_empty() { Ok(()) } else { run(&door::shut_script(ports)) }
}

fn run(script: &str) -> io::Result<()> {
    let mut nft = Command::new("nft")
        .args(["--file", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(context("cannot run nft, from the nftables package"))?;
    let written = nft.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(script.as_bytes()));
    let output = nft.wait_with_output()?;
    match output.status.success() {
        true => written,
        false => Err(io::Error::other(format!(
            "nft refused the rules: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests' own kernel may not have the fault that this avoids.
    #[test]
    fn no_range_is_in_a_set_that_can_change() {
        let terms = Terms { captured: vec!["10.0.0.0/8".parse().unwrap()], ..Terms::default() };
        let script = script(&terms, &["127.0.0.1:1".parse().unwrap(), "[::1]:1".parse().unwrap()], &[]);
        assert!(script.contains("ip daddr { 10.0.0.0/8 } goto unless_known"));
        assert!(
            !script.contains("interval") && !script.contains("RANGES") && !script.contains("ip6 daddr {")
        );
    }
}
