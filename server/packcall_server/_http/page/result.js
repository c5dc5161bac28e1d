// Making a call or following a job, and showing what comes of it.
import { ask, duration, errorOf, h, remembered, request } from "./shared.js";
import { saveButton, showError, showTimes, showValue } from "./view.js";

const VIEW = { Accept: "application/x-packcall-view" };
const MOST_ITEMS = 200;
const MOST_TEXTS = 2000;
const MOST_CHARACTERS = 1 << 27;
const POLL_MILLISECONDS = 500;

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines;
  }
}

// The tail of a stream. However fast items come, it is drawn once a frame.
class Items {
  count = 0;
  element = h("ol", { className: "items", tabIndex: 0 });
  // Each item's JSON, until one has none or they are too much to keep.
  texts = [];
  #textSize = 0;
  #tail = [];
  // Of the tail, where 1 is all that it may hold.
  #weight = 0;
  #dropped = [];
  #frame = 0;

  constructor(name, onDraw) {
    Object.assign(this, { name, onDraw });
  }

  add({ item, json }, size) {
    const isText = item.text !== undefined || item.code === '""';
    const weight = Math.max(1 / (isText ? MOST_TEXTS : MOST_ITEMS), (size * (isText ? 256 : 1)) / MOST_CHARACTERS);
    this.#tail.push({ item, isText, weight, number: ++this.count });
    for (this.#weight += weight; this.#weight > 1.0001 && this.#tail.length > 1;) {
      const oldest = this.#tail.shift();
      this.#weight -= oldest.weight;
      if (oldest.element) this.#dropped.push(oldest.element);
    }
    this.#textSize += json ? json.length + 32 : Infinity;
    if (this.#textSize > MOST_CHARACTERS) this.texts = null;
    this.texts?.push(json);
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const list = this.element;
    const isAtEnd = list.scrollTop + list.clientHeight >= list.scrollHeight - 4;
    for (const element of this.#dropped.splice(0)) element.remove();
    for (const each of this.#tail.filter(({ element }) => !element)) {
      const content = each.isText ? each.item.text : showValue(each.item, `${this.name}.${each.number}`);
      const className = each.isText ? `piece ${each.number % 2 ? "odd" : "even"}` : "";
      each.element = list.appendChild(h("li", { className, value: each.number }, content));
    }
    if (isAtEnd) list.scrollTop = list.scrollHeight;
    this.onDraw();
  }

  toString() {
    const cut = this.#tail.length < this.count ? `, the last ${this.#tail.length.toLocaleString()} shown` : "";
    return `${this.count.toLocaleString()} item${this.count === 1 ? "" : "s"}${cut}`;
  }
}

// One function's last result. It outlasts a change of the function's form.
export class Result {
  #status = h("span", { role: "status" });
  #output = h("div", { className: "output" });
  element = h("section", { className: "result" }, h("h2", {}, "Result", this.#status), this.#output);
  cancelButton = h("button", { type: "button", hidden: true }, "Cancel");

  constructor(name) {
    this.name = name;
    this.job = remembered(["job", name]);
    if (this.job.get()) this.#run((signal) => this.#follow(this.job.get(), signal));
  }

  call(body) {
    const path = `call/${encodeURIComponent(this.name)}`;
    this.#run(async (signal) => {
      this.job.set(null);
      return this.#show(await request(path, { method: "POST", body, headers: VIEW, signal }), signal);
    });
  }

  spawn(body) {
    this.#run(async (signal) => {
      const { id } = await ask(`spawn/${encodeURIComponent(this.name)}?logs=true`, { method: "POST", body });
      this.job.set(id);
      return this.#follow(id, signal);
    });
  }

  // `work` resolves to the facts for the status line.
  async #run(work) {
    if (!this.cancelButton.hidden) return;
    const controller = new AbortController();
    this.cancelButton.onclick = (event) => event.detail < 2 && controller.abort();
    this.cancelButton.hidden = false;
    this.#output.replaceChildren();
    this.#status.textContent = "running…";
    this.began = performance.now();
    this.#reveal();
    const facts = await work(controller.signal).catch((error) => [this.#fail(error, controller.signal)]);
    this.#status.textContent = [...facts, duration(performance.now() - this.began)].filter(Boolean).join(" · ");
    if (document.activeElement === this.cancelButton) this.cancelButton.form.querySelector(".primary").focus();
    this.cancelButton.hidden = true;
    this.#reveal();
  }

  // On a narrow screen the result is below the form.
  #reveal() {
    const actions = this.cancelButton.parentElement;
    const { top, bottom } = this.element.getBoundingClientRect();
    if (actions?.getBoundingClientRect().bottom < top && bottom > innerHeight) actions.scrollIntoView();
  }

  #fail(error, signal) {
    if (signal.aborted && (!error.error || error.error === "Cancelled")) {
      this.#output.append(h("div", { className: "title" }, "You stopped it."));
      return "stopped";
    }
    const unknown = { error: "OutcomeUnknown", message: `no whole answer came (${error.message})`, ran: null };
    this.#output.append(showError(error.error ? error : unknown));
    return "failed";
  }

  async #show(response, signal) {
    if (!response.ok) throw await errorOf(response);
    const items = new Items(this.name, () => (this.#status.textContent = `${items}…`));
    let last, failure;
    try {
      for await (const line of linesOf(response)) {
        last = JSON.parse(line);
        if (!last.item) continue;
        if (!items.count) this.#output.append(items.element);
        items.add(last, line.length);
      }
      if (!last || last.item) throw new Error("the reply was cut short");
      if (last.error) throw last;
    } catch (error) {
      failure = error;
    }
    items.draw();
    if (last?.result) this.#output.append(showValue(last.result, this.name));
    else if (!items.count && !failure) this.#output.append(h("div", { className: "title" }, "no items"));
    const json = items.count ? items.texts && `[${items.texts}]` : last?.json;
    if (json) this.#output.append(saveButton(this.name, ".json", () => [json]));
    if (failure) return [this.#fail(failure, signal), items.count && items];
    this.#output.append(showTimes(last.end ?? response.headers.get("Server-Timing"), performance.now() - this.began));
    return [items.count && items];
  }

  async #follow(id, signal) {
    const report = h("pre", { className: "wraps", "aria-label": "Progress" });
    const logs = h("pre", { className: "logs", "aria-label": "Output", tabIndex: 0 });
    this.#output.append(h("div", { className: "title" }, `Job ${id}`), report, logs);
    let job;
    while (!job?.ended) {
      if (job) await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      job = await ask(`jobs/${id}`, { method: signal.aborted ? "DELETE" : "GET" }).catch((error) => {
        if (error.error !== "Unavailable" || signal.aborted) throw error;
        return { ...job, state: "waiting for the server" };
      });
      this.#status.textContent = `${job.state}…`;
      report.textContent = Object.entries(job.report ?? {})
        .map(([key, value]) => `${key}: ${JSON.stringify(value)}`)
        .join("\n");
      if (logs.textContent !== (job.logs ?? "")) [logs.textContent, logs.scrollTop] = [job.logs, 1e9];
    }
    this.began = performance.now() - (job.ended - job.created) * 1000;
    return this.#show(await request(`jobs/${id}/result`, { headers: VIEW }), signal);
  }
}
