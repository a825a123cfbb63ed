/** Random choices that a seed fixes. */
export function dice(seed: number) {
  let state = Math.imul(seed, 0x9e3779b1) | 1;
  const below = (limit: number) => {
    for (const shift of [13, -17, 5]) state ^= shift > 0 ? state << shift : state >>> -shift;
    return (state >>> 0) % limit;
  };
  return { below, pick: <T>(items: readonly T[]) => items[below(Math.max(items.length, 1))] };
}
