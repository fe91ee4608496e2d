//! The mesh as data, and every decision as a function of data and time. Nothing here does I/O.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::panic)]

mod access;
mod admission;
mod affinity;
pub mod balance;
pub mod carriage;
mod clusterset;
mod compact;
pub mod congestion;
pub mod credit;
mod denial;
pub mod drill;
pub mod edge;
pub mod governor;
pub mod http;
mod indexed;
mod inventory;
mod labels;
pub mod limits;
pub mod linger;
mod mesh;
mod names;
pub mod obstacles;
pub mod path;
mod peered;
pub mod placement;
mod policy;
mod remarks;
mod resources;
mod route;
pub mod shelves;
pub mod stand_in;
pub mod tenants;
mod traffic;
pub mod trial;
pub mod tuning;
pub mod turns;
pub mod upkeep;

#[cfg(test)]
mod fixtures;

pub use access::{AccessPolicy, Allow, CallerMatch, PlaintextRule};
pub use admission::{Call, Flow, Party, Permit, Refusal, Unadmitted};
pub use affinity::Affinities;
pub use clusterset::*;
pub use denial::{Denial, Reason};
pub use inventory::{Changes, Delta, Inventory, Resource};
pub use labels::Labels;
pub use mesh::{Destination, Mesh};
pub use names::*;
pub use policy::*;
pub use resources::*;
pub use route::{Route, Target};
pub use traffic::{Checked, Evacuation, Failback, HealthCheck, Outliers, Place, Probe, TOO_SLOW, Traffic};
