// SVG rendering of one metric's chart, and of sparklines. Lengths are in pixels.
//
// A curve is `{ run, color, points, markers }`. A point is `{ step, position, value, smoothed }`
// and a marker is `{ step, position, kind, text }`, where `position` is in units of the x axis.
// Layout adds the pixel coordinates `x` and `y`.
//
// A value is plottable if the y scale can represent it. Other values are drawn as symbols in lanes:
// non-finite ones along the top, and non-positive ones on a log scale along the bottom.

import { createSvgElement } from "./dom.js";
import { createXScale, createYScale } from "./scales.js";

const CHART_HEIGHT = 250;
const PLOT_TOP = 22;
const PLOT_BOTTOM = CHART_HEIGHT - 36;
const RIGHT_MARGIN = 18;
const CHARACTER_WIDTH = 6.6; // Approximate.
const LANE_HEIGHT = 9;
const MAX_LANES = 3;
const MIN_SYMBOL_SPACING = 7;
const SPARSE_POINT_COUNT = 30; // A curve with fewer points has a dot at each point.
const SPARKLINE_SIZE = { width: 64, height: 18 };

// SVG path data, relative to the symbol's center.
const CROSS_SYMBOL = "m-2.5-2.5l5 5m0-5l-5 5";
const TRIANGLE_SYMBOL = "m-3-2.5h6l-3 5z";
const DIAMOND_SYMBOL = "m0-3l3 3l-3 3l-3-3z";
const DOT_SYMBOL = "h0";

const isFiniteValue = (value) => typeof value === "number"; // Non-finite values are strings.
const roundPixel = (pixel) => Math.round(pixel * 10) / 10;
const getLanesHeight = (curves) => Math.min(curves.length, MAX_LANES) * LANE_HEIGHT;
const getLaneOffset = (curves, curve) => ((curves.indexOf(curve) % MAX_LANES) + 0.5) * LANE_HEIGHT;

/**
 * Lay out and draw the `curves` of metric `key` between the positions in `xDomain`.
 *
 * Returns the `svg` element, and for `pointer.js` the plot area's `bounds`, the `xScale`, and the
 * `curves` with pixel coordinates.
 */
export function createPlot(curves, { key, axis, xDomain, isLogScale, width }) {
  const isPlottable = (value) => isFiniteValue(value) && (!isLogScale || value > 0);
  const isVisible = ({ position }) => xDomain[0] <= position && position <= xDomain[1];
  const filterCurves = (predicate) =>
    curves.filter(({ points }) =>
      points.some((point) => isVisible(point) && predicate(point.value)),
    );
  const nonfiniteCurves = filterCurves((value) => !isFiniteValue(value));
  const nonpositiveCurves = filterCurves((value) => isFiniteValue(value) && !isPlottable(value));

  const extent = computeExtent(curves, xDomain, isPlottable);
  const yScale = createYScale(extent ?? [1, 1], isLogScale, [
    PLOT_BOTTOM - 4 - getLanesHeight(nonpositiveCurves),
    PLOT_TOP + getLanesHeight(nonfiniteCurves),
  ]);
  const yTicks = extent ? yScale.ticks.map(([value, label]) => [yScale.toPixel(value), label]) : [];
  const left = 14 + CHARACTER_WIDTH * Math.max(5, ...yTicks.map(([, label]) => label.length));
  const bounds = { left, right: width - RIGHT_MARGIN, top: PLOT_TOP, bottom: PLOT_BOTTOM };
  const xScale = createXScale(axis, xDomain, [bounds.left, bounds.right]);

  const projectedCurves = curves.map((curve) => {
    const getLaneY = (value) =>
      isFiniteValue(value)
        ? PLOT_BOTTOM - 4 - getLaneOffset(nonpositiveCurves, curve)
        : PLOT_TOP + getLaneOffset(nonfiniteCurves, curve);
    const points = curve.points.map((point) => ({
      ...point,
      x: xScale.toPixel(point.position),
      y: isPlottable(point.value) ? yScale.toPixel(point.value) : getLaneY(point.value),
    }));
    const markers = curve.markers
      .filter(isVisible)
      .map((marker) => ({ ...marker, x: xScale.toPixel(marker.position) }));
    return { ...curve, points, markers };
  });

  // A nested <svg> clips the lines to the plot area.
  const clipBox = {
    x: left - 4,
    y: PLOT_TOP - 2,
    width: bounds.right - left + 8,
    height: PLOT_BOTTOM - PLOT_TOP + 2,
  };
  const isEmpty = !extent && !nonfiniteCurves.length && !nonpositiveCurves.length;
  const svg = createSvgElement(
    "svg",
    { width, height: CHART_HEIGHT, role: "img", "aria-label": `${key} by ${axis}` },
    createAxes(bounds, xScale, yTicks),
    nonpositiveCurves.length && createYLabel("nonpositive", bounds, PLOT_BOTTOM - 4, "≤ 0"),
    nonfiniteCurves.length && createYLabel("nonfinite", bounds, PLOT_TOP + LANE_HEIGHT - 1, "NaN"),
    projectedCurves.map((curve) => createCurveGroup(curve, createMarkerPaths(curve.markers))),
    createMarkerLabels(projectedCurves, bounds),
    createSvgElement(
      "svg",
      { ...clipBox, viewBox: Object.values(clipBox).join(" ") },
      projectedCurves.map((curve) =>
        createCurveGroup(curve, createLinePaths(curve.points, yScale, isPlottable)),
      ),
    ),
    isEmpty &&
      createSvgElement(
        "text",
        { key: "empty", x: width / 2, y: CHART_HEIGHT / 2 },
        "No values in this range",
      ),
  );
  return { svg, bounds, xScale, curves: projectedCurves };
}

/** Create a small chart without axes from `{ step, value }` points. */
export function createSparkline(points) {
  const { width, height } = SPARKLINE_SIZE;
  const curve = { points: points.map((point) => ({ ...point, position: point.step })) };
  const [firstStep, lastStep] = [points[0]?.step ?? 0, points.at(-1)?.step ?? 0];
  const extent = computeExtent([curve], [firstStep, lastStep], isFiniteValue);
  const yScale = createYScale(extent ?? [0, 0], false, [height - 1, 1]);
  const projectedPoints = points.map(({ step, value }) => ({
    value,
    x: 3 + ((width - 6) * (step - firstStep)) / (lastStep - firstStep || 1),
    y: isFiniteValue(value) ? yScale.toPixel(value) : 3,
  }));
  const nonfinitePoints = projectedPoints.filter(({ value }) => !isFiniteValue(value));
  return createSvgElement(
    "svg",
    { class: "sparkline", width, height },
    createPath("line", buildLineData(projectedPoints, isFiniteValue)),
    createPath("nonfinite", buildSymbolData(removeOverlaps(nonfinitePoints), CROSS_SYMBOL)),
  );
}

/**
 * Return `[minimum, maximum]` of the plottable values in a range of positions, or undefined.
 *
 * If the range lies between two points of a curve, those two points are used.
 */
function computeExtent(curves, [minPosition, maxPosition], isPlottable) {
  let [minimum, maximum] = [Infinity, -Infinity];
  for (const { points } of curves) {
    const visiblePoints = points.filter(
      ({ position }) => minPosition <= position && position <= maxPosition,
    );
    const adjacentPoints = [
      points.findLast(({ position }) => position < minPosition),
      points.find(({ position }) => position > maxPosition),
    ];
    const isBetweenPoints = !visiblePoints.length && adjacentPoints.every(Boolean);
    for (const point of isBetweenPoints ? adjacentPoints : visiblePoints) {
      for (const value of [point.value, point.smoothed]) {
        if (!isPlottable(value)) continue;
        minimum = Math.min(minimum, value);
        maximum = Math.max(maximum, value);
      }
    }
  }
  return minimum <= maximum ? [minimum, maximum] : undefined;
}

const createPath = (className, pathData) =>
  pathData && createSvgElement("path", { key: className, class: className, d: pathData });

const createCurveGroup = ({ run, color }, children) =>
  createSvgElement(
    "g",
    { key: run.id, class: "curve", "data-run": run.label, style: `--run-color: ${color}` },
    children,
  );

const createYLabel = (key, { left }, y, text) =>
  createSvgElement("text", { key, class: "y-label", x: left - 6, y }, text);

const buildVerticalLineData = (x) => `M${roundPixel(x)} ${PLOT_TOP}V${PLOT_BOTTOM}`;

/** Create the grid and the axis labels. `yTicks` are `[pixel, label]` pairs. */
function createAxes(bounds, xScale, yTicks) {
  const { left, right } = bounds;
  const xTicks = xScale.ticks.map(([value, label]) => [xScale.toPixel(value), label]);
  const gridLines = [
    ...xTicks.map(([x]) => buildVerticalLineData(x)),
    ...yTicks.map(([y]) => `M${left} ${roundPixel(y)}H${right}`),
    `M${left} ${PLOT_BOTTOM}H${right}`,
  ];
  return createSvgElement(
    "g",
    { class: "axes" },
    createPath("grid", gridLines.join("")),
    xTicks.map(([x, label]) =>
      createSvgElement("text", { x: roundPixel(x), y: PLOT_BOTTOM + 16 }, label),
    ),
    yTicks.map(([y, label]) => createYLabel("y-tick", bounds, roundPixel(y) + 4, label)),
    createSvgElement(
      "text",
      { key: "title", x: (left + right) / 2, y: CHART_HEIGHT - 5 },
      xScale.title,
    ),
  );
}

/** Create the paths of one curve. A value that is not plottable becomes a gap and a symbol. */
function createLinePaths(points, yScale, isPlottable) {
  const isIsolated = (_point, index) =>
    !isPlottable(points[index - 1]?.value) && !isPlottable(points[index + 1]?.value);
  const dotPoints = (
    points.length < SPARSE_POINT_COUNT ? points : points.filter(isIsolated)
  ).filter(({ value }) => isPlottable(value));
  const smoothedPoints = points
    .filter(({ smoothed }) => smoothed !== undefined)
    .map(({ x, smoothed: value }) => ({
      x,
      y: isPlottable(value) && yScale.toPixel(value),
      value,
    }));
  const unplottablePoints = points.filter(({ value }) => !isPlottable(value));
  const nonfinitePoints = unplottablePoints.filter(({ value }) => !isFiniteValue(value));
  const nonpositivePoints = unplottablePoints.filter(({ value }) => isFiniteValue(value));
  return [
    createPath(smoothedPoints.length ? "line raw" : "line", buildLineData(points, isPlottable)),
    createPath("line smoothed", buildLineData(smoothedPoints, isPlottable)),
    createPath("dots", buildSymbolData(dotPoints, DOT_SYMBOL)),
    createPath("nonfinite", buildSymbolData(removeOverlaps(nonfinitePoints), CROSS_SYMBOL)),
    createPath("nonpositive", buildSymbolData(removeOverlaps(nonpositivePoints), TRIANGLE_SYMBOL)),
  ];
}

function buildLineData(points, isPlottable) {
  const formatCommand = ({ x, y, value }, index) => {
    if (!isPlottable(value)) return "";
    return `${isPlottable(points[index - 1]?.value) ? "L" : "M"}${roundPixel(x)} ${roundPixel(y)}`;
  };
  return points.map(formatCommand).join("");
}

const buildSymbolData = (points, symbol) =>
  points.map(({ x, y }) => `M${roundPixel(x)} ${roundPixel(y)}${symbol}`).join("");

/** Return `points` without those whose symbol would overlap the previous symbol. */
function removeOverlaps(points) {
  let previousX = -Infinity;
  return points.filter(({ x }) => {
    const hasClearance = Math.abs(x - previousX) >= MIN_SYMBOL_SPACING;
    if (hasClearance) previousX = x;
    return hasClearance;
  });
}

function createMarkerPaths(markers) {
  const getXCoordinates = (kind) =>
    markers.filter((marker) => marker.kind === kind).map(({ x }) => x);
  const createVerticalLines = (kind) =>
    createPath(kind, getXCoordinates(kind).map(buildVerticalLineData).join(""));
  const checkpointPoints = getXCoordinates("checkpoint").map((x) => ({ x, y: PLOT_BOTTOM }));
  return [
    createVerticalLines("onset"),
    createVerticalLines("resume"),
    createPath("checkpoint", buildSymbolData(removeOverlaps(checkpointPoints), DIAMOND_SYMBOL)),
  ];
}

/**
 * Create the labels above the onset and resume markers, critical findings first.
 *
 * A label that would overlap another is omitted. Its marker's line is still drawn.
 */
function createMarkerLabels(curves, { left, right }) {
  const candidates = curves
    .flatMap(({ color, markers }) =>
      markers.filter(({ kind }) => kind !== "checkpoint").map((marker) => ({ ...marker, color })),
    )
    .sort((first, second) => Boolean(second.isCritical) - Boolean(first.isCritical));
  const labels = [];
  for (const { x, text, color } of candidates) {
    const halfWidth = (text.length * CHARACTER_WIDTH) / 2;
    const centerX = Math.min(
      Math.max(x, left - 30 + halfWidth),
      right + RIGHT_MARGIN - 4 - halfWidth,
    );
    const hasClearance = labels.every(
      (label) => Math.abs(label.centerX - centerX) > label.halfWidth + halfWidth + 4,
    );
    if (hasClearance) labels.push({ centerX, halfWidth, text, color });
  }
  return createSvgElement(
    "g",
    { key: "marker-labels", class: "marker-labels" },
    labels.map(({ centerX, text, color }) =>
      createSvgElement(
        "text",
        { x: roundPixel(centerX), y: PLOT_TOP - 7, style: `fill: ${color}` },
        text,
      ),
    ),
  );
}
