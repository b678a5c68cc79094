// The stored readings, which all tabs share.
//
// A reading is {id, title, time, corrections, files}, and a file is {name, reader, pages, lines}.
// A line is an array of symbols: the server's digit objects, and {label} for punctuation or a space.
// `corrections` maps a symbol's key to the text that the user typed for it.
//
// The "files" store holds `files`, which are large and never change. The "readings" store holds the
// rest, so that listing and correcting are cheap. Both are keyed by `id`.

import { awaitRequest, loadTabState, runTransaction, saveTabState } from "./storage.js";

const MAX_UNCORRECTED_READINGS = 10; // Corrected readings are kept until the user removes them.

/** Return the key in `corrections` for three zero-based indices. */
export const getSymbolKey = (fileIndex, lineIndex, symbolIndex) => `${fileIndex}/${lineIndex}/${symbolIndex}`;

export const isCorrected = ({ corrections }) => Object.keys(corrections).length > 0;

export function createReading(files) {
  // crypto.randomUUID is unavailable over plain HTTP.
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, title: files.map(({ name }) => name).join(", "), time: Date.now(), corrections: {}, files };
}

function putReading(stores, { files, ...summary }) {
  stores.files.put(files, summary.id);
  stores.readings.put(summary, summary.id);
}

function deleteReading(stores, id) {
  stores.files.delete(id);
  stores.readings.delete(id);
}

async function getSummaries(stores) {
  return (await awaitRequest(stores.readings.getAll())).sort((a, b) => b.time - a.time);
}

async function getReading(stores, id) {
  const summary = await awaitRequest(stores.readings.get(id));
  return summary ? { ...summary, files: await awaitRequest(stores.files.get(id)) } : null;
}

/** Return every reading without its `files`, the latest first. */
export const listReadings = () => runTransaction(getSummaries);

/** Return the reading with `id`, or null. */
export const loadReading = (id) => runTransaction((stores) => getReading(stores, id));

/** Store `reading`, and evict the oldest uncorrected ones. */
export function saveReading(reading) {
  return runTransaction(async (stores) => {
    const evictable = (await getSummaries(stores)).filter((summary) => !isCorrected(summary));
    for (const { id } of evictable.slice(MAX_UNCORRECTED_READINGS - 1)) deleteReading(stores, id);
    putReading(stores, reading);
  });
}

/** Store the correction under `key`, and keep those that other tabs have made to `reading`. */
export function saveCorrection(reading, key) {
  return runTransaction(async (stores) => {
    const summary = await awaitRequest(stores.readings.get(reading.id));
    if (!summary) return putReading(stores, reading);
    summary.corrections[key] = reading.corrections[key];
    stores.readings.put(summary, reading.id);
  });
}

/** Remove `reading`, and return it with every tab's corrections. */
export function removeReading(reading) {
  return runTransaction(async (stores) => {
    const storedReading = await getReading(stores, reading.id);
    deleteReading(stores, reading.id);
    return storedReading ?? reading;
  });
}

/** Import the one file that earlier releases kept in sessionStorage, with corrections in `typed`. */
export async function migrateReading() {
  const file = loadTabState("photo");
  if (!file) return;
  const reading = createReading([file]);
  file.lines.forEach((symbols, lineIndex) => {
    symbols.forEach(({ typed }, symbolIndex) => {
      if (typed !== undefined) reading.corrections[getSymbolKey(0, lineIndex, symbolIndex)] = typed;
    });
  });
  await saveReading(reading);
  saveTabState("photo", null);
  saveTabState("reading", reading.id);
}
