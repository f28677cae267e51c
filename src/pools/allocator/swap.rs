//! Services that each wait for the next one's address.

use std::collections::BTreeMap;
use std::net::IpAddr;

/// Takes each address that its only holder would leave, with the one that it waits for. Returns
/// the addresses that form rings.
pub fn rings(mut waiting: BTreeMap<IpAddr, IpAddr>) -> Vec<Vec<IpAddr>> {
    let mut rings = Vec::new();
    while let Some((&start, _)) = waiting.first_key_value() {
        let mut path = Vec::new();
        let mut current = start;
        while let Some(next) = waiting.remove(&current) {
            path.push(current);
            current = next;
        }
        // The path has a ring if it ends at an address that it has passed before.
        if let Some(ring_start) = path.iter().position(|&address| address == current) {
            rings.push(path.split_off(ring_start));
        }
    }
    rings
}
