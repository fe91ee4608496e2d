//! The few netfilter netlink messages that are needed per connection, where starting `nft` would be too slow.

use std::io::{self, Read};
use std::net::SocketAddrV4;
use std::sync::{Mutex, PoisonError};

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

use crate::rules::{PORT, TABLE};
use crate::{Syn, context};

// From linux/netfilter/nf_tables.h and nfnetlink_log.h.
const NFT: u16 = (libc::NFNL_SUBSYS_NFTABLES as u16) << 8;
const GET_TABLE: u16 = NFT | libc::NFT_MSG_GETTABLE as u16;
const ADD_ELEMENT: u16 = NFT | libc::NFT_MSG_NEWSETELEM as u16;
const DELETE_ELEMENT: u16 = NFT | libc::NFT_MSG_DELSETELEM as u16;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const LOG: u16 = (libc::NFNL_SUBSYS_ULOG as u16) << 8;
const LOG_PACKET: u16 = LOG | libc::NFULNL_MSG_PACKET as u16;
const LOG_CONFIG: u16 = LOG | libc::NFULNL_MSG_CONFIG as u16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const ACK: u16 = libc::NLM_F_ACK as u16;
const INET: u8 = libc::NFPROTO_INET as u8;

const MESSAGE_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const LARGEST_REPLY: usize = 16 << 10;

/// An element of one of the sets in [`crate::rules`].
#[derive(Debug, Clone, Copy)]
pub(crate) enum Element {
    Open(SocketAddrV4),
    Direct { from_port: u16, to: SocketAddrV4 },
    Before { from_port: u16, to: SocketAddrV4 },
}

/// Changes the sets of the namespace that it was opened in.
#[derive(Debug)]
pub(crate) struct Sets(Mutex<Socket>);

impl Sets {
    pub(crate) fn open() -> io::Result<Self> {
        netlink().map(Mutex::new).map(Self)
    }

    pub(crate) fn table_exists(&self) -> io::Result<bool> {
        match self.request(&message(GET_TABLE, ACK, INET, 0, &text(NFTA_TABLE_NAME, TABLE))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            other => other.map(|()| true).map_err(context("cannot use nftables")),
        }
    }

    pub(crate) fn add(&self, element: Element) -> io::Result<()> {
        self.change(ADD_ELEMENT, libc::NLM_F_CREATE as u16, element)
    }

    pub(crate) fn remove(&self, element: Element) -> io::Result<()> {
        match self.change(DELETE_ELEMENT, 0, element) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn change(&self, kind: u16, flags: u16, element: Element) -> io::Result<()> {
        // Each field of a concatenation is padded to four bytes.
        let port = |port: u16| (u32::from(port) << 16).to_be_bytes();
        let flow = |from, to: SocketAddrV4| [port(from), to.ip().octets(), port(to.port())].concat();
        let (set, key) = match element {
            Element::Open(to) => ("open", [to.ip().octets(), port(to.port())].concat()),
            Element::Direct { from_port, to } => ("direct", flow(from_port, to)),
            Element::Before { from_port, to } => ("before", flow(from_port, to)),
        };
        let elements = [NFTA_SET_ELEM_KEY, NFTA_LIST_ELEM, NFTA_SET_ELEM_LIST_ELEMENTS]
            .into_iter()
            .fold(attribute(NFTA_DATA_VALUE, &key), |inner, kind| attribute(kind | NESTED, &inner));
        let body =
            [text(NFTA_SET_ELEM_LIST_TABLE, TABLE), text(NFTA_SET_ELEM_LIST_SET, set), elements].concat();
        let batch = |edge: i32| message(edge as u16, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u16, &[]);
        let change = message(kind, flags | ACK, INET, 0, &body);
        self.request(&[batch(libc::NFNL_MSG_BATCH_BEGIN), change, batch(libc::NFNL_MSG_BATCH_END)].concat())
    }

    fn request(&self, request: &[u8]) -> io::Result<()> {
        exchange(&self.0.lock().unwrap_or_else(PoisonError::into_inner), request)
    }
}

/// A socket that receives the SYNs which the rules hold back.
pub(crate) fn listen_for_held() -> io::Result<Socket> {
    let socket = netlink()?;
    // Room for a burst of thousands; a SYN that overflows costs its sender a second. A user namespace
    // may not force the size, and gets what the system allows.
    let room = 4 << 20;
    setsockopt(&socket, sockopt::RcvBufForce, &room).or_else(|_| socket.set_recv_buffer_size(room))?;
    let bind = attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]);
    let whole_packets =
        attribute(libc::NFULA_CFG_MODE as u16, &[0, 0, 0, 0, libc::NFULNL_COPY_PACKET as u8, 0]);
    exchange(&socket, &message(LOG_CONFIG, ACK, 0, PORT, &[bind, whole_packets].concat()))
        .map_err(context("cannot listen to netfilter's log"))?;
    Ok(socket)
}

/// Reads from [`crate::Intake::held`], without blocking.
pub fn receive_held(mut socket: &Socket) -> io::Result<Vec<Syn>> {
    let mut buffer = [0; LARGEST_REPLY];
    let length = match socket.read(&mut buffer) {
        // Some were dropped. Their senders will try again.
        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => 0,
        other => other?,
    };
    let packets = messages(&buffer[..length]).filter(|(kind, _)| *kind == LOG_PACKET);
    let attributes =
        packets.flat_map(|(_, body)| attributes(body.get(NETFILTER_HEADER..).unwrap_or_default()));
    let payloads = attributes.filter(|(kind, _)| *kind == libc::NFULA_PAYLOAD as u16);
    Ok(payloads.filter_map(|(_, packet)| Syn::parse(packet)).collect())
}

fn netlink() -> io::Result<Socket> {
    Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::RAW.nonblocking(),
        Some(Protocol::from(libc::NETLINK_NETFILTER)),
    )
}

/// The kernel answers before `send` returns. Reading all it said leaves nothing for the next request to find.
fn exchange(mut socket: &Socket, request: &[u8]) -> io::Result<()> {
    socket.send(request)?;
    let mut buffer = [0; LARGEST_REPLY];
    let mut worst = None;
    while let Ok(length) = socket.read(&mut buffer) {
        let verdicts = messages(&buffer[..length]).filter(|(kind, _)| *kind == libc::NLMSG_ERROR as u16);
        worst = verdicts
            .filter_map(|(_, body)| body.first_chunk().copied().map(i32::from_ne_bytes))
            .chain(worst)
            .min();
    }
    match worst {
        Some(0) => Ok(()),
        Some(negative) => Err(io::Error::from_raw_os_error(negative.wrapping_neg())),
        None => Err(io::Error::other("netfilter did not answer")),
    }
}

fn message(kind: u16, flags: u16, family: u8, resource: u16, body: &[u8]) -> Vec<u8> {
    let length = (MESSAGE_HEADER + NETFILTER_HEADER + body.len()) as u32;
    let flags = flags | libc::NLM_F_REQUEST as u16;
    let sequence_and_port = [0; 8];
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        &[family, 0],
        &resource.to_be_bytes(),
        body,
    ]
    .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn messages(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, |&[a, b, c, d, e, f, ..]: &[u8; MESSAGE_HEADER]| {
        (u32::from_ne_bytes([a, b, c, d]) as usize, u16::from_ne_bytes([e, f]))
    })
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, |&[a, b, c, d]| (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d])))
}

/// Walks four-byte-aligned records whose header gives their whole length and their kind.
fn records<const HEADER: usize>(
    mut bytes: &[u8],
    header: fn(&[u8; HEADER]) -> (usize, u16),
) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (length, kind) = header(bytes.first_chunk()?);
        let body = bytes.get(HEADER..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}
