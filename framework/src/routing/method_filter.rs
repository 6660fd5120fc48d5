use http::Method;

/// The methods that a route can name, in the order of the `Allow` header.
pub(super) const METHODS: [&str; 9] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT",
];

/// The index of `method` in [`METHODS`], or `METHODS.len()` for an extension method.
#[inline]
pub(super) fn get_method_index(method: &Method) -> usize {
    match *method {
        Method::GET => 0,
        Method::HEAD => 1,
        Method::POST => 2,
        Method::PUT => 3,
        Method::PATCH => 4,
        Method::DELETE => 5,
        Method::OPTIONS => 6,
        Method::TRACE => 7,
        Method::CONNECT => 8,
        _ => METHODS.len(),
    }
}

/// A set of methods, for [`on`](super::on).
///
/// ```
/// use tambour::routing::{MethodFilter, on};
///
/// let save = on(MethodFilter::PUT.or(MethodFilter::PATCH), || "saved");
/// let app: tambour::Router = tambour::Router::new().route("/draft", save);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MethodFilter(u16);

impl MethodFilter {
    /// `GET`, and `HEAD` unless `HEAD` has its own handler.
    pub const GET: Self = Self(1 << 0);
    /// `HEAD`.
    pub const HEAD: Self = Self(1 << 1);
    /// `POST`.
    pub const POST: Self = Self(1 << 2);
    /// `PUT`.
    pub const PUT: Self = Self(1 << 3);
    /// `PATCH`.
    pub const PATCH: Self = Self(1 << 4);
    /// `DELETE`.
    pub const DELETE: Self = Self(1 << 5);
    /// `OPTIONS`.
    pub const OPTIONS: Self = Self(1 << 6);
    /// `TRACE`.
    pub const TRACE: Self = Self(1 << 7);
    /// `CONNECT`.
    pub const CONNECT: Self = Self(1 << 8);

    /// The union of both sets.
    #[must_use]
    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn contains_index(self, index: usize) -> bool {
        self.0 & (1 << index) != 0
    }
}

impl TryFrom<Method> for MethodFilter {
    type Error = NoMatchingMethodFilter;

    fn try_from(method: Method) -> Result<Self, NoMatchingMethodFilter> {
        match get_method_index(&method) {
            index if index < METHODS.len() => Ok(Self(1 << index)),
            _ => Err(NoMatchingMethodFilter(method)),
        }
    }
}

/// The method is not one of the nine standard ones.
#[derive(Debug)]
pub struct NoMatchingMethodFilter(Method);

impl NoMatchingMethodFilter {
    /// The method that has no filter.
    pub fn method(&self) -> &Method {
        &self.0
    }
}

impl std::fmt::Display for NoMatchingMethodFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} has no `MethodFilter`; route it with `any`", self.0)
    }
}

impl std::error::Error for NoMatchingMethodFilter {}
