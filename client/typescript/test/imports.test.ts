import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import ts from "typescript";

import { REPOSITORY } from "./servers.js";

test("no module imports itself through others, even for a type", () => {
  const cleared = new Set<string>();
  const visit = (file: URL, chain: string[]) => {
    assert.ok(!chain.includes(file.href), [...chain, file.href].join("\n -> "));
    if (cleared.has(file.href)) return;
    for (const { fileName } of ts.preProcessFile(readFileSync(file, "utf8")).importedFiles) {
      if (fileName.startsWith(".")) visit(new URL(fileName.replace(/js$/, "ts"), file), [...chain, file.href]);
    }
    cleared.add(file.href);
  };
  for (const entry of ["index", "web"]) visit(new URL(`client/typescript/src/${entry}.ts`, REPOSITORY), []);
  assert.ok(cleared.size > 20);
});
