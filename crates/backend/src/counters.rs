//! What a device has done.

use serde::{Deserialize, Serialize};
use std::ops::AddAssign;

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[serde(default)]
        #[repr(C)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

counters! {
    /// Messages that succeeded in one direction.
    Traffic {
        /// SENDs, datagrams included.
        sends: u64,
        /// RDMA WRITEs.
        writes: u64,
        /// RDMA READs.
        reads: u64,
        /// Atomics.
        atomics: u64,
        /// Their payload.
        bytes: u64,
    }
}

counters! {
    /// A device's totals since it was opened.
    Counters {
        /// Requests that this device made.
        requested: Traffic,
        /// Requests that this device served.
        served: Traffic,
        /// Of those requested, the ones done on a peer's shared region, which it never served.
        direct: u64,
        /// RNR NAKs that this device got.
        rnr_naks_received: u64,
        /// RNR NAKs that this device gave.
        rnr_naks_sent: u64,
        /// Resends to a silent peer.
        retries: u64,
        /// Datagrams that were not delivered.
        datagrams_dropped: u64,
        /// RoCE packets sent.
        packets_sent: u64,
        /// RoCE packets that have come.
        packets_received: u64,
        /// Of those, the ones that were damaged, malformed or for no QP that would have them.
        packets_rejected: u64,
        /// QPs that stopped for a reason other than being told to.
        failures: u64,
        /// Times that the background thread stood in for the program.
        wakeups: u64,
        /// Of the WRITEs requested, the ones that reached a sleeping peer through the kernel.
        inlet_writes: u64,
    }
}
