//! Changing the CA under a running mesh.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use causeway_ca::{ClusterSecret, RootCa};

use crate::intruder::{Door, acting_from, secret, svid};
use crate::streams::Streams;
use crate::support::*;

const THREE: [&str; 3] = ["uksouth", "westus", "eastus2"];
const TWO: [&str; 2] = ["uksouth", "eastus2"];

fn command(line: &str, clusters: &[&str]) -> Command {
    causeway(&format!("ca {line}"), clusters)
}

fn ca(line: &str, clusters: &[&str]) -> Result<String> {
    output(&mut command(line, clusters))
}

#[track_caller]
fn assert_refused(outcome: Result<String>, reasons: &[&str]) {
    let said = outcome.unwrap_err().to_string();
    assert!(reasons.iter().all(|reason| said.contains(reason)), "{said}");
}

fn root_count(cluster: &str) -> usize {
    secret(cluster).unwrap().roots().unwrap().fingerprints().count()
}

fn three_clusters() -> Result<Lab> {
    Lab::start(&plan(&[(THREE[0], 2), (THREE[1], 1), (THREE[2], 1)]))
}

impl Across {
    fn echoing(&self) -> Result<TcpStream> {
        eventually("a call", || {
            Ok(connect(&self.web, (self.service, PORT))
                .and_then(|stream| ping(&stream, "hi").map(|()| stream))?)
        })
    }
}

fn two_clusters() -> Result<Across> {
    Across::start(&[PORT]).inspect(|across| serve_echo(&across.cart, PORT))
}

#[test]
fn a_rotation_that_is_killed_again_and_again_breaks_nothing_and_ends_the_old_root() {
    over_both(|| {
        let mut lab = three_clusters()?;
        let (mut streams, old, old_key) =
            (Streams::serve(&mut lab)?, secret("uksouth")?, fs::read(path("pki/root.key"))?);
        streams.open()?;
        assert_refused(ca("rotate", &TWO), &["westus is a peer of", "not on the command line"]);
        assert!(ca("rotate --dry-run", &THREE)?.contains("prepare, activate, retire"));
        assert!(secret("uksouth")? == old && !path("pki/rotation.json").exists());

        let mut random = fastrand::Rng::with_seed(1);
        for longest in (1..60).map(|attempt| 60 * attempt) {
            let mut run = command("rotate", &THREE).stdout(Stdio::null()).spawn()?;
            std::thread::sleep(Duration::from_millis(random.u64(..longest)));
            run.kill()?;
            assert!(run.wait()?.code().is_none_or(|code| code == 0));
            if !path("pki/rotation.json").exists() && fs::read(path("pki/root.key"))? != old_key {
                break;
            }
        }
        streams.finish()?;
        let kept = fs::read_dir(path("pki/retired"))?.map(|entry| fs::read(entry?.path().join("root.key")));
        assert_eq!(kept.collect::<Result<Vec<_>, _>>()?, [old_key]);
        assert_eq!(THREE.map(root_count), [1; 3]);

        let (node, now) = (&lab.clusters[2].nodes[0], SystemTime::now());
        let knock = |secret: &ClusterSecret| {
            let own = svid(secret, "source0", "node-1", now)?;
            acting_from(&Host::router(), async || {
                Ok(tokio::io::AsyncReadExt::read_u8(&mut Door::to(node, "sink0").knock(Some(&own)).await?)
                    .await?)
            })
        };
        assert!(knock(&secret("uksouth")?).is_ok() && knock(&old).is_err());
        node.proxy.await_log("does not come from a trusted root", 1)
    });
}

#[test]
fn a_rotation_waits_for_a_cluster_that_is_cut_off_and_says_why() {
    sandboxed(|| {
        let mut lab = three_clusters()?;
        let (mut streams, old) = (Streams::serve(&mut lab)?, secret("uksouth")?);
        streams.open()?;
        ca("rotate prepare", &THREE)?;
        assert!(root_count("uksouth") == 2 && secret("uksouth")?.certificate == old.certificate);
        assert_refused(ca("issue --dir pki --cluster north", &[]), &["a rotation is under way"]);

        lab.clusters[1].controller.kill();
        assert_refused(
            ca("rotate --timeout 3s", &THREE),
            &[
                "westus: activate: 0 of 1 nodes have confirmed; waiting for node-1 to hear",
                "gave up waiting for",
            ],
        );
        fs::rename(path("westus/ca"), path("westus/away"))?;
        assert_refused(ca("rotate --timeout 1s", &THREE), &["westus/ca: cannot be reached"]);
        assert_eq!(TWO.map(root_count), [2; 2]);

        let mut waiting = command("rotate", &THREE).stdout(Stdio::piped()).spawn()?;
        waiting.stdout.as_mut().context("its output")?.read_exact(&mut [0])?;
        assert_refused(ca("rotate", &THREE), &["another command is using it"]);
        fs::rename(path("westus/away"), path("westus/ca"))?;
        lab.clusters[1].controller.start()?;
        assert!(String::from_utf8(waiting.wait_with_output()?.stdout)?.contains("The root is rotated"));
        streams.finish().map(drop)
    });
}

#[test]
fn a_rotation_can_be_aborted_until_retire_or_applied_by_hand() {
    sandboxed(|| {
        let mut across = two_clusters()?;
        let (stream, before) = (across.echoing()?, secret("eastus2")?);
        assert_refused(ca("rotate abort", &TWO), &["no rotation is under way"]);
        for phases in [&["prepare"][..], &["prepare", "activate"]] {
            phases.iter().try_for_each(|phase| ca(&format!("rotate {phase}"), &TWO).map(drop))?;
            assert!(ca("rotate abort", &TWO)?.contains("aborted"));
            assert!(secret("eastus2")? == before);
            ping(&stream, "back")?;
        }

        ca("rotate --output-dir out", &[])?;
        assert!(secret("eastus2")? == before);
        for (folder, phase) in [("1-prepare", "prepare"), ("2-activate", "activate"), ("3-retire", "retire")]
        {
            for cluster in TWO {
                let manifest = fs::read_to_string(path(format!("out/{folder}/{cluster}.yaml")))?;
                let data = manifest
                    .lines()
                    .filter_map(|line| line.trim().split_once(": "))
                    .map(|(key, value)| (key.into(), value.into()));
                ClusterSecret::decode(&data.collect())?.overwrite(&path(cluster).join("ca"))?;
            }
            let confirmed = format!("{phase}: every node has confirmed");
            until(phase, || {
                ca("rotate status", &TWO).is_ok_and(|text| text.matches(&confirmed).count() == 2)
            })?;
        }
        assert_refused(ca("rotate abort --output-dir back", &[]), &["needs each cluster"]);
        assert_refused(ca("rotate abort", &TWO), &["too late to abort"]);
        let finished = ca("rotate", &TWO)?;
        assert!(finished.contains("The root is rotated") && !finished.contains("wrote"), "{finished}");
        ping(&stream, "through it all")?;

        let proxy = &mut across.lab.clusters[HOME].nodes[0].proxy;
        proxy.start()?;
        proxy.await_log("in step with the controller", 1)?;
        across.echoing().map(drop)
    });
}

#[test]
fn revoked_tunnels_close_and_their_streams_do_not_move() {
    over_both(|| {
        let across = two_clusters()?;
        let (source, mut stream) = (&across.lab.clusters[HOME].nodes[0].proxy, across.echoing()?);
        let log = source.log();
        let serial = log
            .split("serial=")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next())
            .context("a serial")?;
        ca(&format!("revoke --serial {}", serial.to_uppercase()), &["eastus2"])?;
        assert_reset(stream.read(&mut [0]));
        assert!(call(&across.web, (across.service, 7)).is_err());
        // Once its own cluster knows, the node gets another.
        ca(&format!("revoke --dir pki --serial {serial}"), &TWO)?;
        let mut stream = across.echoing()?;

        // The root that was being prepared lay beside the stolen one.
        ca("rotate prepare", &TWO)?;
        let stolen = secret("uksouth")?.roots()?;
        ca("rotate --compromised", &TWO)?;
        assert!(
            secret("uksouth")?
                .roots()?
                .fingerprints()
                .all(|root| stolen.fingerprints().all(|old| old != root))
        );
        assert_reset(stream.read(&mut [0]));
        let mut stream = across.echoing()?;

        let in_use = secret("uksouth")?.intermediate()?.serial;
        assert_refused(ca(&format!("revoke --serial {in_use}"), &TWO), &["uksouth is using that CA"]);
        ca("revoke --dir pki --cluster uksouth", &["eastus2"])?;
        assert_reset(stream.read(&mut [0]));
        assert!(call(&across.web, (across.service, 7)).is_err());
        across.lab.clusters[AWAY].controller.await_log("is revoked", 2)?;
        // It is no longer a member, and stays revoked.
        ca("rotate", &["eastus2"])?;
        assert!(secret("eastus2")?.revoked()?.0.contains(&in_use));
        Ok(())
    });
}

#[test]
fn a_changed_secret_is_taken_up_live_and_a_broken_one_refused() {
    sandboxed(|| {
        let mut across = two_clusters()?;
        let (stream, good, home) = (across.echoing()?, secret("uksouth")?, &mut across.lab.clusters[HOME]);
        for (broken, reason) in [
            (ClusterSecret { key: secret("eastus2")?.key, ..good.clone() }, "not the key of tls.crt"),
            (ClusterSecret { roots: "junk".into(), ..good.clone() }, "no PEM certificate"),
            (secret("eastus2")?, "issued for cluster \"eastus2\""),
            (
                ClusterSecret { revoked: "# stolen\r\nzz\r\n".into(), ..good.clone() },
                "revoked:2: \"zz\": not a serial",
            ),
        ] {
            broken.overwrite(&path("uksouth/ca"))?;
            home.controller.await_log(reason, 1)?;
        }
        assert!(ca("rotate status", &TWO)?.contains("its controller has refused a Secret"));
        home.add_pod(PodSpec::new("newcomer", 1))?;
        home.nodes[1].proxy.await_log("sa/newcomer", 1)?;

        // Showing another cluster's certificate does not earn a CA in its name.
        fs::remove_file(path("uksouth/ca/revoked"))?;
        ClusterSecret { certificate: secret("eastus2")?.certificate, ..good.clone() }
            .overwrite(&path("uksouth/ca"))?;
        assert_refused(ca("renew", &["uksouth"]), &["is not from this CA folder's root"]);
        good.overwrite(&path("uksouth/ca"))?;
        ca("renew --lifetime 20days", &["uksouth"])?;
        home.controller.await_log("run `causeway ca renew`", 1)?;
        let expires =
            secret("uksouth")?.intermediate()?.expires.duration_since(SystemTime::UNIX_EPOCH)?.as_secs();
        let [leaf, intermediate, root] = ["leaf", "intermediate", "root"]
            .map(|kind| metric(&home.nodes[0], &["certificate_expiry", kind]) as u64);
        assert!(leaf < intermediate && intermediate == expires && intermediate < root);
        Ok(ping(&stream, "unharmed")?)
    });
}

#[test]
fn the_mesh_recovers_from_an_expired_intermediate_and_an_expired_root() {
    sandboxed(|| {
        let mut across = two_clusters()?;
        ca("renew --lifetime 5s", &["eastus2"])?;
        until("the intermediate to expire", || {
            SystemTime::now() > secret("eastus2").unwrap().intermediate().unwrap().expires
        })?;
        across.lab.clusters[AWAY].nodes[0].proxy.start()?;
        assert!(call(&across.web, (across.service, 7)).is_err());
        ca("renew", &["eastus2"])?;
        across.echoing()?;

        ca("rotate --compromised --root-lifetime 12s", &TWO)?;
        assert_reset(across.echoing()?.read(&mut [0]));
        until("the root to expire", || RootCa::open(&path("pki")).unwrap().expires() < SystemTime::now())?;
        assert_refused(ca("renew", &TWO), &["the root has expired"]);
        assert_refused(ca("rotate", &TWO), &["--compromised"]);
        // This one misses it all, and has only its file of roots to go by.
        across.lab.clusters[HOME].nodes[0].proxy.start()?;
        ca("rotate --compromised", &TWO)?;
        across.echoing().map(drop)
    });
}

#[test]
fn clocks_five_minutes_apart_do_no_harm() {
    sandboxed(|| {
        let mut across = two_clusters()?;
        let [home, away] = &mut across.lab.clusters[..] else { unreachable!() };
        for (daemon, offset) in [(&mut home.controller, "+5m"), (&mut away.nodes[0].proxy, "-5m")] {
            let wrapper = ["--exclude-monotonic", "-m", "-f", offset, BINARY];
            daemon.binary = "faketime".into();
            daemon.args.splice(..0, wrapper.map(Into::into));
            daemon.start()?;
            daemon.await_log("INFO", 1)?;
            let logged = humantime::parse_rfc3339(daemon.log().split(' ').next().unwrap_or_default())?;
            assert!(logged.elapsed().unwrap_or_else(|ahead| ahead.duration()) > Duration::from_secs(240));
            let stream = eventually("a call", || Ok(connect(&across.web, (across.service, PORT))?))?;
            ca("rotate", &TWO)?;
            ping(&stream, "in time")?;
            // The next daemon differs from the rest by five minutes, and must not from this one by ten.
            daemon.args.drain(..wrapper.len());
            daemon.binary = BINARY.into();
            daemon.start()?;
            ca("renew", &TWO)?;
        }
        Ok(())
    });
}

#[test]
fn the_idle_tunnels_of_pods_that_have_gone_do_not_hold_up_a_rotation() {
    over_both(|| {
        let Across { mut lab, web, cart, service } = two_clusters()?;
        let (till, lasting) = (
            lab.clusters[HOME].add_pod(PodSpec::new("till", 0))?,
            lab.clusters[HOME].add_pod(PodSpec::new("db", 1))?,
        );
        serve_name(&lasting, PORT);
        await_answer(&till, (lasting.ip, PORT), &lasting)?;
        ping(&connect(&web, (service, PORT))?, "hi")?;
        // One tunnel loses its caller, and the other its callee.
        lab.clusters[HOME].remove_pod(&till)?;
        lab.clusters[AWAY].remove_pod(&cart)?;
        ca("rotate --timeout 40s", &TWO)?;
        assert_eq!(TWO.map(root_count), [1, 1]);
        Ok(())
    });
}
