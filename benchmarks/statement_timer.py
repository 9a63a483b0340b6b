"""Execute SETUP, then print the seconds that each STATEMENT takes.

Usage: python statement_timer.py SETUP STATEMENT...
"""

import sys
import time

if __name__ == "__main__":
    namespace: dict = {}
    exec(sys.argv[1], namespace)
    for statement in sys.argv[2:]:
        start_time = time.perf_counter()
        exec(statement, namespace)
        print(time.perf_counter() - start_time)
