"""packcall beside other ways to call a function in another process. Run `make bench`.

rows       what is measured, and the targets
workloads  the timed loops, and the checks of their results
peers      a server and a client for each system
measure    the rounds
rig        the processes that run them
relay      a link with delay
report     Markdown tables
chart      one picture
"""
