//! The tables of tracked connections: the kernel's, and that of Open vSwitch's userspace datapath.

mod closed;
mod kernel;
mod tables;
pub mod unanswered;

pub use self::closed::delete_closed_from;
pub use self::tables::{
    TcpConnection, Tuple, for_each_in_datapath, for_each_tcp_connection, words,
};
