//! All that the agent assumes of ovn-kubernetes. When a new release of that changes something, the
//! change belongs here.
//!
//! | File | What it knows |
//! |---|---|
//! | `names.rs` | What its switches, routers, ports, groups and interfaces are called |
//! | `addresses.rs`, `marks.rs` | The addresses that it reserves, and its packet marks |
//! | `keys.rs` | Its labels and annotations |
//! | `node.rs`, `network.rs` | How it describes a node and a user-defined network |
//! | `rows.rs`, `host_rules.rs` | How to recognise its rows in NB, and its NAT rules on a host |
//! | `deployment.rs` | Where it runs, and how its settings can be read |
//!
//! Start with `names.rs`. File names in comments are those of ovn-kubernetes' `go-controller/pkg`.

mod addresses;
pub mod deployment;
mod host_rules;
pub mod keys;
mod marks;
pub mod names;
mod network;
mod node;
pub mod platform;
mod rows;

pub use self::addresses::*;
pub use self::host_rules::OvnkubeRules;
pub use self::marks::*;
pub use self::names::{Names, Pattern};
pub use self::network::{MAX_NETWORKS, Network, NetworkAttachment};
pub use self::node::{Gateway, GatewayMode, NodeAnnotations};
pub use self::rows::*;
