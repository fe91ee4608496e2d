//! Telling the kubelet's probes from other traffic with the node's address, such as a masqueraded NodePort's.
//!
//! A route on the node sends root's own packets to a pod with a TTL of 255, which no forwarded packet can have.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use futures_util::{Stream, TryStreamExt};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteScope,
};
use rtnetlink::packet_route::rule::{RuleMessage, RuleUidRange};

use crate::context;
use crate::routing::{self, FAMILIES, done, route, with_handle};

const TABLE: u32 = 134;
/// The metric marks the routes as the mesh's, in case anything else uses the table.
const OURS: [RouteAttribute; 2] = [RouteAttribute::Table(TABLE), RouteAttribute::Priority(15001)];
pub(crate) const TTL: u32 = 255;

/// Returns the address that probes of `pod` come from. It is harmless to repeat.
pub(crate) fn mark(pod: IpAddr) -> io::Result<IpAddr> {
    with_handle(async |handle| {
        let (mut route, prefix) = (route(pod), if pod.is_ipv4() { 32 } else { 128 });
        route.header.destination_prefix_length = prefix;
        // As anyone but root, to find the network's own route.
        let mut question = RouteMessageBuilder::<IpAddr>::new().destination_prefix(pod, prefix).build();
        question.attributes.push(RouteAttribute::Uid(1));
        let answers = handle.route().lookup(question).map_err(io::Error::other)?.execute();
        let usual = list(answers).await?.pop().unwrap_or_default().attributes;

        let source = usual.iter().find_map(|each| {
            if let RouteAttribute::PrefSource(source) = each { ip_of(source) } else { None }
        });
        let source = source.ok_or_else(|| io::Error::other("the node has no address to reach it from"))?;
        match usual.iter().any(|each| matches!(each, RouteAttribute::Gateway(_))) {
            true => route.header.flags = RouteFlags::OnLink,
            false => route.header.scope = RouteScope::Link,
        }
        let way = usual.into_iter().filter(|each| {
            matches!(
                each,
                RouteAttribute::Oif(_) | RouteAttribute::Gateway(_) | RouteAttribute::PrefSource(_)
            )
        });
        let own = [
            RouteAttribute::Destination(pod.into()),
            RouteAttribute::Metrics(vec![RouteMetric::HopLimit(TTL)]),
        ];
        route.attributes = way.chain(OURS).chain(own).collect();
        done(handle.route().replace(route).execute().await)?;
        done(handle.rule().add(rule(pod)).execute().await).map(|()| source)
    })
    .map_err(context(format_args!("cannot route the kubelet's probes to {pod}")))
}

/// Removes the routes of all other pods, and with the last of a family its rule.
pub fn keep_probe_routes(pods: &BTreeSet<IpAddr>) -> io::Result<()> {
    let is_stale = |route: &RouteMessage| {
        let wanted = |each: &RouteAttribute| matches!(each, RouteAttribute::Destination(to) if ip_of(to).is_some_and(|ip| pods.contains(&ip)));
        OURS.iter().all(|ours| route.attributes.contains(ours)) && !route.attributes.iter().any(wanted)
    };
    with_handle(async |handle| {
        for route in list(handle.route().dump().execute()).await?.into_iter().filter(is_stale) {
            done(handle.route().del(route).execute().await)?;
        }
        for any in FAMILIES.into_iter().filter(|any| !pods.iter().any(|ip| ip.is_ipv4() == any.is_ipv4())) {
            done(handle.rule().del(rule(any)).execute().await)?;
        }
        Ok(())
    })
    .map_err(context("cannot remove the routes for the kubelet's probes"))
}

fn rule(like: IpAddr) -> RuleMessage {
    routing::rule(like, TABLE).input_interface("lo").uid_range(RuleUidRange::new(0, 0)).build()
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}

async fn list(
    routes: impl Stream<Item = Result<RouteMessage, rtnetlink::Error>>,
) -> io::Result<Vec<RouteMessage>> {
    routes.try_collect().await.map_err(io::Error::other)
}
