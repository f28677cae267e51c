//! An egress service that steers only some destinations.

use super::*;
use crate::egress::leaves_as;

const PAGE: &str = include_str!("../../../docs/egress.md");

#[test]
fn only_the_listed_destinations_see_the_ingress_ip() {
    let lab = lab();
    lab.apply(all![web().ingress(INGRESS).egress(&["n1"]), pods(&["p1a", "p2a"])]);
    leaves_as("p2a", INGRESS);
    run_example(PAGE, "egress-only");
    for (pod, node) in [("p1a", "n1"), ("p2a", "n2")] {
        leaves_as(pod, &addresses(node));
        for family in FAMILIES {
            expect(pod, &family.at(&addresses("far"), 8080), &from(family.pick(INGRESS), &["far"]));
        }
    }
}
