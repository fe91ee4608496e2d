//! Policy, for the traffic that the CNI no longer sees: egress at the source, against the endpoint that was
//! picked, and ingress at the destination.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::http::rules::Routing;
use crate::{AccessPolicy, Denial, Flow, Labels, Mesh, Name, Namespace, Reason, Workload, access};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "Received")]
pub struct NamespaceInfo {
    pub name: Namespace,
    pub labels: Labels,
    pub policies: Vec<NetworkPolicy>,
    pub access: Vec<AccessPolicy>,
    /// In the order of their parents.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Routing>,
    /// A policy from a later version. It could forbid anything, so the namespace's pods are cut off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreadable: Option<String>,
}

#[derive(Deserialize)]
struct Received {
    name: Namespace,
    labels: Labels,
    policies: Vec<Perhaps<NetworkPolicy>>,
    #[serde(default)]
    access: Vec<Perhaps<AccessPolicy>>,
    #[serde(default)]
    routes: Vec<Routing>,
    unreadable: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Perhaps<T> {
    Known(T),
    Newer { name: String },
}

impl From<Received> for NamespaceInfo {
    fn from(Received { name, labels, policies, access, routes, mut unreadable }: Received) -> Self {
        fn known<T>(policies: Vec<Perhaps<T>>, unreadable: &mut Option<String>) -> Vec<T> {
            let sort = |policy| match policy {
                Perhaps::Known(policy) => Some(policy),
                Perhaps::Newer { name } => unreadable.replace(name).and(None),
            };
            policies.into_iter().filter_map(sort).collect()
        }
        let (policies, access) = (known(policies, &mut unreadable), known(access, &mut unreadable));
        Self { name, labels, policies, access, routes, unreadable }
    }
}

/// Unlike other resources, these refuse fields they do not know: passing one over could widen access.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkPolicy {
    pub name: Name,
    pub selects: Selector,
    /// With a list, even an empty one, the selected pods are isolated in that direction.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

/// `None` stands for all.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub peers: Option<Vec<PeerMatch>>,
    pub ports: Option<Vec<PortMatch>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum PeerMatch {
    /// Without `namespaces`, in the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Block {
        range: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PortMatch {
    Numbers(RangeInclusive<u16>),
    /// As the destination pod names it.
    Named(String),
}

/// All must hold.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Requirement {
    pub key: String,
    /// `None` is any value.
    pub values: Option<Vec<String>>,
    pub negated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Direction {
    Ingress,
    Egress,
}

/// The pod at the other end from the one whose policies are being read.
#[derive(Clone, Copy)]
struct Other<'a> {
    namespace: &'a Namespace,
    labels: &'a Labels,
    /// False if it may have labels besides these.
    all_labels_known: bool,
    ips: &'a [IpAddr],
}

/// The destination's port, and the names that ports have there.
#[derive(Clone, Copy)]
struct Port<'a>(u16, &'a [(String, u16)]);

impl Selector {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.matches(labels, true)
    }

    fn matches(&self, labels: &Labels, all_labels_known: bool) -> bool {
        self.0.iter().all(|each| each.holds(labels) && (all_labels_known || labels.get(&each.key).is_some()))
    }
}

impl Requirement {
    pub fn holds(&self, labels: &Labels) -> bool {
        let found = labels.get(&self.key);
        found.is_some_and(|value| {
            self.values.as_ref().is_none_or(|values| values.iter().any(|each| each == value))
        }) != self.negated
    }
}

impl<'a> Other<'a> {
    fn pod(workload: &'a Workload) -> Self {
        Self {
            namespace: &workload.pod.identity.namespace,
            labels: &workload.labels,
            all_labels_known: true,
            ips: &workload.ips,
        }
    }
}

impl Mesh {
    /// The policies that isolate a pod in one direction. With none, everything is allowed.
    fn isolating<'a>(
        &'a self,
        pod: &'a Workload,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a Name, &'a [Rule])> {
        let policies =
            self.namespace(&pod.pod.identity.namespace).into_iter().flat_map(|namespace| &namespace.policies);
        policies.filter_map(move |policy| {
            let rules = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
            rules
                .as_deref()
                .filter(|_| policy.selects.selects(&pod.labels))
                .map(|rules| (&policy.name, rules))
        })
    }

    fn isolation(&self, pod: &Workload, direction: Direction) -> Denial {
        let reason =
            if direction == Direction::Ingress { Reason::IngressPolicy } else { Reason::EgressPolicy };
        Denial::by(reason, self.isolating(pod, direction).map(|(name, _)| name))
    }

    fn unless_cut_off(&self, pod: &Workload) -> Result<(), Denial> {
        let unreadable =
            self.namespace(&pod.pod.identity.namespace).and_then(|namespace| namespace.unreadable.as_deref());
        let doubt = pod.foreign_policy.as_deref().map(|policy| (Reason::ForeignPolicy, policy));
        let doubt = doubt.or(unreadable.map(|policy| (Reason::NewerPolicy, policy)));
        doubt.map_or(Ok(()), |(reason, policy)| Err(Denial { reason, policy: policy.into() }))
    }

    pub(crate) fn is_egress_isolated(&self, pod: &Workload) -> bool {
        self.isolating(pod, Direction::Egress).next().is_some()
    }

    /// Why [`Self::may_leave`] let it.
    pub fn egress_grounds(&self, caller: &Workload, flow: &Flow) -> String {
        let lists = |policy: &&AccessPolicy| {
            flow.call.service.as_ref().is_some_and(|service| policy.lets_out(caller, service))
        };
        match self.access_policies(caller).iter().find(lists) {
            _ if !self.is_egress_isolated(caller) => "no policy restricts the caller".into(),
            Some(policy) if flow.callee.cluster != *self.cluster() => {
                format!("AccessPolicy {} lets the caller out", policy.name)
            }
            _ => format!(
                "NetworkPolicy {} lets the caller out",
                self.isolation(caller, Direction::Egress).policy
            ),
        }
    }

    /// Why [`Self::may_enter`] let it.
    pub fn ingress_grounds(&self, callee: &Workload, Flow { caller, call, .. }: &Flow) -> String {
        let guarding = access::deciding(self.access_policies(callee), &callee.labels);
        let isolating = self.isolation(callee, Direction::Ingress).policy;
        match guarding.iter().find(|policy| policy.allows(caller, call.port)) {
            Some(policy) => format!("AccessPolicy {} allows it", policy.name),
            None if isolating.is_empty() => "no enforced policy guards the destination".into(),
            None => format!("NetworkPolicy {isolating} allows it"),
        }
    }

    pub(crate) fn access_policies(&self, pod: &Workload) -> &[AccessPolicy] {
        self.namespace(&pod.pod.identity.namespace).map_or(&[], |namespace| &namespace.access)
    }

    /// Succeeds with what an audited policy would have said.
    pub(crate) fn may_enter(&self, callee: &Workload, flow: &Flow) -> Result<Option<Denial>, Denial> {
        let Flow { caller, call, .. } = flow;
        if is_to_itself(flow) {
            return Ok(None);
        }
        self.unless_cut_off(callee)?;
        let guarding = access::deciding(self.access_policies(callee), &callee.labels);
        let enforced = guarding.first().is_some_and(|policy| policy.enforced);
        let allowed = guarding.iter().any(|policy| policy.allows(caller, call.port));

        let local = self.workload(&call.from).filter(|_| caller.cluster == *self.cluster());
        let passes = match local {
            Some(pod) => {
                let source = self.address_of(pod, call);
                let other = Other { ips: source.as_slice(), ..Other::pod(pod) };
                self.allows(callee, Direction::Ingress, other, Port(call.port, &callee.named_ports))
            }
            // It has finished since it was admitted.
            None if caller.cluster == *self.cluster() => true,
            // A remote pod matches no rule, so it needs an AccessPolicy, which has its say below.
            None => enforced || self.isolating(callee, Direction::Ingress).next().is_none(),
        };
        if !passes {
            return Err(self.isolation(callee, Direction::Ingress));
        }
        if guarding.is_empty() || allowed {
            return Ok(None);
        }
        let denial = Denial::by(Reason::AccessPolicy, guarding.iter().map(|policy| &policy.name));
        if enforced { Err(denial) } else { Ok(Some(denial)) }
    }

    /// Whether `caller` may try an enrolled endpoint. The CNI sees a connection to any other for itself.
    pub fn may_leave(&self, caller: &Workload, flow: &Flow) -> Result<(), Denial> {
        if is_to_itself(flow) {
            return Ok(());
        }
        self.unless_cut_off(caller)?;
        match self.isolating(caller, Direction::Egress).next().is_none() || self.reaches(caller, flow) {
            true => Ok(()),
            false => Err(self.isolation(caller, Direction::Egress)),
        }
    }

    fn reaches(&self, caller: &Workload, Flow { callee, call, .. }: &Flow) -> bool {
        let (cluster, port) = (&callee.cluster, call.port);
        let reaches = |callee: &Workload| {
            let address = callee.ips.iter().copied().find(|ip| ip.is_ipv6() == call.ipv6);
            self.allows(
                caller,
                Direction::Egress,
                Other { ips: address.as_slice(), ..Other::pod(callee) },
                Port(port, &callee.named_ports),
            )
        };
        if cluster == self.cluster() {
            return self.workload(&call.to).is_some_and(|callee| reaches(callee));
        }
        let Some(service) = &call.service else { return false };
        if self.access_policies(caller).iter().any(|policy| policy.lets_out(caller, service)) {
            return true;
        }

        // A remote pod is as reachable as the Service's local ones. When it is needed there may be none left,
        // so a pod with just the labels that the Service selects stands in for them.
        let none = Labels::default();
        let (labels, port_names) = self
            .service(service)
            .map_or((&none, &[][..]), |local| (&local.selector, &local.target_port_names));
        let names: Vec<_> = port_names
            .iter()
            .filter(|(_, number)| self.remote_target(service, cluster, *number) == Some(port))
            .map(|(name, _)| (name.clone(), port))
            .collect();
        let stand_in = Other { namespace: &service.namespace, labels, all_labels_known: false, ips: &[] };
        let mut local = self.local_pods_of(service).peekable();
        self.allows(caller, Direction::Egress, stand_in, Port(port, &names))
            || (local.peek().is_some() && local.all(reaches))
    }

    fn allows(
        &self,
        pod: &Workload,
        direction: Direction,
        other: Other<'_>,
        Port(port, names): Port<'_>,
    ) -> bool {
        let port_matches = |wanted: &PortMatch| match wanted {
            PortMatch::Numbers(range) => range.contains(&port),
            PortMatch::Named(wanted) => names.iter().any(|(name, number)| name == wanted && *number == port),
        };
        let peer_matches = |wanted: &PeerMatch| match wanted {
            PeerMatch::Block { range, except } => {
                other.ips.iter().any(|ip| range.contains(ip) && !except.iter().any(|hole| hole.contains(ip)))
            }
            PeerMatch::Pods { namespaces, pods } => {
                let in_namespace = match namespaces {
                    Some(selector) => self
                        .namespace(other.namespace)
                        .is_some_and(|namespace| selector.selects(&namespace.labels)),
                    None => *other.namespace == pod.pod.identity.namespace,
                };
                in_namespace && pods.matches(other.labels, other.all_labels_known)
            }
        };
        let mut policies = self.isolating(pod, direction).peekable();
        policies.peek().is_none()
            || policies.flat_map(|(_, rules)| rules).any(|Rule { peers, ports }| {
                ports.as_ref().is_none_or(|ports| ports.iter().any(port_matches))
                    && peers.as_ref().is_none_or(|peers| peers.iter().any(peer_matches))
            })
    }
}

fn is_to_itself(Flow { caller, callee, call, .. }: &Flow) -> bool {
    call.from == call.to && caller.cluster == callee.cluster
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::fixtures::*;
    use crate::{Call, Delta, Flow, Party, Reason};

    #[test]
    fn a_policy_field_from_a_later_version_denies_whatever_other_policies_allow() {
        let verdicts = |rule: serde_json::Value| {
            let policy = |name, rule| json!({"name": name, "selects": [], "ingress": [rule], "egress": null});
            let namespace = json!({"name": "shop", "labels": {}, "later": 1, "policies": [policy("all", json!({})), policy("new", rule)]});
            let delta: Delta =
                serde_json::from_value(json!({"namespaces": {"remove": [], "put": [namespace]}})).unwrap();
            let (mut mesh, web, cart) =
                (mesh(vec![]), workload("web", "10.244.1.3", true), workload("cart", "10.244.1.2", true));
            // As when it has been saved and restored.
            mesh.apply(&serde_json::from_value(json!(delta)).unwrap());
            let [caller, callee] = [&web, &cart].map(|each| Party {
                cluster: mesh.cluster().clone(),
                node: each.pod.node.name.clone(),
                identity: each.pod.identity.clone(),
            });
            let call = Call {
                from: web.pod.uid.clone(),
                to: cart.pod.uid.clone(),
                port: 80,
                service: None,
                source: None,
                ipv6: false,
            };
            let flow = Flow { fenced: false, caller, callee, call };
            [mesh.may_leave(&web, &flow).err(), mesh.may_enter(&cart, &flow).err()]
                .map(|denial| denial.map(|denial| denial.reason))
        };
        assert_eq!(verdicts(json!({})), [None; 2]);
        assert_eq!(verdicts(json!({"methods": ["GET"]})), [Some(Reason::NewerPolicy); 2]);
    }
}
