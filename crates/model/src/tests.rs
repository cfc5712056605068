//! The fit against sweeps whose truth is known.

use commprobe_testing::strategies::seeded;
use proptest::prelude::*;

use super::statistics::median_interval;
use super::{Algorithm, Collective, Fit, Operation};

const RING: Collective =
    Collective { operation: Operation::AllReduce, algorithm: Algorithm::Ring, ranks: 8, hosts: 1 };

fn ring_us(bytes: u64, alpha_us: f64, beta_gb_s: f64) -> f64 {
    14.0 * alpha_us + 1.75 * bytes as f64 / beta_gb_s / 1e3
}

/// From 8 B to 1 GiB.
fn sweep(mut time_us: impl FnMut(u64) -> f64) -> Vec<(u64, f64)> {
    (3..=30).map(|power| (1 << power, time_us(1 << power))).collect()
}

/// Factors that spread evenly over `reach` to each side of one.
fn noise(mut seed: u64, reach: f64) -> impl FnMut() -> f64 {
    move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        1.0 + reach * ((seed >> 11) as f64 / (1u64 << 52) as f64 - 1.0)
    }
}

fn is_near(found: Option<f64>, truth: f64, share: f64) -> bool {
    found.is_some_and(|found| (found / truth - 1.0).abs() <= share)
}

#[test]
fn a_switch_is_found_and_each_side_gives_its_term() {
    let time = |bytes| {
        if bytes < 1 << 20 { ring_us(bytes, 2.0, 10.0) } else { ring_us(bytes, 20.0, 40.0) }
    };
    let fit = Fit::of_benchmark(&sweep(time), RING);
    assert_eq!(fit.switch_bytes, [1 << 20]);
    assert!(is_near(fit.alpha_us, 2.0, 1e-6) && is_near(fit.beta_gb_s, 40.0, 1e-6), "{fit:?}");
}

#[test]
fn intervals_hold_the_truth_about_as_often_as_promised() {
    let mut noise = noise(3, 0.08);
    let fits: Vec<_> = (0..100)
        .map(|_| Fit::of_benchmark(&sweep(|bytes| ring_us(bytes, 5.0, 25.0) * noise()), RING))
        .collect();
    let holds = |interval: Option<[f64; 2]>, truth| {
        interval.is_some_and(|[low, high]| (low..=high).contains(&truth))
    };
    let alphas = fits.iter().filter(|fit| holds(fit.alpha_interval_us, 5.0)).count();
    let betas = fits.iter().filter(|fit| holds(fit.beta_interval_gb_s, 25.0)).count();
    assert!(alphas >= 88 && betas >= 88, "{alphas} and {betas} of 100");
    let false_switches = fits.iter().filter(|fit| !fit.switch_bytes.is_empty()).count();
    assert!(false_switches <= 10, "{false_switches} of 100");
}

#[test]
fn held_out_sizes_are_predicted_where_caches_bend_the_curve() {
    let mut noise = noise(5, 0.05);
    let rate = |bytes| {
        [(1 << 15, 12.0), (1 << 20, 7.0)].iter().find(|it| bytes <= it.0).map_or(2.5, |it| it.1)
    };
    let measured = sweep(|bytes| ring_us(bytes, 0.3, rate(bytes)) * noise());
    let fit = Fit::of_benchmark(&measured[..22], RING);
    assert!(
        fit.holdout_median_error_percent.unwrap() < 10.0 && is_near(fit.beta_gb_s, 2.5, 0.1),
        "{fit:?}"
    );
}

#[test]
fn a_term_that_the_sizes_cannot_show_is_absent() {
    let all = sweep(|bytes| ring_us(bytes, 5.0, 25.0));
    let terms = |points: &[(u64, f64)]| {
        let fit = Fit::of_benchmark(points, RING);
        (fit.alpha_us.is_some(), fit.beta_gb_s.is_some(), fit.notes.is_empty())
    };
    assert_eq!(terms(&all), (true, true, true));
    assert_eq!([terms(&all[..1]), terms(&all[..8])], [(true, false, false); 2]);
    assert_eq!(terms(&all[27..]), (false, true, false));
    assert_eq!([terms(&all[9..10]), terms(&[(0, 6.0)]), terms(&[])], [(false, false, false); 3]);
}

#[test]
fn a_sweep_of_even_steps_is_thinned_without_losing_its_small_sizes() {
    let measured: Vec<_> = (0..20_000)
        .map(|step| 8 + step * 4096)
        .map(|bytes| (bytes, ring_us(bytes, 5.0, 25.0)))
        .collect();
    let fit = Fit::of_benchmark(&measured, RING);
    assert!(is_near(fit.alpha_us, 5.0, 1e-6) && is_near(fit.beta_gb_s, 25.0, 1e-6), "{fit:?}");
}

#[test]
fn a_medians_interval_is_that_of_the_sign_test() {
    let up_to = |count: u32| median_interval((1..=count).map(f64::from));
    assert_eq!(
        [up_to(0), up_to(5), up_to(6), up_to(100)],
        [None, None, Some([1.0, 6.0]), Some([40.0, 61.0])]
    );
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn outliers_anywhere_move_neither_term(
        alpha in 0.5..20.0,
        beta in 1.0..100.0,
        slow in prop::collection::vec((0..28usize, 2.0..50.0), 1..3),
        seed: u64,
    ) {
        let mut noise = noise(seed, 0.02);
        let mut measured = sweep(|bytes| ring_us(bytes, alpha, beta) * noise());
        slow.iter().for_each(|(at, factor)| measured[*at].1 *= factor);
        let fit = Fit::of_benchmark(&measured, RING);
        prop_assert!(is_near(fit.alpha_us, alpha, 0.03) && is_near(fit.beta_gb_s, beta, 0.03), "{:?}", fit);
        prop_assert!(slow.iter().all(|(at, _)| fit.outlier_bytes.contains(&measured[*at].0)));
    }

    #[test]
    fn any_points_give_finite_figures_or_none(measured in prop::collection::vec((any::<u64>(), 0..64u32, -1.0..1e9), 0..20)) {
        let measured: Vec<_> = measured.iter().map(|(bytes, shift, time)| (bytes >> shift, *time)).collect();
        let fit = Fit::of_benchmark(&measured, RING);
        let mut figures = [fit.alpha_us, fit.beta_gb_s, fit.holdout_median_error_percent].into_iter().flatten();
        prop_assert!(figures.all(|figure| figure.is_finite() && figure >= 0.0), "{:?}", fit);
    }
}
