import { connect } from "packcall/web";

const element = (id) => document.getElementById(id);

/** Gives `work` a client, and shows its result or its error. */
async function show(output, work) {
  let client;
  try {
    client = connect(element("server").value);
    output.value = await work(client);
  } catch (error) {
    output.value = String(error);
  } finally {
    await client?.close();
  }
}

/** A stream of Float32Arrays, which ends when `signal` aborts. */
async function microphone(signal) {
  const media = await navigator.mediaDevices.getUserMedia({ audio: true });
  const audio = new AudioContext();
  await audio.audioWorklet.addModule("recorder.js");
  const recorder = new AudioWorkletNode(audio, "recorder", { numberOfOutputs: 0 });
  audio.createMediaStreamSource(media).connect(recorder);
  const release = () => {
    recorder.port.onmessage = signal.onabort = null;
    for (const track of media.getTracks()) track.stop();
    return audio.close();
  };
  return new ReadableStream({
    start(stream) {
      recorder.port.onmessage = ({ data }) => stream.enqueue(data);
      signal.onabort = () => {
        release();
        stream.close();
      };
      if (signal.aborted) signal.onabort();
    },
    cancel: release,
  });
}

let listening;

element("listen").onclick = async () => {
  if (listening) return listening.abort();
  listening = new AbortController();
  element("listen").textContent = "Stop";
  await show(element("loudness"), async (client) => {
    let chunks = 0;
    for await (const decibels of await client.call("loudness", await microphone(listening.signal))) {
      element("level").value = decibels;
      element("loudness").value = `${decibels.toFixed(0)} dB`;
      chunks++;
    }
    return `Heard ${chunks} chunks`;
  });
  listening.abort();
  listening = undefined;
  element("listen").textContent = "Listen";
};

element("file").onchange = async ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  target.disabled = true;
  const onReport = ({ size }) => (element("progress").value = size / file.size);
  await show(element("checksum"), (client) => client.function("checksum").options({ onReport }).call(file.stream()));
  target.disabled = false;
};
