// Small choices that outlast a reload, such as the model for a task.

const PREFIX = `inferry.1:${location.pathname}:`; // The format's version, and a proxy's prefix.

export const preference = (name) => ({
  get: () => localStorage.getItem(PREFIX + name),
  set(value) {
    try {
      localStorage.setItem(PREFIX + name, value);
    } catch {
      // With a full store the choice holds until a reload, and no work is lost.
    }
  },
});
