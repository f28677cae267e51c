//! Estimates what programming on demand would save a node.

use itertools::Itertools;

use crate::cluster::State;
use crate::services::{Inputs, Resolved, on_demand, resolve};
use crate::settings::{ProgrammingMode, Settings};

/// What OVN's daemons spend on one frontend's rows, beyond its trap. docs/performance.md has the measurement.
const BYTES_PER_FRONTEND: usize = 85_000;
/// A smaller saving is not worth the dependence on a live node agent.
const MIN_MEGABYTES: usize = 50;

/// The advice, if there is much to save. It counts on an average node, which has its share of the endpoints.
pub fn advice(state: &State, settings: &Settings) -> Option<String> {
    let nodes = state.nodes.iter().filter(|(_, node)| node.has_own_nb).count();
    if settings.programming == ProgrammingMode::OnDemand || nodes == 0 {
        return None;
    }
    let inputs = Inputs { state, settings, foreign: &Default::default() };
    // These two count a Service once for each node on which it could be cold.
    let mut services = 0;
    let mut frontends = 0;
    for name in state.services.names() {
        let Resolved::Served(model) = resolve(name, inputs) else { continue };
        if on_demand::traps(&model, None, inputs).is_err() {
            continue;
        }
        let endpoints = state.slices_of(name).flat_map(|slice| &slice.endpoints);
        let with_endpoint =
            endpoints.filter_map(|endpoint| endpoint.node.as_ref()).unique().count();
        let without_endpoint = nodes.saturating_sub(with_endpoint);
        services += without_endpoint;
        frontends += without_endpoint * model.frontends.len();
    }
    let megabytes = frontends / nodes * BYTES_PER_FRONTEND / 1_000_000;
    if megabytes < MIN_MEGABYTES {
        return None;
    }
    Some(format!(
        "with programming: on-demand, a node would have no rows for up to {} Services that it does not use, \
         which saves up to {megabytes} MB; see docs/on-demand.md",
        services / nodes
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn the_advice_counts_only_what_could_be_cold() {
        let interconnected = |number| {
            node(number).annotate(
                "k8s.ovn.org/node-transit-switch-port-ifaddr",
                r#"{"ipv4":"100.88.0.2/16"}"#,
            )
        };
        let cluster = |services: usize, annotation: &str| {
            let one = |number: usize| {
                let name = format!("s{number}");
                let service =
                    service(&name, &format!("10.96.{}.{}", number / 250, 1 + number % 250));
                all![
                    service.annotate("ovn-nb-agent/always-programmed", annotation),
                    slice(&name, &["10.244.1.3 n1"])
                ]
            };
            Cluster::new(all![
                interconnected(1),
                interconnected(2),
                (0..services).flat_map(one).collect_vec()
            ])
        };
        let ask = |cluster: Cluster| advice(&cluster.state, &cluster.settings);
        let text = ask(cluster(2_000, "false")).unwrap();
        assert!(text.contains("up to 1000 Services") && text.contains("up to 85 MB"), "{text}");
        assert_eq!(ask(cluster(100, "false")), None);
        assert_eq!(ask(cluster(2_000, "true")), None);
    }
}
