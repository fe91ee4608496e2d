//! Whether a destination node lets a call through to one of its pods.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::{ClusterName, Identity, Mesh, NodeName, PodUid, ServiceName};

/// One end of a connection, as proven by its certificate or by its being on this node.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Party {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub identity: Identity,
}

/// What a caller asks for. None of it is trusted.
#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    pub from: PodUid,
    pub to: PodUid,
    pub port: u16,
    pub service: Option<ServiceName>,
    /// The calling pod's address, which the kubelet reports only once all its containers have started.
    pub source: Option<Ipv4Addr>,
}

/// Proof that a call was admitted. Dialling a pod takes one.
#[derive(Debug)]
pub struct Permit {
    source: IpAddr,
    port: u16,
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
}

impl Mesh {
    /// `callee` is the identity that the caller believes it has reached on `node`.
    pub fn admit(
        &self,
        node: &NodeName,
        caller: &Party,
        callee: &Identity,
        call: &Call,
    ) -> Result<Permit, Refusal> {
        let source = match caller.cluster == *self.cluster() {
            true => self.local_source(caller, call)?,
            false => self.remote_source(caller, call)?,
        };
        let workload =
            self.workload(&call.to).filter(|workload| workload.enrolled).ok_or(Refusal::Unavailable)?;
        let local_caller =
            self.workload(&call.from).filter(|_| caller.cluster == *self.cluster()).map(Arc::as_ref);
        let as_addressed = workload.pod.node.name == *node && workload.pod.identity == *callee;
        if !as_addressed || !self.may_enter(workload, call.port, local_caller, source) {
            return Err(Refusal::Denied);
        }
        Ok(Permit { source, port: call.port })
    }

    fn local_source(&self, caller: &Party, call: &Call) -> Result<IpAddr, Refusal> {
        let workload = self.workload(&call.from).ok_or(Refusal::Unavailable)?;
        if workload.pod.node.name != caller.node || workload.pod.identity != caller.identity {
            return Err(Refusal::Denied);
        }
        let claimed = || call.source.map(IpAddr::V4).filter(|ip| self.is_vacant(*ip));
        workload.ips.iter().copied().find(IpAddr::is_ipv4).or_else(claimed).ok_or(Refusal::Unavailable)
    }

    fn remote_source(&self, caller: &Party, call: &Call) -> Result<IpAddr, Refusal> {
        let peer = self.settings().peer(&caller.cluster).ok_or(Refusal::Denied)?;
        let routes = call.service.as_ref().and_then(|service| self.routes(service));
        match routes.is_some_and(|routes| routes.exports(&call.to, call.port, &caller.cluster)) {
            true => Ok(peer.source.into()),
            false => Err(Refusal::Denied),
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
    ) -> Result<String, Refusal> {
        let mut mesh = mesh(vec![Slice { audience, ..slice("home", &[("cart", Readiness::Ready)]) }]);
        let starting = Workload { ips: Vec::new(), ..workload("new", "10.244.1.4", true) };
        put_workloads(
            &mut mesh,
            [workload("cart", "10.244.1.2", true), workload("web", "10.244.1.3", true), starting],
        );
        let (web, cart) = (pod("web"), pod("cart"));
        let mut caller =
            Party { cluster: "home".parse().unwrap(), node: web.node.name, identity: web.identity };
        let mut call =
            Call { from: web.uid, to: cart.uid, port: 8080, service: Some(service().name), source: None };
        let mut callee = cart.identity;
        change(&mut caller, &mut callee, &mut call);
        mesh.admit(&cart.node.name, &caller, &callee, &call).map(|permit| permit.source().to_string())
    }

    fn from(cluster: &str, audience: Audience, change: impl FnOnce(&mut Call)) -> Result<String, Refusal> {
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
        let denied = Err(Refusal::Denied);
        assert_eq!(admit(Audience::Nobody, |caller, _, _| caller.node = "other".parse().unwrap()), denied);
        assert_eq!(admit(Audience::Nobody, |_, _, call| call.from = pod("cart").uid), denied);
        assert_eq!(admit(Audience::Nobody, |_, callee, _| *callee = pod("web").identity), denied);
        assert_eq!(
            admit(Audience::Nobody, |_, _, call| call.to = pod("gone").uid),
            Err(Refusal::Unavailable)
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
        let denied = Err(Refusal::Denied);
        let only_west = Audience::Only(["west".parse().unwrap()].into());
        assert_eq!(
            from("east", Audience::AllPeers, |_| ()),
            Ok(Peer::named("east".parse().unwrap()).source.to_string())
        );
        assert!(from("west", only_west.clone(), |_| ()).is_ok());
        assert_eq!(from("east", only_west, |_| ()), denied);
        assert_eq!(from("east", Audience::Nobody, |_| ()), denied);
        assert_eq!(from("stranger", Audience::AllPeers, |_| ()), denied);
        assert_eq!(from("east", Audience::AllPeers, |call| call.port = 22), denied);
        assert_eq!(from("east", Audience::AllPeers, |call| call.service = None), denied);
        assert_eq!(from("east", Audience::AllPeers, |call| call.to = pod("web").uid), denied);
    }

    #[test]
    fn a_clusters_source_address_never_changes() {
        let source = Peer::named("uksouth".parse().unwrap()).source;
        assert!(REMOTE_CALLERS.contains(&source));
        assert_eq!(source.to_string(), "169.254.91.59");
    }
}
