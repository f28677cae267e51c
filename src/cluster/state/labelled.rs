//! What can be decided while only the Services and slices with the agent's label are read.

use super::changed::Changed;
use super::query::State;
use crate::util::Name;

impl State {
    pub(in crate::cluster) fn reason_to_read_all(&self, changed: &Changed) -> Option<String> {
        if let Some(pool) = self.pools.names().next() {
            return Some(format!("pool {pool} may give an address to any Service"));
        }
        if let Some(service) = self.moving_services.names().next() {
            return Some(format!("{service} is changing proxies"));
        }
        for name in &changed.services {
            if let Some(why) = self.needs_unlabelled(name) {
                return Some(format!("of {name}: {why}"));
            }
        }
        None
    }

    /// Why a Service depends on objects that are not being read.
    fn needs_unlabelled(&self, name: &Name) -> Option<&'static str> {
        if !self.has_only_labelled {
            return None;
        }
        let service = self.services.get(name)?;
        if service.cluster_ips.is_empty() {
            None
        } else if !service.external_ips.is_empty() {
            Some("its external IPs must give way to every other Service")
        } else if !service.controls().shares.is_empty() {
            Some("the Services that it gives shares to may lack the label")
        } else if service.has_port_ranges() && !service.ingress.is_empty() {
            Some("its port ranges must give way to every other Service at its address")
        } else if self.networks.primary_network(name).is_some() {
            Some("the mirrors of its EndpointSlices lack the label")
        } else if !service.has_selector {
            Some("it has no selector, so its slices may lack the label")
        } else {
            None
        }
    }

    /// Whether a Service must wait for objects that lack the label.
    ///
    /// Kubernetes keeps a slice for each family of a Service, even an empty one, and copies the
    /// Service's labels to them a moment late.
    pub fn awaits_unlabelled(&self, name: &Name) -> bool {
        if !self.has_only_labelled {
            return false;
        }
        let Some(service) = self.services.get(name) else { return false };
        let lacks_slices = self.slice_objects(name).count() < service.cluster_ips.len();
        lacks_slices || self.needs_unlabelled(name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn a_service_waits_for_its_slices_and_needs_the_rest_only_where_labels_cannot_tell() {
        let selecting = |object: Object| object.set("spec.selector.app", "web");
        let plain = selecting(web());
        let pods = slice("web", &["10.244.1.3"]);
        let dual_stack = selecting(service("web", "10.96.0.10 fd96::10"));
        for (case, objects, awaits, needs) in [
            ("with its slice", all![plain, pods], false, false),
            ("headless", all![service("web", "None")], false, false),
            ("without a slice", all![plain], true, false),
            ("with one family's slice", all![dual_stack, pods], true, false),
            ("without a selector", all![web(), pods], true, true),
            ("with an external IP", all![plain.clone().external("192.0.2.1"), pods], true, true),
            (
                "with shares",
                all![plain.clone().annotate("ovn-nb-agent/backends", "a=1"), pods],
                true,
                true,
            ),
            ("on its own network", all![plain, pods, tenant("default", "layer3", 1)], true, true),
        ] {
            let mut state = state(objects);
            let web = &name("web");
            assert!(!state.awaits_unlabelled(web), "{case}");
            state.has_only_labelled = true;
            let found = (state.awaits_unlabelled(web), state.needs_unlabelled(web).is_some());
            assert_eq!(found, (awaits, needs), "{case}");
        }
    }

    #[test]
    fn a_pool_is_a_reason_to_read_all() {
        let reason = |objects| state(objects).reason_to_read_all(&Default::default());
        assert!(reason(Vec::new()).is_none());
        assert!(reason(all![pool("p", &["192.0.2.0/24"])]).is_some());
    }
}
