//! Finds the fields that Kubernetes does not have, wherever the agent reads their neighbours.

use serde_json::Value;

use super::outline::Step;

/// A path, without its positions in lists, and the fields there. A list of fields that ends in `…` is incomplete.
type Level = (&'static str, &'static str);

const METADATA: Level = (
    "metadata",
    "name generateName namespace selfLink uid resourceVersion generation creationTimestamp clusterName \
     deletionTimestamp deletionGracePeriodSeconds labels annotations ownerReferences finalizers managedFields",
);
const OBJECT: Level = ("", "apiVersion kind metadata spec status");

const SERVICE: &[Level] = &[
    OBJECT,
    METADATA,
    (
        "spec",
        "ports selector clusterIP clusterIPs type externalIPs sessionAffinity sessionAffinityConfig \
         loadBalancerIP loadBalancerSourceRanges loadBalancerClass externalName externalTrafficPolicy \
         internalTrafficPolicy healthCheckNodePort publishNotReadyAddresses ipFamilies ipFamilyPolicy \
         allocateLoadBalancerNodePorts trafficDistribution",
    ),
    ("spec.ports", "name protocol appProtocol port targetPort nodePort"),
    ("spec.sessionAffinityConfig", "clientIP"),
    ("spec.sessionAffinityConfig.clientIP", "timeoutSeconds"),
    ("status", "loadBalancer conditions"),
    ("status.loadBalancer", "ingress"),
    ("status.loadBalancer.ingress", "ip hostname ipMode ports"),
];

const SLICE: &[Level] = &[
    ("", "apiVersion kind metadata addressType endpoints ports"),
    METADATA,
    ("ports", "name protocol appProtocol port"),
    ("endpoints", "addresses conditions hostname targetRef deprecatedTopology nodeName zone hints"),
    ("endpoints.conditions", "ready serving terminating"),
    ("endpoints.hints", "forZones forNodes"),
];

fn levels(kind: &str) -> &'static [Level] {
    match kind {
        "Service" => SERVICE,
        "EndpointSlice" => SLICE,
        "Node" => &[
            OBJECT,
            METADATA,
            ("spec", "podCIDR podCIDRs providerID unschedulable taints configSource externalID"),
            ("status", "addresses conditions …"),
        ],
        "Pod" => &[
            OBJECT,
            METADATA,
            ("spec", "nodeName hostNetwork …"),
            ("status", "phase podIP podIPs …"),
        ],
        "EgressService" => {
            &[OBJECT, METADATA, ("spec", "nodeSelector sourceIPBy network"), ("status", "host")]
        }
        "ExternalIPPool" => &[
            OBJECT,
            METADATA,
            ("spec", "ipRanges nodeSelector subnetInfo"),
            ("spec.ipRanges", "cidr start end"),
        ],
        "Secret" => &[("", "apiVersion kind metadata type data stringData immutable"), METADATA],
        "List" => &[("", "apiVersion kind metadata items")],
        _ => &[OBJECT, METADATA],
    }
}

pub struct Unknown {
    pub path: Vec<Step>,
    /// The path as a message shows it: with dots, and without positions in lists.
    pub name: String,
    /// What was probably meant. A field without advice may be one of a newer Kubernetes.
    pub advice: Option<String>,
}

pub fn unknown(kind: &str, object: &Value) -> impl Iterator<Item = Unknown> {
    let mut found = Vec::new();
    visit(levels(kind), "", object, &mut Vec::new(), &mut found);
    found.into_iter()
}

/// How many unknown fields of one object are reported. More would tell nothing new.
const MAX_UNKNOWN: usize = 20;

fn visit(
    levels: &[Level],
    prefix: &str,
    value: &Value,
    path: &mut Vec<Step>,
    found: &mut Vec<Unknown>,
) {
    let Some((_, fields)) = levels.iter().find(|(level, _)| *level == prefix) else { return };
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        path.push(Step::Index(index));
        visit(levels, prefix, item, path, found);
        path.pop();
    }
    for (key, value) in value.as_object().into_iter().flatten() {
        if found.iter().filter(|field| field.advice.is_some()).count() >= MAX_UNKNOWN {
            return;
        }
        let name = if prefix.is_empty() { key.clone() } else { format!("{prefix}.{key}") };
        path.push(Step::Key(key.clone()));
        if has_field(fields, key) {
            visit(levels, &name, value, path, found);
        } else {
            let is_complete = !fields.ends_with('…');
            let mut advice = misspelt(key, fields);
            if advice.is_none() && is_complete {
                advice = misplaced(key, levels);
            }
            if advice.is_some() || (is_complete && found.len() < MAX_UNKNOWN) {
                found.push(Unknown { path: path.clone(), name, advice });
            }
        }
        path.pop();
    }
}

/// The advice for a key that is within a typo or two of one of `fields`.
fn misspelt(key: &str, fields: &str) -> Option<String> {
    let distance = |field: &str| strsim::osa_distance(&key.to_lowercase(), &field.to_lowercase());
    let similar =
        fields.split(' ').filter(|field| field.len().abs_diff(key.len()) <= 2 && *field != "…");
    let nearest = similar.min_by_key(|field| distance(field))?;
    let max_distance = if nearest.len() > 8 { 2 } else { 1 };
    if distance(nearest) > max_distance {
        return None;
    }
    Some(format!("write {nearest}"))
}

/// The advice for a key that is a field at another level of the same kind.
fn misplaced(key: &str, levels: &[Level]) -> Option<String> {
    let (level, _) = levels.iter().find(|(_, fields)| has_field(fields, key))?;
    if level.is_empty() {
        Some("it belongs at the top".into())
    } else {
        Some(format!("it belongs in {level}"))
    }
}

fn has_field(fields: &str, key: &str) -> bool {
    fields.split(' ').any(|field| field == key)
}
