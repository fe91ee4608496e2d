//! The Kubernetes API: as the source of a cluster's objects, and where the mesh reports back.

mod evacuate;
mod events;
mod imports;
mod reports;
mod status;
mod trust;
mod uninstall;
mod watch;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use causeway_model::{Namespace, NodeName};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use kube::config::KubeConfigOptions;
use kube::core::GroupVersionKind;
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore, oneshot};

pub use self::evacuate::{Evacuations, Subject};
pub use self::events::Herald;
pub use self::status::reflect;
pub use self::trust::ClusterTrust;
pub use self::uninstall::{Uninstall, uninstall};
use crate::Controller;
use crate::ledger::Ledger;
use crate::objects::Kind;

/// The names that the chart gives.
const PROXY: &str = "causeway-proxy";
const GATEWAY: &str = "causeway-gateway";
const ROOTS: &str = "causeway-roots";
const TRUST: &str = "causeway-trust";
const TOKEN_AUDIENCE: &str = "causeway.mesh";
const FIELD_MANAGER: &str = "causeway";
/// Lets this replica's own writes come back, and bounds the work while pods churn.
const PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    namespace: Namespace,
    remove_startup_taint: bool,
}

impl Api {
    pub async fn in_cluster(namespace: Namespace, remove_startup_taint: bool) -> anyhow::Result<Self> {
        let client = kube::Client::try_default()
            .await
            .context("cannot reach Kubernetes; to run without it, give --manifests")?;
        Ok(Self { client, namespace, remove_startup_taint })
    }

    /// For reading only.
    pub fn of(client: kube::Client, namespace: Namespace) -> Self {
        Self { client, namespace, remove_startup_taint: false }
    }

    /// Returns once the store has every object, and keeps it current from then on.
    pub async fn follow(&self, controller: &Arc<Controller>) {
        tokio::spawn(self.clone().publish_roots(controller.clone()));
        let stored = Arc::new(Notify::new());
        let mut definitions = watch::definitions(self).await;
        let wanted = Kind::ALL
            .into_iter()
            .filter(|(kind, ..)| !kind.is_foreign() || !controller.config.ignore_foreign_policies);
        let listings = wanted.map(|(kind, ..)| {
            let (listed, listing) = oneshot::channel();
            let follower = watch::Follower::new(controller.clone(), kind, stored.clone(), listed);
            tokio::spawn(follower.run(self.clone(), definitions.clone()));
            listing
        });
        futures_util::future::join_all(listings).await;
        let publish = |controller: &Controller, definitions: &watch::Definitions| {
            controller.store().set_on_cilium(definitions.borrow().contains("ciliumendpoints.cilium.io"));
            controller.publish_objects();
        };
        publish(controller, &definitions);
        let controller = controller.clone();
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = stored.notified() => {}
                    Ok(()) = definitions.changed() => {}
                }
                publish(&controller, &definitions);
            }
        });
    }

    /// Starts writing what the mesh makes of the cluster's objects.
    pub fn report(&self, controller: &Arc<Controller>) {
        tokio::spawn(imports::reconcile(controller.clone(), self.clone()));
        tokio::spawn(self.clone().publish_trust_status(controller.clone()));
        tokio::spawn(reports::publish(controller.clone(), self.clone()));
    }

    pub fn ledger(&self) -> Ledger {
        Ledger::in_kubernetes(self.client.clone(), &self.namespace)
    }

    /// Accepts only a token that Kubernetes bound to a proxy's pod on that node, or without a node, a gateway's.
    pub async fn review(&self, node: Option<&NodeName>, token: &str) -> anyhow::Result<()> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}});
        // Each takes a connection to the API server, and every node may come back at once.
        static TURNS: Semaphore = Semaphore::const_new(32);
        let _turn = TURNS.acquire().await?;
        let reviews = self.resource("authentication.k8s.io/v1", "TokenReview", None);
        let answer = reviews
            .create(&PostParams::default(), &serde_json::from_value(review)?)
            .await
            .context("TokenReview")?;
        let (status, user) = (&answer.data["status"], &answer.data["status"]["user"]);
        ensure!(
            status["authenticated"] == true && status["audiences"] == json!([TOKEN_AUDIENCE]),
            "Kubernetes refused its token: {}",
            status["error"]
        );
        ensure!(
            user["username"]
                == format!("system:serviceaccount:{}:{}", self.namespace, node.map_or(GATEWAY, |_| PROXY)),
            "its token is that of {}",
            user["username"]
        );
        let bound = &user["extra"]["authentication.kubernetes.io/node-name"];
        ensure!(node.is_none_or(|node| *bound == json!([node])), "its token is bound to node {bound}");
        Ok(())
    }

    fn of_kind(&self, kind: Kind, namespace: Option<&str>) -> kube::Api<DynamicObject> {
        let (api_version, kind) = kind.type_names();
        self.resource(api_version, kind, namespace)
    }

    fn resource(&self, api_version: &str, kind: &str, namespace: Option<&str>) -> kube::Api<DynamicObject> {
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            Some(namespace) => kube::Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => kube::Api::all_with(self.client.clone(), &resource),
        }
    }
}

/// As kubectl would choose.
pub(crate) async fn client(context: Option<&str>) -> anyhow::Result<kube::Client> {
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..Default::default() };
    let config = if context.is_some() {
        kube::Config::from_kubeconfig(&options).await?
    } else {
        kube::Config::infer().await?
    };
    Ok(config.try_into()?)
}

async fn apply(api: &kube::Api<DynamicObject>, name: &str, object: &Value) -> kube::Result<()> {
    api.patch(name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object)).await.map(drop)
}

/// An object that has gone needs nothing more done to it.
fn unless_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other.map(drop),
    }
}

fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
