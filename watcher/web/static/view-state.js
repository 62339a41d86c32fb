// The view state: selected runs, filters, columns and chart options. It is stored in the URL, so
// that a link reproduces the view and the Back button undoes a change.
//
// A selection is `{ run, root, colorIndex }`, where `run` is the run's name.

export const FILTER_NAMES = ["state", "finding", "owner", "age"];
export const LABEL_FILTER_PREFIX = "label.";
export const DEFAULT_CHART_KEYS = ["loss", "eval_loss", "learning_rate", "grad_norm"];
export const MAX_SELECTED_RUNS = 200;

const MAX_SMOOTHING = 0.99;
const ZOOM_PARAMETER_BY_AXIS = { step: "steps", epoch: "epochs", time: "seconds" };
// biome-ignore format: one color on each line is harder to scan
const COLOR_PALETTE = [
  "#3b7ddd", "#e8772e", "#1fa187", "#a55fd6", "#d9a514", "#e0569b", "#35bfe0", "#8a9440",
  "#d43d3d", "#8c6248", "#7f8a9c", "#5cc23c", "#5b4bd6", "#f0a08c", "#17707f", "#c4a3ee",
];
const GOLDEN_ANGLE_DEGREES = 137.5;

export const viewState = parseUrl();

let renderCallback;
let lastCoalesceKey;
let isRenderScheduled = false;

/** Return whether `selection` refers to `run`. An empty `selection.root` matches every root. */
export function matchesRun(selection, run) {
  return selection.run === run.run && [run.root, ""].includes(selection.root);
}

/** Register the function that renders the UI after each change of the view state. */
export function setRenderCallback(callback) {
  renderCallback = callback;
  window.onpopstate = () => {
    lastCoalesceKey = undefined;
    Object.assign(viewState, parseUrl());
    renderCallback();
  };
}

/**
 * Apply `changes`, add a browser history entry, and render.
 *
 * Consecutive updates with the same `coalesceKey`, such as keystrokes, share one history entry.
 */
export function updateViewState(changes, coalesceKey) {
  Object.assign(viewState, changes);
  writeUrl(coalesceKey && coalesceKey === lastCoalesceKey ? "replaceState" : "pushState");
  lastCoalesceKey = coalesceKey;
  renderCallback();
}

/** Apply `changes` during a drag, without updating the URL: browsers rate-limit URL changes. */
export function previewViewState(changes) {
  Object.assign(viewState, changes);
  renderCallback();
}

/** Apply an automatic correction, replacing the history entry so that Back skips it. */
export function replaceViewState(changes) {
  Object.assign(viewState, changes);
  writeUrl("replaceState");
}

/** Render in the next animation frame, and defer the table until the charts are painted. */
export function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  requestAnimationFrame(() => {
    isRenderScheduled = false;
    renderCallback(setTimeout);
  });
}

/** Replace a selection that matches runs in several roots with one selection and color for each. */
export function expandAmbiguousSelections(snapshot) {
  const isAmbiguous = (selection) =>
    !selection.root && snapshot.runs.filter((run) => matchesRun(selection, run)).length > 1;
  const ambiguousSelections = viewState.selections.filter(isAmbiguous);
  if (!ambiguousSelections.length) return;
  const matchingRuns = snapshot.runs.filter((run) =>
    ambiguousSelections.some((selection) => matchesRun(selection, run)),
  );
  const exactSelections = viewState.selections.filter(
    (selection) => !ambiguousSelections.includes(selection),
  );
  replaceViewState({ selections: appendSelections(exactSelections, matchingRuns) });
}

/** Return the CSS color of `run`, or undefined if it is not selected. */
export function getRunColor(run) {
  const index = viewState.selections.find((selection) => matchesRun(selection, run))?.colorIndex;
  if (index === undefined) return undefined;
  const hue = (index * GOLDEN_ANGLE_DEGREES) % 360;
  return COLOR_PALETTE[index] ?? `hsl(${hue} 60% ${40 + (index % 3) * 12}%)`;
}

/** Add `runs` to the selection. The zoom is reset unless every added run reaches its last step. */
export function selectRuns(runs) {
  const { axis, zoom, selections } = viewState;
  const isZoomValid =
    zoom && axis === "step" && runs.every((run) => getRunColor(run) || run.global_step >= zoom[1]);
  updateViewState({
    selections: appendSelections(selections, runs),
    zoom: isZoomValid ? zoom : null,
  });
}

export function deselectRuns(runs) {
  const selections = viewState.selections.filter(
    (selection) => !runs.some((run) => matchesRun(selection, run)),
  );
  updateViewState({ selections, zoom: selections.length ? viewState.zoom : null });
}

/** Return `selections` plus `runs`. A new run gets the first unused color until deselected. */
function appendSelections(selections, runs) {
  const result = [...selections];
  const usedColorIndices = new Set(selections.map(({ colorIndex }) => colorIndex));
  let colorIndex = 0;
  for (const { run, root } of runs) {
    if (result.length >= MAX_SELECTED_RUNS) break;
    if (result.some((selection) => matchesRun(selection, { run, root }))) continue;
    while (usedColorIndices.has(colorIndex)) colorIndex++;
    result.push({ run, root, colorIndex: colorIndex++ });
  }
  return result;
}

function parseSelections(query) {
  const roots = query.getAll("root");
  const runs = query.getAll("run").map((run, index) => ({ run, root: roots[index] ?? "" }));
  const selections = appendSelections([], runs);
  const colorIndices = [...new Set(query.get("colours")?.match(/\d+/g)?.map(Number))];
  if (colorIndices.length !== selections.length) return selections;
  return selections.map((selection, index) => ({ ...selection, colorIndex: colorIndices[index] }));
}

function parseUrl() {
  const query = new URLSearchParams(location.search);
  const getUniqueValues = (name) => [...new Set(query.getAll(name))];
  const axis = Object.hasOwn(ZOOM_PARAMETER_BY_AXIS, query.get("x")) ? query.get("x") : "step";
  const zoom = query.get(ZOOM_PARAMETER_BY_AXIS[axis])?.split("..").map(Number);
  const chartKeys = getUniqueValues("key");
  return {
    selections: parseSelections(query),
    search: query.get("q") ?? "",
    ...Object.fromEntries(FILTER_NAMES.map((name) => [name, query.get(name) ?? ""])),
    // The filters of user labels, by names like `label.team`.
    labelFilters: Object.fromEntries(
      [...query].filter(([name]) => name.startsWith(LABEL_FILTER_PREFIX)),
    ),
    columnIds: getUniqueValues("column").filter((id) => /^(last|best|lowest|highest):./s.test(id)),
    sortColumnId: query.get("sort") ?? "",
    isSortReversed: query.has("reverse"),
    chartKeys,
    // The `log` parameter applies a log scale to all of the link's charts.
    logScaleKeys: query.has("log")
      ? [...DEFAULT_CHART_KEYS, ...chartKeys]
      : getUniqueValues("logscale"),
    smoothing: Math.min(Math.max(Number(query.get("smoothing")) || 0, 0), MAX_SMOOTHING),
    axis,
    zoom: zoom?.length === 2 && zoom.every(Number.isFinite) && zoom[0] < zoom[1] ? zoom : null,
  };
}

/** Serialize the view state with `historyMethod`, which is "pushState" or "replaceState". */
function writeUrl(historyMethod) {
  const { selections, axis } = viewState;
  const colorIndices = selections.map(({ colorIndex }) => colorIndex);
  const hasCustomColors = colorIndices.some((colorIndex, index) => colorIndex !== index);
  const optionEntries = [
    ["colours", hasCustomColors && colorIndices.join("-")],
    ["q", viewState.search],
    ...FILTER_NAMES.map((name) => [name, viewState[name]]),
    ...Object.entries(viewState.labelFilters),
    ...viewState.columnIds.map((id) => ["column", id]),
    ["sort", viewState.sortColumnId],
    ["reverse", viewState.isSortReversed && "1"],
    ...viewState.chartKeys.map((key) => ["key", key]),
    ...viewState.logScaleKeys.map((key) => ["logscale", key]),
    ["smoothing", viewState.smoothing],
    ["x", axis !== "step" && axis],
    [ZOOM_PARAMETER_BY_AXIS[axis], viewState.zoom?.join("..")],
  ];
  const runEntries = selections.flatMap(({ run, root }) => [
    ["run", run],
    ["root", root],
  ]);
  const query = new URLSearchParams([...runEntries, ...optionEntries.filter(([, value]) => value)]);
  const search = query.size ? `?${query}` : "";
  if (search !== location.search) history[historyMethod](null, "", location.pathname + search);
}
