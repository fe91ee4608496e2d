//! IPv6, rate limits and routes, each on a Service of its own.

use std::net::SocketAddr;

use anyhow::ensure;
use causeway_lab::programs::{nginx, wrk};
use causeway_lab::{Cluster, ENROLLED, Families, Pod, PodSpec, eventually, output, path, put};
use serde_json::{Value, json};

use crate::{Effort, PORT, print_rates};

/// The client draws from as many requests in every row, however few the keys.
const KEYS: usize = 50_000;
/// What the Gateway API allows one route.
const RULES: usize = 16;
/// No load reaches it.
const RATE: u32 = 1_000_000;
/// Only a route's last rule adds it.
const STAMP: &str = "x-routed";

enum Feature {
    Tcp { ipv6: bool },
    Http,
    Limit { scope: &'static str, keys: usize },
    Routes(usize),
}

struct Load {
    url: String,
    script: String,
}

pub fn compare(home: &mut Cluster, web: &Pod, effort: Effort) -> anyhow::Result<()> {
    let features = [
        ("TCP", Feature::Tcp { ipv6: false }),
        ("TCP, to an IPv6 address", Feature::Tcp { ipv6: true }),
        ("HTTP", Feature::Http),
        ("A rate limit, 1 key", Feature::Limit { scope: "PerNode", keys: 1 }),
        ("A rate limit, 50,000 keys", Feature::Limit { scope: "PerNode", keys: KEYS }),
        ("Shared through Redis, 1 key", Feature::Limit { scope: "Global", keys: 1 }),
        ("Shared through Redis, 50,000 keys", Feature::Limit { scope: "Global", keys: KEYS }),
        ("A route of 16 rules", Feature::Routes(1)),
        ("64 of those", Feature::Routes(64)),
    ];
    let (mut rows, mut servers) = (Vec::new(), Vec::new());
    let site = format!(r#"listen [::]:{PORT} backlog=4096; return 200 "hello";"#);
    for (number, (label, feature)) in features.iter().enumerate() {
        let app = format!("cart{number}");
        servers.push(nginx(&home.add_pod(PodSpec::new(&app, 1))?.host, PORT, &site)?);
        rows.push((*label, deploy(home, web, &app, feature)?));
    }
    print_rates("Requests on 64 connections", home, &rows, effort, |Load { url, script }| {
        let [requests, microseconds, ..] = wrk(web, effort.seconds, 64, url, &["-s", script])?;
        Ok((requests, requests * 1e6 / microseconds))
    })?;
    let log = home.nodes[0].proxy.log();
    let since = log.split_once("connected to Redis").unwrap_or_default().1;
    ensure!(!since.contains("keeps to its own share"), "Redis was not always in use");
    Ok(())
}

/// Returns once the feature is seen to apply.
fn deploy(home: &mut Cluster, web: &Pod, app: &str, feature: &Feature) -> anyhow::Result<Load> {
    let service = match feature {
        Feature::Tcp { .. } => home.add_service(ENROLLED, app, &[(PORT, PORT)], false)?,
        _ => home.add_http_service(app, &[(PORT, "http")])?,
    };
    let ip = Families::Both.addresses(service)[usize::from(matches!(feature, Feature::Tcp { ipv6: true }))];
    let url = format!("http://{}/", SocketAddr::new(ip, PORT));
    let await_head = |part: &str| {
        eventually(part, || {
            let head = output(web.command("curl").args(["-si", "--noproxy", "*", &url]))?;
            ensure!(head.contains(part), "{head}");
            Ok(())
        })
    };
    let target = json!([{"group": "", "kind": "Service", "name": app}]);
    match *feature {
        Feature::Limit { scope, .. } => {
            for (rate, status) in [(0.001, "429"), (RATE.into(), "200")] {
                let limit = json!({"requestsPerSecond": rate, "keyHeader": "x-key", "scope": scope});
                put(home, "TrafficPolicy", app, json!({"targetRefs": target, "rateLimit": limit}))?;
                await_head(&format!("HTTP/1.1 {status}"))?;
            }
        }
        Feature::Routes(count) => {
            for route in 0..count {
                let rules = Vec::from_iter(
                    (route * RULES..).take(RULES).map(|n| rule(app, n, n + 1 == count * RULES)),
                );
                put(
                    home,
                    "HTTPRoute",
                    &format!("{app}-{route}"),
                    json!({"parentRefs": target, "rules": rules}),
                )?;
            }
            await_head(STAMP)?;
        }
        Feature::Tcp { .. } | Feature::Http => await_head("HTTP/1.1 200")?,
    }
    let (keys, script) =
        (if let Feature::Limit { keys, .. } = *feature { keys } else { 1 }, path(format!("{app}.lua")));
    let text = format!(
        "local all = {{}}
         init = function() for i = 1, {KEYS} do
           all[i] = wrk.format('GET', '/items/' .. i, {{['x-key'] = string.format('%06d', i % {keys})}})
         end end
         request = function() return all[math.random({KEYS})] end
         dofile('{}')",
        path("summary.lua").display()
    );
    std::fs::write(&script, text)?;
    Ok(Load { url, script: script.display().to_string() })
}

/// The load matches only the last, which is the last in precedence too.
fn rule(app: &str, number: usize, is_last: bool) -> Value {
    let backends = json!([{"name": app, "port": PORT}]);
    if is_last {
        let stamp = json!({"type": "ResponseHeaderModifier", "responseHeaderModifier": {"set": [{"name": STAMP, "value": "yes"}]}});
        return json!({"filters": [stamp], "backendRefs": backends});
    }
    let matched = match number % 4 {
        0 => json!({"path": {"type": "Exact", "value": format!("/items/page-{number}")}}),
        1 => json!({"path": {"type": "PathPrefix", "value": format!("/items/group-{number}")}}),
        2 => json!({"path": {"type": "RegularExpression", "value": format!("/items/[0-9]+/part-{number}")}}),
        _ => json!({"headers": [{"name": "x-key", "value": format!("team-{number}")}]}),
    };
    json!({"matches": [matched], "backendRefs": backends})
}
