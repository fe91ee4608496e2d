//! Telling a namespace's owner what the mesh made of their objects. Every replica does, and their writes agree.

use std::collections::BTreeSet;
use std::sync::Arc;

use causeway_model::spread;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Api, PAUSE, RETRY, events, timestamp, unless_gone};
use crate::Controller;
use crate::custom::{Notes, Status};
use crate::objects::Key;
use crate::policy::evacuation;
use crate::routes::CONTROLLER;

/// So that a table of many does not hold up the rest.
const TENANTS_AT_ONCE: usize = 100;

pub async fn publish(controller: Arc<Controller>, api: Api) {
    let (mut changed, mut announced) = (controller.changed.subscribe(), BTreeSet::new());
    loop {
        let (mut statuses, events, evacuations) = {
            let store = controller.store();
            let tenants = store
                .tenants
                .statuses()
                .take(TENANTS_AT_ONCE)
                .map(|(key, status)| (key.clone(), status.clone()));
            (
                store.statuses().cloned().chain(tenants).collect::<Vec<_>>(),
                store.events().cloned().collect::<Vec<_>>(),
                store.evacuations().cloned().collect::<Vec<_>>(),
            )
        };
        let mut notes = Notes::default();
        evacuations
            .iter()
            .for_each(|object| evacuation::report(object, || controller.hub.mesh(), &mut notes));
        statuses.extend(notes.statuses);
        let mut failures = Vec::new();
        for (key, status) in statuses {
            failures.extend(
                set_status(&api, &key, status)
                    .await
                    .err()
                    .map(|error| format!("the status of {key}: {error}")),
            );
        }
        let earlier = std::mem::take(&mut announced);
        for event in events {
            let id = spread(&event);
            match if earlier.contains(&id) { Ok(()) } else { events::create(&api, id, &event).await } {
                Ok(()) => announced.extend([id]),
                Err(error) => {
                    failures.push(format!("an Event for {}/{}: {error}", event.namespace, event.name))
                }
            }
        }
        failures.iter().take(3).for_each(|failure| tracing::warn!("cannot write {failure}"));
        tokio::time::sleep(if failures.is_empty() { PAUSE } else { RETRY }).await;
        if failures.is_empty() {
            // A tenant's status is worked out after the change that caused it.
            let _ = tokio::time::timeout(RETRY, changed.changed()).await;
        }
    }
}

async fn set_status(api: &Api, key: &Key, mut status: Status) -> kube::Result<()> {
    for condition in
        status.parents.iter_mut().flat_map(|parent| &mut parent.conditions).chain(&mut status.conditions)
    {
        condition.last_transition_time.get_or_insert_with(timestamp);
    }
    let (objects, name) = (
        api.of_kind(key.kind, key.kind.is_namespaced().then_some(key.namespace.as_str())),
        key.name.as_str(),
    );
    let mut patch = json!({"status": status});
    // The list is shared with other controllers. The version makes this fail, rather than undo a change of theirs.
    if key.kind.is_route() {
        let Some(route) = objects.get_opt(name).await? else { return Ok(()) };
        let others = route.data["status"]["parents"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|parent| parent["controllerName"] != CONTROLLER);
        let parents: Vec<_> =
            others.cloned().chain(status.parents.iter().map(|parent| json!(parent))).collect();
        patch = json!({"metadata": {"resourceVersion": route.metadata.resource_version}, "status": {"parents": parents}});
    }
    match objects.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await {
        // The change that came first brings another round.
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        written => unless_gone(written),
    }
}
