// Formatting of numbers, durations and timestamps.

const COUNT_FORMAT = new Intl.NumberFormat("en");
const TIME_UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

export const formatCount = (count) => COUNT_FORMAT.format(count);
export const formatPlural = (count, noun) =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Format `value` with `digitCount` significant digits.
 *
 * A non-number is converted to a string as is. The API encodes non-finite values as strings.
 */
export function formatValue(value, digitCount = 4) {
  if (typeof value !== "number") return String(value ?? "");
  const rounded = Number(value.toPrecision(digitCount));
  const magnitude = Math.abs(rounded);
  const needsExponent = magnitude && (magnitude < 1e-3 || magnitude >= 10 ** digitCount);
  return needsExponent ? rounded.toExponential() : String(rounded);
}

/** Format `value` with the usual precision of a logged value or a hyperparameter. */
export const formatPreciseValue = (value) => formatValue(value, 7);

/** Return `[unitSeconds, unitName]` of the largest unit that fits into `seconds` at least twice. */
export const selectTimeUnit = (seconds) =>
  TIME_UNITS.find(([unitSeconds]) => seconds >= 2 * unitSeconds) ?? [1, "s"];

export function formatDuration(seconds) {
  const [unitSeconds, unitName] = selectTimeUnit(seconds);
  return `${formatCount(Math.max(Math.round(seconds / unitSeconds), 0))} ${unitName}`;
}

/** Format `seconds` since the epoch in the browser's locale and time zone. */
export const formatTimestamp = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
