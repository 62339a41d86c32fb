// Entry point: binds the controls to the view state, and polls the daemon.

import { fetchSnapshot } from "./api.js";
import { renderCharts } from "./charts.js";
import { getColumnKeys } from "./columns.js";
import { renderDetails } from "./details.js";
import { $, patchChildren } from "./dom.js";
import { renderErrors, renderSummary } from "./filters.js";
import { formatDuration } from "./format.js";
import { annotateSnapshot } from "./runs.js";
import { renderTable } from "./table.js";
import {
  expandAmbiguousSelections,
  matchesRun,
  previewViewState,
  scheduleRender,
  setRenderCallback,
  updateViewState,
  viewState,
} from "./view-state.js";

const POLL_INTERVAL_MS = 2000;
const POLL_INTERVAL_MS_PER_RUN = 2; // A large snapshot is polled less often.

let snapshot;
let requestedKeys = [];
let lastResponseTime;
let pollTimer;
let latestRequestId = 0;

/** Render the UI. `scheduleTable(callback)` can defer the table, which is the slowest part. */
function renderApp(scheduleTable = (callback) => callback()) {
  // A new column has no values until the next response, so skip the rest of the poll interval.
  if (getColumnKeys().some((key) => !requestedKeys.includes(key))) pollSnapshot();
  if (!snapshot) return;
  if (document.hidden) return renderSummary(snapshot); // Only the tab's title is visible.
  expandAmbiguousSelections(snapshot);
  const selectedRuns = viewState.selections.flatMap(
    (selection) => snapshot.runs.find((run) => matchesRun(selection, run)) ?? [],
  );
  $("#selected-runs").hidden = !viewState.selections.length;
  $("#hint").hidden = viewState.selections.length > 0 || !snapshot.runs.length;
  // The charts come first, so that their requests are in flight while the rest is rendered.
  renderCharts(selectedRuns, snapshot.serverTime);
  renderDetails(selectedRuns, snapshot);
  scheduleTable(() => {
    renderSummary(snapshot);
    renderErrors(snapshot.errors);
    renderTable(snapshot);
  });
}

async function pollSnapshot() {
  clearTimeout(pollTimer);
  const requestId = ++latestRequestId;
  requestedKeys = getColumnKeys();
  const result = await fetchSnapshot(requestedKeys).catch((error) => error);
  if (requestId !== latestRequestId) return; // A later request has superseded this one.
  const error = result instanceof Error ? result : undefined;
  if (!error) {
    snapshot = annotateSnapshot(result);
    lastResponseTime = Date.now();
  }
  renderConnectionError(error);
  const runCount = snapshot?.runs.length ?? 0;
  pollTimer = setTimeout(pollSnapshot, POLL_INTERVAL_MS + POLL_INTERVAL_MS_PER_RUN * runCount);
  renderApp();
}

function renderConnectionError(error) {
  const ageText = lastResponseTime
    ? ` The displayed data is ${formatDuration((Date.now() - lastResponseTime) / 1000)} old.`
    : "";
  patchChildren($("#offline"), error && `${error.message}${ageText} Retrying…`);
  $("#offline").hidden = !error;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.theme = dataset.theme;
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
$("#theme").onclick = toggleTheme;
$("#search").oninput = ({ target }) => updateViewState({ search: target.value }, "search");
$("#axis").onchange = ({ target }) => updateViewState({ axis: target.value, zoom: null });
$("#smoothing").oninput = ({ target }) => previewViewState({ smoothing: target.valueAsNumber });
$("#smoothing").onchange = ({ target }) =>
  updateViewState({ smoothing: target.valueAsNumber }, "smoothing");
$("#reset-zoom").onclick = () => updateViewState({ zoom: null });
$("#clear-selection").onclick = () => updateViewState({ selections: [], zoom: null });
document.onvisibilitychange = () => renderApp();
new ResizeObserver(scheduleRender).observe($("header"));

setRenderCallback(renderApp);
pollSnapshot();
