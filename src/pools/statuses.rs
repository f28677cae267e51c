//! Decides what MetalLB's status objects say. They follow what is recorded, and nothing is decided from them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, chain};
use serde_json::{Value, json};

use super::api::PoolApi;
use super::api::metallb::Component;
use super::bgp::{self, Bgp};
use super::{allocator, resource_warnings};
use crate::cluster::State;
use crate::egress::EgressServices;
use crate::failover::election::Advertised;
use crate::kube::ObjectEvent;
use crate::settings::Settings;
use crate::util::text::digest;
use crate::util::{AGENT, Name, Text};

/// There is a `ServiceBGPStatus` for each Service on each node, and etcd must hold them all.
const MAX_BGP_STATUSES: usize = 50_000;
const MAX_ERRORS_SHOWN: usize = 20;
const MAX_LABEL_VALUE: usize = 63;

/// The status of each object of one kind as JSON, by the object's name.
pub type StatusesByName = BTreeMap<Text, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Statuses {
    pub l2: StatusesByName,
    pub bgp: StatusesByName,
    pub configuration: StatusesByName,
    /// Whether some Services have no `ServiceBGPStatus`, because of [`MAX_BGP_STATUSES`].
    pub is_cut_short: bool,
}

impl Statuses {
    pub fn new(state: &State, settings: &Settings) -> Self {
        let mut statuses = Self::default();
        // MetalLB's own parts write these objects while they run, and a speaker deletes any other of its Service.
        let metallb = &state.metallb;
        if metallb.pod(Component::Speaker).is_some() || metallb.pod(Component::Controller).is_some()
        {
            return statuses;
        }
        let egress = EgressServices::new(state, settings);
        let Some(mut bgp) = Bgp::as_recorded(state, settings, &egress) else { return statuses };
        for (name, service) in state.pool_users().filter(|(_, service)| service.is_assigned()) {
            let Some(advertised) = Advertised::find(name, service, state, settings) else {
                continue;
            };
            if let Some(node) = service.announcer() {
                let status = service_status(name, node, "interfaces", interfaces(&advertised));
                statuses.l2.insert(object_name("l2", name, node), status);
            }
            if statuses.bgp.len() >= MAX_BGP_STATUSES {
                statuses.is_cut_short = true;
                continue;
            }
            for (node, peers) in bgp::advertised_to(&mut bgp, name, service) {
                let peers = peers.into_iter().map(|peer| json!(peer)).collect();
                let status = service_status(name, node, "peers", peers);
                statuses.bgp.insert(object_name("bgp", name, node), status);
            }
        }
        let errors = configuration_errors(state, bgp.warnings);
        statuses.configuration.insert(AGENT.into(), configuration_status(&errors));
        statuses
    }
}

/// The labels that MetalLB gives an object with this status, by which users select it.
pub fn labels_for(status: &Value) -> BTreeMap<&'static str, &str> {
    if status.get("node").is_none() {
        return [("metallb.io/component-type", "controller")].into();
    }
    let mut labels = BTreeMap::new();
    for (key, field) in [
        ("metallb.io/node", "node"),
        ("metallb.io/service-name", "serviceName"),
        ("metallb.io/service-namespace", "serviceNamespace"),
    ] {
        if let Some(value) = status[field].as_str().filter(|value| value.len() <= MAX_LABEL_VALUE) {
            labels.insert(key, value);
        }
    }
    labels
}

/// The CRDs let nobody change a status' node, so each node has an object of its own.
fn object_name(prefix: &str, service: &Name, node: &str) -> Text {
    format!("{prefix}-{}", digest(&format!("{service} {node}"))).into()
}

fn service_status(service: &Name, node: &str, list_name: &str, list: Vec<Value>) -> String {
    let mut status =
        json!({"node": node, "serviceName": service.name, "serviceNamespace": service.namespace});
    if !list.is_empty() {
        status[list_name] = list.into();
    }
    status.to_string()
}

/// As under MetalLB, a status lists no interface if an advertisement allows all.
fn interfaces(advertised: &Advertised) -> Vec<Value> {
    let lists = || advertised.l2.iter().map(|(_, advertisement)| &advertisement.interfaces);
    if lists().any(Vec::is_empty) {
        return Vec::new();
    }
    let names: BTreeSet<&Text> = lists().flatten().collect();
    names.into_iter().map(|name| json!({"name": name})).collect()
}

fn configuration_errors(state: &State, of_bgp: Vec<ObjectEvent>) -> Vec<String> {
    let of_resources = resource_warnings(state).filter(|event| event.reason == "InvalidResource");
    let mut errors = chain(of_resources, of_bgp).map(|event| event.to_string()).collect_vec();
    for (name, why) in allocator::invalid_pools(state) {
        if state.pools.get(name).is_some_and(|pool| pool.api == PoolApi::MetalLb) {
            errors.push(format!("IPAddressPool {name}: {why}"));
        }
    }
    errors.into_iter().sorted().dedup().collect()
}

fn configuration_status(errors: &[String]) -> String {
    if errors.is_empty() {
        return json!({"result": "Valid"}).to_string();
    }
    let summary = errors.iter().take(MAX_ERRORS_SHOWN).join("\n");
    json!({"errorSummary": summary, "result": "Invalid"}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::MetalLbSettings;
    use crate::testing::*;

    fn statuses(objects: Vec<Value>) -> Statuses {
        let metallb = Some(MetalLbSettings::default());
        Statuses::new(&state(objects), &Settings { metallb, ..Settings::default() })
    }

    #[test]
    fn the_statuses_name_the_announcer_and_the_mistakes_unless_metallb_runs() {
        let announced = web().adopted("198.51.100.1").annotate(ANNOUNCER, "n2");
        let on_eth1 = l2_advertisement("a").set("spec.interfaces", vec!["eth1"]);
        let cluster = all![nodes(2), address_pool("p", &["198.51.100.0/24"]), announced, on_eth1];
        let only = |statuses: StatusesByName| -> Value {
            serde_json::from_str(&statuses.into_values().exactly_one().unwrap()).unwrap()
        };
        let valid = statuses(cluster.clone());
        let on_any = json!({"node": "n2", "serviceName": "web", "serviceNamespace": "default"});
        assert_eq!(
            only(valid.l2),
            Object(on_any.clone()).set("interfaces", json!([{"name": "eth1"}])).0
        );
        assert_eq!(only(valid.configuration), json!({"result": "Valid"}));
        assert_eq!(only(statuses(all![cluster, l2_advertisement("b")]).l2), on_any);

        let mistakes =
            all![bgp_peer("r", "192.0.2.1").set("spec.myASN", 0), address_pool("q", &["x"])];
        let invalid = only(statuses(all![cluster, mistakes]).configuration);
        let lines = invalid["errorSummary"].as_str().unwrap().lines();
        let subjects = lines.map(|line| line.split(':').next().unwrap()).collect_vec();
        assert_eq!(subjects, ["BGPPeer metallb-system/r", "IPAddressPool metallb-system/q"]);
        assert_eq!(invalid["result"], "Invalid");

        for component in ["speaker", "controller"] {
            assert_eq!(statuses(all![cluster, metallb_pod(component)]), Statuses::default());
        }
    }
}
