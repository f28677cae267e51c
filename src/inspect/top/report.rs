//! The Services with their rates, as data that can also be printed as JSON.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::{Itertools, chain};
use serde::Serialize;

use super::rates::{ClusterRates, Rates};
use crate::cluster::{Condition, Proxy, Service, State};
use crate::egress::{EgressServices, ovnkubes_host};
use crate::pools::bgp::advertisers;
use crate::settings::Settings;
use crate::util::{AGENT, Name, Text};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    /// The Services that reject connections come first, and then the busiest.
    pub services: Vec<Summary>,
    pub without_rates: BTreeMap<Text, String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub service: Name,
    pub served_by: &'static str,
    /// The ingress IPs and the external IPs, and then the cluster IPs.
    pub addresses: Vec<IpAddr>,
    pub announcer: Option<Text>,
    /// The nodes that advertise the ingress IPs with BGP.
    pub advertisers: Vec<Text>,
    pub egress_host: Option<Text>,
    /// A pod with an address of each family counts once in these two.
    pub ready_backends: usize,
    pub backends: usize,
    /// Only the agent's own Services have rates.
    pub per_second: Option<Rates>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    pub summary: Summary,
    pub by_port: BTreeMap<String, Rates>,
    /// The nodes that have picked the backends, which are the clients' own or those where their packets arrive.
    pub by_node: BTreeMap<Text, Rates>,
    pub by_backend: Vec<BackendRow>,
    /// The connections a second that were served, but by an unknown backend.
    pub to_unknown_backends: f64,
    pub without_rates: BTreeMap<Text, String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendRow {
    pub address: IpAddr,
    pub node: Option<Text>,
    pub state: &'static str,
    pub connections_per_second: Option<f64>,
}

const READY: &str = "ready";

/// All that the reports are made from.
pub struct Cluster<'a> {
    state: &'a State,
    settings: &'a Settings,
    egress: EgressServices,
    rates: &'a ClusterRates,
}

impl<'a> Cluster<'a> {
    pub fn new(state: &'a State, settings: &'a Settings, rates: &'a ClusterRates) -> Self {
        let egress = EgressServices::new(state, settings);
        Self { state, settings, egress, rates }
    }

    /// A headless Service has no proxy, and is left out.
    pub fn overview(&self, namespace: Option<&str>) -> Overview {
        let is_shown = |(name, service): &(&Name, &Service)| {
            !service.cluster_ips.is_empty()
                && namespace.is_none_or(|namespace| name.namespace == namespace)
        };
        let shown = self.state.services.iter().filter(is_shown);
        let mut services = shown.map(|(name, service)| self.summary(name, service)).collect_vec();
        services.sort_by(|a, b| {
            let load = |summary: &Summary| {
                summary
                    .per_second
                    .map_or([-1.0; 3], |rates| [rates.rejected, rates.connections, rates.bytes])
            };
            let by_load = load(b).partial_cmp(&load(a)).unwrap_or(std::cmp::Ordering::Equal);
            by_load.then_with(|| a.service.cmp(&b.service))
        });
        Overview { services, without_rates: self.without_rates() }
    }

    /// Returns `None` if there is no such Service, or it is malformed.
    pub fn detail(&self, name: &Name) -> Option<Detail> {
        let service = self.state.services.get(name)?;
        let summary = self.summary(name, service);
        let mut by_port = BTreeMap::<_, Rates>::new();
        let mut by_node = BTreeMap::<_, Rates>::new();
        let mut by_address = BTreeMap::<IpAddr, f64>::new();
        for (node, measured) in self.rates.measured() {
            for (port, &rates) in measured.ports.iter().filter(|(port, _)| port.service == *name) {
                *by_port.entry(port.label()).or_default() += rates;
                *by_node.entry(node.clone()).or_default() += rates;
            }
            for ((_, address), rate) in
                measured.backends.iter().filter(|((service, _), _)| service == name)
            {
                *by_address.entry(*address).or_default() += rate;
            }
        }
        let Rates { connections, rejected, .. } = summary.per_second.unwrap_or_default();
        let to_unknown_backends =
            (connections - rejected - by_address.values().sum::<f64>()).max(0.0);

        let mut by_backend = self.backends(name, service);
        if summary.per_second.is_some() {
            for row in &mut by_backend {
                row.connections_per_second = Some(by_address.remove(&row.address).unwrap_or(0.0));
            }
        }
        for (address, rate) in by_address.into_iter().filter(|&(_, rate)| rate > 0.0) {
            by_backend.push(BackendRow {
                address,
                node: None,
                state: "gone",
                connections_per_second: Some(rate),
            });
        }
        let without_rates = self.without_rates();
        Some(Detail { summary, by_port, by_node, by_backend, to_unknown_backends, without_rates })
    }

    fn summary(&self, name: &Name, service: &Service) -> Summary {
        let Self { state, settings, .. } = *self;
        let is_ours = service.proxy.is_agent(settings.services);
        let served_by = match service.proxy {
            _ if is_ours => AGENT,
            Proxy::Other => "another",
            Proxy::Default | Proxy::Ours => "ovnkube",
        };
        let mut backends = self.backends(name, service);
        backends.retain(|row| {
            service
                .cluster_ips
                .first()
                .is_some_and(|first| first.is_ipv4() == row.address.is_ipv4())
        });
        let own_host = self.egress.request(name).and_then(|request| request.host.clone());
        let advertising = advertisers(service, state, settings, |name| {
            state.metallb.frr_configurations.get(name)
        });
        // A node finds the Service of a counter through the claims.
        let has_rates =
            is_ours && !state.has_unknown_claims(name) && self.rates.measured().next().is_some();
        Summary {
            service: name.clone(),
            served_by,
            addresses: chain(service.exposed_addresses(), service.cluster_ips.iter().copied())
                .unique()
                .collect(),
            announcer: service.announcer().map(Text::from),
            advertisers: advertising.into_iter().map(Text::from).collect(),
            egress_host: own_host.or_else(|| ovnkubes_host(name, state, settings).map(Text::from)),
            ready_backends: backends.iter().filter(|row| row.state == READY).count(),
            backends: backends.len(),
            per_second: if has_rates {
                Some(self.rates.by_service.get(name).copied().unwrap_or_default())
            } else {
                None
            },
        }
    }

    /// Each of a Service's endpoints once, in its best condition.
    fn backends(&self, name: &Name, service: &Service) -> Vec<BackendRow> {
        let is_ours = service.proxy.is_agent(self.settings.services);
        let backings =
            if is_ours { self.state.backing_services(name).collect_vec() } else { vec![name] };
        let mut endpoints = Vec::new();
        for backing in backings {
            let checks = [self.state.controls_of(name), self.state.controls_of(backing)];
            for endpoint in self.state.own_slices_of(backing).flat_map(|slice| &slice.endpoints) {
                let is_failing = is_ours
                    && checks
                        .iter()
                        .flatten()
                        .any(|controls| controls.is_failing(endpoint.address));
                endpoints.push((endpoint, is_failing));
            }
        }
        endpoints.sort();
        endpoints.dedup_by_key(|(endpoint, _)| endpoint.address);
        let mut rows = Vec::new();
        for (endpoint, is_failing) in endpoints {
            let state = match endpoint.condition {
                Condition::Unready => "not ready",
                Condition::Draining => "terminating",
                Condition::Ready if is_failing => "fails its check",
                Condition::Ready => READY,
            };
            rows.push(BackendRow {
                address: endpoint.address,
                node: endpoint.node.clone(),
                state,
                connections_per_second: None,
            });
        }
        rows
    }

    /// The nodes of which some traffic is missing from the rates, each with the cause.
    fn without_rates(&self) -> BTreeMap<Text, String> {
        let mut nodes = self.rates.silent_nodes.clone();
        for node in self.rates.unmeasured_nodes() {
            nodes.insert(node.clone(), "it has given only one reading so far".into());
        }
        for (node, _) in self.rates.measured().filter(|(_, measured)| measured.has_overflow) {
            nodes
                .insert(node.clone(), "it has traffic to more ports than it can tell apart".into());
        }
        nodes
    }
}
