//! The kinds and annotations of pools, as Kubernetes stores them.

mod antrea;
mod draining;
mod grant;
pub mod metallb;
mod password;
mod pool;
mod request;
mod speaker_nodes;

pub use self::antrea::{ExternalIpPool, SHARE_ACROSS_ANNOTATION};
pub use self::draining::{DRAINING_ANNOTATION, Draining, Haste, MAX_RING};
pub use self::grant::{GRANTED_ANNOTATION, GrantRecord};
pub use self::password::{Password, PasswordSecret};
pub use self::pool::{Pool, PoolApi, Range};
pub use self::request::{ANNOUNCER_ANNOTATION, FROM_POOL_ANNOTATION, PoolAnnotations, PoolRequest};
pub use self::speaker_nodes::{SPEAKER_NODES_ANNOTATION, SpeakerNodes};
