//! The two implementations behind each handle.

/// An object of the emulator, or its counterpart on a device that libibverbs drives.
///
/// It is not a trait object, so that a release build inlines posts and polls into the program. A debug
/// build does not, since it would compile much more slowly. The explicit tag takes one instruction to test.
#[derive(Clone, Debug)]
#[repr(u8)]
pub(super) enum ByBackend<E, V> {
    Emulated(E),
    Verbs(V),
}

/// Evaluates the same expression for either backend's object.
macro_rules! on_either {
    ($value:expr, $object:pat => $body:expr) => {
        match $value {
            $crate::api::backend::ByBackend::Emulated($object) => $body,
            $crate::api::backend::ByBackend::Verbs($object) => $body,
        }
    };
}

pub(super) use on_either;

impl<E, V> ByBackend<E, V> {
    /// The emulator's object, or an error that says that only the emulator has `what`.
    pub fn emulated(&self, what: &'static str) -> crate::Result<&E> {
        match self {
            Self::Emulated(object) => Ok(object),
            Self::Verbs(_) => Err(crate::Error::EmulatorOnly(what)),
        }
    }

    pub fn verbs(&self) -> Option<&V> {
        match self {
            Self::Emulated(_) => None,
            Self::Verbs(object) => Some(object),
        }
    }
}
