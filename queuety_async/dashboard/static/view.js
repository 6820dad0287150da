// Shows fresh pages and messages, without letting a click land on something other than what it was aimed at.
import { patch } from "./patch.js";

const REACTION_TIME = 600;
const NOTICE_TIME = { good: 6000, other: 20_000 };

const live = document.getElementById("live");
const buttons = () => [...live.querySelectorAll("form[method=post] button")];
const topOf = (element) => element.getBoundingClientRect().top;

// Unlike :hover, this ends when a finger lifts.
let pointed = null;
addEventListener("pointerover", (event) => (pointed = event.target));
addEventListener("pointerout", () => (pointed = null));

// The row or button that the pointer or the keyboard is on stays where it is, and so do the rows around it.
export function show(page) {
  const target = [pointed, live.querySelector(":focus-visible")].map((on) => on?.closest("tbody tr, form")).find(Boolean);
  const isHeld = (element) => element.matches("#live, tbody") && element.contains(target ?? null);
  const targetTop = target && topOf(target);
  const tops = new Map(buttons().map((button) => [button, topOf(button)]));

  patch(live, page.getElementById("live"), isHeld);
  patch(document.querySelector("nav.pages"), page.querySelector("nav.pages"));
  document.title = page.title;

  if (target?.isConnected) scrollBy(0, topOf(target) - targetTop);
  const hasStayed = (button) => Math.abs(topOf(button) - tops.get(button)) < 4;
  disable(buttons().filter((button) => !hasStayed(button)))();
}

// Once the reader has acted on a row, it need not be kept for them.
export function dropGone() {
  for (const element of live.querySelectorAll(".gone")) element.remove();
}

// Returns a function that enables the buttons again, once the reader has had time to see what they now are.
const locks = new WeakMap();
export function disable(chosen = buttons()) {
  const count = (change) => {
    for (const button of chosen) {
      locks.set(button, (locks.get(button) ?? 0) + change);
      button.ariaDisabled = locks.get(button) ? "true" : null;
    }
  };
  count(+1);
  return () => setTimeout(count, REACTION_TIME, -1);
}

// A notice tells of one moment, so it does not stay.
let noticeTimer;
export function notify(tone, text) {
  const notice = document.getElementById("notice");
  Object.assign(notice, { className: `note ${tone}`, textContent: text });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_TIME[tone] ?? NOTICE_TIME.other);
}

export function showNoticeOf(page) {
  const notice = page.getElementById("notice");
  notify(notice.dataset.tone, notice.textContent);
}

// With no argument, the page is up to date.
export function reportOutage(cause = "") {
  const isStill = live.querySelector("[data-still]");
  const [className, textContent] = cause ? ["off", "Out of date"] : isStill ? ["quiet", "Not updating"] : ["on", "Live"];
  Object.assign(document.getElementById("pulse"), { className, textContent });
  const outage = document.getElementById("outage");
  const text = cause && !live.querySelector("#problem") ? `This page is out of date. ${cause}` : "";
  if (outage.textContent !== text) outage.textContent = text;
}
