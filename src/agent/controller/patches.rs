//! An allocation as patches.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::cluster::{ASSIGNED_CONDITION, Ingress, Name, Pool, PoolMarks, Target, Write};
use crate::ipam::{Allocation, Verdict};

const FINALIZER: &str = "ovn-nb-agent/pool-in-use";

/// The patch that makes a Service's status agree with its verdict, if it does not.
pub fn service_write(Verdict { name, service, ingress, .. }: &Verdict) -> Option<Write> {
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
    let patch =
        json!({"status": {"loadBalancer": {"ingress": entries}, "conditions": [condition]}});
    Some(Write {
        target: Target::Service((*name).clone()),
        patch,
        grants: ingress.iter().map(|entry| entry.address).collect(),
    })
}

fn entry(ingress: &Ingress) -> Value {
    let port = |&(protocol, port, accepted): &(_, u16, bool)| match accepted {
        true => json!({"port": port, "protocol": protocol}),
        false => json!({"port": port, "protocol": protocol, "error": "PortInUse"}),
    };
    let ports: Value = ingress.ports.iter().map(port).collect();
    json!({"ip": ingress.address, "ipMode": "VIP", "ports": ports})
}

/// A patch that only moves a Service to a new version, so that an earlier leader's patch for it,
/// should one still be on its way, is refused.
pub fn fence(name: &Name, term: i32) -> Write {
    let mark = format!("{term}-{:08x}", fastrand::u32(..));
    Write::new(
        Target::Service(name.clone()),
        json!({"metadata": {"annotations": {"ovn-nb-agent/fence": mark}}}),
    )
}

/// The patches that keep a pool's finalizer, which holds it while it is in use, and its usage.
pub fn pool_writes(
    name: &Name,
    pool: &Pool,
    allocation: &Allocation,
) -> impl Iterator<Item = Write> + use<> {
    let mut finalizers: Vec<_> =
        pool.finalizers.iter().map(String::as_str).filter(|&other| other != FINALIZER).collect();
    let had = finalizers.len() < pool.finalizers.len();
    let (total, used) = allocation.usage[name];
    // A mistake in its ranges may hide its holders from the count.
    let may_be_its = |marks: &PoolMarks| {
        marks.assigned
            && marks.pool.as_ref().map_or(pool.flaw.is_some(), |named| *named == name.name)
    };
    let in_use = used > 0
        || allocation
            .verdicts
            .iter()
            .any(|verdict| verdict.service.pool.as_deref().is_some_and(may_be_its));
    let needs = in_use && (had || !pool.deleting);
    finalizers.extend(needs.then_some(FINALIZER));
    let hold = (needs != had).then(|| json!({"metadata": {"finalizers": finalizers}}));
    let usage = (pool.usage != Some((total, used)))
        .then(|| json!({"status": {"usage": {"total": total, "used": used}}}));
    [hold, usage]
        .map(|patch| Some(Write::new(Target::Pool(name.clone()), patch?)))
        .into_iter()
        .flatten()
}
