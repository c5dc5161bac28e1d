"""Two Hugging Face pipelines, as they are. Serve with `packcall serve examples/pipelines/app.py`."""

from transformers import pipeline

from packcall_server import Registry

sentiment = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", batch_size=32)
classify = pipeline("image-classification", "microsoft/resnet-50", batch_size=8)

app = Registry()
# `inputs` is the first parameter of both.
app.function("sentiment", batch=32, rows=("inputs",))(sentiment)
app.function("classify", batch=8, rows=("inputs",))(classify)
