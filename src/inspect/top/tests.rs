use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

use super::ClusterRates;
use crate::rpc::traffic::{CountedPort, Counts, Traffic};
use crate::settings::Served;
use crate::testing::*;
use crate::util::net::Protocol;

/// A node's sums at some second, for Services with their connections and their rejected ones.
fn reading(second: i64, services: &[(&str, u64, u64)]) -> Result<Traffic, String> {
    let mut traffic =
        Traffic { read_at: Timestamp::from_second(second).unwrap(), ..Traffic::default() };
    for &(service, connections, rejected) in services {
        let port = CountedPort { service: name(service), port: Some((Protocol::Tcp, 80)) };
        let counts =
            Counts { connections, rejected, packets: 5 * connections, bytes: 40_000 * connections };
        traffic.ports.insert(port, counts);
        traffic.backends.insert((name(service), ip("10.244.1.3")), (connections - rejected) / 2);
    }
    Ok(traffic)
}

fn rates(rounds: Vec<Vec<Result<Traffic, String>>>) -> ClusterRates {
    let mut rates = ClusterRates::default();
    for answers in rounds {
        rates
            .update((1..).map(|n| format!("n{n}").into()).zip(answers).collect::<BTreeMap<_, _>>());
    }
    rates
}

fn cluster() -> Cluster {
    let mut cluster = Cluster::with_egress(all![
        nodes(3),
        web()
            .handed_over()
            .assigned("198.51.100.1")
            .annotate(ANNOUNCER, "n2")
            .egress(&[])
            .annotate(EGRESS_HOST, "n2"),
        slice("web", &["10.244.1.3 n1", "10.244.2.3 n2 unready"]),
        service("empty", "10.96.0.11").handed_over(),
        service("idle", "10.96.0.12").handed_over(),
        service("shop/cart", "10.96.0.13"),
        service("headless", "None")
    ]);
    cluster.settings.services = Served::Labelled;
    cluster
}

fn plain(report: impl ToString) -> String {
    anstream::adapter::strip_str(&report.to_string()).to_string()
}

#[test]
fn rejections_and_silent_nodes_come_first_and_a_service_drills_down() {
    let silent = || Err("its agent is not running".to_owned());
    let rates = rates(vec![
        vec![reading(0, &[("web", 100, 0)]), reading(7, &[]), silent()],
        vec![
            reading(2, &[("web", 300, 0)]),
            reading(11, &[("web", 40, 0), ("empty", 2, 2)]),
            silent(),
        ],
    ]);
    let cluster = cluster();
    let view = super::Cluster::new(&cluster.state, &cluster.settings, &rates);
    insta::assert_snapshot!(plain(view.overview(None)), @"
    The rates lack n3: its agent is not running
    SERVICE        SERVED BY     READY  CONN/S  REJECTED/S  PKT/S  BYTES/S  ANNOUNCER  EGRESS  ADDRESSES
    default/empty  ovn-nb-agent  0/0       0.5         0.5    2.5      20k  -          -       10.96.0.11
    default/web    ovn-nb-agent  1/2       110           0    550     4.4M  n2         n2      198.51.100.1, 10.96.0.10
    default/idle   ovn-nb-agent  0/0         0           0      0        0  -          -       10.96.0.12
    shop/cart      ovnkube       0/0         -           -      -        -  -          -       10.96.0.13
    ");
    insta::assert_snapshot!(plain(view.detail(&name("web")).unwrap()), @"
    The rates lack n3: its agent is not running
    SERVICE      SERVED BY     READY  CONN/S  REJECTED/S  PKT/S  BYTES/S  ANNOUNCER  EGRESS  ADDRESSES
    default/web  ovn-nb-agent  1/2       110           0    550     4.4M  n2         n2      198.51.100.1, 10.96.0.10

    PORT    CONN/S  REJECTED/S  PKT/S  BYTES/S
    80/TCP     110           0    550     4.4M

    NODE  CONN/S  REJECTED/S  PKT/S  BYTES/S
    n1       100           0    500     4.0M
    n2        10           0     50     400k

    BACKEND           NODE  STATE      CONN/S
    10.244.1.3        n1    ready          55
    10.244.2.3        n2    not ready       0
    (not told apart)  -     -              55
    ");
    assert_eq!(view.overview(Some("shop")).services.len(), 1);
}

#[test]
fn a_rate_needs_two_different_readings_and_is_never_negative() {
    let web = |second, connections| vec![reading(second, &[("web", connections, 0)])];
    let failed = Traffic { problem: Some("it does not answer".into()), ..Traffic::default() };
    for (case, rounds, expected) in [
        ("one reading", vec![web(0, 10)], None),
        ("the same twice", vec![web(0, 10), web(0, 10)], None),
        ("the last one repeated", vec![web(0, 10), web(2, 30), web(2, 30)], Some(10.0)),
        ("a node that has lost its sums", vec![web(0, 10), web(2, 4)], Some(0.0)),
        ("a failed read", vec![web(0, 10), web(2, 30), vec![Ok(failed)]], None),
    ] {
        let cluster = cluster();
        let rates = rates(rounds);
        let detail = super::Cluster::new(&cluster.state, &cluster.settings, &rates)
            .detail(&name("web"))
            .unwrap();
        assert_eq!(detail.summary.per_second.map(|rates| rates.connections), expected, "{case}");
        assert_eq!(detail.without_rates.is_empty(), expected.is_some(), "{case}");
    }
}
