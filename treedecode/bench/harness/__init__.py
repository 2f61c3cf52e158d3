"""What all benchmarks share: cases, inputs, checks and timers."""

from .cases import Case, checked_error
from .internals import backend_of
from .timing import OURS, Row, loop_microseconds, median_microseconds
from .workload import Workload

__all__ = ["OURS", "Case", "Row", "Workload", "backend_of", "checked_error", "loop_microseconds", "median_microseconds"]
