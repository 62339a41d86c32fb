// The run table.

import { addMetricColumn, buildColumns, isDescending, sortRuns } from "./columns.js";
import {
  $,
  createButton,
  createElement,
  createMutedText,
  createPicker,
  insertWordBreaks,
  patchChildren,
} from "./dom.js";
import { renderFilters } from "./filters.js";
import { formatCount } from "./format.js";
import { createSparkline } from "./plot.js";
import { ResponseCache } from "./response-cache.js";
import { filterRuns } from "./runs.js";
import {
  deselectRuns,
  getRunColor,
  MAX_SELECTED_RUNS,
  scheduleRender,
  selectRuns,
  updateViewState,
  viewState,
} from "./view-state.js";

const PAGE_SIZE = 100; // In rows. Pagination keeps rendering fast with thousands of runs.
const MAX_SPARKLINE_POINTS = 40;

const sparklineCache = new ResponseCache("history", (points) => points, { isLowPriority: true });
let rowLimit = PAGE_SIZE;

export function renderTable(snapshot) {
  const filteredRuns = filterRuns(snapshot.runs, viewState);
  const createRunSparkline = (run) => createSparkline(sparklineEntryByRun.get(run).data ?? []);
  const columns = buildColumns(snapshot, filteredRuns, createRunSparkline);
  const sortColumn = columns.find(({ id }) => id === viewState.sortColumnId);
  const sortedRuns = sortRuns(filteredRuns, sortColumn);
  const visibleRuns = sortedRuns.slice(0, rowLimit);
  const sparklineEntries = sparklineCache.getEntries(visibleRuns, snapshot.serverTime, (run) => ({
    key: run.lead[0].key,
    max_points: MAX_SPARKLINE_POINTS,
  }));
  const sparklineEntryByRun = new Map(
    visibleRuns.map((run, index) => [run, sparklineEntries[index]]),
  );

  const hasRows = sortedRuns.length > 0;
  const tableControls = hasRows && [
    createSelectAllButton(sortedRuns),
    createPicker("add-column", "Add a column", snapshot.keys ?? [], addMetricColumn),
  ];
  renderFilters(snapshot.runs, sortedRuns, tableControls);
  $("#empty").hidden = hasRows;
  patchChildren($("#empty"), !hasRows && createEmptyState(snapshot));

  const headerCells = columns.map((column) => createHeaderCell(column, sortedRuns[0]));
  const rows = visibleRuns.map((run) => createRow(run, columns));
  const hiddenCount = sortedRuns.length - visibleRuns.length;
  $("#runs").hidden = !hasRows;
  patchChildren(
    $("#runs"),
    createElement(
      "table",
      {},
      createElement("thead", {}, createElement("tr", {}, headerCells)),
      createElement("tbody", {}, rows),
    ),
    hiddenCount &&
      createButton(
        { id: "show-more", onclick: showNextPage },
        `Show more (${formatCount(hiddenCount)} left)`,
      ),
  );
}

function showNextPage() {
  rowLimit += PAGE_SIZE;
  scheduleRender();
}

function createSelectAllButton(runs) {
  const unselectedCount = runs.filter((run) => !getRunColor(run)).length;
  if (!unselectedCount) {
    return createButton({ id: "select-all", onclick: () => deselectRuns(runs) }, "Deselect all");
  }
  const capacity = MAX_SELECTED_RUNS - viewState.selections.length;
  return createButton(
    {
      id: "select-all",
      title: `The charts show up to ${MAX_SELECTED_RUNS} runs`,
      disabled: !capacity,
      onclick: () => selectRuns(runs),
    },
    unselectedCount <= capacity
      ? `Select all ${formatCount(runs.length)}`
      : `Select the first ${capacity}`,
  );
}

/** Create a sortable header. Clicks cycle through best first, worst first and the default order. */
function createHeaderCell(column, firstRun) {
  const isSorted = column.id === viewState.sortColumnId;
  const direction =
    isSorted && firstRun && (isDescending(column, firstRun) ? "descending" : "ascending");
  const onclick = ({ target }) => {
    if (target.closest("select, .icon-button")) return;
    const resetsSort = isSorted && viewState.isSortReversed;
    updateViewState({
      sortColumnId: resetsSort ? "" : column.id,
      isSortReversed: isSorted && !resetsSort,
    });
  };
  const key = column.elementKey ?? column.id;
  const title = column.isHyperparameter ? insertWordBreaks(column.title) : column.title;
  return createElement(
    "th",
    { key, class: getCellClass(column), "aria-sort": direction, onclick },
    createButton({ class: "sort-button" }, title),
    column.controls,
  );
}

const getCellClass = ({ isNumeric, isHyperparameter }) =>
  [isNumeric && "numeric", isHyperparameter && "hyperparameter"].filter(Boolean).join(" ");

function createRow(run, [, ...dataColumns]) {
  const color = getRunColor(run);
  const onclick = ({ target }) => {
    // A click on the label is dispatched again from its checkbox. A click that ends a text
    // selection must not toggle the run.
    const isTextSelected = !getSelection().isCollapsed && target.contains(getSelection().focusNode);
    if (!target.matches("input") && (target.closest("label") || isTextSelected)) return;
    (color ? deselectRuns : selectRuns)([run]);
  };
  const checkbox = createElement("input", {
    type: "checkbox",
    checked: Boolean(color),
    style: color && `accent-color: ${color}`,
  });
  const runName = createElement(
    "span",
    { class: "run-name" },
    insertWordBreaks(run.run),
    run.rootLabel && createMutedText(" ", insertWordBreaks(run.rootLabel)),
  );
  const title = `${run.path} (${run.owner})`;
  return createElement(
    "tr",
    { key: run.id, onclick },
    createElement("td", {}, createElement("label", { title }, checkbox, runName)),
    dataColumns.map((column) => createDataCell(column, run)),
  );
}

function createDataCell(column, run) {
  // In the narrow layout the headers are not above the cells, so each number needs a label.
  const label = column.isNumeric && column.id !== "latest" && (column.cellLabel ?? column.title);
  const attributes = { class: getCellClass(column), "data-label": label };
  return createElement("td", attributes, column.createCell(run));
}

function createEmptyState(snapshot) {
  if (snapshot.runs.length) {
    const filterText = viewState.search ? `“${viewState.search}”` : "these filters";
    return createElement("h2", {}, `No run matches ${filterText}`);
  }
  const createHint = (text) => createElement("p", { class: "muted" }, text);
  return [
    createElement("h2", {}, snapshot.ready ? "No runs yet" : "Reading runs…"),
    createHint("Scanning recursively for trainer_state.json files, live logs and event files in"),
    snapshot.roots.map((root) => createElement("p", {}, createElement("code", {}, root))),
    createHint("A run is listed as soon as it writes one of these files."),
  ];
}
