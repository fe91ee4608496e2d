//! What has to be written for the cluster's ServiceImports and ServiceExports to be right.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use causeway_model::{CLUSTERSET_IPS, ClusterName, Export, Name, Namespace, ServiceName, allocate};

use super::api::{
    ClusterStatus, Condition, ExportStatus, ImportPort, ImportSpec, ImportStatus, ImportType, Routing,
};
use super::merge::{Merged, merge};
use crate::objects;
use crate::translate::Scope;

/// Imports without this label belong to someone else.
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "causeway");
/// Lists the labels and annotations that came from an export, so that the loss of one shows.
const EXPORTED_KEYS: &str = "causeway.mesh/exported-keys";

#[derive(Debug, PartialEq)]
pub enum Write {
    Import { labels: BTreeMap<String, String>, annotations: BTreeMap<String, String>, spec: Box<ImportSpec> },
    ImportStatus(ImportStatus),
    DeleteImport,
    ExportStatus(ExportStatus),
}

/// `exports` has an entry for each cluster whose news is current. What an import says of any other of the
/// `peers` is left standing: silence is not a withdrawal, and another replica may still hear that peer.
pub fn plan<'a>(
    scopes: impl Iterator<Item = (&'a Namespace, &'a Scope)>,
    exports: &BTreeMap<ClusterName, Vec<Arc<Export>>>,
    peers: &[&ClusterName],
    now: &str,
) -> Vec<(ServiceName, Write)> {
    let scopes: BTreeMap<_, _> = scopes
        .filter(|(_, scope)| {
            scope.namespace.as_ref().is_some_and(|it| it.metadata.deletion_timestamp.is_none())
        })
        .collect();
    let mut by_service = BTreeMap::<_, Vec<&Export>>::new();
    for export in exports.values().flatten() {
        by_service.entry(export.key.service.clone()).or_default().push(export);
    }
    for (namespace, scope) in &scopes {
        for name in scope.imports.keys().chain(scope.exports.keys()) {
            by_service
                .entry(ServiceName { namespace: (*namespace).clone(), name: name.clone() })
                .or_default();
        }
    }
    let mut addresses = Addresses::in_use(scopes.values().flat_map(|scope| scope.imports.values()));
    let silent: Vec<_> =
        peers.iter().filter(|peer| !exports.contains_key(peer)).map(|peer| peer.as_str()).collect();

    let mut writes = Vec::new();
    for (service, exports) in by_service {
        let Some(scope) = scopes.get(&service.namespace) else { continue };
        let (existing, merged) = (scope.imports.get(&service.name), merge(&exports));
        let listed = existing
            .into_iter()
            .flat_map(|import| &import.status.clusters)
            .map(|entry| entry.cluster.as_str());
        let unheard: BTreeSet<_> = listed.filter(|cluster| silent.contains(cluster)).collect();
        let mut needed =
            Vec::from_iter(export_status(scope, &service.name, merged.as_ref(), unheard.is_empty(), now));
        // Another replica may just have made it, from a peer that this one cannot hear.
        let half_made = exports.is_empty()
            && !silent.is_empty()
            && existing.is_some_and(|import| import.status.clusters.is_empty());
        if !half_made && existing.is_none_or(|import| import.metadata.label(MANAGED.0) == Some(MANAGED.1)) {
            needed.extend(
                merged
                    .filter(|_| unheard.is_empty())
                    .and_then(|merged| import(&merged, existing, &mut addresses)),
            );
            needed.extend(import_status(
                exports.iter().map(|export| export.key.cluster.as_str()).chain(unheard).collect(),
                existing,
                now,
            ));
        }
        writes.extend(needed.into_iter().map(|write| (service.clone(), write)));
    }
    writes
}

fn import(
    Merged { oldest, ports, .. }: &Merged<'_>,
    existing: Option<&objects::Import>,
    addresses: &mut Addresses,
) -> Option<Write> {
    let ports = ports.iter().map(|port| ImportPort {
        name: port.name.clone(),
        protocol: Some(port.protocol.clone()),
        app_protocol: port.app_protocol.clone(),
        port: port.port.into(),
    });
    let spec = ImportSpec {
        kind: if oldest.headless { ImportType::Headless } else { ImportType::ClusterSetIP },
        ports: ports.collect(),
        ips: if oldest.headless {
            Vec::new()
        } else {
            vec![addresses.of(&oldest.key.service, existing)?.to_string()]
        },
        ip_families: vec!["IPv4".into()],
        routing: Routing::new(oldest.balancing, oldest.traffic_distribution.clone()),
    };
    let (mut labels, mut annotations) = (oldest.labels.clone(), oldest.annotations.clone());
    let keys = |map: &BTreeMap<String, String>| map.keys().map(String::as_str).collect::<Vec<_>>().join(",");
    annotations.insert(EXPORTED_KEYS.into(), format!("{};{}", keys(&labels), keys(&annotations)));
    labels.insert(MANAGED.0.into(), MANAGED.1.into());
    let has = |all: &BTreeMap<_, _>, wanted: &BTreeMap<_, _>| {
        wanted.iter().all(|(key, value)| all.get(key) == Some(value))
    };
    let current = existing.is_some_and(|it| {
        it.spec == spec && has(&it.metadata.labels, &labels) && has(&it.metadata.annotations, &annotations)
    });
    (!current).then(|| Write::Import { labels, annotations, spec: Box::new(spec) })
}

fn import_status(clusters: BTreeSet<&str>, existing: Option<&objects::Import>, now: &str) -> Option<Write> {
    if clusters.is_empty() {
        return existing.map(|_| Write::DeleteImport);
    }
    let earlier = existing.map(|import| import.status.clone()).unwrap_or_default();
    let status = ImportStatus {
        clusters: clusters.into_iter().map(|cluster| ClusterStatus { cluster: cluster.into() }).collect(),
        conditions: vec![Condition::new(
            "Ready",
            true,
            ("Ready", "enrolled pods can call it"),
            &earlier.conditions,
            now,
        )],
    };
    (status != earlier).then_some(Write::ImportStatus(status))
}

fn export_status(
    scope: &Scope,
    name: &Name,
    merged: Option<&Merged<'_>>,
    all_heard: bool,
    now: &str,
) -> Option<Write> {
    let earlier = &scope.exports.get(name)?.status.conditions;
    let condition = |kind, holds, why: (&str, &str)| Condition::new(kind, holds, why, earlier, now);
    let valid = super::check(scope, name);
    let ready = match valid {
        Err((_, message)) => Err(("Failed", message)),
        Ok(()) if !scope.is_enrolled() => {
            Err(("Failed", "only enrolled pods are exported: label the namespace causeway.mesh/enabled=true"))
        }
        Ok(()) => Ok(()),
    };
    let conflict = match (
        earlier.iter().find(|old| old.kind == "Conflict"),
        merged.filter(|merged| valid.is_ok() && !merged.conflicts.is_empty()),
    ) {
        (Some(standing), _) if !all_heard => standing.clone(),
        (_, Some(Merged { oldest, conflicts, .. })) => {
            let message = format!(
                "the exports disagree; where they cannot be merged, the oldest decides, which is in {}",
                oldest.key.cluster
            );
            condition("Conflict", true, (&conflicts.join(","), &message))
        }
        (_, None) => condition("Conflict", false, ("NoConflicts", "")),
    };
    let conditions = vec![
        condition("Valid", valid.is_ok(), valid.err().unwrap_or(("Valid", ""))),
        condition("Ready", ready.is_ok(), ready.err().unwrap_or(("Exported", ""))),
        conflict,
    ];
    (conditions != *earlier).then_some(Write::ExportStatus(ExportStatus { conditions }))
}

/// Who has each ClusterSetIP.
struct Addresses(HashMap<Ipv4Addr, ServiceName>);

impl Addresses {
    /// Of two imports with one address, the older keeps it.
    fn in_use<'a>(imports: impl Iterator<Item = &'a objects::Import>) -> Self {
        let mut imports: Vec<_> = imports.collect();
        imports.sort_by_key(|import| std::cmp::Reverse(&import.metadata.creation_timestamp));
        Self(
            imports
                .into_iter()
                .filter_map(super::import)
                .filter_map(|import| Some((import.ip?, import.name)))
                .collect(),
        )
    }

    fn of(&mut self, service: &ServiceName, existing: Option<&objects::Import>) -> Option<Ipv4Addr> {
        let kept = existing
            .and_then(super::import)
            .and_then(|import| import.ip)
            .filter(|ip| self.0.get(ip) == Some(service));
        let ip = kept.or_else(|| allocate(CLUSTERSET_IPS, service, |ip| self.0.contains_key(&ip)))?;
        self.0.insert(ip, service.clone());
        Some(ip)
    }
}

#[cfg(test)]
mod tests {
    use causeway_model::{ExportKey, ExportedPort};
    use serde_json::json;

    use super::*;
    use crate::objects::Kind;
    use crate::store::Store;

    const SHOP: &str = r#"
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {causeway.mesh/enabled: "true"}}}
---
{apiVersion: v1, kind: Service, metadata: {name: cart, namespace: shop}, spec: {clusterIP: 10.96.0.1, ports: [{name: web, port: 80}]}}
---
{apiVersion: multicluster.x-k8s.io/v1alpha1, kind: ServiceExport, metadata: {name: cart, namespace: shop, creationTimestamp: "2026-06-01T00:00:00Z"}}
"#;

    /// Plays the API server for one cluster, `home`, whose peer is `east`.
    struct Cluster {
        store: Store,
        local: Vec<Arc<Export>>,
    }

    impl Cluster {
        fn new(manifests: &str) -> Self {
            let mut store = Store::new("home".parse().unwrap(), vec![], Default::default(), None);
            crate::folder::parse(manifests.as_bytes())
                .unwrap()
                .into_iter()
                .for_each(|object| store.put(object));
            Self { local: store.delta().exports.put, store }
        }

        fn scope(&self) -> &Scope {
            self.store.scopes().next().unwrap().1
        }

        /// Applies a plan, and checks that it leaves nothing to do.
        fn settle(&mut self, east: Option<Vec<Export>>) {
            let mut exports = BTreeMap::from([("home".parse().unwrap(), self.local.clone())]);
            exports
                .extend(east.map(|east| ("east".parse().unwrap(), east.into_iter().map(Arc::new).collect())));
            let peer = "east".parse().unwrap();
            for (service, write) in plan(self.store.scopes(), &exports, &[&peer], "now") {
                let (import, export) = (
                    self.scope().imports.get(&service.name).cloned(),
                    self.scope().exports.get(&service.name).cloned(),
                );
                match write {
                    Write::Import { labels, annotations, spec } => {
                        let metadata = json!({"name": service.name, "namespace": "shop", "labels": labels, "annotations": annotations});
                        self.store.put(Kind::ServiceImport.parse(json!({"metadata": metadata, "spec": spec, "status": import.map(|it| it.status)})).unwrap());
                    }
                    Write::ImportStatus(status) => self
                        .store
                        .put(objects::Object::ServiceImport(objects::Import { status, ..import.unwrap() })),
                    Write::DeleteImport => {
                        self.store.remove(&objects::Object::ServiceImport(import.unwrap()).key())
                    }
                    Write::ExportStatus(status) => self
                        .store
                        .put(objects::Object::ServiceExport(objects::Export { status, ..export.unwrap() })),
                }
            }
            assert_eq!(plan(self.store.scopes(), &exports, &[&peer], "later"), []);
        }

        fn import(&self) -> Option<causeway_model::Import> {
            self.scope().imports.values().next().and_then(crate::mcs::import)
        }

        fn reasons(&self) -> Vec<&str> {
            self.scope()
                .exports
                .values()
                .flat_map(|export| &export.status.conditions)
                .map(|condition| condition.reason.as_str())
                .collect()
        }
    }

    fn from_east(created: &str, headless: bool, ports: &[(&str, u16)]) -> Export {
        let local = Export::clone(&Cluster::new(SHOP).local[0]);
        let ports = ports
            .iter()
            .map(|&(name, port)| ExportedPort { name: name.into(), port, ..local.ports[0].clone() })
            .collect();
        Export {
            key: ExportKey { cluster: "east".parse().unwrap(), ..local.key.clone() },
            created: created.into(),
            headless,
            ports,
            ..local
        }
    }

    #[test]
    fn ports_are_unioned_and_the_oldest_export_decides_the_rest() {
        let mut cluster = Cluster::new(SHOP);
        cluster.settle(Some(vec![from_east("2027", false, &[("web", 80)])]));
        assert_eq!(cluster.reasons(), ["Valid", "Exported", "NoConflicts"]);
        let address = cluster.import().unwrap().ip;

        cluster.settle(Some(vec![from_east("2027", true, &[("web", 81), ("alias", 80), ("admin", 90)])]));
        let import = cluster.import().unwrap();
        assert_eq!(
            (import.ip, import.ports.iter().map(|port| port.port).collect::<Vec<_>>()),
            (address, vec![80, 90])
        );
        assert_eq!(cluster.reasons()[2], "TypeConflict,PortConflict");

        cluster.settle(Some(vec![from_east("2025", true, &[("web", 81)])]));
        assert_eq!(cluster.import().map(|import| (import.ip, import.ports[0].port)), Some((None, 81)));
    }

    #[test]
    fn an_import_outlives_its_peers_silence_but_not_its_withdrawal() {
        let mut cluster = Cluster::new(SHOP.split("---").next().unwrap());
        cluster.settle(Some(vec![from_east("2027", false, &[("web", 80)])]));
        let import = cluster.import();
        assert!(import.is_some());
        cluster.settle(None);
        assert_eq!(cluster.import(), import);
        cluster.settle(Some(vec![]));
        assert_eq!(cluster.import(), None);
    }

    #[test]
    fn an_export_that_cannot_work_says_why() {
        for (from, to, reasons) in [
            ("kind: Service,", "kind: ConfigMap,", ["NoService", "Failed"]),
            ("clusterIP: 10.96.0.1", "type: ExternalName", ["InvalidServiceType", "Failed"]),
            ("\"true\"", "\"false\"", ["Valid", "Failed"]),
        ] {
            let mut cluster = Cluster::new(&SHOP.replace(from, to));
            cluster.settle(None);
            assert_eq!(cluster.reasons()[..2], reasons);
        }
    }
}
