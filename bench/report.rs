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

#[allow(dead_code, reason = "only one of the benchmarks has so many samples")]
pub fn report_percentiles(what: &str, values: impl IntoIterator<Item = f64>) {
    let values = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    let Some(least) = values.first() else { return };
    let [median, p99] = [50, 99].map(|rank| values[(values.len() * rank).div_ceil(100) - 1]);
    println!("  {what:<52}{median:>10.1}  (least {least:.1}, p99 {p99:.1}, of {})", values.len());
}
