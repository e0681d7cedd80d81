//! The control calls, by their names in verbs.

macro_rules! calls {
    ($($call:ident = $name:literal,)*) => {
        /// A control call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Call {
            $(#[doc = concat!("`ibv_", $name, "`")] $call,)*
        }

        impl Call {
            /// Every call.
            pub const ALL: &[Self] = &[$(Self::$call),*];

            /// The name, without `ibv_`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$call => $name,)*
                }
            }
        }
    };
}

calls! {
    OpenDevice = "open_device",
    QueryDevice = "query_device",
    QueryPort = "query_port",
    AllocPd = "alloc_pd",
    DeallocPd = "dealloc_pd",
    RegMr = "reg_mr",
    ReregMr = "rereg_mr",
    DeregMr = "dereg_mr",
    AllocMw = "alloc_mw",
    DeallocMw = "dealloc_mw",
    CreateAh = "create_ah",
    DestroyAh = "destroy_ah",
    CreateCompChannel = "create_comp_channel",
    CreateCq = "create_cq",
    ResizeCq = "resize_cq",
    DestroyCq = "destroy_cq",
    CreateSrq = "create_srq",
    ModifySrq = "modify_srq",
    QuerySrq = "query_srq",
    DestroySrq = "destroy_srq",
    CreateQp = "create_qp",
    ModifyQp = "modify_qp",
    QueryQp = "query_qp",
    DestroyQp = "destroy_qp",
}

impl Call {
    /// Whether the call destroys an object.
    pub fn is_teardown(self) -> bool {
        self.name().starts_with("de")
    }

    /// Whether the call allocates memory, for a new or a larger object.
    pub fn takes_memory(self) -> bool {
        !(self.is_teardown() || self.is_query() || matches!(self, Self::ModifyQp | Self::ModifySrq))
    }

    /// Whether the call only reads state.
    pub fn is_query(self) -> bool {
        self.name().starts_with("query")
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ibv_{}", self.name())
    }
}
