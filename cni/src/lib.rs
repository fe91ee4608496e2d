//! The chained CNI plugin, and capture inside a pod's network namespace.
//!
//! The plugin records each pod's namespace in the node's [`StateDir`] and asks the proxy to act on it. The proxy
//! then uses [`Capture`], so the host needs nothing but the plugin's own binary.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::panic)]

mod capture;
mod netfilter;
mod netns;
pub mod plugin;
mod routing;
mod rules;
mod sockets;
mod state;
mod syn;

pub use capture::{Capture, Intake};
pub use netfilter::receive_held;
pub use netns::Netns;
pub use rules::Ranges;
pub use sockets::prefer_cubic;
pub use state::{Attachment, ContainerId, Enrolment, Reply, StateDir};
pub use syn::Syn;

/// Says what was being attempted, keeping the error's kind.
fn context<E: Into<std::io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> std::io::Error {
    move |error| {
        let error = error.into();
        std::io::Error::new(error.kind(), format!("{action}: {error}"))
    }
}
