//! The policy route that sends marked packets to the pod's loopback.

use std::io;
use std::net::Ipv4Addr;

use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::packet_route::rule::RuleAction;

use crate::rules::INWARD;

const TABLE: u32 = 133;
const PRIORITY: u32 = 100;
/// The loopback device has this index in every namespace.
const LOOPBACK: u32 = 1;

/// Applies to the calling thread's network namespace, and is harmless to repeat.
pub(crate) fn apply() -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .output_interface(LOOPBACK)
            .table_id(TABLE);
        added(handle.route().add(route.build()).execute().await)?;
        let rule = handle.rule().add().v4().fw_mark(INWARD).priority(PRIORITY);
        added(rule.action(RuleAction::ToTable).table_id(TABLE).execute().await)
    })
}

fn added(result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    match result {
        Err(rtnetlink::Error::NetlinkError(error))
            if error.to_io().kind() == io::ErrorKind::AlreadyExists =>
        {
            Ok(())
        }
        other => {
            other.map_err(|error| io::Error::other(format!("cannot add the pod's policy route: {error}")))
        }
    }
}
