//! What a Service asks for, through its annotation or through an `EgressService`.

use crate::base::settings::{EgressSettings, Settings};
use crate::base::{Name, Text};
use crate::k8s::{EgressAnnotations, EgressRequest, EgressService, Invalid, ServiceType, State};

/// What the name of each label starts with that marks a host.
pub const LABEL_PREFIX: &str = "egress-service.k8s.ovn.org/";

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub created: i64,
    /// Whether it asks through the resource, which then also records the host.
    pub by_resource: bool,
    /// What it asks for or, if that is invalid, last validly asked for.
    pub spec: Option<EgressRequest>,
    pub error: Option<Invalid>,
    /// The host as recorded. Tenants can write this.
    pub host: Option<Text>,
    /// Whether it asked through the resource, and that kind is missing from the API server.
    pub awaits_resource: bool,
}

impl Request {
    pub(super) fn of(name: &Name, state: &State, settings: &EgressSettings) -> Option<Self> {
        let service = state.services.get(name)?;
        if service.kind != ServiceType::LoadBalancer || state.networks.of(name).is_some() {
            return None;
        }
        let (annotations, resource) = (service.egress.as_deref(), state.egress_services.get(name));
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
            let (except, fail_closed) =
                annotations.map_or(Ok(Default::default()), |it| it.options.clone())?;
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
    (settings.egress.is_some() && state.is_egress_name(name) && state.networks.of(name).is_some())
        .then_some("its egress request is not served, because it is on a user-defined network")
}

fn permit(request: EgressRequest, settings: &EgressSettings) -> Result<EgressRequest, Invalid> {
    if !request.network.is_empty() && !settings.networks.contains_key(request.network.as_str()) {
        let problem = format_args!("{:?} is not in --egress-networks", request.network);
        return Err(Invalid::new("spec.network", problem));
    }
    // A selector on the outcome of elections could move the host for ever.
    if let Some(key) = request.node_selector.keys().find(|key| key.starts_with(LABEL_PREFIX)) {
        let problem = format_args!("{key} is set by the election itself");
        return Err(Invalid::new("nodeSelector", problem));
    }
    Ok(request)
}
