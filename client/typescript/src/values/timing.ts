/** How long a function's runs took on the server, in seconds. */
export interface Timing {
  readonly results: readonly number[];
  readonly mean: number;
  readonly median: number;
  readonly min: number;
  readonly max: number;
  /** Of these runs themselves, not an estimate for others. */
  readonly std: number;
}

export function timingOf(results: readonly number[]): Timing {
  const sorted = Float64Array.from(results).sort();
  const at = (index: number) => sorted.at(index) ?? NaN;
  const average = (numbers: readonly number[]) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;
  const mean = average(results);
  return {
    results,
    mean,
    median: (at((sorted.length - 1) >> 1) + at(sorted.length >> 1)) / 2,
    min: at(0),
    max: at(-1),
    std: Math.sqrt(average(results.map((seconds) => (seconds - mean) ** 2))),
  };
}
