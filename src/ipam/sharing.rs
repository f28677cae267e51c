//! When Services may have the same address, and who then has which port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use smallvec::SmallVec;

use super::refusal::Refusal;
use super::user::User;
use crate::base::net::Protocol;
use crate::base::{Name, Text};
use crate::k8s::{
    Claim, FrontendKind, Ingress, Labels, Pool, PoolApi, SHARE_ACROSS_ANNOTATION, TrafficPolicy,
};

/// The holders of one address, summed up so that a question costs the same for any number of them.
pub struct Sharers<'a> {
    address: IpAddr,
    unwilling: Witnesses<'a, &'a Name>,
    all: Witnesses<'a, &'a Name>,
    /// Whether each asked for this address, and from which pool.
    requests: Witnesses<'a, (bool, Option<&'a Text>)>,
    namespaces: Witnesses<'a, &'a Text>,
    /// The pods that each `Local` one selects.
    local: Witnesses<'a, Pods<'a>>,
    terms: Witnesses<'a, Option<Terms<'a>>>,
    ports: BTreeMap<(Protocol, u16), BTreeSet<Claim>>,
}

type Pods<'a> = (&'a Text, &'a Labels);

/// What sharers have in common under MetalLB's rules: the key, and if they are `Local` the selector.
pub type Terms<'a> = (&'a Text, Option<&'a Labels>);

pub fn terms_of(user: User) -> Option<Terms> {
    let selector = local_pods(user).map(|(_, selector)| selector).filter(|it| !it.is_empty());
    Some((user.metallb_key()?, selector))
}

/// Two holders that differ in something, which is enough to find one that differs from any value.
struct Witnesses<'a, T>(SmallVec<[(T, &'a Name); 2]>);

impl<'a, T: PartialEq> Witnesses<'a, T> {
    fn new() -> Self {
        Self(SmallVec::new())
    }

    fn add(&mut self, value: T, holder: &'a Name) {
        if self.0.len() < 2 && self.0.iter().all(|(known, _)| *known != value) {
            self.0.push((value, holder));
        }
    }

    fn other_than(&self, value: T) -> Option<&'a Name> {
        self.0.iter().find(|(known, _)| *known != value).map(|(_, holder)| *holder)
    }
}

impl<'a> Sharers<'a> {
    pub fn on(address: IpAddr) -> Self {
        Self {
            address,
            unwilling: Witnesses::new(),
            all: Witnesses::new(),
            requests: Witnesses::new(),
            namespaces: Witnesses::new(),
            local: Witnesses::new(),
            terms: Witnesses::new(),
            ports: BTreeMap::new(),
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
            return self.admit_by_key(newcomer).and_then(|()| self.admit_ports(newcomer));
        }
        self.admit_willing(newcomer)?;
        self.refuse(self.requests.other_than(self.request_of(newcomer)), |_| {
            "sharers must ask for the same address from the same pool".into()
        })?;
        let stranger = self.namespaces.other_than(&newcomer.name.namespace);
        self.refuse(stranger.filter(|_| !pool.shares_across_namespaces), |_| {
            format!("sharing across namespaces needs {SHARE_ACROSS_ANNOTATION} on the pool")
        })?;
        self.admit_ports(newcomer)?;
        self.refuse(local_pods(newcomer).and_then(|pods| self.local.other_than(pods)), |_| {
            "both have externalTrafficPolicy: Local but select different pods, \
             so one node could not serve both"
                .into()
        })
    }

    pub fn admit_by_key(&self, newcomer: User<'a>) -> Result<(), Refusal> {
        self.admit_willing(newcomer)?;
        self.refuse(self.terms.other_than(terms_of(newcomer)), |_| {
            "sharers need the same key, and must all be Cluster or all be Local with one selector"
                .into()
        })
    }

    fn admit_willing(&self, newcomer: User<'a>) -> Result<(), Refusal> {
        let unwilling = |name: &Name| format!("{name} does not allow sharing");
        let anyone = self.all.other_than(newcomer.name);
        self.refuse(anyone.filter(|_| newcomer.request.sharing_key.is_none()), |_| {
            unwilling(newcomer.name)
        })?;
        self.refuse(self.unwilling.other_than(newcomer.name), unwilling)
    }

    fn admit_ports(&self, newcomer: User) -> Result<(), Refusal> {
        claims(newcomer, self.address).try_for_each(|((protocol, port), _)| {
            let claims = self.ports.get(&(protocol, port)).into_iter().flatten();
            let holder = claims.map(|claim| &claim.service).find(|&it| it != newcomer.name);
            self.refuse(holder, |_| format!("both have port {port}/{protocol}"))
        })
    }

    fn refuse(&self, holder: Option<&Name>, why: impl Fn(&Name) -> String) -> Result<(), Refusal> {
        let Some(holder) = holder else { return Ok(()) };
        Err(Refusal::Taken { address: self.address, holder: holder.clone(), why: why(holder) })
    }

    fn request_of(&self, user: User<'a>) -> (bool, Option<&'a Text>) {
        (user.requested().any(|it| it == self.address), user.request.pool.as_ref())
    }
}

fn local_pods(user: User) -> Option<Pods> {
    let is_local = user.service.external_policy == TrafficPolicy::Local;
    is_local.then_some((&user.name.namespace, &user.annotations.selector))
}

fn claims(user: User, address: IpAddr) -> impl Iterator<Item = ((Protocol, u16), Claim)> {
    let ingress = user.service.ingress.iter().find(|ingress| ingress.address == address);
    let frontends = user.service.frontends_at(FrontendKind::IngressIp, address, ingress);
    frontends.map(move |it| ((it.protocol(), it.port), Claim::new(user.name, user.service, &it)))
}

/// A holder's status entry. A port that a sharer had first is marked as refused. An address from an
/// `IPAddressPool` that is not shared stays as MetalLB writes it, with no ports.
pub fn entry(
    holder: User,
    address: IpAddr,
    sharers: Option<&Sharers>,
    refusals: &mut Vec<Refusal>,
) -> Ingress {
    let status = |((protocol, port), own)| {
        let best = sharers.and_then(|sharers| sharers.ports.get(&(protocol, port))?.first());
        let owner = best.filter(|&best| *best < own);
        refusals.extend(owner.map(|owner| Refusal::PortInUse {
            address,
            port: format!("{port}/{protocol}"),
            holder: owner.service.clone(),
        }));
        ((protocol, port), owner.is_none())
    };
    let has_ports = sharers.is_some() || holder.api != Some(PoolApi::MetalLb);
    let ports = claims(holder, address).filter(|_| has_ports).map(status).collect();
    Ingress { address, proxied: false, ports }
}
