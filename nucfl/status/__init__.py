"""What a run is doing now: `nucfl status RUN`, and RUN/status.html. Neither needs a port.

board.py    in the run's process, keeps status.json and the page up to date
reading.py  in any other, finds a run's status
wording.py  the sentences and tables that the terminal and the page share
"""
