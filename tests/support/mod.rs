//! Real servers in scratch folders, and builders for what goes into them.
#![allow(dead_code, unused_imports, unused_macros, reason = "each test program uses a part")]

mod agent;
mod api;
mod hosts;
mod kube;
mod nb;
#[macro_use]
mod objects;
mod monitor;
mod ovnkube;
mod process;
mod procfs;
mod raft;
mod relay;
mod rows;
pub mod workload;

pub use self::agent::*;
pub use self::api::*;
pub use self::hosts::*;
pub use self::kube::*;
pub use self::monitor::*;
pub use self::nb::*;
pub use self::objects::*;
pub use self::ovnkube::*;
pub use self::process::*;
pub use self::procfs::*;
pub use self::raft::*;
pub use self::relay::*;
pub use self::rows::*;

/// An API server and a database with the same nodes.
pub struct World {
    pub kube: Kube,
    pub nb: Nb,
}

impl World {
    pub fn new(nodes: usize) -> Self {
        let world = Self { kube: Kube::start(), nb: Nb::with_nodes(nodes) };
        world.kube.put_all((1..=nodes).map(node));
        world
    }

    /// Starts an agent, and waits until it is ready.
    pub fn agent(&self, flags: &[&str]) -> Agent {
        Agent::start(&self.kube, &self.nb.remote(), flags).ready()
    }

    /// Waits until a pod on `node` reaches exactly these backends at `vip`.
    #[track_caller]
    pub fn expect(&self, node: &str, vip: &str, backends: &str) {
        becomes(Some(backends.to_owned()), || self.nb.rows().pod(node, vip));
    }

    pub fn fresh_sync(
        &self,
        nodes: impl IntoIterator<Item = usize>,
        flags: &[&str],
    ) -> Vec<String> {
        fresh_sync(&self.kube, nodes, flags)
    }
}

/// What a new agent makes of the cluster in a new database with these nodes.
pub fn fresh_sync(
    kube: &Kube,
    nodes: impl IntoIterator<Item = usize>,
    flags: &[&str],
) -> Vec<String> {
    let fresh = Nb::with_nodes(0);
    fresh.add_nodes(nodes);
    let _agent = Agent::start(kube, &fresh.remote(), &[&["--role", "nb"], flags].concat()).ready();
    fresh.rows().ours()
}
