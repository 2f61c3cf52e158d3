"""conftest.py puts this folder on the path of every Python process that the tests start.

Garbage collections take a third of the time in which a process imports torch and transformers and then exits.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
