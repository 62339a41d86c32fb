// Axis scales: the mapping from values to pixels, and the ticks. A tick is `[value, label]`.

import { formatCount, formatValue, selectTimeUnit } from "./format.js";

const Y_PADDING_FRACTION = 0.05; // Of the value range, added at both ends.
const MIN_TICK_INTERVAL = 1e-305; // Much smaller floats are subnormal and lose precision.
const MAX_PIXEL_COORDINATE = 1e5; // Browsers do not draw a line to a point far beyond this.
const X_TICK_SPACING_PIXELS = 90;
const Y_TICK_COUNT = 5;

/** Return a function that maps `[low, high]` linearly to `[startPixel, endPixel]`. */
function createLinearMapping([low, high], [startPixel, endPixel]) {
  return (value) => {
    // The operands are halved so that their differences cannot overflow.
    const fraction = (value / 2 - low / 2) / (high / 2 - low / 2);
    const pixel = startPixel + fraction * (endPixel - startPixel);
    return Math.min(Math.max(pixel, -MAX_PIXEL_COORDINATE), MAX_PIXEL_COORDINATE);
  };
}

/** Return about `tickCount` values in `[low, high]`, spaced by 1, 2 or 5 times a power of ten. */
function computeTickValues(low, high, tickCount, minInterval = MIN_TICK_INTERVAL) {
  const rawInterval = Math.max(high / tickCount - low / tickCount, minInterval);
  const magnitude = 10 ** Math.floor(Math.log10(rawInterval));
  const interval =
    magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude * 1.3 >= rawInterval);
  const firstMultiple = Math.ceil(low / interval);
  const length = Math.floor(high / interval) - firstMultiple + 1;
  return Array.from({ length }, (_, index) => (firstMultiple + index) * interval);
}

/** Return ticks for `values`, with the fewest digits that are accurate to 1% of their interval. */
function labelTicks(values) {
  const interval = values.length > 1 ? Math.abs(values[1] - values[0]) : Infinity;
  const isAccurate = (digitCount) =>
    values.every((value) => {
      const tolerance = Math.max(interval / 100, Math.abs(value) * 1e-14);
      return Math.abs(value.toPrecision(digitCount) - value) <= tolerance;
    });
  const digitCount = [5, 8, 11].find(isAccurate) ?? 15;
  return values.map((value) => [value, formatValue(value, digitCount)]);
}

/** Create the scale of `axis`, which is "step", "epoch" or "time". */
export function createXScale(axis, [low, high], [startPixel, endPixel]) {
  const tickCount = Math.max((endPixel - startPixel) / X_TICK_SPACING_PIXELS, 2);
  const [unitSize, unitName] = axis === "time" ? selectTimeUnit(high - low) : [1];
  const minInterval = axis === "step" ? 1 : MIN_TICK_INTERVAL;
  const tickValues = computeTickValues(low / unitSize, high / unitSize, tickCount, minInterval);
  return {
    toPixel: createLinearMapping([low, high], [startPixel, endPixel]),
    toValue: (pixel) => low + ((pixel - startPixel) / (endPixel - startPixel)) * (high - low),
    ticks: labelTicks(tickValues).map(([value, label]) => [
      value * unitSize,
      axis === "step" ? formatCount(value) : label,
    ]),
    title: unitName ? `time (${unitName})` : axis,
  };
}

/** Create a y scale. `minValue` and `maxValue` must be finite, and positive if `isLogScale`. */
export function createYScale([minValue, maxValue], isLogScale, pixelRange) {
  const transformValue = isLogScale ? Math.log10 : Number;
  const invertValue = isLogScale ? (exponent) => 10 ** exponent : Number;
  const [minimum, maximum] = [transformValue(minValue), transformValue(maxValue)];
  // The padding of a constant series is proportional to its value, so 1e-5 does not look like 0.
  const isConstant = maxValue - minValue <= Math.abs(maxValue) * 1e-12;
  const constantPadding = isLogScale ? 0.3 : Math.abs(maximum) / 2 || 1;
  const padding = isConstant
    ? constantPadding
    : maximum * Y_PADDING_FRACTION - minimum * Y_PADDING_FRACTION;
  const low = Math.max(minimum - padding, -Number.MAX_VALUE);
  const high = Math.min(maximum + padding, Number.MAX_VALUE);
  const mapToPixel = createLinearMapping([low, high], pixelRange);
  const ticks =
    isLogScale && high - low >= 1
      ? computeLogTicks(low, high)
      : labelTicks(computeTickValues(invertValue(low), invertValue(high), Y_TICK_COUNT));
  return { toPixel: (value) => mapToPixel(transformValue(value)), ticks };
}

function computeLogTicks(minExponent, maxExponent) {
  const factors = maxExponent - minExponent < 2.5 ? [1, 2, 5] : [1];
  return computeTickValues(Math.floor(minExponent), maxExponent, Y_TICK_COUNT, 1)
    .flatMap((exponent) => factors.map((factor) => factor * 10 ** exponent))
    .filter((value) => minExponent <= Math.log10(value) && Math.log10(value) <= maxExponent)
    .map((value) => [value, formatValue(value)]);
}

/**
 * Return the position of `step` on the epoch or time axis, or undefined outside `axisMapping`.
 *
 * `axisMapping` is an array of `[step, position]` pairs, sorted by step.
 */
export function interpolatePosition(axisMapping, step) {
  let [lowIndex, highIndex] = [0, axisMapping.length - 1];
  if (!(axisMapping[lowIndex]?.[0] <= step && step <= axisMapping[highIndex][0])) return undefined;
  while (highIndex - lowIndex > 1) {
    const middleIndex = (lowIndex + highIndex) >> 1;
    if (axisMapping[middleIndex][0] <= step) lowIndex = middleIndex;
    else highIndex = middleIndex;
  }
  const [lowStep, lowPosition] = axisMapping[lowIndex];
  const [highStep, highPosition] = axisMapping[highIndex];
  if (step === lowStep) return lowPosition;
  return lowPosition + ((step - lowStep) / (highStep - lowStep)) * (highPosition - lowPosition);
}

/** Return the `[firstStep, lastStep]` of `axisMapping` that enclose a range of positions. */
export function getEnclosingSteps(axisMapping, [minPosition, maxPosition]) {
  const [firstStep] =
    axisMapping.findLast(([, position]) => position < minPosition) ?? axisMapping[0];
  const [lastStep] =
    axisMapping.find(([, position]) => position > maxPosition) ?? axisMapping.at(-1);
  return [Math.min(firstStep, lastStep), Math.max(firstStep, lastStep)];
}
