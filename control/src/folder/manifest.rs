//! Reading one file of manifests: YAML or JSON, with any number of documents and Lists.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use crate::objects::{Kind, Object};

pub const MAX_FILE: u64 = 128 << 20;

/// Kinds that are no concern of the mesh. Any other in these API groups is a typing mistake.
const UNUSED_CORE_KINDS: [&str; 13] = [
    "Binding",
    "ComponentStatus",
    "ConfigMap",
    "Endpoints",
    "Event",
    "LimitRange",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "PodTemplate",
    "ReplicationController",
    "ResourceQuota",
    "Secret",
    "ServiceAccount",
];
/// A misspelt `labels` would leave a namespace in plaintext, so these are checked.
const METADATA_FIELDS: [&str; 15] = [
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "labels",
    "managedFields",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{line}: {message}")]
pub struct Problem {
    pub line: u64,
    pub message: String,
}

/// A fault in a document, and the keys and indexes that lead to it.
struct Fault(Vec<String>, String);

impl Fault {
    fn at(step: &str, message: impl Into<String>) -> Self {
        Self(vec![step.into()], message.into())
    }

    fn within(mut self, step: impl ToString) -> Self {
        self.0.insert(0, step.to_string());
        self
    }
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Object>, Problem> {
    let mut objects = Vec::new();
    for (index, document) in documents::<Value>(bytes)?.into_iter().enumerate() {
        if let Err(Fault(path, message)) = collect(document, None, &mut objects) {
            // Lines are worked out only when one is needed.
            let line =
                documents::<Spanned<Outline>>(bytes)?.get(index).map_or(1, |outline| line_of(outline, &path));
            return Err(Problem { line, message });
        }
    }
    Ok(objects)
}

fn documents<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<Vec<T>, Problem> {
    // The defaults suit configuration files, not a whole cluster. Aliases keep their own limits.
    let most = MAX_FILE as usize;
    let budget = serde_saphyr::budget! { max_documents: most, max_events: most, max_nodes: most, max_total_scalar_bytes: most };
    let options = serde_saphyr::options! { budget: budget, with_snippet: false };
    serde_saphyr::read_with_options(&mut bytes, options).collect::<Result<_, _>>().map_err(|error| Problem {
        line: error.location().map_or(1, |location| location.line()),
        message: error.to_string(),
    })
}

/// `implied` is the type that a list such as PodList gives its items.
fn collect(mut value: Value, implied: Option<(&str, &str)>, objects: &mut Vec<Object>) -> Result<(), Fault> {
    match value {
        Value::Null => return Ok(()),
        Value::Array(items) => {
            return items.into_iter().enumerate().try_for_each(|(index, item)| {
                collect(item, implied, objects).map_err(|fault| fault.within(index))
            });
        }
        Value::Object(_) => {}
        _ => return Err(Fault(Vec::new(), "expected a Kubernetes object, with apiVersion and kind".into())),
    }
    let field = |name: &str, implied: Option<&str>| {
        value[name]
            .as_str()
            .or(implied)
            .map(str::to_owned)
            .ok_or_else(|| Fault::at(name, format!("the object has no {name}")))
    };
    let (api_version, kind) =
        (field("apiVersion", implied.map(|pair| pair.0))?, field("kind", implied.map(|pair| pair.1))?);
    if let Some(item_kind) =
        kind.strip_suffix("List").filter(|_| kind == "List" || value.get("items").is_some())
    {
        let implied = (!item_kind.is_empty()).then_some((api_version.as_str(), item_kind));
        return collect(value["items"].take(), implied, objects).map_err(|fault| fault.within("items"));
    }
    let Some(known) = Kind::of(&api_version, &kind) else {
        let ours = !api_version.contains('/')
            || ["discovery.k8s.io/", "causeway.mesh/"].iter().any(|group| api_version.starts_with(group));
        return match ours && !UNUSED_CORE_KINDS.contains(&kind.as_str()) {
            true => {
                Err(Fault::at("kind", format!("there is no kind {kind:?} in apiVersion {api_version:?}")))
            }
            false => Ok(()),
        };
    };
    let subject =
        format!("{kind} {}", value["metadata"]["name"].as_str().unwrap_or("without a name").escape_debug());
    let mut fields = value["metadata"].as_object().into_iter().flat_map(|metadata| metadata.keys());
    if let Some(unknown) = fields.find(|field| !METADATA_FIELDS.contains(&field.as_str())) {
        return Err(
            Fault::at(unknown, format!("{subject}: metadata has no field {unknown:?}")).within("metadata")
        );
    }
    objects.push(known.parse(value).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        };
        Fault(error.path().iter().map(step).collect(), format!("{subject}: {error}"))
    })?);
    Ok(())
}

/// The line of the deepest part of `path` that exists.
fn line_of(outline: &Spanned<Outline>, path: &[String]) -> u64 {
    match path.split_first().and_then(|(step, rest)| Some((outline.value.0.get(step)?, rest))) {
        Some((child, rest)) => line_of(child, rest),
        None => outline.referenced.line(),
    }
}

/// A document's shape and lines, without its values.
#[derive(Default)]
struct Outline(BTreeMap<String, Spanned<Outline>>);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any YAML")
    }

    leaves!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.insert(self.0.len().to_string(), item);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMESPACE: &str = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: shop\n";
    const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata:\n  name: cart\nspec:\n  clusterIP: 10.96.0.1\n  ports:\n  - port: 80\n";

    fn problem(text: &str) -> String {
        parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn every_way_of_saving_the_same_objects_reads_the_same() {
        let clean = format!("{NAMESPACE}---\n{SERVICE}");
        let expected = parse(clean.as_bytes()).unwrap();
        assert_eq!(expected.len(), 2);
        let namespace =
            r#"{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": null}}"#;
        let service = r#"{"spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}, "metadata": {"name": "cart"}, "kind": "Service", "apiVersion": "v1"}"#;
        let foreign = "{apiVersion: apps/v1, kind: Deployment, spec: {ports: 7}}\n---\n{apiVersion: serving.knative.dev/v1, kind: Service}";
        let forms = [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!(
                "# shop\n---\n---\n{NAMESPACE}  labels:\n--- # nothing\n# at all\n---\n{SERVICE}...\n---\n"
            ),
            format!("{clean}---\n{foreign}"),
            format!(
                "apiVersion: v1\nitems:\n- {namespace}\n- {service}\nkind: List\nmetadata:\n  resourceVersion: \"\"\n"
            ),
            format!(
                "{{\n\t\"apiVersion\": \"v1\",\n\t\"kind\": \"List\",\n\t\"items\": [\n\t\t{namespace},\n\t\t{service}\n\t]\n}}"
            ),
            format!("[{namespace},{service}]"),
        ];
        forms.iter().for_each(|form| assert_eq!(parse(form.as_bytes()).as_ref(), Ok(&expected), "{form}"));
        let powershell: Vec<u8> =
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse(&powershell), Ok(expected));
        assert_eq!(parse(b""), Ok(vec![]));
    }

    #[test]
    fn a_problem_names_its_line_and_field() {
        let after_blanks = |second: String| problem(&format!("---\n---\n{NAMESPACE}---\n{second}"));
        assert!(
            after_blanks(SERVICE.replace("80", "http"))
                .starts_with("15: Service cart: spec.ports[0].port: invalid type")
        );
        assert!(
            after_blanks(SERVICE.replace("80", "70000"))
                .starts_with("15: Service cart: spec.ports[0].port: invalid value")
        );
        assert_eq!(
            after_blanks(SERVICE.replace(".0.1", ".0")),
            "13: Service cart: spec.clusterIP: \"10.96.0\" is not an IP address"
        );
        assert_eq!(
            after_blanks(SERVICE.replace("Service", "service")),
            "9: there is no kind \"service\" in apiVersion \"v1\""
        );
        assert_eq!(
            problem(&format!("{NAMESPACE}  lables: {{a: b}}\n")),
            "5: Namespace shop: metadata has no field \"lables\""
        );
        assert!(
            problem(&format!("{NAMESPACE}  labels:\n    causeway.mesh/enabled: true\n"))
                .starts_with("6: Namespace shop: metadata.labels")
        );
        assert!(problem(&format!("{NAMESPACE} oops: [\n")).starts_with("5: "));
        assert_eq!(
            problem("kind: List\napiVersion: v1\nitems:\n- null\n- apiVersion: v1\n"),
            "5: the object has no kind"
        );
        assert!(problem("just words").starts_with("1: expected a Kubernetes object"));
    }

    #[test]
    fn a_large_cluster_loads_but_an_alias_bomb_does_not() {
        assert_eq!(parse(format!("{NAMESPACE}---\n").repeat(3000).as_bytes()).unwrap().len(), 3000);
        let bomb = (1..12).fold("a0: &a0 [x]\n".to_owned(), |text, n| {
            text + &format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))
        });
        assert!(problem(&bomb).contains("budget") || problem(&bomb).contains("limit"), "{}", problem(&bomb));
    }
}
