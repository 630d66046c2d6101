// Tells a deliberate key or click from the second half of a double one, which would answer for something unseen.

const LOOK_MILLISECONDS = 300; // nobody chooses a class faster

let changedAt = -Infinity;

// Call this when the next key or click would apply to something new.
export function startLooking() {
  changedAt = performance.now();
}

export function isDeliberate(event) {
  return !isRepeatedClick(event) && event.timeStamp - changedAt >= LOOK_MILLISECONDS;
}

export const isRepeatedClick = (event) => event.detail > 1;
