//! What a node's traffic asks of the writer, on a node that programs on demand.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::trap_sets::Stage;
use crate::util::Name;

#[derive(Debug, Default)]
pub struct Demand {
    /// Whether no process hears this NB's misses, so that every Service needs its rows.
    pub is_unheard: bool,
    /// Where each of these Services is to move, until it has.
    pub moves: HashMap<Name, Move>,
    /// Only the process that hears the misses knows the throttle.
    pub throttle: Option<Throttle>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Move {
    ToWarm,
    To(Stage),
}

/// The clients whose misses go through a meter of their own.
#[derive(Debug, Default)]
pub struct Throttle {
    pub clients: BTreeSet<IpAddr>,
    /// The subnets around the cluster IPs.
    pub subnets: Vec<IpNet>,
}
