//! A client for the Kubernetes API that knows no feature and no particular kind of object.
//!
//! Start with [`Kind`] in `object.rs`: a kind says which fields it reads, and parses them into a small
//! value. `reflector.rs` lists and watches one kind, and `store.rs` keeps its objects. `lease.rs` and
//! `events.rs` write Leases and Events. `collection.rs` reads and writes the objects that are not watched, and
//! `proxy.rs` reaches pods through the API server.

mod access;
mod client;
mod collection;
mod events;
mod lease;
pub mod object;
mod proxy;
mod reflector;
mod selector;
mod store;

pub use self::access::Right;
pub use self::client::{CONFLICT, Client, RequestError};
pub use self::collection::{Collection, builtin_resource, name_of};
pub use self::events::{IfRecorded, ObjectEvent, Recorder};
pub use self::lease::{Leadership, LeaseOptions};
pub use self::object::{Invalid, Kind, Object};
pub use self::reflector::{Reflector, api_resource};
pub use self::selector::{Labels, Selector, Selectors};
pub use self::store::{Delta, Store};
