//! The `nb` role: keeps NB in step with the cluster.

mod commit;
mod confirm;
mod hand_back;
mod queue;
mod run;
mod tracker;

pub use self::commit::{Writer, WriterOptions};
pub(super) use self::commit::{complaints, schema_notes};
pub use self::hand_back::LOOKS_AT_ONCE;
pub use self::run::{ToNode, run};
