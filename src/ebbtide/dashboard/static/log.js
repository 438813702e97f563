// Follows a job's log for as long as its dialog is open.

import { call } from "./api.js";
import { $, say } from "./dom.js";
import { sentence } from "./format.js";

const MAX_CHARACTERS = 200_000; // More makes the page slow to lay out.
const EVERY_MS = 1000;
const COLOURS = /\x1b\[[0-9;]*[A-Za-z]/g;

const dialog = $("log"), view = $("log-text");
let latest = 0;

export async function followLog(job) {
  const turn = ++latest, wanted = () => dialog.open && turn === latest, decoder = new TextDecoder();
  let offset = 0, text = "", cut = false;
  $("log-title").textContent = `Log of ${job}`;
  $("log-note").textContent = view.textContent = "";
  dialog.showModal();
  while (wanted()) {
    try {
      const response = await call(`log?${new URLSearchParams({ job, offset })}`);
      const data = await response.arrayBuffer(), start = Number(response.headers.get("Log-Offset"));
      if (!wanted()) return;
      text = (start > offset ? "" : text) + decoder.decode(data, { stream: true });
      cut ||= start > offset || text.length > MAX_CHARACTERS;
      text = text.slice(-MAX_CHARACTERS);
      offset = start + data.byteLength;
      say($("log-note"), cut ? `This is only the end. For all that is kept: ebbtide job logs ${job}` : text ? "" : "It has printed nothing.");
      display(text.replace(COLOURS, ""));
      if (data.byteLength > MAX_CHARACTERS) continue;
    } catch (error) {
      if (wanted()) say($("log-note"), sentence(error.message));
    }
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
  }
}

function display(text) {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 20;
  say(view, text);
  if (atEnd) view.scrollTop = view.scrollHeight;
}
