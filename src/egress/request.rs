//! What a Service asks for, through its annotation or through an `EgressService`.

use super::api::{EgressAnnotations, EgressOptions, EgressRequest, EgressService};
use crate::cluster::{ServiceType, State};
use crate::kube::Invalid;
use crate::ovnkube::keys::EGRESS_HOST_LABEL_PREFIX;
use crate::settings::{EgressSettings, Settings};
use crate::util::{Name, Text};

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub created: i64,
    /// Whether the Service asks through the resource, which then also records the host.
    pub by_resource: bool,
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
        if let Some(EgressAnnotations { request: None, last_good: Some(spec), .. }) = annotations
            && spec.by_resource
            && state.is_missing::<EgressService>()
        {
            return Some(Self {
                created: service.created,
                by_resource: true,
                spec: Some(spec.clone()),
                error: None,
                host: None,
                awaits_resource: true,
            });
        }
        let (asked, host) = match resource {
            Some(resource) => (&resource.request, &resource.host),
            None => (annotations?.request.as_ref()?, &annotations?.host),
        };
        let by_resource = resource.is_some();
        let current = || {
            let EgressOptions { except, fail_closed } = match annotations {
                Some(annotations) => annotations.options.clone()?,
                None => EgressOptions::default(),
            };
            permit(EgressRequest { except, fail_closed, by_resource, ..asked.clone()? }, settings)
        };
        let last_good = || permit(annotations?.last_good.clone()?, settings).ok();
        let (spec, error) = match current() {
            Ok(spec) => (Some(spec), None),
            Err(why) => (last_good(), Some(why)),
        };
        let created = service.created;
        Some(Self { created, by_resource, spec, error, host: host.clone(), awaits_resource: false })
    }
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
    if !request.network.is_empty() && !settings.networks.contains_key(request.network.as_str()) {
        let problem = format_args!("{:?} is not in --egress-networks", request.network);
        return Err(Invalid::new("spec.network", problem));
    }
    // A selector on the outcome of elections could move the host for ever.
    if let Some(key) =
        request.node_selector.keys().find(|key| key.starts_with(EGRESS_HOST_LABEL_PREFIX))
    {
        let problem = format_args!("{key} is set by the election itself");
        return Err(Invalid::new("nodeSelector", problem));
    }
    Ok(request)
}
