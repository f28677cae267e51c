//! Objects applied to a state, as the watches would.

use std::net::IpAddr;

use serde_json::Value;

use super::objects::{Object, service};
use crate::cluster::{Changed, Completeness, State, Update};
use crate::failover::api::{Liveness, Sides};
use crate::kube::{Delta, Kind};
use crate::services::{Inputs, Model, Resolved, resolve};
use crate::settings::{EgressSettings, Settings};
use crate::topology::ForeignVips;
use crate::util::Name;

#[derive(Default)]
pub struct Cluster {
    pub state: State,
    pub settings: Settings,
    pub foreign: ForeignVips,
}

impl Cluster {
    /// Of two objects with the same name, the later counts.
    pub fn new(objects: Vec<Value>) -> Self {
        let mut cluster = Self::default();
        cluster.state.completeness = Completeness::AllServices;
        cluster.put(objects);
        cluster
    }

    pub fn with_egress(objects: Vec<Value>) -> Self {
        let egress =
            EgressSettings { networks: [("blue".into(), 100)].into(), ..Default::default() };
        Self {
            settings: Settings { egress: Some(egress), ..Settings::default() },
            ..Self::new(objects)
        }
    }

    /// With `--metallb` and `--egress`.
    pub fn with_metallb(objects: Vec<Value>) -> Self {
        let mut cluster = Self::with_egress(objects);
        cluster.settings.metallb = Some(Default::default());
        cluster
    }

    pub fn put(&mut self, objects: Vec<Value>) -> Changed {
        self.change(objects.into_iter().map(|object| (object, true)))
    }

    /// Takes objects, each with whether it exists now.
    pub fn change(&mut self, objects: impl IntoIterator<Item = (Value, bool)>) -> Changed {
        let mut changed = Changed::default();
        for (object, exists) in objects {
            self.state.apply(Update::from_json(&object, exists), &mut changed);
        }
        self.state.add_contenders(&mut changed);
        changed
    }

    /// The API server answers 404 for a kind.
    pub fn lose_kind<K: Kind>(&mut self)
    where
        Update: From<Delta<K>>,
    {
        self.state.apply(Delta::<K>::Missing.into(), &mut Changed::default());
    }

    pub fn set_liveness(&mut self, liveness: Liveness) -> Changed {
        let mut changed = Changed::default();
        self.state.set_liveness(liveness, &mut changed);
        changed
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs { state: &self.state, settings: &self.settings, foreign: &self.foreign }
    }

    pub fn resolve(&self, service: &str) -> Resolved<'_> {
        resolve(&self.state.services.object(&name(service)).unwrap().name, self.inputs())
    }

    #[track_caller]
    pub fn model(&self, service: &str) -> Model<'_> {
        let Resolved::Served(model) = self.resolve(service) else {
            panic!("{service} is not served")
        };
        model
    }
}

pub fn state(objects: Vec<Value>) -> State {
    Cluster::new(objects).state
}

/// The view of a process that has ejected these nodes, as their watchers have.
pub fn ejecting(nodes: &[&str]) -> Liveness {
    Liveness {
        observer: Some("observer".into()),
        ejected: nodes.iter().map(|&node| (node.into(), Default::default())).collect(),
        passed_over: nodes.iter().map(|&node| node.into()).collect(),
        unreachable: nodes.iter().map(|&node| node.into()).collect(),
        ..Liveness::default()
    }
}

/// The view of a process that has ejected a node, which answers again.
pub fn returning(node: &str) -> Liveness {
    Liveness { returning: [node.into()].into(), unreachable: [].into(), ..ejecting(&[node]) }
}

/// The view of a process that reaches both sides of a split.
pub fn split_between(near: &[&str], far: &[&str]) -> Liveness {
    let sides = [near, far].map(|side| side.iter().map(|&node| node.into()).collect());
    Liveness { is_split: true, sides: vec![Sides(sides)], ..ejecting(&[]) }
}

/// `namespace/name`, or a name in the default namespace.
pub fn name(name: &str) -> Name {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    Name::new(namespace, name)
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn web() -> Object {
    service("web", "10.96.0.10")
}

pub fn without_network(n: usize) -> Object {
    let holds = |kind| serde_json::json!({"type": kind, "status": "True"});
    super::objects::node(n).set("status.conditions", ["Ready", "NetworkUnavailable"].map(holds))
}

/// A slice that freezes its Service.
pub fn malformed_slice(service: &str) -> Object {
    super::objects::slice(service, &["10.244.1.3 n1"]).set("ports.0.port", 70_000)
}
