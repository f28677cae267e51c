//! The Pods in MetalLB's namespace, which tell whether it runs, and where.

use serde::Deserialize;

use crate::base::Text;
use crate::k8s::Labels;
use crate::k8s::object::{Invalid, Kind, Metadata, raw_object};

/// MetalLB's manifests and operator use the first, and its charts the second.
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
        let component = COMPONENT_LABELS.into_iter().find_map(|[app, component]| {
            metadata.label(app).filter(|it| it.contains("metallb")).and(metadata.label(component))
        });
        let spec = spec.unwrap_or_default();
        let mut arguments = spec.containers.iter().flatten().flat_map(|it| &it.args).flatten();
        let component = match (component, status.and_then(|it| it.phase).as_deref()) {
            (None, _) | (_, Some("Succeeded" | "Failed")) => Component::Other,
            _ if arguments.any(|it| it.ends_with("onlywebhook")) => Component::Webhook,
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
