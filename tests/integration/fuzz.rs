//! Mutates real input to each of the agent's parsers, and wants an answer and never a panic.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::egress::served;
use crate::support::*;

fn oddity(random: &mut Rng) -> Value {
    let texts = [
        "",
        "None",
        "\0",
        "é/é",
        "::",
        "255.255.255.255/32",
        "0.0.0.0/0",
        "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128",
        "{}",
        "[\"",
        "^x:1",
    ];
    let values = [
        json!(null),
        json!(-1),
        json!(65_536),
        json!(1e99),
        json!(true),
        json!([]),
        json!({}),
        json!(["set", []]),
        json!(["uuid", "x"]),
    ];
    if random.bool() { random.choice(texts).into() } else { random.choice(values).unwrap() }
}

/// Replaces one part, mostly a deep one.
fn mutate(value: &mut Value, random: &mut Rng) {
    let parts: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(parts).filter(|_| random.u8(..12) > 0) {
        Some(part) => mutate(part, random),
        None => *value = oddity(random),
    }
}

fn garble(value: &Value, random: &mut Rng) -> Vec<u8> {
    let mut value = value.clone();
    mutate(&mut value, random);
    let mut bytes = value.to_string().into_bytes();
    if random.u8(..8) == 0 {
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
    }
    bytes
}

fn sample() -> Vec<Value> {
    let (web, pods) = served("web", 11, &[1]);
    let web = web
        .in_pool("p")
        .node_port(30080)
        .local()
        .affinity(60)
        .external("203.0.113.1")
        .annotate(EGRESS_HOST, "n1");
    let web = web
        .set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"])
        .annotate("ovn-nb-agent/egress-except", "192.0.2.0/24");
    all![
        nodes(2),
        web,
        pods,
        slice("web", &["10.244.1.11 n1 zone=a"]),
        pool("p", &["198.51.100.0/24", "fd11::1-fd11::9"])
    ]
}

#[track_caller]
fn assert_sane(ran: &Ran) {
    assert!(matches!(ran.code, Some(0..=2)) && !ran.err.contains("panicked"), "{ran:?}");
}

#[test]
fn no_manifest_causes_a_panic() {
    let (nb, mut random, mut accepted) = (Nb::with_nodes(2), Rng::with_seed(seed(1)), 0);
    for _ in 0..setting("ROUNDS", 300) {
        let document = |object: &Value| {
            [
                b"\n---\n".into(),
                if random.u8(..3) == 0 {
                    garble(object, &mut random)
                } else {
                    object.to_string().into()
                },
            ]
            .concat()
        };
        let input: Vec<u8> = sample().iter().flat_map(document).collect();
        let words = random
            .choice([&["apply"][..], &["plan"], &["check"], &["explain", "default/web"]])
            .unwrap();
        let ran =
            run(program().args(words).args(["--egress", "--nb", &nb.remote(), "-f", "-"]), &input);
        assert_sane(&ran);
        assert!(
            !ran.err.contains("the database refused") && !ran.err.contains("lost the"),
            "{ran:?}"
        );
        accepted += usize::from(ran.code == Some(0));
    }
    assert!(accepted > 0);
}

#[test]
fn no_message_from_the_server_causes_a_panic() {
    let (nb, mut random, folder) =
        (Nb::with_nodes(2), Rng::with_seed(seed(1)), tempfile::tempdir().unwrap());
    nb.cli("apply --egress", &sample()).ok();
    let (path, mut refused) = (folder.path().join("sock"), 0);
    let listener = UnixListener::bind(&path).unwrap();
    for _ in 0..setting("ROUNDS", 300) {
        let (victim, random) = (random.choice([3, 4, 4, 4]).unwrap(), &mut random);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (client, server) = (
                    listener.accept().unwrap().0,
                    UnixStream::connect(nb.database.folder.path().join("sock")).unwrap(),
                );
                let (mut requests, mut upstream) =
                    (client.try_clone().unwrap(), server.try_clone().unwrap());
                std::thread::spawn(move || {
                    (
                        std::io::copy(&mut requests, &mut upstream),
                        upstream.shutdown(std::net::Shutdown::Both),
                    )
                });
                let messages =
                    serde_json::Deserializer::from_reader(std::io::BufReader::new(server))
                        .into_iter::<Value>()
                        .map_while(Result::ok);
                for (at, message) in messages.enumerate().take(5) {
                    (&client)
                        .write_all(&if at == victim {
                            garble(&message, random)
                        } else {
                            message.to_string().into()
                        })
                        .ok();
                }
                client.shutdown(std::net::Shutdown::Both).ok();
            });
            let ran = cli(
                &[
                    "check",
                    "--egress",
                    "--nb",
                    &format!("unix:{}", path.display()),
                    "--nb-probe-interval",
                    "100ms",
                    "-f",
                    "-",
                ],
                &manifests(&sample()),
            );
            assert_sane(&ran);
            refused += usize::from(ran.code == Some(2));
        });
    }
    assert!((1..setting("ROUNDS", 300)).contains(&refused));
}
