//! Searches for the largest number that fits, where each try is costly.

/// The largest of `0..=most` that fits, without ever trying more than twice as much.
pub(super) fn gallop<E>(most: u64, mut fits: impl FnMut(u64) -> Result<bool, E>) -> Result<u64, E> {
    let mut good = 0;
    while good < most {
        let next = good.saturating_mul(2).clamp(1, most);
        if !fits(next)? {
            return bisect(good, next - 1, fits);
        }
        good = next;
    }
    Ok(good)
}

/// The largest of `0..=most` that fits, where that is likely to be near `most`.
pub(super) fn descend<E>(
    mut most: u64,
    mut fits: impl FnMut(u64) -> Result<bool, E>,
) -> Result<u64, E> {
    let mut stride: u64 = 1;
    while most > 0 {
        let next = most.saturating_sub(stride - 1).max(1);
        if fits(next)? {
            return bisect(next, most, fits);
        }
        (most, stride) = (next - 1, stride.saturating_mul(2));
    }
    Ok(0)
}

/// The largest of `good..=most` that fits, given that `good` does.
pub(super) fn bisect<E>(
    mut good: u64,
    mut most: u64,
    mut fits: impl FnMut(u64) -> Result<bool, E>,
) -> Result<u64, E> {
    while good < most {
        let middle = good + (most - good).div_ceil(2);
        if fits(middle)? {
            good = middle;
        } else {
            most = middle - 1;
        }
    }
    Ok(good)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_is_exact_and_logarithmic() {
        for most in [0, 1, 100, u64::MAX] {
            for answer in (0..300).chain([u64::MAX - 1]) {
                let mut tries = 0;
                let found = gallop(most, |batch| {
                    tries += 1;
                    assert!((1..=most).contains(&batch) && batch / 2 <= answer);
                    Ok::<_, ()>(batch <= answer)
                });
                assert_eq!(found, Ok(answer.min(most)));
                assert!(tries <= 2 * answer.max(1).ilog2() + 2, "{answer}: {tries}");
            }
        }
    }

    #[test]
    fn the_descent_is_exact_and_logarithmic_in_the_distance() {
        for most in [0, 1, 300, u64::MAX] {
            for answer in (0..=most.min(300)).chain([most]) {
                let mut tries = 0;
                let found = descend(most, |batch| {
                    tries += 1;
                    assert!((1..=most).contains(&batch));
                    Ok::<_, ()>(batch <= answer)
                });
                assert_eq!(found, Ok(answer));
                assert!(tries <= 2 * (most - answer).max(1).ilog2() + 3);
            }
        }
    }
}
