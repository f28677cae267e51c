use itertools::Itertools;

use super::Manifests;

const WEB: &str = "\
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
  - port: 80
";

const SLICE: &str =
    "{kind: EndpointSlice, metadata: {name: a, labels: {kubernetes.io/service-name: web}}}";

#[test]
fn a_mistake_is_named_with_its_line_and_a_newer_field_is_only_a_warning() {
    let json = |spec| {
        format!(
            "\n{{\"kind\": \"Service\", \"metadata\": {{\"name\": \"web\"}},\n\"spec\": {{{spec}}}}}"
        )
    };
    let listed = |text: &str| {
        format!("kind: List\nitems:\n- {{kind: Secret}}\n- {}", text.replace('\n', "\n  "))
    };
    let skipped = "Service default/web is skipped";
    for (text, problem, warning) in [
        (WEB.into(), "".into(), ""),
        (
            format!("{WEB}    nodeport: 1"),
            format!(
                "test:8: {skipped}: spec.ports.nodeport: there is no such field; write nodePort"
            ),
            "",
        ),
        (
            format!("{WEB}  nodePort: 1"),
            format!(
                "test:8: {skipped}: spec.nodePort: there is no such field; it belongs in spec.ports"
            ),
            "",
        ),
        (
            format!("---\n{WEB}  loadBalancerSourceRange: []"),
            format!("test:9: {skipped}: spec.loadBalancerSourceRange"),
            "",
        ),
        (
            listed(&format!("{WEB}    nodePort: 1\n  nodePort: 1")),
            format!("test:12: {skipped}: spec.nodePort"),
            "",
        ),
        (
            "kind: List\nItems: []".into(),
            "test:2: the List is skipped: Items: there is no such field; write items".into(),
            "",
        ),
        (json(r#""clusterIp": "None""#), format!("test:3: {skipped}: spec.clusterIp"), ""),
        (
            json(r#""type": "A", "type": "B""#),
            "test:3: not valid JSON: the key \"type\" is given twice".into(),
            "",
        ),
        (format!("{WEB}  ports: []"), "test:8: not valid YAML".into(), ""),
        (
            format!("{WEB}  quantumPolicy: On"),
            "".into(),
            "test:8: the Service field spec.quantumPolicy is unknown",
        ),
        (
            format!("{WEB}---\n{WEB}"),
            "".into(),
            "test:9: Service default/web is given twice; this replaces test:1",
        ),
        (
            SLICE.into(),
            "".into(),
            "test:1: EndpointSlice default/a is not used: its Service default/web is not given",
        ),
        (
            "{kind: EndpointSlice, metadata: {name: a}}".into(),
            "".into(),
            "test:1: EndpointSlice default/a is not used: it has no label",
        ),
        (
            format!("{WEB}---\n{{kind: Endpoints, metadata: {{name: web}}}}"),
            "".into(),
            "test:9: Endpoints default/web is not used: only EndpointSlices",
        ),
        (
            format!("{WEB}---\n{{kind: Endpoints, metadata: {{name: web}}}}\n---\n{SLICE}"),
            "".into(),
            "",
        ),
    ] {
        let Manifests { problems, warnings, .. } = Manifests::from_text(&text).unwrap();
        for (found, expected) in
            [(problems.join("\n"), problem.as_str()), (warnings.join("\n"), warning)]
        {
            assert!(
                found.starts_with(expected) && found.is_empty() == expected.is_empty(),
                "{text}\n{found}"
            );
        }
    }
}

#[test]
fn many_services_may_share_their_ports_through_an_anchor() {
    let item = |n| {
        format!(
            "- {{kind: Service, metadata: {{name: s{n}}}, spec: {{clusterIP: None, ports: *ports}}}}"
        )
    };
    let text = format!(
        "- {{kind: Secret, data: &ports [{{port: 80}}]}}\n{}",
        (0..300).map(item).join("\n")
    );
    assert_eq!(Manifests::from_text(&text).unwrap().state.services.iter().count(), 300);
}

#[test]
fn the_whole_input_has_one_budget_for_values_problems_and_warnings() {
    let long =
        format!("kind: Secret\na: &a {}\nb: [{}]\n---\n", "x".repeat(64_000), "*a, ".repeat(500));
    for (text, refusal) in [
        (long.repeat(10), "with its aliases expanded, the input passes the limit of"),
        (
            "1 ".repeat(2000).replacen('1', "{}", 1),
            "limit of 1000 problems; the first is test:1: not a Kubernetes object",
        ),
        (
            format!("[{}1]", "1,".repeat(2000)),
            "limit of 1000 problems; the first is test:1 items[0]",
        ),
    ] {
        let error = Manifests::from_text(&text).unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");
    }
    let warnings = Manifests::from_text(&format!("{WEB}---\n").repeat(200)).unwrap().warnings;
    assert_eq!((warnings.len(), warnings[100].as_str()), (101, "there are 99 more warnings"));
}
