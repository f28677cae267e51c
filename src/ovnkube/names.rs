//! What ovn-kubernetes calls its rows and a node's interfaces (`types/const.go`).

use std::str::FromStr;

pub const DEFAULT_GATEWAY_BRIDGE: &str = "breth0";
pub const MANAGEMENT_INTERFACE: &str = "ovn-k8s-mp0";
pub const INTEGRATION_BRIDGE: &str = "br-int";

/// ovnkube detaches any other load balancer group from its switches and routers.
pub const LOAD_BALANCER_GROUPS: [&str; 3] =
    ["clusterLBGroup", "clusterSwitchLBGroup", "clusterRouterLBGroup"];

/// What the name of a `ClusterNetworkConnect`'s load balancer group starts with. ovnkube attaches that group to the
/// switch of each connected network, and adds only its own rows to it.
pub const CONNECT_GROUP_PREFIX: &str = "cnc_svc_";

/// The one switch and the distributed router of a layer 2 network, after the network's prefix.
pub const LAYER2_SWITCH: &str = "ovn_layer2_switch";
pub const LAYER2_ROUTER: &str = "transit_router";

/// The port of a node's external switch that leads to this gateway router.
pub fn external_port(gateway_router: &str) -> String {
    format!("etor-{gateway_router}")
}

/// What the switches, routers and ports of the topology are called.
#[derive(Debug, Clone)]
pub struct Names {
    pub cluster_router: String,
    pub switch: Pattern,
    pub gateway_router: Pattern,
    pub external_switch: Pattern,
    pub management_port: Pattern,
}

impl Default for Names {
    fn default() -> Self {
        let prefixed = |prefix: &str| Pattern { before: prefix.into(), after: String::new() };
        Self {
            cluster_router: "ovn_cluster_router".into(),
            switch: prefixed(""),
            gateway_router: prefixed("GR_"),
            external_switch: prefixed("ext_"),
            management_port: prefixed("k8s-"),
        }
    }
}

impl Names {
    /// The names that ovn-kubernetes uses on the user-defined network with this prefix.
    pub fn for_network(prefix: &str) -> Self {
        let scoped = |pattern: Pattern| Pattern { before: pattern.before + prefix, ..pattern };
        let Self { cluster_router, switch, gateway_router, external_switch, management_port } =
            Self::default();
        Self {
            cluster_router: format!("{prefix}{cluster_router}"),
            switch: scoped(switch),
            gateway_router: scoped(gateway_router),
            external_switch: scoped(external_switch),
            management_port: scoped(management_port),
        }
    }
}

/// A name with `{node}` in it.
#[derive(Debug, Clone)]
pub struct Pattern {
    before: String,
    after: String,
}

impl Pattern {
    pub fn for_node(&self, node: &str) -> String {
        format!("{}{node}{}", self.before, self.after)
    }

    /// The node for which the pattern gives `name`.
    pub fn node_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.before)?.strip_suffix(&self.after)
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (before, after) = text.split_once("{node}").ok_or("it must contain {node}")?;
        Ok(Self { before: before.into(), after: after.into() })
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.for_node("{node}"))
    }
}
