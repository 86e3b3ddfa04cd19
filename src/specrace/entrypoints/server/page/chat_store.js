// Chats are kept in the browser's IndexedDB. A change to their format needs a new VERSION that migrates the old one.
//
// A chat is {id, turns}. A turn is {prompt, reply}, and a race has the run without drafts as `plain` too. reply.js
// describes a reply. Traces are large, so the list of chats is read from summaries: {id, title, changedAt}.

const VERSION = 1;
const STORES = ["chats", "summaries"];
const otherTabs = new BroadcastChannel("specrace.chats");

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("specrace", VERSION);
opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name, { keyPath: "id" }));
const database = resultOf(opening);
const storeToRead = async (name) => (await database).transaction(name).objectStore(name);

async function write(id, change) {
  const transaction = (await database).transaction(STORES, "readwrite");
  change(...STORES.map((name) => transaction.objectStore(name)));
  transaction.commit();
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  otherTabs.postMessage(id);
}

export const newChat = (turns = []) => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), turns });

export const loadChat = async (id) => resultOf((await storeToRead("chats")).get(id));

export async function listChats() {
  const summaries = await resultOf((await storeToRead("summaries")).getAll());
  return summaries.sort((first, second) => second.changedAt - first.changedAt);
}

export const saveChat = (chat) =>
  write(chat.id, (chats, summaries) => {
    chats.put(chat);
    summaries.put({ id: chat.id, title: chat.turns[0].prompt.slice(0, 80), changedAt: Date.now() });
  });

export const deleteChat = (id) => write(id, (...stores) => stores.forEach((store) => store.delete(id)));

export const onChangeInOtherTab = (listener) => otherTabs.addEventListener("message", ({ data }) => listener(data));
