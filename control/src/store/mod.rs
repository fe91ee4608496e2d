//! The cluster's objects, whichever source they come from. A change is translated together with the rest of
//! its namespace, and only what differs is passed on.

mod staging;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use causeway_model::stand_in::in_both_families;
use causeway_model::trial::Trial;
use causeway_model::{
    CLUSTERSET_IPS, ClusterName, Delta, Inventory, Name, Namespace, NodeName, POD_ALIASES, Peer, Settings,
};
use causeway_wire::control::Failing;
use ipnet::IpNet;

pub use self::staging::Trials;
use crate::Ranges;
use crate::compile::{Class, Quarantine};
use crate::custom::{self, Event, Notes, Status};
use crate::ledger::{self, Book, Testimonies};
use crate::objects::{self, Key, Kind, Node, Object};
use crate::policy::evacuation::{self, Order};
use crate::policy::foreign::Foreign;
use crate::rollout::Plan;
use crate::tenants::Tenants;
use crate::translate::{self, Scope, Surroundings};

pub struct Store {
    pub heeds_foreign_policies: bool,
    /// Whether policies and routes wait in quarantine.
    pub compiles: bool,
    pub canary_time: Duration,
    /// Whether it has every object that there was at the start.
    pub has_started: bool,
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
    output: Inventory,
    /// What must be captured though no known range covers it.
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
                    .output
                    .workloads
                    .get(&pod.uid())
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
            Object::Pod(pod) => put(&mut self.scope(namespace).pods, name, pod),
            Object::Service(service) => put(&mut self.scope(namespace).services, name, service),
            Object::EndpointSlice(slice) => put(&mut self.scope(namespace).slices, name, slice),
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
        match kind {
            Kind::Node => drop(self.nodes.remove(name)),
            Kind::ServiceCidr | Kind::NodeNetworkConfig => drop(self.declared.remove(key)),
            Kind::Namespace => self.scope(namespace).namespace = None,
            Kind::Pod => drop(self.scope(namespace).pods.remove(name)),
            Kind::Service => drop(self.scope(namespace).services.remove(name)),
            Kind::EndpointSlice => drop(self.scope(namespace).slices.remove(name)),
            Kind::ServiceExport => drop(self.scope(namespace).exports.remove(name)),
            Kind::ServiceImport => drop(self.scope(namespace).imports.remove(name)),
            Kind::Evacuation => drop(self.evacuations.remove(name)),
            _ if kind.is_foreign() => drop(self.foreign.remove(key)),
            Kind::TenantHome => return self.tenants.remove(key),
            _ => return self.offer(key, None),
        }
        self.touch(key);
    }

    /// What has changed in the model since the last call.
    pub fn delta(&mut self) -> Delta {
        let mut delta = Delta::default();
        if std::mem::take(&mut self.all_changed) {
            self.changed.extend(self.namespaces.keys().cloned());
            self.ranges = self.known_ranges();
            self.orders = self
                .evacuations
                .values()
                .flat_map(evacuation::checked)
                .filter(|order| !order.dry_run)
                .collect();
            (self.nodes_changed, self.settings_changed) = (true, true);
            self.changed_nodes.clear();
        } else if !self.changed_nodes.is_empty() {
            self.follow_nodes();
        }
        for index in std::mem::take(&mut self.changed_pages) {
            match self.book.page(index) {
                Some(page) => delta.tenants.put.push(page.clone()),
                None => delta.tenants.remove.push(index),
            }
        }
        if std::mem::take(&mut self.nodes_changed) {
            let nodes = self
                .nodes
                .values()
                .map(|node| translate::node(node, &self.book.roll))
                .map(|node| (node.name.clone(), Arc::new(node)));
            let output = Inventory { nodes: nodes.collect(), ..Inventory::default() };
            self.node_output.diff(&output, &mut delta);
            self.node_output = output;
        }
        if !self.changed_services.is_empty() {
            let changed = std::mem::take(&mut self.changed_services);
            let dependent =
                self.namespaces.iter().filter(|(_, entry)| !entry.notes.consulted.is_disjoint(&changed));
            self.changed.extend(dependent.map(|(name, _)| name.clone()));
        }
        // A pod must not get ahead of a policy that came before it.
        let (released, quarantine) = (std::mem::take(&mut self.released), &self.quarantine);
        let is_clear = |name: &Namespace| {
            Class::POLICIES.iter().all(|class| {
                released.contains(&(name.clone(), *class)) || !quarantine.is_waiting(name, &[*class])
            })
        };
        let due: Vec<_> = self.changed.extract_if(.., is_clear).collect();
        due.into_iter().for_each(|namespace| self.translate(namespace, &mut delta));
        for (namespace, class) in released {
            if class == Class::Access && self.changed.contains(&namespace) {
                self.translate_access(&namespace, &mut delta);
            }
        }
        if std::mem::take(&mut self.settings_changed) {
            let settings = Some(Arc::new(self.current_settings()));
            if settings != self.settings {
                delta.settings.clone_from(&settings);
                self.settings = settings;
            }
        }
        delta
    }

    /// A node concerns only the namespaces with something on it, so a cluster can grow without translating them all.
    fn follow_nodes(&mut self) {
        let (nodes, ranges) = (std::mem::take(&mut self.changed_nodes), self.known_ranges());
        for (name, entry) in &mut self.namespaces {
            // Which of an Evacuation's regions are in this cluster follows from the nodes.
            if !self.orders.is_empty() || entry.input.nodes().any(|node| nodes.contains(&node)) {
                self.changed.insert(name.clone());
            }
            if ranges != self.ranges {
                entry.strays = strays(&entry.output, &ranges);
            }
        }
        (self.ranges, self.nodes_changed, self.settings_changed) = (ranges, true, true);
    }

    fn translate(&mut self, namespace: Namespace, delta: &mut Delta) {
        let Some(Translated { input, output: previous, .. }) = self.namespaces.get(&namespace) else {
            return;
        };
        let (held, stored) =
            (self.quarantine.held.get(&namespace), self.book.rollout(&namespace).map(Arc::as_ref));
        let has_ledger = self.book.get(ledger::CLUSTER).is_some()
            && !self.book.is_damaged(&ledger::routing_name(&namespace));
        let staged = has_ledger && input.namespace.is_some() && !self.canary_time.is_zero();
        let (mut plan, mut notes) = (Plan::new(&namespace, input, held, stored, staged), Notes::default());
        for ((kind, name), finding) in plan.findings() {
            let (key, (.., reason, message)) =
                (Key { kind, namespace: namespace.clone(), name: name.clone() }, &finding);
            if *reason == "RolledBack" {
                notes.warnings.push(format!("the change of {key} was rolled back: {message}"));
                let uid = input.custom.get(&(kind, name)).and_then(|object| object.metadata.uid.clone());
                notes.events.push(Event::about(&key, uid, reason, message.clone()));
            }
            notes.rollout.insert(key, finding);
        }
        // Kinds are watched apart, so a pod can be heard of before the Namespace that enrols it.
        let early = self.own_namespace.is_some() && input.namespace.is_none();
        let surroundings = Surroundings {
            cluster: &self.cluster,
            scope_of: &|name| self.namespaces.get(name).map(|entry| &entry.input),
            nodes: &self.nodes,
            foreign: &self.foreign,
            on_cilium: self.on_cilium,
            orders: &self.orders,
            plan: &plan,
            failing: &self.failing,
            previous: self.own_namespace.is_none().then_some(previous),
        };
        let (output, trial, mut notes) =
            if early { Default::default() } else { translate::namespace(&surroundings, input, notes) };
        held.into_iter().flat_map(BTreeMap::values).for_each(|held| staging::report_held(held, &mut notes));
        let is_forgotten = *input == Scope::default() && held.is_none() && stored.is_none();

        let Some(entry) = self.namespaces.get_mut(&namespace) else { return };
        let told: BTreeSet<_> = entry.notes.warnings.iter().collect();
        for warning in notes.warnings.iter().filter(|warning| !told.contains(warning)) {
            tracing::warn!(%namespace, "{warning}");
        }
        entry.output.diff(&output, delta);
        let strays = strays(&output, &self.ranges);
        self.settings_changed |= strays != entry.strays;
        entry.strays = strays;
        plan.watched = trial.as_ref().map(|trial| trial.watched.clone()).unwrap_or_default();
        entry.trial = trial
            .zip(plan.trial())
            .map(|(trial, (id, duration, canaries))| (Arc::new(Trial { id, duration, ..trial }), canaries));
        (entry.output, entry.notes, entry.plan) = (output, notes, plan);
        if is_forgotten {
            self.namespaces.remove(&namespace);
        }
    }

    /// While the rest of the namespace waits for a TrafficPolicy.
    fn translate_access(&mut self, namespace: &Namespace, delta: &mut Delta) {
        if let Some(Translated { input, output, .. }) = self.namespaces.get_mut(namespace)
            && let Some(info) = output.namespaces.get_mut(namespace)
        {
            translate::set_access(Arc::make_mut(info), input, self.on_cilium, &mut Vec::new());
            delta.namespaces.put.push(info.clone());
        }
    }

    fn known_ranges(&self) -> Ranges {
        let declared = |kind| {
            self.declared.iter().filter(move |(key, _)| key.kind == kind).flat_map(|(_, ranges)| ranges)
        };
        let of_nodes = self.nodes.values().flat_map(|node| &node.spec.pod_cidrs);
        let either = |configured: &Vec<_>, learned| {
            IpNet::aggregate(if configured.is_empty() { learned } else { configured })
        };
        Ranges {
            pods: either(
                &self.configured.pods,
                &declared(Kind::NodeNetworkConfig).chain(of_nodes).copied().collect(),
            ),
            services: either(&self.configured.services, &declared(Kind::ServiceCidr).copied().collect()),
        }
    }

    fn current_settings(&self) -> Settings {
        let all = || self.namespaces.values().map(|entry| &entry.strays).chain([&self.ranges]);
        let pod_ranges = IpNet::aggregate(&all().flat_map(|ranges| &ranges.pods).copied().collect());
        let others = all()
            .flat_map(|ranges| &ranges.services)
            .copied()
            .chain([CLUSTERSET_IPS, POD_ALIASES].into_iter().flat_map(in_both_families));
        let enrolled = self.scopes().filter(|(_, scope)| scope.is_enrolled());
        Settings {
            peers: self.peers.clone(),
            captured: IpNet::aggregate(&others.chain(pod_ranges.iter().copied()).collect()),
            pod_ranges,
            enrolled_namespaces: enrolled.map(|(name, _)| name.clone()).collect(),
            evacuated: self
                .orders
                .iter()
                .map(|order| (order.evacuation.target.clone(), order.service.clone()))
                .collect(),
        }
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
        &mut self.namespaces.entry(namespace.clone()).or_default().input
    }

    fn touch(&mut self, key: &Key) {
        if matches!(key.kind, Kind::Service | Kind::ServiceImport) {
            self.changed_services.insert(key.namespace.clone());
        }
        self.settings_changed |= key.kind == Kind::Namespace;
        match key.kind {
            // Each node has a NodeNetworkConfig of its own name.
            Kind::Node | Kind::NodeNetworkConfig => drop(self.changed_nodes.insert(key.name.clone())),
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

fn strays(inventory: &Inventory, known: &Ranges) -> Ranges {
    let uncovered = |ip: &&IpAddr| !known.pods.iter().chain(&known.services).any(|range| range.contains(*ip));
    let around = |ip: IpAddr, prefix| IpNet::new(ip, prefix).map_or(ip.into(), |net| net.trunc());
    let pods = inventory.workloads.values().flat_map(|workload| {
        workload.ips.iter().filter(uncovered).filter_map(|ip| {
            // Away from the nodes' own network, a pod's neighbours are pods. Capturing them ahead of time
            // leaves no moment in which a new one is called in plaintext.
            let in_overlay = ip.is_ipv4()
                && workload.pod.node.address.is_some_and(|node| !around(*ip, 16).contains(&node));
            if in_overlay { Some(around(*ip, 24)) } else { workload.enrolled.then(|| IpNet::from(*ip)) }
        })
    });
    let services =
        inventory.services.values().flat_map(|service| service.cluster_ips.iter().chain(&service.shared_ips));
    Ranges {
        pods: IpNet::aggregate(&pods.collect()),
        services: services.filter(uncovered).map(|ip| IpNet::from(*ip)).collect(),
    }
}

#[cfg(test)]
mod tests;
