//! Any sequence of events ends in the same NB as a fresh sync of the final state.

use crate::churn::{Churn, NODES};
use crate::support::*;

#[test]
fn any_sequence_of_events_ends_as_a_fresh_sync_does() {
    let (mut churn, mut world) = (Churn::new(seed(1)), World::new(NODES));
    let mut agent = world.agent(&[]);
    for _ in 0..setting("ROUNDS", 30) {
        for _ in 0..churn.random.usize(1..25) {
            match churn.random.u8(..50) {
                0 => agent.process.restart(),
                1 => world.nb.database.restart(),
                2..8 => churn.change_database(&world.nb),
                _ => churn.change_cluster(&world.kube),
            }
        }
        becomes(world.fresh_sync(churn.in_nb.clone(), &[]), || world.nb.rows().ours());
    }
    assert!(world.nb.rows().table("Load_Balancer").len() > 3);
}
