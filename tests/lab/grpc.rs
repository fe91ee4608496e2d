//! gRPC, with Python's grpcio at both ends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use causeway_lab::{Process, programs};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::*;

pub fn start_server(cluster: &mut Cluster, name: &str, node: usize) -> Result<Process> {
    let pod = cluster.add_pod(PodSpec::new(name, node))?;
    let server =
        pod.spawn("/usr/bin/python3", [GRPC_APP, "serve", &format!("0.0.0.0:{PORT}"), &pod.host.name])?;
    programs::await_port(&pod, PORT).map(|()| server)
}

pub struct Calls(Process);

impl Calls {
    pub fn start(web: &Pod, service: Ipv4Addr) -> Result<Self> {
        eventually("the Service", || Ok(connect(web, (service, PORT))?))?;
        web.spawn("/usr/bin/python3", [GRPC_APP, "calls", &format!("{service}:{PORT}")]).map(Self)
    }

    pub fn all(&self) -> Vec<String> {
        self.0
            .log()
            .split_inclusive('\n')
            .filter_map(|line| Some(line.strip_suffix('\n')?.to_owned()))
            .collect()
    }

    /// Waits until the latest calls are as wanted, and returns how many there have been in all.
    pub fn await_latest(
        &self,
        count: usize,
        what: &str,
        are_wanted: impl Fn(&[String]) -> bool,
    ) -> Result<usize> {
        let earlier = self.all().len();
        eventually(what, || {
            let all = self.all();
            ensure!(
                all.len() >= earlier + count && are_wanted(&all[all.len() - count..]),
                "{:?}",
                all.last()
            );
            Ok(all.len())
        })
    }

    pub fn await_only(&self, start: &str) -> Result<usize> {
        self.await_latest(50, start, |calls| calls.iter().all(|call| call.starts_with(start)))
    }
}

fn signal(process: &Process, signal: Signal) {
    kill(Pid::from_raw(process.id().cast_signed()), signal).unwrap();
}

#[test]
fn one_channel_spreads_over_ten_pods_fails_over_and_comes_home_gradually() {
    sandboxed(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 2), ("eastus2", 1)]))?;
        let _remote = start_server(&mut lab.clusters[AWAY], "cart-0", 0)?;
        lab.clusters[AWAY].add_http_service("cart", &[(PORT, "grpc")])?;
        let home = &mut lab.clusters[HOME];
        let mut servers =
            (0..9).map(|n| start_server(home, &format!("cart-{n}"), n % 2)).collect::<Result<Vec<_>>>()?;
        let (service, web) =
            (home.add_http_service("cart", &[(PORT, "grpc")])?, home.add_pod(PodSpec::new("web", 0))?);
        // A review of success rates could eject a pod before its third error.
        let outliers = json!({"baseEjectionTime": "6s", "interval": "1h"});
        steer(home, json!({"failback": {"after": "1s", "rampUp": "4s"}, "outlierDetection": outliers}))?;
        let calls = Calls::start(&web, service)?;
        let at_home = |calls: &[String]| calls.iter().filter(|call| call.starts_with("OK uksouth")).count();
        let spread_over = |pods| {
            calls.await_latest(150, "an even spread", |calls| {
                at_home(calls) == 150 && BTreeSet::from_iter(calls).len() == pods
            })
        };
        spread_over(9)?;
        // Called before it listens, it would be ejected, and then start slowly with next to no calls.
        signal(&calls.0, Signal::SIGSTOP);
        servers.push(start_server(home, "cart-9", 1)?);
        signal(&calls.0, Signal::SIGCONT);
        spread_over(10)?;

        servers.iter().for_each(|server| signal(server, Signal::SIGUSR1));
        until("three errors from each", || {
            calls.all().iter().filter(|call| !call.starts_with("OK")).count() >= 30
        })?;
        let away = calls.await_only("OK eastus2")?;
        servers.iter().for_each(|server| signal(server, Signal::SIGUSR2));
        let mut errors = BTreeMap::<_, usize>::new();
        calls.all()[..away]
            .iter()
            .filter(|call| !call.starts_with("OK"))
            .for_each(|call| *errors.entry(call.clone()).or_default() += 1);
        assert!(
            errors.len() == 10
                && errors.iter().all(|(error, count)| error.starts_with("INTERNAL uksouth") && *count == 3),
            "{errors:?}"
        );

        for (least, most) in [(15, 45), (55, 85), (100, 100)] {
            calls.await_latest(100, &format!("{least}% to be home"), |calls| {
                (least..=most).contains(&at_home(calls))
            })?;
        }
        assert!(calls.all()[away..].iter().all(|call| call.starts_with("OK")));
        let counted =
            |region, class| metric(&home.nodes[0], &["causeway_http_requests_total", region, class]);
        assert_eq!((counted("uksouth", "5xx"), counted("eastus2", "5xx")), (errors.values().sum(), 0));
        assert!(counted("eastus2", "2xx") >= 50);
        Ok(())
    });
}

#[test]
fn streams_trailers_deadlines_and_cancellation_are_carried_faithfully() {
    over_both(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 1), ("eastus2", 1)]))?;
        lab.shape(HOME, AWAY, Conditions::delayed(Duration::from_millis(10)))?;
        let _server = start_server(&mut lab.clusters[AWAY], "cart-0", 0)?;
        lab.clusters[AWAY].add_http_service("cart", &[(PORT, "grpc")])?;
        let home = &mut lab.clusters[HOME];
        let (service, web) =
            (home.add_http_service("cart", &[(PORT, "grpc")])?, home.add_pod(PodSpec::new("web", 0))?);
        Calls::start(&web, service)?.await_latest(1, "an answer", |calls| calls[0].starts_with("OK"))?;
        output(web.command("/usr/bin/python3").args([GRPC_APP, "fidelity", &format!("{service}:{PORT}")]))
            .map(drop)
    });
}

#[test]
fn a_channel_follows_health_checks_routes_and_limits_and_outlasts_an_upgrade() {
    sandboxed(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 2)]))?;
        let home = &mut lab.clusters[HOME];
        let (cart, _canary) = (start_server(home, "cart-0", 1)?, start_server(home, "canary", 1)?);
        home.add_http_service("canary", &[(PORT, "grpc")])?;
        let (service, web) =
            (home.add_http_service("cart", &[(PORT, "grpc")])?, home.add_pod(PodSpec::new("web", 0))?);
        let calls = Calls::start(&web, service)?;
        let before = calls.await_only("OK uksouth.cart-0")?;
        causeway_lab::upgrade([&mut home.nodes[0].proxy])?;
        let route = |method: &str| {
            let rule = json!({"matches": [{"method": {"service": "lab.App", "method": method}}], "backendRefs": [{"name": "canary", "port": PORT}]});
            put(
                home,
                "GRPCRoute",
                "cart",
                json!({"parentRefs": [{"group": "", "kind": "Service", "name": "cart"}], "rules": [rule]}),
            )
        };
        route("Name")?;
        let after = calls.await_only("OK uksouth.canary")?;
        assert!(calls.all()[before..after].iter().all(|call| call.starts_with("OK")), "{:?}", calls.all());

        steer(
            home,
            json!({"healthCheck": {"grpc": {}, "interval": "100ms"}, "rateLimit": {"requestsPerSecond": 0.01}}),
        )?;
        calls.await_only("RESOURCE_EXHAUSTED the rate limit is used up")?;
        assert!(!home.nodes[1].proxy.log().contains("health check"));
        signal(&cart, Signal::SIGUSR1);
        home.nodes[1].proxy.await_log("now fails its health check", 1)?;
        signal(&cart, Signal::SIGUSR2);
        home.nodes[1].proxy.await_log("now passes its health check", 1)?;

        steer(home, json!({}))?;
        route("Other")?;
        calls.await_only("UNIMPLEMENTED no rule").map(drop)
    });
}
