//! Finds the fields that Kubernetes does not have, wherever the agent reads their neighbours.

use serde_json::Value;

use super::outline::Step;

/// A path, without its positions in lists, and the fields there. With `…` they are not all.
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
    /// With dots, and without positions.
    pub name: String,
    /// What was probably meant. With nothing, it may be a field of a newer Kubernetes.
    pub advice: Option<String>,
}

pub fn unknown(kind: &str, object: &Value) -> impl Iterator<Item = Unknown> {
    let mut found = Vec::new();
    visit(levels(kind), "", object, &mut Vec::new(), &mut found);
    found.into_iter()
}

/// More than this in one object tell nothing new.
const MOST: usize = 20;

fn visit(
    levels: &[Level],
    at: &str,
    value: &Value,
    path: &mut Vec<Step>,
    found: &mut Vec<Unknown>,
) {
    let Some((_, fields)) = levels.iter().find(|(level, _)| *level == at) else { return };
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        path.push(Step::Index(index));
        visit(levels, at, item, path, found);
        path.pop();
    }
    for (key, value) in value.as_object().into_iter().flatten() {
        if found.iter().filter(|it| it.advice.is_some()).count() >= MOST {
            return;
        }
        let name = if at.is_empty() { key.clone() } else { format!("{at}.{key}") };
        path.push(Step::Key(key.clone()));
        if fields.split(' ').any(|field| field == key) {
            visit(levels, &name, value, path, found);
        } else {
            let is_closed = !fields.ends_with('…');
            let advice =
                misspelt(key, fields).or_else(|| misplaced(key, levels).filter(|_| is_closed));
            if advice.is_some() || (is_closed && found.len() < MOST) {
                found.push(Unknown { path: path.clone(), name, advice });
            }
        }
        path.pop();
    }
}

fn misspelt(key: &str, fields: &str) -> Option<String> {
    let distance = |field: &str| strsim::osa_distance(&key.to_lowercase(), &field.to_lowercase());
    let similar =
        fields.split(' ').filter(|field| field.len().abs_diff(key.len()) <= 2 && *field != "…");
    let nearest = similar.min_by_key(|field| distance(field))?;
    (distance(nearest) <= if nearest.len() > 8 { 2 } else { 1 }).then(|| format!("write {nearest}"))
}

fn misplaced(key: &str, levels: &[Level]) -> Option<String> {
    let (level, _) =
        levels.iter().find(|(_, fields)| fields.split(' ').any(|field| field == key))?;
    Some(if level.is_empty() {
        "it belongs at the top".into()
    } else {
        format!("it belongs in {level}")
    })
}
