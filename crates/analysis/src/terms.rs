//! The ledger's vocabulary.

use serde::Serialize;

macro_rules! terms {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        pub enum $name { $(#[serde(rename = $text)] $variant),* }

        impl $name {
            pub const COUNT: usize = [$($text),*].len();
            #[allow(dead_code, reason = "not every kind of term is listed anywhere")]
            pub const ALL: [Self; Self::COUNT] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }
    )*};
}

terms! {
    /// Where in a step its α was spent.
    Phase {
        Pickup = "pickup",
        Doorbell = "doorbell",
        Flight = "flight",
        Poll = "poll",
        Flush = "flush",
        Handoff = "handoff",
    }

    /// What the responsible thread was doing meanwhile.
    Cause {
        Running = "running",
        Preempted = "preempted",
        Throttled = "throttled",
        Wakeup = "wakeup",
        Migration = "migration",
        Irq = "irq",
        Tracer = "tracer",
        Unexplained = "unexplained",
    }

    /// Which ends of a hop were seen.
    Basis {
        OneWay = "one-way",
        SenderAck = "sender-ack",
        ReceiverOnly = "receiver-only",
    }
}

/// Adds without overflow, which the figures of a damaged or hostile trace could cause.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    *total = total.saturating_add(amount);
}
