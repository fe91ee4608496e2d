//! Changes that must not take the mesh down: those that wreck their compiler, and those that bring errors.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use causeway_lab::load::Load;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;
use crate::web::*;

fn to(backend: &str) -> Value {
    json!([{"backendRefs": [{"name": backend, "port": PORT}]}])
}

/// A caller on each node, and Service `cart`, beside `next` and `broken`.
fn shop(canary_time: Duration, nodes: u8) -> Result<(Lab, Vec<Pod>, Ipv4Addr)> {
    let mut lab = Lab::start(&Plan { canary_time, ..plan(&[("uksouth", nodes)]) })?;
    let home = &mut lab.clusters[HOME];
    let webs = (0..nodes.into())
        .map(|node| home.add_pod(PodSpec::new(&format!("web-{node}"), node)))
        .collect::<Result<Vec<_>>>()?;
    let mut service = Ipv4Addr::UNSPECIFIED;
    for app in ["broken", "next", "cart"] {
        let pods = deploy(home, app, &[0])?;
        service = home.add_http_service(app, &[(PORT, "http")])?;
        webs.iter().try_for_each(|web| await_pods(web, service, &pods).map(drop))?;
        pods[0].1.behave(move |_| Some(if app == "broken" { 500 } else { 200 }));
    }
    Ok((lab, webs, service))
}

fn answered_by(web: &Pod, service: Ipv4Addr, summary: &str) -> Result<()> {
    until(summary, || {
        Wire::to(web, service)
            .and_then(|mut wire| wire.get("/"))
            .is_ok_and(|answer| answer.summary().starts_with(summary))
    })
}

/// The controller's throwaway process, once it is at work.
fn compiler(controller: &Daemon) -> Result<Pid> {
    eventually("the compiler", || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", controller.id().unwrap()))?;
        let children: String =
            tasks.flatten().flat_map(|task| std::fs::read_to_string(task.path().join("children"))).collect();
        let is_capped = |pid: &&str| {
            std::fs::read_to_string(format!("/proc/{pid}/limits"))
                .is_ok_and(|limits| limits.contains(&(128 << 20).to_string()))
        };
        Ok(Pid::from_raw(children.split_whitespace().find(is_capped).context("none runs")?.parse()?))
    })
}

#[test]
fn a_change_that_crashes_hangs_or_exhausts_its_compiler_fails_no_request() {
    sandboxed(|| {
        let (mut lab, webs, service) = shop(Duration::ZERO, 1)?;
        let (home, web) = (&mut lab.clusters[HOME], &webs[0]);
        let (legacy, guarded) =
            (home.add_pod(PodSpec::new("job", 0))?, home.add_pod(PodSpec::new("vault", 0))?);
        serve_name(&guarded, PORT);
        home.enrol("bank", true)?;
        let teller = home.add_pod(PodSpec { namespace: "bank", ..PodSpec::new("teller", 0) })?;
        route(home, to("next"))?;
        answered_by(web, service, "200 uksouth.next")?;
        await_answer(&legacy, (guarded.ip, PORT), &guarded)?;
        let load = Load::start(web, (service, PORT), 20);

        // Each is valid, and would answer every call with 404.
        let slow = |round: u32| {
            let pattern = |number| json!({"path": {"type": "RegularExpression", "value": format!("/{round}/{number}(?i:[a-z]{{1,9}}b){{80}}")}});
            json!([{"matches": Vec::from_iter((0..3000).map(pattern))}])
        };
        route(home, slow(1))?;
        kill(compiler(&home.controller)?, Signal::SIGABRT)?;
        home.controller
            .await_log("HTTPRoute cart is not accepted: compiling it crashed, with signal: 6", 1)?;

        route(home, slow(2))?;
        let stopped = compiler(&home.controller)?;
        kill(stopped, Signal::SIGSTOP)?;
        // Meanwhile access is tightened in that very namespace.
        put(home, "NetworkPolicy", "vault", json!({"podSelector": app("vault")}))?;
        until("the policy", || call(&legacy, (guarded.ip, PORT)).is_err())?;
        // And another namespace's route goes through.
        let rules =
            json!([{"filters": [{"type": "RequestRedirect", "requestRedirect": {"hostname": "moved"}}]}]);
        let parent = json!({"group": "", "kind": "Service", "name": "cart", "namespace": ENROLLED});
        let other = json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "HTTPRoute",
            "metadata": {"name": "own", "namespace": "bank"}, "spec": {"parentRefs": [parent], "rules": rules}});
        std::fs::write(home.manifests().join("bank.json"), other.to_string())?;
        answered_by(&teller, service, "302")?;
        assert!(!home.controller.log().contains("hung"));
        home.controller.await_log("compiling it hung for 10s", 1)?;

        route(home, slow(3))?;
        home.controller.await_log("compiling it took over", 1)?;

        let vast = json!({"podSelector": app("vault"), "ingress": [{}, {"ports": vec![json!({"port": 1}); 250_000]}]});
        put(home, "NetworkPolicy", "vault", vast)?;
        // An unoptimised controller can take most of a minute over it on a busy machine, and again at its restart.
        let await_slowly = |daemon: &Daemon, text, times| {
            (0..3).find_map(|_| daemon.await_log(text, times).ok()).with_context(|| format!("no {text:?}"))
        };
        await_slowly(
            &home.controller,
            "NetworkPolicy shop/vault is not taken up: compiling it took over 128 MiB",
            1,
        )?;
        until("the ledger", || {
            std::fs::read_to_string(path("uksouth/ca/ledger/routing.shop"))
                .is_ok_and(|text| text.contains("NetworkPolicy/vault"))
        })?;

        // A restart does not throw the last good versions away.
        home.controller.start()?;
        await_slowly(&home.nodes[0].proxy, "in step with the controller", 2)?;
        assert!(call(&legacy, (guarded.ip, PORT)).is_err());
        call(&guarded, (guarded.ip, PORT))?;
        assert_eq!(Wire::to(&guarded, service)?.get("/")?.summary(), "200 uksouth.next-0");

        let calls = load.finish();
        assert!(
            calls.len() > 100 && calls.iter().all(|call| call.answer_has("uksouth.next-0")),
            "{:?}",
            calls.iter().find(|call| !call.answer_has("next"))
        );
        route(home, json!([{"matches": [{"path": {"type": "RegularExpression", "value": "("}}]}]))?;
        home.controller.await_log("unclosed group", 1)?;
        assert_eq!(Wire::to(web, service)?.get("/")?.summary(), "200 uksouth.next-0");
        route(home, to("cart"))?;
        answered_by(web, service, "200 uksouth.cart")
    });
}

#[test]
fn a_route_that_brings_errors_gets_no_further_than_a_canary_and_a_good_one_reaches_all() {
    sandboxed(|| {
        let (mut lab, webs, service) = shop(Duration::from_secs(2), 3)?;
        let home = &mut lab.clusters[HOME];
        let loads: Vec<_> = webs.iter().map(|web| Load::start(web, (service, PORT), 30)).collect();
        let nodes_with = |since, text: &str| {
            loads.iter().filter(|load| load.since(since).iter().any(|call| call.answer_has(text))).count()
        };
        let all_get = |text: &str| {
            webs.iter().try_for_each(|web| answered_by(web, service, &format!("200 uksouth.{text}")))?;
            let since = Instant::now();
            until("calls from every node", || nodes_with(since, text) == 3)
        };
        let started = Instant::now();
        until("calls to be known of", || loads.iter().all(|load| load.since(started).len() > 20))?;

        route(home, to("next"))?;
        all_get("next")?;
        let mut firsts: Vec<_> = loads
            .iter()
            .map(|load| load.since(started).iter().find(|call| call.answer_has("next")).unwrap().ended)
            .collect();
        firsts.sort();
        assert!(firsts[1] - firsts[0] > Duration::from_secs(1), "the others did not wait for the canary");

        // Access that is tightened with it stays so.
        let job = home.add_pod(PodSpec::new("job", 1))?;
        answered_by(&job, service, "200")?;
        put(home, "NetworkPolicy", "job", json!({"podSelector": app("job"), "policyTypes": ["Egress"]}))?;
        route(home, to("broken"))?;
        home.controller.await_log("the change of HTTPRoute shop/cart was rolled back: on canary node", 1)?;
        all_get("next")?;
        answered_by(&job, service, "403")?;
        assert_eq!(nodes_with(started, "broken"), 1);

        // Neither a proxy nor the controller comes back with it.
        let restarted = Instant::now();
        home.controller.start()?;
        home.nodes.iter().try_for_each(|node| node.proxy.await_log("in step with the controller", 2))?;
        steer(home, json!({"circuitBreaker": {"maxRequestsPerHost": 500}}))?;
        until("another change to go through", || {
            std::fs::read_to_string(path("uksouth/ca/ledger/routing.shop"))
                .is_ok_and(|text| text.contains("maxRequestsPerHost"))
        })?;
        assert_eq!((nodes_with(restarted, "broken"), nodes_with(restarted, "cart-0")), (0, 0));
        assert!(home.nodes.iter().all(|node| {
            !std::fs::read_to_string(path(format!("uksouth/{}/model.v1/namespace.shop", node.name)))
                .unwrap()
                .contains(r#""name":"broken"},"imported""#)
        }));

        // A canary that dies fails the change, whether or not it comes back.
        for (weight, comes_back) in [(1, true), (2, false)] {
            all_get("next")?;
            let since = Instant::now();
            route(home, json!([{"backendRefs": [{"name": "cart", "port": PORT, "weight": weight}]}]))?;
            let canary = eventually("a canary", || {
                loads
                    .iter()
                    .position(|load| load.since(since).iter().any(|call| call.answer_has("cart-0")))
                    .context("none")
            })?;
            let (proxy, node) = (&mut home.nodes[canary].proxy, canary + 1);
            proxy.kill();
            let why = match comes_back {
                true => proxy.start().map(|()| format!("node-{node}, the proxy restarted"))?,
                false => format!("canary node node-{node} did not confirm it"),
            };
            home.controller.await_log(&why, 1)?;
            assert_eq!(nodes_with(since, "cart-0"), 1);
        }
        Ok(())
    });
}
