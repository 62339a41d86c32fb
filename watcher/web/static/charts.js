// The chart grid, its controls and its legend.

import {
  $,
  createElement,
  createOptions,
  createPicker,
  createRemoveButton,
  createSwatch,
  insertWordBreaks,
  patchChildren,
} from "./dom.js";
import { createPlot } from "./plot.js";
import { POINTER_HANDLERS, renderPointerOverlay } from "./pointer.js";
import { buildCurve, formatDataWarning, isSmoothed, loadChartData } from "./series.js";
import {
  DEFAULT_CHART_KEYS,
  deselectRuns,
  getRunColor,
  updateViewState,
  viewState,
} from "./view-state.js";

let previousPlotInputs = [];

export function renderCharts(runs, serverTime) {
  // The primary metrics come first: the reward, the margin and accuracy, or else the loss.
  const primaryKeys = runs
    .flatMap((run) => run.lead.map(({ key }) => key))
    .filter((key) => key !== "loss");
  const bestMetricKeys = runs.flatMap((run) => run.best?.key ?? []);
  const requestedKeys = [
    ...new Set([...primaryKeys, ...DEFAULT_CHART_KEYS, ...bestMetricKeys, ...viewState.chartKeys]),
  ];
  const chartData = loadChartData(runs, requestedKeys, serverTime);

  const loggedKeys = new Set(
    chartData.flatMap(({ metadata, history }) => [
      ...(metadata?.keys ?? []),
      ...(history?.keys() ?? []),
    ]),
  );
  const visibleKeys = requestedKeys.filter(
    (key) => loggedKeys.has(key) || (runs.length && viewState.chartKeys.includes(key)),
  );
  renderControls([...loggedKeys].filter((key) => !visibleKeys.includes(key)).sort(), chartData);
  $("#legend").hidden = !runs.length;
  patchChildren($("#legend"), runs.map(createLegendItem));
  const chartDataByWarning = Map.groupBy(chartData, formatDataWarning);
  patchChildren($("#chart-warnings"), [...chartDataByWarning].map(createWarningBanner));
  patchChildren($("#charts"), visibleKeys.map(createFigure));
  renderPlots(visibleKeys, chartData);
}

/** Render the chart toolbar. `availableKeys` are the logged keys that have no chart yet. */
function renderControls(availableKeys, chartData) {
  const hasTimeAxis =
    viewState.axis === "time" || chartData.some(({ metadata }) => metadata?.has_time);
  const axes = ["step", "epoch", ...(hasTimeAxis ? ["time"] : [])];
  const addChart = (key) => updateViewState({ chartKeys: [...viewState.chartKeys, key] });
  patchChildren($("#axis"), createOptions(axes.map((axis) => [axis, axis])));
  patchChildren(
    $("#chart-picker"),
    createPicker("add-chart", "Add a chart", availableKeys, addChart),
  );
  $("#axis").value = viewState.axis;
  $("#smoothing").value = viewState.smoothing;
  $("output").value = viewState.smoothing.toFixed(2);
  $("#reset-zoom").hidden = !viewState.zoom;
}

/** Create the legend item of `run`. Hovering over it dims the curves of the other runs. */
function createLegendItem(run) {
  const setHighlight = (isHighlighted) => {
    for (const curve of document.querySelectorAll(".curve")) {
      curve.classList.toggle("dimmed", isHighlighted && curve.key !== run.id);
    }
  };
  return createElement(
    "li",
    {
      key: run.id,
      onpointerenter: () => setHighlight(true),
      onpointerleave: () => setHighlight(false),
    },
    createSwatch(getRunColor(run)),
    createElement("span", {}, insertWordBreaks(run.label)),
    createRemoveButton(`Deselect ${run.label}`, () => deselectRuns([run])),
  );
}

function createWarningBanner([warning, chartData]) {
  if (!warning) return undefined;
  const runLabels = chartData.map(({ run }) => run.label).join(", ");
  const statusClass = chartData[0].error ? "critical" : "";
  return createElement("p", { class: `banner ${statusClass}` }, `${warning} ${runLabels}.`);
}

/** Create the caption and the empty layers of the chart of metric `key`. */
function createFigure(key) {
  const { chartKeys, logScaleKeys } = viewState;
  const omitKey = (keys) => keys.filter((otherKey) => otherKey !== key);
  const isLogScale = logScaleKeys.includes(key);
  const toggleLogScale = () =>
    updateViewState({ logScaleKeys: isLogScale ? omitKey(logScaleKeys) : [...logScaleKeys, key] });
  const removeChart = () =>
    updateViewState({ chartKeys: omitKey(chartKeys), logScaleKeys: omitKey(logScaleKeys) });
  const caption = createElement(
    "figcaption",
    {},
    createElement("h2", {}, insertWordBreaks(key)),
    isSmoothed(key) &&
      createElement(
        "span",
        { class: "muted", title: "The faint line shows the raw values" },
        "smoothed",
      ),
    createElement(
      "label",
      {},
      createElement("input", { type: "checkbox", checked: isLogScale, onchange: toggleLogScale }),
      "Log scale",
    ),
    chartKeys.includes(key) && createRemoveButton(`Remove ${key}`, removeChart),
  );
  const layers = ["svg-layer", "pointer-overlay"].map((className) =>
    createElement("div", { class: className, skipChildPatching: true }),
  );
  return createElement(
    "figure",
    { key, class: "card" },
    caption,
    createElement("div", { class: "plot", ...POINTER_HANDLERS }, layers),
  );
}

function renderPlots(keys, chartData) {
  const containers = [...document.querySelectorAll(".plot")];
  const { axis, zoom, logScaleKeys, smoothing } = viewState;
  const width = containers[0]?.clientWidth;
  // Most polls and keystrokes change none of the inputs of the plots, so skip those renders.
  const runInputs = chartData.map(({ run, maxPosition }) => [
    run.label,
    getRunColor(run),
    run.findings,
    maxPosition,
  ]);
  const plotInputs = [
    JSON.stringify([keys, runInputs, width, axis, zoom, logScaleKeys, smoothing]),
    ...chartData.flatMap(({ metadata, history }) => [metadata, history]),
  ];
  if (plotInputs.every((input, index) => input === previousPlotInputs[index])) return;
  previousPlotInputs = plotInputs;

  const curvesByChart = keys.map((key) =>
    chartData.map((runData) => buildCurve(key, runData)).filter(({ points }) => points.length),
  );
  const maxPositions = [
    ...chartData.map(({ maxPosition }) => maxPosition ?? 0),
    ...curvesByChart.flat().map(({ points }) => points.at(-1).position),
  ];
  const xDomain = zoom ?? [0, Math.max(0, ...maxPositions) || 1];
  containers.forEach((container, index) => {
    const key = keys[index];
    const isLogScale = logScaleKeys.includes(key);
    container.plot = createPlot(curvesByChart[index], { key, axis, xDomain, isLogScale, width });
    patchChildren(container.firstChild, container.plot.svg);
  });
  renderPointerOverlay();
}
