//! Calls that outrun the news of a pod.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

const WITNESS: u16 = 7;

fn has_refused_a_call(pod: &Pod) -> bool {
    pod.counter("TcpOutRsts").unwrap() > 0
}

/// Pod `web`, and on another node a Service's pods, which do not listen on its port. `cart-0` is terminating.
fn start_terminating(names: &[&str]) -> Result<(Lab, Pod, Vec<Pod>, Ipv4Addr)> {
    let mut lab = Lab::start(&plan(&[("uksouth", 2)]))?;
    let home = &mut lab.clusters[HOME];
    home.amend("Pod", "cart-0", json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}))?;
    let service = home.add_service(ENROLLED, "cart", &[(PORT, PORT)], false)?;
    let carts = names.iter().map(|name| home.add_pod(PodSpec::new(name, 1))).collect::<Result<Vec<_>>>()?;
    let web = home.add_pod(PodSpec::new("web", 0))?;
    for cart in &carts {
        serve_name(cart, WITNESS);
        await_answer(&web, (cart.ip, WITNESS), cart)?;
    }
    Ok((lab, web, carts, service))
}

#[test]
fn a_call_that_a_terminating_pod_refuses_waits_for_its_successor() {
    sandboxed(|| {
        let (_lab, web, carts, service) = start_terminating(&["cart-0", "cart-1"])?;
        assert!(!carts.iter().any(has_refused_a_call));

        let caller = std::thread::spawn(move || call(&web, (service, PORT)));
        until("both to refuse it", || carts.iter().all(has_refused_a_call))?;
        serve_name(&carts[1], PORT);
        assert_eq!(caller.join().unwrap()?.server, carts[1].host.name);
        Ok(())
    });
}

#[test]
fn many_calls_are_held_though_they_eject_the_terminating_pod() {
    sandboxed(|| {
        let (_lab, web, _, service) = start_terminating(&["cart-0"])?;
        let time_to_fail = || {
            let started = Instant::now();
            call(&web, (service, PORT)).expect_err("nothing listens");
            started.elapsed()
        };
        std::thread::scope(|scope| {
            for caller in Vec::from_iter((0..50).map(|_| scope.spawn(time_to_fail))) {
                assert!(caller.join().unwrap() > Duration::from_millis(2500));
            }
        });
        Ok(())
    });
}

#[test]
fn a_new_pod_gives_its_own_cluster_a_second_to_hear_of_it_and_then_fails_over() {
    sandboxed(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 2), ("eastus2", 1)]))?;
        let [home, away] = &mut lab.clusters[..] else { unreachable!() };
        let (near, far) =
            (home.add_pod(PodSpec::new("cart-0", 1))?, away.add_pod(PodSpec::new("cart-1", 0))?);
        [&near, &far].into_iter().for_each(|pod| serve_name(pod, PORT));
        away.add_service(ENROLLED, "cart", &[(PORT, PORT)], true)?;
        let service = home.add_service(ENROLLED, "cart", &[(PORT, PORT)], true)?;
        let web = home.add_pod(PodSpec::new("web", 0))?;
        await_answer(&web, (service, PORT), &near)?;
        // The standby's tunnel shows that the far pod is known and has its certificate.
        until("a tunnel to each", || {
            call(&web, (service, PORT)).is_ok() && tunnel_count(&home.nodes[0]) == 2
        })?;

        home.nodes[1].proxy.host.nft(
            "table ip fault { chain in { type filter hook input priority 0; ip saddr 10.10.1.100 drop; }; }",
        )?;
        let new = home.add_pod(PodSpec::new("web-new", 0))?;
        let started = Instant::now();
        assert_eq!(call(&new, (service, PORT))?.server, far.host.name);
        assert!(started.elapsed() >= Duration::from_secs(1));
        Ok(())
    });
}
