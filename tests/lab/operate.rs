//! What an operator sees: `status`, `explain`, `check`, `top`, `log` and the metrics.

use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;
use crate::web::*;

/// Pod `web` in uksouth, and behind the global HTTP Service `cart`, two pods there and two in eastus2.
pub struct Shop {
    pub lab: Lab,
    pub web: Pod,
    pub service: Ipv4Addr,
    pub carts: Vec<(Pod, Server)>,
}

impl Shop {
    pub fn start() -> Result<Self> {
        let mut lab = Lab::start(&plan(&[("uksouth", 2), ("eastus2", 1)]))?;
        let (mut carts, mut service) = (Vec::new(), Ipv4Addr::UNSPECIFIED);
        for (cluster, nodes) in lab.clusters.iter_mut().zip([[0, 1], [0, 0]]) {
            carts.extend(deploy(cluster, "cart", &nodes)?);
            service = cluster.add_http_service("cart", &[(PORT, "http")])?;
            steer(cluster, json!({}))?;
        }
        let web = lab.clusters[HOME].add_pod(PodSpec::new("web", 0))?;
        await_pods(&web, service, &carts[..2])?;
        says(EXPLAIN, 0, &["2 of 2 endpoints ready", "Region eastus2"])?;
        Ok(Self { lab, web, service, carts })
    }

    /// Requests without end, whatever their answers.
    pub fn load(&self) -> Result<()> {
        let mut wire = Wire::to(&self.web, self.service)?;
        std::thread::spawn(move || {
            while wire.get("/").is_ok() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        Ok(())
    }
}

pub const EXPLAIN: &str = "explain -n shop --from web --to cart:8080";

/// Unless it names a cluster, it is for uksouth and eastus2.
pub fn command(line: &str) -> Command {
    causeway(line, if line.contains("--cluster-dir") { &[] } else { &["uksouth", "eastus2"] })
}

/// Waits until it exits with `code`, and says all of `parts`.
pub fn says(line: &str, code: i32, parts: &[&str]) -> Result<String> {
    eventually(line, || {
        let output = command(line).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(!text.contains("PRIVATE KEY"));
        ensure!(
            output.status.code() == Some(code) && parts.iter().all(|part| squeezed.contains(part)),
            "{}: {text}",
            output.status
        );
        Ok(text)
    })
}

#[test]
fn status_and_explain_follow_a_failover_and_name_its_cause() {
    sandboxed(|| {
        let mut shop = Shop::start()?;
        shop.load()?;
        says(
            "status",
            0,
            &[
                "Cluster uksouth: all is well",
                "eastus2 up 0s up",
                "Tcp 1500",
                "node-1 0.1.0 2 ready",
                "leaf expires in 47h",
            ],
        )?;
        says("check --strict", 0, &["uksouth: nothing found", "eastus2: nothing found"])?;
        says(
            EXPLAIN,
            0,
            &[
                "calls go to uksouth (100%)",
                "cart-0 node-1",
                "same node",
                "no enforced policy guards the destination",
            ],
        )?;
        says(
            "explain --from shop/web --to cart.shop.svc.cluster.local:81",
            3,
            &["shop/cart has no TCP port 81"],
        )?;
        says("explain --from shop/nobody --to cart:8080", 1, &["there is no pod shop/nobody in uksouth"])?;

        shop.carts[..2].iter().for_each(|(_, server)| server.behave(|_| Some(503)));
        says(EXPLAIN, 0, &["calls go to eastus2 (100%). uksouth: ejected for its errors", "open for"])?;
        let status: Value = serde_json::from_str(&says("status -o json", 3, &["shop/cart"])?)?;
        assert_eq!(
            status[HOME]["failedOver"],
            json!({"shop/cart": {"to": ["eastus2"], "percent": 100, "nodes": 1}})
        );
        says("status -n other", 0, &["all is well"])?;

        put(
            &shop.lab.clusters[AWAY],
            "AccessPolicy",
            "door",
            json!({"podSelector": {}, "allow": [{"from": [caller("other")]}]}),
        )?;
        says(EXPLAIN, 3, &["calls fail", "eastus2: denied: AccessPolicy door does not allow it"])?;
        says("check", 0, &["[drift] in shop, AccessPolicy door is in eastus2 but not in uksouth"])?;
        put(
            &shop.lab.clusters[AWAY],
            "AccessPolicy",
            "door",
            json!({"podSelector": {}, "allow": [{"from": [caller("web")]}]}),
        )?;
        says(EXPLAIN, 0, &["AccessPolicy door allows it"])?;

        // Discovery and the data path fail apart.
        shop.lab.clusters[AWAY].controller.kill();
        let home = "status --cluster-dir uksouth/ca";
        let text = says(home, 3, &["The controller of eastus2 is not heard"])?;
        assert!(
            text.lines().any(|row| matches!(
                Vec::from_iter(row.split_whitespace())[..],
                ["eastus2", "DOWN", _, "up", ..]
            )),
            "{text}"
        );
        says("status", 1, &["Cluster uksouth", "eastus2/ca: its controller is not running"])?;
        shop.lab.clusters[AWAY].controller.start()?;
        shop.lab.clusters[AWAY].nodes[0].proxy.kill();
        // Since `check`, the other node has a path too, and may or may not have noticed.
        says("status", 3, &["eastus2 up 0s DOWN for", "its proxy is not connected"])?;
        says("check", 3, &["[ports] TCP 15443 to eastus2 is refused", "[proxy] node node-1"]).map(drop)
    });
}

#[test]
fn check_names_each_fault_with_its_fix() {
    sandboxed(|| {
        let mut shop = Shop::start()?;
        says(
            "check --print-nsg",
            0,
            &["--protocol Tcp --destination-port-ranges 15012 15443 --source-address-prefixes 10.10.2.0/24"],
        )?;
        shop.lab.clusters[AWAY].remove_pod(&shop.carts[3].0)?;
        put(
            &shop.lab.clusters[HOME],
            "NetworkPolicy",
            "in",
            json!({"podSelector": app("cart"), "ingress": [{"from": [{"podSelector": {}}]}]}),
        )?;
        let by_address = json!([{"to": [{"ipBlock": {"cidr": "10.244.0.0/16"}}]}]);
        put(
            &shop.lab.clusters[HOME],
            "NetworkPolicy",
            "out",
            json!({"podSelector": app("web"), "policyTypes": ["Egress"], "egress": by_address}),
        )?;
        shop.lab.clusters[HOME].add_service(ENROLLED, "web", &[(50051, 50051)], true)?;
        shop.lab.shape(HOME, AWAY, Conditions::delayed(std::time::Duration::from_millis(1)))?;
        shop.lab.narrow(HOME, AWAY, 1400)?;
        shop.lab.clusters[AWAY].nodes[0].proxy.host.nft(
            "table ip fault { chain in { type filter hook input priority -1; udp dport 15443 drop; }; }",
        )?;
        let proxy = &mut shop.lab.clusters[HOME].nodes[1].proxy;
        let binary = std::mem::replace(&mut proxy.binary, "faketime".into());
        proxy.args.splice(
            ..0,
            ["--exclude-monotonic".into(), "-m".into(), "-f".into(), "+100".into(), binary.into()],
        );
        proxy.start()?;
        let found = [
            "[capacity] uksouth has 2 ready pods of shop/cart and the other regions have 1",
            "no caller in eastus2 can fail over to shop/cart here: the destination is isolated by NetworkPolicy in",
            "pod shop/web can call shop/cart here, but could not fail over: the caller is isolated by NetworkPolicy out",
            "[grpc-protocol] port 50051 of shop/web",
            "[no-remote-endpoints] shop/web",
            "[mtu] packets of 1500 bytes to eastus2 are lost, and those of 1400 pass",
            "[ports] UDP 15443 to eastus2 is blocked",
            "[clock-skew] the clock of node node-2 is",
            "Fix: Add an AccessPolicy for that pod with `egress: [{service: shop/cart}]`",
        ];
        says("check", 3, &found)?;

        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "old"}, "status": {
            "addresses": [{"type": "InternalIP", "address": "10.10.1.11"}], "nodeInfo": {"kernelVersion": "5.4.0-1109-azure"}}});
        std::fs::write(shop.lab.clusters[AWAY].manifests().join("node.json"), node.to_string())?;
        says(
            "check",
            3,
            &[
                "[kernel] node old runs Linux 5.4.0",
                "[overlap] a node here and one in eastus2 both have the address 10.10.1.11",
            ],
        )?;

        // The link is still narrow, and the controllers' handshake has to cross it.
        shop.lab.clusters[AWAY].controller.kill();
        let ca = |line: &str| output(&mut causeway(line, &[]));
        std::fs::remove_dir_all(path("eastus2/ca"))?;
        ca("ca init --dir other --trust-domain corp.example")?;
        ca("ca issue --dir other --cluster eastus2 --out eastus2/ca --lifetime 20days")?;
        shop.lab.clusters[AWAY].controller.start()?;
        says("check", 3, &["[roots] eastus2 signs under root", "[expiry] the cluster's CA expires in 19d"])?;
        says("check --cluster-dir uksouth/ca", 3, &["[roots] the controller of eastus2"]).map(drop)
    });
}

#[test]
fn top_is_read_back_from_a_terminal_and_logs_and_metrics_follow_the_traffic() {
    sandboxed(|| {
        let mut shop = Shop::start()?;
        shop.load()?;
        let tmux = |words: &[&str]| {
            output(Command::new("tmux").current_dir(path("")).args(["-S", "tmux.sock"]).args(words))
        };
        let shows = |what: &str, holds: &dyn Fn(Vec<&str>) -> bool| {
            eventually(what, || {
                let screen = tmux(&["capture-pane", "-p"])?;
                ensure!(screen.lines().any(|line| holds(line.split_whitespace().collect())), "{screen}");
                Ok(())
            })
        };
        let top = format!("{BINARY} top --interval 300ms --cluster-dir uksouth/ca; echo ended $?; sleep 600");
        tmux(&["new-session", "-d", "-x", "100", "-y", "12", "sh", "-c", &top])?;
        shows(
            "local traffic",
            &|row| matches!(row[..], ["shop/cart", "uksouth", rate, "0.0", "0.0", _, "ms", _, "0"] if rate != "0.0"),
        )?;
        shop.carts[..2].iter().for_each(|(_, server)| server.behave(|_| Some(503)));
        shows("open breakers", &|row| matches!(row[..], ["shop/cart", "uksouth", .., "2"]))?;
        shows(
            "remote traffic",
            &|row| matches!(row[..], ["shop/cart", "eastus2", rate, ..] if rate != "0.0"),
        )?;
        tmux(&["send-keys", "s"])?;
        shows("another order", &|row| row.contains(&"errors;"))?;
        tmux(&["send-keys", "q"])?;
        shows("its end", &|row| row == ["ended", "0"])?;
        assert!(!tmux(&["capture-pane", "-p"])?.contains("SERVICE"));
        tmux(&["kill-server"])?;
        says("top --interval 300ms -o json", 0, &[r#""region": "eastus2""#])?;

        let home = &mut shop.lab.clusters[HOME];
        let caller = &home.nodes[0].proxy;
        assert!(!caller.log().contains("outbound"));
        says("log debug --access-log --for 3s", 0, &["Proxies that log at level debug for 3s: 3"])?;
        home.controller.await_log("logging at level debug", 1)?;
        let pod = (shop.carts[1].0.ip, PORT);
        until("an access log", || {
            says("log info --access-log --for 3s", 0, &[]).is_ok()
                && connect(&shop.web, pod).map(Wire::new).and_then(|mut wire| wire.get("/")).is_ok()
                && caller.log().contains("outbound")
        })?;
        caller.await_log("logging as usual again", 1)?;
        let lines = caller.log().matches("outbound").count();
        Wire::new(connect(&shop.web, pod)?).get("/")?;
        assert_eq!(caller.log().matches("outbound").count(), lines);
        says("log debug --node node-9", 3, &["Not node node-9"])?;

        let manual = include_str!("../../docs/reference/metrics.md");
        for text in [scrape(&caller.host, 15020)?, scrape(&home.controller.host, 15014)?] {
            std::fs::write(path("metrics"), &text)?;
            output(Command::new("sh").current_dir(path("")).args(["-c", "promtool check metrics <metrics"]))?;
            for (name, help) in text.lines().filter_map(|line| line.strip_prefix("# HELP ")?.split_once(' '))
            {
                assert!(
                    manual
                        .lines()
                        .any(|row| row.contains(&format!("`{name}`"))
                            && row.contains(help.trim_end_matches('.'))),
                    "the manual lacks {name}: {help}"
                );
            }
        }
        assert!(
            scrape(&caller.host, 15020)?
                .contains(r#"causeway_failed_over_percent{service="shop/cart",region="eastus2"} 100"#)
        );
        home.amend("Service", "cart", json!({"metadata": {"name": "renamed"}}))?;
        home.remove_pod(&shop.web)?;
        eventually("its series to go", || {
            let text = scrape(&home.nodes[0].proxy.host, 15020)?;
            ensure!(!text.contains("shop/cart"), "{text}");
            Ok(())
        })
    });
}

#[test]
fn each_alert_fires_for_its_fault_and_has_a_runbook() {
    output(Command::new("promtool").args([
        "test",
        "rules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/alerts.yaml"),
    ]))
    .unwrap();
    let rules = include_str!("../../charts/causeway/files/alerts.yaml");
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(include_str!("../alerts.yaml").contains(alert), "{alert} has no test");
        assert!(rules.contains(&format!("runbooks.md#{}\n", alert.to_lowercase())));
        assert!(
            include_str!("../../docs/runbooks.md").contains(&format!("## {alert}\n")),
            "{alert} has no runbook"
        );
    }
}

#[test]
fn a_shell_completes_commands_and_options() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(causeway drill start --du); COMP_CWORD=3; _causeway causeway --du start; echo "$COMPREPLY""#;
    assert_eq!(output(Command::new("bash").args(["-c", script, BINARY])).unwrap().trim(), "--duration");
}
