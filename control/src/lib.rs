//! The controller: it turns Kubernetes objects into the model, streams that to the cluster's proxies, signs
//! their certificates, and exchanges exported services with its peers.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::panic)]

mod admin;
mod authority;
mod compile;
mod config;
mod custom;
mod folder;
mod hub;
mod kubernetes;
mod ledger;
mod mcs;
mod objects;
mod peering;
mod policy;
mod proxies;
mod rollout;
mod routes;
mod server;
mod signing;
mod store;
mod tenants;
mod translate;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use causeway_ca::ClusterSecret;
use causeway_wire::dial::listen_on_all;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::admin::{Console, Preview};
use self::authority::Authority;
pub use self::authority::STATUS_FILE;
pub use self::compile::main as compile;
pub use self::config::{Config, PeerConfig, Ranges, Source};
pub use self::kubernetes::{ClusterTrust, Evacuations, Subject, Uninstall, uninstall};
use self::ledger::Ledger;
#[doc(hidden)]
pub use self::policy::calico_selector;
use self::store::Store;
pub use self::tenants::TenantTable;

struct Controller {
    config: Config,
    authority: watch::Sender<Arc<Authority>>,
    heard: watch::Sender<authority::Heard>,
    cluster: Cluster,
    store: Mutex<Store>,
    hub: Arc<hub::Hub>,
    ledger: Ledger,
    sessions: server::Sessions,
    switchboard: admin::Switchboard,
    herald: kubernetes::Herald,
    /// Fires when the store or a peer's news has changed, but not for each pod: its followers go over the whole mesh.
    changed: watch::Sender<()>,
}

/// What vouches for nodes.
enum Cluster {
    Folder { node_tokens: PathBuf },
    Kubernetes(kubernetes::Api),
}

pub async fn run(config: Config) -> anyhow::Result<()> {
    let (secret, ledger, cluster, own_namespace) = match &config.source {
        Source::Folder { ca, node_tokens, .. } => (
            ClusterSecret::read(ca).map_err(Into::into),
            Ledger::in_folder(ca),
            Cluster::Folder { node_tokens: node_tokens.clone() },
            None,
        ),
        Source::Kubernetes { namespace, ca_secret, remove_startup_taint } => {
            let api = kubernetes::Api::in_cluster(namespace.clone(), *remove_startup_taint).await?;
            (
                api.read_secret(ca_secret).await,
                api.ledger(),
                Cluster::Kubernetes(api),
                Some(namespace.clone()),
            )
        }
    };
    let authority = Authority::new(&config, secret)?;
    let mut store =
        Store::new(config.cluster.clone(), config.checked_peers()?, config.ranges.clone(), own_namespace);
    store.heeds_foreign_policies = !config.ignore_foreign_policies;
    (store.compiles, store.canary_time) = (true, config.canary_time);
    let hub = Arc::new(hub::Hub::new(config.cluster.clone()));
    tokio::spawn(hub.clone().make_snapshots());
    tokio::spawn(hub.clone().make_rounds());
    let controller = Arc::new(Controller {
        authority: watch::Sender::new(Arc::new(authority)),
        heard: watch::Sender::default(),
        config,
        cluster,
        store: Mutex::new(store),
        hub,
        ledger,
        sessions: Default::default(),
        switchboard: Default::default(),
        herald: Default::default(),
        changed: watch::Sender::new(()),
    });
    tokio::spawn(authority::warn_of_expiry(controller.clone()));
    follow_ledger(&controller).await;
    if let Source::Folder { manifests, ca, .. } = &controller.config.source {
        follow_folder(controller.clone(), folder::Folder::open(manifests)?);
        let (controller, ca) = (controller.clone(), ca.clone());
        tokio::spawn(async move { authority::follow_folder(controller, &ca).await });
    }
    if let (Cluster::Kubernetes(api), Source::Kubernetes { ca_secret, .. }) =
        (&controller.cluster, &controller.config.source)
    {
        tokio::spawn(api.clone().follow_secret(controller.clone(), ca_secret.clone()));
        api.follow(&controller).await;
    }

    let mut changed = controller.changed.subscribe();
    controller.store().start_if_compiled();
    tokio::spawn(compile::keep(controller.clone()));
    while !controller.store().start_if_compiled() {
        changed.changed().await?;
    }
    controller.publish();
    tokio::spawn(ledger::keep(controller.clone()));
    if let Cluster::Kubernetes(api) = &controller.cluster {
        api.report(&controller);
    }

    for peer in &controller.config.peers {
        controller.switchboard.note_peer(&peer.peer.name, Some("it has not answered yet".into()));
    }
    admin::start(&controller).await;

    // The port is the readiness probe, so it opens only now that the model is whole. No peer is waited for.
    let listen = controller.config.listen;
    let listener = if listen.ip().is_unspecified() {
        listen_on_all(listen.port())
    } else {
        TcpListener::bind(listen).await
    }
    .with_context(|| format!("cannot listen on {listen}"))?;
    tracing::info!(cluster = %controller.config.cluster, %listen, "controller ready");
    for peer in &controller.config.peers {
        tokio::spawn(peering::import(controller.clone(), peer.clone()));
    }
    server::serve(controller, listener).await;
    Ok(())
}

/// Returns once it has been read.
async fn follow_ledger(controller: &Arc<Controller>) {
    let (controller, mut changed) = (controller.clone(), controller.changed.subscribe());
    tokio::spawn(controller.ledger.clone().follow(move |news| {
        controller.store().read_ledger(news);
        controller.publish();
    }));
    let _ = changed.changed().await;
}

fn follow_folder(controller: Arc<Controller>, mut folder: folder::Folder) {
    let publish = move |folder: &mut folder::Folder| {
        folder.merge_into(&mut controller.store());
        controller.publish_objects();
    };
    publish(&mut folder);
    std::thread::spawn(move || {
        loop {
            folder.wait_for_change();
            publish(&mut folder);
        }
    });
}

impl Controller {
    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Passes on what has changed in the store.
    fn publish(&self) {
        self.store().is_stirred = true;
        self.publish_objects();
    }

    /// The same, where the store can tell whether the followers of `changed` need to know.
    fn publish_objects(&self) {
        let mut store = self.store();
        if store.has_started {
            let delta = store.delta();
            self.hub.publish_local(delta, store.trials());
        }
        if std::mem::take(&mut store.is_stirred) {
            self.changed.send_replace(());
        }
    }
}
