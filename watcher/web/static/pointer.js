// Pointer interaction with a chart: the tooltip, and dragging to zoom. Lengths are in pixels.

import { $, createElement, createMutedText, createSwatch, patchChildren } from "./dom.js";
import { formatCount, formatPreciseValue, formatValue } from "./format.js";
import { updateViewState, viewState } from "./view-state.js";

const HIT_TOLERANCE = 8;
const MIN_DRAG_DISTANCE = 5;
const MAX_TOOLTIP_MARKERS = 4;
const TOOLTIP_ROW_HEIGHT = 20;
const TOOLTIP_OFFSET = 16; // From the pointer.
const VIEWPORT_MARGIN = 4;

let pointer; // `{ container, clientX, clientY }` of the latest event, while it is over a chart.
let dragStartX;

// Event handlers of a `.plot` container, whose `plot` property is the latest `createPlot` result.
export const POINTER_HANDLERS = {
  onpointerdown(event) {
    if (event.button) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    trackPointer(event);
    dragStartX = getPointerOffset().x;
  },
  onpointermove: trackPointer,
  onpointerup(event) {
    trackPointer(event);
    const [startX, endX] = [dragStartX, getPointerOffset().x];
    dragStartX = undefined;
    if (Math.abs(endX - startX) >= MIN_DRAG_DISTANCE) {
      applyZoom(pointer.container.plot.xScale, [Math.min(startX, endX), Math.max(startX, endX)]);
    }
    renderPointerOverlay();
  },
  onpointerleave: (event) => event.pointerType === "touch" || clearPointer(),
  onpointercancel: clearPointer,
  ondblclick: () => updateViewState({ zoom: null }),
};

window.addEventListener("scroll", () => renderPointerOverlay(), { passive: true });

function trackPointer({ currentTarget, clientX, clientY }) {
  if (pointer && pointer.container !== currentTarget) clearPointer();
  pointer = { container: currentTarget, clientX, clientY };
  renderPointerOverlay();
}

function clearPointer() {
  if (pointer) patchChildren(pointer.container.lastChild);
  pointer = undefined;
  dragStartX = undefined;
  $("#tooltip").hidden = true;
}

/** Return the pointer's `{ x, y }` in its container, with `x` clamped to the plot area. */
function getPointerOffset() {
  const { left, top } = pointer.container.getBoundingClientRect();
  const { bounds } = pointer.container.plot;
  return {
    x: Math.min(Math.max(pointer.clientX - left, bounds.left), bounds.right),
    y: pointer.clientY - top,
  };
}

function applyZoom(xScale, pixelRange) {
  const [start, end] = pixelRange.map(xScale.toValue);
  const zoom =
    viewState.axis === "step"
      ? [Math.floor(start), Math.ceil(end)]
      : [start, end].map((position) => Number(position.toPrecision(7)));
  if (zoom[0] < zoom[1]) updateViewState({ zoom });
}

/** Render the cursor or the drag range, the highlighted points, and the tooltip. */
export function renderPointerOverlay() {
  if (!pointer) return;
  const { container } = pointer;
  const { x, y } = getPointerOffset();
  const isOutside = dragStartX === undefined && (y < 0 || y > container.clientHeight);
  if (!container.isConnected || isOutside) return clearPointer();

  const { bounds, curves } = container.plot;
  const samples = findNearestSamples(x, y, curves, bounds);
  const [left, right] = [Math.min(dragStartX ?? x, x), Math.max(dragStartX ?? x, x)];
  const cursorStyle =
    `left: ${left}px; width: ${right - left + 1}px; ` +
    `top: ${bounds.top}px; height: ${bounds.bottom - bounds.top}px`;
  patchChildren(
    container.lastChild,
    createElement("span", { class: "cursor", style: cursorStyle }),
    samples.map(({ color, point }) =>
      createElement("i", { style: `left: ${point.x}px; top: ${point.y}px; --run-color: ${color}` }),
    ),
  );
  const hoveredMarkers = curves.flatMap(({ color, markers }) =>
    markers
      .filter((marker) => Math.abs(marker.x - x) <= HIT_TOLERANCE / 2)
      .map((marker) => ({ color, ...marker })),
  );
  const markersByLabel = Map.groupBy(
    hoveredMarkers,
    ({ text, step }) => `${text} at step ${formatCount(step)}`,
  );
  renderTooltip(samples, [...markersByLabel].slice(0, MAX_TOOLTIP_MARKERS));
}

/**
 * Return `{ run, color, point }` for the logged point of each curve that is nearest to `pointerX`,
 * sorted by distance from `pointerY`. A curve that starts later or ends earlier is omitted.
 */
function findNearestSamples(pointerX, pointerY, curves, { left, right }) {
  const findNearestPoint = (points, targetX) => {
    // The vertical distance only breaks ties.
    const getDistance = ({ x, y }) => Math.abs(x - targetX) + Math.abs(y - pointerY) * 1e-6;
    return points.reduce((nearest, point) =>
      getDistance(point) < getDistance(nearest) ? point : nearest,
    );
  };
  const hoveredCurves = curves
    .filter(
      ({ points }) =>
        points.some(({ x }) => x <= pointerX + HIT_TOLERANCE) &&
        points.some(({ x }) => x >= pointerX - HIT_TOLERANCE),
    )
    .map((curve) => ({
      ...curve,
      points: curve.points.filter(({ x }) => left - 1 <= x && x <= right + 1),
    }))
    .filter(({ points }) => points.length);
  if (!hoveredCurves.length) return [];
  // All curves are sampled at one anchor point, so runs that logged its step all show that step.
  const anchorPoint = findNearestPoint(
    hoveredCurves.map(({ points }) => findNearestPoint(points, pointerX)),
    pointerX,
  );
  const getVerticalDistance = ({ point }) => Math.abs(point.y - pointerY);
  return hoveredCurves
    .map(({ run, color, points }) => ({
      run,
      color,
      point: findNearestPoint(points, anchorPoint.x),
    }))
    .sort((first, second) => getVerticalDistance(first) - getVerticalDistance(second));
}

/** Render the tooltip. `markerGroups` are `[label, markers]` pairs. */
function renderTooltip(samples, markerGroups) {
  const tooltip = $("#tooltip");
  const maxRowCount = Math.floor(innerHeight / TOOLTIP_ROW_HEIGHT) - markerGroups.length - 4;
  const visibleSamples = samples.slice(0, maxRowCount);
  const hiddenCount = samples.length - visibleSamples.length;
  patchChildren(
    tooltip,
    visibleSamples
      .toSorted((first, second) => first.point.y - second.point.y)
      .map((sample) => createTooltipRow(sample, samples.length > 1 && sample === samples[0])),
    hiddenCount &&
      createElement("p", {}, createMutedText(`and ${hiddenCount} more, further from the pointer`)),
    markerGroups.map(([label, markers]) =>
      createElement(
        "p",
        {},
        createMutedText(label),
        markers.map(({ color }) => createSwatch(color)),
      ),
    ),
  );
  tooltip.hidden = !tooltip.firstChild;
  positionTooltip(tooltip);
}

function createTooltipRow({ run, color, point }, isNearest) {
  return createElement(
    "div",
    { class: `row ${isNearest ? "nearest" : ""}` },
    createSwatch(color),
    createElement("span", { class: "run-name" }, createElement("bdi", {}, run.label)),
    createElement("span", { class: "value" }, formatPreciseValue(point.value)),
    createMutedText(`step ${formatCount(point.step)}`),
    createMutedText(point.smoothed !== undefined && `smoothed ${formatValue(point.smoothed)}`),
  );
}

/** Move `tooltip` to the side of the pointer on which it fits, and keep it inside the viewport. */
function positionTooltip(tooltip) {
  const { clientX, clientY } = pointer;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsOnRight = clientX + TOOLTIP_OFFSET + width < document.documentElement.clientWidth;
  const left = fitsOnRight ? clientX + TOOLTIP_OFFSET : clientX - TOOLTIP_OFFSET - width;
  const top = Math.min(clientY + TOOLTIP_OFFSET, innerHeight - height - VIEWPORT_MARGIN);
  tooltip.style.left = `${Math.max(left, VIEWPORT_MARGIN)}px`;
  tooltip.style.top = `${Math.max(top, VIEWPORT_MARGIN)}px`;
}
