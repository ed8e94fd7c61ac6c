//! What a step was measured to need, batch by batch.

use std::ops::RangeInclusive;

/// The bytes that one batch needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    pub(super) batch: u64,
    pub(super) bytes: u64,
}

/// Between its points it assumes only that a larger batch needs no less.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Curve {
    /// Never empty. The batches rise, and the bytes never fall.
    points: Vec<Point>,
    /// The least that a batch beyond the points is taken to need. `None` if there may be none.
    beyond: Option<u64>,
}

impl Curve {
    /// There must be some `points`, in the order of their batches.
    pub(super) fn new(mut points: Vec<Point>, beyond: Option<u64>) -> Self {
        // The last batch of a step may be any smaller one.
        for index in 1..points.len() {
            points[index].bytes = points[index].bytes.max(points[index - 1].bytes);
        }
        Self { points, beyond }
    }

    /// Those that a plan may choose.
    pub(super) fn batches(&self) -> RangeInclusive<u64> {
        self.points[0].batch..=self.beyond.map_or(self.largest_measured(), |_| u64::MAX)
    }

    pub(super) fn largest_measured(&self) -> u64 {
        self.points[self.points.len() - 1].batch
    }

    pub(super) fn bytes_at(&self, batch: u64) -> u64 {
        let next = self.points.partition_point(|point| point.batch < batch);
        match self.points.get(next) {
            Some(point) => point.bytes,
            None => extrapolate(&self.points, batch).max(self.beyond.unwrap_or(0)),
        }
    }
}

/// Continues the parabola through the last three `points` to a larger `batch`, never bending down.
pub(super) fn extrapolate(points: &[Point], batch: u64) -> u64 {
    let span = |from: &Point, to: u64| (to - from.batch) as f64;
    let slope = |a: &Point, b: &Point| b.bytes.saturating_sub(a.bytes) as f64 / span(a, b.batch);
    let bytes = match points {
        [] => 0.0,
        [only] => only.bytes as f64 * batch as f64 / only.batch as f64,
        [earlier @ .., b, c] => {
            let bend = |a| (slope(b, c) - slope(a, b)).max(0.0) / span(a, c.batch);
            let bend = earlier.last().map_or(0.0, bend);
            c.bytes as f64 + span(c, batch) * (slope(b, c) + bend * span(b, batch))
        }
    };
    bytes.ceil() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(bytes: fn(u64) -> u64, beyond: Option<u64>) -> Curve {
        let point = |batch| Point {
            batch,
            bytes: bytes(batch),
        };
        Curve::new([4, 8, 12].map(point).into(), beyond)
    }

    #[test]
    fn a_batch_needs_as_much_as_the_next_measured_one_and_any_before() {
        let curve = curve(|batch| if batch == 8 { 50 } else { batch }, None);
        let needs = [1, 4, 5, 12].map(|batch| curve.bytes_at(batch));
        assert_eq!(needs, [4, 4, 50, 50]);
        assert_eq!(curve.batches(), 4..=12);
    }

    #[test]
    fn beyond_the_points_a_square_goes_on_and_a_flattening_does_not() {
        let square = curve(|batch| 7 + 2 * batch + batch * batch, Some(300));
        assert_eq!(square.bytes_at(13), 300);
        assert_eq!(square.bytes_at(100), 10_207);
        assert_eq!(square.bytes_at(u64::MAX), u64::MAX);
        let flattening = curve(|batch| (10 * batch).min(100), Some(0));
        assert_eq!(flattening.bytes_at(112), 600);
    }
}
