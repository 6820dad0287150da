// Every page works without this. It adds live refresh, confirmation, and actions that do not leave the page.
import { disable, dropGone, notify, reportOutage, show, showNoticeOf } from "./view.js";

const INTERVAL = 2000;
const OVERDUE = 3000;
const PAGE_TIMEOUT = 12_000;
const ACTION_TIMEOUT = 150_000;

// A reading that began before an action, or during it, may show what the action has since changed.
let isActing = false;
let actionsEnded = 0;

async function request(url, timeout, options = {}) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(timeout), ...options });
    const text = await response.text();
    return { response, text, page: new DOMParser().parseFromString(text, "text/html") };
  } catch {
    throw new Error("The dashboard's server did not answer.");
  }
}

const isOurs = (page) => page.querySelector("#live") && page.querySelector("#notice");
const problemOf = ({ response, page }) =>
  (page.getElementById("problem") ?? page.body).textContent.trim().slice(0, 300) || `The answer was ${response.status}.`;

// Only a login check redirects a reading. Loading the page again takes the reader to that login.
async function read(url) {
  const answer = await request(url, PAGE_TIMEOUT, { redirect: "manual" });
  if (answer.response.type !== "opaqueredirect") return answer;
  location.reload();
  throw new Error("You have been signed out.");
}

function update(answer) {
  if (!isOurs(answer.page) || answer.response.status >= 500) return reportOutage(problemOf(answer));
  show(answer.page);
  reportOutage();
}

// Returns how long to wait for the next. A page that is slow to make is asked for less often, to spare the database.
async function refresh() {
  const began = performance.now();
  const actionsBefore = actionsEnded;
  const overdue = setTimeout(reportOutage, OVERDUE, "An update is overdue.");
  try {
    const answer = await read(location);
    if (!isActing && actionsEnded === actionsBefore) update(answer);
    return answer.response.ok ? Math.min(Math.max(INTERVAL, 20 * (performance.now() - began)), 20_000) : INTERVAL;
  } catch (error) {
    reportOutage(error.message);
    return INTERVAL;
  } finally {
    clearTimeout(overdue);
  }
}

async function keepRefreshing() {
  setTimeout(keepRefreshing, document.hidden ? INTERVAL : await refresh());
}

// Returns where to post, unless the reader declines. A bulk action's question comes from the server, which counts the
// jobs at the moment of asking, and so does the address that takes just those.
async function confirmedAddress(form) {
  if (!("asksServer" in form.dataset)) return (!form.dataset.confirm || confirm(form.dataset.confirm)) && form.action;
  const answer = await read(form.action);
  if (!answer.response.ok) throw new Error(problemOf(answer));
  const question = answer.page.getElementById("question").textContent;
  const address = answer.page.getElementById("answer")?.getAttribute("action");
  return address ? confirm(question) && address : notify("warn", question);
}

async function post(address, form) {
  const body = new URLSearchParams(new FormData(form));
  const answer = await request(address, ACTION_TIMEOUT, { method: "POST", body }).catch((error) => {
    throw new Error(`${error.message} Check whether the action was done.`);
  });
  if (!answer.response.redirected) throw new Error(problemOf(answer));
  if (!isOurs(answer.page)) return location.reload();
  form.reset();
  showNoticeOf(answer.page);
  update(answer);
  dropGone();
}

async function act(form) {
  isActing = true;
  const enable = disable();
  try {
    const address = await confirmedAddress(form);
    if (address) await post(address, form);
  } catch (error) {
    notify("bad", error.message);
  } finally {
    isActing = false;
    actionsEnded++;
    enable();
  }
}

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (!isActing && !event.submitter?.ariaDisabled) act(event.target);
});

// However slow a double click is, its second half is not a new decision.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post]")) event.preventDefault();
});

addEventListener("change", (event) => {
  if (event.target.matches("select")) event.target.form.requestSubmit();
});

// After Back, a browser puts back what was typed. The fields must show the filter that the list has.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) form.reset();
});

// The token and an action's notice are good for one view, and stay out of bookmarks.
const { prefix, here } = document.body.dataset;
if (new URLSearchParams(location.search).has("token")) localStorage.queuetyPrefix = prefix;
history.replaceState(null, "", prefix + here + location.hash);

showNoticeOf(document);
if (document.querySelector("[data-still]")) {
  reportOutage(); // A long search is not repeated unasked.
} else if (!document.querySelector("[data-final]")) {
  reportOutage(document.getElementById("problem")?.textContent);
  setTimeout(keepRefreshing, INTERVAL);
}
