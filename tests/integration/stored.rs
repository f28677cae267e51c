//! What a release stores must open in every later one. A change to this snapshot needs a migration,
//! or a reason why the old rows are still recognised.

use crate::egress::served;
use crate::support::*;

#[test]
fn the_rows_keep_their_form() {
    let (nb, (web, pods)) = (Nb::with_nodes(1), served("web", 11, &[1]));
    let web = web.assigned("198.51.100.11").node_port(30080).local().annotate(EGRESS_HOST, "n1");
    let web = web.set("spec.loadBalancerSourceRanges", vec!["192.0.2.0/24"]);
    let objects = all![nodes(1), web, pods, slice("web", &["10.244.1.11 n1"])];
    nb.cli("apply --egress --selection-method dp-hash", &objects).ok();
    let before = nb.rows();
    insta::assert_snapshot!(before.ours().join("\n"));

    // The default method is written into the rows where they stand.
    nb.cli("apply --egress", &objects).ok();
    let after = nb.rows();
    let uuids = |rows: &Rows| rows.of("web").iter().map(|row| row.uuid.clone()).collect::<Vec<_>>();
    assert_eq!(uuids(&after), uuids(&before));
    let fields = " selection_fields=ip_dst";
    assert_eq!(after.ours().join("\n").matches(fields).count(), 4);
    assert_eq!(after.ours().join("\n").replace(fields, ""), before.ours().join("\n"));
}
