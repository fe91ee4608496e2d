//! The CNI plugin, called as a container runtime calls it.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn plugin(verb: &str, container: &str, config: &str) -> (bool, Value) {
    let mut command = Command::new(BINARY);
    command.arg0("/opt/cni/bin/causeway-cni").envs([
        ("CNI_COMMAND", verb),
        ("CNI_CONTAINERID", container),
        ("CNI_NETNS", "/none"),
    ]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(config.as_bytes());
    let output = child.wait_with_output().unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap_or_default())
}

#[test]
fn it_follows_the_specification() {
    let state = tempfile::tempdir().unwrap();
    let result =
        json!({"cniVersion": "0.3.0", "ips": [{"version": "4", "address": "10.244.0.2/24"}], "dns": {}});
    let config = |version, result: &Value| {
        json!({"cniVersion": version, "stateDir": state.path(), "prevResult": result}).to_string()
    };
    let code = |(succeeded, output): (bool, Value)| output["code"].as_u64().filter(|_| !succeeded);

    assert_eq!(
        plugin("VERSION", "", "").1["supportedVersions"],
        json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"])
    );
    assert_eq!(plugin("ADD", "not-a-pod", &config("0.3.0", &result)), (true, result.clone()));
    for verb in ["DEL", "DEL", "CHECK", "STATUS", "GC"] {
        assert_eq!(
            plugin(verb, "never-added", &config("1.1.0", &Value::Null)),
            (true, Value::Null),
            "{verb}"
        );
    }
    assert_eq!(code(plugin("ADD", "a", &config("0.2.0", &result))), Some(1));
    assert_eq!(code(plugin("DEL", "../escape", &config("1.0.0", &result))), Some(4));
    assert_eq!(code(plugin("ADD", "a", "{")), Some(6));
    assert_eq!(code(plugin("ADD", "a", &config("1.0.0", &Value::Null))), Some(7));
}

#[test]
fn an_enrolled_pod_does_not_start_uncaptured_and_other_pods_always_start() {
    sandboxed(|| {
        let mut lab = Lab::start(&plan(&[("uksouth", 1)]))?;
        let home = &mut lab.clusters[HOME];
        let web = home.add_pod(PodSpec::new("web", 0))?;
        home.call_plugin("CHECK", &web)?;
        let attempt = |home: &mut Cluster, name: &str, reason: &str| {
            let refusal = format!("{:#}", home.add_pod(PodSpec::new(name, 0)).unwrap_err());
            assert!(refusal.contains(r#""code":11"#) && refusal.contains(reason), "{refusal}");
            home.add_pod(PodSpec { namespace: UNENROLLED, ..PodSpec::new(name, 0) })
        };
        home.controller.kill();
        attempt(home, "first", "the controller has not told")?;
        home.nodes[0].proxy.kill();
        let second = attempt(home, "second", "proxy does not answer")?;
        assert!(home.call_plugin("CHECK", &web).is_err());
        assert_eq!(output(second.command("nft").args(["list", "ruleset"]))?, "");
        Ok(())
    });
}
