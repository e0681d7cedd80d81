//! Macros for the C structs of the kernel's ABI and of libibverbs.

/// Declares structs of the kernel's ABI, each with its size. Padding must be spelt out.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $size:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C, packed)]
        pub struct $name { $(pub $field: $type),* }
        static_assertions::const_assert_eq!(size_of::<$name>(), $size);

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

/// Builds a struct from the fields in the braces, and from the listed fields of another struct.
macro_rules! copy_fields {
    ($from:expr => $to:ident { $($given:tt)* } $($field:ident)+) => {
        $to { $($field: $from.$field as _,)+ $($given)* }
    };
}

/// As `copy_fields`, for the fields that every form of a QP's attributes has.
macro_rules! copy_qp_fields {
    ($from:expr => $to:ident { $($given:tt)* }) => {
        copy_fields!($from => $to { $($given)*, ..Default::default() }
            qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
            qp_access_flags pkey_index en_sqd_async_notify max_rd_atomic max_dest_rd_atomic
            min_rnr_timer port_num timeout retry_cnt rnr_retry)
    };
}
