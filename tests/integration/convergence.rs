//! Any sequence of events ends in the same NB as a fresh sync of the final state.

use crate::churn::{Churn, NODES};
use crate::support::*;

#[test]
fn any_sequence_of_events_ends_as_a_fresh_sync_does() {
    let (mut churn, mut world) = (Churn::new(seed(1)), World::new(NODES));
    let (mut agent, mut reroutes) = (world.agent(&["--egress", "--lease-duration", "1s"]), 0);
    for _ in 0..setting("ROUNDS", 30) {
        for _ in 0..churn.random.usize(1..25) {
            match churn.random.u8(..50) {
                0 => agent.process.restart(),
                1 => world.nb.database.restart(),
                2..8 => churn.change_database(&world.nb),
                _ => churn.try_to_change_cluster(&world.kube, false).unwrap(),
            }
        }
        // Elections may still be going on, so each comparison has a fresh sync of its own.
        becomes(None, || {
            let (fresh, ours) =
                (world.fresh_sync(churn.in_nb.clone(), &["--egress"]), world.nb.rows().ours());
            (fresh != ours).then_some((fresh, ours))
        });
        reroutes += crate::egress::reroutes(&world.nb.rows()).len();
    }
    assert!(reroutes > 0 && world.nb.rows().table("Load_Balancer").len() > 3);
}
