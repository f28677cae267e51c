//! Services that each wait for the next one's address.

use std::collections::BTreeMap;
use std::net::IpAddr;

/// Takes each address that its only holder would leave, with the one that it waits for. Returns
/// the addresses that form rings.
pub fn rings(mut waiting: BTreeMap<IpAddr, IpAddr>) -> Vec<Vec<IpAddr>> {
    let mut rings = Vec::new();
    while let Some((&start, _)) = waiting.first_key_value() {
        let (mut path, mut at) = (Vec::new(), start);
        while let Some(next) = waiting.remove(&at) {
            path.push(std::mem::replace(&mut at, next));
        }
        let ring = path.iter().position(|&address| address == at);
        rings.extend(ring.map(|first| path.split_off(first)));
    }
    rings
}
