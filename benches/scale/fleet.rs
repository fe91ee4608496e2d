//! Simulated proxies. Each has a real session with the controller and reads all that it is sent, but keeps no model.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::ensure;
use causeway_ca::tls::{self, Expect};
use causeway_ca::{PendingKey, Roots};
use causeway_lab::path;
use causeway_model::Identity;
use causeway_wire::channel::Encoded;
use causeway_wire::control::{FromProxy, Hello, NODE_ALPN, Report, SignRequest};
use causeway_wire::dial::{Address, PATIENCE, Redial};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::world::Pod;

/// With a number, the UID of a pod whose news is timed.
pub const CHANGE: &str = "change-";
const CONTROLLER: &str = "10.10.1.100";
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A message that is longer is passed over.
const SEARCHED: u32 = 64 << 10;

#[derive(Default)]
pub struct Fleet {
    pub size: AtomicUsize,
    /// Sessions that have had their snapshot, and how many of those have ended.
    pub snapshots: AtomicUsize,
    pub ended: AtomicUsize,
    pub certificates: AtomicUsize,
    /// For each change, how many have heard of it and when the last did.
    pub heard: Mutex<HashMap<usize, (usize, Instant)>>,
    /// Has each ask for a certificate for every one of its pods.
    pub renew: watch::Sender<()>,
}

impl Fleet {
    pub fn in_step(&self) -> usize {
        self.snapshots.load(SeqCst) - self.ended.load(SeqCst)
    }

    /// Call it on a runtime.
    pub fn add(self: &Arc<Self>, hello: Hello, pods: Vec<Pod>) -> anyhow::Result<()> {
        let (csr, mut report, mut requests) = (PendingKey::generate()?.csr()?, Report::default(), Vec::new());
        for Pod { namespace, app, uid, .. } in pods {
            let request = SignRequest {
                identity: Identity::new(&namespace, &app)?,
                pod: uid.parse()?,
                csr: csr.clone(),
            };
            report.pods.insert(request.pod.clone(), Ok(()));
            requests.extend(framed(&FromProxy { sign: Some(request), ..FromProxy::default() })?);
        }
        let greeting =
            [framed(&hello)?, framed(&FromProxy { report: Some(report), ..FromProxy::default() })?].concat();
        let (fleet, roots) = (self.clone(), Roots::read(&path("pki/root.crt"))?);
        self.size.fetch_add(1, SeqCst);
        tokio::spawn(async move {
            let mut redial = Redial::default();
            loop {
                let mut in_step = false;
                let ended = fleet.session(&roots, &greeting, &requests, &mut in_step).await;
                fleet.ended.fetch_add(usize::from(in_step), SeqCst);
                redial.after(CONTROLLER, ended).await;
            }
        });
        Ok(())
    }

    async fn session(
        &self,
        roots: &Roots,
        greeting: &[u8],
        requests: &[u8],
        in_step: &mut bool,
    ) -> anyhow::Result<!> {
        let (socket, expect) =
            (CONTROLLER.parse::<Address>()?.connect().await?, Expect::new(roots, |_| true));
        let handshake = tls::connect(socket, "control.causeway".into(), NODE_ALPN, None, expect);
        let (input, output) = tokio::io::split(timeout(PATIENCE, handshake).await??.0);
        tokio::select! {
            ended = self.speak(output, greeting, requests) => ended,
            ended = self.listen(input, in_step) => ended,
        }
    }

    async fn speak(
        &self,
        mut output: impl AsyncWrite + Unpin,
        greeting: &[u8],
        requests: &[u8],
    ) -> anyhow::Result<!> {
        let (mut renew, mut next) = (self.renew.subscribe(), greeting);
        loop {
            output.write_all(next).await?;
            output.flush().await?;
            next = timeout(HEARTBEAT, renew.changed()).await.map_or(b"\0\0\0\x02{}", |_| requests);
        }
    }

    async fn listen(&self, input: impl AsyncRead + Unpin, in_step: &mut bool) -> anyhow::Result<!> {
        let mut input = BufReader::with_capacity(16 << 10, input);
        loop {
            let (length, mut bytes) = (input.read_u32().await?, Vec::new());
            let mut body = (&mut input).take(length.into());
            match length {
                SEARCHED.. => _ = tokio::io::copy_buf(&mut body, &mut tokio::io::sink()).await?,
                _ => _ = body.read_to_end(&mut bytes).await?,
            }
            ensure!(body.limit() == 0, "the controller hung up");
            // Even the smaller snapshot is that long.
            if length >= SEARCHED && !std::mem::replace(in_step, true) {
                self.snapshots.fetch_add(1, SeqCst);
            }
            let text = str::from_utf8(&bytes).unwrap_or_default();
            if text.starts_with(r#"{"signed""#) {
                self.certificates.fetch_add(usize::from(text.contains("BEGIN CERTIFICATE")), SeqCst);
                continue;
            }
            // The pod itself may come in an earlier message.
            let (_, slices) = text.split_once(r#""slices":"#).unwrap_or_default();
            for change in changes_in(slices) {
                let mut heard = self.heard.lock().expect("nothing panics with the lock held");
                let count = heard.get(&change).map_or(0, |(count, _)| *count);
                heard.insert(change, (count + 1, Instant::now()));
            }
        }
    }
}

/// The numbers of the timed pods that this JSON names.
pub fn changes_in(json: &str) -> BTreeSet<usize> {
    json.split(CHANGE).skip(1).filter_map(|rest| rest.split_once('"')?.0.parse().ok()).collect()
}

fn framed(message: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    Ok(Encoded::new(message)?.as_ref().to_vec())
}
