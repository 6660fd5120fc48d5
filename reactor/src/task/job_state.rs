//! What a running job knows of its own scheduling, and passes on to the tasks that it spawns.

use crate::scheduler::job::JobOptions;
use crate::scheduler::load_group::LoadGroupState;
use crate::scheduler::policy::Class;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Sets family flows apart from route flows, which are addresses.
const FAMILY_FLOW_BIT: u64 = 1 << 63;

/// A job and its descendants. They share one turn, so that spawning cannot crowd out other requests.
///
/// Sharing costs a lookup for each turn, so the first few members are exempt. Each spawn spends one
/// unit of its parent's credit and takes half of the rest along, so a family of any shape has a
/// bounded number of exempt members: a root's first seven children, and 64 in all.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Zero until the root first spawns.
    id: u64,
    credit: u8,
    shares_turn: bool,
}

impl Family {
    pub(crate) const ROOT: Family = Family {
        id: 0,
        credit: 64,
        shares_turn: false,
    };

    /// The flow that this member queues in, or zero.
    #[inline]
    pub(crate) fn get_flow(self) -> u64 {
        if self.shares_turn { self.id } else { 0 }
    }
}

/// The scheduler reads `class` and `family_flow` while the job is stopped, perhaps by preemption in
/// the middle of a write. So each is a cell of its own, which one store changes.
pub(crate) struct JobState {
    class: Cell<Class>,
    is_screening: Cell<bool>,
    family_flow: Cell<u64>,
    family: Cell<Family>,
    ready_time: Cell<MonotonicTime>,
    pub(crate) load_group: LoadGroupState,
}

impl Default for JobState {
    fn default() -> JobState {
        JobState {
            class: Cell::default(),
            is_screening: Cell::new(false),
            family_flow: Cell::new(0),
            family: Cell::new(Family::ROOT),
            ready_time: Cell::new(MonotonicTime(0)),
            load_group: LoadGroupState::default(),
        }
    }
}

impl JobState {
    #[inline]
    pub(crate) fn begin(&self, options: &JobOptions) {
        self.class.set(options.class);
        self.is_screening.set(options.is_screening);
        self.family_flow.set(options.family.get_flow());
        self.family.set(options.family);
        self.ready_time.set(options.ready_time);
    }

    #[inline]
    pub(crate) fn class(&self) -> Class {
        self.class.get()
    }

    #[inline]
    pub(super) fn set_class(&self, class: Class) {
        self.class.set(class);
    }

    #[inline]
    pub(crate) fn is_screening(&self) -> bool {
        self.is_screening.get()
    }

    #[inline]
    pub(crate) fn get_family_flow(&self) -> u64 {
        self.family_flow.get()
    }

    #[inline]
    pub(crate) fn ready_time(&self) -> MonotonicTime {
        self.ready_time.get()
    }

    #[inline]
    pub(super) fn get_family(&self) -> Family {
        self.family.get()
    }

    /// The family membership of a task that this job spawns.
    pub(super) fn add_child(&self) -> Family {
        static NEXT_ID: AtomicU64 = AtomicU64::new(FAMILY_FLOW_BIT);
        let mut parent = self.family.get();
        if parent.id == 0 {
            parent.id = NEXT_ID.fetch_add(1, Relaxed);
        }
        let child = Family {
            id: parent.id,
            credit: parent.credit.saturating_sub(1) / 2,
            shares_turn: parent.credit == 0,
        };
        parent.credit = parent.credit.saturating_sub(1) - child.credit;
        self.family.set(parent);
        child
    }
}
