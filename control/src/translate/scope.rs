//! One namespace's Kubernetes objects.

use std::collections::BTreeMap;

use causeway_model::{Name, http};

use super::links::Table;
use super::{ENABLED, tcp_ports};
use crate::objects::{self, Kind};
use crate::{custom, mcs};

#[derive(Debug, Default)]
pub struct Scope {
    pub namespace: Option<objects::Namespace>,
    pub pods: Table<objects::Pod>,
    pub services: BTreeMap<Name, objects::Service>,
    pub slices: Table<objects::EndpointSlice>,
    pub exports: BTreeMap<Name, objects::Export>,
    pub imports: BTreeMap<Name, objects::Import>,
    pub custom: custom::Objects,
}

impl Scope {
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &custom::Object> {
        custom::of_kind(&self.custom, kind)
    }

    /// The name, number and HTTP protocol of each TCP port of a Service or an import. `None` if it has no address.
    pub fn ports(&self, name: &Name, imported: bool) -> Option<Vec<(String, u16, Option<http::Protocol>)>> {
        if !imported {
            let spec = &self.services.get(name)?.spec;
            return spec
                .cluster_ips
                .iter()
                .chain([&spec.cluster_ip])
                .any(|ip| ip.0.is_some())
                .then(|| tcp_ports(spec).collect());
        }
        let ports =
            mcs::import(self.imports.get(name)?).filter(|import| import.ip.is_some())?.ports.into_iter();
        let tcp = ports.filter(|port| port.protocol == "TCP");
        Some(
            tcp.map(|port| {
                (port.name, port.port, port.app_protocol.as_deref().and_then(http::Protocol::named))
            })
            .collect(),
        )
    }

    /// Those of its pods and its endpoints.
    pub fn nodes(&self) -> impl Iterator<Item = Name> {
        let endpoints = self.slices.values().flat_map(|slice| &slice.endpoints);
        let of_endpoints = endpoints.filter_map(|endpoint| endpoint.node_name.clone().map(Name::from));
        self.pods.values().filter_map(|pod| pod.spec.node_name.clone()).chain(of_endpoints)
    }

    pub fn is_empty(&self) -> bool {
        let Self { namespace, pods, services, slices, exports, imports, custom } = self;
        let counts = [pods.len(), services.len(), slices.len(), exports.len(), imports.len(), custom.len()];
        namespace.is_none() && counts == [0; 6]
    }

    pub fn is_enrolled(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.metadata.label(ENABLED) == Some("true"))
    }
}
