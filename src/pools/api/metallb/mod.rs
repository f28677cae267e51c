//! MetalLB's resources, its own pods, and what the agent writes for frr-k8s in its place.

mod advertisement;
mod community;
pub mod frr;
mod peer;
mod pod;
mod pool;
mod resource;
pub mod status;
mod stores;

pub use self::advertisement::{BgpAdvertisement, L2Advertisement, Targets};
pub use self::community::{Community, CommunityAliases};
pub use self::peer::{BfdTimers, BgpPeer, SecretReference};
pub use self::pod::{Component, MetalLbPod};
pub use self::pool::IpAddressPool;
pub use self::resource::{LAST_GOOD_SPEC_ANNOTATION, Resource, Spec};
pub use self::stores::MetalLb;
