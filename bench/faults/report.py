"""Prints what a storm did, and what its check found."""

import statistics
from collections import Counter, defaultdict

_AFTERMATH_S = 3  # a call may fail this long after a fault was undone


def report(storm, found, cpu_s):
    strikes, tasks = storm.strikes, found.endings.total()
    print(f"  {len(strikes):,} faults and {tasks:,} tasks in {storm.load_s / 60:.1f} minutes")
    faults = Counter(strike.kind for strike in strikes)
    archiving = {f"runs {ending}": n for ending, n in storm.archiver.runs.items()}
    archiving |= {"Results archived": found.archived, "ids sent again": len(storm.load.resent)}
    _print_counts("faults", faults)
    _print_counts("endings", found.endings)
    _print_counts("learning", storm.teacher.done)
    _print_counts("archiving", archiving)
    _print_counts("CPU seconds", {kind: round(seconds) for kind, seconds in cpu_s.items()})
    print(f"  Decisions: {found.decisions:,}")
    _print_unknown(strikes, faults, found.unknown)
    _print_times(strikes)
    for invariant, examples in found.broken.items():
        print(f"  BROKEN: {invariant}: {len(examples):,} times, as in {examples[:5]}")
    print(f"  invariants broken: {len(found.broken)}", flush=True)


def likely_cause(result, strikes):
    """Return the fault that most likely ended this task unknown, by its agent, error and times."""
    if not result.started_at:
        return None
    code, start = result.error.code, result.started_at.timestamp() - _AFTERMATH_S
    during = [each for each in strikes if each.overlaps(start, result.finished_at.timestamp())]
    if code == "dispatcher_lost":
        suspects = [each for each in during if each.target == "dispatcher" and each.how != "step"]
    else:
        suspects = [each for each in during if result.agent in each.agents]
    likeliest = "sicken" if code in ("http_error", "gateway_error") else "kill"
    return min(suspects, key=lambda each: each.how != likeliest, default=None)


def _print_counts(heading, counts):
    print(f"  {heading}: " + "; ".join(f"{n:,} {name}" for name, n in sorted(counts.items())))


def _print_unknown(strikes, faults, unknown):
    each = len(unknown) / max(1, len(strikes))
    had_run = sum(ran for _, ran in unknown)
    print(f"  unknown: {len(unknown):,}, or {each:.2f} for each fault; {had_run:,} had run")
    by_kind = defaultdict(Counter)
    for result, ran in unknown:
        cause = likely_cause(result, strikes)
        ending = f"{result.error.code}, {'ran' if ran else 'never ran'}"
        by_kind[cause.kind if cause else ""][ending] += 1
    for kind, endings in sorted(by_kind.items()):
        after = f"{kind}, {endings.total() / faults[kind]:.1f} each" if kind else "no known fault"
        _print_counts(f"unknown after {after}", endings)


def _print_times(strikes):
    """Print the times during which no other fault struck a coordinator or NATS."""
    stalling = [each for each in strikes if each.target in ("leader", "standby", "nats")]
    times_s = defaultdict(list)
    for strike in strikes:
        for what, took_s in (("takeover", strike.takeover_s), ("next Result", strike.stall_s)):
            span = strike.struck_at, strike.struck_at + (took_s or 0)
            if took_s and not any(each is not strike and each.overlaps(*span) for each in stalling):
                times_s[f"{what} after {strike.how} {strike.target}"].append(took_s)
    for name, each in sorted(times_s.items()):
        spread = f"median {statistics.median(each):.1f} s, most {max(each):.1f} s"
        print(f"  {name}: {spread} ({len(each)} times)")
