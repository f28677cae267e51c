//! An allocation as patches.

use std::net::IpAddr;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::base::Name;
use crate::ipam::Assignment;
use crate::k8s::{
    FROM_POOL_ANNOTATION, GRANTED_ANNOTATION, GrantRecord, Ingress, ObjectEvent, Patch, PoolApi,
    Service, State, Target,
};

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
    let is_all_anothers =
        |shown: &Vec<IpAddr>| !service.ingress_ips().any(|it| shown.contains(&it));
    if grant.is_none() && annotations.overwritten_with.as_ref().is_some_and(is_all_anothers) {
        return release_patch(name, service);
    }
    let metallb_pool =
        grant.as_ref().filter(|it| it.api == PoolApi::MetalLb).and_then(|it| it.pool.as_ref());
    let is_up_to_date = *service.ingress == **ingress
        && annotations.overwritten_with.is_none()
        && annotations.grant == grant
        && annotations.last_granted == granted
        && (metallb_pool.is_none() || annotations.shown_pool.as_ref() == metallb_pool);
    let is_only_waiting = !withheld.is_empty() && annotations.grant == grant;
    if is_up_to_date || is_only_waiting {
        return None;
    }
    let is_replaced = |old: &&GrantRecord| grant.as_ref().is_none_or(|new| new.api != old.api);
    let stale = annotations.grant.as_ref().filter(is_replaced).map(condition_removal);
    let conditions = chain(stale, grant.as_ref().map(condition)).collect_vec();
    let shown = ingress.iter().filter(|entry| !withheld.contains(&entry.address)).collect_vec();
    let entries = (!shown.is_empty()).then(|| shown.iter().copied().map(entry).collect_vec());
    let copy = grant.as_ref().map(|grant| grant.addresses.iter().join(","));
    let mut body = json!({
        "metadata": {"annotations": {GRANTED_ANNOTATION: copy}},
        "status": {"loadBalancer": {"ingress": entries}, "conditions": conditions},
    });
    if metallb_pool.or(service.metallb_pool()).is_some() {
        body["metadata"]["annotations"][FROM_POOL_ANNOTATION] = json!(metallb_pool);
    }
    let events =
        assignment.addresses().filter_map(|it| assigned_event(assignment, it, state)).collect();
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
    let (annotations, had) = (service.pool.as_ref()?, service.ingress_ips().contains(&address));
    let (pool, _) = state.pool_of(address).filter(|_| !had || !annotations.is_assigned())?;
    let request = annotations.request((*api)?);
    let cause = match (request.addresses.iter().flatten().contains(&address), had, api) {
        _ if annotations.last_granted.contains(&address) => "which it had before",
        (true, ..) => "as it asks",
        (_, true, _) => "which its status had",
        (.., Some(PoolApi::MetalLb)) => "the first that it may take or share",
        _ => "the lowest that is free",
    };
    let message = format_args!("it has {address} from pool {pool}, {cause}");
    Some(ObjectEvent::normal(name, state, "AddressAssigned", message))
}

fn entry(ingress: &Ingress) -> Value {
    let port = |(&(protocol, port), accepted): (&(_, u16), &bool)| match accepted {
        true => json!({"port": port, "protocol": protocol}),
        false => json!({"port": port, "protocol": protocol, "error": "PortInUse"}),
    };
    let ports: Value = ingress.ports.iter().map(port).collect();
    json!({"ip": ingress.address, "ipMode": "VIP", "ports": ports})
}
