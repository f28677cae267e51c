//! Sets of nodes, and of their switches and routers.

use std::ops::{BitAnd, BitOr, Sub};

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

/// Some nodes, each by its position in the topology.
#[derive(Debug, Clone, Default)]
pub struct NodeSet(FixedBitSet);

impl NodeSet {
    pub fn only(node: usize) -> Self {
        Self(FixedBitSet::from_iter([node]))
    }

    /// The nodes whose flag is true, given one flag for each node in order.
    pub fn matching(flags: impl Iterator<Item = bool>) -> Self {
        Self(flags.enumerate().filter(|(_, flag)| *flag).map(|(node, _)| node).collect())
    }

    pub fn has(&self, node: usize) -> bool {
        self.0.contains(node)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_clear()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.ones()
    }
}

impl PartialEq for NodeSet {
    fn eq(&self, other: &Self) -> bool {
        self.0.symmetric_difference_count(&other.0) == 0
    }
}

impl BitAnd for &NodeSet {
    type Output = NodeSet;

    fn bitand(self, other: Self) -> NodeSet {
        NodeSet(&self.0 & &other.0)
    }
}

impl BitOr for &NodeSet {
    type Output = NodeSet;

    fn bitor(self, other: Self) -> NodeSet {
        NodeSet(&self.0 | &other.0)
    }
}

impl Sub for &NodeSet {
    type Output = NodeSet;

    fn sub(self, other: Self) -> NodeSet {
        let mut rest = self.clone();
        rest.0.difference_with(&other.0);
        rest
    }
}

/// Pods and the node meet load balancers on the node's switch. Outside clients meet them on its gateway router.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side {
    Switch,
    Router,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Datapaths {
    pub switches: NodeSet,
    pub routers: NodeSet,
}

impl Datapaths {
    pub fn is_empty(&self) -> bool {
        self.switches.is_empty() && self.routers.is_empty()
    }

    pub fn has(&self, node: usize, side: Side) -> bool {
        match side {
            Side::Switch => self.switches.has(node),
            Side::Router => self.routers.has(node),
        }
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.switches.0.is_subset(&self.switches.0) && other.routers.0.is_subset(&self.routers.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Side)> {
        let switches = self.switches.iter().map(|node| (node, Side::Switch));
        switches.chain(self.routers.iter().map(|node| (node, Side::Router)))
    }

    /// The datapaths that belong to these nodes.
    pub fn on_nodes(&self, nodes: &NodeSet) -> Self {
        Self { switches: &self.switches & nodes, routers: &self.routers & nodes }
    }

    /// Only the switches, or only the routers.
    pub fn on(&self, side: Side) -> Self {
        match side {
            Side::Switch => Self { switches: self.switches.clone(), routers: NodeSet::default() },
            Side::Router => Self { switches: NodeSet::default(), routers: self.routers.clone() },
        }
    }

    /// The union of both sets.
    pub fn with(mut self, other: &Self) -> Self {
        self.switches.0.union_with(&other.switches.0);
        self.routers.0.union_with(&other.routers.0);
        self
    }

    pub fn remove(&mut self, other: &Self) {
        self.switches.0.difference_with(&other.switches.0);
        self.routers.0.difference_with(&other.routers.0);
    }

    /// Takes out the datapaths that are also in `other`, and returns them.
    pub fn take(&mut self, other: &Self) -> Self {
        let taken = Self {
            switches: &self.switches & &other.switches,
            routers: &self.routers & &other.routers,
        };
        self.remove(other);
        taken
    }
}
