// For the page's JavaScript: make lint-page
const js = require("@eslint/js");
const globals = require("globals");

const asMarkup = ["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }));

module.exports = [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-eval": "error",
      "no-restricted-properties": ["error", ...asMarkup],
      "prefer-const": "error",
    },
  },
];
