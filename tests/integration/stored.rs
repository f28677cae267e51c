//! What a release stores must open in every later one. A change to this snapshot needs a migration,
//! or a reason why the old rows are still recognised.

use crate::egress::served;
use crate::support::*;

#[test]
fn the_rows_keep_their_form() {
    let (nb, (web, pods)) = (Nb::with_nodes(1), served("web", 11, &[1]));
    let web = web.node_port(30080).local().annotate(EGRESS_HOST, "n1");
    let web = web.set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    nb.cli("apply --egress", &all![nodes(1), web, pods, slice("web", &["10.244.1.11 n1"])]).ok();
    insta::assert_snapshot!(nb.rows().ours().join("\n"));
}
