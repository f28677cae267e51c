//! When Services may have the same address, and who then has which port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use smallvec::SmallVec;

use super::refusal::Refusal;
use super::user::User;
use crate::cluster::{Claim, FrontendKind, Ingress, TrafficPolicy};
use crate::kube::Labels;
use crate::pools::api::{Pool, PoolApi, SHARE_ACROSS_ANNOTATION};
use crate::util::net::Protocol;
use crate::util::{Name, Text};

/// The holders of one address, summed up so that a question costs the same for any number of them.
pub struct Sharers<'a> {
    address: IpAddr,
    unwilling: Samples<'a, &'a Name>,
    all: Samples<'a, &'a Name>,
    requests: Samples<'a, Request<'a>>,
    namespaces: Samples<'a, &'a Text>,
    /// The pods that each `Local` holder selects.
    local: Samples<'a, Pods<'a>>,
    terms: Samples<'a, Option<Terms<'a>>>,
    ports: BTreeMap<(Protocol, u16), BTreeSet<Claim>>,
    /// The oldest holder that has port ranges. An address can have only one Service's.
    with_ranges: Option<User<'a>>,
}

/// What a holder has asked for.
#[derive(PartialEq)]
struct Request<'a> {
    names_this_address: bool,
    pool: Option<&'a Text>,
}

/// A namespace, and a selector of pods in it.
type Pods<'a> = (&'a Text, &'a Labels);

/// What sharers have in common under MetalLB's rules: the key, and if they are `Local` the selector.
pub type Terms<'a> = (&'a Text, Option<&'a Labels>);

pub fn terms_of(user: User) -> Option<Terms> {
    let key = user.metallb_key()?;
    let selector = local_pods(user).map(|(_, selector)| selector);
    Some((key, selector.filter(|selector| !selector.is_empty())))
}

/// Up to two holders that differ in some value. Two are enough to find a holder that differs from any given value.
struct Samples<'a, T> {
    holders: SmallVec<[(T, &'a Name); 2]>,
}

impl<'a, T: PartialEq> Samples<'a, T> {
    fn new() -> Self {
        Self { holders: SmallVec::new() }
    }

    fn add(&mut self, value: T, holder: &'a Name) {
        if self.holders.len() < 2 && self.holders.iter().all(|(known, _)| *known != value) {
            self.holders.push((value, holder));
        }
    }

    fn other_than(&self, value: T) -> Option<&'a Name> {
        self.holders.iter().find(|(known, _)| *known != value).map(|(_, holder)| *holder)
    }
}

impl<'a> Sharers<'a> {
    pub fn on(address: IpAddr) -> Self {
        Self {
            address,
            unwilling: Samples::new(),
            all: Samples::new(),
            requests: Samples::new(),
            namespaces: Samples::new(),
            local: Samples::new(),
            terms: Samples::new(),
            ports: BTreeMap::new(),
            with_ranges: None,
        }
    }

    pub fn add(&mut self, user: User<'a>) {
        let name = user.name;
        self.all.add(name, name);
        self.terms.add(terms_of(user), name);
        if user.request.sharing_key.is_none() {
            self.unwilling.add(name, name);
        }
        self.requests.add(self.request_of(user), name);
        self.namespaces.add(&name.namespace, name);
        if let Some(pods) = local_pods(user) {
            self.local.add(pods, name);
        }
        let age = |user: User<'a>| (user.service.created, user.name);
        if user.service.has_port_ranges()
            && self.with_ranges.is_none_or(|holder| age(user) < age(holder))
        {
            self.with_ranges = Some(user);
        }
        for (port, claim) in claims(user, self.address) {
            self.ports.entry(port).or_default().insert(claim);
        }
    }

    pub fn has_port(&self, port: (Protocol, u16)) -> bool {
        self.ports.contains_key(&port)
    }

    /// Lets a newcomer join, if every holder allows it.
    pub fn admit(&self, newcomer: User<'a>, pool: &Pool) -> Result<(), Refusal> {
        if pool.api == PoolApi::MetalLb {
            self.admit_by_key(newcomer)?;
            return self.admit_ports(newcomer);
        }
        self.admit_willing(newcomer)?;
        if let Some(holder) = self.requests.other_than(self.request_of(newcomer)) {
            return self.refuse(holder, "sharers must ask for the same address from the same pool");
        }
        if !pool.shares_across_namespaces
            && let Some(holder) = self.namespaces.other_than(&newcomer.name.namespace)
        {
            let why =
                format!("sharing across namespaces needs {SHARE_ACROSS_ANNOTATION} on the pool");
            return self.refuse(holder, why);
        }
        self.admit_ports(newcomer)?;
        if let Some(pods) = local_pods(newcomer)
            && let Some(holder) = self.local.other_than(pods)
        {
            let why = "both have externalTrafficPolicy: Local but select different pods, \
                       so one node could not serve both";
            return self.refuse(holder, why);
        }
        Ok(())
    }

    pub fn admit_by_key(&self, newcomer: User<'a>) -> Result<(), Refusal> {
        self.admit_willing(newcomer)?;
        if let Some(holder) = self.terms.other_than(terms_of(newcomer)) {
            let why = "sharers need the same key, \
                       and must all be Cluster or all be Local with one selector";
            return self.refuse(holder, why);
        }
        Ok(())
    }

    fn admit_willing(&self, newcomer: User<'a>) -> Result<(), Refusal> {
        let unwilling = |name: &Name| format!("{name} does not allow sharing");
        if newcomer.request.sharing_key.is_none()
            && let Some(holder) = self.all.other_than(newcomer.name)
        {
            return self.refuse(holder, unwilling(newcomer.name));
        }
        if let Some(holder) = self.unwilling.other_than(newcomer.name) {
            return self.refuse(holder, unwilling(holder));
        }
        Ok(())
    }

    fn admit_ports(&self, newcomer: User) -> Result<(), Refusal> {
        for ((protocol, port), _) in claims(newcomer, self.address) {
            let Some(rivals) = self.ports.get(&(protocol, port)) else { continue };
            if let Some(rival) = rivals.iter().find(|claim| claim.service != *newcomer.name) {
                return self.refuse(&rival.service, format!("both have port {port}/{protocol}"));
            }
        }
        self.admit_ranges(newcomer)
    }

    fn admit_ranges(&self, newcomer: User) -> Result<(), Refusal> {
        for (protocol, port) in newcomer.ports() {
            if let Some(holder) = self.ranges_with(protocol, port, newcomer) {
                return self.refuse(holder, format!("its port ranges have port {port}/{protocol}"));
            }
        }
        if !newcomer.service.has_port_ranges() {
            return Ok(());
        }
        if let Some(holder) = self.with_ranges.filter(|holder| holder.name != newcomer.name) {
            return self.refuse(holder.name, "both have port ranges");
        }
        let ranges = &newcomer.service.controls().port_ranges;
        for (&(protocol, port), rivals) in &self.ports {
            if ranges.contains(protocol, port)
                && let Some(rival) = rivals.iter().find(|claim| claim.service != *newcomer.name)
            {
                return self.refuse(&rival.service, format!("both have port {port}/{protocol}"));
            }
        }
        Ok(())
    }

    /// The holder, other than `user`, whose ranges have a port.
    fn ranges_with(&self, protocol: Protocol, port: u16, user: User) -> Option<&'a Name> {
        let holder = self.with_ranges.filter(|holder| holder.name != user.name)?;
        if holder.service.controls().port_ranges.contains(protocol, port) {
            Some(holder.name)
        } else {
            None
        }
    }

    fn refuse(&self, holder: &Name, why: impl Into<String>) -> Result<(), Refusal> {
        Err(Refusal::Taken { address: self.address, holder: holder.clone(), why: why.into() })
    }

    fn request_of(&self, user: User<'a>) -> Request<'a> {
        Request {
            names_this_address: user.requested().any(|address| address == self.address),
            pool: user.request.pool.as_ref(),
        }
    }
}

fn local_pods(user: User) -> Option<Pods> {
    if user.service.external_policy != TrafficPolicy::Local {
        return None;
    }
    Some((&user.name.namespace, &user.annotations.selector))
}

fn claims(user: User, address: IpAddr) -> impl Iterator<Item = ((Protocol, u16), Claim)> {
    let ingress = user.service.ingress.iter().find(|ingress| ingress.address == address);
    let frontends = user.service.frontends_at(FrontendKind::IngressIp, address, ingress);
    frontends.map(move |frontend| {
        let claim = Claim::new(user.name, user.service, &frontend);
        ((frontend.protocol(), frontend.port), claim)
    })
}

/// A holder's status entry. A port that a sharer had first is marked as refused. An address from an
/// `IPAddressPool` that is not shared stays as MetalLB writes it, with no ports.
pub fn entry(
    holder: User,
    address: IpAddr,
    sharers: Option<&Sharers>,
    refusals: &mut Vec<Refusal>,
) -> Ingress {
    if sharers.is_none() && holder.api == Some(PoolApi::MetalLb) {
        return Ingress { address, proxied: false, ports: Default::default() };
    }
    let recorded = holder.service.ingress.iter().find(|ingress| ingress.address == address);
    let port_status = |((protocol, port), own_claim)| {
        let best = sharers.and_then(|sharers| sharers.ports.get(&(protocol, port))?.first());
        let better_claim = best.filter(|&best| *best < own_claim);
        let mut rival = better_claim.map(|claim| &claim.service);
        // Port ranges take only the ports that a sharer adds after them.
        if rival.is_none() && recorded.is_some_and(|ingress| ingress.lacks_port(protocol, port)) {
            rival = sharers.and_then(|sharers| sharers.ranges_with(protocol, port, holder));
        }
        if let Some(rival) = rival {
            refusals.push(Refusal::PortInUse {
                address,
                port: format!("{port}/{protocol}"),
                holder: rival.clone(),
            });
        }
        let is_served = rival.is_none();
        ((protocol, port), is_served)
    };
    let ports = claims(holder, address).map(port_status).collect();
    Ingress { address, proxied: false, ports }
}
