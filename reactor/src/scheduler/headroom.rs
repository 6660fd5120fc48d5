//! How much of each limited resource is left for the application's heap.
//!
//! Stacks could use up the address space, the mappings or the cgroup's memory, and the next
//! allocation would then abort the process or have it killed. So the pools stop growing earlier:
//!
//! | resource | `Low` with less free than | `Exhausted` with less than |
//! |---|---|---|
//! | `RLIMIT_AS`, `RLIMIT_DATA` | 1/4 of the limit | 1/8 |
//! | `vm.max_map_count` | 1/8 | 1/16 |
//! | the cgroup's memory, not counting page cache | 1/8 | 1/16 |

use crate::util::monotonic_time::MonotonicTime;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Up to this many coroutines a core, only the address space is checked. They cost about a megabyte,
/// and an application that fills its cgroup by itself must still serve.
const UNCHECKED_COROUTINES_PER_CORE: usize = 64;
const CGROUP_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// Counting 65,000 mappings takes tens of milliseconds, so it is done only near the limit, and then
/// only after this much time or growth.
const MAPPING_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAPPING_CHECK_GROWTH: usize = 256;
/// A stack and, before Linux 6.13, its guard.
const MAX_MAPPINGS_PER_COROUTINE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Headroom {
    /// No coroutine may be created.
    Exhausted,
    /// Only for tasks, which running requests may be waiting for.
    Low,
    Ample,
}

impl Headroom {
    fn from_usage(used: u64, limit: u64, margin: u64) -> Headroom {
        match limit.saturating_sub(used) {
            free if free < margin / 2 => Headroom::Exhausted,
            free if free < margin => Headroom::Low,
            _ => Headroom::Ample,
        }
    }
}

/// The process's memory in bytes.
pub(crate) struct MemoryUsage {
    mapped: u64,
    #[cfg_attr(not(native), expect(dead_code))]
    pub(crate) resident: u64,
    /// Private writable mappings, which `RLIMIT_DATA` applies to.
    data: u64,
}

/// Reads `/proc/self/statm`, without the allocator; `None` where there is no such file.
pub(crate) fn read_memory_usage() -> Option<MemoryUsage> {
    let mut buffer = [0; 160];
    let len = File::open("/proc/self/statm")
        .ok()?
        .read(&mut buffer)
        .ok()?;
    // SAFETY: `sysconf` has no preconditions.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let text = str::from_utf8(&buffer[..len]).ok()?;
    let get_field = |index| Some(text.split(' ').nth(index)?.parse::<u64>().ok()? * page_size);
    Some(MemoryUsage {
        mapped: get_field(0)?,
        resident: get_field(1)?,
        data: get_field(5)?,
    })
}

/// Judges `RLIMIT_AS` and `RLIMIT_DATA`. It uses no allocator, so the monitor may call it. The
/// margins are wide because glibc's `malloc` takes address space 64 MiB at a time.
pub(crate) fn measure_address_space() -> Headroom {
    let [mapped_limit, data_limit] = [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| {
        let (rlim_cur, rlim_max) = (libc::RLIM_INFINITY, libc::RLIM_INFINITY);
        let mut limit = libc::rlimit { rlim_cur, rlim_max };
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(resource, &mut limit) };
        #[allow(
            clippy::useless_conversion,
            reason = "`rlim_t` has 32 bits on some targets"
        )]
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(u64::from(limit.rlim_cur))
    });
    let Some(usage) = mapped_limit
        .or(data_limit)
        .and_then(|_| read_memory_usage())
    else {
        return Headroom::Ample;
    };
    let judge = |used, limit: Option<u64>| {
        limit.map_or(Headroom::Ample, |limit| {
            Headroom::from_usage(used, limit, limit / 4)
        })
    };
    judge(usage.mapped, mapped_limit).min(judge(usage.data, data_limit))
}

/// Measures every resource for the pool manager, and caches the costly readings.
#[derive(Default)]
pub(crate) struct HeadroomGauge {
    /// `None` until they are first needed.
    limits: Option<SystemLimits>,
    cgroup_reading: Option<(MonotonicTime, Headroom)>,
    mapping_reading: Option<MappingReading>,
}

struct SystemLimits {
    cgroups: Vec<MemoryCgroup>,
    max_map_count: Option<u64>,
}

#[derive(Clone, Copy)]
struct MappingReading {
    time: MonotonicTime,
    mapping_count: usize,
    coroutine_count: usize,
}

impl HeadroomGauge {
    pub(crate) fn measure(&mut self, coroutine_count: usize, core_count: usize) -> Headroom {
        let address_space = measure_address_space();
        if coroutine_count < UNCHECKED_COROUTINES_PER_CORE * core_count {
            return address_space;
        }
        let limits = self.limits.get_or_insert_with(|| {
            let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
            SystemLimits {
                cgroups: MemoryCgroup::find_limited(Path::new("/sys/fs/cgroup"), &memberships),
                max_map_count: read_number(Path::new("/proc/sys/vm/max_map_count")),
            }
        });
        let now = MonotonicTime::now();
        (self.cgroup_reading).take_if(|(time, _)| now - *time >= CGROUP_CHECK_INTERVAL);
        let &mut (_, memory) = self.cgroup_reading.get_or_insert_with(|| {
            let readings = limits.cgroups.iter().filter_map(MemoryCgroup::measure);
            (now, readings.min().unwrap_or(Headroom::Ample))
        });
        let mappings =
            (limits.max_map_count).map(|limit| self.measure_mappings(limit, coroutine_count, now));
        address_space
            .min(memory)
            .min(mappings.unwrap_or(Headroom::Ample))
    }

    fn measure_mappings(
        &mut self,
        limit: u64,
        coroutine_count: usize,
        now: MonotonicTime,
    ) -> Headroom {
        let estimate = |reading: &MappingReading| {
            let growth = coroutine_count.saturating_sub(reading.coroutine_count);
            let used = reading.mapping_count + growth * MAX_MAPPINGS_PER_COROUTINE;
            Headroom::from_usage(used as u64, limit, limit / 8)
        };
        self.mapping_reading.take_if(|reading| {
            let is_stale = now - reading.time >= MAPPING_CHECK_INTERVAL
                || coroutine_count.abs_diff(reading.coroutine_count) >= MAPPING_CHECK_GROWTH;
            is_stale && estimate(reading) != Headroom::Ample
        });
        let count_lines = |file| {
            BufReader::new(file)
                .split(b'\n')
                .map_while(Result::ok)
                .count()
        };
        estimate(self.mapping_reading.get_or_insert_with(|| MappingReading {
            time: now,
            mapping_count: File::open("/proc/self/maps").map_or(0, count_lines),
            coroutine_count,
        }))
    }
}

/// The names in a cgroup's directory: the limit, the usage, and the page cache's keys in `memory.stat`.
type CgroupNames = (&'static str, &'static str, [&'static str; 2]);

const CGROUP_V2: CgroupNames = (
    "memory.max",
    "memory.current",
    ["active_file", "inactive_file"],
);
const CGROUP_V1: CgroupNames = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ["total_active_file", "total_inactive_file"],
);

struct MemoryCgroup {
    directory: PathBuf,
    names: CgroupNames,
}

impl MemoryCgroup {
    /// The process's cgroups and their ancestors that have a memory limit. `memberships` is the text
    /// of `/proc/self/cgroup`. In a container the path may not exist, and its root is the cgroup.
    fn find_limited(mount_point: &Path, memberships: &str) -> Vec<MemoryCgroup> {
        let mut cgroups = Vec::new();
        for line in memberships.lines() {
            let (root, path, names) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", path] => (mount_point.to_owned(), path, CGROUP_V2),
                [_, "memory", path] => (mount_point.join("memory"), path, CGROUP_V1),
                _ => continue,
            };
            let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
            cgroups.extend(
                ancestors
                    .map(|path| root.join(path))
                    .map(|directory| MemoryCgroup { directory, names }),
            );
        }
        cgroups.retain(|cgroup| cgroup.read_limit().is_some());
        cgroups
    }

    /// Version 2 writes `max` for no limit, and version 1 a number near 2^63.
    fn read_limit(&self) -> Option<u64> {
        read_number(&self.directory.join(self.names.0)).filter(|&limit| limit < 1 << 62)
    }

    fn measure(&self) -> Option<Headroom> {
        let (limit, (_, usage_name, cache_keys)) = (self.read_limit()?, self.names);
        let usage = read_number(&self.directory.join(usage_name))?;
        let statistics = fs::read_to_string(self.directory.join("memory.stat")).ok()?;
        let entries = statistics.lines().filter_map(|line| line.split_once(' '));
        let cache_entries = entries.filter(|(key, _)| cache_keys.contains(key));
        let page_cache: u64 = cache_entries
            .filter_map(|(_, value)| value.parse::<u64>().ok())
            .sum();
        Some(Headroom::from_usage(
            usage.saturating_sub(page_cache),
            limit,
            limit / 8,
        ))
    }
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_is_judged_by_its_limited_ancestor_without_page_cache() {
        for (memberships, parent, unlimited, (limit_name, usage_name, [active, inactive])) in [
            ("0::/pod/app\n", "pod", "max", CGROUP_V2),
            (
                "5:cpu:/\n4:memory:/pod/app\n",
                "memory/pod",
                "9223372036854771712",
                CGROUP_V1,
            ),
        ] {
            let mount_point = tempfile::tempdir().unwrap();
            let parent = mount_point.path().join(parent);
            fs::create_dir_all(parent.join("app")).unwrap();
            fs::write(parent.join("app").join(limit_name), unlimited).unwrap();
            fs::write(parent.join(limit_name), "1600\n").unwrap();
            fs::write(parent.join(usage_name), "1600\n").unwrap();
            let cgroups = MemoryCgroup::find_limited(mount_point.path(), memberships);
            assert_eq!(cgroups.len(), 1);
            let measure_with_cache = |size: u64| {
                let statistics = format!("anon 700\n{active} {size}\n{inactive} {size}\n");
                fs::write(parent.join("memory.stat"), statistics).unwrap();
                cgroups[0].measure().unwrap()
            };
            let expected = [Headroom::Ample, Headroom::Low, Headroom::Exhausted];
            assert_eq!([100, 50, 49].map(measure_with_cache), expected);
        }
    }
}
