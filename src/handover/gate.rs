//! Whether a Service may change proxies, and what its clients would notice.
//!
//! The proxy label hides a Service from every informer of ovnkube (`factory/factory.go`), so a
//! hand-over also ends whatever else ovnkube does for it.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::api::{Direction, HAND_OVER_ANNOTATION};
use crate::cluster::{Node, Service, State};
use crate::egress::api::EgressService;
use crate::kube::{RequestError, api_resource, name_of};
use crate::ovnkube::deployment::{ConfigFile, DYNAMIC_NETWORKS, EGRESS_SERVICES};
use crate::ovnkube::{Network, platform};
use crate::rpc::Agents;
use crate::services::hand_over::{Stage, hazard};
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

/// What ovnkube is asked to do for Services, by its settings and by objects that the agent does not always watch.
#[derive(Debug, Default)]
pub struct OvnkubeFeatures {
    pub config_file: ConfigFile,
    egress_services: HashSet<Name>,
    /// Whether ovnkube has its own egress services on.
    serves_egress: bool,
    /// The [`platform::connected_networks`], if a node may lack their switches. The agent can share a Service only
    /// on the nodes that have the switch of its network.
    dynamically_connected: HashMap<String, Text>,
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
        let egress_services = client.all(&api_resource::<EgressService>()).list().await?;
        let config_file = platform::config_file(client, namespace).await?;
        let mut dynamically_connected = HashMap::new();
        if installation.has_dynamic_networks || config_file.turns_on(DYNAMIC_NETWORKS) {
            let connects = platform::network_connects(client).await?;
            dynamically_connected = platform::connected_networks(&connects);
        }
        Ok(Self {
            egress_services: egress_services.iter().map(name_of).collect(),
            serves_egress: !installation.ovnkube_egress_pods.is_empty()
                || config_file.turns_on(EGRESS_SERVICES),
            dynamically_connected,
            config_file,
        })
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
        if self.features.config_file.has_no_overlay() {
            return Some("the agent does not serve a default network with no overlay".into());
        }
        None
    }

    /// What ovnkube does for this Service and the agent would not.
    pub fn loss(self, name: &Name) -> Option<String> {
        if let Some(hazard) = hazard(name) {
            return Some(format!("it is unsafe: {hazard}"));
        }
        let agent_serves_egress = self.settings.is_egress_beside_ovnkube()
            || (self.settings.egress.is_some() && !self.features.serves_egress);
        if self.features.egress_services.contains(name) && !agent_serves_egress {
            let advice = "run the agent with --egress and --egress-beside-ovnkube first";
            return Some(format!("ovnkube would stop serving its EgressService; {advice}"));
        }
        self.loss_on_network(self.state.networks.known(name)?)
    }

    /// Another load balancer finds an egress host by ovnkube's label, which the agent cannot set beside ovnkube.
    /// Whoever sets the proxy label by hand may have given it the agent's label instead, so this is no [`Self::loss`].
    fn loss_of_host_label(self, name: &Name, service: &Service) -> Option<String> {
        let is_announced_by_other = !service.ingress.is_empty() && !service.is_assigned();
        if self.settings.is_egress_beside_ovnkube()
            && self.features.egress_services.contains(name)
            && is_announced_by_other
        {
            let cause = "its egress host would lose the label by which its address is announced";
            return Some(format!("{cause}; let the agent announce it first"));
        }
        None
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
        let connect = self.features.dynamically_connected.get(&network_key)?;
        Some(format!(
            "with dynamic network allocation, the networks of ClusterNetworkConnect {connect} would \
             lose its cluster IP on some nodes"
        ))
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
            let obstacle = self.cluster_obstacle().or_else(|| self.loss(name));
            let obstacle = obstacle.or_else(|| self.loss_of_host_label(name, service));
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
    differences.extend(controls_in_words(service, model));
    differences.extend(model.warnings.iter().map(ToString::to_string));
    differences
}

/// What the Service's traffic controls do. ovnkube follows none of them.
fn controls_in_words(service: &Service, model: &Model) -> Vec<String> {
    let controls = service.controls();
    let mut effects = Vec::new();
    if !controls.shares.is_empty() {
        let shares =
            controls.shares.iter().map(|share| format!("{}={}", share.service, share.weight));
        effects.push(format!(
            "its connections go to the Services {}, and not to its own endpoints",
            shares.format(",")
        ));
    } else if model.is_weighted {
        effects.push("the weights of its EndpointSlices divide its connections".into());
    }
    if model.consistent_hash.is_some() {
        effects.push("a consistent hash picks the backend".into());
    }
    if model.frontends.iter().any(|served| served.direct.is_some()) {
        effects.push("direct server return keeps outside clients' addresses".into());
    }
    if service.has_port_ranges() {
        effects.push(format!("the ports {} are served", controls.port_ranges));
    }
    if let Some(check) = &controls.health_check {
        effects.push(format!("an endpoint that fails the check {check} gets no new connections"));
    }
    effects
}

#[cfg(test)]
mod tests {
    use kube::api::DynamicObject;
    use serde_json::Value;

    use super::*;
    use crate::ovnkube::keys::CONNECTED_NETWORKS_ANNOTATION;
    use crate::settings::EgressSettings;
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

    #[test]
    fn a_hand_back_names_each_traffic_control_that_would_be_lost() {
        for (key, value, expected) in [
            ("backends", "web=9,other=1", "go to the Services other=1,web=9"),
            ("lb-algorithm", "maglev", "a consistent hash"),
            ("forwarding-mode", "dsr", "direct server return"),
            ("ports", "udp/10-20", "the ports 10-20/UDP"),
            ("health-check", "tcp", "fails the check tcp"),
        ] {
            let service =
                web().ingress("192.0.2.1").annotate(&format!("ovn-nb-agent/{key}"), value);
            let found = verdict(
                all![service.handed_over()],
                Direction::Back,
                &Settings::default(),
                &Default::default(),
            );
            assert!(found.starts_with("Go(") && found.contains(expected), "{found}");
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
        let egress = || OvnkubeFeatures { egress_services: [name("web")].into(), ..none() };
        let connecting = |kind: &str, networks: &str| {
            let connect = global("", "", "bridge")
                .annotate(CONNECTED_NETWORKS_ANNOTATION, networks)
                .set("spec.connectivity", vec![kind]);
            let dynamically_connected = platform::connected_networks(&[dynamic(connect.into())]);
            OvnkubeFeatures { dynamically_connected, ..none() }
        };
        let configured =
            |text| OvnkubeFeatures { config_file: ConfigFile::parse(text).unwrap(), ..none() };
        let on_network = tenant("default", "layer3", 7);
        let network_with = |field: &str| {
            let mut objects = on_network.clone();
            let config = objects[1]["spec"]["config"].as_str().unwrap();
            objects[1]["spec"]["config"] = config.replacen('{', &format!("{{{field},"), 1).into();
            objects
        };
        let windows = node(1).label("kubernetes.io/os", "windows");
        let dpu_host = node(1).label("k8s.ovn.org/dpu-host", "");
        let openshift_dpu_host = node(1).label("network.operator.openshift.io/dpu-host", "");
        let idled = web().annotate("idling.alpha.openshift.io/idled-at", "2030-01-01T00:00:00Z");
        let exposed = web().node_port(30080).annotate(fallback, "");
        for (service, others, features, expected) in [
            (web(), all![windows], none(), "Windows (n1)"),
            (web(), all![dpu_host], none(), "DPU hosts (n1)"),
            (web(), all![openshift_dpu_host], none(), "DPU hosts (n1)"),
            (idled, all![], none(), "Go("),
            (exposed.local(), all![], none(), "Go("),
            (web().affinity(86_400), all![], none(), "Go("),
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
        let beside = EgressSettings { is_beside_ovnkube: true, ..Default::default() };
        let settings = &Settings { egress: Some(beside), ..Settings::default() };
        assert_eq!(verdict(all![web()], Direction::Over, settings, &both_serve), "Go([])");
        let over = |service: Object| verdict(all![service], Direction::Over, settings, &both_serve);
        let [ours, others] = [web().assigned("192.0.2.1"), web().ingress("192.0.2.1")];
        assert_eq!(over(ours), "Go([])");
        assert!(over(others).contains("would lose the label"));
    }

    #[test]
    fn a_command_does_not_fight_the_annotation() {
        let service = web().annotate(HAND_OVER_ANNOTATION, "true").handed_over();
        let found =
            verdict(all![service], Direction::Back, &Settings::default(), &Default::default());
        assert!(found.contains("asks for the opposite"), "{found}");
    }
}
