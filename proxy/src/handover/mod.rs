//! Passing a node from one proxy to the next. The new one gets the listeners and then each open connection.
//! TLS cannot change hands, so a stream first moves to a tunnel of the new proxy's. The old one stays to fall
//! back on, and serves again if the new one dies.

mod channel;
mod new;
mod old;
mod ports;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use causeway_cni::{ContainerId, Intake};
use causeway_wire::handover::FromNew;
use tokio::sync::{RwLock, SetOnce, watch};

use self::channel::Outbox;
pub use self::new::{Predecessor, arrive};
pub use self::old::{Claim, Successor, offer, wind_down};
pub use self::ports::Ports;

/// How long a proxy or a gateway that is told to stop goes on for its open connections. Kubernetes allows 30 s.
pub const DRAIN: Duration = Duration::from_secs(25);

#[derive(Clone, Default)]
pub enum Role {
    #[default]
    Starting,
    Serving,
    /// Serving, while a successor sets up the pods.
    Offering,
    Superseded(Arc<Successor>),
}

impl Role {
    /// Whether new connections and the node's state are this process's.
    pub fn is_in_charge(&self) -> bool {
        matches!(self, Self::Serving | Self::Offering)
    }

    pub fn takes_pods(&self) -> bool {
        matches!(self, Self::Serving)
    }
}

#[derive(Default)]
pub struct Succession {
    pub role: watch::Sender<Role>,
    /// Held to answer the plugin, and to change pods' rules. A successor has both to itself.
    pub answering: RwLock<()>,
    pub tending: RwLock<()>,
    /// Whether a predecessor is still handing its connections over.
    pub inheriting: watch::Sender<bool>,
    /// Set before it is in charge, if it had a predecessor.
    pub took_over: SetOnce<()>,
    /// Why this proxy must exit, so that its predecessor can serve again.
    pub dismissed: SetOnce<String>,
    /// While the predecessor is there to fall back on.
    fallback: Mutex<Option<Outbox<FromNew>>>,
    intakes: Mutex<HashMap<ContainerId, Weak<Intake>>>,
}

impl Succession {
    pub fn is_in_charge(&self) -> bool {
        self.role.borrow().is_in_charge()
    }

    pub fn has_predecessor(&self) -> bool {
        self.fallback.lock().unwrap_or_else(PoisonError::into_inner).is_some()
    }

    pub fn successor(&self) -> Option<Arc<Successor>> {
        if let Role::Superseded(successor) = &*self.role.borrow() { Some(successor.clone()) } else { None }
    }

    pub async fn superseded(&self) {
        let _ = self.role.subscribe().wait_for(|role| matches!(role, Role::Superseded(_))).await;
    }

    /// `work` stands still whenever the role does not allow it.
    pub async fn only_while<T>(&self, allows: fn(&Role) -> bool, work: impl Future<Output = T>) -> T {
        let (mut work, mut role) = (pin!(work), self.role.subscribe());
        loop {
            let _ = role.wait_for(allows).await.map(drop);
            tokio::select! {
                biased;
                () = async { drop(role.wait_for(|role| !allows(role)).await) } => {}
                outcome = &mut work => return outcome,
            }
        }
    }

    /// It is offered to a successor for as long as it is held.
    pub fn register(&self, container: ContainerId, intake: &Arc<Intake>) {
        let mut intakes = self.intakes.lock().unwrap_or_else(PoisonError::into_inner);
        intakes.retain(|_, intake| intake.strong_count() > 0);
        intakes.insert(container, Arc::downgrade(intake));
    }

    fn set_fallback(&self, outbox: Option<Outbox<FromNew>>) -> Option<Outbox<FromNew>> {
        std::mem::replace(&mut self.fallback.lock().unwrap_or_else(PoisonError::into_inner), outbox)
    }

    fn intakes(&self) -> Vec<(ContainerId, Arc<Intake>)> {
        let intakes = self.intakes.lock().unwrap_or_else(PoisonError::into_inner);
        intakes
            .iter()
            .filter_map(|(container, intake)| Some((container.clone(), intake.upgrade()?)))
            .collect()
    }
}
