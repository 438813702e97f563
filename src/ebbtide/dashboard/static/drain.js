import { call } from "./api.js";
import { $ } from "./dom.js";
import { sentence } from "./format.js";

const dialog = $("drain"), form = dialog.querySelector("form");

export function confirmDrain(node, onBegun) {
  form.reset();
  $("drain-title").textContent = `Drain ${node}?`;
  $("drain-error").textContent = "";
  form.onsubmit = async (event) => {
    event.preventDefault();
    $("confirm").disabled = true;
    try {
      await call("drain", { node, deadline: $("deadline").value ? $("deadline").valueAsNumber : null });
      dialog.close();
      onBegun();
    } catch (error) {
      $("drain-error").textContent = sentence(error.message);
    } finally {
      $("confirm").disabled = false;
    }
  };
  dialog.showModal();
}
