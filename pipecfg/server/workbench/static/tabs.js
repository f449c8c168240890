// Panels of which one shows at a time, below what they share.

import { h } from "./dom.js";

export function tabs(panels, shared) {
  const names = Object.keys(panels);
  const buttons = names.map((name) =>
    h("button", { type: "button", role: "tab", onclick: () => open(name), onkeydown: move }, name));
  const bodies = names.map((name) => h("div", { role: "tabpanel", "aria-label": name }, panels[name].element));
  let current;

  function open(name) {
    current = names.indexOf(name);
    buttons.forEach((each, index) => {
      each.ariaSelected = index === current;
      each.tabIndex = index === current ? 0 : -1;
      bodies[index].hidden = index !== current;
    });
    panels[name].onOpen?.();
  }

  function move(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by) return;
    open(names.at((current + by) % names.length));
    buttons[current].focus();
  }

  open(names[0]);
  const element = h("div.panels", {}, h("div", { role: "tablist" }, buttons), shared, bodies);
  return { element, open, isOpen: (name) => names[current] === name };
}
