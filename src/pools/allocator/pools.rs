//! What the pools can give a Service, by whichever rules it chooses among them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::holders::{Holders, Unavailable};
use super::refusal::Refusal;
use super::user::User;
use crate::cluster::{FrontendKind, State};
use crate::pools::api::{Pool, PoolApi};
use crate::settings::Settings;
use crate::util::Name;
use crate::util::net::Family;

pub type Named<'a> = (&'a Name, &'a Pool);

pub struct Pools<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    /// The [`invalid_pools`].
    pub invalid: BTreeMap<&'a Name, String>,
    pub holders: Holders<'a>,
    /// The addresses whose holder would leave them for an address that another Service holds.
    pub waiting: BTreeMap<IpAddr, Wait<'a>>,
}

/// A Service's wait for an address that another Service holds.
pub struct Wait<'a> {
    pub holder: User<'a>,
    pub awaited: IpAddr,
}

/// The pools that give out nothing, each with the reason.
pub fn invalid_pools(state: &State) -> BTreeMap<&Name, String> {
    let pools = state.pools.iter();
    pools.filter_map(|(name, pool)| Some((name, pool_error(name, pool, state)?))).collect()
}

impl<'a> Pools<'a> {
    pub fn new(state: &'a State, settings: &'a Settings, unavailable: Unavailable<'a>) -> Self {
        let invalid = invalid_pools(state);
        let holders = Holders::new(state, settings, unavailable);
        Self { state, settings, invalid, holders, waiting: BTreeMap::new() }
    }

    pub fn with_api(&self, api: PoolApi) -> impl Iterator<Item = Named<'a>> + use<'a> {
        self.state.pools.iter().filter(move |(_, pool)| pool.api == api)
    }

    /// Whether the pool gives this Service a new address at all.
    pub fn admit(&self, user: User, (name, pool): Named) -> Result<(), Refusal> {
        let closed = |why: &str| Err(Refusal::Closed(name.clone(), why.into()));
        if let Some(error) = self.invalid.get(name) {
            return closed(error);
        }
        if pool.deleting {
            return closed("it is being deleted");
        }
        let Some(allocation) = &pool.reserved_for else { return Ok(()) };
        let namespace = &user.name.namespace;
        if !allocation.admits_namespace(namespace, self.state.labels_of(namespace)) {
            return closed("it is kept for other namespaces");
        }
        if !allocation.service_selectors.match_any(&user.annotations.labels) {
            return closed("it is kept for other Services");
        }
        Ok(())
    }

    /// The address that a Service has in a family. One that another controller has put into its status
    /// counts only if the agent could have granted it, as when it takes over from Antrea or MetalLB.
    pub fn held(&mut self, user: User<'a>, family: Family) -> Option<IpAddr> {
        let address = user.held(family)?;
        if let Some(grant) = &user.annotations.grant {
            let is_listed = !grant.addresses.is_empty();
            if !is_listed && self.holders.reserved.contains(&address) {
                return None;
            }
            return Some(address);
        }
        let replaces_grant = !user.lost().is_empty() && !user.lost().contains(&address);
        if replaces_grant || self.holders.reserved.contains(&address) {
            return None;
        }
        // Antrea lets Services share on fewer conditions, and their grants are not all recorded at once.
        let is_antreas_sharer =
            user.api == Some(PoolApi::Antrea) && user.requested().any(|asked| asked == address);
        if self.holders.is_granted(address) && !is_antreas_sharer {
            let (_, pool) = self.state.pools.containing(address)?;
            self.holders.admit(address, user, pool).ok()?;
        }
        Some(address)
    }

    /// The address that the Service has lost, or else the first of the pool that it may take or share.
    pub fn first(
        &mut self,
        user: User<'a>,
        (name, pool): Named<'a>,
        family: Family,
    ) -> Result<IpAddr, Refusal> {
        if pool.ranges_of(family).is_empty() {
            return Err(Refusal::NoRange(name.clone(), family));
        }
        if let Some(&lost) = user.lost().iter().find(|&&address| family.has(address))
            && self.allow(user, (name, pool), lost).is_ok()
        {
            return Ok(lost);
        }
        let first = self.holders.first_for(user, name, pool, family);
        first.ok_or_else(|| Refusal::Full(name.clone(), family))
    }

    /// Whether the Service may have this particular address of the pool.
    pub fn allow(
        &mut self,
        user: User<'a>,
        (name, pool): Named,
        address: IpAddr,
    ) -> Result<(), Refusal> {
        if let Some(node) = self.state.node_at(address) {
            return Err(Refusal::OfNode(address, node.into()));
        }
        if self.holders.reserved.contains(&address) {
            return Err(Refusal::OfGateway(address));
        }
        if self.holders.answered.contains(&address) {
            return Err(Refusal::Answered(address));
        }
        if !pool.contains(address) {
            return Err(Refusal::Outside(address, name.clone()));
        }
        if let Some((kind, holder)) = self.other_use(user, address) {
            return Err(Refusal::InUse { address, kind, holder: holder.clone() });
        }
        self.holders.admit(address, user, pool)
    }

    /// Notes that a Service keeps `held` only because of a refusal, which a swap may end.
    pub fn keep_despite(&mut self, user: User<'a>, held: IpAddr, refusal: &Refusal) {
        if let Refusal::Taken { address, .. } = *refusal
            && Family::of(address) == Family::of(held)
        {
            self.waiting.insert(held, Wait { holder: user, awaited: address });
        }
    }

    /// A Service whose traffic `user` would take if it got this address.
    fn other_use(&self, user: User, address: IpAddr) -> Option<(FrontendKind, &'a Name)> {
        if let Some(holder) = self.state.with_cluster_ip(address).first() {
            return Some((FrontendKind::ClusterIp, holder));
        }
        if !self.settings.allows_external_ip(address) {
            return None;
        }
        let frontends = user.service.frontends_at(FrontendKind::IngressIp, address, None);
        let claims = frontends.flat_map(|frontend| self.state.claims.best(frontend.claimed_port()));
        for (_, claim) in claims {
            if claim.kind.is_chosen_by_tenant() && claim.service != *user.name {
                return Some((claim.kind, &claim.service));
            }
        }
        None
    }
}

/// Says why a pool gives out nothing: it has a mistake, or it overlaps a pool that takes precedence.
fn pool_error(name: &Name, pool: &Pool, state: &State) -> Option<String> {
    if let Some(error) = &pool.error {
        return Some(error.to_string());
    }
    for &ours in &pool.ranges {
        let mut others = state.pools.overlapping(ours);
        let older =
            others.find(|(other_name, other)| other.precedence(other_name) < pool.precedence(name));
        if let Some((other_name, other)) = older
            && let Some(theirs) = other.overlap(ours)
        {
            return Some(format!(
                "its range {ours} overlaps {theirs} of the older pool {other_name}"
            ));
        }
    }
    None
}
