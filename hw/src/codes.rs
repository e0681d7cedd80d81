//! Macros shared by the layouts.

/// A one-byte hardware code. It is a newtype, not an enum, since a ring may hold any value.
macro_rules! code {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$item_doc])* pub const $item: Self = Self($value);)*

            /// The code with this value.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Whether the code has a name.
            pub const fn is_known(self) -> bool {
                matches!(self, $(Self::$item)|*)
            }

            /// The code's value.
            #[inline]
            pub const fn into_bits(self) -> u8 {
                self.0
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$item => f.write_str(stringify!($item)),)*
                    Self(other) => write!(f, "{other:#04x}"),
                }
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Asserts a layout's size and offsets, and converts it to and from the words of a ring.
macro_rules! layout {
    ($name:ident: $words:literal words $(, $field:ident @ $offset:literal)*) => {
        static_assertions::assert_eq_size!($name, [u64; $words]);
        $(static_assertions::const_assert_eq!(core::mem::offset_of!($name, $field), $offset);)*

        impl $name {
            /// Reads the layout from words copied out of a ring.
            #[inline]
            pub fn from_words(words: [u64; $words]) -> Self {
                zerocopy::transmute!(words)
            }

            /// The words to store in a ring.
            #[inline]
            pub fn to_words(self) -> [u64; $words] {
                zerocopy::transmute!(self)
            }
        }
    };
}
