//! The active rules, and the seeded choice of the calls on which they fire.

use super::rule::{Action, READ_CALLS, Rule, WRITE_CALLS, is_supported_call};
use crate::support::call::Call;
use crate::support::descriptor::Descriptor;
use slab::Slab;
use std::cell::LazyCell;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use tambour_reactor::{Handle, RuntimeId, metrics};

static ACTIVE_RULES: RwLock<Slab<ActiveRule>> = RwLock::new(Slab::new());
/// Lets hooks skip the lock while [`ACTIVE_RULES`] is empty.
static HAS_ACTIVE_RULES: AtomicBool = AtomicBool::new(false);
static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);

/// A set of rules, with the seed for their probabilities.
///
/// Whether a rule fires on its n-th matching call depends only on the seed, the rule's index and n.
/// So a program that makes the same calls in the same order gets the same faults.
#[derive(Clone, Debug)]
#[must_use = "rules do nothing until `inject` is called"]
pub struct Faults {
    seed: u64,
    runtime_id: Option<RuntimeId>,
    rules: Vec<Rule>,
}

/// Keeps rules active until it is dropped.
#[derive(Debug)]
#[must_use = "the faults end when this is dropped"]
pub struct Injection {
    /// Keys in [`ACTIVE_RULES`], in the order that the rules were added.
    keys: Vec<usize>,
}

struct ActiveRule {
    rule: Rule,
    runtime_id: Option<RuntimeId>,
    seed: u64,
    /// The order of activation, which the slab's reused keys do not preserve.
    sequence: u64,
    match_count: AtomicU64,
    fire_count: AtomicU64,
}

impl Faults {
    /// An empty set of rules.
    pub fn seeded(seed: u64) -> Faults {
        Faults {
            seed,
            runtime_id: None,
            rules: Vec::new(),
        }
    }

    /// Adds a rule. If several fire on one call, their delays add up and the first error applies.
    pub fn rule(mut self, rule: Rule) -> Faults {
        self.rules.push(rule);
        self
    }

    /// Limits every rule to the handlers and tasks of one server, so that tests can run in parallel.
    /// `server` is a `&ServerHandle`, before `serve` or during it, or a `&Runtime` or its `&Handle`.
    pub fn server(mut self, server: impl Into<RuntimeId>) -> Faults {
        self.runtime_id = Some(server.into());
        self
    }

    /// Activates the rules, in addition to any that are already active. Without
    /// [`server`](Self::server), they apply to the whole process.
    ///
    /// # Errors
    ///
    /// If a rule is invalid, or if tasks run on OS threads, whose calls are not intercepted.
    pub fn inject(self) -> io::Result<Injection> {
        if metrics::uses_thread_backend() {
            let message = "cannot inject faults: tasks run on OS threads, not in coroutines";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        for (number, rule) in (1..).zip(&self.rules) {
            rule.validate().map_err(|reason| {
                io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!("fault rule {number}: {reason}"),
                )
            })?;
        }
        let active_rules = (1..).zip(self.rules).map(|(number, rule)| ActiveRule {
            rule,
            runtime_id: self.runtime_id,
            seed: generate_random(self.seed, number),
            sequence: NEXT_SEQUENCE.fetch_add(1, Relaxed),
            match_count: AtomicU64::new(0),
            fire_count: AtomicU64::new(0),
        });
        let keys = update_rules(|rules| active_rules.map(|rule| rules.insert(rule)).collect());
        Ok(Injection { keys })
    }
}

impl Injection {
    /// How many times each rule has fired, in the order that the rules were added.
    pub fn struck(&self) -> Vec<u64> {
        let rules = read_rules();
        self.keys
            .iter()
            .map(|&key| rules[key].fire_count.load(Relaxed))
            .collect()
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        update_rules(|rules| self.keys.iter().for_each(|&key| drop(rules.remove(key))));
    }
}

fn read_rules() -> RwLockReadGuard<'static, Slab<ActiveRule>> {
    ACTIVE_RULES.read().unwrap_or_else(PoisonError::into_inner)
}

fn update_rules<T>(update: impl FnOnce(&mut Slab<ActiveRule>) -> T) -> T {
    let mut rules = ACTIVE_RULES.write().unwrap_or_else(PoisonError::into_inner);
    let result = update(&mut rules);
    HAS_ACTIVE_RULES.store(!rules.is_empty(), Relaxed);
    result
}

/// The number at `index` in SplitMix64's sequence for `seed`, computed without its predecessors.
fn generate_random(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl ActiveRule {
    /// Counts a matching call, and returns whether the rule fires on it.
    fn record_match(&self) -> bool {
        let index = self.match_count.fetch_add(1, Relaxed);
        let sample = (generate_random(self.seed, index + 1) >> 11) as f64 / (1_u64 << 53) as f64;
        let increment = |count| (count < self.rule.max_fire_count).then(|| count + 1);
        index >= self.rule.skip_count
            && sample < self.rule.probability
            && self
                .fire_count
                .try_update(Relaxed, Relaxed, increment)
                .is_ok()
    }
}

/// Calls `apply` with the action and the sequence number of each rule that fires on `call`. Only
/// rules whose action `is_applicable` count the call as a match.
#[inline]
pub(super) fn match_rules(
    call: Call,
    find_peer: impl FnOnce() -> Option<SocketAddr>,
    is_applicable: impl Fn(Action) -> bool,
    mut apply: impl FnMut(Action, u64),
) {
    let get_descriptor = || Descriptor::new(call.fd);
    if !HAS_ACTIVE_RULES.load(Relaxed)
        || !is_supported_call(call.name)
        || get_descriptor().is_ok_and(Descriptor::is_standard_stream)
    {
        return;
    }
    let is_connect = call.name == "connect";
    let peer = LazyCell::new(find_peer);
    let runtime_id = LazyCell::new(|| Handle::current().as_ref().map(RuntimeId::from));
    let is_network_call =
        LazyCell::new(|| is_connect || get_descriptor().is_ok_and(Descriptor::is_network_socket));
    for (_, active_rule) in read_rules().iter() {
        let rule = &active_rule.rule;
        let matches_on_network = match rule.calls.is_empty() && rule.network_calls.is_empty() {
            true => {
                is_connect || READ_CALLS.contains(&call.name) || WRITE_CALLS.contains(&call.name)
            }
            false => rule.network_calls.contains(&call.name),
        };
        if (rule.route.as_deref()).is_none_or(|route| metrics::get_task_label() == Some(route))
            && (rule.calls.iter().any(|name| name == call.name)
                || matches_on_network && *is_network_call)
            && active_rule
                .runtime_id
                .is_none_or(|expected| *runtime_id == Some(expected))
            && rule.peer.is_none_or(|expected| *peer == Some(expected))
            && is_applicable(rule.action)
            && active_rule.record_match()
        {
            apply(rule.action, active_rule.sequence);
        }
    }
}
