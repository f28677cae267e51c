//! Whether a Service may change proxies, and what its clients would notice.

use itertools::Itertools;

use super::model::{Inputs, Resolved, Unserved, hand_over_hazard, resolve};
use crate::base::Name;
use crate::base::settings::{Served, Settings};
use crate::k8s::{Proxy, Service, State};
use crate::topology::ForeignVips;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// With what is different under the agent than under ovnkube.
    Go(Vec<String>),
    /// It has the proxy that it should get, or needs none.
    Done,
    Skip(String),
}

/// Whether a Service is ovnkube's to serve, so that what the agent has for it awaits a successor.
pub fn is_ovnkubes(name: &Name, state: &State, settings: &Settings) -> bool {
    let is_default = |it: &Service| it.proxy == Proxy::Default && !it.cluster_ips.is_empty();
    settings.services == Served::Labelled && state.services.get(name).is_some_and(is_default)
}

/// `to` is [`Proxy::Ours`] or [`Proxy::Default`].
pub fn verdict(name: &Name, to: Proxy, state: &State, settings: &Settings) -> Verdict {
    let Some(object) = state.services.object(name) else {
        return Verdict::Skip("there is no such Service".into());
    };
    match object.value.as_ref().map(|service| service.proxy) {
        Ok(proxy) if proxy == to => return Verdict::Done,
        Ok(Proxy::Other) => return Verdict::Skip("it is another proxy's".into()),
        _ => {}
    }
    let (settings, foreign) =
        (&Settings { services: Served::All, ..settings.clone() }, &ForeignVips::default());
    let model = match (resolve(name, Inputs { state, settings, foreign }), hand_over_hazard(name)) {
        (Resolved::Served(model), hazard) if hazard.is_none() || to == Proxy::Default => model,
        _ if to == Proxy::Default => return Verdict::Go(Vec::new()),
        (_, Some(hazard)) => return Verdict::Skip(format!("it is unsafe: {hazard}")),
        (Resolved::Frozen(why), _) => return Verdict::Skip(why.to_string()),
        (Resolved::Absent(Unserved::UnknownNetwork(why)), _) => {
            return Verdict::Skip(why.to_string());
        }
        _ => return Verdict::Done,
    };
    let nodes = state.linux_nodes().filter_map(|name| state.node(name));
    if to == Proxy::Ours
        && model.network.is_some_and(|it| it.is_layer2)
        && nodes.filter(|it| !it.has_own_nb).nth(1).is_some()
    {
        return Verdict::Skip("its layer 2 network has several nodes in one NB".into());
    }
    let mut differences = Vec::new();
    let choices =
        model.frontends.iter().map(|served| &served.inside.choice).filter(|it| !it.is_local);
    if choices.into_iter().any(|choice| !choice.by_node.is_empty() || !choice.by_zone.is_empty()) {
        differences.push("topology hints keep clients to nearby endpoints".into());
    }
    let restricted = model.frontends.iter().filter(|served| served.allowed_sources.is_some());
    let restricted = restricted.filter_map(|served| served.frontend.address).unique();
    differences
        .extend(restricted.map(|address| format!("{address} is open only to its source ranges")));
    let proxied = object.value.iter().flat_map(|service| &service.ingress).filter(|it| it.proxied);
    differences.extend(
        proxied.map(|it| format!("pods reach {} through the real load balancer", it.address)),
    );
    let strangers =
        model.off_network().map(|it| format!("{it} is no backend, being off its network"));
    differences.extend(strangers);
    differences.extend(model.warnings.iter().map(ToString::to_string));
    Verdict::Go(differences)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_service_goes_with_its_differences_or_is_skipped_with_the_cause() {
        use Proxy::{Default as Back, Ours as Over};
        let own_network = global("v1", "Namespace", "default")
            .label("k8s.ovn.org/primary-user-defined-network", "");
        let ingress = || web().ingress("192.0.2.1");
        let on_layer2 = all![web(), tenant("default", "layer2", 1)];
        for (objects, to, wanted) in [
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
            let state = state(objects);
            let found = format!(
                "{:?}",
                verdict(state.services.names().next().unwrap(), to, &state, &Settings::default())
            );
            assert!(found.contains(wanted), "{found}");
        }
    }
}
