// One card for each selected run: its findings, their onsets, the remedies and the skipped checks.

import {
  $,
  createBadge,
  createButton,
  createElement,
  createMutedText,
  createSwatch,
  insertWordBreaks,
  patchChildren,
} from "./dom.js";
import { formatCount, formatDuration, formatPlural, formatTimestamp } from "./format.js";
import { createStatusBadges, isUnreadable } from "./runs.js";
import { deselectRuns, getRunColor, matchesRun, scheduleRender, viewState } from "./view-state.js";

const COPY_CONFIRMATION_MS = 1500;

let copiedPath;

export function renderDetails(runs, snapshot) {
  const unmatchedSelections = viewState.selections.filter(
    (selection) => !runs.some((run) => matchesRun(selection, run)),
  );
  patchChildren(
    $("#details"),
    runs.map((run) => createRunCard(run, snapshot.serverTime)),
    unmatchedSelections.map((selection) => createMissingRunCard(selection, snapshot)),
  );
}

const createParagraph = (key, ...children) => createElement("p", { key }, children);
const createLabeledText = (label, sentences) => [
  createElement("strong", {}, label),
  sentences.join(" "),
];

function createRunCard(run, serverTime) {
  const { findings, remedies, resume, faults: errors, why: stateMessage } = run;
  const skippedChecks = run.unchecked;
  const idleDuration = formatDuration(serverTime - run.last_update);
  const progressText = `Step ${formatCount(run.global_step)}, written ${idleDuration} ago`;
  const isHealthy = !findings.length && !stateMessage && !errors.length;
  return createElement(
    "article",
    { key: run.id, class: "card" },
    createElement(
      "div",
      { class: "title" },
      createSwatch(getRunColor(run)),
      createElement("h2", {}, insertWordBreaks(run.label)),
      createStatusBadges(run),
    ),
    // The state message of a failed or stalled run already includes the job's location.
    createParagraph(
      "progress",
      createMutedText(progressText, run.job && !stateMessage && formatJobLocation(run.job)),
    ),
    isUnreadable(run) &&
      createParagraph("stale", "The run's files cannot be read, so these values may be stale."),
    errors.map(({ message }) => createParagraph("error", insertWordBreaks(message))),
    stateMessage &&
      createParagraph(
        "state",
        createMutedText(`Idle since ${formatTimestamp(run.last_update)}`),
        createElement("br"),
        stateMessage,
      ),
    findings.map((finding) => createFindingParagraph(finding, run)),
    isHealthy && createParagraph("healthy", "No findings."),
    remedies.length && createParagraph("remedies", createLabeledText("What to do: ", remedies)),
    resume
      ? createPathParagraph("Resume from ", resume.path)
      : createPathParagraph("In ", run.path),
    resume?.caveat && createParagraph("resume-warning", createMutedText(resume.caveat)),
    skippedChecks.length &&
      createParagraph(
        "skipped-checks",
        createMutedText(createLabeledText("Not checked: ", skippedChecks)),
      ),
  );
}

function createFindingParagraph({ kind, severity, step, message }, run) {
  const elapsedSteps = run.global_step - step;
  const elapsedText = elapsedSteps > 0 ? `, ${formatPlural(elapsedSteps, "step")} ago` : "";
  return createParagraph(
    kind,
    createBadge(kind, severity),
    createMutedText(`since step ${formatCount(step)}${elapsedText}`),
    createElement("br"),
    message,
  );
}

function formatJobLocation({ host, slurm_job: slurmJobId }) {
  return (host ? ` on ${host}` : "") + (slurmJobId ? `, Slurm job ${slurmJobId}` : "");
}

function createPathParagraph(label, path) {
  const onclick = ({ target }) => {
    // `navigator.clipboard` requires HTTPS or localhost; `execCommand` works on every origin.
    getSelection().selectAllChildren(target.parentNode.querySelector("code"));
    if (!document.execCommand("copy")) return;
    setCopiedPath(path);
    setTimeout(setCopiedPath, COPY_CONFIRMATION_MS);
  };
  return createElement(
    "p",
    { key: "path", class: "path" },
    createElement(
      "span",
      {},
      createMutedText(label),
      createElement("code", {}, insertWordBreaks(path)),
    ),
    createButton({ title: "Copy the path", onclick }, copiedPath === path ? "Copied" : "Copy"),
  );
}

function setCopiedPath(path) {
  copiedPath = path;
  scheduleRender();
}

/** Create the card of a `selection` that matches no run in `snapshot`. */
function createMissingRunCard(selection, snapshot) {
  const error = snapshot.errors.find(
    ({ path }) => path === selection.root || `${path}/`.includes(`/${selection.run}/`),
  );
  const defaultMessage = snapshot.ready
    ? "This run was not found in the watched paths."
    : "The daemon is still reading runs…";
  const message = error ? `${error.path} cannot be read: ${error.message}` : defaultMessage;
  const onclick = () => deselectRuns([selection]);
  return createElement(
    "article",
    { key: JSON.stringify(selection), class: "card" },
    createElement("h2", {}, insertWordBreaks(selection.run)),
    createParagraph("message", createMutedText(message)),
    snapshot.ready && createParagraph("remove", createButton({ onclick }, "Remove")),
  );
}
