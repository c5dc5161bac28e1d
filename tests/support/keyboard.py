import signal
import sys


class Keyboard:
    """Presses Ctrl-C on the main thread. A signal may come late, so it counts only while `is_armed`."""

    def __init__(self):
        self.is_armed = False
        signal.signal(signal.SIGALRM, self._press)
        # One that lands in a finalizer is swallowed, here as anywhere in Python.
        sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else sys.__unraisablehook__(lost)

    def press_in(self, seconds):
        self.is_armed = True
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _press(self, number, frame):
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt
