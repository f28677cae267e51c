//! The Pods in MetalLB's namespace, which tell whether it runs, and where.

use serde::Deserialize;

use crate::kube::Labels;
use crate::kube::object::{Invalid, Kind, Metadata, raw_object};
use crate::util::Text;

/// The labels that name a Pod's application and its component. MetalLB's manifests and operator use the first pair,
/// and its charts the second.
const COMPONENT_LABELS: [[&str; 2]; 2] =
    [["app", "component"], ["app.kubernetes.io/name", "app.kubernetes.io/component"]];

/// A Pod counts from its creation until it has ended.
#[derive(Debug, Clone, PartialEq)]
pub struct MetalLbPod {
    pub component: Component,
    pub node: Option<Text>,
    pub node_selector: Labels,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Component {
    Controller,
    /// The controller's program, where it allocates nothing.
    Webhook,
    Speaker,
    Other,
}

raw_object!(spec: Option<Spec>, status: Option<Status>);

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<Text>,
    node_selector: Option<Labels>,
    containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
struct Container {
    args: Option<Vec<Text>>,
}

#[derive(Deserialize)]
struct Status {
    phase: Option<Text>,
}

impl Kind for MetalLbPod {
    const KIND: &'static str = "Pod";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "pods";
    type Raw = Raw;

    fn parse(Raw { metadata, spec, status }: Raw) -> Result<Self, Invalid> {
        let labelled_as = COMPONENT_LABELS.into_iter().find_map(|[app_key, component_key]| {
            if !metadata.label(app_key)?.contains("metallb") {
                return None;
            }
            metadata.label(component_key)
        });
        let spec = spec.unwrap_or_default();
        let phase = status.and_then(|status| status.phase);
        let containers = spec.containers.iter().flatten();
        let mut arguments = containers.flat_map(|container| &container.args).flatten();
        let component = match (labelled_as, phase.as_deref()) {
            (None, _) | (_, Some("Succeeded" | "Failed")) => Component::Other,
            _ if arguments.any(|argument| argument.ends_with("onlywebhook")) => Component::Webhook,
            (Some("controller"), _) => Component::Controller,
            (Some("speaker"), _) => Component::Speaker,
            _ => Component::Other,
        };
        Ok(Self {
            component,
            node: spec.node_name,
            node_selector: spec.node_selector.unwrap_or_default(),
        })
    }
}
