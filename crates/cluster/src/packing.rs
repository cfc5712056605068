//! Packs a chunk of stamps. Each column is its least value, and the rest in as few bytes as they need.

/// A time and two small numbers, whose meaning depends on the list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    pub time: u64,
    pub extras: [u32; 2],
}

const WORD: usize = size_of::<u64>();

pub fn pack(stamps: &[Stamp]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(stamps));
    put(&mut bytes, stamps.iter().map(|stamp| stamp.time));
    for extra in 0..2 {
        put(&mut bytes, stamps.iter().map(|stamp| stamp.extras[extra].into()));
    }
    // The last value is read as a whole word, like the others.
    bytes.extend([0; WORD]);
    bytes
}

fn put(bytes: &mut Vec<u8>, column: impl Iterator<Item = u64> + Clone) {
    let least = column.clone().min().unwrap_or(0);
    let spread = column.clone().max().unwrap_or(0) - least;
    let width = WORD - spread.leading_zeros() as usize / 8;
    bytes.extend(least.to_le_bytes());
    bytes.push(width as u8);
    for value in column {
        bytes.extend((value - least).to_le_bytes());
        bytes.truncate(bytes.len() - (WORD - width));
    }
}

/// Fills as many stamps as were packed.
pub fn unpack(bytes: &[u8], stamps: &mut [Stamp]) -> Option<()> {
    let mut rest = take(bytes, stamps, |stamp, value| stamp.time = value)?;
    for extra in 0..2 {
        rest = take(rest, stamps, |stamp, value| stamp.extras[extra] = value as u32)?;
    }
    Some(())
}

fn take<'a>(
    bytes: &'a [u8],
    stamps: &mut [Stamp],
    set: impl Fn(&mut Stamp, u64),
) -> Option<&'a [u8]> {
    let (least, rest) = bytes.split_first_chunk()?;
    let (&width, mut rest) = rest.split_first()?;
    let least = u64::from_le_bytes(*least);
    let mask = !u64::MAX.unbounded_shl(8 * u32::from(width));
    for stamp in stamps {
        set(stamp, least.wrapping_add(u64::from_le_bytes(*rest.first_chunk()?) & mask));
        rest = rest.get(width.into()..)?;
    }
    Some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_every_width_come_back() {
        for bits in 0..=u64::BITS {
            let spread = u64::MAX.unbounded_shr(bits);
            let stamps = [spread, 0, spread / 3].map(|value| Stamp {
                time: u64::MAX - value,
                extras: [value as u32, (value >> 32) as u32],
            });
            let mut unpacked = [Stamp::default(); 3];
            assert_eq!(unpack(&pack(&stamps), &mut unpacked), Some(()));
            assert_eq!(unpacked, stamps);
        }
    }

    #[test]
    fn stamps_microseconds_apart_take_a_third_of_their_size() {
        let stamp =
            |at: u32| Stamp { time: (1 << 50) + 9000 * u64::from(at), extras: [7 * at, u32::MAX] };
        let stamps = Vec::from_iter((0..256).map(stamp));
        assert!(3 * pack(&stamps).len() < size_of_val(&stamps[..]));
    }
}
