// This runs before the page is drawn, so that the chosen theme does not flash.
const root = document.documentElement;
if (localStorage.queuetyTheme) root.dataset.theme = localStorage.queuetyTheme;

addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.queuetyTheme = root.dataset.theme = isDark ? "light" : "dark";
});
