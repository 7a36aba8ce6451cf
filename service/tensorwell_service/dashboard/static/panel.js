import { asJson } from "./common.js";

// A part of the page that is loaded again and again.
export class Panel {
  #load;
  #show;
  #shown;
  #latest = 0;

  constructor(load, show) {
    this.#load = load;
    this.#show = show;
  }

  // An answer that was overtaken is dropped. So is an unchanged one, which would only disturb
  // what the user has selected or points at.
  async refresh() {
    const turn = ++this.#latest;
    const answer = await this.#load();
    const text = asJson(answer);
    if (turn === this.#latest && text !== this.#shown) {
      this.#shown = text;
      this.#show(answer);
    }
  }
}
