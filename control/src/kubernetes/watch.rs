//! Following one kind of object into the store.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject};
use kube::core::{GroupVersionKind, PartialObjectMeta};
use kube::runtime::watcher::{self, Event};
use tokio::sync::{Notify, oneshot, watch};

use super::{Api, RETRY};
use crate::Controller;
use crate::objects::{Key, Kind, Object};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The names of the cluster's CustomResourceDefinitions.
pub type Definitions = watch::Receiver<BTreeSet<String>>;

/// Returns once they have been listed.
pub async fn definitions(api: &Api) -> Definitions {
    let definitions = kube::Api::<PartialObjectMeta<CustomResourceDefinition>>::all(api.client.clone());
    let (names, mut current) = watch::channel(BTreeSet::new());
    tokio::spawn(async move {
        let (mut events, mut listing) =
            (pin!(watcher::watcher(definitions, watcher::Config::default())), BTreeSet::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => listing.extend(object.metadata.name),
                Ok(Event::InitDone) => drop(names.send_replace(std::mem::take(&mut listing))),
                Ok(Event::Apply(object)) => names.send_modify(|names| names.extend(object.metadata.name)),
                Ok(Event::Delete(object)) => names
                    .send_modify(|names| names.retain(|name| Some(name) != object.metadata.name.as_ref())),
                Err(error) => {
                    tracing::warn!("cannot watch CustomResourceDefinitions: {error}; retrying");
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    });
    let _ = current.changed().await;
    current
}

pub struct Follower {
    controller: Arc<Controller>,
    kind: Kind,
    /// Fires after each change.
    stored: Arc<Notify>,
    /// Fires once the store has every object of the kind.
    listed: Option<oneshot::Sender<()>>,
    known: BTreeSet<Key>,
    /// kube's own back-off starts afresh at every attempt to list.
    pause: Duration,
}

impl Follower {
    pub fn new(
        controller: Arc<Controller>,
        kind: Kind,
        stored: Arc<Notify>,
        listed: oneshot::Sender<()>,
    ) -> Self {
        Self { controller, kind, stored, listed: Some(listed), known: BTreeSet::new(), pause: FIRST_PAUSE }
    }

    /// A kind that comes from a definition is taken up the moment that appears.
    pub async fn run(mut self, api: Api, mut definitions: Definitions) {
        let (kind, group) = (self.kind, self.kind.group());
        let definition = format!(
            "{}.{group}",
            ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind.type_names().1)).plural
        );
        let built_in = kind <= Kind::EndpointSlice || kind == Kind::ServiceCidr;
        let exists = |names: &BTreeSet<String>| built_in || names.contains(&definition);
        loop {
            if !exists(&definitions.borrow()) {
                self.replace(Vec::new());
            }
            let _ = definitions.wait_for(exists).await;
            let removed = async { definitions.wait_for(|names| !exists(names)).await.is_ok() };
            tokio::select! {
                () = self.follow(&api) => {}
                true = removed => continue,
            }
            // It is not served: this cluster lacks that version, or its definition is brand new.
            if kind > Kind::EndpointSlice && self.listed.take().is_some() {
                tracing::info!("this cluster has no {kind:?} resource");
            }
            self.rest().await;
        }
    }

    /// Returns if the kind is not served.
    async fn follow(&mut self, api: &Api) {
        let objects = loop {
            match locate(api, self.kind).await {
                Ok(Some(objects)) => break objects,
                Ok(None) => return,
                Err(error) => self.retry(error).await,
            }
        };
        let (mut events, mut listing) =
            (pin!(watcher::watcher(objects, watcher::Config::default())), Vec::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => listing.extend(parse(self.kind, &object)),
                Ok(Event::InitDone) => self.replace(std::mem::take(&mut listing)),
                Ok(Event::Apply(object)) => parse(self.kind, &object).into_iter().for_each(|object| {
                    self.known.insert(object.key());
                    self.controller.store().put(object);
                    self.changed();
                }),
                Ok(Event::Delete(object)) => key(self.kind, &object).into_iter().for_each(|key| {
                    self.known.remove(&key);
                    self.controller.store().remove(&key);
                    self.changed();
                }),
                Err(
                    watcher::Error::InitialListFailed(kube::Error::Api(status))
                    | watcher::Error::WatchStartFailed(kube::Error::Api(status)),
                ) if status.code == 404 && self.kind > Kind::EndpointSlice => return,
                Err(error) => self.retry(error).await,
            }
        }
    }

    fn replace(&mut self, objects: Vec<Object>) {
        let (mut store, current) = (self.controller.store(), objects.iter().map(Object::key).collect());
        self.known.difference(&current).for_each(|key| store.remove(key));
        objects.into_iter().for_each(|object| store.put(object));
        // What could not be written while the kind was not served now can.
        store.is_stirred = true;
        drop(store);
        (self.known, self.listed) = (current, None);
        self.changed();
    }

    fn changed(&mut self) {
        self.pause = FIRST_PAUSE;
        self.stored.notify_one();
    }

    async fn retry(&mut self, error: impl std::fmt::Display) {
        tracing::warn!("cannot watch {:?}: {error}; retrying", self.kind);
        self.rest().await;
    }

    async fn rest(&mut self) {
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }
}

impl Api {
    /// A kind that the cluster lacks has no objects.
    pub async fn list(&self, kind: Kind) -> anyhow::Result<Vec<Object>> {
        let Some(objects) = locate(self, kind).await? else { return Ok(Vec::new()) };
        match objects.list(&Default::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            listed => Ok(listed?.iter().filter_map(|object| parse(kind, object)).collect()),
        }
    }
}

async fn locate(api: &Api, kind: Kind) -> kube::Result<Option<kube::Api<DynamicObject>>> {
    if !kind.is_foreign() {
        return Ok(Some(api.of_kind(kind, None)));
    }
    let served = match kube::discovery::group(&api.client, kind.group()).await {
        Err(kube::Error::Discovery(_)) => return Ok(None),
        group => group?.resources_by_stability(),
    };
    let found = served.into_iter().find(|(resource, _)| resource.kind == kind.type_names().1);
    Ok(found.map(|(resource, _)| kube::Api::all_with(api.client.clone(), &resource)))
}

/// One bad object must not cost the rest.
fn parse(kind: Kind, object: &DynamicObject) -> Option<Object> {
    let name = || {
        format!(
            "{kind:?} {}/{}",
            object.metadata.namespace.as_deref().unwrap_or(""),
            object.metadata.name.as_deref().unwrap_or("")
        )
    };
    kind.parse(serde_json::to_value(object).ok()?)
        .inspect_err(|error| tracing::error!("cannot use {}: {error}", name()))
        .ok()
}

fn key(kind: Kind, object: &DynamicObject) -> Option<Key> {
    let name = object.metadata.name.as_deref()?;
    let namespace = if kind == Kind::Namespace { Some(name) } else { object.metadata.namespace.as_deref() };
    Some(Key {
        kind,
        namespace: namespace.map_or(Ok(Default::default()), str::parse).ok()?,
        name: name.parse().ok()?,
    })
}
