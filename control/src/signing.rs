//! Signing one node's certificates. Nodes take turns, and leave a core for the model's changes however many are waiting.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use anyhow::ensure;
use causeway_model::NodeName;
use causeway_wire::control::{SignRequest, SignResponse};
use causeway_wire::throttle::Throttle;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, JoinSet};

use crate::Controller;
use crate::authority::Authority;

/// Further requests wait unread.
const MOST_WAITING: usize = 4;

static TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, NonZeroUsize::get).max(2) - 1)
});

pub struct Orders {
    controller: Arc<Controller>,
    node: NodeName,
    waiting: JoinSet<Draft>,
    log: Throttle,
}

pub struct Draft {
    request: SignRequest,
    authority: Arc<Authority>,
    chain: anyhow::Result<String>,
}

impl Orders {
    pub fn new(controller: &Arc<Controller>, node: &NodeName) -> Self {
        Self {
            controller: controller.clone(),
            node: node.clone(),
            waiting: JoinSet::new(),
            log: Throttle::default(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.waiting.len() < MOST_WAITING
    }

    pub fn place(&mut self, request: SignRequest) {
        let (controller, node) = (self.controller.clone(), self.node.clone());
        self.waiting.spawn(async move {
            let (_turn, authority) = (TURNS.acquire().await, controller.authority());
            Draft { chain: sign(&controller, &authority, &node, &request), request, authority }
        });
    }

    pub async fn next(&mut self) -> Option<Result<Draft, JoinError>> {
        self.waiting.join_next().await
    }

    /// The node has been told of `current`, and would keep a certificate from an earlier one until its half life.
    pub fn finish(
        &self,
        Draft { request, authority, mut chain }: Draft,
        current: &Arc<Authority>,
    ) -> SignResponse {
        if !Arc::ptr_eq(&authority, current) {
            chain = sign(&self.controller, current, &self.node, &request);
        }
        let chain = chain.map_err(|error| format!("{error:#}"));
        if let Err(reason) = &chain {
            self.log.warn(format_args!("refused to sign: {reason}"));
        }
        SignResponse { identity: request.identity, chain }
    }
}

/// A node gets certificates only for the pods that are scheduled on it.
fn sign(
    controller: &Controller,
    Authority { ca, .. }: &Authority,
    node: &NodeName,
    request: &SignRequest,
) -> anyhow::Result<String> {
    let SignRequest { identity, pod, csr } = request;
    let entitled = controller.hub.workload(pod).is_some_and(|found| {
        let scheduled = controller
            .store()
            .pod(&identity.namespace, &found.name)
            .is_some_and(|pod| pod.metadata.annotations.mirror.is_none());
        scheduled && found.pod.node.name == *node && found.pod.identity == *identity
    });
    ensure!(entitled, "node {node} has no pod {pod} with identity {identity}");
    let id = ca.trust_domain().workload(identity.namespace.as_str(), identity.account.as_str())?;
    Ok(ca.sign(csr, &id, Some(node.as_str()), SystemTime::now(), controller.config.certificate_lifetime)?)
}
