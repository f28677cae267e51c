//! Compares the two proxies' answers. docs/services.md justifies each difference named here.

use itertools::Itertools;

use super::Answers;
use super::cell::{Backend, Cell};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Verdict {
    Equal,
    /// Neither gets a large message through, because of OVN or Open vSwitch.
    EquallyLost,
    /// A host refuses with an ICMP error, which Linux's SCTP ignores.
    SctpRefusalIgnored,
    RefusedWhereOvnkubeIsSilent,
    RefusedWhereOvnkubeIgnoresLocal,
    AnsweredWhereOvnkubeIsSilent,
    AnsweredWhereOvnkubeResets,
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
        ("timeout", _) if cell.kind == "sctp" && cell.is_refused_by_host() => {
            Verdict::SctpRefusalIgnored
        }
        _ if !cell.is_right(ours) => Verdict::Wrong,
        _ if ours == theirs => Verdict::Equal,
        ("refused", "timeout") => Verdict::RefusedWhereOvnkubeIsSilent,
        ("refused", _) if cell.is_local() => Verdict::RefusedWhereOvnkubeIgnoresLocal,
        _ if cell.must_keep_source() && source != Some(&cell.client_address()) => Verdict::Wrong,
        (_, "timeout") => Verdict::AnsweredWhereOvnkubeIsSilent,
        _ if theirs.contains("Connection reset") => Verdict::AnsweredWhereOvnkubeResets,
        _ if cell.must_keep_source() && is_on_host => Verdict::HostSeesTheClient,
        _ if cell.is_on_a_tenants_second_interface() && cell.kind == "sctp" => {
            Verdict::MasqueradedOnSecondInterface
        }
        _ => Verdict::Wrong,
    }
}

pub fn judge(ours: &Answers, theirs: &Answers) {
    let verdicts = ours.iter().into_group_map_by(|(cell, ours)| verdict(cell, ours, &theirs[cell]));
    let counts = verdicts.iter().map(|(verdict, cells)| (verdict, cells.len())).sorted();
    println!("{} cells: {:?}", ours.len(), counts.format(", "));
    let describe = |&(cell, ours): &(&Cell, &String)| {
        format!("{} {}: {ours}, where ovnkube gave {}", cell.path(), cell.kind, theirs[cell])
    };
    let wrong = verdicts.get(&Verdict::Wrong).into_iter().flatten().map(describe).join("\n");
    assert!(wrong.is_empty(), "{wrong}");
}
