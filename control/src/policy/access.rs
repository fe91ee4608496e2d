//! AccessPolicy objects, as the model. An invalid one allows nothing, and goes on guarding its pods.

#![expect(clippy::duplicated_attributes, reason = "each printed column repeats its type")]

use std::num::NonZeroU16;
use std::str::FromStr;

use causeway_model::{self as model, Allow, CallerMatch, InvalidName, Labels, Name, Selector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::selector::LabelSelector;
use crate::custom::{self, Notes, Status, each};
use crate::objects::Kind;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "causeway.mesh", version = "v1alpha1", kind = "AccessPolicy", namespaced, status = "Status")]
#[kube(doc = "Says which identities may call the selected pods, and which remote Services those may call.")]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Accepted")].status"#
))]
#[kube(printcolumn(
    name = "State",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Enforced")].reason"#
))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    /// The pods of this namespace that it applies to. {} is all of them.
    pod_selector: LabelSelector,
    /// Audit changes nothing, and reports what Enforce would deny.
    #[serde(default)]
    mode: Mode,
    /// With this list, even an empty one, the pods take only what some policy allows, and no plaintext.
    allow: Option<Vec<Rule>>,
    /// Services whose endpoints in other clusters the pods may reach, though NetworkPolicy isolates them.
    egress: Option<Vec<Egress>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Mode {
    #[default]
    Enforce,
    Audit,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[schemars(length(min = 1))]
    from: Vec<Caller>,
    /// The pod's own ports, not the Service's. By default, all.
    #[schemars(length(min = 1))]
    ports: Option<Vec<NonZeroU16>>,
}

/// Each is a name, or "*" for any.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Caller {
    #[schemars(pattern(r"^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$"))]
    cluster: String,
    #[schemars(pattern(r"^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$"))]
    namespace: String,
    #[schemars(pattern(r"^(\*|[a-z0-9]([-.a-z0-9]*[a-z0-9])?)$"))]
    service_account: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Egress {
    /// NAMESPACE/NAME.
    #[schemars(pattern(r"^[-a-z0-9]+/[-a-z0-9]+$"))]
    service: String,
}

pub fn translate(object: &custom::Object) -> model::AccessPolicy {
    checked(object).unwrap_or_else(|_| {
        let spec = &object.spec;
        let selector =
            LabelSelector::deserialize(&spec["podSelector"]).ok().filter(|selector| selector.check().is_ok());
        // Any other field could be a misspelt `allow`.
        let only_egress = spec.get("egress").is_some()
            && spec
                .as_object()
                .into_iter()
                .flatten()
                .all(|(field, _)| ["podSelector", "mode", "egress"].contains(&field.as_str()));
        model::AccessPolicy {
            name: object.metadata.name.clone(),
            selects: selector.map(Selector::from).unwrap_or_default(),
            enforced: spec["mode"] != "Audit",
            allow: (!only_egress).then(Vec::new),
            egress: Vec::new(),
        }
    })
}

/// `unguarded` are the namespace's pods that are not captured.
pub fn report(
    object: &custom::Object,
    policy: &model::AccessPolicy,
    unguarded: &[(&Name, &Labels)],
    notes: &mut Notes,
) {
    let outside = unguarded.iter().find(|(_, labels)| policy.selects.selects(labels));
    let (holds, reason, message) = match outside {
        Some((pod, _)) => (
            false,
            "NotEnrolled",
            format!("it selects pod {pod}, which is not captured, so nothing guards it"),
        ),
        None if policy.enforced => (true, "Enforced", String::new()),
        None => (false, "Audit", String::new()),
    };
    notes.warnings.extend(outside.map(|_| format!("AccessPolicy {}: {message}", policy.name)));
    let problem = checked(object).err().map(|problem| ("Invalid", format!("{problem}; it allows nothing")));
    object.report(Kind::AccessPolicy, problem, vec![("Enforced", holds, reason, message)], notes);
}

fn checked(object: &custom::Object) -> Result<model::AccessPolicy, String> {
    let Spec { pod_selector, mode, allow, egress } = object.spec()?;
    pod_selector.check().map_err(|problem| format!("spec.podSelector.{problem}"))?;
    if allow.is_none() && egress.is_none() {
        return Err("spec: it needs `allow` or `egress`".into());
    }
    let service = |Egress { service }| {
        service.parse().map_err(|_| format!("service: {service:?} is not NAMESPACE/NAME"))
    };
    Ok(model::AccessPolicy {
        name: object.metadata.name.clone(),
        selects: pod_selector.into(),
        enforced: mode == Mode::Enforce,
        allow: allow.map(|rules| each("spec.allow", rules, rule)).transpose()?,
        egress: each("spec.egress", egress.unwrap_or_default(), service)?,
    })
}

fn rule(Rule { from, ports }: Rule) -> Result<Allow, String> {
    if from.is_empty() || ports.as_ref().is_some_and(Vec::is_empty) {
        return Err(format!("{}: the list is empty", if from.is_empty() { "from" } else { "ports" }));
    }
    let caller = |Caller { cluster, namespace, service_account }| {
        Ok(CallerMatch {
            cluster: name_or_any("cluster", &cluster)?,
            namespace: name_or_any("namespace", &namespace)?,
            account: name_or_any("serviceAccount", &service_account)?,
        })
    };
    Ok(Allow {
        from: each("from", from, caller)?,
        ports: ports.map(|ports| ports.into_iter().map(u16::from).collect()),
    })
}

fn name_or_any<T: FromStr<Err = InvalidName>>(field: &str, text: &str) -> Result<Option<T>, String> {
    (text != "*").then(|| text.parse()).transpose().map_err(|problem| format!("{field}: {problem}"))
}
