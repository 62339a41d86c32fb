// Column definitions of the run table, and sorting.
//
// A column has these properties:
//   id                          Its identifier in the URL.
//   title                       The text of its header.
//   createCell(run)             The children of its cell.
//   getSortValue(run)           The value to sort by.
//   isDescendingByDefault(run)  Optional. Whether the first click sorts the highest value first.
//   getMetricKey(run)           Optional, for a column whose metric differs between runs. Only
//                               values of the same metric are compared.

import {
  createBadge,
  createElement,
  createMutedText,
  createOptions,
  createRemoveButton,
} from "./dom.js";
import { formatCount, formatDuration, formatPreciseValue, formatValue } from "./format.js";
import {
  createStatusBadges,
  getStatusClass,
  getStatuses,
  hasCriticalFinding,
  isUnreadable,
  STATUS_ORDER,
} from "./runs.js";
import { updateViewState, viewState } from "./view-state.js";

const NATURAL_COLLATOR = new Intl.Collator("en", { numeric: true });

const RUN_COLUMN = { id: "run", title: "Run", getSortValue: (run) => run.label };

const STATE_COLUMN = {
  id: "state",
  title: "State",
  getSortValue: (run) => STATUS_ORDER.indexOf(getStatuses(run)[0]),
  createCell: createStatusBadges,
};

const FINDINGS_COLUMN = {
  id: "findings",
  title: "Findings",
  getSortValue(run) {
    const severityRank = hasCriticalFinding(run) ? 0 : run.findings.length ? 1 : 2;
    return `${severityRank} ${run.findings[0]?.kind}`;
  },
  createCell: (run) => run.findings.map(({ kind, severity }) => createBadge(kind, severity)),
};

const PROGRESS_COLUMN = {
  id: "progress",
  title: "Progress",
  isDescendingByDefault: () => true,
  getSortValue: (run) => run.global_step,
  createCell(run) {
    const stepText = formatCount(run.global_step);
    if (!(run.max_steps > 0)) return stepText;
    const statusClass = hasCriticalFinding(run)
      ? "critical"
      : getStatusClass(run, getStatuses(run)[0]);
    const progressBar = createElement("span", {
      class: `progress-bar ${statusClass}`,
      style: `--progress: ${(100 * run.global_step) / run.max_steps}%`,
    });
    return [progressBar, stepText, createMutedText(` / ${formatCount(run.max_steps)}`)];
  },
};

const BEST_EVAL_LOSS_COLUMN = {
  id: "eval",
  title: "Best eval loss",
  ...createNumericAccessors((run) => run.best_eval_loss),
};

const OWNER_COLUMN = {
  id: "owner",
  title: "Owner",
  getSortValue: (run) => run.owner,
  createCell: (run) => run.owner,
};

const isDefined = (value) => value !== undefined && value !== null;

/** Return `value` if it is a number. The API encodes non-finite values as strings. */
const getFiniteValue = (value) => (typeof value === "number" ? value : undefined);

/** Return `[aggregation, key]` of a metric column's `id`, such as "best:eval_accuracy". */
const parseColumnId = (id) => id.match(/^(.*?):(.*)$/s).slice(1);

/** Return the metric keys of the columns that the user added. */
export const getColumnKeys = () => [
  ...new Set(viewState.columnIds.map((id) => parseColumnId(id)[1])),
];

/** Return the columns for `runs`. An optional column is omitted if no run has a value for it. */
export function buildColumns(snapshot, runs, createRunSparkline) {
  const hasDistinctValues = (getValue) =>
    new Set(runs.map(getValue).filter((value) => value !== undefined)).size > 1;
  const hyperparameterNames = new Set(runs.flatMap((run) => Object.keys(run.hyperparameters)));
  // The run name always differs, and usually repeats the directory name.
  hyperparameterNames.delete("run_name");
  const optionalColumns = [
    BEST_EVAL_LOSS_COLUMN,
    createBestMetricColumn(snapshot),
    createLastWriteColumn(snapshot),
    createFinishTimeColumn(snapshot),
    ...[...hyperparameterNames]
      .filter((name) => hasDistinctValues((run) => run.hyperparameters[name]))
      .map(createHyperparameterColumn),
    hasDistinctValues((run) => run.owner) && OWNER_COLUMN,
  ];
  return [
    RUN_COLUMN,
    STATE_COLUMN,
    FINDINGS_COLUMN,
    PROGRESS_COLUMN,
    createPrimaryMetricColumn(snapshot, runs, createRunSparkline),
    ...viewState.columnIds.map((id, index) => createMetricColumn(snapshot, id, index)),
    ...optionalColumns.filter(
      (column) => column && runs.some((run) => isDefined(column.getSortValue(run))),
    ),
  ];
}

/** Return `runs` sorted by `column`. A missing or non-finite value is last in both directions. */
export function sortRuns(runs, column) {
  if (!column) return runs;
  const rows = runs.map((run) => ({
    run,
    value: column.getSortValue(run),
    metricKey: column.getMetricKey?.(run) ?? "",
    sign: isDescending(column, run) ? -1 : 1,
  }));
  const sortedRows = rows
    .filter(({ value }) => isDefined(value))
    .sort((left, right) =>
      left.metricKey !== right.metricKey
        ? compareValues(left.metricKey, right.metricKey)
        : left.sign * compareValues(left.value, right.value),
    );
  return [...sortedRows, ...rows.filter(({ value }) => !isDefined(value))].map(({ run }) => run);
}

function compareValues(left, right) {
  const areNumbers = typeof left === "number" && typeof right === "number";
  return areNumbers ? left - right : NATURAL_COLLATOR.compare(left, right);
}

export const isDescending = (column, run) =>
  Boolean(column.isDescendingByDefault?.(run)) !== viewState.isSortReversed;

/** Add a column for the best value of metric `key`, or for its last value if that column exists. */
export function addMetricColumn(key) {
  const { columnIds } = viewState;
  const newId = [`best:${key}`, `last:${key}`].find((id) => !columnIds.includes(id));
  if (newId) updateViewState({ columnIds: [...columnIds, newId] });
}

function createNumericAccessors(getValue) {
  return {
    isNumeric: true,
    getSortValue: (run) => getFiniteValue(getValue(run)),
    createCell: (run) => formatValue(getValue(run)),
  };
}

function createMetricLabel(key) {
  const shortKey = key.replace(/^(rewards\/|eval_)/, "");
  return [createElement("span", { class: "metric-label muted", title: key }, shortKey), " "];
}

/** Create the column of the latest loss or reward, or of a preference run's margin and accuracy. */
function createPrimaryMetricColumn(snapshot, runs, createRunSparkline) {
  const getMetricKey = (run) => run.lead[0].key;
  const isLossOnly = runs.every((run) => getMetricKey(run) === "loss");
  const createMetricValue = ({ key, value }) =>
    isDefined(value) &&
    createElement(
      "span",
      { class: "metric-value" },
      !isLossOnly && createMetricLabel(key),
      formatValue(value),
    );
  return {
    id: "latest",
    title: isLossOnly ? "Loss" : "Latest",
    isNumeric: true,
    getMetricKey,
    isDescendingByDefault: (run) => snapshot.higher_is_better[getMetricKey(run)],
    getSortValue: (run) => getFiniteValue(run.lead[0].value),
    createCell: (run) => [
      createElement(
        "span",
        { class: "metric-values" },
        run.lead.slice(0, 2).map(createMetricValue),
      ),
      createRunSparkline(run),
    ],
  };
}

/** Create the column of the Trainer's `metric_for_best_model`, unless that is the eval loss. */
function createBestMetricColumn(snapshot) {
  const getBestMetric = (run) => (run.best?.key === "eval_loss" ? undefined : run.best);
  return {
    id: "best",
    title: "Other best",
    isNumeric: true,
    getMetricKey: (run) => getBestMetric(run)?.key,
    isDescendingByDefault: (run) => snapshot.higher_is_better[getBestMetric(run)?.key],
    getSortValue: (run) => getFiniteValue(getBestMetric(run)?.value),
    createCell: (run) =>
      getBestMetric(run) && [createMetricLabel(run.best.key), formatValue(run.best.value)],
  };
}

/**
 * Create the user-added column `id`, which is at `index` in `viewState.columnIds`.
 *
 * If the metric's direction is unknown, "best" falls back to "last" and is labeled so. The user can
 * then select "lowest" or "highest".
 */
function createMetricColumn(snapshot, id, index) {
  const [requestedAggregation, key] = parseColumnId(id);
  const isHigherBetter = snapshot.higher_is_better[key];
  const isDirectionUnknown = isHigherBetter === null;
  const aggregation =
    requestedAggregation === "best" && isDirectionUnknown ? "last" : requestedAggregation;
  const field = aggregation === "best" ? (isHigherBetter ? "highest" : "lowest") : aggregation;
  const aggregations = new Set([
    "last",
    ...(isDirectionUnknown ? ["lowest", "highest"] : ["best"]),
    aggregation,
  ]);
  const replaceColumn = (...newIds) =>
    updateViewState({
      columnIds: [...new Set(viewState.columnIds.toSpliced(index, 1, ...newIds))],
      sortColumnId: viewState.sortColumnId === id ? (newIds[0] ?? "") : viewState.sortColumnId,
    });
  const onchange = ({ target }) => replaceColumn(`${target.value}:${key}`);
  const optionEntries = [...aggregations].map((name) => [name, name]);
  return {
    id,
    elementKey: `key ${index}`, // Unlike `id`, it is stable when the aggregation changes.
    title: key,
    ...createNumericAccessors((run) => run.values[key]?.[field]),
    cellLabel: `${aggregation} ${key}`,
    isDescendingByDefault: () =>
      field === "last" ? isHigherBetter !== false : field === "highest",
    controls: [
      createElement(
        "select",
        { "aria-label": `Aggregation of ${key}`, onchange },
        createOptions(optionEntries, aggregation),
      ),
      createRemoveButton(`Remove the column ${key}`, () => replaceColumn()),
    ],
  };
}

function createHyperparameterColumn(name) {
  return {
    id: `setting:${name}`,
    title: name,
    isNumeric: true,
    isHyperparameter: true,
    getSortValue: (run) => run.hyperparameters[name],
    createCell: (run) => formatPreciseValue(run.hyperparameters[name]),
  };
}

function createLastWriteColumn({ serverTime }) {
  return {
    id: "written",
    title: "Last write",
    isNumeric: true,
    isDescendingByDefault: () => true,
    getSortValue: (run) => run.last_update,
    createCell: (run) => createMutedText(`${formatDuration(serverTime - run.last_update)} ago`),
  };
}

function createFinishTimeColumn({ serverTime }) {
  const getFinishTime = (run) =>
    isUnreadable(run) ? undefined : getFiniteValue(run.estimated_finish);
  const formatRemainingTime = (seconds) =>
    seconds >= 1 ? `in ${formatDuration(seconds)}` : "overdue";
  return {
    id: "finish",
    title: "Finishes",
    isNumeric: true,
    getSortValue: getFinishTime,
    createCell: (run) =>
      getFinishTime(run) && createMutedText(formatRemainingTime(getFinishTime(run) - serverTime)),
  };
}
