// The summary badges in the header, the filter controls, and the list of scan errors.

import {
  $,
  createButton,
  createElement,
  createMutedText,
  createOptions,
  patchChildren,
} from "./dom.js";
import { formatCount, formatPlural } from "./format.js";
import { filterRuns, hasCriticalFinding, STATUS_ORDER } from "./runs.js";
import {
  FILTER_NAMES,
  LABEL_FILTER_PREFIX,
  scheduleRender,
  updateViewState,
  viewState,
} from "./view-state.js";

const MAX_INITIAL_ERRORS = 50;
const EMPTY_FILTERS = {
  ...Object.fromEntries(["search", ...FILTER_NAMES].map((name) => [name, ""])),
  labelFilters: {},
};
// The label, the CSS class, and the filters that a click sets.
const SUMMARY_BADGES = [
  ["broken", "critical", { finding: "broken", age: "recent" }],
  ["failed", "failed", { state: "failed", age: "recent" }],
  ["stalled", "stalled", { state: "stalled" }],
  ["unreadable", "warning", { state: "unreadable" }],
  ["with warnings", "warning", { finding: "warning", age: "recent" }],
  ["running", "running", { state: "running" }],
  ["broken earlier", "", { finding: "broken", age: "older" }],
  ["failed earlier", "", { state: "failed", age: "older" }],
];
// These values are listed first, in this order. The others follow alphabetically.
const FILTER_VALUE_ORDER = {
  state: STATUS_ORDER,
  finding: ["broken", "warning", "none"],
  age: ["recent", "older"],
};
const FINDING_FILTER_LABELS = {
  broken: "broken (any critical)",
  warning: "warnings only",
  none: "no findings",
};

let isErrorListExpanded = false;

/** Render the header's badges, and the count of critical and failed runs in the tab's title. */
export function renderSummary({ runs, ready, denied_runs: deniedRunCount }) {
  patchChildren(
    $("#summary"),
    createSummaryBadge(formatPlural(runs.length, "run") + (ready ? "" : " so far"), ""),
    SUMMARY_BADGES.map(([label, statusClass, filters]) => {
      const runCount = filterRuns(runs, filters).length;
      return (
        runCount && createSummaryBadge(`${formatCount(runCount)} ${label}`, statusClass, filters)
      );
    }),
    deniedRunCount &&
      createMutedText(`${formatPlural(deniedRunCount, "run")} hidden by file permissions`),
  );
  const alertCount = runs.filter(
    (run) => run.recent && (hasCriticalFinding(run) || run.state === "failed"),
  ).length;
  document.title = `${alertCount ? `(${alertCount}) ` : ""}trainer-watcher`;
}

/** Create a button that toggles `filters`. Without `filters`, it clears all filters. */
function createSummaryBadge(text, statusClass, filters) {
  const targetFilters = { ...EMPTY_FILTERS, ...filters };
  const isActive = Boolean(filters) && hasExactFilters(targetFilters);
  return createButton(
    {
      key: JSON.stringify(filters),
      class: `badge ${statusClass}`,
      "aria-pressed": `${isActive}`,
      title: filters?.age === "older" && "Idle for too long to trigger notifications",
      onclick: () => updateViewState(isActive ? EMPTY_FILTERS : targetFilters),
    },
    text,
  );
}

/** Return whether the view state has the search and filters of `filters`, and no label filter. */
function hasExactFilters(filters) {
  return (
    ["search", ...FILTER_NAMES].every((name) => viewState[name] === filters[name]) &&
    !Object.values(viewState.labelFilters).some(Boolean)
  );
}

/** Render the filter toolbar, followed by `extraControls`. */
export function renderFilters(runs, filteredRuns, extraControls) {
  const isFiltered = !hasExactFilters(EMPTY_FILTERS);
  const labelFilterNames = new Set([
    ...runs.flatMap((run) => Object.keys(run.labels).map((name) => LABEL_FILTER_PREFIX + name)),
    ...Object.keys(viewState.labelFilters),
  ]);
  const clearFilters = () => updateViewState(EMPTY_FILTERS);
  $("#filters").hidden = !runs.length;
  if ($("#search").value !== viewState.search) $("#search").value = viewState.search;
  patchChildren(
    $("#filter-controls"),
    [...FILTER_NAMES, ...[...labelFilterNames].sort()].map((name) =>
      createFilterSelect(name, runs),
    ),
    createElement(
      "span",
      { id: "run-count", role: "status" },
      createMutedText(
        isFiltered && `${formatCount(filteredRuns.length)} of `,
        formatPlural(runs.length, "run"),
      ),
    ),
    isFiltered && createButton({ key: "clear", onclick: clearFilters }, "Clear filters"),
    extraControls,
  );
}

/** Create the dropdown of filter `name`. An option's run count respects the other filters. */
function createFilterSelect(name, runs) {
  const isLabel = name.startsWith(LABEL_FILTER_PREFIX);
  const title = name.replace(LABEL_FILTER_PREFIX, "");
  const selectedValue = (isLabel ? viewState.labelFilters : viewState)[name] ?? "";
  const buildChanges = (value) =>
    isLabel ? { labelFilters: { ...viewState.labelFilters, [name]: value } } : { [name]: value };
  const availableValues = new Set(
    [...countFacetValues(runs, name).keys(), selectedValue].filter(Boolean),
  );
  const isOptional = ["owner", "age"].includes(name);
  if (isOptional && availableValues.size < 2 && !selectedValue) return undefined;

  const runCounts = countFacetValues(filterRuns(runs, { ...viewState, ...buildChanges("") }), name);
  const orderedValues = new Set([
    ...(FILTER_VALUE_ORDER[name] ?? []),
    ...[...availableValues].sort(),
  ]);
  const optionEntries = [...orderedValues]
    .filter((value) => availableValues.has(value))
    .map((value) => {
      const label = (name === "finding" && FINDING_FILTER_LABELS[value]) || value;
      return [value, `${label} (${formatCount(runCounts.get(value) ?? 0)})`];
    });
  const onchange = ({ target }) => updateViewState(buildChanges(target.value), name);
  return createElement(
    "select",
    { key: name, id: name, "aria-label": `Filter by ${title}`, onchange },
    createOptions([["", `Any ${title}`], ...optionEntries], selectedValue),
  );
}

function countFacetValues(runs, filterName) {
  const counts = new Map();
  for (const { facets } of runs) {
    for (const value of facets[filterName] ?? []) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  return counts;
}

export function renderErrors(errors) {
  const visibleErrors = isErrorListExpanded ? errors : errors.slice(0, MAX_INITIAL_ERRORS);
  const hiddenCount = errors.length - visibleErrors.length;
  const createErrorItem = ({ path, message }) =>
    createElement("li", { key: path }, createElement("code", {}, path), `: ${message}`);
  const onclick = () => {
    isErrorListExpanded = true;
    scheduleRender();
  };
  $("#errors").hidden = !errors.length;
  patchChildren(
    $("#errors"),
    createElement("summary", {}, `${formatPlural(errors.length, "path")} cannot be read or used`),
    createElement("ul", {}, visibleErrors.map(createErrorItem)),
    hiddenCount && createButton({ onclick }, `Show the other ${formatCount(hiddenCount)}`),
  );
}
