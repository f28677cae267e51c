//! Planned moves.

use serde_json::json;

use super::*;
use crate::controls::run_example;
use crate::doctor::register_agents;
use crate::egress::leaves_as;
use crate::slow_command::SlowCommand;
use crate::upstream::{remove, terminate};

const PAGE: &str = include_str!("../../../docs/draining.md");
const READ_OF_ALL: &str = "-L -p tcp";

#[test]
fn a_cordon_and_a_changed_selector_reset_no_connection() {
    let (lab, _undo) = (lab(), uncordoning());
    let first = announce(&lab, web(), pods(&["p2a", "p3a"]));
    let on_first = Held::to(FIRST);
    // The way back to `far` is narrow, and only the node with the connection can act on the router's ICMP errors.
    let targets = families_with_path_mtu().iter().map(|family| family.at(FIRST, 80)).join(" ");
    let mut large = Background::start("far", &format!("REPLY_BYTES=20000 peer hold {targets}"));
    assert_eq!(large.line(), "open");

    lab.kubectl(&format!("cordon {first}"));
    let second = moved_from(&[&first]);
    let on_second = Held::to(FIRST);
    restart_node_agent_with(&second, "");
    let other_nodes =
        json!([{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [second]}]);
    lab.apply(all![on_link().set("spec.nodeSelector.matchExpressions", other_nodes)]);
    let third = moved_from(&[&first, &second]);
    assert_eq!(passing_nodes(), "n1 n2 n3");
    assert!(sh(&third, "ovn-nb-agent explain default/web").contains("still serve the connections"));

    assert_eq!([on_first.lost(), on_second.lost()], [0, 0]);
    let answered = large.finish().iter().filter_map(|answer| server_in(answer)).count();
    assert_eq!(answered, families_with_path_mtu().len());
}

fn turn_unready(lab: &Lab, pod: &str) {
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    lab.kubectl(&format!("patch pod web-{pod} --subresource status -p '{unready}'"));
}

/// Replaces a `Local` Service's pod twice. The first old pod fails its readiness probe as it terminates, and the
/// second does not. Returns how many of the 100 connections to each were lost.
pub fn lost_in_a_rolling_update(lab: &Lab) -> [usize; 2] {
    let replace = |old: &str, new: &str| {
        reaches_in_both_families(FIRST, old);
        let held = Held::to(FIRST);
        lab.apply(pods(&[new]));
        until("the new endpoint", || {
            lab.kubectl("get endpointslices").matches(&Family(false).of(new)).count() == 1
        });
        terminate(lab, old);
        reaches_in_both_families(FIRST, new);
        held
    };
    let on_first = replace("p1a", "p2a");
    turn_unready(lab, "p1a");
    let on_second = replace("p2a", "p3a");
    lab.sync();
    [on_first.lost(), on_second.lost()]
}

#[test]
fn a_rolling_update_of_a_local_service_resets_no_connection() {
    let lab = lab();
    announce(&lab, web().local(), pods(&["p1a"]));
    assert_eq!(lost_in_a_rolling_update(&lab), [0, 0]);
}

/// A large conntrack table takes seconds to read, and a drain moves one address after the other.
#[test]
fn a_node_that_still_reads_conntrack_for_one_address_takes_over_the_next() {
    let (lab, _undo) = (lab(), uncordoning());
    lab.kubectl("cordon n2 n3");
    announce(&lab, web().local(), pods(&["p1a"]));
    lab.apply(all![service("other", "10.96.0.11").handed_over().in_pool("lan")]);
    becomes("n1".to_owned(), || lab.annotation("other", ANNOUNCER));
    let held = Held::to(FIRST);
    let conntrack = SlowCommand::conntrack("n2", READ_OF_ALL);

    lab.kubectl("uncordon n2");
    lab.kubectl("cordon n1");
    becomes("n2".to_owned(), || lab.annotation("other", ANNOUNCER));
    conntrack.wait_for_runs(1);
    lab.apply(pods(&["p2a"]));
    terminate(&lab, "p1a");
    assert_eq!(moved_from(&["n1"]), "n2");
    assert_eq!(held.lost(), 0);
}

/// Leaves only this node uncordoned, so that the address moves there.
fn prefer(lab: &Lab, node: &str) {
    let others = node_names().into_iter().filter(|other| other != node).join(" ");
    lab.kubectl(&format!("uncordon {node}; kubectl cordon {others}"));
}

/// The announcer after the leader has had the time to write another. A new Service's address shows that it has.
fn announcer_after_a_decision(lab: &Lab) -> String {
    lab.apply(all![service("later", "10.96.0.11").handed_over().in_pool("lan")]);
    until("a decision", || !lab.annotation("later", ANNOUNCER).is_empty());
    lab.kubectl("delete service later");
    lab.annotation("web", ANNOUNCER)
}

#[test]
fn a_move_waits_for_each_node_that_is_slow_or_restarts() {
    let (lab, _undo) = (lab(), uncordoning());
    prefer(&lab, "n1");
    announce(&lab, web(), pods(&["p3a"]));
    let on_n1 = Held::to(FIRST);

    // The new announcer restarts before it has its rules. Its peers would answer ARP in its name meanwhile.
    let new_rules = SlowCommand::passing_rules("n2");
    let old_conntrack = SlowCommand::conntrack("n1", READ_OF_ALL);
    prefer(&lab, "n2");
    new_rules.wait_for_runs(1);
    restart_node_agent_with("n2", "");
    assert_eq!(announcer_after_a_decision(&lab), "n1");
    drop(new_rules);
    assert_eq!(moved_from(&["n1"]), "n2");
    let on_n2 = Held::to(FIRST);

    // n1 has yet to read conntrack. It would reset n2's connections without rules, and with them its own idle ones.
    old_conntrack.wait_for_runs(1);
    prefer(&lab, "n3");
    until("the record", || lab.annotation("web", DRAINING).contains("n3=joining"));
    assert_eq!(announcer_after_a_decision(&lab), "n2");
    let stale_rules = SlowCommand::passing_rules("n2");
    drop(old_conntrack);
    assert_eq!(moved_from(&["n2"]), "n3");
    let on_n3 = Held::to(FIRST);

    // The rules of n2 do not lead to n3 yet.
    stale_rules.wait_for_runs(1);
    prefer(&lab, "n1");
    until("the record", || lab.annotation("web", DRAINING).ends_with("can-wait"));
    assert_eq!(announcer_after_a_decision(&lab), "n3");
    drop(stale_rules);
    assert_eq!(moved_from(&["n3"]), "n1");
    assert_eq!([on_n1.lost(), on_n2.lost(), on_n3.lost()], [0, 0, 0]);
}

#[test]
fn an_urgent_move_does_not_wait_long_for_a_node_and_says_so() {
    let lab = lab();
    announce(&lab, web().local(), pods(&["p1a"]));
    let _rules = SlowCommand::passing_rules("n2");
    lab.apply(pods(&["p2a"]));
    remove(&lab, "p1a");
    reaches_in_both_families(FIRST, "p2a");
    let events = || lab.kubectl("get events --field-selector reason=MoveUnconfirmed");
    until("the Event", || events().contains("although n2 did not confirm"));
}

#[test]
fn old_connections_outlast_a_vacancy_and_the_death_of_the_new_announcer() {
    let lab = lab();
    announce(&lab, web().local(), pods(&["p1a"]));
    let held = Held::to(FIRST);
    turn_unready(&lab, "p1a");
    becomes(String::new(), || lab.annotation("web", ANNOUNCER));
    lab.apply(pods(&["p2a"]));
    reaches_in_both_families(FIRST, "p2a");

    lab.apply(pods(&["p3a"]));
    until("the standby's rules", || {
        try_in("n3", "nft list map netdev ovn-nb-agent-passing targets6").out.contains("elements")
    });
    lab.cut_off("n2");
    reaches_in_both_families(FIRST, "p3a");
    assert_eq!(held.lost(), 0);
    lab.restore_nodes();
}

#[test]
fn a_node_does_not_take_a_connection_for_a_closed_one_that_had_the_same_port() {
    let (lab, _undo) = (lab(), uncordoning());
    prefer(&lab, "n2");
    announce(&lab, web(), pods(&["p3a"]));
    prefer(&lab, "n1");
    assert_eq!(moved_from(&["n2"]), "n1");
    // curl leaves the server to close first, so that the node's conntrack is in TIME_WAIT and the client's port is free.
    let targets = FAMILIES.map(|family| family.at(FIRST, 80));
    for (port, target) in (20001..).zip(&targets) {
        sh("outside", &format!("curl -sf --local-port {port} {target}"));
    }

    prefer(&lab, "n2");
    assert_eq!(moved_from(&["n1"]), "n2");
    let line = format!("FIRST_PORT=20001 peer hold {}", targets.join(" "));
    let mut client = Background::start("outside", &line);
    assert_eq!(client.line(), "open");
    // Where the host has seen the old connections close, it keeps them for their last packets.
    for set in ["closing4", "closing6"] {
        let list = format!("nft list set netdev ovn-nb-agent-passing {set}");
        until("the last packets' time to pass", || !sh("n1", &list).contains("elements"));
    }
    prefer(&lab, "n1");
    assert_eq!(moved_from(&["n2"]), "n1");
    let answers = client.finish();
    assert_eq!(answers.iter().filter_map(|answer| server_in(answer)).count(), 2, "{answers:?}");
}

#[test]
fn the_drain_command_says_what_moves_and_waits_for_the_connections() {
    let (lab, _undo) = (lab(), uncordoning());
    register_agents(&lab);
    assert_eq!(announce(&lab, web().egress(&[]), pods(&["p3a"])), "n1");
    leaves_as("p3a", FIRST);
    let held = Held::to(FIRST);
    let mut outgoing = Background::start("p3a", "peer hold 192.0.2.1:8080");
    assert_eq!(outgoing.line(), "open");

    let plan = sh("outside", "ovn-nb-agent drain n1 --dry-run");
    for words in
        ["announcer of 192.0.2.100, 2001:db8::100: to n", "keeps 100 open", "cannot keep 1 open"]
    {
        assert!(plan.contains(words), "{plan}");
    }
    assert!(!lab.kubectl("get nodes").contains("SchedulingDisabled"));
    outgoing.finish();
    let too_soon = try_in("outside", "ovn-nb-agent drain n1 --timeout 3s");
    assert!(
        too_soon.code == Some(1) && too_soon.err.contains("100 connections open"),
        "{}",
        too_soon.err
    );
    moved_from(&["n1"]);

    std::thread::scope(|scope| {
        scope.spawn(|| run_example(PAGE, "--dry-run"));
        assert_eq!(held.lost(), 0);
    });
}

#[test]
fn piled_addresses_are_spread_and_a_drain_ends_with_its_time_or_its_node() {
    let (lab, _undo) = (lab(), uncordoning());
    register_agents(&lab);
    lab.kubectl("cordon n2 n3");
    announce(&lab, web(), pods(&["p3a"]));
    let others = [11, 12]
        .map(|n| service(&format!("x{n}"), &format!("10.96.0.{n}")).handed_over().in_pool("lan").0);
    lab.apply(others.into());
    let announcers = || {
        ["web", "x11", "x12"].map(|name| lab.annotation(name, ANNOUNCER)).iter().sorted().join(" ")
    };
    becomes("n1 n1 n1".to_owned(), announcers);
    lab.kubectl("uncordon n2 n3");
    run_example(PAGE, "--spread");
    assert_eq!(announcers(), "n1 n2 n3");
    assert!(!lab.kubectl("get node n1 --show-labels").contains("spreading"));

    // While the old node is dead and not yet ejected, no new connection waits for it.
    let entry = moved_from(&["n1"]);
    assert!(lab.annotation("web", DRAINING).contains("n1="));
    let stream = Background::start(
        "outside",
        "TIMEOUT_MS=900 peer stream 192.0.2.100:80 [2001:db8::100]:80",
    );
    lab.cut_off("n1");
    becomes(String::new(), || lab.annotation("web", DRAINING));
    let rounds = stream.finish();
    assert!(rounds.iter().all(|round| round.matches("p3a").count() == 2), "{rounds:?}");
    lab.kubectl("delete service x11 x12");
    lab.restore_nodes();

    let _flags = Undo("outside", "rm /shared/flags".into());
    sh("outside", "echo --drain-time=3s >/shared/flags");
    docker(&["restart", container("agent"), container("agent2")]);
    let held = Held::to(FIRST);
    lab.kubectl(&format!("cordon {entry}"));
    moved_from(&[&entry]);
    becomes(String::new(), || lab.annotation("web", DRAINING));
    becomes(String::new(), passing_nodes);
    assert_eq!(held.lost(), 100);
    remove(&lab, "p3a");
    drop(_flags);
    docker(&["restart", container("agent"), container("agent2")]);
}
