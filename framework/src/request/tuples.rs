//! A macro that repeats an implementation for every supported arity.

/// Calls `$apply!([T1, .., Tn] Last)` for n from 0 to 15.
macro_rules! for_each_arity {
    ($apply:ident) => {
        $crate::request::tuples::for_each_arity!($apply [] T1 T2 T3 T4 T5 T6 T7 T8 T9 T10 T11 T12 T13 T14 T15 T16);
    };
    ($apply:ident [$($head:ident)*]) => {};
    ($apply:ident [$($head:ident)*] $last:ident $($rest:ident)*) => {
        $apply!([$($head),*] $last);
        $crate::request::tuples::for_each_arity!($apply [$($head)* $last] $($rest)*);
    };
}

pub(crate) use for_each_arity;
