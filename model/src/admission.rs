//! Whether a destination node lets a call through to one of its pods.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{ClusterName, Denial, Identity, Mesh, NodeName, Pod, PodUid, Reason, ServiceName, Workload};

/// One end of a connection, as proven by its certificate or by its being on this node.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Party {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub identity: Identity,
}

impl Party {
    pub fn of(cluster: &ClusterName, pod: &Pod) -> Self {
        Self { cluster: cluster.clone(), node: pod.node.name.clone(), identity: pod.identity.clone() }
    }
}

/// What a caller asks for. None of it is trusted.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call {
    pub from: PodUid,
    pub to: PodUid,
    pub port: u16,
    pub service: Option<ServiceName>,
    /// The calling pod's address, which the kubelet reports only once all its containers have started.
    pub source: Option<IpAddr>,
    /// Whether the pod is to be dialled over IPv6.
    pub ipv6: bool,
}

/// All that policy goes by. Many connections can have the same.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flow {
    pub caller: Party,
    /// Who the caller believes it has reached.
    pub callee: Party,
    pub call: Call,
    /// Whether the destination's node reads its requests.
    #[serde(default)]
    pub fenced: bool,
}

#[derive(Debug, PartialEq)]
pub enum Unadmitted {
    UnknownCaller,
    UnknownCallee,
    Denied(Denial),
}

impl<T: Into<Denial>> From<T> for Unadmitted {
    fn from(denial: T) -> Self {
        Self::Denied(denial.into())
    }
}

/// Proof that a call was admitted. Dialling a pod takes one.
#[derive(Debug)]
pub struct Permit {
    source: IpAddr,
    port: u16,
    /// Whether its requests must be read.
    pub fenced: bool,
    /// What a policy that is only audited would have said.
    pub audited: Option<Denial>,
}

impl Permit {
    /// The address that the application sees.
    pub fn source(&self) -> IpAddr {
        self.source
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

/// Why a call was not put through. In every case, none of its bytes reached the application.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("nothing listens on that port")]
    Closed,
    #[error("the call is not allowed")]
    Denied,
    /// Worth trying again shortly: the two nodes may not have heard the same news yet.
    #[error("the destination node cannot put the call through now")]
    Unavailable,
    /// Like the next, it says nothing of the endpoint's health.
    #[error("the destination node has not heard of the caller yet")]
    TooEarly,
    #[error("the caller has too many connections there")]
    Full,
}

impl Mesh {
    /// For a call to a pod on this node.
    pub fn admit(&self, flow @ Flow { caller, callee, call, .. }: &Flow) -> Result<Permit, Unadmitted> {
        let source = match caller.cluster == *self.cluster() {
            true => self.local_source(caller, call)?,
            false => self.remote_source(caller, call)?,
        };
        let workload =
            self.workload(&call.to).filter(|workload| workload.enrolled).ok_or(Unadmitted::UnknownCallee)?;
        if workload.pod.node.name != *self.node() || workload.pod.identity != callee.identity {
            return Err(Reason::Misnamed.into());
        }
        Ok(Permit {
            source,
            port: call.port,
            fenced: workload.fence(call.port).is_some(),
            audited: self.may_enter(workload, flow)?,
        })
    }

    /// What to tell a caller whom the pod itself refused. News of a terminating pod's successor may be on its way.
    pub fn explain_refusal(&self, call: &Call, refusal: Refusal) -> Refusal {
        match refusal {
            Refusal::Closed if call.service.is_some() && self.has_left(&call.to) => Refusal::Unavailable,
            other => other,
        }
    }

    fn has_left(&self, pod: &PodUid) -> bool {
        self.workload(pod).is_none_or(|pod| pod.terminating)
    }

    /// Why connections that were let through must now be closed, if they must. Pods may leave a Service, or
    /// the mesh, and keep theirs.
    pub fn review(&self, flow @ Flow { caller, callee, call, fenced }: &Flow) -> Result<(), Denial> {
        if !self.trusts(&caller.cluster) || !self.trusts(&callee.cluster) {
            return Err(Reason::NotAPeer.into());
        }
        let exported = || {
            call.service.as_ref().is_some_and(|service| self.is_exported(service, call.port, &caller.cluster))
        };
        if caller.cluster != *self.cluster() && !exported() {
            return Err(Reason::NotExported.into());
        }
        let here = |party: &Party, uid| {
            self.workload(uid).filter(|_| party.cluster == *self.cluster() && party.node == *self.node())
        };
        // What a pod sent before it finished must still arrive.
        let callee_is_gone = callee.cluster == *self.cluster() && self.workload(&call.to).is_none();
        here(caller, &call.from)
            .filter(|_| !callee_is_gone)
            .map_or(Ok(()), |pod| self.may_leave(pod, flow))?;
        match here(callee, &call.to) {
            Some(pod) if !fenced && pod.fence(call.port).is_some() => Err(Reason::TenantRouting.into()),
            pod => pod.map_or(Ok(()), |pod| self.may_enter(pod, flow).map(drop)),
        }
    }

    fn local_source(&self, caller: &Party, call: &Call) -> Result<IpAddr, Unadmitted> {
        let workload = self.workload(&call.from).ok_or(Unadmitted::UnknownCaller)?;
        if workload.pod.node.name != caller.node || workload.pod.identity != caller.identity {
            return Err(Reason::Misnamed.into());
        }
        self.address_of(workload, call).ok_or(Unadmitted::UnknownCaller)
    }

    pub(crate) fn address_of(&self, caller: &Workload, call: &Call) -> Option<IpAddr> {
        let claimed = || call.source.filter(|ip| self.is_vacant(*ip));
        let fits = |ip: &IpAddr| ip.is_ipv6() == call.ipv6;
        caller.ips.iter().copied().find(fits).or_else(claimed).filter(fits)
    }

    fn remote_source(&self, caller: &Party, call: &Call) -> Result<IpAddr, Unadmitted> {
        let peer = self.settings().peer(&caller.cluster).ok_or(Reason::NotAPeer)?;
        let service = call.service.as_ref().ok_or(Reason::NotExported)?;
        match self.routes(service).is_some_and(|routes| routes.exports(&call.to, call.port, &caller.cluster))
        {
            true if call.ipv6 => Ok(crate::stand_in::embed(peer.source).into()),
            true => Ok(peer.source.into()),
            // The caller's node hears last that a pod has left.
            false if self.has_left(&call.to) && self.is_exported(service, call.port, &caller.cluster) => {
                Err(Unadmitted::UnknownCallee)
            }
            false => Err(Reason::NotExported.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::*;
    use crate::{Audience, Peer, REMOTE_CALLERS, Readiness, Slice, Workload};

    fn admit(
        audience: Audience,
        change: impl FnOnce(&mut Party, &mut Identity, &mut Call),
    ) -> Result<String, Unadmitted> {
        let mut mesh = mesh(vec![Slice { audience, ..slice("home", &[("cart", Readiness::Ready)]) }]);
        let starting = Workload { ips: [].into(), ..workload("new", "10.244.1.4", true) };
        put_workloads(
            &mut mesh,
            [workload("cart", "10.244.1.2", true), workload("web", "10.244.1.3", true), starting],
        );
        let (web, cart) = (pod("web"), pod("cart"));
        let mut caller =
            Party { cluster: "home".parse().unwrap(), node: web.node.name.clone(), identity: web.identity };
        let mut call = Call {
            from: web.uid,
            to: cart.uid,
            port: 8080,
            service: Some(service().name),
            source: None,
            ipv6: false,
        };
        let mut callee = cart.identity;
        change(&mut caller, &mut callee, &mut call);
        let callee =
            Party { cluster: "home".parse().unwrap(), node: cart.node.name.clone(), identity: callee };
        mesh.admit(&Flow { fenced: false, caller, callee, call }).map(|permit| permit.source().to_string())
    }

    fn from(cluster: &str, audience: Audience, change: impl FnOnce(&mut Call)) -> Result<String, Unadmitted> {
        admit(audience, |caller, _, call| {
            caller.cluster = cluster.parse().unwrap();
            change(call);
        })
    }

    #[test]
    fn a_local_caller_appears_at_its_pod_ip_on_any_port() {
        assert_eq!(admit(Audience::Nobody, |_, _, call| call.port = 1).unwrap(), "10.244.1.3");
    }

    #[test]
    fn a_caller_may_claim_only_its_own_pods() {
        let denied = Err(Reason::Misnamed.into());
        assert_eq!(admit(Audience::Nobody, |caller, _, _| caller.node = "other".parse().unwrap()), denied);
        assert_eq!(admit(Audience::Nobody, |_, _, call| call.from = pod("cart").uid), denied);
        assert_eq!(admit(Audience::Nobody, |_, callee, _| *callee = pod("web").identity), denied);
        assert_eq!(
            admit(Audience::Nobody, |_, _, call| call.to = pod("gone").uid),
            Err(Unadmitted::UnknownCallee)
        );
    }

    #[test]
    fn a_starting_pod_may_claim_only_a_vacant_pod_address() {
        let claim = |name: &str, ip: &str| {
            admit(Audience::Nobody, |caller, _, call| {
                (caller.identity, call.from, call.source) =
                    (pod(name).identity, pod(name).uid, ip.parse().ok())
            })
            .ok()
        };
        assert_eq!(claim("new", "10.244.1.4").as_deref(), Some("10.244.1.4"));
        assert_eq!(claim("web", "10.244.1.4").as_deref(), Some("10.244.1.3"));
        for taken in ["10.244.1.3", "10.244.9.9", "127.0.0.1", "169.254.91.59"] {
            assert_eq!(claim("new", taken), None, "{taken}");
        }
    }

    #[test]
    fn a_peer_reaches_only_what_is_exported_to_it() {
        let denied = Err(Reason::NotExported.into());
        let only_west = Audience::Only(["west".parse().unwrap()].into());
        assert_eq!(
            from("east", Audience::AllPeers, |_| ()),
            Ok(Peer::named("east".parse().unwrap()).source.to_string())
        );
        assert!(from("west", only_west.clone(), |_| ()).is_ok());
        assert_eq!(from("east", only_west, |_| ()), denied);
        assert_eq!(from("east", Audience::Nobody, |_| ()), denied);
        assert_eq!(from("stranger", Audience::AllPeers, |_| ()), Err(Reason::NotAPeer.into()));
        assert_eq!(from("east", Audience::AllPeers, |call| call.port = 22), denied);
        assert_eq!(from("east", Audience::AllPeers, |call| call.service = None), denied);
        assert_eq!(from("east", Audience::AllPeers, |call| call.to = pod("web").uid), denied);
        let to_gone = |audience| from("east", audience, |call| call.to = pod("gone").uid);
        assert_eq!(
            [Audience::AllPeers, Audience::Nobody].map(to_gone),
            [Err(Unadmitted::UnknownCallee), denied]
        );
    }

    #[test]
    fn a_clusters_source_address_never_changes() {
        let source = Peer::named("uksouth".parse().unwrap()).source;
        assert!(REMOTE_CALLERS.contains(&source));
        assert_eq!(source.to_string(), "169.254.91.59");
    }
}
