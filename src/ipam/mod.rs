//! Gives LoadBalancer Services addresses from pools. Service status is the only store.

mod ledger;
mod refusal;
mod sharing;

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;

use self::ledger::Ledger;
pub use self::refusal::Refusal;
use crate::cluster::{Ingress, Name, Pool, PoolMarks, Service, ServiceType, State};
use crate::net::Family;
use crate::settings::Settings;

/// What should become of every Service that uses, or has used, a pool.
#[derive(Debug, Default)]
pub struct Allocation<'a> {
    pub verdicts: Vec<Verdict<'a>>,
    /// Each pool's total and used addresses.
    pub usage: BTreeMap<&'a Name, (i64, i64)>,
    /// The pools that give out nothing, each with the reason.
    pub flaws: BTreeMap<&'a Name, String>,
}

#[derive(Debug)]
pub struct Verdict<'a> {
    pub name: &'a Name,
    pub service: &'a Service,
    /// Its ingress entries, or nothing if its status is not the agent's to write.
    pub ingress: Option<Vec<Ingress>>,
    pub refusals: Vec<Refusal>,
}

/// The pool that an address is from. Of overlapping pools, the older counts.
pub fn pool_of(address: IpAddr, state: &State) -> Option<(&Name, &Pool)> {
    state
        .pools
        .iter()
        .filter(|(_, pool)| pool.contains(address))
        .min_by_key(|(name, pool)| (pool.created, *name))
}

/// Serves the Services from oldest to youngest. `unseen` has the addresses that were written to a
/// status which the state does not show yet; nobody else gets those.
pub fn allocate<'a>(
    state: &'a State,
    unseen: &[(&'a Name, IpAddr)],
    settings: &Settings,
) -> Allocation<'a> {
    let flaws = state
        .pools
        .iter()
        .filter_map(|(name, pool)| Some((name, flaw(name, pool, state)?)))
        .collect();
    let mut allocator = Allocator { state, settings, flaws, ledger: Ledger::new(state, unseen) };
    let users = state.pool_users().sorted_by_key(|(name, service)| (service.created, *name));
    let verdicts = users
        .filter_map(|(name, service)| {
            allocator.serve(Applicant { name, service, marks: service.pool.as_ref()? })
        })
        .collect();
    let usage = |pool: &Pool| {
        (
            pool.ranges.iter().fold(0, |sum, range| range.size().saturating_add(sum)),
            allocator.ledger.used(pool),
        )
    };
    Allocation {
        verdicts,
        usage: state.pools.iter().map(|(name, pool)| (name, usage(pool))).collect(),
        flaws: allocator.flaws,
    }
}

fn flaw(name: &Name, pool: &Pool, state: &State) -> Option<String> {
    let older = state
        .pools
        .iter()
        .filter(|(other_name, other)| (other.created, *other_name) < (pool.created, name));
    let mut theirs = older
        .flat_map(|(other_name, other)| other.ranges.iter().map(move |range| (other_name, *range)));
    let overlap = theirs.find_map(|(other, theirs)| {
        let ours = pool.ranges.iter().find(|ours| ours.overlaps(theirs))?;
        Some(format!("its range {ours} overlaps {theirs} of the older pool {other}"))
    });
    pool.flaw.as_ref().map(ToString::to_string).or(overlap)
}

#[derive(Clone, Copy)]
struct Applicant<'a> {
    name: &'a Name,
    service: &'a Service,
    marks: &'a PoolMarks,
}

impl Applicant<'_> {
    fn requested(self) -> impl Iterator<Item = IpAddr> {
        self.marks.addresses.iter().flatten().copied()
    }
}

struct Allocator<'a, 's> {
    state: &'a State,
    settings: &'s Settings,
    flaws: BTreeMap<&'a Name, String>,
    ledger: Ledger<'a>,
}

impl<'a> Allocator<'a, '_> {
    fn serve(&mut self, applicant: Applicant<'a>) -> Option<Verdict<'a>> {
        let Applicant { name, service, marks } = applicant;
        let mut verdict =
            Verdict { name, service, ingress: marks.assigned.then(Vec::new), refusals: Vec::new() };
        let asks = match (&marks.class, &marks.pool) {
            _ if service.kind != ServiceType::LoadBalancer => false,
            (Some(class), _) if class == crate::NAME => true,
            (Some(class), pool) => {
                verdict.refusals.extend(pool.as_ref().map(|_| Refusal::OtherClass(class.clone())));
                false
            }
            (None, pool) => pool.is_some() || self.settings.claim_classless,
        };
        if !asks {
            return (marks.assigned || !verdict.refusals.is_empty()).then_some(verdict);
        }

        let mut addresses = Vec::new();
        for family in service.cluster_ips.iter().map(|&address| Family::of(address)) {
            let held = service
                .ingress
                .iter()
                .map(|ingress| ingress.address)
                .find(|&address| family.has(address));
            match self.choose(applicant, family, held) {
                Ok(address) => addresses.push(address),
                Err(refusal) => {
                    // A request that cannot be met costs no address, unless that has lost its pool.
                    let pool_is_gone =
                        matches!(refusal, Refusal::UnknownPool(_) | Refusal::NoPool(_));
                    addresses.extend(held.filter(|&held| {
                        marks.assigned && (!pool_is_gone || pool_of(held, self.state).is_some())
                    }));
                    verdict.refusals.push(refusal);
                }
            }
        }
        if marks.needs_both_families && addresses.len() < service.cluster_ips.len() {
            addresses.retain(|&address| service.addresses().contains(&address));
        } else if !addresses.is_empty() {
            verdict.refusals.retain(|refusal| !matches!(refusal, Refusal::NoRange(..)));
        }
        verdict.refusals.extend(
            applicant
                .requested()
                .filter(|&address| !service.has_family(Family::of(address)))
                .map(Refusal::WrongFamily),
        );
        verdict.refusals.dedup();
        if !addresses.is_empty() {
            addresses.iter().for_each(|&address| self.ledger.hold(address, name));
            let entry = |address| {
                sharing::entry(
                    applicant,
                    address,
                    self.ledger.others(address, name),
                    &mut verdict.refusals,
                )
            };
            verdict.ingress = Some(addresses.into_iter().map(entry).collect());
        }
        Some(verdict)
    }

    fn choose(
        &mut self,
        applicant: Applicant<'a>,
        family: Family,
        held: Option<IpAddr>,
    ) -> Result<IpAddr, Refusal> {
        let marks = applicant.marks;
        marks.addresses.as_ref().map_err(|why| Refusal::Invalid(why.clone()))?;
        let wanted = applicant.requested().find(|&address| family.has(address));
        let pools = self
            .state
            .pools
            .iter()
            .filter(|(pool, _)| marks.pool.as_ref().is_none_or(|named| pool.name == named))
            .collect_vec();
        let holding = |address| pools.iter().copied().find(|(_, pool)| pool.contains(address));
        if let Some(held) = held
            .filter(|&held| wanted.is_none_or(|wanted| wanted == held) && holding(held).is_some())
        {
            return Ok(held);
        }
        // Its range was edited away. Moving it would break its clients for someone else's doing.
        let stranded = held.filter(|&held| {
            marks.assigned
                && wanted.is_none_or(|wanted| wanted == held)
                && pool_of(held, self.state).is_none()
        });
        let former = pools
            .iter()
            .find(|(_, pool)| marks.pool.is_some() || pool.auto_assign || pool.flaw.is_some());
        if let (Some(held), Some(&(name, _))) = (stranded, former) {
            return Err(Refusal::Outside(held, name.clone()));
        }
        let Some(named) = &marks.pool else {
            let offering = pools.iter().filter(|(_, pool)| {
                pool.auto_assign && wanted.is_none_or(|wanted| pool.contains(wanted))
            });
            let mut attempts =
                offering.map(|&(name, pool)| self.take(applicant, name, pool, family, wanted));
            let first = attempts.next().unwrap_or(Err(Refusal::NoPool(family)));
            return first.or_else(|refusal| attempts.find(Result::is_ok).unwrap_or(Err(refusal)));
        };
        let &(pool_name, pool) =
            pools.first().ok_or_else(|| Refusal::UnknownPool(named.clone()))?;
        self.take(applicant, pool_name, pool, family, wanted)
    }

    fn take(
        &mut self,
        applicant: Applicant<'a>,
        name: &'a Name,
        pool: &Pool,
        family: Family,
        wanted: Option<IpAddr>,
    ) -> Result<IpAddr, Refusal> {
        let closed = |why: &str| Err(Refusal::Closed(name.clone(), why.into()));
        if let Some(flaw) = self.flaws.get(name) {
            return closed(flaw);
        } else if pool.deleting {
            return closed("it is being deleted");
        } else if !pool.namespaces.is_empty()
            && !pool.namespaces.contains(&applicant.name.namespace)
        {
            return closed("it is kept for other namespaces");
        }
        if let Some((address, node)) =
            wanted.and_then(|address| Some((address, self.state.node_at(address)?)))
        {
            return Err(Refusal::OfNode(address, node.into()));
        }
        match wanted {
            Some(address) if !pool.contains(address) => {
                Err(Refusal::Outside(address, name.clone()))
            }
            Some(address) => sharing::admit(
                applicant,
                address,
                pool,
                self.ledger.others(address, applicant.name),
            )
            .map(|()| address),
            None if !pool.ranges.iter().any(|range| family.has(range.first)) => {
                Err(Refusal::NoRange(name.clone(), family))
            }
            None => self
                .ledger
                .lowest_free(pool, family, applicant.name)
                .ok_or_else(|| Refusal::Full(name.clone(), family)),
        }
    }
}
