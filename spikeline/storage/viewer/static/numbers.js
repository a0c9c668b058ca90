// Clamping and formatting of numbers.

export const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(maximum, value));

// Format `value` with four significant digits, or in full if it is an integer. The API sends NaN as null.
export function formatNumber(value) {
  if (value === null) return "NaN";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}
