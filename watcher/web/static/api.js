// Client of the daemon's JSON API. URLs are relative, so the web UI works behind a proxy's prefix.

const REQUEST_TIMEOUT_MS = 15000;
const STATUS_MESSAGES = {
  401: "The daemon requires a token (HTTP 401). Reload the page and enter the token as the password.",
  403: "The daemon rejected this host name (HTTP 403). Allow it with --allow-host.",
};

/**
 * Fetch `api/ROUTE` and return its `{ body, headers }`.
 *
 * An array in `parameters` is sent as a repeated parameter. The message of a thrown error is a
 * complete sentence that can be shown to the user.
 */
async function fetchJson(route, parameters) {
  const queryEntries = Object.entries(parameters).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  const baseUrl = location.origin + location.pathname;
  const url = new URL(`api/${route}?${new URLSearchParams(queryEntries)}`, baseUrl);
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(
    () => {
      throw new Error("The daemon is unreachable.");
    },
  );
  if (!response.ok) {
    throw new Error(
      STATUS_MESSAGES[response.status] ?? `The request failed with HTTP ${response.status}.`,
    );
  }
  const body = await response.json().catch(() => {
    throw new Error("The response is truncated or is not valid JSON.");
  });
  return { body, headers: response.headers };
}

/**
 * Fetch `/api/runs` with the values of the metric `keys`.
 *
 * Adds `serverTime`, in seconds since the epoch, because the browser's clock can differ from the
 * clock of the file timestamps.
 */
export async function fetchSnapshot(keys) {
  const { body, headers } = await fetchJson("runs", { key: keys });
  return { ...body, serverTime: (Date.parse(headers.get("Date")) || Date.now()) / 1000 };
}

/** Fetch `route` for `runs`, which must share a root. Return one array of items for each run. */
export async function fetchItemsByRun(route, runs, parameters) {
  const runNames = runs.map(({ run }) => run);
  const { body } = await fetchJson(route, { root: runs[0].root, run: runNames, ...parameters });
  const itemsByRunName = Map.groupBy(body, ({ run }) => run);
  return runNames.map((runName) => itemsByRunName.get(runName) ?? []);
}
