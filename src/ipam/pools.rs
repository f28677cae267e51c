//! What the pools can give a Service, by whichever rules it chooses among them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::holders::{Holders, Unavailable};
use super::refusal::Refusal;
use super::user::User;
use crate::base::Name;
use crate::base::net::Family;
use crate::base::settings::Settings;
use crate::k8s::{FrontendKind, Pool, PoolApi, State};

pub type Named<'a> = (&'a Name, &'a Pool);

pub struct Pools<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    /// The pools that give out nothing, each with the reason.
    pub invalid: BTreeMap<&'a Name, String>,
    pub holders: Holders<'a>,
    /// Addresses whose holder waits for another's, each with that one and with the holder.
    pub waiting: BTreeMap<IpAddr, (IpAddr, User<'a>)>,
}

impl<'a> Pools<'a> {
    pub fn new(state: &'a State, settings: &'a Settings, unavailable: Unavailable<'a>) -> Self {
        let invalid = state.pools.iter().filter_map(|it| Some((it.0, pool_error(it, state)?)));
        let holders = Holders::new(state, settings, unavailable);
        Self { state, settings, invalid: invalid.collect(), holders, waiting: BTreeMap::new() }
    }

    pub fn of(&self, api: PoolApi) -> impl Iterator<Item = Named<'a>> + use<'a> {
        self.state.pools.iter().filter(move |(_, pool)| pool.api == api)
    }

    /// Whether the pool gives this Service a new address at all.
    pub fn admit(&self, user: User, (name, pool): Named) -> Result<(), Refusal> {
        let namespace = &user.name.namespace;
        let why = match (self.invalid.get(name), &pool.reserved_for) {
            (Some(error), _) => error,
            _ if pool.deleting => "it is being deleted",
            (_, Some(it)) if !it.admits_namespace(namespace, self.state.labels_of(namespace)) => {
                "it is kept for other namespaces"
            }
            (_, Some(it)) if !it.service_selectors.match_any(&user.annotations.labels) => {
                "it is kept for other Services"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Closed(name.clone(), why.into()))
    }

    /// The address that a Service has in a family. One that another controller has put into its status
    /// counts only if the agent could have granted it, as when it takes over from Antrea or MetalLB.
    pub fn held(&mut self, user: User<'a>, family: Family) -> Option<IpAddr> {
        let address = user.held(family)?;
        if let Some(grant) = &user.annotations.grant {
            let is_listed = !grant.addresses.is_empty();
            return (is_listed || !self.holders.reserved.contains(&address)).then_some(address);
        }
        let replaces_grant = !user.lost().is_empty() && !user.lost().contains(&address);
        if replaces_grant || self.holders.reserved.contains(&address) {
            return None;
        }
        // Antrea lets Services share on fewer conditions, and their grants are not all recorded at once.
        let is_antreas_sharer =
            user.api == Some(PoolApi::Antrea) && user.requested().any(|asked| asked == address);
        if self.holders.is_granted(address) && !is_antreas_sharer {
            let (_, pool) = self.state.pool_of(address)?;
            self.holders.sharers(address, user).map_or(Ok(()), |it| it.admit(user, pool)).ok()?;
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
        } else if self.holders.reserved.contains(&address) {
            return Err(Refusal::OfGateway(address));
        } else if self.holders.answered.contains(&address) {
            return Err(Refusal::Answered(address));
        } else if !pool.contains(address) {
            return Err(Refusal::Outside(address, name.clone()));
        } else if let Some((kind, holder)) = self.other_use(user, address) {
            return Err(Refusal::InUse { address, kind, holder: holder.clone() });
        }
        self.holders.sharers(address, user).map_or(Ok(()), |sharers| sharers.admit(user, pool))
    }

    /// Notes that a Service keeps `held` only because of a refusal, which a swap may end.
    pub fn keep_despite(&mut self, user: User<'a>, held: IpAddr, refusal: &Refusal) {
        if let Refusal::Taken { address, .. } = *refusal
            && Family::of(address) == Family::of(held)
        {
            self.waiting.insert(held, (address, user));
        }
    }

    /// A Service whose traffic `user` would take if it got this address.
    fn other_use(&self, user: User, address: IpAddr) -> Option<(FrontendKind, &'a Name)> {
        if let Some(holder) = self.state.with_cluster_ip(address).first() {
            return Some((FrontendKind::ClusterIp, holder));
        } else if !self.settings.allows_external_ip(address) {
            return None;
        }
        let frontends = user.service.frontends_at(FrontendKind::IngressIp, address, None);
        let claims = frontends.flat_map(|it| self.state.claims.best(it.claimed_port()));
        let mut external =
            claims.map(|(_, claim)| claim).filter(|it| it.kind == FrontendKind::ExternalIp);
        external.find(|claim| claim.service != *user.name).map(|claim| (claim.kind, &claim.service))
    }
}

fn pool_error((name, pool): Named, state: &State) -> Option<String> {
    let mut older =
        state.pools.iter().filter(|(its, it)| it.precedence(its) < pool.precedence(name));
    let overlap = |(other_name, other): Named| {
        let (ours, theirs) = pool.ranges.iter().find_map(|&it| Some((it, other.overlap(it)?)))?;
        Some(format!("its range {ours} overlaps {theirs} of the older pool {other_name}"))
    };
    pool.error.as_ref().map(ToString::to_string).or_else(|| older.find_map(overlap))
}
