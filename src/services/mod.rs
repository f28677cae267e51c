//! Decides where each Service's traffic goes. Nothing here does I/O.
//!
//! Start with [`resolve`] in `resolve.rs`, which gives the [`Model`] that every output renders. It asks:
//!
//! | File | Question |
//! |---|---|
//! | `frozen.rs` | Is the input sound and within the limits? |
//! | `still_asked.rs` | If it is not, what may the Service keep? |
//! | `claims.rs` | Which of its addresses and ports does the Service get? |
//! | `port_ranges.rs` | Which further ports does it get at each address? |
//! | `endpoints.rs` | Which endpoints can serve each port? |
//! | `backends.rs` | Which [`Backend`]s does each client get on each node? |
//! | `slots.rs` | How are connections divided among those, by weight or by a consistent hash? |
//! | `direct.rs` | With direct server return, which node gets each flow? |
//! | `health.rs` | Which endpoints get an active check? |
//! | `source_ranges.rs` | Which clients are allowed? |
//!
//! `path.rs` then says which datapath serves a client on a node, and whether the source is kept. `lookup.rs` goes
//! the other way, from an address and port to its frontend.

mod affinity;
pub mod api;
mod backend;
mod backends;
mod claims;
pub mod direct;
mod endpoints;
mod frozen;
pub mod hand_over;
pub mod health;
pub mod lookup;
mod model;
pub mod on_demand;
pub mod path;
mod port_ranges;
mod resolve;
mod slots;
mod source_ranges;
mod still_asked;
mod warning;

pub use self::backend::{Backend, shares_in};
pub use self::backends::{BackendSet, Clients, Rule, Selection};
pub use self::endpoints::Endpoints;
pub use self::frozen::{Frozen, frozen_reason, is_frozen_for_addresses};
pub use self::model::{Model, ServedFrontend};
pub use self::port_ranges::GrantedRanges;
pub use self::resolve::{Inputs, Resolved, Unserved, resolve, resolve_as_ours};
pub use self::slots::{HashOf, MAX_SLOTS};
pub use self::source_ranges::{
    Restricted, allowed_sources, nodes_bypassing_ranges, restricted_for_other_proxy,
};
pub use self::still_asked::{Restrictions, StillAsked};
pub use self::warning::Warning;
