"""PromQL fragments that several panels share."""

SELECTED_RUNS = 'root=~"$root", run=~"$run"'
# 1 if every shard of every installation is scraped and has loaded its runs, else empty.
ALL_SHARDS_READY = (
    '(group(watcher_ready) unless on () (watcher_ready == 0 or up{job="trainer-watcher"} == 0'
    " or count by (job, namespace) (watcher_shards) < max by (job, namespace) (watcher_shards)))"
)


def set_labels(expression, **labels):
    """Return `expression` with the constant `labels` added to each series."""
    for name, value in labels.items():
        expression = f'label_replace({expression}, "{name}", "{value}", "", "")'
    return expression


def copy_label(expression, source, target, pattern="(.+)", replacement="$1"):
    """Return `expression` with `target` set to `replacement` where `source` matches `pattern`."""
    return f'label_replace({expression}, "{target}", "{replacement}", "{source}", "{pattern}")'


def aggregate_by_run(expression, *extra_labels):
    """Return `expression` without its target labels, which differ between shards and restarts."""
    return f"max by ({', '.join(['root', 'run', *extra_labels])}) ({expression})"


def select_run_metric(name, *extra_labels):
    """Return the metric `name` of the runs that the `root` and `run` variables select."""
    return aggregate_by_run(f"{name}{{{SELECTED_RUNS}}}", *extra_labels)


def select_last_in_range(selector):
    """Return the last value of `selector` in the dashboard's time range, at every step."""
    return f"last_over_time({selector}[$__range] @ end())"


RUNS_IN_RANGE = aggregate_by_run(select_last_in_range(f"trainer_run_info{{{SELECTED_RUNS}}}"))


def add_empty_state_row(expression):
    """Return `expression`, or one row whose `state` says whether its emptiness is reliable."""
    no_runs = set_labels(f"NaN * {ALL_SHARDS_READY}", state="no runs")
    return f"{expression} or on () {no_runs} or on () {set_labels('vector(NaN)', state='unknown')}"


def add_series_name(expression, runs, suffixed_runs=None):
    """Return `expression` with the label `series_name`: the run's name and an optional suffix.

    `runs` has the value 1 for each run, and `suffixed_runs` is its subset with a `suffix` label.
    By default, a name that occurs in several roots has the root as its suffix.
    """
    duplicates = f"{runs} and on (run) count by (run) ({runs}) > 1"
    suffixed_runs = suffixed_runs or copy_label(duplicates, "root", "suffix", replacement=" in $1")
    all_runs = f"{suffixed_runs} or on (root, run) {runs}"
    names = f'label_join({all_runs}, "series_name", "", "run", "suffix")'
    return f"({expression}) * on (root, run) group_left (series_name) {names}"
