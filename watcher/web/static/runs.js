// Derived properties of a run: its label, its status badges and its filter facets.

import { createBadge } from "./dom.js";
import { FILTER_NAMES, LABEL_FILTER_PREFIX } from "./view-state.js";

// In order of urgency.
export const STATUS_ORDER = [
  "failed",
  "stalled",
  "unreadable",
  "running",
  "stopped",
  "finished",
  "abandoned",
];

/**
 * Add `id`, `label` and `facets` to each run of `snapshot`, and return `snapshot`.
 *
 * Runs that share a name also get `rootLabel`, the part of the root's path that distinguishes them.
 */
export function annotateSnapshot(snapshot) {
  const runsByName = Map.groupBy(snapshot.runs, ({ run }) => run);
  const prefixLength = countCommonPathSegments(snapshot.roots);
  for (const run of snapshot.runs) {
    const hasDuplicateName = runsByName.get(run.run).length > 1;
    run.id = JSON.stringify([run.root, run.run]);
    run.rootLabel =
      hasDuplicateName && (run.root.split("/").slice(prefixLength).join("/") || run.root);
    run.label = run.rootLabel ? `${run.run} (${run.rootLabel})` : run.run;
    run.facets = computeFacets(run);
  }
  // Recent runs come first, so that old failures do not push running jobs out of view.
  snapshot.runs.sort((left, right) => right.recent - left.recent);
  return snapshot;
}

/** Return the number of leading segments that all `paths` have in common. */
function countCommonPathSegments(paths) {
  const [firstPath = [], ...otherPaths] = paths.map((path) => path.split("/"));
  return firstPath.findIndex(
    (segment, index) =>
      index === firstPath.length - 1 || otherPaths.some((path) => path[index] !== segment),
  );
}

export const hasCriticalFinding = (run) =>
  run.findings.some(({ severity }) => severity === "critical");

export const isUnreadable = (run) => run.faults.some(({ kind }) => kind === "unreadable");

/** Return the state and error kinds of `run`. An unreadable run is not known to be running. */
export function getStatuses(run) {
  const errorKinds = new Set(run.faults.map(({ kind }) => kind));
  const omitsState = run.state === "running" && isUnreadable(run);
  return omitsState ? [...errorKinds] : [run.state, ...errorKinds];
}

/** Return the CSS class that colors `status`. Green requires a run without a critical finding. */
export function getStatusClass(run, status) {
  if (status !== run.state) return "warning";
  return status === "running" && hasCriticalFinding(run) ? "" : status;
}

export const createStatusBadges = (run) =>
  getStatuses(run).map((status) => createBadge(status, getStatusClass(run, status)));

/** Return, for each filter name, the filter values that match `run`. */
function computeFacets(run) {
  const severity = hasCriticalFinding(run) ? "broken" : run.findings.length ? "warning" : "none";
  return {
    state: getStatuses(run),
    finding: [severity, ...run.findings.map(({ kind }) => kind)],
    owner: [run.owner],
    age: [run.recent ? "recent" : "older"],
    ...Object.fromEntries(
      Object.entries(run.labels).map(([name, value]) => [LABEL_FILTER_PREFIX + name, [value]]),
    ),
  };
}

/** Return the `runs` that match every filter, and every term of `filters.search`. */
export function filterRuns(runs, filters) {
  const searchTerms = (filters.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const activeFilters = [
    ...FILTER_NAMES.map((name) => [name, filters[name]]),
    ...Object.entries(filters.labelFilters ?? {}),
  ].filter(([, value]) => value);
  return runs.filter(
    (run) =>
      activeFilters.every(([name, value]) => run.facets[name]?.includes(value)) &&
      searchTerms.every((term) => buildSearchText(run).includes(term)),
  );
}

function buildSearchText(run) {
  const findingTerms = run.findings.map(({ kind, severity }) => `${kind} ${severity}`);
  const criticalTerm = hasCriticalFinding(run) ? "broken" : "";
  const labelTerms = Object.entries(run.labels).map(([name, value]) => `${name}=${value}`);
  return [run.label, run.owner, ...getStatuses(run), criticalTerm, ...findingTerms, ...labelTerms]
    .join(" ")
    .toLowerCase();
}
