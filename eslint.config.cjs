// `cargo xtask test` fetches these packages, and names their folder in NODE_PATH.
const js = require("@eslint/js");
const globals = require("globals");

module.exports = [js.configs.recommended, { languageOptions: { globals: { ...globals.browser, ...globals.node } } }];
