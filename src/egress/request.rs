//! What a Service asks for, through its annotation or through an `EgressService`.

use super::api::{EgressAnnotations, EgressOptions, EgressRequest, EgressService, is_host_label};
use crate::cluster::{Proxy, Service, ServiceType, State};
use crate::kube::Invalid;
use crate::services::hand_over::Stage;
use crate::settings::{EgressSettings, Settings};
use crate::util::{Name, Text};

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub created: i64,
    /// Whether the host is recorded in the status of an `EgressService`, and not in the Service's annotation.
    pub is_host_in_status: bool,
    /// What the Service asks for or, if that is invalid, last validly asked for.
    pub spec: Option<EgressRequest>,
    pub error: Option<Invalid>,
    /// The host as recorded. Tenants can write this.
    pub host: Option<Text>,
    /// Whether the Service asked through the resource, and that kind is missing from the API server.
    pub awaits_resource: bool,
}

impl Request {
    /// Returns `None` unless the Service is a LoadBalancer on the default network that asks for egress.
    pub(super) fn from_service(
        name: &Name,
        state: &State,
        settings: &EgressSettings,
    ) -> Option<Self> {
        let service = state.services.get(name)?;
        if service.kind != ServiceType::LoadBalancer
            || state.networks.primary_network(name).is_some()
        {
            return None;
        }
        let annotations = service.egress.as_deref();
        let resource = state.egress_services.get(name);
        if settings.is_beside_ovnkube && resource.is_some() && !is_taken_from_ovnkube(service) {
            return None;
        }
        if let Some(EgressAnnotations { request: None, last_good: Some(spec), .. }) = annotations
            && spec.by_resource
            && state.is_missing::<EgressService>()
        {
            return Some(Self {
                created: service.created,
                is_host_in_status: !settings.is_beside_ovnkube,
                spec: Some(spec.clone()),
                error: None,
                host: annotations.and_then(|annotations| annotations.host.clone()),
                awaits_resource: true,
            });
        }
        let asked = match resource {
            Some(resource) => &resource.request,
            None => annotations?.request.as_ref()?,
        };
        // ovnkube empties the status of an `EgressService` whose Service it cannot see (`syncEgressService`).
        let is_host_in_status = resource.is_some() && !settings.is_beside_ovnkube;
        let resources_host = resource.and_then(|resource| resource.host.clone());
        let host = if is_host_in_status {
            resources_host
        } else {
            // A hand-over starts with ovnkube's host, so that the pods' connections go on.
            annotations.and_then(|annotations| annotations.host.clone()).or(resources_host)
        };
        let by_resource = resource.is_some();
        let current = || {
            let EgressOptions { except, only, fail_closed } = match annotations {
                Some(annotations) => annotations.options.clone()?,
                None => EgressOptions::default(),
            };
            permit(
                EgressRequest { except, only, fail_closed, by_resource, ..asked.clone()? },
                settings,
            )
        };
        let last_good = || permit(annotations?.last_good.clone()?, settings).ok();
        let (spec, error) = match current() {
            Ok(spec) => (Some(spec), None),
            Err(why) => (last_good(), Some(why)),
        };
        let created = service.created;
        Some(Self { created, is_host_in_status, spec, error, host, awaits_resource: false })
    }
}

/// Whether the agent serves an `EgressService` beside ovnkube's own. Both serve it while the Service changes
/// proxies, so that no packet leaves with a node's address in between.
fn is_taken_from_ovnkube(service: &Service) -> bool {
    match Stage::from_service(service) {
        Stage::Preparing | Stage::Agent | Stage::Leaving | Stage::Returning => true,
        Stage::Ovnkube | Stage::Requested | Stage::OtherProxy => false,
        Stage::Overtaken(proxy) => proxy == Proxy::Ours,
    }
}

/// The host that ovnkube has elected for an `EgressService` that it serves beside the agent. The replies to its
/// pods must come to that node.
pub fn ovnkubes_host<'a>(name: &Name, state: &'a State, settings: &Settings) -> Option<&'a str> {
    if !settings.is_egress_beside_ovnkube() || is_taken_from_ovnkube(state.services.get(name)?) {
        return None;
    }
    state.egress_services.get(name)?.host.as_deref()
}

/// Why a Service that asks for egress has no [`Request`].
pub fn unserved_reason(name: &Name, state: &State, settings: &Settings) -> Option<&'static str> {
    if settings.egress.is_some()
        && state.is_egress_name(name)
        && state.networks.primary_network(name).is_some()
    {
        return Some("its egress request is not served, because it is on a user-defined network");
    }
    None
}

/// Passes a well-formed request on, unless it asks for something that is not allowed.
fn permit(request: EgressRequest, settings: &EgressSettings) -> Result<EgressRequest, Invalid> {
    request.check_limits()?;
    if !request.network.is_empty() && !settings.networks.contains_key(request.network.as_str()) {
        let problem = format_args!("{:?} is not in --egress-networks", request.network);
        return Err(Invalid::new("spec.network", problem));
    }
    // A selector on the outcome of elections could move the host for ever.
    if let Some(key) = request.node_selector.keys().find(|key| is_host_label(key)) {
        let problem = format_args!("{key} is set by the election itself");
        return Err(Invalid::new("nodeSelector", problem));
    }
    Ok(request)
}
