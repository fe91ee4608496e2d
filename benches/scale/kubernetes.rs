//! A real API server for the first cluster. Objects go straight into its etcd, so that they keep the UIDs and
//! statuses that no kubelet is here to give them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use causeway_lab::{Daemon, Host, Process, eventually, output, path};
use serde_json::{Value, json};

use crate::fleet::changes_in;
use crate::world::CLUSTERS;

const SERVER: &str = "https://127.0.0.1:6443";
const ETCD: &str = "127.0.0.1:2379";
const NAMESPACE: &str = "causeway-system";
const CRDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/causeway/crds");

pub struct ApiServer {
    host: Host,
    admin_token: String,
    /// What each group of objects was last, by key.
    written: HashMap<String, BTreeMap<String, String>>,
    /// When a plain watch heard of each change, which no controller could have done much sooner.
    pub announced: Arc<Mutex<HashMap<usize, Instant>>>,
    _programs: [Process; 2],
}

impl ApiServer {
    /// On the controller's loopback. The controller is started again, to follow it.
    pub fn start(controller: &mut Daemon) -> anyhow::Result<Self> {
        let (host, dir) = (controller.host.clone(), path("kubernetes").display().to_string());
        let admin_token = format!("{:032x}", fastrand::u128(..));
        std::fs::create_dir(&dir)?;
        std::fs::write(format!("{dir}/tokens"), format!("{admin_token},admin,admin,system:masters\n"))?;
        output(host.command("openssl").args(format!("genrsa -out {dir}/sa.key 2048").split(' ')))?;
        let programs = [
            host.spawn("etcd", ["--data-dir", &format!("{dir}/etcd")])?,
            host.spawn(
                "kube-apiserver",
                format!(
                    "--etcd-servers http://{ETCD} --cert-dir {dir} --token-auth-file {dir}/tokens --authorization-mode RBAC \
                     --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer {SERVER} \
                     --service-account-key-file {dir}/sa.key --service-account-signing-key-file {dir}/sa.key"
                )
                .split(' '),
            )?,
        ];
        let server = Self {
            host,
            admin_token,
            written: HashMap::new(),
            announced: Arc::default(),
            _programs: programs,
        };
        eventually("the API server", || server.kubectl("get --raw /readyz"))?;
        server.watch_slices()?;
        let ca = path(CLUSTERS[0]).join("ca");
        for line in [
            format!("create namespace {NAMESPACE}"),
            "create serviceaccount causeway-proxy".into(),
            "create serviceaccount causeway-control".into(),
            format!(
                "create clusterrolebinding control --clusterrole cluster-admin --serviceaccount {NAMESPACE}:causeway-control"
            ),
            format!("create secret generic causeway-ca --from-file {}", ca.display()),
            format!("create --filename {CRDS}"),
            "wait crd --all --for condition=Established".into(),
        ] {
            server.kubectl(&line)?;
        }
        // An account's requests are queued and limited, as an administrator's are not.
        let config = json!({
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": SERVER, "insecure-skip-tls-verify": true}}],
            "users": [{"name": "c", "user": {"token": server.kubectl("create token causeway-control")?.trim()}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        });
        std::fs::write(format!("{dir}/config"), config.to_string())?;

        for flag in ["--ca", "--manifests", "--node-tokens"] {
            let at = controller.args.iter().position(|arg| arg == flag).context(flag)?;
            controller.args.drain(at..at + 2);
        }
        let binary = std::mem::replace(&mut controller.binary, "env".into());
        let environment = ["--ignore-environment".into(), format!("KUBECONFIG={dir}/config").into()];
        controller.args.splice(..0, environment.into_iter().chain([binary.into()]));
        controller.start()?;
        controller.await_log("controller ready", 1).map(|()| server)
    }

    /// Puts these in place of the last group of that name.
    pub fn write(&mut self, group: &str, objects: Vec<String>) -> anyhow::Result<()> {
        let new: BTreeMap<_, _> =
            objects.into_iter().map(|json| Ok((key(&json)?, json))).collect::<anyhow::Result<_>>()?;
        let (old, encode) =
            (self.written.remove(group).unwrap_or_default(), |text| BASE64_STANDARD.encode(text));
        let gone = old.keys().filter(|key| !new.contains_key(*key));
        let puts = new.iter().filter(|(key, json)| old.get(*key) != Some(json));
        // One at a time, since a watch that resumes expects each to have a revision of its own.
        let mut steps = gone
            .map(|key| ("deleterange", json!({"key": encode(key)})))
            .chain(puts.map(|(key, json)| ("put", json!({"key": encode(key), "value": encode(json)}))));
        self.host.run(|| steps.try_for_each(|(verb, body)| tell_etcd(verb, &body.to_string())))?;
        self.written.insert(group.into(), new);
        Ok(())
    }

    /// Gives the node a proxy's pod, and returns a token that is bound to it.
    pub fn token(&mut self, node: &str) -> anyhow::Result<String> {
        let (name, uid) = (format!("proxy-{node}"), format!("{:032x}", fastrand::u128(..)));
        let spec = json!({"nodeName": node, "hostNetwork": true, "serviceAccountName": "causeway-proxy"});
        let metadata = json!({"name": name, "namespace": NAMESPACE, "uid": uid});
        self.write(
            &name,
            vec![json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).to_string()],
        )?;
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name});
        let request = json!({"spec": {"audiences": ["causeway.mesh"], "boundObjectRef": bound}});
        let path = format!("api/v1/namespaces/{NAMESPACE}/serviceaccounts/causeway-proxy/token");
        let answer = output(self.curl(&path).args(["--json", &request.to_string()]))?;
        Ok(serde_json::from_str::<Value>(&answer)?["status"]["token"].as_str().context("no token")?.into())
    }

    /// Until the API server ends.
    fn watch_slices(&self) -> anyhow::Result<()> {
        let mut curl = self.curl("apis/discovery.k8s.io/v1/endpointslices?watch=true");
        let (mut curl, announced) = (
            curl.arg("--no-buffer").stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
            self.announced.clone(),
        );
        let events = BufReader::new(curl.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
        std::thread::spawn(move || {
            for change in events.flat_map(|event| changes_in(&event)) {
                let mut announced = announced.lock().expect("nothing panics with the lock held");
                announced.entry(change).or_insert_with(Instant::now);
            }
            curl.wait()
        });
        Ok(())
    }

    fn curl(&self, path: &str) -> Command {
        let line = format!(
            "-sS --insecure --noproxy * --fail-with-body --oauth2-bearer {} {SERVER}/{path}",
            self.admin_token
        );
        let mut curl = self.host.command("curl");
        curl.args(line.split(' '));
        curl
    }

    fn kubectl(&self, line: &str) -> anyhow::Result<String> {
        let access = format!(
            "--kubeconfig /dev/null --server {SERVER} --insecure-skip-tls-verify --token {} --namespace {NAMESPACE} --cache-dir {}",
            self.admin_token,
            path("kubernetes/cache").display()
        );
        output(self.host.command("kubectl").args(access.split(' ')).args(line.split(' ')))
    }
}

fn tell_etcd(verb: &str, body: &str) -> anyhow::Result<()> {
    let mut etcd = TcpStream::connect(ETCD)?;
    etcd.write_all(
        format!("POST /v3/kv/{verb} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )?;
    let answer = io::read_to_string(etcd)?;
    ensure!(answer.starts_with("HTTP/1.0 200"), "etcd answered {answer}");
    Ok(())
}

fn key(json: &str) -> anyhow::Result<String> {
    let object: Value = serde_json::from_str(json)?;
    let folder = match object["kind"].as_str().context("no kind")? {
        "Node" => "minions".into(),
        "Service" => "services/specs".into(),
        kind => format!("{}s", kind.to_lowercase()),
    };
    let names = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    Ok(names.into_iter().flatten().fold(format!("/registry/{folder}"), |key, name| format!("{key}/{name}")))
}
