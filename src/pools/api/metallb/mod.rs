//! MetalLB's resources, and its own pods.

mod advertisement;
mod community;
mod peer;
mod pod;
mod pool;
mod resource;
mod stores;

pub use self::advertisement::{BgpAdvertisement, L2Advertisement, Targets};
pub use self::community::{Community, CommunityAliases};
pub use self::peer::{BfdTimers, BgpPeer, DynamicAsn, SecretReference};
pub use self::pod::{Component, MetalLbPod};
pub use self::pool::IpAddressPool;
pub use self::resource::{LAST_GOOD_SPEC_ANNOTATION, Resource, Spec};
pub use self::stores::MetalLb;
