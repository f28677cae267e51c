use std::net::Ipv4Addr;

use super::*;
use crate::services::shares_in;

/// Backends by their share's weight, their own weight and their number. Each entry with a share's weight begins a share.
fn backends(groups: &[(Option<u16>, u16, usize)]) -> Vec<Weighted> {
    let mut backends: Vec<Weighted> = Vec::new();
    let mut share = 0;
    let mut share_weight = 1;
    for &(new_share, weight, count) in groups {
        if let Some(new_weight) = new_share {
            share += 1;
            share_weight = new_weight;
        }
        for _ in 0..count {
            let address = Ipv4Addr::from_bits(0x0af4_0000 + backends.len() as u32).into();
            backends.push(Weighted {
                backend: Backend { address, port: 80 },
                share,
                share_weight,
                weight,
            });
        }
    }
    backends
}

#[test]
fn the_last_group_gets_its_part_whatever_the_numbers_of_backends() {
    for (case, groups, percent, exact_length) in [
        ("a canary", &[(Some(90), 100, 1), (Some(10), 100, 1)][..], 10.0, Some(10)),
        (
            "of more pods than the stable one",
            &[(Some(90), 100, 2), (Some(10), 100, 7)],
            10.0,
            Some(140),
        ),
        ("one in a hundred", &[(Some(99), 100, 3), (Some(1), 100, 1)], 1.0, Some(100)),
        ("with more pods than slots", &[(Some(99), 100, 700), (Some(1), 100, 30)], 1.0, None),
        ("half", &[(Some(5), 100, 97), (Some(5), 100, 13)], 50.0, None),
        ("a tiny part", &[(Some(65_535), 100, 3), (Some(1), 100, 1)], 0.2, None),
        ("a slice's weight is for each endpoint", &[(None, 70, 2), (None, 20, 3)], 30.0, Some(20)),
        (
            "slices within a share",
            &[(Some(1), 100, 3), (Some(1), 3, 1), (None, 1, 1)],
            12.5,
            Some(24),
        ),
    ] {
        let backends = backends(groups);
        let (_, _, count) = groups[groups.len() - 1];
        for hash in [None, Some(HashOf::Flow)] {
            let slots = slots(&backends, hash).unwrap();
            let shares = shares_in(&slots);
            let last_group = backends.iter().rev().take(count);
            let part: f64 = last_group.filter_map(|member| shares.get(&member.backend)).sum();
            assert!((part * 100.0 - percent).abs() < 0.2, "{case}, {hash:?}: {part}");
            let length = if hash.is_none() { exact_length } else { None };
            assert_eq!(slots.len(), length.unwrap_or(MAX_SLOTS), "{case}, {hash:?}");
        }
    }
}

#[test]
fn equal_weights_and_a_single_backend_need_no_slots() {
    assert_eq!(slots(&backends(&[(Some(7), 30, 5)]), None), None);
    assert_eq!(slots(&backends(&[(None, 100, 1)]), Some(HashOf::Flow)), None);
}

#[test]
fn under_consistent_hashing_every_backend_that_fits_has_a_slot() {
    for count in [2, 10, 100, 300, MAX_SLOTS, 2000] {
        let slots = slots(&backends(&[(None, 100, count)]), Some(HashOf::Flow)).unwrap();
        assert_eq!((slots.len(), shares_in(&slots).len()), (MAX_SLOTS, count.min(MAX_SLOTS)));
    }
}

/// Nodes run different releases during an upgrade, and must still agree.
#[test]
fn the_consistent_slots_are_the_same_in_every_release() {
    let slots = slots(&backends(&[(None, 100, 10)]), Some(HashOf::Flow)).unwrap();
    assert_eq!(crate::util::text::digest(&slots.iter().join(",")), "4d9afb99799aaaa1");
}

#[test]
fn few_slots_move_when_one_backend_of_ten_leaves_or_joins() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut percents = Vec::new();
    for _ in 0..1000 {
        let mut ten = backends(&[(None, 100, 10)]);
        for member in &mut ten {
            member.backend.address = Ipv4Addr::new(10, 244, random.u8(..), random.u8(..)).into();
        }
        ten.sort_by_key(|member| member.backend);
        let before = slots(&ten, Some(HashOf::Flow)).unwrap();
        for leaver in 0..ten.len() {
            let mut nine = ten.clone();
            nine.remove(leaver);
            let after = slots(&nine, Some(HashOf::Flow)).unwrap();
            let moved = before.iter().zip(&after).filter(|(old, new)| old != new).count();
            percents.push(100.0 * moved as f64 / MAX_SLOTS as f64);
        }
    }
    let worst = percents.iter().copied().fold(0.0, f64::max);
    let mean = percents.iter().sum::<f64>() / percents.len() as f64;
    let over = percents.iter().filter(|&&percent| percent > 12.0).count();
    let over = 100.0 * over as f64 / percents.len() as f64;
    // docs/consistent-hashing.md has these figures.
    assert_eq!(
        format!("{mean:.1}% on average, over 12% in {over:.1}% of cases, at most {worst:.1}%"),
        "10.1% on average, over 12% in 0.1% of cases, at most 14.3%"
    );
}
