//! What routes and the mesh's own resources have in common. Each is stored as it was written and checked when it is
//! translated, so that a bad one is reported and fails closed instead of going missing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use causeway_model::http::rules::Rule;
use causeway_model::{Name, Namespace, Place, PodUid};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::compile;
use crate::mcs::api::Condition;
use crate::objects::{Key, Kind, Metadata};
use crate::routes::CONTROLLER;

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Object {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    status: Status,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// A route has these instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(skip)]
    pub parents: Vec<ParentStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ParentStatus {
    parent_ref: Value,
    controller_name: String,
    pub conditions: Vec<Condition>,
}

/// What a namespace's owner should be told.
#[derive(Debug, Clone, Default)]
pub struct Notes {
    pub warnings: Vec<String>,
    /// Those that the objects do not show yet. A condition with no time changes now.
    pub statuses: Vec<(Key, Status)>,
    /// The namespaces whose Services these depend on.
    pub consulted: BTreeSet<Namespace>,
    pub events: Vec<Event>,
    /// The condition `RolledOut` of each route and TrafficPolicy for which it does not hold.
    pub rollout: BTreeMap<Key, Finding>,
    /// While these are held, their patterns are not compiled again.
    pub compiled: Vec<Rule>,
}

#[derive(Debug, Clone, PartialEq, Hash)]
pub struct Event {
    /// Its subject's API version and kind.
    pub type_names: (&'static str, &'static str),
    pub namespace: Namespace,
    pub name: String,
    pub uid: Option<PodUid>,
    pub reason: &'static str,
    pub message: String,
}

pub type Objects = BTreeMap<(Kind, Name), Object>;

impl Event {
    pub fn about(subject: &Key, uid: Option<PodUid>, reason: &'static str, message: String) -> Self {
        Self {
            type_names: subject.kind.type_names(),
            namespace: subject.namespace.clone(),
            name: subject.name.to_string(),
            uid,
            reason,
            message,
        }
    }
}

impl Notes {
    fn rolled_out(&self, key: &Key) -> Option<Finding> {
        let is_staged = key.kind.is_route() || key.kind == Kind::TrafficPolicy;
        is_staged.then(|| self.rollout.get(key).cloned().unwrap_or(finding("RolledOut", None)))
    }
}

pub fn of_kind(objects: &Objects, kind: Kind) -> impl Iterator<Item = &Object> {
    objects.iter().filter(move |(key, _)| key.0 == kind).map(|(_, object)| object)
}

/// A condition's reason and message.
pub type Problem = (&'static str, String);

/// A condition's type, whether it holds, its reason and its message.
pub type Finding = (&'static str, bool, &'static str, String);

pub fn finding(kind: &'static str, problem: Option<(&'static str, String)>) -> Finding {
    problem.map_or((kind, true, kind, String::new()), |(reason, message)| (kind, false, reason, message))
}

/// Such as 500ms, 10s or 1h30m.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("pattern" = "^([0-9]+(ms|s|m|h))+$"))]
pub struct Span(Duration);

impl TryFrom<String> for Span {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        let time =
            humantime::parse_duration(&text).ok().filter(|time| *time <= Duration::from_secs(24 * 3600));
        time.map(Self).ok_or_else(|| format!("{text:?} is not a duration of up to 24h, such as 500ms or 10s"))
    }
}

impl From<Span> for String {
    fn from(Span(time): Span) -> Self {
        if time.subsec_millis() == 0 {
            format!("{}s", time.as_secs())
        } else {
            format!("{}ms", time.as_millis())
        }
    }
}

impl From<Duration> for Span {
    fn from(time: Duration) -> Self {
        Self(time)
    }
}

impl From<Span> for Duration {
    fn from(Span(time): Span) -> Self {
        time
    }
}

/// A region's name is the value of a label.
pub fn place(name: &str) -> Result<Place, String> {
    let valid = (1..=63).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    valid.then(|| name.into()).ok_or_else(|| format!("{name:?} is not a region's name"))
}

impl Object {
    pub fn is_reported(&self) -> bool {
        self.status
            .conditions
            .iter()
            .any(|condition| condition.observed_generation == self.metadata.generation)
    }

    /// The error names the field.
    pub fn spec<T: DeserializeOwned>(&self) -> Result<T, String> {
        serde_path_to_error::deserialize(&self.spec).map_err(|error| match error.path().iter().len() {
            0 => format!("spec: {}", error.inner()),
            _ => format!("spec.{error}"),
        })
    }

    /// Reports `Accepted`, and any other findings.
    pub fn report(
        &self,
        kind: Kind,
        problem: Option<(&'static str, String)>,
        others: Vec<Finding>,
        notes: &mut Notes,
    ) {
        let name = &self.metadata.name;
        let warning = |(reason, message): &(&str, String)| {
            format!(
                "{kind:?} {name} is {}: {message}",
                if *reason == compile::FAILED { "not taken up".into() } else { reason.to_lowercase() }
            )
        };
        notes.warnings.extend(problem.as_ref().map(warning));
        let findings = std::iter::once(finding("Accepted", problem))
            .chain(others)
            .chain(notes.rolled_out(&self.key(kind)));
        let status =
            Status { conditions: self.conditions(findings, &self.status.conditions), parents: Vec::new() };
        if status != self.status {
            notes.statuses.push((self.key(kind), status));
        }
    }

    /// Other controllers' entries are left out of the status that is noted.
    pub fn report_to_parents<'a>(
        &self,
        kind: Kind,
        findings: impl Iterator<Item = (&'a Value, Vec<Finding>)>,
        notes: &mut Notes,
    ) {
        let shown = self.status.parents.iter().filter(|parent| parent.controller_name == CONTROLLER);
        let parent = |(reference, findings): (&Value, Vec<Finding>)| {
            let earlier = shown.clone().find(|parent| parent.parent_ref == *reference);
            let conditions = self.conditions(
                findings.into_iter().chain(notes.rolled_out(&self.key(kind))),
                earlier.map_or(&[], |parent| &parent.conditions),
            );
            ParentStatus { parent_ref: reference.clone(), controller_name: CONTROLLER.into(), conditions }
        };
        let parents: Vec<_> = findings.map(parent).collect();
        if !shown.eq(&parents) {
            notes.statuses.push((self.key(kind), Status { conditions: Vec::new(), parents }));
        }
    }

    fn conditions(
        &self,
        findings: impl IntoIterator<Item = Finding>,
        earlier: &[Condition],
    ) -> Vec<Condition> {
        let condition = |(kind, holds, reason, message): Finding| {
            let condition = Condition::new(kind, holds, (reason, &message), earlier, "");
            let last_transition_time = condition.last_transition_time.filter(|time| !time.is_empty());
            Condition { observed_generation: self.metadata.generation, last_transition_time, ..condition }
        };
        findings.into_iter().map(condition).collect()
    }

    pub fn key(&self, kind: Kind) -> Key {
        Key { kind, namespace: self.metadata.namespace.clone(), name: self.metadata.name.clone() }
    }
}

/// A list whose last entry has been commented out is null, which must not be read as no limit at all.
pub fn keep_emptied_fields(object: &mut Value) {
    let keep = |field: Option<&mut Value>, empty: Value| {
        field.filter(|field| field.is_null()).map(|field| *field = empty)
    };
    keep(object.pointer_mut("/spec/allow"), json!([]));
    keep(object.pointer_mut("/spec/failover/regions"), json!([]));
    keep(object.pointer_mut("/spec/healthCheck/tcp"), json!({}));
    keep(object.pointer_mut("/spec/healthCheck/grpc"), json!({}));
    for rule in object.pointer_mut("/spec/allow").and_then(Value::as_array_mut).into_iter().flatten() {
        keep(rule.get_mut("ports"), json!([]));
    }
}

/// Checks each item of a list. Errors start with the path of their field.
pub fn each<T, U>(
    field: &str,
    items: Vec<T>,
    check: impl Fn(T) -> Result<U, String>,
) -> Result<Vec<U>, String> {
    let checked = |(index, item)| check(item).map_err(|problem| format!("{field}[{index}].{problem}"));
    items.into_iter().enumerate().map(checked).collect()
}

#[cfg(test)]
mod tests;
