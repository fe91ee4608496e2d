//! Running the source's end of a tunnel: its I/O, and the checks that tune, replace and close it.

use std::io;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use causeway_model::carriage::{Carriage, Way};
use causeway_model::upkeep::{self, Upkeep};
use h2::client::Connection;

use super::client::{Leaving, Tunnel};
use super::pulse::Vitals;
use super::queue::Queued;
use super::quic;
use super::tcp::Link;
use crate::worker::Worker;

pub(super) enum Driver {
    Http(Box<Connection<Link, Queued>>, Link),
    Quic(Box<quic::Tuner>),
}

impl Driver {
    /// Runs until the tunnel closes.
    pub async fn run(self, worker: &'static Worker, tunnel: &Rc<Tunnel>) -> io::Result<()> {
        let _counted = worker.node.metrics.tunnel(&tunnel.key.callee.cluster, &tunnel.passage);
        let _in_use = tunnel.pedigree.use_roots(worker.node);
        match self {
            Self::Http(mut connection, link) => {
                let mut pings = connection.ping_pong();
                let check = async |ping| {
                    if let Some(pings) = pings.as_mut().filter(|_| ping) {
                        // The link notes the answer. h2 only needs the last one collected, and refuses a second in flight.
                        let _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
                        let _ = pings.send_ping(h2::Ping::opaque());
                    }
                    Ok(link.check())
                };
                tokio::select! {
                    biased;
                    result = link.drive(connection) => result,
                    result = keep_up(worker, tunnel, check) => result.inspect_err(|_| link.abort()),
                }
            }
            Self::Quic(mut tuner) => {
                let connection = tuner.connection.clone();
                let closed = async {
                    if connection.accept_uni().await.is_ok() {
                        tunnel.sent_away.set(true);
                        tunnel.retire(Leaving::All);
                    }
                    connection.closed().await
                };
                tokio::select! {
                    error = closed => quic::ended(error),
                    result = keep_up(worker, tunnel, async |_| tuner.check(&tunnel.pulse).await) => result,
                }
            }
        }
    }
}

/// `check` is told whether a ping is due.
async fn keep_up(
    worker: &'static Worker,
    tunnel: &Rc<Tunnel>,
    mut check: impl AsyncFnMut(bool) -> io::Result<Vitals>,
) -> io::Result<()> {
    let (Tunnel { pulse, path, lifetime, passage, .. }, mut wanted) = (&**tunnel, tunnel.path.passage());
    let (mut troubled, mut stuck_since, mut bulk_before, mut too_large_since, mut ping) =
        (false, None, false, None, false);
    let (node, mut trust, mut role) =
        (worker.node, worker.node.trust.changed.subscribe(), worker.node.succession.role.subscribe());
    let is_tcp = passage.way != Way::Quic;
    loop {
        let (is_stale, superseded) = (tunnel.pedigree.check(node)?, node.succession.successor().is_some());
        tunnel.set_superseded(superseded);
        // The last one may have been answered meanwhile.
        ping &= !upkeep::is_busy(pulse.heard().min(pulse.spoke()), Instant::now());
        let (vitals, now) = (check(ping).await?, Instant::now());
        // It holds for the whole of a silence. QUIC has its own pings.
        if is_tcp && upkeep::is_busy(pulse.heard(), now) {
            tunnel.ping_after.set(upkeep::ping_interval(worker.pool.size() * node.config.workers.get()));
        }
        let ping_after = tunnel.ping_after.get();
        let (streams, opens, bulk) =
            (pulse.streams(), tunnel.opens.take(), Rc::strong_count(&tunnel.bulk) - 1);
        if streams > 0 {
            tunnel.used.set(now);
        }
        // A bulk flow fills queues by itself, whatever carries it.
        if streams.max(opens) > 1 && bulk == 0 && vitals.packets > 0 {
            path.tell(|carriage| carriage.carried(vitals.packets, vitals.lost));
        }
        if vitals.shrunk {
            path.doubt_mtu();
        }
        if vitals.lacks_bbr {
            path.tell(Carriage::lacks_bbr);
        }

        // Either end may be the one whose large packets vanish. The far one says so, or just falls silent.
        stuck_since = vitals.stuck.then(|| stuck_since.unwrap_or(now));
        let stalled_since = stuck_since
            .or(upkeep::is_overdue(pulse.heard(), pulse.spoke(), now, ping_after).then(|| pulse.heard()));
        if is_tcp
            && (stalled_since.is_some() || tunnel.is_sent_away())
            && !std::mem::replace(&mut troubled, true)
        {
            path.doubt_mtu();
        }
        let latest = wanted.borrow_and_update().clone();
        too_large_since = (is_tcp
            && latest.way == passage.way
            && latest.epoch != passage.epoch
            && latest.mtu < passage.mtu)
            .then(|| too_large_since.unwrap_or(now));
        if upkeep::is_beyond_draining(too_large_since, stalled_since, now) {
            return Err(io::Error::other(
                "the path's MTU has fallen, and its last packets cannot get through",
            ));
        }

        let (retire, check_at);
        (ping, retire, check_at) =
            match lifetime.upkeep(now, pulse.heard(), pulse.spoke(), tunnel.used.get(), ping_after) {
                Upkeep::Close(reason) => return Err(io::Error::other(reason)),
                Upkeep::Keep { ping, retire, check_at } => (ping, retire, check_at),
            };
        let outdated = is_stale || latest != *passage || (troubled && stalled_since.is_none());
        // QUIC's streams do not wait for each other, and on a short path nobody waits long.
        let in_the_way = std::mem::replace(&mut bulk_before, bulk > 0)
            && bulk > 0
            && (streams > bulk || opens > 0)
            && is_tcp
            && pulse.reach() > 0;
        // Left until it is idle, it would hold up a rotation.
        let caller_is_gone = is_stale && streams == 0 && !node.holds_certificate_for(&tunnel.key.caller);
        if retire
            || caller_is_gone
            || (superseded && now > tunnel.used.get() + Duration::from_secs(1))
            || latest.epoch != passage.epoch
            || tunnel.is_sent_away()
            || ((outdated || streams == 0) && tunnel.leaving.get() != Leaving::None)
        {
            tunnel.retire(Leaving::All);
        } else if (outdated || in_the_way) && path.is_good() && !superseded {
            worker.pool.replace(worker, tunnel, if outdated { Leaving::All } else { Leaving::AllButBulk });
        }
        // h2 closes by itself, once it has sent all that it holds.
        if !is_tcp && streams == 0 && tunnel.leaving.get() != Leaving::None {
            return Ok(());
        }
        tokio::select! {
            () = pulse.next_check(vitals.unsettled || ping || outdated || troubled || superseded, check_at) => {}
            _ = wanted.changed() => {}
            _ = trust.changed() => {}
            _ = role.changed() => {}
        }
    }
}
