//! Takes from a frozen Service's rows what it no longer asks for, since that may be another's by now.

use super::acls;
use crate::nbdb::models::LoadBalancer;
use crate::nbdb::{Cache, Changes, ColumnRef, Members, Model, Operation, Text, Vip, diff};
use crate::services::StillAsked;
use crate::topology::stored::service_owner;
use crate::util::Name;
use crate::util::net::Protocol;

pub fn release(name: &Name, asked: &StillAsked, cache: &Cache) -> Changes {
    let owner = service_owner(name);
    let mut changes = Changes::default();
    for (uuid, row) in cache.load_balancers.owned_by(&owner) {
        let protocol = Protocol::from_keyword(row.protocol.as_deref());
        let is_asked = |key: &str| match Vip::parse(key) {
            Some(Vip { address, port: None }) => asked.address(address),
            Some(Vip { address, port: Some(port) }) => {
                asked.frontend(Some(address), protocol, port)
            }
            // A key that is no address is a template, which stands for a NodePort on the nodes' addresses.
            None => {
                let port = key.rsplit(':').next().and_then(|port| port.parse::<u16>().ok());
                port.is_some_and(|port| asked.frontend(None, protocol, port))
            }
        };
        let (kept, gone): (Vec<_>, Vec<_>) =
            row.vips.iter().map(|(key, _)| Text::from(key)).partition(|vip| is_asked(vip));
        if kept.is_empty() {
            changes.push(Operation::Delete(LoadBalancer::TABLE, uuid));
        } else if !gone.is_empty() {
            changes.push(Operation::Remove(
                ColumnRef::of::<LoadBalancer>(uuid, "vips"),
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
