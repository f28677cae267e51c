//! Hand-overs, addresses, rules, restarts and uninstalls while one part is dead, stalled or late. Real node agents run
//! under the chart's RBAC, each in a network namespace with a real NB. The tests write ovnkube's rows
//! and rules, so that it can be as late as they need. `make test-life-cycle` runs this.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod addresses;
mod cluster;
mod hand_back;
mod hand_over;
mod restart;
mod rules;
mod uninstall;
