//! Groups a check's failures by their cause.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::Itertools;

use crate::util::text::some_of;

pub const MAX_SUBJECTS_SHOWN: usize = 4;

/// One line for each cause, with the subjects that have it.
pub fn by_cause<S: Display + Ord>(
    subjects: impl Iterator<Item = (S, impl Display)>,
) -> Vec<String> {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for (subject, cause) in subjects {
        causes.entry(cause.to_string()).or_default().push(subject);
    }
    let mut lines = Vec::new();
    for (cause, subjects) in causes {
        let subjects = some_of(subjects.into_iter().sorted().dedup(), MAX_SUBJECTS_SHOWN);
        lines.push(format!("{subjects}: {cause}"));
    }
    lines
}
