//! Kubernetes objects as slim typed state, from watches or from manifests.

mod access;
mod client;
mod events;
mod frontend;
mod informer;
mod installation;
mod lease;
pub mod manifest;
mod object;
mod objects;
mod patcher;
mod reflector;
mod request;
mod resource_warnings;
mod selector;
mod state;
mod store;
mod watch;

pub use access::Right;
pub use client::{Client, RequestError};
pub use events::{ObjectEvent, Recorder};
pub use frontend::{Claim, Frontend, FrontendKind, Port};
pub use informer::Informer;
pub use installation::{AgentPod, Installation, Part, name_of};
pub use lease::{Leadership, LeaseOptions};
pub use object::{Invalid, Object};
pub use objects::*;
pub use patcher::{Patch, Patcher, PendingPatches, Target, Verb};
pub use request::query;
pub use resource_warnings::resource_warnings;
pub use selector::{Labels, Selector};
pub use state::{
    Changed, Completeness, Liveness, MacsByNode, State, Trouble, UnknownNetwork, Update, succession,
};
pub use watch::Watches;
#[cfg(test)]
pub use {object::Kind, store::Delta};
