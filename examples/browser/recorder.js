// Runs on the audio thread, and posts the microphone's samples in chunks of about a twentieth of a second.
const CHUNK_SAMPLES = 2048;

registerProcessor(
  "recorder",
  class extends AudioWorkletProcessor {
    #samples = [];

    process([[channel = []]]) {
      if (this.#samples.push(...channel) >= CHUNK_SAMPLES)
        this.port.postMessage(Float32Array.from(this.#samples.splice(0)));
      return true;
    }
  },
);
