// The server's picture, with steps that can be clicked.

import { button, h } from "./dom.js";

export function graph(source, onStep) {
  const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  for (const step of svg.querySelectorAll("[data-step]")) {
    const choose = () => (step.focus(), onStep(Number(step.dataset.step)));
    step.setAttribute("tabindex", 0);
    step.setAttribute("role", "button");
    step.addEventListener("click", choose);
    step.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), choose()));
  }
  const frame = h("div.picture.fitted", {}, svg);
  const zoom = button("Full size", () => {
    zoom.textContent = frame.classList.toggle("fitted") ? "Full size" : "Show all";
  });
  return [h("div.heading", {}, h("span.quiet", {}, "Click a step to see its first rows."), h("span.gap"), zoom), frame];
}
