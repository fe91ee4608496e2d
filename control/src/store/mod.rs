//! The cluster's objects, whichever source they come from, and which of them have changed.

mod output;
mod ranges;
mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_model::trial::Trial;
use causeway_model::{ClusterName, Inventory, Name, Namespace, NodeName, Peer, Settings};
use causeway_wire::control::Failing;
use ipnet::IpNet;

pub use self::staging::Trials;
use crate::Ranges;
use crate::compile::{Class, Quarantine};
use crate::custom::{self, Event, Notes, Status};
use crate::ledger::{Book, Testimonies};
use crate::objects::{self, Key, Kind, Node, Object};
use crate::policy::evacuation::{self, Order};
use crate::policy::foreign::Foreign;
use crate::rollout::Plan;
use crate::tenants::Tenants;
use crate::translate::{self, Frame, Members, Scope};

pub struct Store {
    pub heeds_foreign_policies: bool,
    /// Whether policies and routes wait in quarantine.
    pub compiles: bool,
    pub canary_time: Duration,
    /// Whether it has every object that there was at the start.
    pub has_started: bool,
    /// Something has happened besides the coming and going of pods, endpoints and nodes.
    pub is_stirred: bool,
    pub book: Book,
    pub tenants: Tenants,
    pub testimonies: Testimonies,
    quarantine: Quarantine,
    /// The policies that have just left quarantine.
    released: BTreeSet<(Namespace, Class)>,
    changed_pages: BTreeSet<u8>,
    nodes_changed: bool,
    born: Instant,
    on_cilium: bool,
    cluster: ClusterName,
    peers: Vec<Peer>,
    configured: Ranges,
    /// Set when the source is the API server.
    own_namespace: Option<Namespace>,
    nodes: BTreeMap<Name, Node>,
    /// What each ServiceCIDR and NodeNetworkConfig says.
    declared: BTreeMap<Key, Vec<IpNet>>,
    foreign: BTreeMap<Key, Foreign>,
    evacuations: BTreeMap<Name, custom::Object>,
    orders: Vec<Order>,
    /// What proxies report, where there are no pod conditions to hold it.
    failing: BTreeMap<NodeName, Failing>,
    namespaces: BTreeMap<Namespace, Translated>,
    changed: BTreeSet<Namespace>,
    /// Those whose pods or EndpointSlices have changed, which leaves the rest as it is.
    churned: BTreeSet<Namespace>,
    /// Those whose Services have changed, which other namespaces' routes may name.
    changed_services: BTreeSet<Namespace>,
    changed_nodes: BTreeSet<Name>,
    settings_changed: bool,
    /// Something has changed that concerns every namespace.
    all_changed: bool,
    ranges: Ranges,
    node_output: Inventory,
    settings: Option<Arc<Settings>>,
}

#[derive(Default)]
struct Translated {
    input: Scope,
    frame: Frame,
    members: Members,
    strays: Ranges,
    notes: Notes,
    plan: Plan,
    /// With its canaries.
    trial: Option<(Arc<Trial>, Vec<NodeName>)>,
}

impl Store {
    pub fn new(
        cluster: ClusterName,
        peers: Vec<Peer>,
        configured: Ranges,
        own_namespace: Option<Namespace>,
    ) -> Self {
        let (nodes, declared, namespaces, changed, ranges, node_output) = Default::default();
        Self {
            cluster,
            peers,
            configured,
            own_namespace,
            nodes,
            declared,
            namespaces,
            changed,
            churned: BTreeSet::new(),
            is_stirred: false,
            changed_services: BTreeSet::new(),
            changed_nodes: BTreeSet::new(),
            settings_changed: false,
            all_changed: true,
            heeds_foreign_policies: true,
            compiles: false,
            canary_time: Duration::ZERO,
            has_started: false,
            book: Book::default(),
            tenants: Tenants::default(),
            testimonies: Testimonies::new(),
            quarantine: Quarantine::default(),
            released: BTreeSet::new(),
            changed_pages: BTreeSet::new(),
            nodes_changed: false,
            born: Instant::now(),
            on_cilium: false,
            foreign: BTreeMap::new(),
            evacuations: BTreeMap::new(),
            orders: Vec::new(),
            failing: BTreeMap::new(),
            ranges,
            node_output,
            settings: None,
        }
    }

    pub fn scopes(&self) -> impl Iterator<Item = (&Namespace, &Scope)> {
        self.namespaces.iter().map(|(name, entry)| (name, &entry.input))
    }

    pub fn pod(&self, namespace: &Namespace, name: &Name) -> Option<&objects::Pod> {
        self.namespaces.get(namespace)?.input.pods.get(name)
    }

    pub fn scope_of(&self, namespace: &Namespace) -> Option<&Scope> {
        Some(&self.namespaces.get(namespace)?.input)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn warnings(&self) -> impl Iterator<Item = (&Namespace, &String)> {
        self.namespaces
            .iter()
            .flat_map(|(name, entry)| entry.notes.warnings.iter().map(move |warning| (name, warning)))
    }

    /// The pods of enrolled namespaces that are not in the mesh, and why.
    pub fn left_out(&self) -> impl Iterator<Item = (String, String)> {
        let enrolled = self.namespaces.values().filter(|entry| entry.input.is_enrolled());
        enrolled.flat_map(|entry| entry.input.pods.values().map(move |pod| (entry, pod))).filter_map(
            |(entry, pod)| {
                let foreign = entry
                    .members
                    .workloads
                    .get(&pod.metadata.name)
                    .filter(|workload| !workload.enrolled)
                    .and_then(|workload| workload.foreign_policy.as_ref());
                let why = translate::exclusion(pod, &self.nodes).map(Into::into).or(foreign
                    .map(|policy| format!("{policy} could restrict it, and the mesh cannot evaluate that")));
                Some((format!("{}/{}", pod.metadata.namespace, pod.metadata.name), why?))
            },
        )
    }

    pub fn knows_service_ranges(&self) -> bool {
        !self.ranges.services.is_empty()
    }

    pub fn node_names(&self) -> impl Iterator<Item = causeway_model::NodeName> {
        self.nodes.keys().cloned().map(Into::into)
    }

    pub fn node(&self, name: &Name) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn set_on_cilium(&mut self, on_cilium: bool) {
        self.all_changed |= std::mem::replace(&mut self.on_cilium, on_cilium) != on_cilium;
    }

    pub fn set_failing(&mut self, node: &NodeName, failing: Failing) {
        if self.failing.insert(node.clone(), failing.clone()).unwrap_or_default() != failing {
            self.changed_nodes.insert(node.clone().into());
        }
    }

    pub fn evacuations(&self) -> impl Iterator<Item = &custom::Object> {
        self.evacuations.values()
    }

    pub fn statuses(&self) -> impl Iterator<Item = &(Key, Status)> {
        self.namespaces.values().flat_map(|entry| &entry.notes.statuses)
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.namespaces.values().flat_map(|entry| &entry.notes.events)
    }

    pub fn start_if_compiled(&mut self) -> bool {
        self.has_started |= self.quarantine.is_past_first_round();
        self.has_started
    }

    pub fn put(&mut self, object: Object) {
        let key = object.key();
        let (namespace, name) = (&key.namespace, key.name.clone());
        self.stir(key.kind);
        let changed = match object {
            Object::Node(node) => put(&mut self.nodes, name, node),
            Object::ServiceCidr(range) => put(&mut self.declared, key.clone(), range.spec.cidrs),
            Object::NodeNetworkConfig(config) => {
                let subnets = config
                    .status
                    .network_containers
                    .iter()
                    .filter_map(|container| container.subnet_address_space);
                put(&mut self.declared, key.clone(), subnets.collect())
            }
            Object::Namespace(new) => {
                let new = self.protected(new);
                self.scope(namespace).namespace.replace(new.clone()) != Some(new)
            }
            Object::Pod(pod) => self.scope(namespace).pods.set(&name, Some(pod)),
            Object::Service(service) => put(&mut self.scope(namespace).services, name, service),
            Object::EndpointSlice(slice) => self.scope(namespace).slices.set(&name, Some(slice)),
            Object::ServiceExport(export) => put(&mut self.scope(namespace).exports, name, export),
            Object::ServiceImport(import) => put(&mut self.scope(namespace).imports, name, import),
            Object::Custom(Kind::Evacuation, object) => {
                let problem = evacuation::checked(&object).err();
                let changed = put(&mut self.evacuations, name, object);
                problem
                    .filter(|_| changed)
                    .into_iter()
                    .for_each(|problem| tracing::warn!("{key} is invalid: {problem}"));
                changed
            }
            Object::Custom(Kind::TenantHome, object) => return self.tenants.put(key, object),
            Object::Custom(_, object) => return self.offer(&key, Some(object)),
            Object::Foreign(policy) => {
                self.heeds_foreign_policies && put(&mut self.foreign, key.clone(), policy)
            }
        };
        if changed {
            self.touch(&key);
        }
    }

    pub fn remove(&mut self, key @ Key { kind, namespace, name }: &Key) {
        self.stir(*kind);
        match kind {
            Kind::Node => drop(self.nodes.remove(name)),
            Kind::ServiceCidr | Kind::NodeNetworkConfig => drop(self.declared.remove(key)),
            Kind::Namespace => self.scope(namespace).namespace = None,
            Kind::Pod => _ = self.scope(namespace).pods.set(name, None),
            Kind::Service => drop(self.scope(namespace).services.remove(name)),
            Kind::EndpointSlice => _ = self.scope(namespace).slices.set(name, None),
            Kind::ServiceExport => drop(self.scope(namespace).exports.remove(name)),
            Kind::ServiceImport => drop(self.scope(namespace).imports.remove(name)),
            Kind::Evacuation => drop(self.evacuations.remove(name)),
            _ if kind.is_foreign() => drop(self.foreign.remove(key)),
            Kind::TenantHome => return self.tenants.remove(key),
            _ => return self.offer(key, None),
        }
        self.touch(key);
    }

    /// The mesh needs these to start, so they cannot need the mesh.
    fn protected(&self, mut namespace: objects::Namespace) -> objects::Namespace {
        let name = namespace.metadata.name.clone();
        let protected =
            self.own_namespace.as_ref().is_some_and(|own| *own == name || name.as_str() == "kube-system");
        if protected
            && namespace.metadata.labels.remove(translate::ENABLED).is_some_and(|value| value == "true")
        {
            tracing::warn!(
                "namespace {name} is not enrolled, despite its label: the mesh itself depends on it"
            );
        }
        namespace
    }

    fn scope(&mut self, namespace: &Namespace) -> &mut Scope {
        let start = || {
            self.changed.insert(namespace.clone());
            Translated::default()
        };
        &mut self.namespaces.entry(namespace.clone()).or_insert_with(start).input
    }

    /// Even if the object looks the same: a write of its status may have lost to the change that is not seen here.
    fn stir(&mut self, kind: Kind) {
        self.is_stirred |= !matches!(kind, Kind::Pod | Kind::EndpointSlice | Kind::Node);
    }

    fn touch(&mut self, key: &Key) {
        if matches!(key.kind, Kind::Service | Kind::ServiceImport) {
            self.changed_services.insert(key.namespace.clone());
        }
        self.settings_changed |= key.kind == Kind::Namespace;
        match key.kind {
            // Each node has a NodeNetworkConfig of its own name.
            Kind::Node | Kind::NodeNetworkConfig => drop(self.changed_nodes.insert(key.name.clone())),
            Kind::Pod | Kind::EndpointSlice => drop(self.churned.insert(key.namespace.clone())),
            Kind::ServiceCidr | Kind::Evacuation => self.all_changed = true,
            kind if kind.is_foreign() && !kind.is_namespaced() => self.all_changed = true,
            _ => drop(self.changed.insert(key.namespace.clone())),
        }
    }
}

/// Returns whether anything changed.
fn put<K: Ord, T: PartialEq>(table: &mut BTreeMap<K, T>, key: K, new: T) -> bool {
    let changed = table.get(&key) != Some(&new);
    table.insert(key, new);
    changed
}

#[cfg(test)]
mod churn_tests;
#[cfg(test)]
mod tests;
