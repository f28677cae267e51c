//! Dead and cut-off nodes, as other nodes notice them.

use itertools::Itertools;

use crate::adoption::laptop;
use crate::doctor::{grant_rights, node_pod};
use crate::egress::{elect_n1, leaks, leaves_as, watch_for_leaks};
use crate::lab::*;
use crate::pools::{FIRST, on_link, reaches};
use crate::support::*;

/// A pod, a node and an outside client, each with where it finds the Service from [`spread`].
pub const CLIENTS: [(&str, &str); 3] =
    [("p1b", "10.96.0.10:80"), ("n1", "10.96.0.10:80"), ("via1", "192.0.2.11:30080")];

/// `web` with a pod on n2 and one on n3.
pub fn spread() -> Vec<serde_json::Value> {
    all![web().node_port(30080), pods(&["p2a", "p3a"])]
}

/// Waits until each client is answered by exactly these pods.
pub fn served_by(pods: &str) {
    for (client, target) in CLIENTS {
        becomes((client, pods.to_owned()), || {
            let answers = sh(client, &format!("yes tcp {target} | head -30 | peer batch 0.2 1"));
            (
                client,
                answers
                    .lines()
                    .filter_map(|answer| answer.split(' ').next())
                    .sorted()
                    .dedup()
                    .join(" "),
            )
        });
    }
}

/// Gives `web` an address and egress on n1, with n2 as the standby. Its pod is on `pod`'s node.
pub fn host_on_n1(lab: &Lab, pod: &str) {
    watch_for_leaks();
    let web = |nodes| web().in_pool("lan").egress(nodes);
    lab.apply(all![on_link(), pods(&[pod])]);
    elect_n1(lab, web);
    works_through("n1", pod);
}

fn works_through(node: &str, pod: &str) {
    becomes(node.to_owned(), || sh("outside", "peer arp lan 192.0.2.100"));
    leaves_as(pod, FIRST);
    FAMILIES.into_iter().for_each(|family| reaches("tcp", &family.at(FIRST, 80), pod));
}

/// Runs `act` while the outside asks ten times a second who has the address.
fn with_one_announcer(pod: &str, act: impl FnOnce()) {
    let stream = Background::start(pod, "peer stream 192.0.2.1:8080 [2001:db8::1]:8080");
    let mut asking = Background::start("outside", "peer arp lan 192.0.2.100");
    assert_eq!(asking.line(), "n1");
    act();
    let rounds = asking.finish();
    let runs = rounds.iter().map(|round| round.contains(' ')).dedup_with_count();
    let longest = runs.filter(|(_, is_double)| *is_double).map(|(count, _)| count).max();
    println!(
        "two announcers in at most {} rounds in a row, of {}",
        longest.unwrap_or(0),
        rounds.len()
    );
    assert!(longest < Some(10), "{rounds:?}");
    stream.finish();
    assert!(!leaks());
}

/// Lets the outside ask for this many tenths of a second.
pub fn for_rounds(rounds: usize) {
    let mut asking = Background::start("outside", "peer arp lan 192.0.2.100");
    (0..rounds).for_each(|_| drop(asking.line()));
    asking.finish();
}

/// The nodes' switch passes nothing between n1 and the other nodes, or with `only` just not that.
fn split_off_n1(only: &str) {
    let chain = |n, from| {
        let rule = format!("ether saddr {from} {only} drop");
        format!(
            "add chain netdev cut n{n} {{ type filter hook egress device wire1{n} priority 0; {rule}; }}"
        )
    };
    let (first, others) = ("02:00:00:00:00:11", "{ 02:00:00:00:00:12, 02:00:00:00:00:13 }");
    let chains = [chain(1, others), chain(2, first), chain(3, first)];
    sh("outside", &format!("nft 'add table netdev cut; {}'", chains.join("; ")));
}

#[test]
fn a_dead_nodes_endpoints_get_no_new_connection_until_it_is_back() {
    let lab = Lab::new();
    lab.apply(spread());
    served_by("p2a p3a");
    lab.cut_off("n3");
    served_by("p2a");
    until("the Event", || lab.kubectl("events --for node/n3").contains("NodeEjected"));

    lab.kubectl("annotate service web ovn-nb-agent/eject-dead-nodes=false");
    served_by("p2a timeout");
    lab.kubectl("annotate service web ovn-nb-agent/eject-dead-nodes-");
    served_by("p2a");
    lab.reconnect("n3");
    served_by("p2a p3a");
}

/// These do not depend on the gateway mode, and need an NB on each node.
mod interconnect {
    use super::*;

    #[test]
    fn explain_names_the_ejected_node() {
        let lab = Lab::new();
        grant_rights();
        lab.apply(all![spread(), (1..=3).map(|n| node_pod(n).0).collect_vec()]);
        served_by("p2a p3a");
        lab.cut_off("n3");
        served_by("p2a");
        let said = laptop("ovn-nb-agent explain default/web --verbose || true");
        for words in
            ["Node n3 is ejected by n1, n2, since 20", "10.244.3.3:8080 (its node is ejected)"]
        {
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn a_standby_takes_over_with_no_leader_and_no_api_server() {
        let lab = Lab::new();
        host_on_n1(&lab, "p3a");
        with_one_announcer("p3a", || {
            let paused = Paused::all(&["apiserver", "agent", "agent2"]);
            lab.cut_off("n1");
            works_through("n2", "p3a");
            lab.reconnect("n1");
            works_through("n1", "p3a");
            lab.cut_off("n1");
            works_through("n2", "p3a");
            drop(paused);
            becomes("n2".to_owned(), || lab.annotation("web", ANNOUNCER));
            lab.reconnect("n1");
            for_rounds(30);
            works_through("n2", "p3a");
        });
    }

    #[test]
    fn a_pause_of_the_announcers_agent_and_lost_frames_move_nothing() {
        let lab = Lab::new();
        host_on_n1(&lab, "p3a");
        let moves = || ["agent", "agent2"].map(|agent| metric(agent, "failovers_total"));
        let before = moves();
        let mut held = Background::start("outside", "peer hold 192.0.2.100:80");
        assert_eq!(held.line(), "open");
        for _ in 0..2 {
            with_node_agent_paused("n1", || for_rounds(15));
            for_rounds(20);
        }
        let loss =
            "{ type filter hook egress device wire11 priority 0; numgen random mod 5 0 drop; }";
        sh("outside", &format!("nft 'add table netdev cut; add chain netdev cut n1 {loss}'"));
        for_rounds(setting("ROUNDS_OF_LOSS", 100));
        lab.join_nodes();
        assert_eq!((moves(), lab.annotation("web", ANNOUNCER)), (before, "n1".into()));
        assert!(held.finish()[0].starts_with("p3a"));
    }

    #[test]
    fn an_address_is_answered_while_its_announcers_agent_crashes_with_no_api_server() {
        let lab = Lab::new();
        host_on_n1(&lab, "p3a");
        let _paused = Paused::all(&["apiserver"]);
        let mut asking = Background::start("outside", "peer arp lan 192.0.2.100 2001:db8::100");
        assert_eq!(asking.line(), "n1,n1");
        sh("n1", "kill -KILL $(cat /run/node_agent.pid)");
        for_rounds(40);
        sh("outside", "ip neigh flush dev lan");
        FAMILIES.into_iter().for_each(|family| reaches("tcp", &family.at(FIRST, 80), "p3a"));
        sh("n1", ": >/var/log/node_agent.log; /sandbox/start.sh start node_agent");
        until("the agent", || sh("n1", "cat /var/log/node_agent.log").contains("may announce"));
        for_rounds(10);
        let rounds = asking.finish();
        let dark = rounds.iter().filter(|round| *round != "n1,n1").count();
        println!("{dark} of {} rounds went unanswered", rounds.len());
        assert!(
            dark < 30 && rounds.concat().chars().all(|letter| "n1,".contains(letter)),
            "{rounds:?}"
        );
    }

    #[test]
    fn an_agent_that_restarts_does_not_put_a_dead_nodes_endpoints_back() {
        let lab = Lab::new();
        lab.apply(spread());
        served_by("p2a p3a");
        lab.cut_off("n3");
        served_by("p2a");
        control("n1", "stop node_agent; /sandbox/start.sh start node_agent");
        until("the agent", || try_in("n1", "curl -sf 127.0.0.1:9480/readyz").code == Some(0));
        assert_eq!([metric("n1", "ejected_nodes"), metric("n1", "operations_total")], [1, 0]);
    }

    #[test]
    fn a_node_that_loses_only_the_api_server_learns_that_it_was_replaced() {
        let lab = Lab::new();
        host_on_n1(&lab, "p3a");
        with_one_announcer("p3a", || {
            lab.drop_packets("n1", "ip saddr 198.18.0.5", "ip daddr 198.18.0.5");
            lab.set_ready("n1", false);
            works_through("n2", "p3a");
            for_rounds(20);
        });
        assert_eq!(on_nodes("grep -c 'is ejected' /var/log/node_agent.log || true"), ["0"; 3]);
    }

    /// With the API server the leader settles it, and without it the old announcer hears the new.
    #[test]
    #[ignore = "takes a minute"]
    fn a_node_that_loses_only_its_peers_gives_way() {
        for (only, paused) in [("", &[][..]), ("ether type ip", &["apiserver"])] {
            let lab = Lab::new();
            host_on_n1(&lab, "p3a");
            with_one_announcer("p3a", || {
                let _paused = Paused::all(paused);
                split_off_n1(only);
                works_through("n2", "p3a");
                for_rounds(20);
                lab.join_nodes();
                for_rounds(30);
            });
        }
    }

    #[test]
    #[ignore = "takes a minute"]
    fn two_nodes_that_split_have_one_announcer() {
        type Split<'a> = &'a dyn Fn(&Lab);
        // In the last two splits, the gateway relays each node's messages to the other, so each knows that the
        // other lives. In the last, the leader reaches both. The only pod is on n2.
        let splits: [(Split, _); 3] = [
            (&|lab| lab.cut_off("n1"), &["apiserver"][..]),
            (&|_| split_off_n1("ether type ip"), &["apiserver"]),
            (&|_| split_off_n1(""), &[]),
        ];
        for (split, paused) in splits {
            let lab = Lab::new();
            host_on_n1(&lab, "p2a");
            lab.cut_off("n3");
            lab.set_ready("n3", false);
            until("n3 to be ejected", || {
                ["n1", "n2"].map(|node| metric(node, "ejected_nodes")) == [1, 1]
            });
            with_one_announcer("p2a", || {
                let _paused = Paused::all(paused);
                split(&lab);
                becomes(2, || metric("n2", "ejected_nodes"));
                for_rounds(30);
                works_through("n2", "p2a");
            });
        }
    }

    #[test]
    #[ignore = "takes a minute"]
    fn a_node_that_flaps_does_not_get_its_address_back() {
        let lab = Lab::new();
        host_on_n1(&lab, "p3a");
        with_one_announcer("p3a", || {
            let _paused = Paused::all(&["apiserver"]);
            for rounds in [20, 10, 30, 15] {
                lab.cut_off("n1");
                for_rounds(rounds);
                lab.reconnect("n1");
                for_rounds(25);
            }
            works_through("n2", "p3a");
            assert_eq!(metric("n2", "ejections_total"), 1);
        });
    }
}
