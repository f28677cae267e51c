//! An allocation as patches.

use std::net::IpAddr;

use itertools::{Itertools, chain};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::base::{Name, Text};
use crate::ipam::Assignment;
use crate::k8s::{
    ASSIGNED_CONDITION, FROM_POOL_ANNOTATION, Ingress, METALLB_CONDITION, ObjectEvent, Patch, Pool,
    PoolAnnotations, PoolApi, State, Target,
};

pub const FENCE_ANNOTATION: &str = "ovn-nb-agent/fence";
pub const POOL_FINALIZER: &str = "ovn-nb-agent/pool-in-use";

/// What the leader has to write and to report.
#[derive(Default)]
pub struct Decision {
    pub patches: Vec<Patch>,
    pub warnings: Vec<ObjectEvent>,
}

/// The patch that makes a Service's status agree with its assignment, if it does not.
pub fn status_patch(assignment: &Assignment, state: &State) -> Option<Patch> {
    let Assignment { name, service, ingress, .. } = assignment;
    let (annotations, target) = (service.pool.as_ref()?, Target::Service((*name).clone()));
    let removal = |kind| json!({"type": kind, "$patch": "delete"});
    let had = annotations.assigned.then(|| condition_type(service.metallb_pool()));
    let Some(ingress) = ingress else {
        return Some(Patch::new(target, json!({"status": {"conditions": [removal(had?)]}})));
    };
    let pool = assignment.metallb_pool.filter(|_| !ingress.is_empty());
    let needs = (!ingress.is_empty()).then(|| condition_type(pool));
    let is_shown = pool.is_none() || annotations.shown_pool.as_ref() == pool;
    if *service.ingress == **ingress && (had, service.metallb_pool()) == (needs, pool) && is_shown {
        return None;
    }
    let stale = had.filter(|_| had != needs).map(removal);
    let conditions = chain(stale, needs.map(|_| condition(pool))).collect_vec();
    let entries = (!ingress.is_empty()).then(|| ingress.iter().map(entry).collect_vec());
    let mut body =
        json!({"status": {"loadBalancer": {"ingress": entries}, "conditions": conditions}});
    if pool.or(service.metallb_pool()).is_some() {
        body["metadata"]["annotations"][FROM_POOL_ANNOTATION] = json!(pool);
    }
    let events =
        assignment.addresses().filter_map(|it| assigned_event(assignment, it, state)).collect();
    Some(Patch { grants: assignment.addresses().collect(), events, ..Patch::new(target, body) })
}

fn condition_type(metallb_pool: Option<&Text>) -> &'static str {
    if metallb_pool.is_some() { METALLB_CONDITION } else { ASSIGNED_CONDITION }
}

fn condition(metallb_pool: Option<&Text>) -> Value {
    let source =
        metallb_pool.map_or("an ExternalIPPool".into(), |it| format!("the IPAddressPool {it}"));
    json!({
        "type": condition_type(metallb_pool), "status": "True", "reason": "Assigned",
        "message": format!("The ingress IPs are from {source}"),
        "lastTransitionTime": format!("{:.0}", Timestamp::now()),
    })
}

fn assigned_event(assignment: &Assignment, address: IpAddr, state: &State) -> Option<ObjectEvent> {
    let Assignment { name, service, api, .. } = assignment;
    let (annotations, had) = (service.pool.as_ref()?, service.ingress_ips().contains(&address));
    let (pool, _) = state.pool_of(address).filter(|_| !had || !annotations.assigned)?;
    let request = annotations.request((*api)?);
    let cause = match (request.addresses.iter().flatten().contains(&address), had, api) {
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

/// A patch that only moves a Service to a new version, so that an earlier leader's patch for it,
/// should one still be on its way, is refused.
pub fn fence(name: &Name, term: i32) -> Patch {
    let mark = format!("{term}-{:08x}", fastrand::u32(..));
    Patch::new(
        Target::Service(name.clone()),
        json!({"metadata": {"annotations": {FENCE_ANNOTATION: mark}}}),
    )
}

/// The patches that keep a pool's finalizer, which holds it while it is in use, and its status.
pub fn pool_patches(
    name: &Name,
    pool: &Pool,
    used: [i64; 2],
    state: &State,
) -> impl Iterator<Item = Patch> + use<> {
    // A mistake in its ranges may hide its holders from the count.
    let may_be_its = |it: &PoolAnnotations| match (pool.api, &it.metallb_pool) {
        (PoolApi::MetalLb, from) => from.as_ref() == Some(&name.name),
        (PoolApi::Antrea, Some(_)) => false,
        (PoolApi::Antrea, None) => {
            it.assigned
                && it.antrea.pool.as_ref().map_or(pool.error.is_some(), |named| *named == name.name)
        }
    };
    let in_use = used != [0, 0]
        || state.pool_users().any(|(_, it)| it.pool.as_deref().is_some_and(may_be_its));
    let status = pool.new_status(used).map(|status| json!({"status": status}));
    chain(
        finalizer_patch(name, pool, in_use),
        status.map(|it| Patch::new(Target::Pool(name.clone()), it)),
    )
}

pub fn finalizer_patch(name: &Name, pool: &Pool, in_use: bool) -> Option<Patch> {
    let others = pool.finalizers.iter().map(String::as_str).filter(|&it| it != POOL_FINALIZER);
    let had = pool.finalizers.iter().any(|it| it == POOL_FINALIZER);
    let needs = in_use && (had || !pool.deleting);
    let finalizers = others.chain(needs.then_some(POOL_FINALIZER)).collect_vec();
    let body = (needs != had).then(|| json!({"metadata": {"finalizers": finalizers}}))?;
    Some(Patch::new(Target::Pool(name.clone()), body))
}
