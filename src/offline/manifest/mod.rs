//! Kubernetes objects from files, as `kubectl` writes them or as people type them.

mod budget;
mod documents;
mod fields;
mod files;
mod metallb;
mod objects;
mod outline;

pub use self::files::read as read_text;
pub use self::metallb::ClusterIps;
pub use self::objects::Manifests;

#[cfg(test)]
mod tests;
