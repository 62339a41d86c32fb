// Caches one API route's responses for the displayed runs. An entry is fetched again when its run
// or its request parameters change.

import { fetchItemsByRun } from "./api.js";
import { scheduleRender } from "./view-state.js";

const MAX_RUNS_PER_REQUEST = 25;
// Checkpoint rotation changes a running run's response without logging a row.
const RUNNING_TTL_SECONDS = 30;

let priorityRequestCount = 0;

export class ResponseCache {
  #entries = new Map();
  #route;
  #transformItems;
  #isLowPriority;

  /**
   * `transformItems(items, parameters)` converts one run's response items into the cached data.
   * A cache with `isLowPriority` sends requests only while no other cache has one in flight.
   */
  constructor(route, transformItems, { isLowPriority = false } = {}) {
    this.#route = route;
    this.#transformItems = transformItems;
    this.#isLowPriority = isLowPriority;
  }

  /**
   * Return `{ data, error }` for each of `runs` immediately, and start fetching stale entries.
   *
   * `data` always belongs to that run. It is undefined until the first response arrives, and stale
   * while a request is in flight. `getParameters(run, index)` returns a run's query parameters.
   */
  getEntries(runs, serverTime, getParameters) {
    this.#entries = new Map(runs.map(({ id }) => [id, this.#entries.get(id) ?? {}]));
    const entries = [...this.#entries.values()];
    if (this.#isLowPriority && priorityRequestCount) return entries;

    const requests = [];
    runs.forEach((run, index) => {
      const entry = entries[index];
      const parameters = getParameters(run, index);
      const cacheKey = JSON.stringify([parameters, getRunVersion(run, serverTime)]);
      const shouldRetry = entry.error && entry.requestTime !== serverTime;
      if (entry.isLoading || (entry.cacheKey === cacheKey && !shouldRetry)) return;
      Object.assign(entry, { cacheKey, requestTime: serverTime, isLoading: true });
      requests.push({ run, entry, parameters });
    });
    const requestGroups = Map.groupBy(requests, ({ run, parameters }) =>
      JSON.stringify([run.root, parameters]),
    );
    for (const group of requestGroups.values()) {
      while (group.length) this.#fetchBatch(group.splice(0, MAX_RUNS_PER_REQUEST));
    }
    return entries;
  }

  async #fetchBatch(batch) {
    const [{ parameters }] = batch;
    const runs = batch.map(({ run }) => run);
    if (!this.#isLowPriority) priorityRequestCount++;
    const results = await fetchItemsByRun(this.#route, runs, parameters).then(
      (itemsByRun) =>
        itemsByRun.map((items) => ({
          data: this.#transformItems(items, parameters),
          error: undefined,
        })),
      ({ message }) => runs.map(() => ({ error: message })),
    );
    batch.forEach(({ entry }, index) => {
      Object.assign(entry, results[index], { isLoading: false });
    });
    if (!this.#isLowPriority) priorityRequestCount--;
    scheduleRender();
  }
}

/** Return the values whose change invalidates the cached responses of `run`. */
function getRunVersion(run, serverTime) {
  const ttlPeriod = run.state === "running" && Math.floor(serverTime / RUNNING_TTL_SECONDS);
  const { last_update, global_step, lead, state, last_good_checkpoint } = run;
  return [last_update, global_step, lead, state, last_good_checkpoint, ttlPeriod];
}
