/** Import this only when it is needed: it is large, and a bundler can then keep it apart. */

export { createBLAKE3 } from "hash-wasm";
