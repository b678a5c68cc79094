// The browser's storage: IndexedDB for the user's work, and sessionStorage for each tab's state.

const DATABASE_NAME = "inknet";
const DATABASE_VERSION = 1;
// Keys are out of line. teach.js, readings.js and run.js document their stores' records.
const STORE_NAMES = ["samples", "readings", "files", "runs"];

/** Return a promise of an IDBRequest's result. */
export function awaitRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

let connection = null; // a promise of the open database

async function openDatabase() {
  const request = indexedDB.open(DATABASE_NAME, DATABASE_VERSION);
  request.onupgradeneeded = () => {
    for (const name of STORE_NAMES) request.result.createObjectStore(name);
    request.transaction.objectStore("runs").createIndex("time", "time");
  };
  const database = await awaitRequest(request);
  // The browser closes the database if the user clears the site's data.
  database.onclose = database.onversionchange = () => {
    database.close();
    connection = null;
  };
  return database;
}

/**
 * Call `callback` with the object stores by name, and return its result once the transaction has
 * committed. Transactions are atomic across tabs. `callback` may await only `awaitRequest`.
 */
export async function runTransaction(callback) {
  try {
    const transaction = (await (connection ??= openDatabase())).transaction(STORE_NAMES, "readwrite");
    const commit = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(STORE_NAMES.map((name) => [name, transaction.objectStore(name)]));
    const [result] = await Promise.all([callback(stores), commit]);
    return result;
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
    const advice = "Copy or download your work before you reload, and remove old readings or free some disk space.";
    throw new Error(`The browser’s storage failed (${error.name}). ${advice}`);
  }
}

/** Return the value that this tab stored under `key`, or null. */
export const loadTabState = (key) => JSON.parse(sessionStorage.getItem(`inknet.${key}`));

/** Store a small `value` for this tab, across reloads. */
export const saveTabState = (key, value) => sessionStorage.setItem(`inknet.${key}`, JSON.stringify(value));
