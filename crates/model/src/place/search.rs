//! Looks for the order of GPUs that costs least.

/// Up to this many, every order is tried.
const MAX_FOR_ALL_ORDERS: usize = 8;

/// The cheapest order of `0..count` found in about `tries`, and whether none can be cheaper.
pub fn cheapest_order<C: PartialOrd>(
    count: usize,
    tries: usize,
    mut cost: impl FnMut(&[usize]) -> C,
) -> (Vec<usize>, bool) {
    let mut order: Vec<_> = (0..count).collect();
    let mut best = (cost(&order), order.clone());
    let mut offer = |order: &[usize]| {
        let cost = cost(order);
        let is_better = cost < best.0;
        if is_better {
            best = (cost, order.to_vec());
        }
        is_better
    };
    let is_exhaustive = count <= MAX_FOR_ALL_ORDERS && (1..=count).product::<usize>() <= tries;
    if is_exhaustive {
        while advance(&mut order) {
            offer(&order);
        }
    } else {
        climb(order, tries, offer);
    }
    (best.1, is_exhaustive)
}

/// The next order as a dictionary has them, so that a tie goes to the one that changes least early.
fn advance(order: &mut [usize]) -> bool {
    let Some(pivot) = order.windows(2).rposition(|pair| pair[0] < pair[1]) else { return false };
    let larger = order.iter().rposition(|it| *it > order[pivot]).unwrap_or(pivot);
    order.swap(pivot, larger);
    order[pivot + 1..].reverse();
    true
}

/// Swaps mend groups, and reversals untangle rings. Each undoes itself.
fn climb(mut order: Vec<usize>, mut tries: usize, mut offer: impl FnMut(&[usize]) -> bool) {
    let moves: [fn(&mut [usize]); 2] = [|span| span.swap(0, span.len() - 1), |span| span.reverse()];
    let (count, mut has_improved) = (order.len(), true);
    while std::mem::take(&mut has_improved) {
        for (first, last) in (0..count).flat_map(|last| (0..last).map(move |first| (first, last))) {
            for change in moves {
                let Some(left) = tries.checked_sub(1) else { return };
                tries = left;
                change(&mut order[first..=last]);
                match offer(&order) {
                    true => has_improved = true,
                    false => change(&mut order[first..=last]),
                }
            }
        }
    }
}
