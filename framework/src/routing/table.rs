//! The route table.
//!
//! A [`Table`] holds paths and their handlers, and panics on a conflict as each is added. Binding
//! it to the router's state gives a [`BoundTable`], which looks paths up: first in a direct-mapped
//! cache of the routes without parameters, then in matchit's tree. Both hold the [match
//! form](super::normalize) of each route.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use matchit::InsertError;

use super::MethodRouter;
use super::load_group::LoadGroups;
use super::method_routing::MethodDispatcher;
use super::normalize::route_to_match_form;
use super::route::Endpoint;
use crate::request::pattern::Pattern;

pub(super) struct Entry<S> {
    pub(super) path: String,
    /// Whether the entry also matches every path under `path`.
    pub(super) is_mount: bool,
    pub(super) nested_prefix: Option<String>,
    pub(super) methods: MethodRouter<S>,
    pub(super) location: &'static Location<'static>,
}

impl<S> Entry<S> {
    /// The patterns under which the tree holds this entry.
    fn list_patterns(&self) -> Vec<String> {
        let mut patterns = vec![self.path.clone()];
        if self.is_mount {
            let prefix = self.path.trim_end_matches('/');
            patterns.extend([format!("{prefix}/"), format!("{prefix}/{{*rest}}")]);
            patterns.dedup();
        }
        patterns
            .iter()
            .map(|pattern| route_to_match_form(pattern))
            .collect()
    }

    fn describe(&self) -> String {
        let kind = if self.is_mount {
            "the mount"
        } else {
            "the route"
        };
        format!("{kind} `{}` (added at {})", self.path, self.location)
    }
}

pub(super) struct Table<S> {
    pub(super) entries: Vec<Entry<S>>,
    tree: matchit::Router<usize>,
    index_by_pattern: BTreeMap<String, usize>,
}

impl<S: 'static> Table<S> {
    pub(super) fn new() -> Self {
        Self {
            entries: Vec::new(),
            tree: matchit::Router::new(),
            index_by_pattern: BTreeMap::new(),
        }
    }

    #[track_caller]
    pub(super) fn insert(&mut self, entry: Entry<S>) {
        let description = entry.describe();
        if let Some(&index) = self.index_by_pattern.get(&route_to_match_form(&entry.path))
            && !entry.is_mount
            && !self.entries[index].is_mount
        {
            let existing = &mut self.entries[index];
            if let Err(method) = existing.methods.try_merge(entry.methods) {
                panic!(
                    "{description} conflicts with {}: both handle {method}; remove one",
                    existing.describe()
                );
            }
            return;
        }
        for pattern in entry.list_patterns() {
            match self.tree.insert(&pattern, self.entries.len()) {
                Ok(()) => self.index_by_pattern.insert(pattern, self.entries.len()),
                Err(InsertError::Conflict { with }) => {
                    let existing = self
                        .index_by_pattern
                        .get(&with)
                        .and_then(|&index| self.entries.get(index));
                    let existing = existing.map_or_else(|| format!("`{with}`"), Entry::describe);
                    panic!(
                        "{description} conflicts with {existing}: a request could match both; change one, or \
                         give their parameters the same names"
                    );
                }
                Err(cause) => panic!("{description} is not valid: {cause}"),
            };
        }
        self.entries.push(entry);
    }

    pub(super) fn map_methods<S2>(
        self,
        transform: impl Fn(MethodRouter<S>) -> MethodRouter<S2>,
    ) -> Table<S2> {
        let transform = |Entry {
                             path,
                             is_mount,
                             nested_prefix,
                             methods,
                             location,
                         }| Entry {
            path,
            is_mount,
            nested_prefix,
            methods: transform(methods),
            location,
        };
        Table {
            entries: self.entries.into_iter().map(transform).collect(),
            tree: self.tree,
            index_by_pattern: self.index_by_pattern,
        }
    }

    pub(super) fn map<S2>(self, transform: impl Fn(Endpoint<S>) -> Endpoint<S2>) -> Table<S2> {
        self.map_methods(|methods| methods.map(&transform))
    }

    pub(super) fn bind(self, state: &Arc<S>, is_fallback: bool) -> BoundTable {
        let bind = |entry: Entry<S>| Target {
            pattern: Pattern::intern(&entry.path, entry.nested_prefix.as_deref(), is_fallback),
            dispatcher: entry.methods.bind(state),
            load_groups: LoadGroups::allocate(entry.is_mount),
        };
        let mut literal_cache = vec![None; LITERAL_CACHE_LEN];
        // A path with `%` is normalized before lookup, so only `search` may match it.
        let literals = self.index_by_pattern.into_iter();
        for (path, index) in literals.filter(|(path, _)| !path.contains(['{', '}', '%'])) {
            let slot = hash_path(&path);
            literal_cache[slot] = Some((path, index));
        }
        BoundTable {
            literal_cache,
            tree: self.tree,
            targets: self.entries.into_iter().map(bind).collect(),
        }
    }
}

impl<S> Clone for Table<S> {
    fn clone(&self) -> Self {
        let clone = |entry: &Entry<S>| Entry {
            path: entry.path.clone(),
            nested_prefix: entry.nested_prefix.clone(),
            methods: entry.methods.clone(),
            ..*entry
        };
        Self {
            entries: self.entries.iter().map(clone).collect(),
            tree: self.tree.clone(),
            index_by_pattern: self.index_by_pattern.clone(),
        }
    }
}

pub(super) struct Target {
    pub(super) pattern: &'static Pattern,
    pub(super) dispatcher: MethodDispatcher,
    pub(super) load_groups: LoadGroups,
}

/// A [`Table`] whose handlers are bound to their state.
pub(super) struct BoundTable {
    /// Routes without parameters, indexed by `hash_path`. A route that a collision evicted is still
    /// in `tree`. A hit takes 47 instructions instead of 267, which is 4% of a pipelined request.
    literal_cache: Vec<Option<(String, usize)>>,
    tree: matchit::Router<usize>,
    pub(super) targets: Vec<Target>,
}

const LITERAL_CACHE_LEN: usize = 256;

#[inline]
fn hash_path(path: &str) -> usize {
    let byte = |index: usize| usize::from(path.as_bytes().get(index).copied().unwrap_or(0));
    (path.len() * 67 + byte(path.len() / 2) * 13 + byte(path.len().wrapping_sub(1)))
        % LITERAL_CACHE_LEN
}

impl BoundTable {
    /// The target of `path`, if it is in the cache of routes without parameters.
    #[inline]
    pub(super) fn find_cached(&self, path: &str) -> Option<&Target> {
        let (literal, index) = self.literal_cache[hash_path(path)].as_ref()?;
        (literal == path).then(|| &self.targets[*index])
    }

    /// The target of `path`, which is in match form.
    pub(super) fn search(&self, path: &str) -> Option<&Target> {
        self.tree
            .at(path)
            .ok()
            .map(|found| &self.targets[*found.value])
    }
}
