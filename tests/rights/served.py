import logging
import time

from packcall_server import Registry, current_call

app = Registry()


@app.function
def who():
    logging.getLogger("app").warning("asked who")
    return current_call().caller


@app.function(process=True)
def who_in_a_worker():
    logging.getLogger("app").warning("asked in a worker")
    return current_call().caller


@app.function(process=True)
def stuck_in_a_worker():
    while not current_call().cancelled:
        time.sleep(0.05)
