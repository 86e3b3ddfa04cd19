// Messages between the tabs of this page. Each has a kind, and most name a chat and a turn.

const channel = new BroadcastChannel("specrace.tabs");

export const tellOtherTabs = (kind, ...ids) => channel.postMessage({ kind, ids });

export const onOtherTab = (kind, listener) =>
  channel.addEventListener("message", ({ data }) => data.kind === kind && listener(...data.ids));
