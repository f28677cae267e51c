//! Prints each figure as its median and its range.

use itertools::Itertools;

pub fn report(what: &str, values: impl IntoIterator<Item = f64>) {
    let values = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    match values[..] {
        [] => panic!("nothing was measured for {what}"),
        [only] => println!("  {what:<52}{only:>10.2}"),
        [least, .., most] => {
            let (median, count) = (values[values.len() / 2], values.len());
            println!("  {what:<52}{median:>10.2}  ({least:.2} to {most:.2}, of {count})");
        }
    }
}
