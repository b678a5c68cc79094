// The entry point: initializes the four panels, routes between them, and waits for the models.

import { callApi, serverEvents } from "./api.js";
import { initDrawPanel } from "./draw.js";
import { models, reportMissingModel, setModel } from "./models.js";
import { initReadPanel } from "./read.js";
import { initTeachPanel } from "./teach.js";
import { initTrainPanel } from "./train.js";
import { $, clearError, showError, showLoading, sleep } from "./utils.js";

const STATUS_POLL_INTERVAL_MS = 200;

function showCurrentPanel() {
  const links = [...document.querySelectorAll("nav a")];
  const currentLink = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === currentLink ? "page" : null;
    $(`${link.hash}-panel`).hidden = link !== currentLink;
  }
}

async function pollReadiness() {
  for (;;) {
    const { ready } = await callApi("status");
    for (const [key, isReady] of Object.entries(ready)) {
      const model = models.get(key);
      if (isReady !== Boolean(model.id)) setModel(key, { ...model, id: isReady ? key : null });
    }
    if (Object.values(ready).every(Boolean)) return;
    await sleep(STATUS_POLL_INTERVAL_MS);
  }
}

let hasInitializedPanels = false;

/** Synchronize with the server, at startup and after each reconnection. */
async function connectToServer() {
  if (hasInitializedPanels) reportMissingModel();
  else {
    const { recipes, limits } = await callApi("status");
    hasInitializedPanels = true;
    // Not awaited, so that one panel's storage error does not disable the others.
    initTeachPanel(limits);
    initReadPanel(limits);
    initTrainPanel(recipes);
  }
  await showLoading("Getting ready. The first start compiles for some seconds.", pollReadiness());
}

// Every uncaught error is shown in the banner, so other modules report errors by throwing.
addEventListener("error", (event) => showError(event.message));
addEventListener("unhandledrejection", (event) => showError(event.reason.message));
$("#error-banner button").onclick = clearError;
addEventListener("hashchange", () => {
  showCurrentPanel();
  scrollTo(0, 0);
});
serverEvents.addEventListener("reconnect", connectToServer);
showCurrentPanel();
initDrawPanel();
connectToServer();
