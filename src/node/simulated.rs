//! A node agent with no kernel, for the scenarios. It lists what a real one would have programmed.

use std::collections::BTreeSet;

use super::nft::{Layout, Ruleset};
use super::plan::NodePlan;
use super::routing::xfrm;
use crate::cluster::Changed;
use crate::cluster::State;
use crate::pools::l2::{Announced, Duty};
use crate::services::{Inputs, MAX_SLOTS};

pub struct SimulatedNode {
    plan: NodePlan,
    announced: Announced,
}

impl SimulatedNode {
    /// Starts with what the `former` agent would have left in `--state-dir`.
    pub fn start(name: &str, former: Option<&Self>, inputs: Inputs) -> Self {
        let saved = former.map(|former| serde_json::to_string(&former.plan).unwrap());
        let saved = saved.map(|json| serde_json::from_str(&json).unwrap());
        let plan = NodePlan::new(name, inputs.state.node(name).unwrap(), saved, inputs);
        let mut announced = Announced::default();
        announced.start(name, inputs.state, inputs.settings);
        Self { plan, announced }
    }

    pub fn update(&mut self, changed: &Changed, inputs: Inputs) {
        self.plan.update(changed, inputs);
        self.announced.update(
            &self.plan.name,
            changed.services.iter(),
            inputs.state,
            inputs.settings,
        );
        // The rules are in place at once, so no address waits for its source ranges.
        self.announced.withheld.clear();
    }

    /// One line for each element, rule, policy, health port and announced address.
    pub fn describe(&self, state: &State) -> BTreeSet<String> {
        let mut lines = self.nftables();
        for ((source, table), ()) in self.plan.ip_rules.iter() {
            lines.insert(format!("ip rule from {source} lookup {table}"));
        }
        for selector in xfrm::selectors(&self.plan) {
            lines.insert(format!("xfrm block {selector}"));
        }
        for (port, check) in self.plan.health_ports.iter() {
            lines.insert(format!(
                "health port {port}: {} has {} ready",
                check.service,
                check.endpoints()
            ));
        }
        if state.liveness.passed_over.contains(&self.plan.name) {
            // The node is dead.
            return lines;
        }
        for (address, duty) in self.announced.duties(&self.plan.name, state) {
            if !matches!(duty, Duty::AnswerFor(_)) {
                lines.insert(format!("announces {address}"));
            }
        }
        lines
    }

    /// The ruleset without its fixed rules, which no Service changes.
    fn nftables(&self) -> BTreeSet<String> {
        let steering_ports = self.plan.steering_ports().into_keys().zip(1..).collect();
        let layout = Layout::new(&self.plan, "ovn-k8s-mp0", steering_ports);
        let (_, fixed) = Ruleset::new(layout.clone(), &NodePlan::default(), Vec::new());
        let (_, whole) = Ruleset::new(layout, &self.plan, Vec::new());
        let mut lines = BTreeSet::new();
        for command in whole.strip_prefix(&fixed).unwrap().lines() {
            let Some(command) = command.strip_prefix("add ") else { continue };
            let command = command.replace("inet ovn_nb_agent ", "").replace("ovn_nb_agent ", "");
            let elements = command.strip_prefix("element ").and_then(|rest| rest.split_once(" { "));
            let Some((set, elements)) = elements else {
                lines.insert(format!("nft {command}"));
                continue;
            };
            // A map of slots is one line, which the transcript cuts short.
            if set.ends_with(&format!("_{MAX_SLOTS}")) {
                lines.insert(format!("nft {command}"));
                continue;
            }
            for element in elements.trim_end_matches(" }").split(", ") {
                lines.insert(format!("nft element {set} {element}"));
            }
        }
        lines
    }
}
