//! Renders one Service's assignment as a patch of its status.

use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::patcher::{Patch, Target};
use crate::cluster::{Ingress, Service, State};
use crate::kube::ObjectEvent;
use crate::pools::allocator::Assignment;
use crate::pools::api::{FROM_POOL_ANNOTATION, GRANTED_ANNOTATION, GrantRecord, PoolApi};
use crate::util::Name;

/// The patch that makes a Service's status agree with its assignment, if it does not. The `withheld`
/// addresses are recorded as granted, but are not shown as ingress IPs.
pub fn status_patch(assignment: &Assignment, withheld: &[IpAddr], state: &State) -> Option<Patch> {
    let Assignment { name, service, ingress, .. } = assignment;
    let annotations = service.pool.as_ref()?;
    if assignment.shows_stale_pool && ingress.is_none() && !annotations.is_assigned() {
        let body = json!({"metadata": {"annotations": {FROM_POOL_ANNOTATION: null}}});
        return Some(Patch::new(Target::Service((*name).clone()), body));
    }
    let Some(ingress) = ingress else { return release_patch(name, service) };
    let grant = assignment.grant();
    let granted = grant.as_ref().map_or(&[][..], |grant| &grant.addresses);
    // Another controller has replaced the ingress IPs, and has left none of the agent's.
    if grant.is_none()
        && let Some(shown) = &annotations.overwritten_with
        && !service.ingress_ips().any(|address| shown.contains(&address))
    {
        return release_patch(name, service);
    }
    let metallb_pool = match &grant {
        Some(grant) if grant.api == PoolApi::MetalLb => grant.pool.as_ref(),
        _ => None,
    };
    let is_up_to_date = *service.ingress == **ingress
        && annotations.overwritten_with.is_none()
        && annotations.grant == grant
        && annotations.last_granted == granted
        && (metallb_pool.is_none() || annotations.shown_pool.as_ref() == metallb_pool);
    let is_only_waiting = !withheld.is_empty() && annotations.grant == grant;
    if is_up_to_date || is_only_waiting {
        return None;
    }
    let mut conditions = Vec::new();
    if let Some(old) = &annotations.grant
        && grant.as_ref().is_none_or(|new| new.api != old.api)
    {
        conditions.push(condition_removal(old));
    }
    if let Some(grant) = &grant {
        conditions.push(condition(grant));
    }
    let shown = ingress.iter().filter(|entry| !withheld.contains(&entry.address));
    let entries = shown.map(ingress_entry).collect_vec();
    // A null removes the field.
    let entries = if entries.is_empty() { None } else { Some(entries) };
    let copy = grant.as_ref().map(|grant| grant.addresses.iter().join(","));
    let mut body = json!({
        "metadata": {"annotations": {GRANTED_ANNOTATION: copy}},
        "status": {"loadBalancer": {"ingress": entries}, "conditions": conditions},
    });
    if metallb_pool.or(service.metallb_pool()).is_some() {
        body["metadata"]["annotations"][FROM_POOL_ANNOTATION] = json!(metallb_pool);
    }
    let events = assignment
        .addresses()
        .filter_map(|address| assigned_event(assignment, address, state))
        .collect();
    let target = Target::Service((*name).clone());
    Some(Patch { grants: assignment.addresses().collect(), events, ..Patch::new(target, body) })
}

/// The patch that removes the record of a grant, and leaves the ingress IPs to another controller.
pub fn release_patch(name: &Name, service: &Service) -> Option<Patch> {
    let grant = service.pool.as_ref()?.grant.as_ref()?;
    let body = json!({
        "metadata": {"annotations": {GRANTED_ANNOTATION: null}},
        "status": {"conditions": [condition_removal(grant)]},
    });
    Some(Patch::new(Target::Service(name.clone()), body))
}

fn condition_removal(grant: &GrantRecord) -> Value {
    json!({"type": grant.condition_type(), "$patch": "delete"})
}

fn condition(grant: &GrantRecord) -> Value {
    json!({
        "type": grant.condition_type(), "status": "True", "reason": "Assigned",
        "message": grant.message(),
        "lastTransitionTime": format!("{:.0}", Timestamp::now()),
    })
}

fn assigned_event(assignment: &Assignment, address: IpAddr, state: &State) -> Option<ObjectEvent> {
    let Assignment { name, service, api, .. } = assignment;
    let annotations = service.pool.as_ref()?;
    let was_in_status = service.ingress_ips().contains(&address);
    if was_in_status && annotations.is_assigned() {
        return None;
    }
    let (pool, _) = state.pools.containing(address)?;
    let api = (*api)?;
    let request = annotations.request(api);
    let is_requested = request.addresses.iter().flatten().contains(&address);
    let cause = if annotations.last_granted.contains(&address) {
        "which it had before"
    } else if is_requested {
        "as it asks"
    } else if was_in_status {
        "which its status had"
    } else if api == PoolApi::MetalLb {
        "the first that it may take or share"
    } else {
        "the lowest that is free"
    };
    let message = format_args!("it has {address} from pool {pool}, {cause}");
    Some(ObjectEvent::normal(name, state, "AddressAssigned", message))
}

fn ingress_entry(ingress: &Ingress) -> Value {
    let mut ports = Vec::new();
    for (&(protocol, port), &is_accepted) in &ingress.ports {
        if is_accepted {
            ports.push(json!({"port": port, "protocol": protocol}));
        } else {
            ports.push(json!({"port": port, "protocol": protocol, "error": "PortInUse"}));
        }
    }
    json!({"ip": ingress.address, "ipMode": "VIP", "ports": ports})
}
