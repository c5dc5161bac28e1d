/** What `packcall` and `packcall/web` both export. */

export type { Client, PutOptions } from "./client.js";
export type { FunctionInfo, ServerInfo, ServerStatus } from "./descriptions.js";
export * from "./errors.js";
export type { FetchOptions, Named, NamedAt } from "./named/named.js";
export type { Version } from "./named/versions.js";
export { DType, type DTypeName } from "./values/dtypes.js";
export { registerType } from "./values/extensions.js";
export type { RemoteFunction } from "./values/functions.js";
export type { Job, JobInfo } from "./values/jobs.js";
export {
  Complex,
  Engine,
  Extension,
  Float,
  Keywords,
  keywords,
  Ref,
  Tuple,
  tuple,
  type KeywordsOf,
  type Value,
} from "./values/kinds.js";
export type { CallOptions, Report, WaitOptions } from "./values/options.js";
export { FunctionRef, ObjectRef, TensorRef } from "./values/refs.js";
export { stub, type Stub } from "./values/stubs.js";
export { Tensor, type TensorData } from "./values/tensor.js";
export type { Timing } from "./values/timing.js";
