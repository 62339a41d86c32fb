// Loads the chart data of the selected runs, and maps steps to positions on the x axis.

import { formatCount } from "./format.js";
import { ResponseCache } from "./response-cache.js";
import { getEnclosingSteps, interpolatePosition } from "./scales.js";
import { getRunColor, replaceViewState, viewState } from "./view-state.js";

const MAX_POINTS_PER_SERIES = 1500;
const MAX_POINTS_PER_CHART = 30000;

const metadataCache = new ResponseCache("outlines", ([metadata], { axis }) => ({
  ...metadata,
  axis,
}));
const historyCache = new ResponseCache("history", (points) =>
  Map.groupBy(points, ({ key }) => key),
);

/** Return whether metric `key` is smoothed. The learning rate has no noise, so it never is. */
export const isSmoothed = (key) => viewState.smoothing > 0 && key !== "learning_rate";

/**
 * Request the metric `keys` of `runs`, and return the data that has been received for each run:
 *   run          The run.
 *   metadata     Its entry in `/api/outlines`.
 *   history      Its points, by metric key.
 *   axisMapping  `[step, position]` pairs, on the epoch or the time axis.
 *   maxPosition  The position on the x axis at which the run ends.
 *   error        The message of a failed request.
 */
export function loadChartData(runs, keys, serverTime) {
  const { axis, zoom } = viewState;
  const chartData = metadataCache
    .getEntries(runs, serverTime, () => (axis === "step" ? {} : { axis }))
    .map(({ data: metadata, error }, index) => {
      const run = runs[index];
      const axisMapping = metadata?.axis === axis ? metadata.scale : undefined;
      const maxPosition =
        axis === "step"
          ? run.global_step
          : axisMapping && Math.max(0, ...axisMapping.map(([, position]) => position));
      return { run, metadata, axisMapping, maxPosition, error };
    });
  // A zoom range that starts after the end of every run would leave the charts empty.
  if (runs.length && chartData.every(({ maxPosition }) => maxPosition <= zoom?.[0])) {
    replaceViewState({ zoom: null });
  }
  return historyCache
    .getEntries(runs, serverTime, (_run, index) =>
      buildHistoryQuery(keys, chartData[index].axisMapping, runs.length),
    )
    .map(({ data: history, error }, index) => ({
      ...chartData[index],
      history,
      ...(error && { error }),
    }));
}

function buildHistoryQuery(keys, axisMapping, runCount) {
  const { axis, zoom, smoothing } = viewState;
  const stepRange =
    zoom && (axis === "step" ? zoom : axisMapping?.length && getEnclosingSteps(axisMapping, zoom));
  return {
    key: keys,
    max_points: Math.min(Math.floor(MAX_POINTS_PER_CHART / runCount), MAX_POINTS_PER_SERIES),
    ...(smoothing && { smoothed: smoothing }),
    ...(stepRange && { from_step: stepRange[0], to_step: stepRange[1] }),
  };
}

/** Return the curve of metric `key` in one run's chart data, as input for `createPlot`. */
export function buildCurve(key, { run, axisMapping = [], metadata, history }) {
  const getPosition = (step) =>
    viewState.axis === "step" ? step : interpolatePosition(axisMapping, step);
  const createMarker = (step, kind, text, isCritical) => ({
    step,
    position: getPosition(step),
    kind,
    text,
    isCritical,
  });
  const points = (history?.get(key) ?? []).map(({ step, value, smoothed }) => ({
    step,
    position: getPosition(step),
    value,
    ...(isSmoothed(key) && { smoothed }),
  }));
  const markers = [
    ...run.findings.map(({ step, kind, severity }) =>
      createMarker(step, "onset", kind, severity === "critical"),
    ),
    ...(metadata?.resumes ?? []).map((step) => createMarker(step, "resume", "resumed")),
    ...(metadata?.checkpoints ?? []).map((step) => createMarker(step, "checkpoint", "checkpoint")),
  ];
  const hasPosition = ({ position }) => position !== undefined;
  return {
    run,
    color: getRunColor(run),
    points: points.filter(hasPosition),
    markers: markers.filter(hasPosition),
  };
}

/**
 * Return why one run's chart data is missing or incomplete, or a falsy value if it is complete.
 *
 * The caller appends the names of the affected runs.
 */
export function formatDataWarning({ error, history, axisMapping }) {
  if (error) {
    const summary = history ? "The curves are stale" : "The curves could not be loaded";
    return `${summary}. ${error} Retrying for`;
  }
  if (!axisMapping) return undefined;
  if (!axisMapping.length) return `The ${viewState.axis} is not known for`;
  const [[firstStep]] = axisMapping;
  const hasEarlierPoints = [...(history?.values() ?? [])].some(([{ step }]) => step < firstStep);
  return (
    viewState.axis === "time" &&
    hasEarlierPoints &&
    `The time is known only from step ${formatCount(firstStep)} for`
  );
}
