//! The operator's choices that decisions depend on, as plain values. `config` fills them in from flags
//! and `config.yaml`. Start with [`Settings`].

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use itertools::Itertools;

use crate::ovnkube::Names;
use crate::util::parse_bool;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub services: Served,
    pub gates: FeatureGates,
    /// The only ranges in which external IPs are served, or `None` if all are served.
    pub allowed_external_ips: Option<Vec<IpNet>>,
    /// The pods' subnets, beyond those that the nodes declare.
    pub cluster_subnets: Vec<IpNet>,
    pub names: Names,
    /// Egress services are served only if this is set.
    pub egress: Option<EgressSettings>,
    /// Whether pools also serve Services that name no `loadBalancerClass`.
    pub claim_classless: bool,
    pub selection_method: SelectionMethod,
    pub programming: ProgrammingMode,
    /// Whether gateway routers get no rows for the Services that have only cluster IPs.
    pub cluster_ips_on_switches: bool,
    /// Whether the API server is asked only for the Services and slices with the agent's label.
    pub watches_only_labelled: bool,
    /// MetalLB's resources are served only if this is set.
    pub metallb: Option<MetalLbSettings>,
    /// Whether nodes announce despite the label that excludes them from external load balancers.
    pub ignore_exclude_lb: bool,
    /// How long a node keeps its connections to an address that has moved away. Zero keeps none.
    pub drain_time: Duration,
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
        Self {
            namespace: "metallb-system".into(),
            frr_k8s_namespace: "frr-k8s-system".into(),
            class: None,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct EgressSettings {
    /// The subnets between the cluster router and the gateway routers. If none is given, they are read from NB.
    pub join_subnets: Vec<IpNet>,
    /// The networks that tenants may name, each with its routing table.
    pub networks: BTreeMap<String, u32>,
    /// Whether ovnkube's own egress services are on too. It then has each `EgressService` whose Service it can see.
    pub is_beside_ovnkube: bool,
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
        if let Some(EgressSettings { join_subnets, networks, is_beside_ovnkube }) = &self.egress {
            let networks = networks.iter().map(|(name, table)| format!("{name}={table}")).join(",");
            flags.push(("--join-subnets", subnets(join_subnets)));
            flags.push(("--egress-networks", networks));
            flags.push(("--egress-beside-ovnkube", is_beside_ovnkube.to_string()));
        }
        if let Some(metallb) = &self.metallb {
            flags.push(("--metallb-namespace", metallb.namespace.clone()));
        }
        flags.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
    }

    pub fn is_egress_beside_ovnkube(&self) -> bool {
        self.egress.as_ref().is_some_and(|egress| egress.is_beside_ovnkube)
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

/// Which of the Services that the agent serves have rows in a node's own NB.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ProgrammingMode {
    /// Every Service
    #[default]
    All,
    /// Those that the node uses; the first packet for another one waits for the node agent
    OnDemand,
}

/// The `selection_method` of the OpenFlow groups that OVN makes of load balancers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum SelectionMethod {
    /// In ovs-vswitchd, which costs an upcall for each connection that has a choice of backends
    #[default]
    Hash,
    /// In the datapath, as under ovnkube; while rows change or ovn-controller restarts, a new connection
    /// can reach another Service's backend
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
            *gate = parse_bool(value.trim())
                .ok_or_else(|| format!("write {name}=true or {name}=false"))?;
        }
        Ok(gates)
    }
}
