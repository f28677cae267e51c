//! Compares the two proxies' answers. docs/services.md justifies each difference named here.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Answers;
use super::cell::{Backend, Cell, Network, is_on_demand};
use crate::lab::form_has;
use crate::support::setting;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Verdict {
    Equal,
    /// Neither gets a large message through, because of OVN or Open vSwitch. The cell must be listed.
    EquallyLost,

    RefusedWhereOvnkubeIsSilent,
    RefusedWhereOvnkubeIgnoresLocal,
    AnsweredWhereOvnkubeIsSilent,
    AnsweredWhereOvnkubeResets,
    AnsweredWhereOvnkubeSaysTooLong,
    HostSeesTheClient,
    /// A user-defined network's VRF has no route back through the second interface.
    MasqueradedOnSecondInterface,
    Wrong,
}

fn verdict(cell: &Cell, ours: &str, theirs: &str) -> Verdict {
    let is_on_host = matches!(cell.service.backend, Backend::Host | Backend::HostSecond);
    let source = ours.split(' ').nth(1);
    match (ours, theirs) {
        ("timeout", "timeout") if cell.is_large() => Verdict::EquallyLost,
        _ if !cell.is_right(ours) => Verdict::Wrong,
        _ if ours != "refused"
            && cell.must_keep_source()
            && source != Some(&cell.client_address()) =>
        {
            Verdict::Wrong
        }
        _ if ours == theirs => Verdict::Equal,
        ("refused", "timeout") => Verdict::RefusedWhereOvnkubeIsSilent,
        ("refused", _) if cell.is_local() => Verdict::RefusedWhereOvnkubeIgnoresLocal,
        (_, "timeout") => Verdict::AnsweredWhereOvnkubeIsSilent,
        _ if theirs.contains("Connection reset") => Verdict::AnsweredWhereOvnkubeResets,
        _ if theirs.contains("Message too long") => Verdict::AnsweredWhereOvnkubeSaysTooLong,
        _ if cell.must_keep_source() && is_on_host => Verdict::HostSeesTheClient,
        _ if cell.is_on_a_tenants_second_interface() && cell.kind == "sctp" => {
            Verdict::MasqueradedOnSecondInterface
        }
        _ => Verdict::Wrong,
    }
}

/// The file that names each cell of this form that may be lost under both proxies.
fn list_of_lost_cells(network: Network) -> String {
    let datapath = if form_has("DATAPATH=kernel") { "kernel" } else { "userspace" };
    let gateway = if form_has("GATEWAY=local") { "local" } else { "shared" };
    // On demand the guests send no large datagrams to NodePorts, and both proxies then lose other cells.
    let mode = if datapath == "kernel" && is_on_demand() { "-on-demand" } else { "" };
    format!(
        "{}/tests/sandbox/matrix/lost/{datapath}-{gateway}{mode}-{}.txt",
        env!("CARGO_MANIFEST_DIR"),
        network.namespace()
    )
}

pub fn judge(network: Network, ours: &Answers, theirs: &Answers) {
    let verdicts = ours.iter().into_group_map_by(|(cell, ours)| verdict(cell, ours, &theirs[cell]));
    let counts = verdicts.iter().map(|(verdict, cells)| (verdict, cells.len())).sorted();
    println!("{} cells: {:?}", ours.len(), counts.format(", "));
    let cells = |verdict| verdicts.get(&verdict).into_iter().flatten();
    let name = |cell: &Cell| format!("{} {}", cell.path(), cell.kind);
    let lost: BTreeSet<_> = cells(Verdict::EquallyLost).map(|(cell, _)| name(cell)).collect();
    if setting("RECORD", false) {
        assert!(!setting("ONLY_SMALL", false), "RECORD needs the large cells");
        std::fs::write(
            list_of_lost_cells(network),
            lost.iter().map(|name| format!("{name}\n")).join(""),
        )
        .unwrap();
    }
    let listed = std::fs::read_to_string(list_of_lost_cells(network)).unwrap_or_default();
    let unlisted = lost.iter().filter(|&name| !listed.lines().contains(&name.as_str()));
    let unlisted = unlisted
        .map(|name| format!("{name}: lost under both, and not in {}", list_of_lost_cells(network)));
    let wrong = cells(Verdict::Wrong)
        .map(|(cell, ours)| format!("{}: {ours}, where ovnkube gave {}", name(cell), theirs[cell]));
    let failures = wrong.chain(unlisted).join("\n");
    assert!(failures.is_empty(), "{failures}");
}
