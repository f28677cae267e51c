//! `docs/reference.md` lists exactly the settings, annotations, Events and metrics that the code has.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::layout::modules;

const REFERENCE: &str = include_str!("../../docs/reference.md");

/// The names in the first column of one section's tables.
fn documented(section: &str) -> BTreeSet<String> {
    let (_, text) = REFERENCE.split_once(&format!("\n## {section}\n")).expect(section);
    let lines = text.lines().take_while(|line| !line.starts_with("## "));
    let names = lines.filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    names.map(String::from).collect()
}

/// Every piece of some code that stands between two quotes. Its string literals are among those.
fn quoted(code: &str) -> impl Iterator<Item = &str> {
    code.split('"')
}

fn assert_same(section: &str, in_code: BTreeSet<String>) {
    let in_docs = documented(section);
    let missing: Vec<_> = in_code.difference(&in_docs).collect();
    let outdated: Vec<_> = in_docs.difference(&in_code).collect();
    assert!(
        missing.is_empty() && outdated.is_empty(),
        "under {section} in docs/reference.md, add {missing:?} and remove {outdated:?}"
    );
}

#[test]
fn the_settings_are_those_of_the_code() {
    // A unit test of `config` holds the chart's schema to the declarations.
    let schema: Value =
        serde_json::from_str(include_str!("../../deploy/chart/values.schema.json")).unwrap();
    let keys = schema["properties"]["config"]["properties"].as_object().unwrap().keys();
    assert_same("Settings", keys.cloned().collect());
}

#[test]
fn the_annotations_are_those_of_the_code() {
    // These look alike, but are keys in NB, conditions, a finalizer and the type of a Secret.
    const OTHER_KEYS: [&str; 11] = [
        "ovn-nb-agent/kind",
        "ovn-nb-agent/owner",
        "ovn-nb-agent/role",
        "ovn-nb-agent/switch",
        "k8s.ovn.org/kind",
        "k8s.ovn.org/owner",
        "ovn-nb-agent/AddressAssigned",
        "ovn-nb-agent/MetalLBAddressAssigned",
        "ovn-nb-agent/pool-in-use",
        "kubernetes.io/basic-auth",
        "kubectl.kubernetes.io/last-applied-configuration",
    ];
    let is_key = |text: &&str| {
        let Some((prefix, name)) = text.split_once('/') else { return false };
        let is_domain =
            prefix == "ovn-nb-agent" || prefix.ends_with(".io") || prefix.ends_with(".org");
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-.".contains(c))
        };
        let is_api_version = name.starts_with("v1");
        is_domain
            && is_word(prefix)
            && is_word(name)
            && !is_api_version
            && !OTHER_KEYS.contains(text)
    };
    let modules = modules();
    let literals: BTreeSet<&str> = modules.values().flat_map(|code| quoted(code)).collect();
    let mut keys: BTreeSet<String> =
        literals.iter().copied().filter(is_key).map(String::from).collect();

    // The code builds these from a part, which it must still have.
    let has_part = |part: &str| literals.iter().any(|literal| literal.contains(part));
    for (key, part) in [
        ("egress-service.k8s.ovn.org/NAMESPACE-NAME", "egress-service.k8s.ovn.org"),
        ("egress-service.ovn-nb-agent/NAMESPACE-NAME", "egress-service.ovn-nb-agent"),
        ("DOMAIN/idled-at", "/idled-at"),
        ("app", "app"),
        ("component", "component"),
    ] {
        assert!(has_part(part), "the code no longer has {key}");
        keys.insert(key.into());
    }
    for prefix in ["metallb.io", "metallb.universe.tf"] {
        for name in ["address-pool", "loadBalancerIPs", "allow-shared-ip"] {
            assert!(has_part(prefix) && has_part(name), "the code no longer has {prefix}/{name}");
            keys.insert(format!("{prefix}/{name}"));
        }
    }
    assert_same("Annotations", keys);
}

#[test]
fn the_events_are_those_of_the_code() {
    // The other words with a capital in the files that give reasons.
    const OTHER_WORDS: [&str; 8] =
        ["Assigned", "Invalid", "Normal", "PortInUse", "Service", "True", "Valid", "Warning"];
    let is_reason = |text: &&str| {
        text.starts_with(char::is_uppercase)
            && text.contains(char::is_lowercase)
            && text.chars().all(char::is_alphabetic)
            && !OTHER_WORDS.contains(text)
    };
    let mut reasons = BTreeSet::new();
    for code in modules().values() {
        if code.contains("ObjectEvent") || code.contains("fn reason(") {
            reasons.extend(quoted(code).filter(is_reason).map(String::from));
        }
    }
    assert_same("Events", reasons);
}

pub fn traffic_metrics() -> Vec<String> {
    let literals = quoted(include_str!("../../src/node/traffic/metrics.rs"));
    let names =
        literals.filter(|text| text.starts_with("service_") && !text.starts_with("service_name"));
    names.map(|name| format!("ovn_nb_agent_{name}_total")).collect()
}

#[test]
fn the_metrics_are_those_of_the_code() {
    let (_, declarations) =
        include_str!("../../src/util/metrics.rs").split_once("\nmetrics! {").unwrap();
    let (declarations, _) = declarations.split_once("\n}").unwrap();
    let mut names = BTreeSet::from_iter(traffic_metrics());
    for declaration in declarations.split_terminator(';') {
        let [field, name, ..] = quoted(declaration).collect::<Vec<_>>()[..] else {
            panic!("{declaration} has no name");
        };
        let suffix = if field.contains("Counter") { "_total" } else { "" };
        names.insert(format!("ovn_nb_agent_{name}{suffix}"));
    }
    assert_same("Metrics", names);
}
