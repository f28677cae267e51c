//! The flags that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::Args;
use ipnet::IpNet;
use itertools::Itertools;
use tokio::sync::mpsc::Receiver;

use super::values::{duration, interface, namespace, network, positive_duration, subnet};
use crate::agent::inspection::Query;
use crate::agent::writer::{Writer, WriterOptions};
use crate::api::{self, Agents};
use crate::base::listen::Listen;
use crate::base::metrics::{self, Metrics};
use crate::base::settings::{
    EgressSettings, FeatureGates, MetalLbSettings, Names, Pattern, SelectionMethod, Served,
    Settings,
};
use crate::k8s::{Client, Informer};
use crate::liveness::{self, Participant};
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{self, Model, Remote, Replica, TlsFiles};
use crate::node::HostOptions;
use crate::rows;
use crate::topology::ovnkube;

const USUAL_SOCKET: &str = "unix:/var/run/ovn/ovnnb_db.sock";

#[derive(Args)]
#[command(next_help_heading = "Database")]
pub struct Database {
    /// unix:PATH, tcp:IP:PORT or ssl:IP:PORT, comma-separated [default: $OVN_NB_DB, then OVN's
    /// usual socket]
    #[arg(long, value_name = "REMOTE", value_delimiter = ',')]
    nb: Vec<Remote>,
    /// The private key for ssl: remotes
    #[arg(short = 'p', long, value_name = "FILE")]
    private_key: Option<PathBuf>,
    /// The certificate for ssl: remotes
    #[arg(short = 'c', long, value_name = "FILE")]
    certificate: Option<PathBuf>,
    /// The CA certificate for ssl: remotes
    #[arg(short = 'C', long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// A DNS name that the server's certificate must carry
    #[arg(long, value_name = "NAME")]
    nb_cert_common_name: Option<String>,
    /// The silence after which the server is probed; after as much again it is given up
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    nb_probe_interval: Duration,
}

/// Whether ovnkube's own load balancers, which can be very many, are wanted in the cache.
#[derive(PartialEq)]
pub enum OvnkubeRows {
    Load,
    Skip,
}

impl Database {
    pub fn is_given(&self) -> bool {
        !self.nb.is_empty()
    }

    /// Whether the flags or the environment name one, or OVN's usual socket is there.
    pub fn is_at_hand(&self) -> bool {
        self.is_given()
            || std::env::var_os("OVN_NB_DB").is_some_and(|text| !text.is_empty())
            || Path::new(USUAL_SOCKET.trim_start_matches("unix:")).exists()
    }

    pub fn options(&self, ovnkube_rows: OvnkubeRows) -> anyhow::Result<nbdb::Options> {
        let mut options = nbdb::Options::new(self.remotes()?);
        options.probe_interval = self.nb_probe_interval;
        if let (Some(key), Some(certificate), Some(ca)) =
            (&self.private_key, &self.certificate, &self.ca_cert)
        {
            options.tls = Some(TlsFiles {
                private_key: key.clone(),
                certificate: certificate.clone(),
                ca_certificate: ca.clone(),
                server_name: self.nb_cert_common_name.clone(),
            });
        }
        let secure = options.remotes.iter().any(|remote| matches!(remote, Remote::Ssl(..)));
        ensure!(!secure || options.tls.is_some(), "an ssl: remote needs -p, -c and -C");

        options.conditions = rows::monitor_conditions(&Names::default());
        if ovnkube_rows == OvnkubeRows::Skip {
            options.conditions.push((LoadBalancer::TABLE, ovnkube::not_a_service_row()));
        }
        Ok(options)
    }

    fn remotes(&self) -> anyhow::Result<Vec<Remote>> {
        if !self.nb.is_empty() {
            return Ok(self.nb.clone());
        }
        let given = std::env::var("OVN_NB_DB").ok().filter(|text| !text.is_empty());
        let given = given.unwrap_or(USUAL_SOCKET.into());
        given
            .split(',')
            .map(str::parse)
            .try_collect()
            .map_err(|why: String| anyhow!("OVN_NB_DB={given}: {why}"))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Kubernetes {
    /// As in kubectl [default: $KUBECONFIG, ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As in kubectl
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Kubernetes {
    pub async fn client(&self) -> anyhow::Result<Client> {
        Client::new(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }
}

#[derive(Args)]
pub struct Watching {
    /// Which Services and EndpointSlices to read; labelled reads less, but loses connections in
    /// a hand-over or a hand-back
    #[arg(long, value_name = "SERVICES", default_value = "all", help_heading = "Kubernetes")]
    #[arg(value_parser = ["all", "labelled"])]
    watch: String,
}

impl Watching {
    pub fn apply_to(&self, settings: Settings) -> anyhow::Result<Settings> {
        let watches_only_labelled = self.watch == "labelled";
        ensure!(
            !watches_only_labelled || settings.services == Served::Labelled,
            "--watch labelled needs --services labelled"
        );
        ensure!(
            !watches_only_labelled || (settings.egress.is_none() && settings.metallb.is_none()),
            "--watch labelled cannot go with --egress or --metallb, which serve unlabelled Services too"
        );
        Ok(Settings { watches_only_labelled, ..settings })
    }
}

#[derive(Args)]
pub struct AgentNamespace {
    /// The namespace of the agent's pods [default: the one that has them]
    #[arg(long, value_name = "NAME")]
    agent_namespace: Option<String>,
}

impl AgentNamespace {
    pub async fn find(&self, client: Client) -> anyhow::Result<Agents> {
        Agents::find(client, self.agent_namespace.as_deref()).await
    }
}

#[derive(Args)]
#[command(next_help_heading = "What to serve")]
pub struct Serving {
    /// Which Services get load balancers
    #[arg(long, value_enum, default_value_t)]
    services: Served,
    /// Name=bool,… for ServiceTrafficDistribution and TopologyAwareHints, which are both on
    #[arg(long, value_name = "GATES")]
    feature_gates: Option<FeatureGates>,
    /// Serve external IPs only within these ranges, comma-separated; with no value, none
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    #[arg(num_args = 0..=1)]
    allowed_external_ips: Option<Vec<IpNet>>,
    /// The pods' subnets as in ovnkube, such as 10.244.0.0/16/24 [default: the nodes' own]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    cluster_subnets: Vec<IpNet>,
    /// Keep ClusterIP Services off the gateway routers, which spares OVN's daemons; a node then
    /// reaches them from its management address
    #[arg(long)]
    cluster_ips_on_switches: bool,
    /// Serve egress services; ovnkube's own must be off
    #[arg(long)]
    egress: bool,
    /// The networks that egress services may name, each as NAME=TABLE or a table's number
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', value_parser = network)]
    egress_networks: Vec<(String, u32)>,
    /// The subnets between the cluster router and the gateway routers
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = subnet)]
    #[arg(default_value = "100.64.0.0/16,fd98::/64")]
    join_subnets: Vec<IpNet>,
}

#[derive(Args)]
#[command(next_help_heading = "Names in NB")]
pub struct Naming {
    /// The distributed router
    #[arg(long, value_name = "NAME", default_value_t = Names::default().cluster_router)]
    cluster_router: String,
    /// A node's switch
    #[arg(long, value_name = "PATTERN", default_value_t = Names::default().switch)]
    switch_name: Pattern,
    /// A node's gateway router
    #[arg(long, value_name = "PATTERN", default_value_t = Names::default().gateway_router)]
    gateway_router_name: Pattern,
    /// The switch between a gateway router and the outside
    #[arg(long, value_name = "PATTERN", default_value_t = Names::default().external_switch)]
    external_switch_name: Pattern,
    /// A node's own port on its switch
    #[arg(long, value_name = "PATTERN", default_value_t = Names::default().management_port)]
    management_port_name: Pattern,
}

#[derive(Args)]
#[command(next_help_heading = "MetalLB's resources")]
pub struct MetalLbFlags {
    /// Serve MetalLB's pools, advertisements and BGP peers in its place
    #[arg(long)]
    metallb: bool,
    /// The namespace of those
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    #[arg(default_value_t = MetalLbSettings::default().namespace)]
    metallb_namespace: String,
    /// Serve the Services with this loadBalancerClass, and not those with none
    #[arg(long, value_name = "CLASS")]
    metallb_class: Option<String>,
    /// Where FRRConfigurations go
    #[arg(long, value_name = "NAME", value_parser = namespace)]
    #[arg(default_value_t = MetalLbSettings::default().frr_k8s_namespace)]
    frr_k8s_namespace: String,
}

impl MetalLbFlags {
    pub fn settings(&self) -> Option<MetalLbSettings> {
        self.metallb.then(|| MetalLbSettings {
            namespace: self.metallb_namespace.clone(),
            frr_k8s_namespace: self.frr_k8s_namespace.clone(),
            class: self.metallb_class.clone().filter(|class| !class.is_empty()),
        })
    }
}

/// The flags of every command that works out rows.
#[derive(Args)]
pub struct Programming {
    #[command(flatten)]
    pub database: Database,
    #[command(flatten)]
    serving: Serving,
    /// Let pools that assign unasked also serve Services with no loadBalancerClass
    #[arg(long, help_heading = "Pools")]
    claim_classless: bool,
    /// Announce also from nodes labelled node.kubernetes.io/exclude-from-external-load-balancers
    #[arg(long, help_heading = "Pools")]
    ignore_exclude_lb: bool,
    /// How Open vSwitch picks a connection's backend
    #[arg(
        long,
        value_enum,
        value_name = "METHOD",
        default_value_t,
        help_heading = "Load balancers"
    )]
    selection_method: SelectionMethod,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    metallb: MetalLbFlags,
}

impl Serving {
    pub fn settings(&self) -> Settings {
        Settings {
            services: self.services,
            gates: self.feature_gates.unwrap_or_default(),
            allowed_external_ips: self.allowed_external_ips.clone(),
            cluster_subnets: self.cluster_subnets.clone(),
            cluster_ips_on_switches: self.cluster_ips_on_switches,
            egress: self.egress.then(|| EgressSettings {
                join_subnets: self.join_subnets.clone(),
                networks: self.egress_networks.iter().cloned().collect(),
            }),
            ..Settings::default()
        }
    }
}

impl Programming {
    pub fn settings(&self) -> Settings {
        let names = Names {
            cluster_router: self.naming.cluster_router.clone(),
            switch: self.naming.switch_name.clone(),
            gateway_router: self.naming.gateway_router_name.clone(),
            external_switch: self.naming.external_switch_name.clone(),
            management_port: self.naming.management_port_name.clone(),
        };
        let Self { claim_classless, ignore_exclude_lb, selection_method, .. } = *self;
        let (metallb, serving) = (self.metallb.settings(), self.serving.settings());
        Settings { names, claim_classless, ignore_exclude_lb, selection_method, metallb, ..serving }
    }

    /// Alone, the agent must see ovnkube's rows in order to refuse to run beside them.
    pub fn ovnkube_rows(&self) -> OvnkubeRows {
        match self.serving.services {
            Served::All => OvnkubeRows::Load,
            Served::Labelled => OvnkubeRows::Skip,
        }
    }

    pub fn database_options(&self) -> anyhow::Result<nbdb::Options> {
        self.database.options(self.ovnkube_rows())
    }

    /// Checks the flags, and gives a way to start a writer that stands in line with the other agents.
    pub fn writer(
        &self,
        succession: &Succession,
        takes_over: bool,
    ) -> anyhow::Result<impl FnOnce(&Metrics) -> Writer + use<>> {
        let mut database = self.database_options()?;
        (database.elect_writer, database.takes_over) = (true, takes_over);
        let options = succession.writer_options(&self.settings())?;
        Ok(move |metrics: &Metrics| {
            Writer::new(Replica::connect(database), options, metrics.clone())
        })
    }
}

#[derive(Args)]
pub struct Adoption {
    /// Replace the policies that ovnkube's egress services left, keeping their hosts
    #[arg(long)]
    adopt: bool,
}

impl Adoption {
    /// clap's own `requires` would be content with `OVN_NB_AGENT_EGRESS=false`.
    pub fn is_asked(&self, settings: &Settings) -> anyhow::Result<bool> {
        ensure!(!self.adopt || settings.egress.is_some(), "--adopt needs --egress");
        Ok(self.adopt)
    }
}

#[derive(Args)]
pub struct Succession {
    /// How long a Service that is given back keeps its rows and rules while ovnkube's do not appear
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub hand_back_timeout: Duration,
    #[command(flatten)]
    adoption: Adoption,
}

impl Succession {
    pub fn writer_options(&self, settings: &Settings) -> anyhow::Result<WriterOptions> {
        let adopt = self.adoption.is_asked(settings)?;
        Ok(WriterOptions { prune: true, hand_back_timeout: self.hand_back_timeout, adopt })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Noticing dead nodes")]
pub struct LivenessFlags {
    /// The secret that all parts share, which turns this on: one line, or two in a rotation
    #[arg(long, value_name = "FILE")]
    cluster_key_file: Option<PathBuf>,
    /// The nodes' port for messages, in UDP, and for probes, in TCP
    #[arg(long, value_name = "PORT", default_value_t = 9484)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    liveness_port: u16,
}

impl LivenessFlags {
    /// Without a node's name, the process only listens in.
    pub fn start(
        &self,
        node: Option<&str>,
        informer: &Informer,
        metrics: &Metrics,
    ) -> anyhow::Result<Option<Participant>> {
        let Some(key_file) = self.cluster_key_file.clone() else { return Ok(None) };
        let host = node.map_or_else(host_name, |node| Ok(node.into()))?.into();
        let options =
            liveness::Options { key_file, port: self.liveness_port, host, is_node: node.is_some() };
        Participant::start(options, informer, metrics).map(Some)
    }
}

pub fn host_name() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().to_lowercase())
}

#[derive(Args)]
pub struct Monitoring {
    /// Serve /healthz, /readyz, /metrics and the answers to explain, check and doctor here; a port alone means every address
    #[arg(long, value_name = "[IP:]PORT")]
    listen: Option<Listen>,
}

impl Monitoring {
    /// With the queries that the process must answer for it.
    pub fn serve(
        &self,
        client: &Client,
        settings: &Settings,
        metrics: &Metrics,
    ) -> anyhow::Result<(Option<metrics::Server>, Receiver<Query>)> {
        let (routes, queries) = api::routes(client.clone(), settings, metrics.clone());
        Ok((self.listen.map(|address| metrics.serve(address, routes)).transpose()?, queries))
    }
}

#[derive(Args)]
#[command(next_help_heading = "The node")]
pub struct HostFlags {
    /// The host's interface on the node's switch
    #[arg(long, value_name = "NAME", default_value = "ovn-k8s-mp0", value_parser = interface)]
    management_interface: String,
    /// OVN's bridge
    #[arg(long, value_name = "NAME", default_value = "br-int", value_parser = interface)]
    integration_bridge: String,
    /// Open vSwitch's database, as for ovs-vsctl --db
    #[arg(long, value_name = "REMOTE")]
    ovs_db: Option<String>,
}

impl From<HostFlags> for HostOptions {
    fn from(HostFlags { management_interface, integration_bridge, ovs_db }: HostFlags) -> Self {
        Self { management_interface, integration_bridge, ovs_db }
    }
}
