//! Where a Service's traffic goes, from where, and why. Every reason is a decider's own.

mod answer;
mod commands;
mod hosts;
mod merge;
mod question;
mod text;

pub use self::answer::Explanation;
pub use self::question::Question;
