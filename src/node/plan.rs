//! What one node's kernel must do, kept up to date one Service at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use itertools::chain;

use super::egress::EgressPlan;
use super::frontends::{self, HostFrontend, Key};
use crate::cluster::{Changed, GatewayMode, Name, Node, State};
use crate::net::Protocol;
use crate::services::Subject;
use crate::settings::Settings;

const USUAL_BRIDGE: &str = "breth0";

#[derive(Debug, Default)]
pub struct NodePlan {
    pub name: String,
    /// As it was last seen well-formed.
    pub node: Node,
    pub egress: Option<EgressPlan>,
    /// A malformed Service keeps its frontends, so two Services may have the same one.
    frontends: BTreeMap<Key, BTreeMap<Name, HostFrontend>>,
    keys: HashMap<Name, Vec<Key>>,
    /// What each changed frontend was when the changes were last taken.
    changes: Changes,
    announced: BTreeMap<Name, Vec<IpAddr>>,
    /// Each `healthCheckNodePort`, with the ready endpoints on this node.
    health_ports: BTreeMap<Name, (u16, usize)>,
}

pub type Changes = BTreeMap<Key, Option<HostFrontend>>;

impl NodePlan {
    /// Gives nothing while there is no well-formed Node.
    pub fn new(name: &str, state: &State, settings: &Settings) -> Option<Self> {
        let mut plan =
            Self { name: name.into(), node: state.node(name)?.clone(), ..Self::default() };
        state.services.names().for_each(|name| plan.update_service(name, state, settings));
        plan.update_egress(state, settings);
        Some(plan)
    }

    pub fn update(&mut self, changed: &Changed, state: &State, settings: &Settings) {
        let new_node = state.node(&self.name).filter(|&node| *node != self.node);
        if let Some(node) = new_node {
            self.node = node.clone();
        }
        let all =
            state.services.names().take_while(|_| new_node.is_some() || changed.node_addresses);
        for name in chain!(&changed.services, changed.endpoints.keys(), all) {
            self.update_service(name, state, settings);
        }
        if changed.nodes || !changed.egress.is_empty() {
            self.update_egress(state, settings);
        }
    }

    fn update_egress(&mut self, state: &State, settings: &Settings) {
        let before = self.egress.take().unwrap_or_default();
        self.egress = (settings.egress.is_some())
            .then(|| EgressPlan::of(&self.name, &self.node, state, settings, before));
    }

    /// A Service with a malformed slice stays as it was, as its rows in NB do.
    fn update_service(&mut self, name: &Name, state: &State, settings: &Settings) {
        let service = state.services.get(name);
        match service.filter(|it| it.is_assigned() && it.announcer() == Some(&self.name)) {
            Some(service) => {
                let addresses = service.ingress.iter().map(|ingress| ingress.address);
                self.announced.insert(name.clone(), addresses.collect())
            }
            None => self.announced.remove(name),
        };
        if state.doubt(name).is_some() {
            return;
        }
        let subject = Subject::served(name, state, settings);
        match subject.and_then(|subject| frontends::health_port(subject, &self.name)) {
            Some(port) => self.health_ports.insert(name.clone(), port),
            None => self.health_ports.remove(name),
        };
        let frontends = subject.map(|subject| frontends::of(subject, &self.name, &self.node));
        self.replace_frontends(name, frontends.unwrap_or_default());
    }

    fn replace_frontends(&mut self, service: &Name, frontends: Vec<(Key, HostFrontend)>) {
        for key in self.keys.remove(service).unwrap_or_default() {
            let claims = self.claims(key);
            claims.remove(service);
            if claims.is_empty() {
                self.frontends.remove(&key);
            }
        }
        for (key, frontend) in frontends {
            self.claims(key).insert(service.clone(), frontend);
            self.keys.entry(service.clone()).or_default().push(key);
        }
    }

    /// The claims on a frontend that is about to change.
    fn claims(&mut self, key: Key) -> &mut BTreeMap<Name, HostFrontend> {
        let claims = self.frontends.entry(key).or_default();
        self.changes.entry(key).or_insert_with(|| claims.values().next().cloned());
        claims
    }

    /// The frontends that have changed since the last call, each as it was then.
    pub fn take_changes(&mut self) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        changes.retain(|&key, before| before.as_ref() != self.frontend(key));
        changes
    }

    pub fn frontend(&self, key: Key) -> Option<&HostFrontend> {
        self.frontends.get(&key)?.values().next()
    }

    pub fn frontends(&self) -> impl Iterator<Item = (Key, &HostFrontend)> {
        self.frontends.iter().filter_map(|(&key, claims)| Some((key, claims.values().next()?)))
    }

    /// Whether any port of this address is steered.
    pub fn steers(&self, address: IpAddr) -> bool {
        let first = Key { socket: SocketAddr::new(address, 0), protocol: Protocol::Tcp };
        let ports = self.frontends.range(first..).take_while(|(key, _)| key.socket.ip() == address);
        ports.filter_map(|(_, claims)| claims.values().next()).any(|frontend| frontend.is_steered)
    }

    pub fn announced(&self) -> BTreeSet<IpAddr> {
        self.announced.values().flatten().copied().collect()
    }

    pub fn health_ports(&self) -> BTreeMap<u16, (Name, usize)> {
        self.health_ports
            .iter()
            .map(|(name, &(port, ready))| (port, (name.clone(), ready)))
            .collect()
    }

    pub fn bridge(&self) -> &str {
        let bridge = self.node.gateway.as_ref().and_then(|gateway| gateway.bridge.as_deref());
        bridge.filter(|bridge| crate::cluster::is_name(bridge)).unwrap_or(USUAL_BRIDGE)
    }

    pub fn gateway_mode(&self) -> Option<GatewayMode> {
        self.node.gateway_mode()
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::cluster::manifest::Manifests;
    use crate::node::frontends::Forwarding;

    const NODE: &str = "{kind: Node, metadata: {name: n1}}";

    fn service(announcer: &str) -> String {
        format!(
            "{{kind: Service,
              metadata: {{name: web, annotations: {{ovn-nb-agent/announcer: {announcer}}}}},
              spec: {{type: LoadBalancer, clusterIP: 10.96.0.10, externalTrafficPolicy: Local,
                ports: [{{port: 80}}]}},
              status: {{loadBalancer: {{ingress: [{{ip: 192.0.2.1}}]}},
                conditions: [{{type: ovn-nb-agent/AddressAssigned}}]}}}}"
        )
    }

    fn slice(port: i32) -> String {
        format!(
            "{{kind: EndpointSlice,
              metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}},
              ports: [{{port: {port}}}], endpoints: [{{addresses: [10.244.1.3], nodeName: n1}}]}}"
        )
    }

    fn plan_after(before: &[&str], after: &[&str]) -> NodePlan {
        let [before, after] = [before, after].map(|objects| {
            let mut manifests = Manifests::default();
            manifests.add_text("test", &objects.join("\n---\n"));
            manifests.state
        });
        let (settings, services) = (Settings::default(), [Name::new("default", "web")].into());
        let mut plan = NodePlan::new("n1", &before, &settings).unwrap();
        assert_eq!(plan.announced().len(), 1);
        plan.update(&Changed { services, nodes: true, ..Changed::default() }, &after, &settings);
        plan
    }

    #[test]
    fn a_service_with_a_malformed_slice_keeps_its_frontends() {
        let web = service("n1");
        let plan = plan_after(&[NODE, &web, &slice(8080)], &[NODE, &web, &slice(70_000)]);
        let outside = plan.frontends().map(|(_, it)| it.from_outside.clone()).collect_vec();
        assert_eq!(outside, [Forwarding::Kept(vec!["10.244.1.3:8080".parse().unwrap()])]);
    }

    #[test]
    fn a_deleted_node_keeps_its_rules_but_stops_announcing_once_replaced() {
        let slice = slice(8080);
        let plan = plan_after(&[NODE, &service("n1"), &slice], &[&service("n2"), &slice]);
        assert_eq!((plan.frontends().count(), plan.announced().len()), (1, 0));
    }
}
