//! Netfilter's log, by which held packets reach the proxy.

use std::io::{self, Read};

use nix::libc;
use socket2::Socket;

use super::{
    ACK, LARGEST_REPLY, NETFILTER_HEADER, attribute, attributes, exchange, message, messages, netlink,
};
use crate::door::UNWELCOME;
use crate::rules::PORT;
use crate::{Held, context};

const LOG: u16 = (libc::NFNL_SUBSYS_ULOG as u16) << 8;
const LOG_PACKET: u16 = LOG | libc::NFULNL_MSG_PACKET as u16;
const LOG_CONFIG: u16 = LOG | libc::NFULNL_MSG_CONFIG as u16;

/// A socket that receives the packets which the rules hold back.
pub(crate) fn listen_for_held() -> io::Result<Socket> {
    let socket = netlink()?;
    // Room for a burst of thousands; a SYN that overflows costs its sender a second. A user namespace
    // may not force the size, and gets what the system allows.
    let room = 4 << 20;
    crate::sockets::set_receive_room(&socket, room)?;
    let bind = attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]);
    let whole_packets =
        attribute(libc::NFULA_CFG_MODE as u16, &[0, 0, 0, 0, libc::NFULNL_COPY_PACKET as u8, 0]);
    exchange(&socket, &message(LOG_CONFIG, ACK, 0, PORT, &[bind, whole_packets].concat()))
        .map_err(context("cannot listen to netfilter's log"))?;
    Ok(socket)
}

/// Reads from [`crate::Intake::held`], without blocking.
pub fn receive_held(mut socket: &Socket) -> io::Result<Vec<Held>> {
    let mut buffer = [0; LARGEST_REPLY];
    let length = match socket.read(&mut buffer) {
        // Some were dropped. Their senders will try again.
        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => 0,
        other => other?,
    };
    let packets = messages(&buffer[..length]).filter(|(kind, _)| *kind == LOG_PACKET);
    let held = packets.filter_map(|(_, body)| {
        let field = |wanted: i32| {
            attributes(body.get(NETFILTER_HEADER..)?)
                .find(|(kind, _)| *kind == wanted as u16)
                .map(|(_, value)| value)
        };
        let unwelcome =
            field(libc::NFULA_PREFIX).is_some_and(|prefix| prefix.starts_with(UNWELCOME.as_bytes()));
        field(libc::NFULA_PAYLOAD).and_then(if unwelcome { Held::unwelcome } else { Held::parse })
    });
    Ok(held.collect())
}
