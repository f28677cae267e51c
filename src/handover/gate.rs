//! Whether a Service may change proxies, and what its clients would notice.
//!
//! The proxy label hides a Service from every informer of ovnkube (`factory/factory.go`), so a
//! hand-over also ends whatever else ovnkube does for it.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ApiResource, DynamicObject, ResourceExt};
use serde_json::Value;

use super::api::{Direction, HAND_OVER_ANNOTATION};
use super::machine::Stage;
use crate::cluster::{Node, Service, State};
use crate::egress::api::EgressService;
use crate::kube::{RequestError, api_resource, builtin_resource, name_of};
use crate::ovnkube::Network;
use crate::ovnkube::deployment::{CONFIG_FILE_KEY, CONFIG_MAP};
use crate::ovnkube::keys::CONNECTED_NETWORKS_ANNOTATION;
use crate::rpc::Agents;
use crate::services::hand_over::hazard;
use crate::services::{Inputs, Model, Resolved, resolve_as_ours};
use crate::settings::Settings;
use crate::topology::ForeignVips;
use crate::util::text::some_of;
use crate::util::{Name, Text};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The Service may move. The list says what is different under the agent than under ovnkube.
    Go(Vec<String>),
    /// The Service has the proxy that it should get, or needs none.
    Done,
    /// The Service may not move, for this reason.
    Skip(String),
}

/// What ovnkube is asked to do for Services by objects that the agent does not always watch.
#[derive(Debug, Default)]
pub struct OvnkubeFeatures {
    egress_services: HashSet<Name>,
    /// Whether a pod of ovnkube's has its own egress services on.
    serves_egress: bool,
    /// The networks whose cluster IPs other networks reach, each with its `ClusterNetworkConnect`.
    connected_networks: HashMap<String, Text>,
    is_default_network_without_overlay: bool,
}

#[derive(Clone, Copy)]
pub struct Gate<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub features: &'a OvnkubeFeatures,
}

impl OvnkubeFeatures {
    pub async fn read(agents: &Agents) -> Result<Self, RequestError> {
        let Agents { client, namespace, installation, .. } = agents;
        let egress_resource = api_resource::<EgressService>();
        // ovn-kubernetes has both kinds in one API group and version.
        let connect_resource = ApiResource {
            kind: "ClusterNetworkConnect".into(),
            plural: "clusternetworkconnects".into(),
            ..egress_resource.clone()
        };
        let egress_services = client.all(&egress_resource).list().await?;
        let connects = client.all(&connect_resource).list().await?;
        let config_maps = client.namespaced(namespace, &builtin_resource::<ConfigMap>());
        let config_map = config_maps.get(CONFIG_MAP).await?;
        Ok(Self {
            serves_egress: !installation.ovnkube_egress_pods.is_empty(),
            ..Self::parse(&egress_services, &connects, config_map.as_ref())
        })
    }

    fn parse(
        egress_services: &[DynamicObject],
        connects: &[DynamicObject],
        config_map: Option<&DynamicObject>,
    ) -> Self {
        let mut connected_networks = HashMap::new();
        for connect in connects {
            let kinds = connect.data["spec"]["connectivity"].as_array();
            if !kinds.is_some_and(|kinds| kinds.contains(&"ServiceNetwork".into())) {
                continue;
            }
            let Some(annotation) = connect.annotations().get(CONNECTED_NETWORKS_ANNOTATION) else {
                continue;
            };
            let networks: HashMap<String, Value> =
                serde_json::from_str(annotation).unwrap_or_default();
            for network in networks.into_keys() {
                connected_networks.insert(network, name_of(connect).name);
            }
        }
        let configuration = config_map
            .and_then(|config_map| config_map.data["data"][CONFIG_FILE_KEY].as_str())
            .unwrap_or_default();
        let is_no_overlay = |line: &str| line.replace([' ', '"'], "") == "transport=no-overlay";
        Self {
            egress_services: egress_services.iter().map(name_of).collect(),
            serves_egress: false,
            connected_networks,
            is_default_network_without_overlay: configuration.lines().any(is_no_overlay),
        }
    }
}

impl Gate<'_> {
    /// Why no Service of this cluster may be handed over.
    pub fn cluster_obstacle(self) -> Option<String> {
        let nodes_where = |test: fn(&Node) -> bool| {
            let found = self.state.nodes.iter().filter(|(_, node)| test(node));
            some_of(found.map(|(name, _)| name), 3)
        };
        let windows = nodes_where(Node::is_windows);
        if !windows.is_empty() {
            return Some(format!("kube-proxy on Windows ({windows}) ignores handed-over Services"));
        }
        let dpu_hosts = nodes_where(Node::is_dpu_host);
        if !dpu_hosts.is_empty() {
            return Some(format!("the agent cannot serve DPU hosts ({dpu_hosts})"));
        }
        if self.features.is_default_network_without_overlay {
            return Some("the agent does not serve a default network with no overlay".into());
        }
        None
    }

    /// What ovnkube does for this Service and the agent would not.
    pub fn loss(self, name: &Name, service: &Service) -> Option<String> {
        if let Some(hazard) = hazard(name, service) {
            return Some(format!("it is unsafe: {hazard}"));
        }
        let agent_serves_egress = self.settings.egress.is_some() && !self.features.serves_egress;
        if self.features.egress_services.contains(name) && !agent_serves_egress {
            let advice = "turn ovnkube's egress services off and the agent's on first";
            return Some(format!("ovnkube would stop serving its EgressService; {advice}"));
        }
        self.loss_on_network(self.state.networks.known(name)?)
    }

    fn loss_on_network(self, network: &Network) -> Option<String> {
        if !network.is_plain_overlay {
            return Some("the agent does not serve no-overlay, EVPN or Uplink networks".into());
        }
        let nodes = self.state.linux_nodes().filter_map(|name| self.state.node(name));
        let mut nodes_sharing_nb = nodes.filter(|node| !node.has_own_nb);
        if network.is_layer2 && nodes_sharing_nb.nth(1).is_some() {
            return Some("its layer 2 network has several nodes in one NB".into());
        }
        let topology = if network.is_layer2 { "layer2" } else { "layer3" };
        let network_key = format!("{topology}_{}", network.id?);
        let connect = self.features.connected_networks.get(&network_key)?;
        Some(format!("the networks of ClusterNetworkConnect {connect} would lose its cluster IP"))
    }

    pub fn verdict(self, name: &Name, direction: Direction) -> Verdict {
        let Self { state, settings, .. } = self;
        let foreign = &ForeignVips::default();
        let resolved = resolve_as_ours(name, Inputs { state, settings, foreign });
        let Some(service) = state.services.get(name) else {
            return Verdict::Skip(resolved.obstacle().unwrap_or_default());
        };
        let stage = Stage::from_service(service);
        if stage.direction().is_none() {
            return Verdict::Skip("it is another proxy's".into());
        }
        let needs_no_proxy = service.cluster_ips.is_empty() && stage == Stage::Ovnkube;
        if stage == Stage::goal(direction) || needs_no_proxy {
            return Verdict::Done;
        }
        if direction == Direction::Over && !stage.is_labelled() {
            let obstacle = self.cluster_obstacle().or_else(|| self.loss(name, service));
            if let Some(reason) = obstacle.or_else(|| resolved.obstacle()) {
                return Verdict::Skip(reason);
            }
        }
        match resolved {
            Resolved::Served(model) => Verdict::Go(differences(service, &model)),
            Resolved::Absent(_) | Resolved::Frozen(_) => Verdict::Go(Vec::new()),
        }
    }

    /// The verdict for a command, whose work the `cluster` role would undo if the Service's
    /// annotation asked for the opposite.
    pub fn verdict_for_command(self, name: &Name, direction: Direction) -> Verdict {
        let request = self.state.services.get(name).and_then(|service| service.hand_over.request);
        let asks_for_opposite = request.is_some_and(|request| request != direction);
        match self.verdict(name, direction) {
            Verdict::Go(_) if asks_for_opposite => Verdict::Skip(format!(
                "its annotation {HAND_OVER_ANNOTATION} asks for the opposite"
            )),
            verdict => verdict,
        }
    }
}

/// What is different under the agent than under ovnkube.
fn differences(service: &Service, model: &Model) -> Vec<String> {
    let mut differences = Vec::new();
    let follows_hints = model.frontends.iter().any(|served| {
        let backend_set = &served.inside.backend_set;
        let has_hints = !backend_set.by_node.is_empty() || !backend_set.by_zone.is_empty();
        has_hints && !backend_set.is_local
    });
    if follows_hints {
        differences.push("topology hints keep clients to nearby endpoints".into());
    }
    let restricted = model.frontends.iter().filter(|served| served.allowed_sources.is_some());
    for address in restricted.filter_map(|served| served.frontend.address).unique() {
        differences.push(format!("{address} is open only to its source ranges"));
    }
    for ingress in service.ingress.iter().filter(|ingress| ingress.proxied) {
        differences.push(format!("pods reach {} through the real load balancer", ingress.address));
    }
    for address in model.off_network() {
        differences.push(format!("{address} is no backend, being off its network"));
    }
    differences.extend(model.warnings.iter().map(ToString::to_string));
    differences
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_service_goes_with_its_differences_or_is_skipped_with_the_cause() {
        use Direction::{Back, Over};
        let own_network = global("v1", "Namespace", "default")
            .label("k8s.ovn.org/primary-user-defined-network", "");
        let ingress = || web().ingress("192.0.2.1");
        let on_layer2 = all![web(), tenant("default", "layer2", 1)];
        for (objects, to, expected) in [
            (all![on_layer2, nodes(2)], Over, "several nodes in one NB"),
            (all![on_layer2, nodes(1)], Over, "Go([])"),
            (all![web()], Over, "Go([])"),
            (all![web().handed_over()], Over, "Done"),
            (all![web()], Back, "Done"),
            (all![service("web", "None")], Over, "Done"),
            (all![web().label(PROXY_LABEL, "x")], Over, "another proxy's"),
            (all![web().label(PROXY_LABEL, "x")], Back, "another proxy's"),
            (all![service("kubernetes", "10.96.0.1")], Over, "it is unsafe"),
            (all![service("kubernetes", "10.96.0.1").handed_over()], Back, "Go([])"),
            (all![web(), own_network], Over, "user-defined network"),
            (all![web().handed_over(), own_network], Back, "Go([])"),
            (all![web(), malformed_slice("web")], Over, "is malformed"),
            (all![web(), slice("web", &["10.0.0.1 zone=a"])], Over, "Go([\"topology hints"),
            (
                all![ingress().set("spec.loadBalancerSourceRanges", vec!["10.0.0.0/8"])],
                Over,
                "192.0.2.1 is open only to",
            ),
            (
                all![ingress().set("status.loadBalancer.ingress.0.ipMode", "Proxy")],
                Over,
                "through the real load balancer",
            ),
            (all![web().external("10.96.0.10")], Over, "external IP 10.96.0.10 is not served"),
        ] {
            let found = verdict(objects, to, &Settings::default(), &OvnkubeFeatures::default());
            assert!(found.contains(expected), "{found}");
        }
    }

    fn dynamic(object: Value) -> DynamicObject {
        serde_json::from_value(object).unwrap()
    }

    fn verdict(
        objects: Vec<Value>,
        direction: Direction,
        settings: &Settings,
        features: &OvnkubeFeatures,
    ) -> String {
        let gate = Gate { state: &state(objects), settings, features };
        let name = gate.state.services.names().next().unwrap();
        format!("{:?}", gate.verdict_for_command(name, direction))
    }

    #[test]
    fn what_only_ovnkube_does_keeps_a_service_with_it_and_never_keeps_one_from_going_back() {
        let fallback = "traffic-policy.network.alpha.openshift.io/local-with-fallback";
        let none = OvnkubeFeatures::default;
        let egress =
            || OvnkubeFeatures::parse(&[dynamic(namespaced("", "", "web").into())], &[], None);
        let connecting = |kind: &str, networks: &str| {
            let connect = global("", "", "bridge")
                .annotate(CONNECTED_NETWORKS_ANNOTATION, networks)
                .set("spec.connectivity", vec![kind]);
            OvnkubeFeatures::parse(&[], &[dynamic(connect.into())], None)
        };
        let configured = |text: &str| {
            let config_map = dynamic(json!({"data": {"ovnkube.conf": text}}));
            OvnkubeFeatures::parse(&[], &[], Some(&config_map))
        };
        let on_network = tenant("default", "layer3", 7);
        let network_with = |field: &str| {
            let mut objects = on_network.clone();
            let config = objects[1]["spec"]["config"].as_str().unwrap();
            objects[1]["spec"]["config"] = config.replacen('{', &format!("{{{field},"), 1).into();
            objects
        };
        let windows = node(1).label("kubernetes.io/os", "windows");
        let dpu_host = node(1).label("k8s.ovn.org/dpu-host", "");
        let idled = web().annotate("idling.alpha.openshift.io/idled-at", "2030-01-01T00:00:00Z");
        let exposed = web().node_port(30080).annotate(fallback, "");
        for (service, others, features, expected) in [
            (web(), all![windows], none(), "Windows (n1)"),
            (web(), all![dpu_host], none(), "DPU hosts (n1)"),
            (idled, all![], none(), "it is idled"),
            (exposed.clone().local(), all![], none(), "local-with-fallback"),
            (exposed, all![], none(), "Go("),
            (web().affinity(86_400), all![], none(), "86,400 s"),
            (web().affinity(10_800), all![], none(), "Go("),
            (web(), all![], egress(), "its EgressService"),
            (web(), all![], configured("[default]\ntransport = no-overlay\n"), "no overlay"),
            (web(), all![], configured("[default]\nmtu=1400\n"), "Go("),
            (web(), network_with(r#""transport":"no-overlay""#), none(), "no-overlay"),
            (web(), network_with(r#""uplink":"blue""#), none(), "Uplink"),
            (web(), all![on_network], connecting("ServiceNetwork", r#"{"layer3_7":{}}"#), "bridge"),
            (web(), all![on_network], connecting("ServiceNetwork", r#"{"layer3_8":{}}"#), "Go("),
            (web(), all![on_network], connecting("PodNetwork", r#"{"layer3_7":{}}"#), "Go("),
        ] {
            let settings = &Settings::default();
            let over = verdict(all![service, others], Direction::Over, settings, &features);
            assert!(over.contains(expected), "{over}");
            assert_eq!(over.starts_with("Go("), expected == "Go(", "{over}");
            let handed_over = all![service.clone().handed_over(), others];
            assert!(verdict(handed_over, Direction::Back, settings, &features).starts_with("Go("));
        }

        let settings = &Settings { egress: Some(Default::default()), ..Settings::default() };
        assert_eq!(verdict(all![web()], Direction::Over, settings, &egress()), "Go([])");
        let both_serve = OvnkubeFeatures { serves_egress: true, ..egress() };
        assert!(verdict(all![web()], Direction::Over, settings, &both_serve).starts_with("Skip"));
    }

    #[test]
    fn a_command_does_not_fight_the_annotation() {
        let service = web().annotate(HAND_OVER_ANNOTATION, "true").handed_over();
        let found =
            verdict(all![service], Direction::Back, &Settings::default(), &Default::default());
        assert!(found.contains("asks for the opposite"), "{found}");
    }
}
