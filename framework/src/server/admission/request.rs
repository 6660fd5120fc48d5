//! One request's way through the stages of the policy's model. Until it runs, it holds no coroutine.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use tambour_reactor::{
    MonotonicTime, Priority, QueueOptions, get_core_load, is_screening, set_load_group,
};

use super::policy::Decision;
use super::wait_queue::WaiterId;
use super::{Controller, Notifier, RequestClass, lock};
use crate::refusal::RefusalReason;

/// Waiting requests hold memory, so they expire after this long while resources are short. A request
/// in the scheduler's queue is polled this often, to notice a shortage or a reset.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the owner of a [`PendingRequest`] does next.
pub(in crate::server) enum Step {
    Start,
    /// Release the coroutine, and poll again after a wake or when the peer closes.
    Suspend,
    /// Release the coroutine, and poll again from a job with these options.
    Enqueue(QueueOptions),
    Refuse(RefusalReason),
}

#[derive(Clone, Copy)]
enum Stage {
    /// The policy has no record of the request.
    Unrecorded,
    Waiting,
    Starting {
        is_provisional: bool,
    },
    Running,
}

/// A request that could not start at once. Drop it when the request has ended or was abandoned.
pub(in crate::server) struct PendingRequest {
    controller: Arc<Controller>,
    class: RequestClass,
    notifier: Arc<Notifier>,
    stage: Stage,
    /// Its position in the queue, and when it arrived by the policy's clock.
    arrival: Option<(WaiterId, Duration)>,
    closed_at: Option<Duration>,
}

impl PendingRequest {
    pub(in crate::server) fn new(
        controller: &Arc<Controller>,
        class: RequestClass,
        waker: Waker,
    ) -> Self {
        let decision = Mutex::new(None);
        Self {
            controller: controller.clone(),
            class,
            notifier: Arc::new(Notifier { decision, waker }),
            stage: Stage::Unrecorded,
            arrival: None,
            closed_at: None,
        }
    }

    /// Call it from the job that would run the request, until it returns `Start` or `Refuse`.
    pub(in crate::server) fn poll(&mut self, is_peer_closed: bool) -> Step {
        if self.class.priority == Priority::High {
            return match is_screening() {
                true => Step::Enqueue(self.get_queue_options(MonotonicTime::NEVER)),
                false => Step::Start,
            };
        }
        loop {
            match self.stage {
                Stage::Unrecorded => self.enqueue(),
                Stage::Waiting => match self.take_decision() {
                    Some(Decision::Start { is_provisional }) => {
                        self.stage = Stage::Starting { is_provisional };
                    }
                    Some(Decision::Refuse(reason)) => {
                        self.stage = Stage::Unrecorded;
                        return Step::Refuse(reason);
                    }
                    None if is_peer_closed => return self.mark_closed(),
                    None => return Step::Suspend,
                },
                Stage::Starting { .. } if is_screening() => return self.wait_for_turn(),
                Stage::Starting { is_provisional } => self.confirm_start(is_provisional),
                Stage::Running => return Step::Start,
            }
        }
    }

    #[cfg(feature = "http2")]
    pub(in crate::server) fn is_suspended(&self) -> bool {
        matches!(self.stage, Stage::Waiting) && lock(&self.notifier.decision).is_none()
    }

    fn take_decision(&self) -> Option<Decision> {
        lock(&self.notifier.decision).take()
    }

    /// A request that enqueues again keeps its position.
    fn enqueue(&mut self) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        self.stage = Stage::Waiting;
        self.controller.update_policy(|policy, load| {
            let create_arrival = || (NEXT_ID.fetch_add(1, Relaxed), load.now);
            let arrival = *self.arrival.get_or_insert_with(create_arrival);
            policy.enqueue(self.class.load_group, arrival, self.notifier.clone(), load);
        });
    }

    fn mark_closed(&mut self) -> Step {
        if let Some((id, _)) = self.arrival {
            self.controller.update_policy(|policy, load| {
                let closed_at = *self.closed_at.get_or_insert(load.now);
                policy.mark_closed(self.class.load_group, id, closed_at);
            });
        }
        Step::Suspend
    }

    fn confirm_start(&mut self, is_provisional: bool) {
        let group = self.class.load_group;
        let can_run = (self.controller)
            .update_policy(|policy, load| policy.confirm_start(group, is_provisional, load));
        self.stage = match can_run {
            true => Stage::Running,
            false => Stage::Unrecorded,
        };
    }

    /// Joins the scheduler's queue, unless the wait has expired.
    fn wait_for_turn(&mut self) -> Step {
        let arrived_at = self.arrival.map_or(Duration::ZERO, |(_, time)| time);
        let age = self.controller.created_at.elapsed() - arrived_at;
        let remaining = self.controller.queue_timeout.saturating_sub(age);
        let reason = if age >= SHORTAGE_TIMEOUT && get_core_load().is_resource_short {
            RefusalReason::ResourceShortage
        } else if remaining.is_zero() {
            RefusalReason::QueueTimeout
        } else {
            let deadline = MonotonicTime::now() + remaining.min(SHORTAGE_TIMEOUT);
            return Step::Enqueue(self.get_queue_options(deadline));
        };
        self.release_capacity();
        Step::Refuse(reason)
    }

    fn get_queue_options(&self, deadline: MonotonicTime) -> QueueOptions {
        QueueOptions {
            priority: self.class.priority,
            flow: self.class.load_group.into(),
            deadline,
        }
    }

    fn release_capacity(&mut self) {
        let (group, stage) = (self.class.load_group, self.stage);
        self.stage = Stage::Unrecorded;
        match stage {
            Stage::Unrecorded => return,
            // Leave the computing count first, so that the successor sees the capacity.
            Stage::Running => set_load_group(0),
            _ => {}
        }
        self.controller.update_policy(|policy, load| {
            match (stage, self.take_decision(), self.arrival) {
                (Stage::Running, ..) => policy.finish(group, load),
                (Stage::Starting { .. }, ..) | (_, Some(Decision::Start { .. }), _) => {
                    policy.cancel_start(group, load);
                }
                (_, None, Some((id, _))) => drop(policy.cancel_wait(group, id, load.now)),
                _ => {}
            }
        });
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.release_capacity();
    }
}
