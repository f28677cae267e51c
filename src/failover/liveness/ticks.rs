//! Times are counted in ticks, so a process that does not run counts no silence.

pub type Ticks = u32;
pub const SECOND: Ticks = 10;
