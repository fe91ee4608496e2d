//! Tenants' homes on live traffic. The model's simulation has the partitions and the races.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;
use crate::web::*;

const WRITE: &str = "POST /\nX-Tenant: Acme";

/// Each write that an application has finished: its epoch, its cluster, and when it began and ended.
type Writes = Arc<Mutex<Vec<(u64, usize, Instant, Instant)>>>;

struct Shop {
    lab: Lab,
    /// By cluster.
    webs: Vec<Pod>,
    carts: Vec<(Pod, Server)>,
    service: Ipv4Addr,
    writes: Writes,
    /// While this is set, a write to `/slow` does not finish.
    stuck: Arc<AtomicBool>,
}

impl Shop {
    /// Nobody has a home yet.
    fn open() -> Result<Self> {
        let mut lab = Lab::start(&plan(&[("uksouth", 2), ("eastus2", 1)]))?;
        let (mut webs, mut carts, mut service) = (Vec::new(), Vec::new(), Ipv4Addr::UNSPECIFIED);
        let (writes, stuck) = (Writes::default(), Arc::<AtomicBool>::default());
        for (index, cluster) in lab.clusters.iter_mut().enumerate() {
            webs.push(cluster.add_pod(PodSpec::new("web", 0))?);
            carts.extend(deploy(cluster, "cart", &[cluster.nodes.len() - 1])?);
            service = cluster.add_http_service("cart", &[(PORT, "http")])?;
            let (writes, stuck) = (writes.clone(), stuck.clone());
            carts[index].1.behave(move |request| {
                if request.head.starts_with("POST") {
                    let (began, epoch) =
                        (Instant::now(), request.header("causeway-epoch").unwrap().parse().unwrap());
                    std::thread::sleep(Duration::from_millis(20));
                    until("the slow write's release", || {
                        request.second_word() != "/slow" || !stuck.load(SeqCst)
                    })
                    .unwrap();
                    writes.lock().unwrap().push((epoch, index, began, Instant::now()));
                }
                Some(200)
            });
            steer(cluster, routing(json!({})))?;
        }
        let shop = Self { lab, webs, carts, service, writes, stuck };
        [HOME, AWAY].into_iter().try_for_each(|from| {
            shop.becomes(from, "PUT /\nX-Tenant: acme", "503 causeway: the tenant has no agreed home")
        })?;
        Ok(shop)
    }

    fn declare(&self, cluster: usize, home: &str) -> Result<()> {
        put(&self.lab.clusters[cluster], "TenantHome", "acme", json!({"tenant": "acME", "cluster": home}))
    }

    fn ask(&self, from: usize, request: &str) -> Result<Message> {
        Ok(Wire::to(&self.webs[from], self.service)?.ask(request, "")?)
    }

    fn becomes(&self, from: usize, request: &str, summary: &str) -> Result<()> {
        eventually(summary, || {
            let answer = self.ask(from, request)?.summary();
            ensure!(answer.starts_with(summary), "it was {answer}");
            Ok(())
        })
    }

    fn written_at(&self, cluster: &str) -> Result<()> {
        [HOME, AWAY].into_iter().try_for_each(|from| self.becomes(from, WRITE, &format!("200 {cluster}")))
    }
}

fn routing(mut others: Value) -> Value {
    others["tenantRouting"] =
        json!({"header": "x-tenant", "readYourWrites": "3s", "grpcReads": ["lab.App/Name"]});
    others
}

fn tenant(clusters: &[&str], line: &str) -> Command {
    causeway(&format!("tenant {line}"), clusters)
}

const BOTH: &[&str] = &["uksouth", "eastus2"];

fn states() -> Result<String> {
    let rows: Vec<Value> = serde_json::from_str(&output(&mut tenant(BOTH, "list -o json"))?)?;
    Ok(rows
        .iter()
        .map(|row| format!("{} {} {};", row["home"], row["epoch"], row["state"]).replace('"', ""))
        .collect())
}

#[test]
fn writes_go_only_home_with_an_epoch_that_no_caller_can_choose() {
    sandboxed(|| {
        let mut shop = Shop::open()?;
        shop.declare(HOME, "eastus2")?;
        shop.written_at("eastus2")?;
        let (cart, server) = &shop.carts[AWAY];
        assert_eq!(shop.ask(HOME, "GET /\nX-Tenant: acme")?.summary(), "200 uksouth.cart-0");
        for (request, status) in [
            ("PUT /", "503"),
            ("PUT /\nX-Tenant: other", "503"),
            ("PUT /\nX-Tenant: acme\nX-Tenant: other", "400"),
        ] {
            assert_eq!(shop.ask(HOME, request)?.second_word(), status, "{request}");
        }

        // A pod's own address is no way around it, and nor is plaintext.
        server.requests();
        let forged = format!("{WRITE}\nCauseway-Epoch: 0\nCauseway_Epoch: 77");
        assert_eq!(shop.ask(HOME, &forged)?.second_word(), "200");
        assert_eq!(Wire::to(&shop.webs[AWAY], cart.ip)?.ask(&forged, "")?.second_word(), "200");
        assert_eq!(
            Wire::to(&shop.webs[AWAY], cart.ip)?.ask("GET /\nCauseway-Epoch: 77", "")?.second_word(),
            "200"
        );
        let epochs = |seen: &Message| {
            seen.head.to_lowercase().lines().filter(|line| line.contains("epoch")).collect::<String>()
        };
        assert_eq!(
            Vec::from_iter(server.requests().iter().map(epochs)),
            ["causeway-epoch: 1", "causeway-epoch: 1", ""]
        );
        assert_eq!(Wire::to(&shop.webs[AWAY], cart.ip)?.ask("CONNECT cart:80", "")?.second_word(), "403");
        let mut elsewhere = Wire::to(&shop.webs[HOME], shop.carts[HOME].0.ip)?;
        assert_eq!(
            elsewhere.ask(&forged, "")?.summary(),
            "503 causeway: the tenant's writes are not taken here now"
        );
        let outsider =
            shop.lab.clusters[AWAY].add_pod(PodSpec { namespace: UNENROLLED, ..PodSpec::new("old", 0) })?;
        assert!(connect(&outsider, (cart.ip, PORT)).is_err());

        // The token was given in one region, and is shown in the other.
        let wrote = shop.ask(AWAY, WRITE)?;
        let (token, cookie) = (
            wrote.header("causeway-wrote").unwrap(),
            wrote.header("set-cookie").unwrap().split(';').next().unwrap(),
        );
        for carried in [format!("Causeway-Wrote: {token}"), format!("Cookie: a=b; {cookie}")] {
            assert_eq!(
                shop.ask(HOME, &format!("GET /\nX-Tenant: acme\n{carried}"))?.summary(),
                "200 eastus2.cart-0"
            );
        }
        shop.becomes(HOME, &format!("GET /\nX-Tenant: acme\nCauseway-Wrote: {token}"), "200 uksouth")?;

        // A crashed proxy knows the table without its controller.
        shop.lab.clusters[AWAY].controller.kill();
        shop.lab.clusters[AWAY].nodes[0].proxy.start()?;
        shop.written_at("eastus2")?;

        // Neither a split, nor errors, nor the loss of the home sends a write to another.
        steer(&shop.lab.clusters[HOME], routing(json!({"split": [{"region": "uksouth", "weight": 1}]})))?;
        server.behave(|_| Some(500));
        for _ in 0..10 {
            assert_eq!(shop.ask(HOME, "PUT /\nX-Tenant: acme")?.summary(), "500 eastus2.cart-0");
        }
        // A slow restart above is logged the same way.
        let (proxy, silence) =
            (&shop.lab.clusters[HOME].nodes[0].proxy, "does not answer; new connections avoid it");
        let earlier = proxy.log().matches(silence).count();
        Host::router().nft("table ip fault { chain on { type filter hook forward priority 0; ip daddr 10.10.2.0/24 ip saddr 10.10.1.0/24 drop; }; }")?;
        proxy.await_log(silence, earlier + 1)?;
        let refused = shop.ask(HOME, WRITE)?;
        assert!(
            refused.summary().starts_with("503 causeway: the tenant's home cannot be reached")
                && refused.header("retry-after").is_some()
        );
        assert!(shop.carts[HOME].1.requests().iter().all(|seen| seen.head.starts_with("GET")));

        let refusal =
            output(&mut tenant(&["uksouth"], "move acme -n shop --to uksouth")).unwrap_err().to_string();
        assert!(refusal.contains("only its home can move shop/acme"), "{refusal}");
        output(&mut tenant(&["uksouth"], "move acme -n shop --to uksouth --force"))?;
        shop.becomes(HOME, WRITE, "200 uksouth")?;
        Host::router().nft("delete table ip fault")?;
        shop.lab.clusters[AWAY].controller.start()?;
        shop.written_at("uksouth")?;
        assert_eq!(states()?, "uksouth 1000 Serving;".repeat(2));
        Ok(())
    });
}

#[test]
fn under_load_no_write_of_one_epoch_overlaps_the_next() {
    sandboxed(|| {
        let mut shop = Shop::open()?;
        [HOME, AWAY].into_iter().try_for_each(|cluster| shop.declare(cluster, "uksouth"))?;
        shop.written_at("uksouth")?;
        let stop = Arc::new(AtomicBool::new(false));
        let caller = |from: usize| {
            let (web, service, stop) = (shop.webs[from].clone(), shop.service, stop.clone());
            std::thread::spawn(move || {
                let mut written = 0;
                while !stop.load(SeqCst) {
                    let mut wire = Wire::to(&web, service).unwrap();
                    assert_eq!(wire.ask("GET /\nX-Tenant: acme", "").unwrap().second_word(), "200");
                    let answer = Wire::to(&web, service).unwrap().ask(WRITE, "data").unwrap();
                    assert!(["200", "503"].contains(&answer.second_word()), "{answer:?}");
                    written += usize::from(answer.second_word() == "200");
                    std::thread::sleep(Duration::from_millis(10));
                }
                written
            })
        };
        let (before, callers) = (shop.writes.lock().unwrap().len(), [HOME, HOME, AWAY, AWAY].map(caller));

        // It waits for a write in flight, and is called off if that takes too long.
        shop.stuck.store(true, SeqCst);
        let mut slow = Wire::to(&shop.webs[AWAY], shop.service)?;
        slow.send("POST /slow HTTP/1.1\nHost: cart\nX-Tenant: acme\n\n")?;
        until("the slow write", || {
            shop.carts[HOME].1.requests().iter().any(|seen| seen.second_word() == "/slow")
        })?;
        let refusal =
            output(&mut tenant(BOTH, "move acme -n shop --to eastus2 --timeout 7s")).unwrap_err().to_string();
        assert!(
            refusal.contains("waiting for 1 nodes to finish their writes: node-2; shop/acme was not moved"),
            "{refusal}"
        );
        shop.written_at("uksouth")?;

        let check = "--check=echo $CAUSEWAY_TENANT $CAUSEWAY_FROM $CAUSEWAY_TO $CAUSEWAY_EPOCH >asked; test -e caught-up";
        let mut moving =
            tenant(BOTH, "move ACME -n shop --to eastus2").arg(check).stdout(Stdio::null()).spawn()?;
        shop.becomes(AWAY, WRITE, "503")?;
        assert!(!path("asked").exists());
        shop.stuck.store(false, SeqCst);
        assert_eq!(slow.message()?.second_word(), "200");
        until("the check", || {
            std::fs::read_to_string(path("asked")).is_ok_and(|text| text == "acme uksouth eastus2 1\n")
        })?;
        shop.lab.clusters[HOME].controller.start()?;
        assert_eq!(states()?, "uksouth 1 Frozen;uksouth 1 Serving;");
        std::fs::write(path("caught-up"), "")?;
        assert!(moving.wait()?.success());
        shop.written_at("eastus2")?;

        output(&mut tenant(BOTH, "move acme -n shop --to uksouth"))?;
        shop.written_at("uksouth")?;
        upgrade([&mut shop.lab.clusters[HOME].nodes[1].proxy])?;
        shop.declare(HOME, "eastus2")?;
        shop.written_at("eastus2")?;

        stop.store(true, SeqCst);
        let written: usize = callers.into_iter().map(|caller| caller.join().unwrap()).sum();
        let (writes, mut epochs) = (shop.writes.lock().unwrap().clone(), BTreeMap::new());
        for (epoch, cluster, began, ended) in &writes {
            let (home, first, last) = epochs.entry(*epoch).or_insert((*cluster, *began, *ended));
            assert_eq!(home, cluster);
            (*first, *last) = (*began.min(first), *ended.max(last));
        }
        assert_eq!(
            Vec::from_iter(epochs.iter().map(|(epoch, span)| (*epoch, span.0))),
            [(1, HOME), (2, AWAY), (3, HOME), (4, AWAY)]
        );
        assert!(epochs.values().zip(epochs.values().skip(1)).all(|(one, next)| one.2 < next.1));
        assert!(written > 20 && writes.len() - before >= written);
        assert_eq!(
            shop.lab
                .clusters
                .iter()
                .flat_map(|cluster| &cluster.nodes)
                .map(|node| metric(node, &["causeway_ejections"]))
                .sum::<usize>(),
            0
        );
        Ok(())
    });
}

#[test]
fn two_claims_stop_writes_until_they_are_settled_and_grpc_reads_stay_near() {
    sandboxed(|| {
        let mut shop = Shop::open()?;
        Host::router().nft("table ip fault { chain on { type filter hook forward priority 0; ip saddr { 10.10.1.100, 10.10.2.100 } ip daddr { 10.10.1.100, 10.10.2.100 } drop; }; }")?;
        shop.declare(HOME, "uksouth").and(shop.declare(AWAY, "eastus2"))?;
        until("both claims", || states().unwrap() == "uksouth 0 Unconfirmed;eastus2 0 Unconfirmed;")?;
        assert_eq!(
            [HOME, AWAY].map(|from| shop.ask(from, WRITE).unwrap().second_word().to_owned()),
            ["503", "503"]
        );
        Host::router().nft("delete table ip fault")?;
        until("the conflict", || states().unwrap() == "uksouth 0 Contested;eastus2 0 Contested;")?;
        assert!(
            output(&mut tenant(&["uksouth"], "list -n shop"))?
                .contains("both uksouth and eastus2 are claimed")
        );
        assert!(
            output(&mut tenant(BOTH, "move acme -n shop --to eastus2")).is_err()
                && shop.writes.lock().unwrap().is_empty()
        );
        output(&mut tenant(BOTH, "move acme -n shop --to eastus2 --force"))?;
        shop.written_at("eastus2")?;

        let (mut servers, mut service) = (Vec::new(), Ipv4Addr::UNSPECIFIED);
        for cluster in &mut shop.lab.clusters {
            servers.push(crate::grpc::start_server(cluster, "rpc-0", 0)?);
            service = cluster.add_http_service("rpc", &[(PORT, "grpc")])?;
            put(
                cluster,
                "TrafficPolicy",
                "rpc",
                routing(json!({"targetRefs": [{"kind": "Service", "name": "rpc"}]})),
            )?;
        }
        eventually("a read nearby and a write at home", || {
            let said = output(shop.webs[HOME].command("/usr/bin/python3").args([
                GRPC_APP,
                "tenants",
                &format!("{service}:{PORT}"),
            ]))?;
            ensure!(said == "uksouth.rpc-0\neastus2.rpc-0 1000\nUNAVAILABLE\n", "{said}");
            Ok(())
        })
    });
}
