//! An allocation as patches.

use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::base::Name;
use crate::ipam::Assignment;
use crate::k8s::{
    ASSIGNED_CONDITION, Ingress, ObjectEvent, Patch, Pool, PoolAnnotations, State, Target,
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
pub fn status_patch(
    Assignment { name, service, ingress, .. }: &Assignment,
    state: &State,
) -> Option<Patch> {
    let ingress = ingress.as_ref()?;
    if *service.ingress == **ingress && service.is_assigned() != ingress.is_empty() {
        return None;
    }
    let (entries, condition) = match ingress.is_empty() {
        true => (Value::Null, json!({"type": ASSIGNED_CONDITION, "$patch": "delete"})),
        false => {
            let now = format!("{:.0}", Timestamp::now());
            let condition = json!({
                "type": ASSIGNED_CONDITION, "status": "True", "reason": "Assigned",
                "message": "The ingress IPs are from an ExternalIPPool", "lastTransitionTime": now,
            });
            (ingress.iter().map(entry).collect(), condition)
        }
    };
    let body = json!({"status": {"loadBalancer": {"ingress": entries}, "conditions": [condition]}});
    let grants: Vec<_> = ingress.iter().map(|entry| entry.address).collect();
    let assigned = |&address: &IpAddr| {
        let is_new = !service.is_assigned() || !service.ingress_ips().contains(&address);
        let (pool, _) = state.pool_of(address).filter(|_| is_new)?;
        let mut requested = service.pool.iter().flat_map(|it| it.addresses.iter().flatten());
        let cause = match (requested.contains(&address), service.ingress_ips().contains(&address)) {
            (true, _) => "as it asks",
            (_, true) => "which its status had",
            _ => "the lowest that is free",
        };
        let message = format_args!("it has {address} from pool {pool}, {cause}");
        Some(ObjectEvent::normal(name, state, "AddressAssigned", message))
    };
    let events = grants.iter().filter_map(assigned).collect();
    Some(Patch { target: Target::Service((*name).clone()), body, grants, events })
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

/// The patches that keep a pool's finalizer, which holds it while it is in use, and its usage.
pub fn pool_patches(
    name: &Name,
    pool: &Pool,
    (total, used): (i64, i64),
    state: &State,
) -> impl Iterator<Item = Patch> + use<> {
    let mut finalizers: Vec<_> = pool
        .finalizers
        .iter()
        .map(String::as_str)
        .filter(|&other| other != POOL_FINALIZER)
        .collect();
    let had = finalizers.len() < pool.finalizers.len();
    // A mistake in its ranges may hide its holders from the count.
    let may_be_its = |annotations: &PoolAnnotations| {
        annotations.assigned
            && annotations.pool.as_ref().map_or(pool.error.is_some(), |named| *named == name.name)
    };
    let in_use =
        used > 0 || state.pool_users().any(|(_, it)| it.pool.as_deref().is_some_and(may_be_its));
    let needs = in_use && (had || !pool.deleting);
    finalizers.extend(needs.then_some(POOL_FINALIZER));
    let hold = (needs != had).then(|| json!({"metadata": {"finalizers": finalizers}}));
    let usage = (pool.usage != Some((total, used)))
        .then(|| json!({"status": {"usage": {"total": total, "used": used}}}));
    [hold, usage]
        .map(|patch| Some(Patch::new(Target::Pool(name.clone()), patch?)))
        .into_iter()
        .flatten()
}
