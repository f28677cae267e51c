//! The operator's choices that decisions depend on.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use itertools::Itertools;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub services: Served,
    pub gates: FeatureGates,
    /// If given, the only ranges in which external IPs are served.
    pub allowed_external_ips: Option<Vec<IpNet>>,
    /// The pods' subnets, beyond those that the nodes declare.
    pub cluster_subnets: Vec<IpNet>,
    pub names: Names,
    /// Present if egress services are served.
    pub egress: Option<EgressSettings>,
    /// Whether pools also serve Services that name no `loadBalancerClass`.
    pub claim_classless: bool,
    pub selection_method: SelectionMethod,
    /// Whether gateway routers get no rows for the Services that have only cluster IPs.
    pub cluster_ips_on_switches: bool,
    /// Whether the API server is asked only for the Services and slices with the agent's label.
    pub watches_only_labelled: bool,
    /// Present if MetalLB's resources are served.
    pub metallb: Option<MetalLbSettings>,
    /// Whether nodes announce despite the label that excludes them from external load balancers.
    pub ignore_exclude_lb: bool,
}

#[derive(Debug, Clone)]
pub struct MetalLbSettings {
    pub namespace: String,
    pub frr_k8s_namespace: String,
    /// The `loadBalancerClass` of the Services that are served.
    pub class: Option<String>,
}

impl Default for MetalLbSettings {
    fn default() -> Self {
        let (namespace, frr_k8s_namespace) = ("metallb-system".into(), "frr-k8s-system".into());
        Self { namespace, frr_k8s_namespace, class: None }
    }
}

#[derive(Debug, Clone, Default)]
pub struct EgressSettings {
    /// If this is empty, NB shows them.
    pub join_subnets: Vec<IpNet>,
    /// The networks that tenants may name, each with its routing table.
    pub networks: BTreeMap<String, u32>,
}

impl Settings {
    /// The values of the flags that all parts must agree on.
    pub fn shared_flags(&self) -> BTreeMap<String, String> {
        let subnets = |all: &[IpNet]| all.iter().sorted().join(",");
        let FeatureGates {
            service_traffic_distribution: distribution,
            topology_aware_hints: hints,
        } = self.gates;
        let mut flags = vec![
            ("--services", format!("{:?}", self.services).to_lowercase()),
            (
                "--feature-gates",
                format!("ServiceTrafficDistribution={distribution},TopologyAwareHints={hints}"),
            ),
            (
                "--allowed-external-ips",
                self.allowed_external_ips.as_deref().map_or("any".into(), subnets),
            ),
            ("--cluster-subnets", subnets(&self.cluster_subnets)),
            ("--cluster-ips-on-switches", self.cluster_ips_on_switches.to_string()),
            ("--egress", self.egress.is_some().to_string()),
        ];
        if let Some(EgressSettings { join_subnets, networks }) = &self.egress {
            let networks = networks.iter().map(|(name, table)| format!("{name}={table}")).join(",");
            flags.extend([
                ("--join-subnets", subnets(join_subnets)),
                ("--egress-networks", networks),
            ]);
        }
        flags.extend(self.metallb.as_ref().map(|it| ("--metallb-namespace", it.namespace.clone())));
        flags.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
    }

    pub fn allows_external_ip(&self, address: IpAddr) -> bool {
        let allowed = self.allowed_external_ips.as_deref();
        allowed.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&address)))
    }
}

/// Which Services get load balancers from this agent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Served {
    /// Those with no service.kubernetes.io/service-proxy-name label, or with ours
    #[default]
    All,
    /// Only those labelled service.kubernetes.io/service-proxy-name=ovn-nb-agent
    Labelled,
}

/// The `selection_method` of the OpenFlow groups that OVN makes of load balancers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum SelectionMethod {
    /// In ovs-vswitchd, which costs an upcall for each connection
    #[default]
    Hash,
    /// In the datapath, as under ovnkube; while rows change, a new connection can reach another
    /// Service's backend
    DpHash,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeatureGates {
    pub service_traffic_distribution: bool,
    pub topology_aware_hints: bool,
}

impl Default for FeatureGates {
    fn default() -> Self {
        Self { service_traffic_distribution: true, topology_aware_hints: true }
    }
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut gates = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let gate = match name.trim() {
                "ServiceTrafficDistribution" => &mut gates.service_traffic_distribution,
                "TopologyAwareHints" => &mut gates.topology_aware_hints,
                _ => {
                    return Err(
                        "the gates are ServiceTrafficDistribution and TopologyAwareHints".into()
                    );
                }
            };
            *gate = super::parse_bool(value.trim())
                .ok_or_else(|| format!("write {name}=true or {name}=false"))?;
        }
        Ok(gates)
    }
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
    /// As ovn-kubernetes has them on the user-defined network with this prefix.
    pub fn of_network(prefix: &str) -> Self {
        let scoped = |it: Pattern| Pattern { before: it.before + prefix, ..it };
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
    pub fn of(&self, node: &str) -> String {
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
        f.write_str(&self.of("{node}"))
    }
}
