//! Taking a cluster over, checking it, and giving it back.

pub mod automatic;
pub mod doctor;
pub mod hand_over;
pub mod uninstall;
