//! Kubernetes objects as slim typed state, from watches or from manifests.

mod client;
mod events;
mod lease;
pub mod manifest;
mod object;
mod objects;
mod outbox;
mod selector;
mod state;
mod store;
mod watch;

pub use client::{Client, RequestError};
pub use events::{Recorder, Remark};
pub use lease::{Held, Leadership, LeaseOptions};
pub use object::{Invalid, Name, Object, is_name, parse_bool};
pub use objects::*;
pub use outbox::{Outbox, Target, Write};
pub use selector::Selector;
pub use state::{Changed, State, Update};
pub use watch::Watches;
