"""The only code that calls llama.cpp. It checks arguments first, since a bad one aborts the process."""

import os

# A compute thread spins while it waits for the others, hundreds of times in a pass. GNU OpenMP's default is some
# milliseconds, so when two came to share a core, a pass took a hundred times as long. It reads this as it is loaded.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
