// Ace, set up for a config.

import { h } from "./dom.js";

ace.config.set("useStrictCSP", true);

const Range = ace.require("ace/range").Range;

export function createEditor(text, { complete, onGutter }) {
  const editor = ace.edit(h("div.editor"), {
    value: text,
    useWorker: false,
    mode: "ace/mode/yaml",
    theme: { cssClass: "ace-pipecfg" },
    tabSize: 2,
    fontSize: 13,
    wrap: true,
    showPrintMargin: false,
    showFoldWidgets: false,
    enableKeyboardAccessibility: true,
    textInputAriaLabel: "The pipeline's YAML",
    enableBasicAutocompletion: true,
    enableLiveAutocompletion: true,
  });
  editor.renderer.setScrollMargin(8, 8);
  editor.completers = [{
    identifierRegexps: [/[\p{L}\p{N}_]/u],
    triggerCharacters: [":", "{"],
    getCompletions: (_editor, session, { row, column }, _prefix, done) =>
      done(null, complete([...session.getLines(0, row).slice(0, row), session.getLine(row).slice(0, column)])),
  }];
  editor.on("guttermousedown", (event) => {
    event.stop();
    onGutter(event.getDocumentPosition().row + 1);
  });
  const { session } = editor;
  let faultMarks = [];
  let stepMark;

  return {
    element: editor.container,
    text: () => editor.getValue(),
    line: () => editor.getCursorPosition().row + 1,
    onChange: (listener) => editor.on("change", listener),
    destroy: () => editor.destroy(),

    goTo(line) {
      editor.gotoLine(line, Infinity);
      editor.focus();
    },

    markStep(step) {
      session.removeMarker(stepMark);
      if (!step) return;
      stepMark = session.addMarker(new Range(step.line - 1, 0, step.last_line - 1, Infinity), "step-mark", "fullLine");
      editor.renderer.scrollCursorIntoView({ row: step.line - 1, column: 0 }, 0.5);
    },

    markFaults(faults) {
      const placed = faults.filter((fault) => fault.line).map((fault) => ({ row: fault.line - 1, text: fault.message }));
      session.setAnnotations(placed.map((each) => ({ ...each, type: "error" })));
      faultMarks.forEach((mark) => session.removeMarker(mark));
      faultMarks = placed.map(({ row }) => {
        const line = session.getLine(row);
        return session.addMarker(new Range(row, Math.max(0, line.search(/\S/)), row, line.length), "fault-mark", "text");
      });
    },
  };
}
