// Paces the polls of the cluster. Any part of the page may ask for one at once.

const POLL_MS = 1500;

let next = Promise.withResolvers();
let alarm = Promise.withResolvers();

// Resolves when a poll that began after this call has ended.
export function refresh() {
  alarm.resolve();
  return next.promise;
}

export async function keepPolling(poll) {
  document.addEventListener("visibilitychange", refresh);
  for (;;) {
    const current = next;
    next = Promise.withResolvers();
    alarm = Promise.withResolvers();
    if (!document.hidden) await poll();
    current.resolve();
    setTimeout(alarm.resolve, POLL_MS);
    await alarm.promise;
  }
}
