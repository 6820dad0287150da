// Every page works without this. It adds live refresh, confirmation and the theme switch.
const root = document.documentElement;
if (localStorage.queuetyTheme) root.dataset.theme = localStorage.queuetyTheme;

// The token and an action's notice are good for one view, and stay out of bookmarks.
const address = new URL(location);
for (const name of ["token", "done", "count"]) address.searchParams.delete(name);
history.replaceState(null, "", address);

addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.queuetyTheme = root.dataset.theme = isDark ? "light" : "dark";
});

addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

addEventListener("change", (event) => {
  if (event.target.matches("select")) event.target.form.requestSubmit();
});

// Rows must not move under someone who is about to click, or who is reading or copying.
function isInUse() {
  const busy = "#live :is(.moving tbody:hover, .column:hover, :focus-visible, :active)";
  return !getSelection().isCollapsed || document.querySelector(busy) !== null;
}

function show(page) {
  const live = document.getElementById("live");
  const fresh = page.getElementById("live");
  for (const old of live.querySelectorAll("details[id]")) page.getElementById(old.id)?.toggleAttribute("open", old.open);
  const scrollers = () => [...document.querySelectorAll("#live :is(pre, .scroll)")];
  const offsets = scrollers().map((box) => [box.scrollLeft, box.scrollTop]);
  live.replaceWith(fresh);
  scrollers().forEach((box, n) => offsets[n] && box.scrollTo(...offsets[n]));
}

function report(state, text, detail = "") {
  const badge = document.getElementById("pulse");
  Object.assign(badge, { className: state, textContent: text, title: detail });
}

async function refresh() {
  const began = performance.now();
  if (isInUse()) report("held", "Held");
  else if (!document.hidden) {
    try {
      const response = await fetch(location, { signal: AbortSignal.timeout(30_000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!page.getElementById("live") || response.status >= 500) {
        throw new Error((page.getElementById("problem") ?? page.body).textContent.trim().slice(0, 300));
      }
      if (!isInUse()) show(page);
      report("on", "Live");
    } catch (error) {
      report("off", "Out of date", error.message);
    }
  }
  // A page that is slow to make is asked for less often, so that an open tab is no burden on the database.
  setTimeout(refresh, Math.min(Math.max(2000, 20 * (performance.now() - began)), 20_000));
}

addEventListener("DOMContentLoaded", () => {
  if (document.querySelector("[data-final]")) return;
  report(...(document.getElementById("problem") ? ["off", "Out of date"] : ["on", "Live"]));
  setTimeout(refresh, 2000);
});
