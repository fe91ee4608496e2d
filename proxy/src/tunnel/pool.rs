//! One worker's tunnels. Connections that want the same one share a single handshake, and its failure.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;
use tokio::time::sleep;

use super::client::Leaving;
use super::driver::Driver;
use super::{Key, Tunnel};
use crate::fair;
use crate::worker::Worker;

/// Bounds the handshakes, and the connections, that a succession of bulk flows can cause.
const REPLACEMENT_PAUSE: Duration = Duration::from_secs(2);

type Outcome = Result<Rc<Tunnel>, Rc<str>>;
type Slot = Rc<SetOnce<Outcome>>;

#[derive(Default)]
pub struct Pool {
    slots: RefCell<HashMap<Key, Slot>>,
    being_replaced: RefCell<HashSet<Key>>,
}

impl Pool {
    pub async fn get(&self, worker: &'static Worker, key: Key) -> Outcome {
        self.slot(worker, key).wait().await.clone()
    }

    /// Makes the tunnel if need be, and keeps it from closing as idle.
    pub fn warm(&self, worker: &'static Worker, key: Key) {
        self.slot(worker, key);
    }

    pub(super) fn size(&self) -> usize {
        self.slots.borrow().len()
    }

    pub fn is_warm(&self, key: &Key) -> bool {
        self.slots
            .borrow()
            .get(key)
            .is_some_and(|slot| matches!(slot.get(), Some(Ok(tunnel)) if tunnel.is_alive()))
    }

    /// `old` goes on taking streams until its successor is ready.
    pub(super) fn replace(&self, worker: &'static Worker, old: &Rc<Tunnel>, leaving: Leaving) {
        if old.leaving.get() != Leaving::None || !self.being_replaced.borrow_mut().insert(old.key.clone()) {
            return;
        }
        let (key, old) = (old.key.clone(), Rc::downgrade(old));
        fair::spawn(async move {
            let connected = Tunnel::connect(worker, &key).await;
            if let Some((old, (tunnel, driver))) =
                old.upgrade().filter(|old| old.leaving.get() == Leaving::None).zip(connected.ok())
            {
                tunnel.used.set(old.used.get());
                old.retire(leaving);
                let (tunnel, slot) = (Rc::new(tunnel), Slot::default());
                let _ = slot.set(Ok(tunnel.clone()));
                worker.pool.slots.borrow_mut().insert(key.clone(), slot.clone());
                fair::spawn(run(worker, tunnel, driver, slot));
            }
            sleep(if leaving == Leaving::All { REPLACEMENT_PAUSE / 4 } else { REPLACEMENT_PAUSE }).await;
            worker.pool.being_replaced.borrow_mut().remove(&key);
        });
    }

    fn slot(&self, worker: &'static Worker, key: Key) -> Slot {
        let mut slots = self.slots.borrow_mut();
        if let Some(slot) = slots.get(&key) {
            match slot.get() {
                Some(Ok(tunnel)) if tunnel.is_spent() => {
                    if tunnel.is_sent_away() {
                        tunnel.path.doubt_mtu();
                    }
                    tunnel.retire(Leaving::All);
                }
                outcome => {
                    outcome.into_iter().flatten().for_each(|tunnel| tunnel.used.set(Instant::now()));
                    return slot.clone();
                }
            }
        }
        let slot = Slot::default();
        slots.insert(key.clone(), slot.clone());
        fair::spawn(fill(worker, key, slot.clone()));
        slot
    }

    fn vacate(&self, key: &Key, slot: &Slot) {
        let mut slots = self.slots.borrow_mut();
        if slots.get(key).is_some_and(|current| Rc::ptr_eq(current, slot)) {
            slots.remove(key);
        }
    }
}

async fn fill(worker: &'static Worker, key: Key, slot: Slot) {
    match Tunnel::connect(worker, &key).await {
        Ok((tunnel, driver)) => {
            let tunnel = Rc::new(tunnel);
            let _ = slot.set(Ok(tunnel.clone()));
            run(worker, tunnel, driver, slot).await;
        }
        Err(error) => {
            let reason = format!("no tunnel to {}: {error}", name(&key));
            // Failover would otherwise hide it.
            worker.warn(format_args!("{reason}"));
            let _ = slot.set(Err(reason.into()));
            // Meanwhile connections pass this endpoint by at once.
            sleep(Duration::from_millis(100)).await;
            worker.pool.vacate(&key, &slot);
        }
    }
}

async fn run(worker: &'static Worker, tunnel: Rc<Tunnel>, driver: Driver, slot: Slot) {
    tracing::debug!("tunnel open from {} to {}", tunnel.key.caller, name(&tunnel.key));
    if let Err(error) = driver.run(worker, &tunnel).await {
        worker.warn(format_args!("the tunnel to {} broke: {error}", name(&tunnel.key)));
    }
    tunnel.retire(Leaving::All);
    worker.pool.vacate(&tunnel.key, &slot);
}

fn name(Key { callee, address, .. }: &Key) -> String {
    format!("{} on node {} of {} at {address}", callee.identity, callee.node, callee.cluster)
}
