//! Reads the size of an NCCL transfer from its receiver's completion.

/// NCCL's largest send, from a registered buffer. A byte order that gives more is the wrong one.
const PLAUSIBLE_BYTES: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// What this queue pair carried.
    Piece(u64),
    /// What all the queue pairs of the transfer carried together.
    Whole(u64),
    Unknown,
}

impl Size {
    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Piece(one), Self::Piece(other)) => Self::Piece(one.saturating_add(other)),
            (Self::Unknown, _) | (_, Self::Unknown) => Self::Unknown,
            (Self::Whole(bytes), _) | (_, Self::Whole(bytes)) => Self::Whole(bytes),
        }
    }

    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Piece(bytes) | Self::Whole(bytes) => Some(bytes),
            Self::Unknown => None,
        }
    }
}

/// NCCL puts the size in the immediate: in host order up to 2.28, and big-endian since.
#[derive(Default)]
pub struct SizeReader {
    swapped: Option<bool>,
}

impl SizeReader {
    #[inline]
    pub fn read(&mut self, length: u32, immediate: u32) -> Size {
        let readings = [immediate, immediate.swap_bytes()];
        let fits = |bytes| if length > 0 { bytes == length } else { bytes <= PLAUSIBLE_BYTES };
        if let [plain, swapped] = readings.map(fits)
            && plain != swapped
        {
            self.swapped = Some(swapped);
        }
        match (length, immediate) {
            (0, 0) => Size::Piece(0),
            // A grouped receive: the length is that of the list of sizes.
            (_, 0) => Size::Unknown,
            // Adaptive routing: the data went in an earlier request, which has no completion here.
            (0, _) => self.swapped.map_or(Size::Unknown, |swapped| {
                Size::Whole(readings[usize::from(swapped)].into())
            }),
            _ => Size::Piece(length.into()),
        }
    }
}
