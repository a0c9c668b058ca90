// A number input that the page never overwrites while the user edits it.

import { setError } from "./tasks.js";

const editedInputs = new Set();

export const isEdited = (element) => editedInputs.has(element);

export class NumberField {
  #input;
  #value = "";

  // `onChange` gets each number that the user submits. `getError` returns a message if a number is invalid.
  constructor(input, onChange, getError = () => "") {
    this.#input = input;
    for (const type of ["focus", "pointerdown", "input"]) input.addEventListener(type, () => editedInputs.add(input));
    input.onchange = () => {
      editedInputs.delete(input);
      const error = input.value === "" ? "" : getError(input.valueAsNumber);
      setError(NumberField, error);
      if (input.value === "" || error) this.setValue(this.#value);
      else onChange(input.valueAsNumber);
    };
    input.onblur = () => {
      editedInputs.delete(input);
      this.setValue(this.#value);
    };
    input.onkeydown = ({ key }) => {
      if (key === "Enter") input.blur();
    };
  }

  setValue(value) {
    this.#value = value;
    if (!isEdited(this.#input)) this.#input.value = value;
  }
}
