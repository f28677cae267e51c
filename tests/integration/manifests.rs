//! Manifests as people really save them.

use std::fs;

use crate::support::*;

const TYPED: &str = "\
# The shop’s front
apiVersion: v1
kind: Service
metadata:
  name: web
  labels: {version: 2}
spec:
  clusterIP: 10.96.0.10   # fixed
  ports:
  - port: 80
---
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: web}
--- # not ours
kind: ConfigMap
data: {a: b}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  creationTimestamp: null
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
- port: 8080
endpoints:
- addresses: [10.244.1.3]
...
";

fn apply(nb: &Nb, bytes: &[u8]) -> Ran {
    run(program().args(["apply", "--nb", &nb.remote(), "-f", "-"]), bytes)
}

#[test]
fn every_way_of_saving_gives_the_same_rows() {
    let objects = all![service("web", "10.96.0.10"), slice("web", &["10.244.1.3"])];
    let clean = Nb::with_nodes(1).apply(&objects).ours();
    let windows = format!("\u{feff}{}", TYPED.replace('\n', "\r\n"));
    for (way, bytes) in [
        ("typed", TYPED.into()),
        ("CRLF and a mark", windows.clone().into_bytes()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("CR alone", TYPED.replace('\n', "\r").into()),
        ("joined files with marks", format!("\u{feff}{}\u{feff}{}", objects[0], objects[1]).into()),
        ("a code page", encoding_rs::WINDOWS_1252.encode(TYPED).0.into()),
        ("a List", serde_json::json!({"kind": "List", "items": objects}).to_string().into()),
        ("JSON in a row", format!("{:#}\n{:#}", objects[0], objects[1]).into()),
    ] {
        let nb = Nb::with_nodes(1);
        assert_eq!(apply(&nb, &bytes).err, "", "{way}");
        assert_eq!(nb.rows().ours(), clean, "{way}");
    }
    let unmarked: Vec<_> = TYPED.encode_utf16().flat_map(u16::to_le_bytes).collect();
    apply(&Nb::with_nodes(1), &unmarked).fails(2, &["UTF-16 with a byte order mark"]);
}

#[test]
fn a_folder_and_kubectls_own_output_are_read() {
    let (world, folder) = (World::new(2), tempfile::tempdir().unwrap());
    world.kube.put_all(all![
        service("web", "10.96.0.10").node_port(30080),
        slice("web", &["10.244.1.3"]),
        slice("idle", &[""; 0])
    ]);
    fs::write(
        folder.path().join("a.YML"),
        world.kube.kubectl("get services,endpointslices -A -o yaml", "").ok(),
    )
    .unwrap();
    fs::write(folder.path().join("b.json"), world.kube.kubectl("get --raw /api/v1/nodes", "").ok())
        .unwrap();
    fs::write(folder.path().join("notes.txt"), "not a manifest").unwrap();
    cli(&["apply", "--nb", &world.nb.remote(), "-f", folder.path().to_str().unwrap()], "").ok();
    assert_eq!(world.nb.rows().ours(), world.fresh_sync(1..=2, &[]));
}

#[test]
fn a_mounted_config_map_is_read_once_with_its_subfolders() {
    let (nb, folder) = (Nb::with_nodes(1), tempfile::tempdir().unwrap());
    fs::create_dir_all(folder.path().join("..2030/shop")).unwrap();
    fs::write(folder.path().join("..2030/shop/web.yaml"), TYPED).unwrap();
    for (link, target) in [
        ("..data", "..2030"),
        ("shop", "..data/shop"),
        ("up", "."),
        ("result", "nowhere"),
        (".#lock.yaml", "nowhere"),
    ] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let ran = cli(&["apply", "--nb", &nb.remote(), "-f", folder.path().to_str().unwrap()], "");
    assert_eq!((&*ran.err, nb.rows().of("web").len()), ("", 1));
}

#[test]
fn a_broken_slice_is_named_by_its_line_and_does_not_empty_its_service() {
    let nb = Nb::with_nodes(1);
    apply(&nb, TYPED.as_bytes()).ok();
    apply(&nb, TYPED.replace("- port: 8080", "- port: 8080: x").as_bytes())
        .fails(1, &["stdin:29", "not valid YAML"]);
    assert_eq!(nb.rows().pod("n1", "10.96.0.10:80").unwrap(), "10.244.1.3:8080");
}

#[test]
fn a_kind_or_name_that_kubernetes_would_refuse_is_not_passed_over() {
    let nb = Nb::with_nodes(1);
    for (right, wrong, complaint) in [
        ("kind: ConfigMap", "kind: Service.", "cannot be a kind"),
        ("name: web\n", "name: Web\n", "not a valid name"),
    ] {
        apply(&nb, TYPED.replace(right, wrong).as_bytes()).fails(1, &[complaint]);
    }
}

#[test]
fn what_passes_a_limit_is_refused() {
    let nb = Nb::with_nodes(1);
    apply(&nb, "[".repeat(100_000).as_bytes()).fails(1, &["limit of 128 levels"]);
    apply(&nb, format!("a:\n{}x", "- ".repeat(100_000)).as_bytes())
        .fails(1, &["limit of 128 levels"]);
    let laughs: String =
        (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    apply(&nb, format!("a0: &a0 x\n{laughs}").as_bytes()).fails(1, &["stdin:"]);
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(300 << 20).unwrap();
    cli(&["apply", "--nb", &nb.remote(), "-f", huge.path().to_str().unwrap()], "")
        .fails(2, &["limit of 256 MiB"]);
    cli(&["apply", "--nb", &nb.remote(), "-f", "/nowhere.yaml"], "").fails(2, &["/nowhere.yaml"]);
}
