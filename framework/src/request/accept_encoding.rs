//! Content coding negotiation (RFC 9110, section 12.5.3).

use http::HeaderValue;

use super::media_type::{MediaType, split_list};
use crate::Incoming;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Coding {
    Gzip,
    Brotli,
    Zstd,
}

impl Coding {
    /// In ascending order of priority, which decides between equal weights.
    const ALL: [Self; 3] = [Self::Gzip, Self::Brotli, Self::Zstd];

    fn name(self) -> &'static str {
        ["gzip", "br", "zstd"][self as usize]
    }

    pub(crate) fn header_value(self) -> HeaderValue {
        HeaderValue::from_static(self.name())
    }
}

/// A set of codings, indexed by [`Coding`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CodingSet([bool; 3]);

impl CodingSet {
    pub(crate) fn with(mut self, coding: Coding, is_enabled: bool) -> Self {
        self.0[coding as usize] = is_enabled;
        self
    }

    /// The coding in this set with the highest weight in `Accept-Encoding`, or `None` if `identity`
    /// has a higher one.
    pub(crate) fn negotiate(self, incoming: &Incoming<'_>) -> Option<Coding> {
        let (mut weights, mut wildcard_weight, mut identity_weight) = ([None; 3], 0.0, 0.0);
        for item in split_list(incoming.header_values("accept-encoding")).map(MediaType::new) {
            let parse = |text: &[u8]| str::from_utf8(text).ok()?.parse::<f32>().ok();
            let weight = item
                .find_parameter("q")
                .map_or(1.0, |text| parse(&text).unwrap_or(0.0));
            if let Some(coding) = Coding::ALL
                .into_iter()
                .find(|coding| item.has_essence(coding.name()))
            {
                weights[coding as usize] = Some(weight);
            } else if item.has_essence("*") {
                wildcard_weight = weight;
            } else if item.has_essence("identity") {
                identity_weight = weight;
            }
        }
        let get_weight = |coding: &Coding| weights[*coding as usize].unwrap_or(wildcard_weight);
        let candidates = Coding::ALL
            .into_iter()
            .filter(|coding| self.0[*coding as usize]);
        candidates
            .filter(|coding| get_weight(coding) > 0.0 && get_weight(coding) >= identity_weight)
            .max_by(|a, b| get_weight(a).total_cmp(&get_weight(b)))
    }
}
