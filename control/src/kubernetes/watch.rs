//! Following one kind of object into the store.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use tokio::sync::{Notify, oneshot};

use crate::Controller;
use crate::objects::{Key, Kind, Object};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// `listed` fires once the store has every object of the kind, and `stored` after each change.
pub async fn follow(
    controller: Arc<Controller>,
    api: kube::Api<DynamicObject>,
    kind: Kind,
    stored: Arc<Notify>,
    listed: oneshot::Sender<()>,
) {
    let mut events = pin!(watcher::watcher(api, watcher::Config::default()));
    let (mut listed, mut known, mut listing) = (Some(listed), BTreeSet::new(), Vec::new());
    // kube's own back-off starts afresh at every attempt to list.
    let mut pause = FIRST_PAUSE;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                listing.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                listing.extend(parse(kind, &object));
                continue;
            }
            Ok(Event::InitDone) => {
                let (mut store, current) = (controller.store(), listing.iter().map(Object::key).collect());
                known.difference(&current).for_each(|key| store.remove(key));
                std::mem::take(&mut listing).into_iter().for_each(|object| store.put(object));
                known = current;
                drop(listed.take());
            }
            Ok(Event::Apply(object)) => parse(kind, &object).into_iter().for_each(|object| {
                known.insert(object.key());
                controller.store().put(object);
            }),
            Ok(Event::Delete(object)) => key(kind, &object).into_iter().for_each(|key| {
                known.remove(&key);
                controller.store().remove(&key);
            }),
            Err(error) => {
                // Not every cluster has the later kinds. They are taken up if they appear.
                let absent = matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404);
                if !absent || kind <= Kind::EndpointSlice {
                    tracing::warn!("cannot watch {kind:?}: {error}; retrying");
                } else if listed.take().is_some() {
                    tracing::info!("this cluster has no {kind:?} resource");
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
                continue;
            }
        }
        pause = FIRST_PAUSE;
        stored.notify_one();
    }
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
