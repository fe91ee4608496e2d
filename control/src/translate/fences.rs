//! Which of a pod's ports serve a Service with `tenantRouting`.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use causeway_model::Name;
use causeway_model::http::Protocol;
use causeway_model::http::tenancy::TenantRouting;

use super::links::Linked;
use super::steering::Steering;
use super::{SERVICE_NAME, Scope};
use crate::objects::{self, PortReference};
use crate::policy::traffic::TargetKind;

/// By Service.
#[derive(Default)]
pub struct Fences(BTreeMap<Name, Arc<TenantRouting>>);

impl Fences {
    pub fn new(scope: &Scope, steering: &Steering) -> Self {
        let fence = |name: &Name| {
            let routing = [TargetKind::Service, TargetKind::ServiceImport]
                .into_iter()
                .find_map(|kind| steering.traffic(&steering.stable, kind, name).tenants)?;
            Some((name.clone(), routing))
        };
        Self(scope.services.keys().filter_map(fence).collect())
    }

    pub fn cover(&self, service: &Name) -> bool {
        self.0.contains_key(service)
    }

    /// It goes by the selector too, so that a pod is fenced before any slice lists it.
    pub fn of(&self, pod: &objects::Pod, scope: &Scope) -> Box<[(u16, Arc<TenantRouting>)]> {
        let (mut ports, slices) =
            (BTreeMap::new(), LazyCell::new(|| Vec::from_iter(scope.slices.at(pod.links()))));
        for (service, routing) in &self.0 {
            let Some(objects::Service { spec, .. }) = scope.services.get(service) else { continue };
            let is_selected = !spec.selector.is_empty()
                && spec.selector.iter().all(|(key, value)| pod.metadata.label(key) == Some(value));
            let has_address = |ip| pod.ips().any(|own| own == ip);
            let is_it = |endpoint: &objects::Endpoint| match endpoint.target_ref.kind == "Pod" {
                true => endpoint.target_ref.name == pod.metadata.name.as_str(),
                false => endpoint.addresses.iter().copied().any(has_address),
            };
            for port in spec
                .ports
                .iter()
                .filter(|port| port.app_protocol.as_deref().and_then(Protocol::named).is_some())
            {
                let by_selector = match &port.target_port {
                    _ if !is_selected => None,
                    None => Some(port.port.get()),
                    Some(PortReference::Number(number)) => Some(*number),
                    Some(PortReference::Name(name)) => {
                        pod.spec.all_containers().find_map(|container| container.tcp_port(name))
                    }
                };
                let listing = slices.iter().filter(|slice| {
                    let is_its = slice.metadata.label(SERVICE_NAME) == Some(service.as_str());
                    by_selector.is_none() && is_its && slice.endpoints.iter().any(is_it)
                });
                let listed = listing
                    .flat_map(|slice| &slice.ports)
                    .filter(|target| target.name == port.name)
                    .filter_map(|target| target.port);
                for number in by_selector.into_iter().chain(listed) {
                    ports.entry(number).or_insert(routing.clone());
                }
            }
        }
        ports.into_iter().collect()
    }
}
