//! The proxy's hold on one pod.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, PoisonError};

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

use crate::netfilter::{Element, Tables, listen_for_held};
use crate::{Door, Netns, Query, Syn, Terms, probes, routing, rules, sockets};

/// The rules outlive this: without a proxy, the pod's captured connections are refused.
#[derive(Debug)]
pub struct Capture {
    netns: Netns,
    ips: Vec<IpAddr>,
    tables: Tables,
    /// For IPv4, and for IPv6 if the pod has that.
    raw: Vec<Socket>,
    listeners: Vec<SocketAddr>,
    applied: Mutex<Applied>,
}

/// What the kernel should have.
#[derive(Debug)]
struct Applied {
    terms: Terms,
    /// Connections older than the rules.
    before: Vec<Element>,
    generation: Vec<u8>,
    fingerprint: u64,
}

/// Where the pod's outbound connections and `clusterset.local` queries arrive.
#[derive(Debug)]
pub struct Intake {
    pub listeners: Vec<Socket>,
    pub held: Socket,
}

impl Intake {
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            listeners: self.listeners.iter().map(Socket::try_clone).collect::<Result<_, _>>()?,
            held: self.held.try_clone()?,
        })
    }

    /// In the calling thread's namespace.
    fn open(families: &[IpAddr]) -> io::Result<Self> {
        Ok(Self {
            listeners: families.iter().copied().map(sockets::listen).collect::<Result<_, _>>()?,
            held: listen_for_held()?,
        })
    }
}

impl Capture {
    /// Blocks while `nft` runs. Connections that the pod already has carry on untouched. `inherited` is
    /// from a proxy that is still running.
    pub fn install(
        netns: Netns,
        ips: Vec<IpAddr>,
        terms: &Terms,
        inherited: Option<&Intake>,
    ) -> io::Result<(Self, Intake)> {
        let families = &routing::FAMILIES[..if ips.iter().any(IpAddr::is_ipv6) { 2 } else { 1 }];
        let (tables, raw, intake) = netns.enter(|| {
            // First, so that a connection made the instant the rules appear waits instead of failing.
            let intake = inherited.map_or_else(|| Intake::open(families), Intake::try_clone)?;
            let raw = |ip: &IpAddr| {
                Socket::new(
                    Domain::for_address((*ip, 0).into()),
                    Type::RAW.nonblocking(),
                    Some(Protocol::from(libc::IPPROTO_RAW)),
                )
            };
            let raw = families.iter().map(raw).collect::<io::Result<_>>()?;
            Ok((Tables::open()?, raw, intake))
        })?;
        intake.listeners.iter().try_for_each(sockets::limit_unread)?;
        let address =
            |(ip, listener): (&IpAddr, _)| sockets::port(listener).map(|port| SocketAddr::new(*ip, port));
        let listeners = families.iter().zip(&intake.listeners).map(address).collect::<io::Result<_>>()?;
        let captured_before = tables.table_exists()?;
        let applied = Mutex::new(Applied {
            terms: terms.clone(),
            before: Vec::new(),
            generation: Vec::new(),
            fingerprint: 0,
        });
        let capture = Self { netns, ips, tables, raw, listeners, applied };
        capture.update(terms)?;
        if !captured_before {
            let before = capture
                .netns
                .enter(|| sockets::connections(families.len()))?
                .into_iter()
                .filter(|(_, to)| to.is_ipv4() || families.len() > 1)
                .map(|(from_port, to)| Element::Before { from_port, to });
            let mut applied = capture.applied.lock().unwrap_or_else(PoisonError::into_inner);
            applied.before = before.collect();
            applied.before.iter().try_for_each(|element| capture.tables.add(*element))?;
        }
        capture.tables.lock()?;
        Ok((capture, intake))
    }

    /// Blocks while `nft` runs.
    pub fn update(&self, terms: &Terms) -> io::Result<()> {
        let mut applied = self.applied.lock().unwrap_or_else(PoisonError::into_inner);
        applied.terms = terms.clone();
        self.apply(&mut applied)
    }

    /// Puts the rules back if they are not as they were left, and returns whether it had to. Routes
    /// cost more to check, and can leak nothing, so that is optional.
    pub fn repair(&self, routes_too: bool) -> io::Result<bool> {
        let mut applied = self.applied.lock().unwrap_or_else(PoisonError::into_inner);
        let generation = self.tables.generation()?;
        let damaged = generation != applied.generation && self.tables.fingerprint()? != applied.fingerprint;
        if damaged {
            self.apply(&mut applied)?;
        }
        applied.generation = generation;
        if routes_too {
            self.netns.enter(|| self.route_inward())?;
            self.mark_probes(&applied.terms)?;
        }
        Ok(damaged)
    }

    fn apply(&self, applied: &mut Applied) -> io::Result<()> {
        // Until this succeeds, the rules count as damaged.
        applied.fingerprint = 0;
        // The door closes even if probes then cannot pass.
        let (terms, prober) = (&applied.terms, self.mark_probes(&applied.terms));
        self.netns.enter(|| {
            self.route_inward()?;
            rules::apply(terms, &self.listeners, prober.as_deref().unwrap_or_default())?;
            match terms.door.as_ref().is_some_and(|door| door.enforced) {
                true => rules::shut(&sockets::ports_with_callers(self.listeners.len())?),
                false => Ok(()),
            }
        })?;
        applied.before.iter().try_for_each(|element| self.tables.add(*element))?;
        prober?;
        self.record(applied)
    }

    fn mark_probes(&self, terms: &Terms) -> io::Result<Vec<IpAddr>> {
        self.ips
            .iter()
            .copied()
            .filter(|_| terms.door.as_ref().is_some_and(Door::needs_probe_route))
            .map(probes::mark)
            .collect()
    }

    fn route_inward(&self) -> io::Result<()> {
        routing::set(true, self.listeners.iter().map(SocketAddr::ip))
    }

    fn record(&self, applied: &mut Applied) -> io::Result<()> {
        // A flush in the meantime must not become the state to keep.
        applied.fingerprint = self.tables.fingerprint()?;
        if !self.tables.table_exists()? {
            applied.fingerprint = 0;
        }
        Ok(())
    }

    /// Stops any rules that the pod has from capturing new connections. Blocks while `nft` runs.
    pub fn release_pod(netns: &Netns, ips: &[IpAddr], terms: &Terms) -> io::Result<()> {
        let families =
            routing::FAMILIES.into_iter().filter(|any| any.is_ipv4() || ips.iter().any(IpAddr::is_ipv6));
        let listeners: Vec<_> = families.map(|ip| SocketAddr::new(ip, rules::PORT)).collect();
        netns.enter(|| {
            if Tables::open()?.table_exists()? { rules::apply(terms, &listeners, &[]) } else { Ok(()) }
        })
    }

    /// Removes every trace from the pod.
    pub fn erase(netns: &Netns) -> io::Result<()> {
        netns.enter(|| Tables::open()?.delete_table().and_then(|()| routing::set(false, routing::FAMILIES)))
    }

    /// The pod's address of one family.
    pub fn ip(&self, ipv6: bool) -> Option<IpAddr> {
        self.ips.iter().copied().find(|ip| ip.is_ipv6() == ipv6)
    }

    pub fn answer(&self, query: &Query, message: &[u8]) -> io::Result<()> {
        self.inject(&query.reply(message), query.from)
    }

    /// Lets a held SYN reach the listener. Later ones to the same destination will not be held.
    pub fn admit(&self, syn: &Syn) -> io::Result<()> {
        self.tables.add(Element::Open(syn.to))?;
        // If its first try left before the address was captured, conntrack will not redirect it any more.
        self.inject(&syn.repeated(), syn.to).or_else(|_| self.refuse(syn))
    }

    /// Lets a held SYN, and its connection, leave the pod untouched.
    pub fn release(&self, syn: &Syn) -> io::Result<()> {
        self.tables.add(Element::Direct { from_port: syn.from.port(), to: syn.to })?;
        self.inject(&syn.repeated(), syn.to)
    }

    /// Makes the application's `connect` fail as it would at a closed port.
    pub fn refuse(&self, syn: &Syn) -> io::Result<()> {
        self.inject(&syn.refusal(), syn.from)
    }

    /// Holds SYNs to `destination` again, after it failed to answer.
    pub fn hold(&self, destination: SocketAddr) -> io::Result<()> {
        self.tables.remove(Element::Open(destination))
    }

    fn inject(&self, packet: &[u8], to: SocketAddr) -> io::Result<()> {
        self.raw
            .get(usize::from(to.is_ipv6()))
            .ok_or(io::ErrorKind::Unsupported)?
            .send_to(packet, &SocketAddr::new(to.ip(), 0).into())
            .map(drop)
    }

    /// An unconnected socket that reaches only this pod, whatever it dials, and appears to come from `source`.
    pub fn socket_into_pod(&self, source: IpAddr) -> io::Result<Socket> {
        let socket = self.socket(source)?;
        sockets::limit_unread(&socket)?;
        sockets::make_transparent(&socket, source)?;
        socket.set_mark(rules::INWARD)?;
        // Leaves the choice of port to `connect`, which may share one between destinations.
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
        Ok(socket)
    }

    /// An unconnected socket that may dial `to` from this pod without being captured.
    pub fn socket_out_of_pod(&self, to: SocketAddr) -> io::Result<Socket> {
        let socket = self.socket(to.ip())?;
        socket.set_reuse_address(true)?;
        let any = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.bind(&SocketAddr::new(any, 0).into())?;
        let from_port = sockets::port(&socket)?;
        self.tables.add(Element::Direct { from_port, to })?;
        Ok(socket)
    }

    fn socket(&self, like: IpAddr) -> io::Result<Socket> {
        let socket = self.netns.enter(|| sockets::tcp(like))?;
        sockets::face_application(&socket)?;
        Ok(socket)
    }
}
