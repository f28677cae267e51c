//! Takes from a frozen Service's rows what it no longer asks for, since that may be another's by now.

use super::acls;
use super::work::service_owner;
use crate::base::Name;
use crate::base::net::Protocol;
use crate::nbdb::diff;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Changes, Members, Model, Operation, Slot, Text, Vip};
use crate::services::StillAsked;

pub fn release(name: &Name, asked: &StillAsked, cache: &Cache) -> Changes {
    let (owner, mut changes) = (service_owner(name), Changes::default());
    for (uuid, row) in cache.load_balancers.owned_by(&owner) {
        let protocol = Protocol::of_keyword(row.protocol.as_deref());
        let is_asked = |key: &str| match Vip::parse(key) {
            Some(Vip { address, port: None }) => asked.address(address),
            Some(Vip { address, port: Some(port) }) => {
                asked.frontend(Some(address), protocol, port)
            }
            None => key
                .rsplit(':')
                .next()
                .and_then(|port| port.parse().ok())
                .is_some_and(|it| asked.frontend(None, protocol, it)),
        };
        let (kept, gone): (Vec<_>, Vec<_>) =
            row.vips.iter().map(|(key, _)| Text::from(key)).partition(|it| is_asked(it));
        if kept.is_empty() {
            changes.push(Operation::Delete(LoadBalancer::TABLE, uuid));
        } else if !gone.is_empty() {
            changes.push(Operation::Remove(
                Slot::of::<LoadBalancer>(uuid, "vips"),
                Members::Texts(gone.into_iter().collect()),
            ));
        }
    }
    for (uuid, acl) in cache.acls.owned_by(&owner) {
        if acls::address_of(acl).is_some_and(|address| !asked.address(address)) {
            diff::detach_others(cache, uuid, "acls", &[], &mut changes);
        }
    }
    changes
}
