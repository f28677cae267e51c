//! Every setting. To add one, add a field here and run the tests with `INSTA_UPDATE=always`, which
//! rewrites the chart's schema.

use std::time::Duration;

use clap::{ArgAction, Args};
use ipnet::IpNet;

use super::values::{duration, interface, namespace, network, positive_duration, subnet};
use crate::controller::probe::{Method, Probing};
use crate::failover::election::reachability::NODE_AGENT_PORT;
use crate::misses;
use crate::node::HostOptions;
use crate::ovnkube::names::{INTEGRATION_BRIDGE, MANAGEMENT_INTERFACE};
use crate::ovnkube::{Names, Pattern};
use crate::settings::{
    EgressSettings, FeatureGates, MetalLbSettings, ProgrammingMode, SelectionMethod, Served,
    Settings,
};
use crate::util::AGENT;
use crate::util::ovs::OpenVswitch;

const CLUSTER_ROLE: &str = "The cluster role";
const FAILOVER: &str = "Noticing dead nodes";
pub const NODE_HEADING: &str = "The node";
/// The headings in `--help` of the settings that only `run` and `node` use.
pub const DAEMON_HEADINGS: [&str; 2] = [CLUSTER_ROLE, FAILOVER];

/// The settings that all parts and commands share. Each ignores those that it has no use for.
#[derive(Args)]
#[command(mut_args(allow_switching_off))]
pub struct Config {
    /// Which Services get load balancers
    #[arg(long, value_enum, default_value_t, help_heading = "What to serve")]
    pub services: Served,
    /// Name=bool,… for ServiceTrafficDistribution and TopologyAwareHints, which are both on
    #[arg(long, value_name = "GATES", help_heading = "What to serve")]
    feature_gates: Option<FeatureGates>,
    /// Serve external IPs only within these ranges, comma-separated; with no value, none
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    #[arg(num_args = 0..=1, help_heading = "What to serve")]
    allowed_external_ips: Option<Vec<IpNet>>,
    /// The pods' subnets as in ovnkube, such as 10.244.0.0/16/24 [default: the nodes' own]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    #[arg(help_heading = "What to serve")]
    cluster_subnets: Vec<IpNet>,
    /// Keep ClusterIP Services off the gateway routers, which spares OVN's daemons; a node then
    /// reaches them from its management address
    #[arg(long, help_heading = "What to serve")]
    cluster_ips_on_switches: bool,
    /// Serve egress services; ovnkube's own must be off, unless --egress-beside-ovnkube is given
    #[arg(long, help_heading = "What to serve")]
    egress: bool,
    /// With --egress, leave to ovnkube the EgressServices of the Services that are not handed over
    #[arg(long, help_heading = "What to serve")]
    egress_beside_ovnkube: bool,
    /// The networks that egress services may name, each as NAME=TABLE or a table's number
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', value_parser = network)]
    #[arg(help_heading = "What to serve")]
    egress_networks: Vec<(String, u32)>,
    /// The subnets between the cluster router and the gateway routers [default: those in NB]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    #[arg(help_heading = "What to serve")]
    join_subnets: Vec<IpNet>,
    /// How Open vSwitch picks a connection's backend
    #[arg(long, value_enum, value_name = "METHOD", default_value_t)]
    #[arg(help_heading = "What to serve")]
    selection_method: SelectionMethod,
    /// Which Services have rows in a node's own NB, with interconnect
    #[arg(long, value_enum, value_name = "MODE", default_value_t, help_heading = "What to serve")]
    programming: ProgrammingMode,
    /// How often a node that programs on demand looks for Services that it no longer uses
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = positive_duration)]
    #[arg(help_heading = "What to serve")]
    eviction_interval: Duration,
    /// How long ovnkube may take to serve a Service that is handed back before that is reported
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    #[arg(help_heading = "What to serve")]
    pub hand_back_timeout: Duration,

    /// Let pools that assign unasked also serve Services with no loadBalancerClass
    #[arg(long, help_heading = "Pools")]
    claim_classless: bool,
    /// Announce also from nodes labelled node.kubernetes.io/exclude-from-external-load-balancers
    #[arg(long, help_heading = "Pools")]
    ignore_exclude_lb: bool,
    /// How long a node keeps its connections to an address that has moved away; 0 resets them
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    #[arg(help_heading = "Pools")]
    drain_time: Duration,
    /// Serve MetalLB's pools, advertisements and BGP peers in its place
    #[arg(long, help_heading = "Pools")]
    metallb: bool,
    /// The namespace of MetalLB's resources
    #[arg(long, value_name = "NAME", value_parser = namespace, help_heading = "Pools")]
    #[arg(default_value_t = MetalLbSettings::default().namespace)]
    metallb_namespace: String,
    /// Serve from MetalLB's pools the Services with this loadBalancerClass, and not those with none
    #[arg(long, value_name = "CLASS", help_heading = "Pools")]
    metallb_class: Option<String>,
    /// Where FRRConfigurations go
    #[arg(long, value_name = "NAME", value_parser = namespace, help_heading = "Pools")]
    #[arg(default_value_t = MetalLbSettings::default().frr_k8s_namespace)]
    frr_k8s_namespace: String,

    /// The distributed router
    #[arg(long, value_name = "NAME", help_heading = "Names in NB")]
    #[arg(default_value_t = Names::default().cluster_router)]
    cluster_router: String,
    /// A node's switch
    #[arg(long, value_name = "PATTERN", help_heading = "Names in NB")]
    #[arg(default_value_t = Names::default().switch)]
    switch_name: Pattern,
    /// A node's gateway router
    #[arg(long, value_name = "PATTERN", help_heading = "Names in NB")]
    #[arg(default_value_t = Names::default().gateway_router)]
    gateway_router_name: Pattern,
    /// The switch between a gateway router and the outside
    #[arg(long, value_name = "PATTERN", help_heading = "Names in NB")]
    #[arg(default_value_t = Names::default().external_switch)]
    external_switch_name: Pattern,
    /// A node's own port on its switch
    #[arg(long, value_name = "PATTERN", help_heading = "Names in NB")]
    #[arg(default_value_t = Names::default().management_port)]
    management_port_name: Pattern,

    /// The Helm release that this is a part of; only then does it follow the uninstall command
    #[arg(long, value_name = "NAME", help_heading = CLUSTER_ROLE)]
    pub release: Option<String>,
    /// Create the agent's CRDs where they are missing, and upgrade them where they are its own
    #[arg(long, help_heading = CLUSTER_ROLE)]
    pub install_crds: bool,
    /// Put a random cluster key into this Secret while it has none
    #[arg(long, value_name = "NAME", value_parser = namespace, help_heading = CLUSTER_ROLE)]
    pub cluster_key_secret: Option<String>,
    /// Hand over the Services that are created in the namespaces with these labels, as in kubectl
    #[arg(long, value_name = "SELECTOR", help_heading = CLUSTER_ROLE)]
    pub hand_over_namespaces: Option<String>,
    /// The namespace of the Lease, and without --release of the agent's pods [default: the pod's or the context's]
    #[arg(long, value_name = "NAME", help_heading = CLUSTER_ROLE)]
    pub lease_namespace: Option<String>,
    /// The name of the Lease that elects the leader
    #[arg(long, value_name = "NAME", default_value = AGENT, help_heading = CLUSTER_ROLE)]
    pub lease_name: String,
    /// How long standbys wait for a silent leader; longer while the API server is slow
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    #[arg(help_heading = CLUSTER_ROLE)]
    pub lease_duration: Duration,

    /// The nodes' port for each other's messages, in UDP, and probes, in TCP
    #[arg(long, value_name = "PORT", default_value_t = 9484, help_heading = FAILOVER)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub liveness_port: u16,
    /// How the leader probes a node's management address
    #[arg(long, value_enum, value_name = "METHOD", default_value = "grpc")]
    #[arg(help_heading = FAILOVER)]
    egress_probe_method: Method,
    /// The port for the leader's probes [default: 9481 for grpc, 9 for tcp]
    #[arg(long, value_name = "PORT", help_heading = FAILOVER)]
    pub egress_probe_port: Option<u16>,
    /// The time between the leader's probes
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = positive_duration)]
    #[arg(help_heading = FAILOVER)]
    egress_probe_interval: Duration,
    /// How long a probe may take; 0 turns probing off, and every Ready node counts as reachable
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = duration)]
    #[arg(help_heading = FAILOVER)]
    egress_probe_timeout: Duration,
    /// The misses in a row after which the leader takes a node for dead
    #[arg(long, value_name = "COUNT", default_value_t = 3, help_heading = FAILOVER)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    egress_probe_misses: u32,

    /// Where to answer ARP and NDP [default: the gateway bridge]
    #[arg(long, value_name = "NAME", value_parser = interface, help_heading = NODE_HEADING)]
    pub announce_interface: Option<String>,
    /// The host's interface on the node's switch
    #[arg(long, value_name = "NAME", default_value = MANAGEMENT_INTERFACE, value_parser = interface)]
    #[arg(help_heading = NODE_HEADING)]
    management_interface: String,
    /// OVN's bridge
    #[arg(long, value_name = "NAME", default_value = INTEGRATION_BRIDGE, value_parser = interface)]
    #[arg(help_heading = NODE_HEADING)]
    integration_bridge: String,
    /// Open vSwitch's database, as for ovs-vsctl --db
    #[arg(long, value_name = "REMOTE", help_heading = NODE_HEADING)]
    ovs_db: Option<String>,
    /// Count no Service's traffic, so that the metrics name no Service and `top` has no rates
    #[arg(long, help_heading = NODE_HEADING)]
    no_traffic_metrics: bool,
}

/// Lets a switch such as `--egress` also be `--egress=false`, which overrides the cluster's setting.
fn allow_switching_off(flag: clap::Arg) -> clap::Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) || flag.get_help_heading().is_none() {
        return flag;
    }
    flag.num_args(0..=1).require_equals(true).value_name("BOOL").hide_possible_values(true)
}

impl Config {
    /// The settings that decisions depend on, as plain values.
    pub fn settings(&self) -> Settings {
        let egress = EgressSettings {
            join_subnets: self.join_subnets.clone(),
            networks: self.egress_networks.iter().cloned().collect(),
            is_beside_ovnkube: self.egress_beside_ovnkube,
        };
        let metallb = MetalLbSettings {
            namespace: self.metallb_namespace.clone(),
            frr_k8s_namespace: self.frr_k8s_namespace.clone(),
            class: self.metallb_class.clone().filter(|class| !class.is_empty()),
        };
        Settings {
            services: self.services,
            gates: self.feature_gates.unwrap_or_default(),
            allowed_external_ips: self.allowed_external_ips.clone(),
            cluster_subnets: self.cluster_subnets.clone(),
            names: Names {
                cluster_router: self.cluster_router.clone(),
                switch: self.switch_name.clone(),
                gateway_router: self.gateway_router_name.clone(),
                external_switch: self.external_switch_name.clone(),
                management_port: self.management_port_name.clone(),
            },
            egress: if self.egress { Some(egress) } else { None },
            claim_classless: self.claim_classless,
            selection_method: self.selection_method,
            programming: self.programming,
            cluster_ips_on_switches: self.cluster_ips_on_switches,
            watches_only_labelled: false,
            metallb: if self.metallb { Some(metallb) } else { None },
            ignore_exclude_lb: self.ignore_exclude_lb,
            drain_time: self.drain_time,
        }
    }

    /// How the leader probes nodes, or `None` if a timeout of zero turns probing off.
    pub fn probing(&self) -> Option<Probing> {
        if self.egress_probe_timeout.is_zero() {
            return None;
        }
        Some(Probing {
            method: self.egress_probe_method,
            port: self.egress_probe_port,
            interval: self.egress_probe_interval,
            timeout: self.egress_probe_timeout,
            misses: self.egress_probe_misses,
        })
    }

    /// The port on which each node agent answers the leader.
    pub fn node_agent_port(&self) -> u16 {
        self.egress_probe_port.unwrap_or(NODE_AGENT_PORT)
    }

    pub fn miss_options(&self, node: &str) -> misses::Options {
        misses::Options {
            node: node.into(),
            ovs: self.open_vswitch(),
            management_interface: self.management_interface.clone(),
            eviction_interval: self.eviction_interval,
        }
    }

    pub fn host_options(&self) -> HostOptions {
        HostOptions {
            management_interface: self.management_interface.clone(),
            ovs: self.open_vswitch(),
            counts_traffic: !self.no_traffic_metrics,
        }
    }

    pub fn open_vswitch(&self) -> OpenVswitch {
        OpenVswitch::new(self.ovs_db.clone(), self.integration_bridge.clone())
    }
}
